import copy
import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional

import torchal as tal
from tests.models.derivatives.test_any_module import (
    SUPPORTED,
    Custom,
    attention,
    bind,
    draw,
    information,
    seeded,
)
from torchal.models.derivatives import backends
from torchal.models.derivatives.kernels import Unfused
from torchal.models.derivatives.torch_compat import quietly


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("convolution", "uses convolution"), ("branch on one row", "data-dependent control flow")],
)
def test_a_slower_way_gives_its_reason(kind, reason):
    build, shape, way = SUPPORTED[kind]
    derivatives = bind(seeded(build), draw(5, *shape)).derivatives
    assert str(derivatives).startswith(way)
    assert reason in derivatives.reason


def test_only_a_typed_formula_is_recorded_without_jacrev(monkeypatch):
    calls = []
    monkeypatch.setattr(
        backends, "jacrev", lambda *a, **k: calls.append(a) or torch.func.jacrev(*a, **k)
    )
    for module, count in (tal.Emax(), 0), (tal.Polynomial(3), 1), (tal.SigmoidPerceptron(3), 2):
        assert bind(module, draw(5, 1).abs()).derivatives.way == "unrolled"
        assert len(calls) == count


@pytest.mark.parametrize("branches", [False, True])
def test_running_out_of_memory_is_never_a_nan(branches):
    def forward(module, x):
        if branches and module.a > 100:
            torch.empty(2**60, dtype=torch.uint8)
        if not branches and len(x) > 50:
            raise torch.OutOfMemoryError
        return (module.a * x).cumsum(1)

    function = bind(Custom(forward), draw(5, 1))
    with pytest.raises((MemoryError, torch.OutOfMemoryError)):
        function.outputs(1000 * function.start.expand(2, -1), draw(1, 60, 1))


def test_another_threads_draws_are_neither_refused_nor_rewound():
    draws = []

    def forward(module, x):
        with ThreadPoolExecutor(1) as other:
            other.submit(lambda: draws.append(torch.rand((), dtype=torch.float64).item())).result()
        return module.a * x + module.b

    model = tal.Model(Custom(forward), tal.Gaussian())
    tal.fisher(model, draw(5, 1))
    tal.select(model, draw(5, 1), 2, width=1)
    draws.append(torch.rand((), dtype=torch.float64).item())
    assert len(set(draws)) == len(draws) > 10


def test_attention_needs_none_of_torchs_switches():
    module, seen = seeded(attention), set()
    switches = torch.backends.mha.get_fastpath_enabled, torch.backends.cuda.flash_sdp_enabled
    module.register_forward_pre_hook(lambda *_: seen.update(read() for read in switches))
    information(module, draw(5, 3, 4))
    assert seen == {True}


def test_only_the_probing_threads_warnings_are_hidden():
    with warnings.catch_warnings(record=True, action="always") as shown, quietly():
        warnings.warn("ours", stacklevel=1)
        other = threading.Thread(target=warnings.warn, args=["theirs"])
        other.start()
        other.join()
    assert [str(each.message) for each in shown] == ["theirs"]


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": torch.ones(3, 3).triu(1).bool()},
        {"attn_mask": draw(3, 3), "enable_gqa": True},
    ],
)
def test_attention_written_out_is_torchs(options):
    query, key, value = draw(3, 2, 4, 3, 5)
    if "enable_gqa" in options:
        key, value = key[:, :2], value[:, :2]
    with Unfused():
        found = functional.scaled_dot_product_attention(query, key, value, **options)
    expected = functional.scaled_dot_product_attention(query, key, value, **options)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("forward", [lambda m, x: m.layer(x), lambda m, x: m.layer(x.float())])
def test_the_module_that_comes_back_takes_either_precision(forward):
    x = draw(5, 2)
    function = bind(Custom(forward, layer=seeded(lambda: nn.Linear(2, 1))), x)
    module, expected = function.module_at(2 * function.start), function.call(2 * function.start, x)
    assert module(x).equal(expected)
    torch.testing.assert_close(module(x.float()), expected.float())
    torch.testing.assert_close(copy.deepcopy(module).float()(x.float()), expected.float())
    again = bind(module, x)
    torch.testing.assert_close(again.call(function.start, x), function.call(function.start, x))


def test_the_module_that_comes_back_can_be_pickled():
    x = draw(5, 2).float()
    fit = tal.fit(tal.Model(seeded(lambda: nn.Linear(2, 1)), tal.Gaussian(1)), x, x.sum(1))
    torch.testing.assert_close(pickle.loads(pickle.dumps(fit.model.module))(x)[:, 0], x.sum(1))
