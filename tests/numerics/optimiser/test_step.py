import pytest
import torch
from torch.utils._pytree import tree_leaves

from torchal.numerics.branches import branchless
from torchal.numerics.optimiser.curvature import Limits
from torchal.numerics.optimiser.fisher import Gram, Root
from torchal.numerics.optimiser.step import Rules, Status, Trial, begun, proposed, step


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def valley(point):
    """Rosenbrock's, as half a sum of squares."""
    x, y = point
    errors = torch.stack([10 * (y - x * x), 1 - x])
    slopes = torch.stack([torch.stack([-20 * x, 10 + 0 * x]), torch.stack([0 * x - 1, 0 * x])])
    fisher = (slopes[:, None] * slopes[:, :, None]).sum(0)
    return Trial(errors.square().sum(0) / 2, (slopes * errors[:, None]).sum(0), Gram(fisher))


def beginning(point, top):
    upper = point.new_tensor([[top], [torch.inf]])
    box = None if top is None else Limits(-upper.abs() - 9, upper, upper < -9)
    rules = Rules(*point.new_tensor([1e-12, 100, 1e-11, 0]), box)
    state = begun(point, valley(point), point.new_full(point.shape[1:], 1e-3), 0 * point[0])
    return proposed(state, rules), rules


def test_a_step_needs_no_values_and_so_reads_none():
    state, rules = beginning(torch.empty(2, 5, dtype=torch.float64, device="meta"), 0.5)
    first = step(state, valley(state.target), rules)
    second = step(first, valley(first.target), rules)
    shapes = [[getattr(leaf, "shape", None) for leaf in tree_leaves(s)] for s in (first, second)]
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize(("top", "best"), [(9.0, [1, 1]), (0.5, [0.5, 0.25])])
def test_shortcuts_change_nothing_and_a_step_leaves_its_state_alone(top, best):
    state, rules = beginning(normal(2, 6).clamp(max=0.4), top)
    for _ in range(40):
        trial = valley(state.target)
        given = [leaf for leaf in tree_leaves((state, trial)) if leaf is not None]
        copies = [leaf.clone() for leaf in given]
        with branchless():
            whole = step(state, trial, rules)
        running, state = state.status == Status.RUNNING, step(state, trial, rules)
        torch.testing.assert_close(given, copies, rtol=0, atol=0, equal_nan=True)
        torch.testing.assert_close(whole.target[:, running], state.target[:, running])
    assert (state.status == Status.CONVERGED).all()
    assert state.iterations.max() < 40
    torch.testing.assert_close(state.point.T, state.point.new_tensor(best).expand(6, -1))


@pytest.mark.parametrize("count", [3, 200])
def test_both_forms_of_a_fisher_matrix_solve_as_lapack_does(count):
    factors, vector = normal(count, 9, 5), normal(5, count)
    matrix, ridge = factors.mT @ factors, vector.abs()
    expected = torch.linalg.solve(matrix + ridge.T.diag_embed(), vector.T).T
    for fisher in (Gram(matrix.permute(1, 2, 0)), Root(torch.linalg.qr(factors).R)):
        torch.testing.assert_close(fisher.solve(fisher.diagonal(), ridge, vector)[0], expected)
