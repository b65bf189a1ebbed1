"""Profile-likelihood limits, every end of every interval in one batch.

Each end is a problem of its own: the fit's objective, plus a spring that draws one quantity
towards a goal. Wherever it comes to rest is a point of that quantity's profile, and the spring's
tension is the profile's slope there. So Newton's method can move the goal, for any differentiable
quantity and inside any bounds.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchal.models.model import BoundModel
from torchal.numerics.information import Information
from torchal.numerics.linalg import gram_root
from torchal.numerics.optimiser.lbfgs import LBFGS, Objective, Status
from torchal.numerics.optimiser.step import Evaluation

Targets = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From points, (B, P), and which quantity each is for, (B,), to those values and gradients."""

_ROUNDS = 24
_STIFFNESS = 100.0
_CLOSE = 5e-3
"""Newton's last step, which is not checked, leaves about the square of this."""
_FARTHEST, _MOST_FOLDS, _LONGEST_FOLD = 1e3, math.log(1e4), 2.0
"""An end is open beyond so many first steps, or on a log scale beyond that and so many folds."""


@dataclass
class _Known:
    """Points of the profiles: how far from the estimate, and the root of the share of the rise."""

    distance: Tensor
    height: Tensor
    theta: Tensor

    def take(self, rows: Tensor, marks: Tensor, other: "_Known") -> None:
        for name, field in vars(self).items():
            field[rows[marks]] = getattr(other, name)[marks]

    def __getitem__(self, rows: Tensor) -> "_Known":
        return _Known(self.distance[rows], self.height[rows], self.theta[rows])


