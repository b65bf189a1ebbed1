"""The way in for many data sets."""

import warnings

import torch

from torchal.errors import ConvergenceWarning, OffsetError, UndefinedError
from torchal.estimation.controls import with_controls
from torchal.estimation.diagnostics.offsets import offset_faults
from torchal.estimation.diagnostics.verdict import require_begun
from torchal.estimation.evidence.layers import is_network
from torchal.estimation.fitting import quiet_fit
from torchal.estimation.many.layout import read_table
from torchal.estimation.many.parts import Batched, Part, Refused, Singles
from torchal.estimation.many.result import Fits
from torchal.estimation.many.search import Search, Solved
from torchal.estimation.many.sets import DataSets
from torchal.estimation.observations import Observations
from torchal.estimation.responses import Errors
from torchal.estimation.result import Fit
from torchal.models.arrays import Array, require_count
from torchal.models.model import Model, require_model
from torchal.numerics.chunks import halving_tiles
from torchal.numerics.optimiser.lbfgs import Status
from torchal.prose import listed


def fit_many(
    model: Model,
    x: Array,
    y: Array,
    *,
    by: object = None,
    weights: Array | None = None,
    trials: Array | None = None,
    censored: Array | None = None,
    errors: Errors | None = None,
    restarts: int | None = None,
    seed: int = 0,
    max_iterations: int = 1000,
) -> Fits:
    """`fit` for each of R data sets, each with its own noise, errors and verdict.

    `y` is (R, n) or (R, n, c), and `x` is shared or has the same leading axis. Sets of different
    lengths come as lists or dicts of arrays, or as one long table in which `by` labels each row.
    NaN in `y` is a missing reading. The other arrays are laid out as `y` is, or shared.

    A set that `fit` would refuse spoils no other, and one warning lists all that did not converge.

    Of more than 500 sets, 64 get `fit`'s whole search first. If one start does as well on those,
    the others get restarts only where their fit fails, leaves a tenth of the variance, or stands
    out. `restarts=` gives every set that many. Networks, untreated controls and a noise power to
    find take a search for each set.
    """
    require_model(model)
    model.require_one_group("fit_many", "Each data set has its own parameters anyway.")
    given = {"y": y, "weights": weights, "trials": trials, "censored": censored}
    sets = DataSets(
        read_table(model, x, {k: v for k, v in given.items() if v is not None}, by), errors
    )
    search = Search(
        sets.model,
        None if restarts is None else require_count(restarts, "restarts", minimum=0),
        require_count(seed, "seed", minimum=0),
        require_count(max_iterations, "max_iterations"),
    )
    if sets.is_refused.all():
        sets.alone(int(sets.counts.argmax()))  # which raises
    fits = _fitted(sets, search)
    if failed := (~fits.converged).nonzero()[:, 0].tolist():
        labels = [fits.labels[number] for number in failed]
        warnings.warn(
            f"{len(failed):,} of {len(fits):,} data sets did not converge: {listed(labels)}. Of "
            f"the first: {fits.numbered(failed[0]).message} The result's messages has the others.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return fits


@halving_tiles
def _fitted(sets: DataSets, search: Search) -> Fits:
    model, batches = sets.model, list(sets.batches())
    adapted = [with_controls(model, _pooled(data)) for _, data in batches]
    widest = max(adapted, key=lambda each: len(each.start))
    faults: dict[int, ValueError] = {}
    parts: list[Part] = []
    if (
        sets.table.model.likelihood.learns_power
        or model.learns_prior
        or any(each is not model for each in adapted)
        or is_network(model, batches[0][1].x)
    ):
        if fits := _one_at_a_time(sets, search, faults):
            parts.append(Singles(sets, fits, widest))
    else:
        for numbers, data in batches:
            found = list(search(numbers, data))
            parts += [Batched(sets, solved) for solved in found]
            faults |= _faults(sets, found)
    if len(faults) == int((~sets.is_refused).sum()):  # then the fault is the call's
        raise next(iter(faults.values()))
    refused: dict[int, str | None] = dict.fromkeys(sets.is_refused.nonzero()[:, 0].tolist())
    refused |= {number: str(error) for number, error in faults.items()}
    return Fits(widest, sets.labels, [*parts, Refused(sets, refused, widest)])


def _one_at_a_time(sets: DataSets, search: Search, faults: dict[int, ValueError]) -> dict[int, Fit]:
    fits = {}
    for number in (~sets.is_refused).nonzero()[:, 0].tolist():
        x, columns = sets.arguments(number)
        try:
            fit = quiet_fit(
                sets.table.model,
                x,
                **columns,
                errors=sets.errors,
                restarts=search.restarts,
                seed=search.seed,
                max_iterations=search.max_iterations,
            )
            fits[number] = fit._with_gaps(*sets.as_given(number))
        except (UndefinedError, OffsetError) as error:
            faults[number] = error
    return fits


def _faults(sets: DataSets, found: list[Solved]) -> dict[int, ValueError]:
    """What `fit` would raise for searches that never began, and for any that only seem sound."""
    model = sets.model
    faults: dict[int, ValueError] = {}
    is_replaced = torch.zeros_like(sets.is_refused)
    for numbers, data, fits in reversed(found):
        stands = ~is_replaced[numbers]
        is_replaced[numbers] = True
        for place in (stands & (fits.status == Status.NOT_FINITE)).nonzero()[:, 0].tolist():
            number = int(numbers[place])
            try:
                require_begun(model, sets.alone(number), fits.select(slice(place, place + 1)))
            except (UndefinedError, OffsetError) as error:
                faults[number] = error
        for place, fault in offset_faults(model, data, fits):
            if stands[place]:
                faults[int(numbers[place])] = fault
    return faults


def _pooled(data: Observations) -> Observations:
    return Observations(*(field.flatten(0, 1)[None] for field in (data.x, data.y)))
