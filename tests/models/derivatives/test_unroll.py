import pytest
import torch

from torchal.models.derivatives import unroll as tracer

MATRIX = torch.tensor([[1.0, 0.0, 2.0], [0.5, -1.0, 0.0]], dtype=torch.float64)


def unroll(function, example, derivative=lambda v: v):
    return tracer.unroll(
        function, example, differentiate=lambda f: lambda v: (f(v), derivative(v))[::-1]
    )


def in_place(v):
    result = torch.zeros(3, dtype=v.dtype)
    result[1] = v[0] * v[2]
    result += v
    return result.relu_()


def stored_masks(v):
    flags, whole = torch.zeros(3, dtype=v.dtype), torch.zeros(3, dtype=torch.long)
    flags[:], whole[:] = v > -1, 3 * v
    signs = v.clone().gt_(-1)
    return (flags + flags + whole + (signs + signs)) * v


FUNCTIONS = {
    "counted masks": lambda v: (v > -1).sum() * v,
    "joined masks": lambda v: torch.cat([v > -1, v]).sum(),
    "equal scalars": lambda v: ((v > 0) + True) * v + ((v > 0) + 1) * v,
    "negative zero": lambda v: torch.atan2(-torch.zeros_like(v), v),
    "stored masks": stored_masks,
    "linear layer": lambda v: torch.nn.functional.linear(v[None], MATRIX, v[:2]).sigmoid(),
    "products": lambda v: (MATRIX @ v) * (v @ v),
    "sums": lambda v: (v[:, None] * v).sum(0, keepdim=True) + v.sum(),
    "moves": lambda v: torch.cat([v.flip(0), torch.stack(v.unbind()[:2]), v.expand(2, 3).T[1]]),
    "masks": lambda v: torch.where(v > 0, v.exp(), 2 - v) + (v < 0.5) * 1.0,
    "scaled sum": lambda v: (
        torch.add(v, torch.ones_like(v), alpha=3) * 0 + torch.add(0 * v, v, alpha=2)
    ),
    "in place": in_place,
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_program_agrees_with_its_function_on_new_inputs(function):
    # Zeros and ones in the example must not be mistaken for constants.
    program, _ = unroll(function, torch.tensor([0.0, 1.0, 1.0], dtype=torch.float64))
    inputs = torch.randn(9, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    results = torch.stack([result.expand(9) for result in program(inputs.T.unbind())], 1)
    torch.testing.assert_close(results, torch.stack([function(row).flatten() for row in inputs]))


def test_unused_and_trivial_work_is_dropped():
    first, both = unroll(
        lambda v: v[0].exp() * 1, torch.ones(2), lambda v: v[0].exp().sin() + 0 * v[1].log()
    )
    assert (len(first.steps), len(both.steps)) == (1, 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda v: v if v[0] > 0 else -v,
        lambda v: v * v[0].item(),
        lambda v: v.sort().values,
        lambda v: v.view(torch.int32),
        lambda v: v.repeat(1000).exp(),
    ],
)
def test_what_cannot_be_unrolled_is_declined(function):
    with pytest.raises(NotImplementedError):
        unroll(function, torch.ones(3))


def test_a_value_keeps_the_nan_of_zero_times_nan():
    program, _ = unroll(lambda v: 0 * v.log(), torch.ones(1))
    assert program([torch.tensor([1.0, -1.0])])[0].isnan().tolist() == [False, True]
