"""Choose the rows of a pool whose labels would teach a model the most."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from tqdm.auto import tqdm

from torchal.design.criteria import Criterion, DOptimal, IOptimal, require_criterion
from torchal.design.greedy.picks import greedy
from torchal.design.losses import DeterminantCriterion, MatrixCriterion, TraceCriterion
from torchal.errors import ModuleError
from torchal.models.arrays import Array, as_names, require_count
from torchal.models.derivatives.backends import Derivatives
from torchal.models.derivatives.snapshot import require_supported
from torchal.models.model import Model
from torchal.numerics.information import Information
from torchal.numerics.linalg import join_roots
from torchal.numerics.quadrature import Quadrature, equally_weighted
from torchal.pool.calibration import target_weights
from torchal.pool.chunking import require_pool_model, undisturbed
from torchal.pool.factors import Factors, FromJacobians, choose_factors, trainable_parameters
from torchal.pool.memory import require_memory
from torchal.pool.priors import prior_root
from torchal.pool.reading import named_by, read_population, read_rows
from torchal.pool.rows import Rows


@dataclass(frozen=True, eq=False)
class Selection:
    """What `select` returns: the rows to label next, and how their information was represented."""

    indices: Tensor
    """(n,): distinct rows of the pool as it was passed, best first. They are on the CPU."""
    gains: Tensor
    """(n,): how much each pick improved the criterion, after the picks before it."""
    method: Literal["exact", "sketched"]
    """Whether a row's information was used whole, or cut down to `rank` by `width` numbers."""
    parameters: int
    """How many parameters counted."""
    width: int
    """How many parameters, or random mixtures of them, stood for a row's gradient."""
    rank: int
    """How many outputs, or combinations of them, stood for a row's response."""
    ridge: Tensor = field(repr=False)
    """(width,): the diagonal of the prior precision that was added to the information."""
    derivatives: Derivatives
    """The `way` by which the gradients came, and the `reason` why no faster one served."""
    sharpness: float
    """The factor on a classifier's logits at which their information was taken."""


def select(
    model: Model,
    pool: Any,
    n: int,
    *,
    given: Any = None,
    exclude: Array | None = None,
    target: Any = None,
    criterion: Criterion | None = None,
    parameters: str | Iterable[str] | None = None,
    width: int | None = None,
    rank: int | None = None,
    calibrate: bool = True,
    seed: int = 0,
    progress: bool | None = None,
) -> Selection:
    """The `n` rows of `pool` to label next, at the module's current parameters.

    Each pick in turn lowers tr(L M^-1) the most. M is the Fisher information of the prior, the
    `given` inputs (labelled or pending) and the picks so far. L is the mean information of the
    `target` inputs, or of the pool. Without the model's `prior_sd`, a weak prior is scaled to the
    pool. `pool`, `given` and `target` are arrays, memory maps, tables, dicts or tuples of tensors,
    Datasets or DataLoaders.

    A network's logits are scaled until it is fairly sure of the pool, and without a `target` its
    predicted classes count more alike in L. `calibrate=False` takes both as they are.

    `exclude` lists rows of the pool that must not be picked, as indices or a mask. `criterion` may
    be `DOptimal()`, or for a small model any other. `parameters` names the parameters or submodules
    that count; by default all the trainable ones do.

    A row's information is exact where that is cheap. Otherwise `seed` fixes a random sketch of it,
    with at most `width` mixtures of the parameters and `rank` of the outputs. A progress bar shows
    on a terminal, unless `progress` says otherwise.
    """
    require_pool_model(model, "select")
    n, seed = require_count(n, "n"), require_count(seed, "seed", minimum=0)
    width = None if width is None else require_count(width, "width")
    rank = None if rank is None else require_count(rank, "rank")
    criterion, target = _read_goal(criterion, target)
    unknowns = _unknowns(model, parameters)
    frozen = [name for name, _ in model.module.named_parameters() if name not in unknowns]
    model = replace(named_by(model, pool, given, target), frozen=frozen)
    bar = partial(tqdm, disable=None if progress is None else not progress, leave=False)
    with undisturbed(model.device):
        candidates = read_rows(pool, "pool", model).by_length()
        available = candidates.available(pool, exclude, n).to(model.device)
        earlier = read_rows([] if given is None else given, "given", model).by_length()
        population = None if target is None else read_population(target, "target", model)
        is_plain = isinstance(criterion, IOptimal) or criterion == DOptimal()
        factors = choose_factors(model, candidates, width, rank, seed, by_parameter=not is_plain)
        factors.survey(model, candidates, earlier.count, calibrate)
        goal = None if isinstance(criterion, IOptimal) else _goal(criterion, factors, candidates)
        require_memory(candidates.count, factors)

        total = candidates.count + earlier.count + (population.count if population else 0)
        with bar(total=total, desc="Gradients", unit="row") as counter:

            def stream(rows: Rows) -> Iterable[Tensor]:
                for chunk in factors.of(rows):
                    counter.update(len(chunk))
                    yield chunk

            known, wanted = factors.root(stream(earlier)), None
            if population is not None:
                wanted = factors.root(stream(population)) / population.count**0.5
                goal = TraceCriterion(wanted)
            stored = factors.store(stream(candidates), candidates.count)
        goal = goal or _pool_goal(factors, stored, balance=calibrate)
        prior = prior_root(model, factors, stored, wanted)
        goal, fixed = _whitened(factors, stored, goal, join_roots(known, prior[None]))
        with bar(total=n, desc="Picks", unit="pick") as counter:
            picks = greedy(
                stored[None],
                goal,
                n,
                fixed=fixed,
                repeats=False,
                available=available[None],
                progress=counter.update,
            )
    indices, gains = (each[0].cpu() for each in picks)
    if not gains.isfinite().all() or gains[0] <= 0:
        raise ValueError(
            f"No row of the pool gains anything (the best gain is {gains[0]:g}); check that the "
            "module's outputs on the pool and the target depend on its trainable parameters."
        )
    return Selection(
        candidates.numbers(indices),
        gains,
        "exact" if factors.is_exact else "sketched",
        sum(unknowns.values()),
        factors.width,
        factors.rank,
        prior.square().sum(0).cpu(),
        factors.derivatives,
        factors.responses.calibration.sharpness,
    )


