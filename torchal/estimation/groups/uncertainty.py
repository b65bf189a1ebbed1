"""The uncertainty of a mixed fit, which allows for that of its variances."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchal.estimation.groups.mixed import Beliefs, Mixed
from torchal.estimation.groups.model import GroupedModel
from torchal.estimation.groups.variances import LinearMixed, Scores, Solution, scores
from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.uncertainty.covariance import Covariance
from torchal.estimation.uncertainty.delta_method import Evaluate, Uncertainty
from torchal.estimation.uncertainty.intervals import Interval, wald
from torchal.estimation.uncertainty.levels import critical_value, critical_values
from torchal.numerics.streams import Streams

_HALVINGS = 24


@dataclass(frozen=True, kw_only=True)
class MixedCovariance(Covariance):
    """Variances with a prior are integrated out. The others give Satterthwaite's freedom."""

    weights: Tensor
    """The posterior's, (K,), over the `nodes`."""
    nodes: Solution
    sds: Tensor
    """Between groups, (q,): the root mean square over the nodes."""
    slopes: Tensor
    """The derivatives of theta's covariance, (v, P, P), in v whitened variances."""

    def reach(self, gradients: Tensor, level: float) -> Tensor:
        rows = gradients @ self.information.basis[0]
        variances = (gradients @ self.root[0]).square().sum(1)
        doubt = torch.einsum("qp,vpr,qr->qv", rows, self.slopes, rows).square().sum(1)
        freedom = (2 * variances.square() / doubt).nan_to_num(1e9, 1e9).clamp(0.1, 1e9)
        normal = critical_value(level, torch.inf)
        reach = critical_values(level, self.with_growth(freedom, gradients))
        widening = self._half_width(rows, level) / (normal * variances.sqrt())
        reach = reach * widening.nan_to_num(1, 1)
        return reach.where(freedom > 0.1, torch.inf)  # the groups cannot show their own variance

    def _half_width(self, rows: Tensor, level: float) -> Tensor:
        """Of the interval around each estimate that holds `level` of its mixture of normals."""
        centres, errors = self.nodes.step @ rows.T, (rows @ self.nodes.root).norm(dim=2)
        # Chebyshev's inequality bounds it.
        width = (self.weights @ (centres.square() + errors.square()) / (1 - level)).sqrt() / 2
        step = width
        for _ in range(_HALVINGS):
            ends = torch.stack([centres - width, -centres - width]) / errors
            step = step / 2
            width = (
                width + step * (self.weights @ torch.special.ndtr(ends).sum(0) - 1 + level).sign()
            )
        return width


class MixedUncertainty(Uncertainty):
    """The distance to a limit has two parts, which add as variances do.

    One is that so few groups need not average to the typical one. The rest is a profile's, with
    the effects held. One over the effects too would favour steep curves, at which the slightest
    effects can follow the noise.
    """

    _model: GroupedModel
    _always_profiles = True

    def __init__(
        self, model: GroupedModel, data: Observations, fit: Estimate, covariance: MixedCovariance
    ) -> None:
        super().__init__(model, data, fit, covariance)
        places = model.places[0, model.random]
        sds = covariance.sds * self._theta.where(model.positive, 1.0)[places]
        self._between = torch.zeros_like(self._theta).index_copy(0, places, sds) ** 2 / len(
            model.labels
        )

    def _profiled(
        self, limits: Interval, evaluate: Evaluate, reach: Tensor, logs: Tensor
    ) -> Interval:
        gradients, centres = evaluate(self._theta[None])[1][0], limits.estimate
        between = gradients.square() @ self._between
        share = (limits.stderr.square() / between).clamp(max=1).nan_to_num(1)
        rest = (limits.stderr.square() - share * between).clamp(min=0).sqrt()
        within = super()._profiled(wald(centres, rest, reach, logs), evaluate, reach, logs)
        # The groups' part follows a path of the parameters, so that it bends with the quantity.
        moves = gradients * self._between * (reach * (share / between).sqrt())[:, None]

        def distance(values: Tensor) -> Tensor:
            return (values / centres).log().where(logs, values - centres)

        def limit(side: int, inner: Tensor) -> Tensor:
            points = self._model.shifted(self._theta, side * moves.nan_to_num(0, 0, 0))
            outer = side * distance(evaluate(points)[0].diagonal())
            # A quantity that turns back, as a ratio does past a pole, has no limit on that side.
            total = side * outer.where(outer >= 0, torch.inf).hypot(distance(inner))
            return (centres * total.exp()).where(logs, centres + total)

        return limits._replace(low=limit(-1, within.low), high=limit(1, within.high))


