from collections import Counter

import numpy as np
import pytest
import scipy.optimize
import torch
from torch.func import jacfwd, vmap

from torchal.numerics.linalg import gram_root
from torchal.numerics.optimiser.curvature import Curvature, Limits, Pair
from torchal.numerics.optimiser.fisher import Root
from torchal.numerics.optimiser.lbfgs import LBFGS, Quorum, Status
from torchal.numerics.optimiser.walker import Evaluation, TorchWalker

TIMES = torch.linspace(0, 4, 30, dtype=torch.float64)


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


class Squares:
    """Half the sum of squares of curve(point) - targets[row], which counts its own calls."""

    def __init__(self, curve, targets, jacobian=None):
        self.curve, self.targets = curve, targets
        self.jacobian = jacobian or vmap(jacfwd(curve))
        self.calls = Counter()

    def __call__(self, point, rows, with_root):
        self.calls.update(points=len(rows), roots=len(rows) * with_root)
        residuals, jacobian = vmap(self.curve)(point) - self.targets[rows], self.jacobian(point)
        gradient = (residuals[:, None] @ jacobian)[:, 0]
        root = gram_root(jacobian) if with_root else None
        return Evaluation(residuals.square().sum(1) / 2, gradient, root)


def decay(point):
    return point[0] * (-point[1] * TIMES).exp() + point[2]


def decay_jacobian(points):
    fall = (-points[:, 1:2] * TIMES).exp()
    return torch.stack([fall, -points[:, :1] * TIMES * fall, torch.ones_like(fall)], dim=2)


def decays(count):
    targets = decay(tensor([3, 1.2, 0.5])) + 0.1 * normal(count, len(TIMES))
    return Squares(decay, targets, decay_jacobian), 1 + 0.3 * normal(count, 3, seed=1)


def linear(matrix, targets):
    return Squares(matrix.mv, targets, lambda points: matrix.expand(len(points), -1, -1))


def test_agrees_with_scipy():
    objective, start = decays(5)
    minimum = LBFGS(tolerance=1e-17).minimize(objective, start)
    assert (minimum.status == Status.CONVERGED).all()
    for found, begin, target in zip(minimum.point, start, objective.targets, strict=True):
        expected = scipy.optimize.least_squares(
            lambda p, target=target: (decay(tensor(p)) - target).numpy(),
            begin.numpy(),
            lambda p: decay_jacobian(tensor(p)[None])[0].numpy(),
            method="lm",
            **dict.fromkeys(["xtol", "ftol", "gtol"], 1e-15),
        )
        np.testing.assert_allclose(found, expected.x, rtol=1e-7)


@pytest.mark.parametrize("preconditioned", [True, False])
def test_agrees_with_stock_lbfgs(preconditioned):
    objective, start = decays(1)
    point = start[0].clone().requires_grad_()
    stock = torch.optim.LBFGS(
        [point], max_iter=300, tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe"
    )

    def closure():
        stock.zero_grad()
        loss = (decay(point) - objective.targets[0]).square().sum()
        loss.backward()
        return loss

    stock.step(closure)
    minimum = LBFGS(1e-15, preconditioned=preconditioned).minimize(objective, start)
    assert minimum.status == Status.CONVERGED
    torch.testing.assert_close(minimum.point[0], point.detach(), rtol=1e-6, atol=0)
    assert (objective.calls["roots"] > 0) == preconditioned


def test_two_loop_recursion_is_the_bfgs_update():
    root, gradient, ridge = normal(1, 4, 4).triu(), normal(1, 4, seed=1), tensor([[0.5] * 4])
    hessian = normal(6, 4, seed=2).T @ normal(6, 4, seed=2)
    steps = normal(3, 4, seed=3)
    matrix = root[0].T @ root[0] + ridge[0].diag()
    for step in steps:
        change, image = hessian @ step + ridge[0] * step, matrix @ step
        matrix += change.outer(change) / (change @ step) - image.outer(image) / (image @ step)
    pairs = [Pair(step[:, None], (hessian @ step)[:, None]) for step in steps]
    found = Curvature(Root(root), Root(root).diagonal(), ridge.T, pairs).descent(gradient.T)
    torch.testing.assert_close(found.drop[:, 0], torch.linalg.solve(matrix, gradient[0]))


