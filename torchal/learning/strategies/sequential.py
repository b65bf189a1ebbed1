"""Pick by pick, the input that most improves a design criterion at the latest fit."""

from dataclasses import KW_ONLY, dataclass, replace

import torch
from torch import Tensor

from torchal.design.criteria import Criterion, require_criterion
from torchal.design.greedy.picks import greedy
from torchal.design.identifiability import require_centred_if_linear
from torchal.design.losses import MatrixCriterion
from torchal.design.spaces import Space, require_space
from torchal.estimation.compiled.choice import repeated
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.pipeline import estimate
from torchal.learning.strategy import Batch, Look, Plan, Setting, Strategy
from torchal.models.arrays import require_count
from torchal.numerics.linalg import gram_root
from torchal.numerics.matching import nearest_rows
from torchal.numerics.streams import Streams

_PILOT_PER_PARAMETER = 2
_HEDGE_PERIOD = 5
_ENSEMBLE_GROWTH = 1.25
"""An ensemble is fitted afresh or not at all, so it waits for this many times the labels."""
_NEAR_ENOUGH = 0.03
"""A refit only steers the next picks, so it may stop this many standard errors short."""


@dataclass(frozen=True)
class _Refit(Look):
    searched: int
    """How many labels there were at the last fit that used restarts."""


