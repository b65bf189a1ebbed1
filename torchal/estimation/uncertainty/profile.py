"""Profile-likelihood limits, every end of every interval in one batch.

Each end is a problem of its own: the fit's objective, plus a spring that draws one quantity
towards a goal. Wherever it comes to rest is a point of that quantity's profile, and the spring's
tension is the profile's slope there. So Newton's method can move the goal, for any differentiable
quantity and inside any bounds. An end that the search cannot establish is left open.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchal.models.model import BoundModel
from torchal.numerics.information import Information
from torchal.numerics.linalg import gram_root
from torchal.numerics.optimiser.lbfgs import LBFGS, Status
from torchal.numerics.optimiser.walker import Evaluation, Objective

Targets = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From points, (B, P), and which quantity each is for, (B,), to those values and gradients."""

_SOLVER = LBFGS(1e-6, max_iterations=25, damping=1e-6)
_ROUNDS, _MOST_FAILURES = 24, 4
_STIFFNESS = 100.0
_CLOSE = 5e-3
"""Newton's last step, which is not checked, leaves about the square of this."""
_FARTHEST, _MOST_FOLDS = 1e3, math.log(1e4)
"""An end is open beyond so many first steps, or on a log scale beyond so many folds."""


class Scales(NamedTuple):
    """How far each of q intervals reaches.

    At a limit, the objective has risen by as much as its quadratic approximation does at the Wald
    margin. So the errors set the scale, with all that they allow for, and the profile the shape.
    """

    margins: Tensor
    reaches: Tensor
    """Where a margin is too wide to mean anything, the rise is half the square of this."""
    logs: Tensor
    """Which quantities are logarithms."""


class _Points(NamedTuple):
    """One point on each profile."""

    distance: Tensor
    """Of the quantity from its estimate."""
    height: Tensor
    """The root of the share of the rise, which is 1 at the limit and about linear in distance."""
    theta: Tensor

    def select(self, rows: Tensor) -> "_Points":
        return _Points(*(field[rows] for field in self))

    def take(self, rows: Tensor, marks: Tensor, other: "_Points") -> None:
        for own, new in zip(self, other, strict=True):
            own[rows[marks]] = new[marks]


@torch.inference_mode()
def profile_limits(
    model: BoundModel,
    objective: Callable[[int], Objective],
    theta: Tensor,
    targets: Targets,
    scales: Scales,
) -> tuple[Tensor, Tensor]:
    """The low and the high limits, (q,). `objective` makes the fit's, for so many problems."""
    search = _Search(model, objective(2 * len(scales.logs)), theta, targets, scales)
    search.run(torch.where(search.goals > 0)[0])
    search.run(search.refuted())
    # A search that got nowhere on either side is no ground to claim far more than the errors do.
    ends = search.ends.view(2, -1)
    ends = ends.where(ends.amax(0) > scales.margins.clamp(max=1e300) / 4, scales.margins)
    low, high = (search.centres + search.sides * ends.flatten()).chunk(2)
    return low, high