@pytest.mark.parametrize(
    "options", [{}, {"box": Limits(tensor([0, 0, 0.5]), tensor([3, 9, 9]), tensor([0, 1, 0]) > 0)}]
)
@pytest.mark.parametrize("preconditioned", [True, False])
def test_each_row_follows_the_path_it_would_alone(options, preconditioned):
    objective, start = decays(6)
    solver, start = LBFGS(preconditioned=preconditioned), start.clamp(0.6, 2)
    together = solver.minimize(objective, start, **options)
    assert len(together.iterations.unique()) > 1
    for row in range(len(start)):
        own = Squares(decay, objective.targets[row, None], decay_jacobian)
        alone = solver.minimize(own, start[row, None], **options)
        assert alone.iterations == together.iterations[row]
        torch.testing.assert_close(alone.point[0], together.point[row], rtol=1e-9, atol=0)


def test_a_nan_row_fails_alone():
    objective, start = decays(4)
    clean = LBFGS().minimize(objective, start)
    objective.targets[2, 7] = torch.nan
    spoiled = LBFGS().minimize(objective, start)
    assert spoiled.status.tolist() == [1, 1, Status.NOT_FINITE, 1]
    torch.testing.assert_close(spoiled.point[[0, 1, 3]], clean.point[[0, 1, 3]], rtol=1e-12, atol=0)


def test_backs_out_of_a_nan_region():
    objective = Squares(lambda p: p.log(), tensor([[-6.0]]), lambda p: 1 / p[..., None])
    minimum = LBFGS().minimize(objective, tensor([[5.0]]))
    assert minimum.status == Status.CONVERGED
    assert minimum.point.item() == pytest.approx(np.exp(-6))


def test_a_linear_problem_takes_one_step():
    matrix, targets = normal(20, 4), normal(3, 20, seed=1)
    objective = linear(matrix, targets)
    minimum = LBFGS(damping=0).minimize(objective, torch.zeros(3, 4).double())
    assert minimum.iterations.tolist() == [1, 1, 1]
    assert objective.calls["points"] == 6
    torch.testing.assert_close(minimum.point.T, torch.linalg.lstsq(matrix, targets.T).solution)


def test_curvature_pairs_mend_what_the_fisher_matrix_misses():
    # Jennrich and Sampson's residuals stay large, where Fisher scoring converges only linearly.
    index = torch.arange(1.0, 11.0).double()

    def run(**settings):
        objective = Squares(
            lambda p: (p[0] * index).exp() + (p[1] * index).sin(),
            (2 + 2 * index)[None],
            lambda p: (
                torch.stack([(p[:, :1] * index).exp(), (p[:, 1:] * index).cos()], 2)
                * index[:, None]
            ),
        )
        return LBFGS(1e-17, **settings).minimize(objective, tensor([[0.3, 0.4]])), objective.calls

    (with_pairs, calls), (without, _) = run(), run(history=0)
    assert with_pairs.status == Status.CONVERGED
    assert with_pairs.value.item() == pytest.approx(without.value.item(), rel=1e-10)
    assert with_pairs.iterations < 0.7 * without.iterations
    assert calls["roots"] < calls["points"]


def test_without_a_fisher_matrix_pairs_beat_gradient_steps():
    objective = linear(normal(80, 40) * torch.logspace(0, -1.5, 40), normal(1, 80, seed=1))
    start = torch.zeros(1, 40).double()
    full, short = (
        LBFGS(preconditioned=False, history=n).minimize(objective, start) for n in (10, 0)
    )
    assert full.status == Status.CONVERGED
    assert full.iterations < short.iterations / 3


def test_the_path_ignores_units():
    objective, start = decays(3)
    units = tensor([2.0**-30, 2.0**30, 1])
    rescaled = Squares(
        lambda p: decay(p * units), objective.targets, lambda p: decay_jacobian(p * units) * units
    )
    plain, odd = LBFGS().minimize(objective, start), LBFGS().minimize(rescaled, start / units)
    assert torch.equal(plain.iterations, odd.iterations)
    torch.testing.assert_close(odd.point * units, plain.point)


