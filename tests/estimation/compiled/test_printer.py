import math

import pytest
import torch
from torch.nn import functional

from torchal.estimation.compiled import kernels
from torchal.estimation.compiled.code import LANES
from torchal.estimation.compiled.machine import compiled
from torchal.models.derivatives.unroll import record
from torchal.models.modules.operations import OPERATIONS

SPECIAL = [0.0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, math.inf, -math.inf, math.nan, 1e-310, 709.5, -744]

BOTH = {
    **{
        name: (lambda a, b, o=o: o.apply(*(a, b, -b)[: o.operands]))
        for name, o in OPERATIONS.items()
    },
    **{f"power {n}": (lambda a, b, n=n: a**n) for n in (-3, -1, 0, 2, 5, 0.5, 1.7, 20)},
    "power of 10": lambda a, b: 10.0**a,
    "clamp": lambda a, b: a.clamp(b, b + 1) + a.clamp(min=0.5) + a.clamp_max(2),
    "nan_to_num": lambda a, b: a.nan_to_num() * b.nan_to_num(1, 2, -math.inf),
    "fmin": lambda a, b: a.fmin(b) - a.fmax(2 * b),
    "masks": lambda a, b: a.masked_fill((a > 0) > (b > 0), 7) + ((a < b) | ~(b < 1)) * a.sign(),
    "scaled sums": lambda a, b: a.add(b, alpha=0) + (1 - a).addcdiv(a, b, value=2),
    "whole numbers": lambda a, b: a.nan_to_num(0).clamp(-9, 9).long() + b.floor(),
    "activations": lambda a, b: a.relu() + functional.softplus(b, 2) + functional.elu(b),
    "erfcx": lambda a, b: torch.special.erfcx(a),
    "log_ndtr": lambda a, b: torch.special.log_ndtr(a),
}


@pytest.fixture(scope="module")
def results():
    """Each function's values in generated code and in torch, from one compilation."""
    generator = torch.Generator().manual_seed(0)
    ordinary = torch.randn(400, 2, generator=generator, dtype=torch.float64)
    ordinary *= 10 ** torch.linspace(-12, 2.5, 400, dtype=torch.float64)[:, None]
    special = torch.tensor(SPECIAL, dtype=torch.float64)
    pairs = torch.cat([torch.cartesian_prod(special, special), ordinary])[: 78 * LANES]

    def everything(pair):
        return torch.stack([function(*pair) for function in BOTH.values()])

    program = record(everything, pairs[-1].clone(), most=10_000)
    kernel = compiled(kernels.step_source(program, 0, 2, 0))
    found = pairs.new_empty(78, len(BOTH), LANES)
    for inputs, outputs in zip(pairs.view(-1, LANES, 2).mT.contiguous(), found, strict=True):
        kernel.call(outputs.data_ptr(), inputs.data_ptr(), 0)
    found = found.transpose(0, 1).flatten(1)
    return dict(zip(BOTH, zip(found, everything(pairs.T), strict=True), strict=True))


@pytest.mark.parametrize("name", BOTH)
def test_each_operation_agrees_with_torch_at_ordinary_and_special_values(results, name):
    found, expected = results[name]
    is_simple = name in ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sin", "cos")
    tolerance = {"rtol": 1e-15 if is_simple else 1e-12, "atol": 1e-307}
    torch.testing.assert_close(found, expected, equal_nan=True, **tolerance)


@pytest.mark.parametrize("function", [torch.digamma, lambda v: v.float().exp().double()])
def test_what_cannot_be_printed_is_declined(function):
    program = record(function, torch.ones(1, dtype=torch.float64), most=10)
    with pytest.raises(NotImplementedError):
        kernels.step_source(program, 1, 0, 0)