@dataclass(frozen=True)
class Sequential(Strategy):
    """Ask for the `batch` inputs of `space` that most improve `criterion`, refit, and repeat.

    Each pick counts the earlier ones of its batch. With `DOptimal()` it is the input with the
    largest prediction variance. With `repeats=False` no input is asked for twice.

    The picks of a linear Gaussian model depend on no label, so it is fitted only at the end. Other
    models first get two random inputs for each parameter, unless they are linear and have a prior.
    The model is trusted throughout: if it may be wrong, use `Auto`.
    """

    space: Space
    criterion: Criterion
    batch: int = 1
    _: KW_ONLY
    repeats: bool = True

    def __post_init__(self) -> None:
        require_space(self.space)
        require_criterion(self.criterion)
        require_count(self.batch, "batch")

    def prepare(self, setting: Setting) -> None:
        setting.require_dense("Sequential")
        count = len(self._nodes(setting))
        if not self.repeats and count < setting.budget:
            raise ValueError(
                f"budget={setting.budget} is above the {count} different inputs of the space; "
                "lower it, or allow repeats."
            )
        require_centred_if_linear(setting.model, self._nodes(setting))
        self._is_blind(setting)  # a criterion that does not suit the model raises here

    def footprint(self, setting: Setting) -> int:
        if self._is_blind(setting):
            return 0
        size, outputs = len(setting.model.start), setting.model.output_count
        looks = setting.budget // self.batch * size * (setting.restarts + 4)
        return 4 * size * outputs * (len(self._nodes(setting)) + setting.budget) + looks

    def plan(self, setting: Setting, batch: Batch) -> Plan:
        count = min(self.batch, setting.budget - batch.labels)
        if self._is_blind(setting):
            return Plan(self._without_labels(setting, batch, count))
        pilot = _pilot(setting)
        if batch.labels < pilot:
            drawn = self._at_random(setting, batch, min(count, pilot - batch.labels))
            rest = self._picks(setting, torch.cat([batch.data.x, drawn], 1), count - drawn.shape[1])
            return Plan(torch.cat([drawn, rest], 1))
        with repeated(setting.budget // self.batch):
            look = self._refit(setting, batch)
        fits = (look or batch.looks[-1]).fits
        picks = self._picks(setting, batch.data.x, count, fits)
        return Plan(self._hedged(setting, batch, picks, fits) if self.repeats else picks, look)

    def _hedged(self, setting: Setting, batch: Batch, picks: Tensor, fits: Estimate) -> Tensor:
        """`picks`, with a few random inputs in their place wherever the fit needed a weak prior.

        Such a fit can be a step, whose picks all fall on the step and so never show it to be wrong.
        """
        if not fits.ridge.any():
            return picks
        count = picks.shape[1]
        slots = torch.arange(batch.labels, batch.labels + count, device=picks.device)
        random = fits.ridge.any(1)[:, None] & (slots % _HEDGE_PERIOD == 0)
        return picks.index_put((random,), self._at_random(setting, batch, count)[random])

    def _nodes(self, setting: Setting) -> Tensor:
        def lay_out() -> Tensor:
            nodes = setting.bind(self.space).cells(setting.model.device)[0].flatten(0, 1)
            return nodes if self.repeats else nodes.unique(dim=0)

        return setting.once(("nodes", self.space, self.repeats), lay_out)

    def _objective(self, setting: Setting, theta: Tensor) -> MatrixCriterion:
        model, population = setting.model, setting.population
        return self.criterion.matrix(model, theta, lambda: population.quadrature(model.device))

    def _is_blind(self, setting: Setting) -> bool:
        """Whether the picks are the same whatever the labels."""

        def decide() -> bool:
            model = setting.model
            normal = Streams(0, range(1), model.device).normal("criterion", 3, len(model.start))
            targets = self._objective(setting, model.scatter(normal[0])).target
            steady = targets is None or torch.allclose(targets, targets[:1], rtol=1e-6, atol=0)
            return steady and setting.has_fixed_information

        return setting.once(("blind", self.criterion), decide)

    def _without_labels(self, setting: Setting, batch: Batch, count: int) -> Tensor:
        x, labels = batch.data.x, batch.labels
        whole = setting.once(
            ("picks", self), lambda: self._picks(setting, x[:1, :0], setting.budget)
        )
        if not (x == whole[:, :labels]).all():
            return self._picks(setting, x, count)
        # Only a single run can be told other inputs than it asked for.
        stop = labels + count if len(x) == 1 else setting.budget
        return whole[:, labels:stop].expand(len(x), -1, *x.shape[2:])

    def _at_random(self, setting: Setting, batch: Batch, count: int) -> Tensor:
        if self.repeats:
            arrivals = batch.arrivals[:, batch.labels : batch.labels + count]
            return setting.bind(self.space).nearest(arrivals.flatten(0, 1)).view_as(arrivals)
        nodes = self._nodes(setting)
        lots = batch.streams.uniform("design", len(nodes)) + _unused(nodes, batch.data.x)
        return nodes[lots.topk(count).indices]

    def _refit(self, setting: Setting, batch: Batch) -> _Refit | None:
        """Go on from the last fit, and search afresh each time the labels have doubled."""
        last = batch.looks[-1] if batch.looks else None
        if isinstance(last, _Refit) and last.fits.ensemble is not None:
            if batch.labels < _ENSEMBLE_GROWTH * last.searched:
                return None
        elif isinstance(last, _Refit) and batch.labels < 2 * last.searched:
            start, ridge = last.theta[:, None], last.fits.ridge
            tolerance = _NEAR_ENOUGH**2 / batch.data.y[0].numel()  # of a value near half that
            solver = replace(setting.solver, tolerance=tolerance, damping=1e-6, slight=0.1)
            fits = estimate(setting.model, batch.data, start, ridge=ridge, solver=solver)
            return _Refit(batch.labels, fits, last.searched)
        fits = setting.fitter(batch, wary=True, brief=True)(batch.data, setting.starts(batch))
        return _Refit(batch.labels, fits, batch.labels)

    def _picks(
        self, setting: Setting, x: Tensor, count: int, fits: Estimate | None = None
    ) -> Tensor:
        """The `count` inputs to add to `x`, at these fits or else at the module's parameters."""
        if count == 0:
            return x[:, :0]
        model, nodes = setting.model, self._nodes(setting)
        # Picks from a singular start leave rounding errors behind, so start afresh after them.
        if 0 < (first := len(model.start) - x.shape[1]) < count:
            early = self._picks(setting, x, first, fits)
            later = self._picks(setting, torch.cat([x, early], 1), count - first, fits)
            return torch.cat([early, later], 1)
        theta = model.start.expand(len(x), -1) if fits is None else fits.theta
        objective = self._objective(setting, theta)
        if fits is not None and objective.target is not None:
            target = objective.target.expand(len(theta), -1, -1)
            objective = type(objective)(fits.in_coordinates(target))
        with torch.inference_mode():  # a single run spends its time in dispatch, and this cuts it
            rows = torch.cat([x, nodes.expand(len(x), *nodes.shape)], 1)
            if fits is None:
                factors, prior = model.factors(theta, rows), model.prior_precision.expand_as(theta)
            else:
                factors, prior = fits.factors(model, rows), fits.prior_precision(model)
            known, candidates = factors.split_with_sizes([x.shape[1], len(nodes)], 1)
            available = candidates.sum((2, 3)).isfinite()
            picks = greedy(
                candidates.nan_to_num(0, 0, 0),
                objective,
                count,
                fixed=gram_root(known.flatten(1, 2), prior),
                repeats=self.repeats,
                available=available if self.repeats else available & _unused(nodes, x),
            )
        return nodes[picks.indices]


def _pilot(setting: Setting) -> int:
    """How many random inputs come before the first fit."""
    model = setting.model
    if model.has_prior and model.is_linear:  # one optimum, which the prior keeps finite
        return 1
    return min(_PILOT_PER_PARAMETER * len(model.start), -(-setting.budget // 2))


def _unused(nodes: Tensor, x: Tensor) -> Tensor:
    """Which nodes, (R, K), are left once each of the rows `x` has used up its nearest.

    Inputs often come back rounded, from a file or in single precision.
    """
    used = nearest_rows(x.flatten(0, 1), nodes).view(x.shape[:2])
    return used.new_ones(len(x), len(nodes), dtype=torch.bool).scatter_(1, used, False)
