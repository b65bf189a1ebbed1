"""From labels and a pooled fit to the fit of the groups."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace

from torchal.estimation.diagnostics.verdict import require_begun
from torchal.estimation.groups.mixed import Beliefs, first_guess, mixed_estimate
from torchal.estimation.groups.model import GroupedModel, read_labels
from torchal.estimation.groups.result import GroupedFit, MixedFit
from torchal.estimation.groups.separate import separate_estimate
from torchal.estimation.observations import Observations
from torchal.estimation.result import Fit
from torchal.estimation.solve.estimates import Estimate
from torchal.models.group_sd import GroupSd
from torchal.models.model import BoundModel


def in_groups(
    base: BoundModel,
    data: Observations,
    groups: object,
    separate: Collection[str],
    random: Collection[str],
) -> tuple[GroupedModel, Observations]:
    """The groups are numbered in the order of their first rows."""
    labels = read_labels(groups, data.y.shape[1])
    grouped = GroupedModel(base, list(dict.fromkeys(labels)), separate, random)
    return grouped, replace(data, x=grouped.joined(data.x[0], grouped.numbers(labels))[None])


def grouped_fit(
    model: GroupedModel, data: Observations, pooled: Estimate, random: Mapping[str, GroupSd | None]
) -> Fit:
    """From the fit of the base model to all the rows as one group."""
    theta = pooled.theta[:, model.source]
    if model.separate:
        best = separate_estimate(model, data, theta)
        require_begun(model, data, best)
    else:
        best = pooled
    if not random:
        return GroupedFit(model, data, best)
    beliefs = Beliefs.of(model, random)
    _require_groups(model.labels, random)
    start = first_guess(model, data.filled(), best, beliefs)
    return MixedFit(data, mixed_estimate(data.filled(), start, beliefs), beliefs)


def _require_groups(labels: Sequence[Hashable], random: Mapping[str, GroupSd | None]) -> None:
    for name, sd in random.items():
        if len(labels) == 1 and (sd is None or sd.kind == "start"):
            raise ValueError(
                f"One group cannot show how {name} varies between groups; add groups, or give its "
                f"sd a prior, as in random={{{name!r}: GroupSd(0.2, 'prior')}}."
            )