def mixed_covariance(mixed: Mixed, linear: LinearMixed, beliefs: Beliefs) -> MixedCovariance:
    at_mode = linear.solved(mixed.sds[None])
    found = scores(at_mode)
    sds, log_weights = _nodes(mixed.sds, found, beliefs)
    nodes = linear.solved(sds)
    log_weights = (log_weights + nodes.log_likelihood).nan_to_num(-torch.inf)
    kept = log_weights > log_weights.max() - 30
    weights, nodes = log_weights[kept].softmax(0), Solution(*(field[kept] for field in nodes))
    nodes = nodes._replace(step=nodes.step - at_mode.step)
    parts = torch.cat([nodes.root, nodes.step[..., None]], dim=2)
    average = torch.einsum("k,kpa,kra->pr", weights, parts, parts)
    root = linear.information.basis @ torch.linalg.cholesky_ex(average).L
    if not mixed.has_freedom:
        root = root * torch.nan
    return MixedCovariance(
        root,
        linear.information,
        mixed.fit.freedom,
        weights=weights,
        nodes=nodes,
        sds=(weights @ sds[kept].square()).sqrt(),
        slopes=_slopes(mixed, at_mode, found, beliefs),
    )


def _nodes(mode: Tensor, found: Scores, beliefs: Beliefs) -> tuple[Tensor, Tensor]:
    """A Latin hypercube of sds, (K, q), logistic on the log scale, and its prior's log weights."""
    count = min(64 * int(beliefs.has_prior.sum()) ** 2, 1024) or 1
    ranks = Streams(0, range(1), mode.device).uniform("sds", count, len(mode))[0].argsort(0)
    levels = (ranks.to(mode) + 0.5) / count
    information = beliefs.with_prior(found, mode.square())[1].diag()
    widths = (4 * mode**4 * information).rsqrt().where(beliefs.has_prior, 0.0)
    sds = mode * (widths * levels.logit()).exp()
    logs = sds.log() - (sds / beliefs.sds).square() / 2 - (levels * (1 - levels)).log()
    return sds, logs.where(beliefs.has_prior, 0.0).sum(1)


def _slopes(mixed: Mixed, solution: Solution, found: Scores, beliefs: Beliefs) -> Tensor:
    """Whitened by the information of the variances, the last of which is the noise's logarithm."""
    variances, root = mixed.sds.square(), solution.root[0]
    shared = solution.shared[0] @ root.T
    slopes = torch.einsum("gjp,gjr->jpr", shared, shared)
    # Scaling all the variances together scales the covariance, which gives the noise's part.
    slopes = torch.cat([slopes, (root @ root.T - torch.tensordot(variances, slopes, 1))[None]])
    across = found.traces / 2 - found.information @ variances
    own = (mixed.fit.freedom / 2 - variances @ across).clamp(min=1e-6)
    information = torch.block_diag(found.information + found.floor.diag(), own)
    information[-1, :-1] = information[:-1, -1] = across
    is_estimated = beliefs.known.new_full((1,), mixed.model.likelihood.estimates_dispersion)
    free = torch.cat([~beliefs.known & ~beliefs.has_prior, is_estimated])
    lower = torch.linalg.cholesky_ex(information[free][:, free]).L
    whitened = torch.linalg.solve_triangular(lower, slopes[free].flatten(1), upper=False)
    return whitened.view_as(slopes[free])