def _read_goal(criterion: Criterion | None, target: Any) -> tuple[Criterion, Any]:
    criterion = IOptimal() if criterion is None else require_criterion(criterion)
    if target is None:
        return criterion, criterion.population if isinstance(criterion, IOptimal) else None
    if not isinstance(criterion, IOptimal) or criterion.population is not None:
        raise ValueError(f"criterion={criterion!r} has no use for target; pass only one of them.")
    return criterion, target


def _unknowns(model: Model, chosen: str | Iterable[str] | None) -> dict[str, int]:
    """The sizes of the trainable parameters that are, or lie in a submodule that is, `chosen`."""
    require_supported(model.module)
    trainable = trainable_parameters(model)
    if chosen is not None:
        # A tied parameter answers to each of its names.
        aliases = list(model.module.named_parameters(remove_duplicate=False))
        wanted: set[int] = set()
        for prefix in as_names(chosen, "parameters"):
            found = {id(value) for name, value in aliases if f"{name}.".startswith(f"{prefix}.")}
            if found.isdisjoint(map(id, trainable.values())):
                raise ValueError(
                    f"parameters names {prefix!r}, but the trainable ones are "
                    f"{list(trainable)[:30]}; use one of those, or a submodule that holds some."
                )
            wanted |= found
        trainable = {name: value for name, value in trainable.items() if id(value) in wanted}
    if not trainable:
        raise ModuleError(
            f"{type(model.module).__name__} has no trainable parameters to learn about; leave "
            "requires_grad on for at least one, and do not freeze it or leave it out."
        )
    return {name: value.numel() for name, value in trainable.items()}


def _goal(criterion: Criterion, factors: Factors, pool: Rows) -> MatrixCriterion:
    if criterion == DOptimal():
        return DeterminantCriterion()
    if not isinstance(factors, FromJacobians):
        raise ValueError(
            f"criterion={criterion!r} is about single parameters, which needs one tensor of inputs "
            f"and no sketch (here of width {factors.width}); use IOptimal() or DOptimal(), name "
            "fewer parameters, or raise width to their number."
        )

    def population() -> Quadrature:
        return equally_weighted(pool.table(factors.device))

    return criterion.matrix(factors.bound, factors.bound.start[None], population)


def _pool_goal(factors: Factors, stored: Tensor, balance: bool) -> TraceCriterion:
    """The trace over the pool, in which a classifier's predicted classes may count alike."""
    weights = torch.ones(len(stored), dtype=stored.dtype, device=stored.device)
    if balance and factors.responses.is_classifier and not factors.is_curve:
        traces = torch.linalg.vector_norm(stored, dim=(1, 2)).double().square()
        weights = target_weights(torch.cat(factors.classes), traces).to(weights)
    tiles = zip(factors.tiles(stored), factors.tiles(weights.sqrt()[:, None, None]), strict=True)
    root = factors.root((tile * scale for tile, scale in tiles), rough=True)
    return TraceCriterion(root / len(stored) ** 0.5)


def _whitened(
    factors: Factors, stored: Tensor, goal: MatrixCriterion, fixed: Tensor
) -> tuple[MatrixCriterion, Tensor]:
    """Change a curve's `stored` factors to parameters in which the `fixed` information is I.

    Inputs far from 0 make its columns so alike that greedy's updates would lose their digits.
    """
    if not factors.is_curve:
        return goal, fixed
    basis = Information.from_root(fixed).basis
    for tile in factors.tiles(stored):
        tile.copy_(tile @ basis[0])
    return goal if goal.target is None else replace(goal, target=goal.target @ basis), fixed @ basis