class _Search:
    """The state of 2q ends, the low ones first."""

    def __init__(
        self,
        model: BoundModel,
        objective: Objective,
        theta: Tensor,
        targets: Targets,
        scales: Scales,
    ) -> None:
        self.model, self.objective, self.targets, self.theta = model, objective, targets, theta
        margins, reaches, self.logs = (field.repeat(2) for field in scales)
        count, start = len(scales.logs), theta.repeat(len(margins), 1)
        number, known = torch.arange(2 * count, device=theta.device), margins.isfinite()
        self.which, self.sides = number % count, 2 * (number // count).to(theta) - 1
        self.least, _, root = objective(theta[None], number[:1], True)
        assert root is not None
        self.centres, gradients = targets(start, self.which)
        basis = Information.from_root(root).basis[0]
        errors = (gradients @ basis).norm(dim=1)

        self.goals = margins.clamp(max=1).where(self.logs, margins.where(known, self.centres.abs()))
        # An estimate that has run away may have all the way back to go.
        home = self.sides * (targets(model.start.expand_as(start), self.which)[0] - self.centres)
        farthest = (_MOST_FOLDS + 3 * self.goals).where(self.logs, _FARTHEST * self.goals)
        self.farthest = farthest + home.nan_to_num(0, 0, 0).clamp(min=0)
        self._margins, self.is_regular = margins, margins < farthest
        self.trusts_jumps = self.is_regular | (home > 0)
        """Farther from the module's start, a jump may be a search that has lost a narrow valley."""
        self.rises = (margins / errors).fmax(0.8 * reaches).where(
            self.is_regular, reaches
        ).square() / 2
        self.tensions = (2 * self.rises / margins).nan_to_num(0)
        moves = gradients @ basis @ basis.T * (known * self.sides * self.goals / errors**2)[:, None]
        scaled = start * (moves / start).clamp(-3, 3).exp()
        self.starts = self._within(start, scaled.where(model.positive, start + moves))
        self.inside = _Points(torch.zeros_like(errors), torch.zeros_like(errors), start)
        self.outside, self.ends = (torch.full_like(errors, torch.inf) for _ in range(2))
        self.failures = torch.zeros_like(number)

    def run(self, rows: Tensor) -> None:
        for _ in range(_ROUNDS):
            if len(rows):
                rows = self._advance(rows)

    def refuted(self) -> Tensor:
        """Reopen the ends beyond which a search from the module's own start finds lower ground.

        A path from the fit can be trapped, as by a curve that has become a step. Where both limits
        are near Wald's, the objective is too regular for that.
        """
        usual = ((self.ends / self._margins).log().abs() < 0.25).view(2, -1).all(0).repeat(2)
        (rows,) = torch.where(~usual & self.ends.isfinite())
        if len(rows) == 0:
            return rows
        beyond = 0.05 * (self.ends[rows] + self.goals[rows])
        self.goals[rows] = self.ends[rows] + beyond.clamp(max=0.2).where(self.logs[rows], beyond)
        self.starts[rows], self.tensions[rows] = self.model.start, 0.0
        here = self._settled(rows, self.inside.theta[rows])[0]
        lower = (here.height < 1) & (here.distance > self.ends[rows].lerp(self.goals[rows], 0.1))
        self.inside.take(rows, lower, here)
        rows = rows[lower]
        self.starts[rows], self.goals[rows] = here.theta[lower], 2 * here.distance[lower]
        self.ends[rows], self.outside[rows], self.failures[rows] = torch.inf, torch.inf, 0
        return rows

    def _advance(self, rows: Tensor) -> Tensor:
        """Take one step at these ends, and return those that need more."""
        before, goal = self.inside.select(rows), self.goals[rows]
        self._mend_starts(rows[~self.is_regular[rows]])
        here, tension, sound = self._settled(rows, before.theta)
        below = here.height < 1  # which an unfinished search shows too, but not the opposite
        self.inside.take(rows, below & (here.distance > before.distance), here)
        self.outside[rows] = here.distance.where(sound & ~below, torch.inf).minimum(
            self.outside[rows]
        )
        low, high = self.inside.distance[rows], self.outside[rows]
        newton = here.distance + (1 - here.height) * 2 * self.rises[rows] * here.height / tension

        close = (
            sound & ((here.height - 1).abs() < _CLOSE) & ((newton / here.distance - 1).abs() < 0.05)
        )
        stuck = below & (here.distance - before.distance < 1e-3 * (goal - before.distance))
        # A curve that steepens for ever meets a wall, which no search ends at and no spring passes.
        walled = stuck & (tension * (goal - here.distance) > 4 * self.rises[rows])
        stuck = stuck & sound | walled
        bracket = low.where(walled, high).where(self.trusts_jumps[rows], torch.inf)
        self.ends[rows] = newton.where(
            close, low.where(stuck & self._on_a_bound(here.theta), bracket)
        )

        longest = 4 * low.maximum(goal / 4)
        longest = longest.minimum(low + 2 + low / 4).where(self.logs[rows], longest)
        ceiling = high.where(high.isfinite(), longest.minimum(1.01 * self.farthest[rows]))
        trusted = sound & (tension > 0) & (newton > low) & (newton < ceiling)
        fallback = ((low + high) / 2).where(high.isfinite(), ceiling)
        again = ~sound & (~below | (here.distance < 0.9 * goal))
        self.failures[rows] += again
        self.goals[rows] = goal.where(again, newton.where(trusted, fallback))
        self.tensions[rows] = tension.where(trusted, 0.0)
        self.starts[rows] = here.theta.where(
            again[:, None], self._along(before, here, self.goals[rows])
        )
        ended = close | stuck | (high - low < 1e-3 * low) | (low >= self.farthest[rows])
        return rows[~ended & (self.failures[rows] <= _MOST_FAILURES)]

    def _mend_starts(self, rows: Tensor) -> None:
        """Start no higher than where the quantity alone is moved to its goal, from inside.

        A search that begins with a taut spring may fling what the data hardly see onto a plateau,
        which would pass for the limit.
        """
        if len(rows) == 0:
            return
        theta, (spring, pulls) = self.inside.theta[rows], self._spring(rows)
        units = theta.abs().where(theta != 0, 1.0)
        slopes = self.targets(theta, self.which[rows])[1] * units
        gaps = self.sides[rows] * (pulls - self.inside.distance[rows])
        moves = slopes * (gaps / slopes.square().sum(1))[:, None]
        moved = self._within(
            theta, (theta * moves.exp()).where(self.model.positive, theta + units * moves)
        )
        own = torch.arange(len(rows), device=rows.device)
        new, old = spring(torch.cat([moved, self.starts[rows]]), own.repeat(2), False)[0].chunk(2)
        self.starts[rows] = moved.where((new < old)[:, None], self.starts[rows])

    def _spring(self, rows: Tensor) -> tuple["_Spring", Tensor]:
        """With the distances at which it is anchored."""
        stiffness = 2 * _STIFFNESS * self.rises[rows] / self.goals[rows].square()
        pulls = self.goals[rows] + self.tensions[rows] / stiffness
        return _Spring(self, rows, self.centres[rows] + self.sides[rows] * pulls, stiffness), pulls

    def _settled(self, rows: Tensor, safe: Tensor) -> tuple[_Points, Tensor, Tensor]:
        """Where each spring comes to rest, its tension, and whether the search for that ended."""
        spring, pulls = self._spring(rows)
        sides, rises, stiffness = self.sides[rows], self.rises[rows], spring.stiffness
        box = self.model.limits if self.model.is_bounded else None
        found = _SOLVER.minimize(spring, self.starts[rows], box=box)
        if (found.status == Status.NOT_FINITE).any():
            starts = safe.where((found.status == Status.NOT_FINITE)[:, None], found.point)
            found = _SOLVER.minimize(spring, starts, box=box)
        distances = sides * (self.targets(found.point, self.which[rows])[0] - self.centres[rows])
        tensions = stiffness * (pulls - distances)
        shares = (found.value - tensions.square() / stiffness / 2) / rises - 1
        here = _Points(distances, shares.clamp(min=0).sqrt(), found.point)
        return here, tensions, (found.status == Status.CONVERGED) | (found.status == Status.STALLED)

    def _on_a_bound(self, theta: Tensor) -> Tensor:
        model = self.model
        vanished = model.positive & (theta < 1e-3 * self.theta.minimum(model.start))
        return ((theta <= model.lower) | (theta >= model.upper) | vanished).any(1)

    def _along(self, first: _Points, second: _Points, distance: Tensor) -> Tensor:
        """The point at that distance on the path through two: geometric where it changes fast."""
        share = ((distance - first.distance) / (second.distance - first.distance))[:, None]
        ratio = second.theta / first.theta
        geometric = self.model.positive | (ratio.log().abs() > 0.5)
        straight = first.theta.lerp(second.theta, share)
        return self._within(first.theta, (first.theta * ratio**share).where(geometric, straight))

    def _within(self, safe: Tensor, points: Tensor) -> Tensor:
        points = points.clamp(self.model.lower, self.model.upper)
        return points.where(points.isfinite() & self.model.limits.contain(points), safe)


@dataclass(frozen=True)
class _Spring:
    """The objective of the ends numbered `ends`. At the fit, its own part is their rise."""

    search: _Search
    ends: Tensor
    anchors: Tensor
    stiffness: Tensor

    def __call__(self, point: Tensor, rows: Tensor, with_root: bool) -> Evaluation:
        search, ends = self.search, self.ends[rows]
        value, gradient, root = search.objective(point, ends, with_root)
        values, gradients = search.targets(point, search.which[ends])
        weights = self.stiffness[rows].sqrt()
        stretch, factor = weights * (values - self.anchors[rows]), weights[:, None] * gradients
        if root is not None:
            root = gram_root(torch.cat([root, factor[:, None]], dim=1))
        value = value - search.least + search.rises[ends] + stretch.square() / 2
        return Evaluation(value, gradient + stretch[:, None] * factor, root)