def profile_limits(
    model: BoundModel,
    objective: Callable[[int], Objective],
    theta: Tensor,
    targets: Targets,
    margins: Tensor,
    reaches: Tensor,
    logs: Tensor,
) -> tuple[Tensor, Tensor]:
    """The low and the high limits, (q,), of quantities that are on a log scale where `logs`.

    The objective, for so many problems, rises at each limit by as much as its quadratic
    approximation does at the Wald `margins`. So the errors set the scale, with all that they allow
    for, and the profile gives the shape. Without a margin, it rises by half of `reaches` squared.
    """
    count = len(margins)
    number = torch.arange(2 * count, device=theta.device)
    which, sides, logs = number % count, 2.0 * (number // count).to(theta) - 1, logs.repeat(2)
    evaluate, start = objective(2 * count), theta.repeat(2 * count, 1)
    least, _, root = evaluate(theta[None], number[:1], True)
    assert root is not None
    centres, gradients = targets(start, which)
    basis, margins = Information.from_root(root).basis[0], margins.repeat(2)
    directions, errors = gradients @ basis @ basis.T, (gradients @ basis).norm(dim=1)
    rises = (margins / errors).where(margins.isfinite(), reaches.repeat(2)).square() / 2
    goals = torch.where(
        logs, margins.clamp(max=1), margins.where(margins.isfinite(), centres.abs())
    )
    farthest = torch.where(logs, _MOST_FOLDS + 3 * goals, _FARTHEST * goals)
    farthest = farthest + (
        sides * (targets(model.start.expand_as(start), which)[0] - centres)
    ).nan_to_num(0, 0, 0).clamp(min=0)

    zeros = torch.zeros_like(goals)
    inside = _Known(zeros.clone(), zeros.clone(), start.clone())
    outside = _Known(zeros + torch.inf, zeros + torch.inf, start.clone())
    moves = (sides * goals / errors.square())[:, None] * directions * margins.isfinite()[:, None]
    points = _within(
        model,
        start,
        torch.where(model.positive, start * (moves / start).clamp(-3, 3).exp(), start + moves),
    )
    tensions, ends = (2 * rises / margins).nan_to_num(0), zeros + torch.inf
    solver, rows = LBFGS(1e-7, max_iterations=25, damping=1e-6), number[goals > 0]
    for _ in range(_ROUNDS):
        if len(rows) == 0:
            break
        near, goal, rise = inside[rows], goals[rows], rises[rows]
        stiffness = 2 * _STIFFNESS * rise / goal.square()
        anchors = centres[rows] + sides[rows] * (goal + tensions[rows] / stiffness)
        spring = _Spring(evaluate, targets, rows, which[rows], anchors, stiffness, least, rise)
        first = points[rows].where(spring.is_defined(points[rows])[:, None], near.theta)
        found = solver.minimize(spring, first, box=model.limits if model.is_bounded else None)
        stretch = anchors - targets(found.point, which[rows])[0]
        gained = (found.value - rise - stiffness * stretch.square() / 2).clamp(min=0)
        here = _Known(
            sides[rows] * (anchors - stretch - centres[rows]), (gained / rise).sqrt(), found.point
        )
        tension = sides[rows] * stiffness * stretch
        # An unfinished search only shows that the profile is no higher.
        sound, below = found.status != Status.OUT_OF_ITERATIONS, here.height < 1
        inside.take(rows, below & (here.distance > near.distance), here)
        outside.take(rows, sound & ~below, here)

        newton = here.distance + (1 - here.height) * 2 * rise * here.height / tension
        low, high = inside.distance[rows], outside.distance[rows]
        close = (
            sound & ((here.height - 1).abs() < _CLOSE) & ((newton / here.distance - 1).abs() < 0.05)
        )
        blocked = sound & below & (here.distance - near.distance < 1e-3 * (goal - near.distance))
        closed = blocked | (high - low < 1e-3 * low)
        ends[rows] = torch.where(close, newton, torch.where(closed, low, high))
        longest = torch.where(logs[rows], low + _LONGEST_FOLD, torch.inf).minimum(
            4 * low.maximum(goal / 4)
        )
        limit = torch.where(
            high.isfinite(), (low + high) / 2, longest.minimum(1.01 * farthest[rows])
        )
        trusted = (
            sound & (tension > 0) & (newton > low) & (newton < high.where(high.isfinite(), limit))
        )
        again = ~sound & (~below | (here.distance < 0.9 * goal))
        # At a bound the tension is the bound's, and Newton's steps shrink to nothing.
        goals[rows] = torch.where(again, goal, newton.where(trusted, limit))
        tensions[rows] = tension.clamp(min=0) * trusted
        ahead = _along(model, near, here, goals[rows])
        points[rows] = here.theta.where(again[:, None], ahead)
        rows = rows[~(close | closed) & (low < farthest[rows])]
    return (centres + sides * ends).chunk(2)  # type: ignore[return-value]


@dataclass(frozen=True)
class _Spring:
    """The objective of the ends numbered `rows`, in which the fit itself has the value `rise`."""

    objective: Objective
    targets: Targets
    rows: Tensor
    which: Tensor
    anchors: Tensor
    stiffness: Tensor
    least: Tensor
    rise: Tensor

    def __call__(self, point: Tensor, rows: Tensor, with_root: bool) -> Evaluation:
        value, gradient, root = self.objective(point, self.rows[rows], with_root)
        values, gradients = self.targets(point, self.which[rows])
        weights = self.stiffness[rows].sqrt()
        stretch, factor = weights * (values - self.anchors[rows]), weights[:, None] * gradients
        if root is not None:
            root = gram_root(torch.cat([root, factor[:, None]], dim=1))
        value = value - self.least + self.rise[rows] + stretch.square() / 2
        return Evaluation(value, gradient + stretch[:, None] * factor, root)

    def is_defined(self, points: Tensor) -> Tensor:
        value, gradient, _ = self(points, torch.arange(len(points), device=points.device), False)
        return (value + gradient.sum(1)).isfinite()


def _along(model: BoundModel, first: _Known, second: _Known, distance: Tensor) -> Tensor:
    """The point at that distance on the path through two, on a log scale where that can be."""
    share = ((distance - first.distance) / (second.distance - first.distance))[:, None]
    ratio = second.theta / first.theta
    straight = first.theta + share * (second.theta - first.theta)
    return _within(
        model, first.theta, torch.where(model.positive, first.theta * ratio**share, straight)
    )


def _within(model: BoundModel, safe: Tensor, points: Tensor) -> Tensor:
    points = points.clamp(model.lower, model.upper)
    return points.where(points.isfinite() & model.limits.contain(points), safe)