@pytest.mark.parametrize("preconditioned", [True, False])
def test_a_box_agrees_with_scipy(preconditioned):
    matrix, targets = normal(30, 6) + 2 * normal(30, 1, seed=2), 3 * normal(25, 30, seed=1)
    lower, upper = tensor([0, 0, -0.1, -np.inf, -0.3, 0]), tensor([np.inf, 0.2, 0.1, 0, np.inf, 0])
    box = Limits(lower, upper, torch.zeros(6, dtype=torch.bool))
    solver = LBFGS(1e-15, preconditioned=preconditioned)
    minimum = solver.minimize(linear(matrix, targets), torch.zeros(25, 6).double(), box=box)
    assert (minimum.status == Status.CONVERGED).all()
    for found, target in zip(minimum.point, targets, strict=True):
        expected = scipy.optimize.lsq_linear(matrix[:, :5], target, (lower[:5], upper[:5]), "bvls")
        np.testing.assert_allclose(found, [*expected.x, 0], atol=1e-6)


def test_a_positive_entry_nears_zero_without_reaching_it():
    box = Limits(tensor([0, -np.inf]), tensor([np.inf, np.inf]), torch.tensor([True, False]))
    objective = linear(tensor([[1, 1], [1, 0.5], [0, 1]]), tensor([[0, -1, 1]]))
    minimum = LBFGS().minimize(objective, tensor([[1, 1]]), box=box)
    assert minimum.status == Status.CONVERGED
    assert 0 < minimum.point[0, 0] < 1e-9
    assert minimum.point[0, 1].item() == pytest.approx(0.5 / 2.25)


def test_says_when_it_ran_out_of_iterations():
    objective, start = decays(1)
    assert LBFGS(max_iterations=2).minimize(objective, start).status == Status.OUT_OF_ITERATIONS


def test_says_when_it_stalled_at_the_edge_of_the_domain():
    objective = Squares(
        lambda p: p + 0 * (p - 1).sqrt(), tensor([[0.0]]), lambda p: p[..., None] ** 0
    )
    minimum = LBFGS().minimize(objective, tensor([[3.0]]))
    assert minimum.status == Status.STALLED
    assert minimum.point.item() == pytest.approx(1)


def test_a_hopeless_rival_is_dropped_but_never_the_first():
    objective, _ = decays(1)
    objective.targets = objective.targets.expand(2, -1)
    crawling, near = [-3, -0.05, 4], [3, 1, 0.5]
    solver = LBFGS(max_iterations=90)
    second = solver.run(TorchWalker.of(objective), tensor([near, crawling]), rivals=2)
    assert second.status.tolist() == [Status.CONVERGED, Status.OUTRUN]
    assert (
        solver.run(TorchWalker.of(objective), tensor([crawling, near]), rivals=2).status[0]
        != Status.OUTRUN
    )


def test_a_quorum_drops_the_rivals_above_it_and_a_favourite_only_for_another():
    objective, _ = decays(1)
    objective.targets = objective.targets.expand(4, -1)
    slow, near, close = [-3, -0.05, 4], [3, 1, 0.5], [3, 1.1, 0.5]

    def dropped(starts, quorum):
        solver = LBFGS(max_iterations=90, patience=1e30, quorum=quorum)
        minimum = solver.run(TorchWalker.of(objective), tensor(starts), rivals=4)
        return (minimum.status == Status.OUTRUN).nonzero()[:, 0].tolist()

    assert dropped([near, near, slow, near], Quorum(3)) == [2]
    assert dropped([near, slow, slow, close], Quorum(3)) == []
    assert dropped([slow, near, near, near], Quorum(3)) == []
    assert dropped([slow, near, near, near], Quorum(3, favourites=2)) == [0]


def test_a_quorum_never_drops_a_rival_that_is_lower():
    def wells(point, rows, with_root):  # a bowl at 1, and a deeper and much flatter one at -9
        left = point < 0
        gap = torch.where(left, point + 9, point - 1)
        value = torch.where(left, 1 + 1e-4 * gap**4, 2 + gap**2 / 2)[:, 0]
        slope, root = torch.where(left, 4e-4 * gap**3, gap), torch.where(left, 0.04 * gap.abs(), 1)
        return Evaluation(value, slope, root[..., None] if with_root else None)

    starts = tensor([[2], [3], [4], [-1]])
    minimum = LBFGS(quorum=Quorum(3)).run(TorchWalker.of(wells), starts, rivals=4)
    assert minimum.iterations[3] > minimum.iterations[:3].max()
    assert minimum.value.tolist() == pytest.approx([2, 2, 2, 1], rel=1e-4)
