"""Fisher factors of a bounded size, whatever the size of the model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from torchal.design.greedy.updates import product_dtype
from torchal.design.identifiability import require_centred_if_linear
from torchal.models.arrays import as_tensor
from torchal.models.derivatives.backends import Derivatives
from torchal.models.derivatives.batch import Inputs
from torchal.models.derivatives.checks import checked_copy
from torchal.models.derivatives.probe import LARGE, trial
from torchal.models.derivatives.snapshot import Snapshot
from torchal.models.model import BoundModel, Model
from torchal.numerics.chunks import memory_budget, slices, tile_size
from torchal.numerics.linalg import gram_root, join_roots
from torchal.pool.chunking import Chunker
from torchal.pool.gradients import Gradients, Network, flat_gradients
from torchal.pool.outputs import Positions, Responses
from torchal.pool.rows import Rows
from torchal.pool.sketch import Sketch

_WIDTH = 512
_RANK = 4
_SMALL = 2**26
"""A pool's factors are kept whole, and in float64, up to this many numbers."""
_LARGE = 2**29
"""The default rank falls, as far as 1, to keep a pool's factors below this many numbers."""

_OFFSET_ROWS = 1024
_FEW = 32
"""A linear layer with so few parameters is a curve, as is any module with no matrix of them."""
_SURVEY = (64, 1024)
"""A twentieth of the pool, within these limits, shows its mean and how sure a classifier is."""


class Factors(ABC):
    """Maps rows to F, (n, rank, width), whose F'F stands for a row's information."""

    derivatives: Derivatives
    rounding = 1e-12
    """The share of a gradient that may be rounding error."""

    def __init__(
        self,
        model: Model,
        pool: Rows,
        responses: Responses,
        width: int,
        rank: int | None,
        *,
        is_sketched: bool = False,
    ) -> None:
        outputs = responses.channels
        if rank is None:
            # A pick's cost grows as the cube of the rank, of which a classifier needs little.
            cost = outputs**2 * width if responses.is_choice else max(width, outputs**2)
            is_small = pool.count * outputs * cost <= _SMALL
            rank = (
                responses.full_rank
                if is_small and not is_sketched
                else _default_rank(responses, pool.count * width)
            )
            rank = _RANK if responses.has_positions else rank
        self.width, self.rank = width, rank if responses.has_positions else min(rank, outputs)
        self.is_sketched, self.is_curve = is_sketched, False
        self.is_exact = not (is_sketched or responses.has_positions) and (
            self.rank >= responses.full_rank
        )
        is_precise = not is_sketched and pool.count * self.rank * width <= _SMALL
        self.device, self.dtype = model.device, torch.float64 if is_precise else torch.float32
        self.responses = responses
        self.classes: list[Tensor] = []
        """The predicted classes of the rows that were last read, a chunk at a time."""
        self._chunker = Chunker(pool, self.device, self._chunk_rows, self._prepare)

    def survey(self, model: Model, pool: Rows, labelled: int, calibrate: bool) -> None:
        """Learn what a sample of the pool shows of a network. A curve is taken as it is."""
        return

    def of(self, rows: Rows) -> Iterator[Tensor]:
        """The factors, a chunk at a time."""
        self.classes = []
        for first, factors in self._chunker.map(self._compute, rows):
            factors = factors.to(self.dtype)
            rows.require_finite(factors, f"The module's output or gradient on {rows.name}", first)
            if rows.weights is not None:
                factors = factors * rows.weights[first : first + len(factors), None, None].sqrt()
            yield factors

    def store(self, chunks: Iterable[Tensor], count: int) -> Tensor:
        """The chunks joined, without ever holding them twice."""
        stored = torch.empty(count, self.rank, self.width, dtype=self.dtype, device=self.device)
        first = 0
        for chunk in chunks:
            stored[first : first + len(chunk)] = chunk
            first += len(chunk)
        return stored

    def root(self, chunks: Iterable[Tensor], *, rough: bool = False) -> Tensor:
        """U, (1, width, width), in float64, with U'U the sum of F'F.

        A `rough` one is never inverted, so a network's is taken from F'F, a sketch's in float32.
        """
        total = torch.zeros(self.width, self.width, dtype=torch.float64, device=self.device)
        # Forming F'F would lose half of the factors' digits.
        if self.dtype == torch.float64 and (self.is_curve or not rough):
            roots = (gram_root(chunk.flatten(0, 1)[None]) for chunk in chunks)
            return reduce(join_roots, roots, total[None])
        # Blocks below the diagonal are copied, not computed.
        bands = slices(self.width, max(self.width // 8, 64))
        for chunk in chunks:
            rows = chunk.flatten(0, 1)
            rows = rows.to(product_dtype(rows) if rough and self.is_sketched else torch.float64)
            for band in bands:
                total[band, band.start :] += rows[:, band].T @ rows[:, band.start :]
        return root_of(total.triu() + total.triu(1).T)

    def tiles(self, factors: Tensor) -> tuple[Tensor, ...]:
        """A pool's factors in parts that are small enough to convert to float64."""
        return factors.split(max(4 * tile_size(self.device) // (self.rank * self.width), 1))

    def _weigh(self, outputs: Tensor, rows: Inputs) -> Tensor:
        weights, classes = self.responses.weights(outputs, rows, self.rank)
        self.classes.append(classes)
        return weights

    @abstractmethod
    def _chunk_rows(self, rows: Inputs) -> int: ...

    @abstractmethod
    def _prepare(self, probe: Inputs) -> None: ...

    @abstractmethod
    def _compute(self, rows: Inputs) -> Tensor: ...


class FromJacobians(Factors):
    """One column for each parameter, from the float64 Jacobians that fits and designs use."""

    def __init__(self, model: Model, pool: Rows, rank: int | None, seed: int) -> None:
        self._model = model
        self.bound = BoundModel(model, as_tensor(pool.probe, pool.name, model.device))
        self._functions = {self.bound.row_shape: self.bound}
        responses = Responses(model.likelihood, self.bound.output_count, None, seed)
        # Only then does a shift of the logits cancel exactly, which a curve's whitening needs.
        responses.full_rank = responses.channels
        super().__init__(model, pool, responses, len(self.bound.start), rank)
        self.derivatives = self.bound.derivatives
        self.is_curve = not _has_matrices(model) or (self.width <= _FEW and self.bound.is_linear)
        self.dtype = torch.float64 if self.is_curve else self.dtype
        if self.is_curve:
            _, sample = next(pool.spread(_OFFSET_ROWS).chunks(_OFFSET_ROWS, model.device))
            if isinstance(sample, Tensor) and sample.shape[1:] == self.bound.row_shape:
                require_centred_if_linear(self.bound, as_tensor(sample, pool.name))

    def _chunk_rows(self, rows: Any) -> int:
        numbers = max(self.width * self.responses.channels, rows[0].numel())
        most = self._functions[rows.shape[1:]].most_rows()
        return min(4 * tile_size(self.device) // numbers, most)

    def _prepare(self, probe: Any) -> None:
        self._functions[probe.shape[1:]] = BoundModel(self._model, probe.double())

    def _compute(self, rows: Any) -> Tensor:
        function = self._functions[rows.shape[1:]]
        if function.columns.check is not None:
            function.columns.check(rows, "pool")
        with torch.no_grad():
            outputs, jacobian = function.jacobian(function.start[None], rows[None].double())
        return self._weigh(outputs[0], rows) @ jacobian[0]


class FromGradients(Factors):
    """A network's gradients: whole, or `width` random mixtures of them if that is fewer.

    A small network runs in float64, and any other in its own dtype.
    """

    def __init__(self, model: Model, pool: Rows, width: int, rank: int | None, seed: int) -> None:
        count = sum(value.numel() for value in trainable_parameters(model).values())
        is_small = count <= width and _size(model) <= LARGE
        rows = pool.probe.to(model.device)
        probe = checked_copy(model.module, rows, model.frozen, model.forward, precise=is_small)
        model.likelihood.check_last_step(probe.last_step)
        self._network = network = Network(probe, 4 * width)
        self.derivatives, self.rounding = network.derivatives, probe.rounding
        self._columns: Callable[[Gradients], Tensor] = (
            Sketch(network.parameters, width, seed)
            if count > width
            else partial(flat_gradients, parameters=network.parameters)
        )
        positions = Positions(probe) if len(probe.snapshot.output_shape) > 1 else None
        channels = positions.channels if positions else probe.snapshot.output_count
        responses = Responses(model.likelihood, channels, positions, seed)
        super().__init__(model, pool, responses, min(width, count), rank, is_sketched=count > width)

    def survey(self, model: Model, pool: Rows, labelled: int, calibrate: bool) -> None:
        network, responses = self._network, self.responses
        sample = pool.spread(min(max(pool.count // 20, _SURVEY[0]), _SURVEY[1]))
        chunks, outputs = [], []
        for _, (chunk, output) in self._chunker.map(lambda r: (r, network.survey(r)), sample):
            chunks.append(chunk)
            outputs.append(output)
        if model.stated_prior_sd is None:  # which would be about the weights as they are
            network.standardise()
        if calibrate and responses.is_classifier:
            responses.calibrate(outputs, chunks, labelled)

    def _chunk_rows(self, rows: Inputs) -> int:
        # A row's numbers are spread over the layers, so no one array is much larger than a tile.
        numbers = self._network.numbers_per_row(rows)
        numbers += 8 * self.rank * max(self.width, self.responses.channels)
        # A large network's weights must serve several rows each time that they are read.
        wanted = max(32 * tile_size(self.device) // numbers, 32)
        return min(wanted, memory_budget(self.device) // 2 // numbers)

    def _prepare(self, probe: Inputs) -> None:
        self._network.snapshot.adapt(probe)

    def _compute(self, rows: Inputs) -> Tensor:
        scales = []

        def weigh(outputs: Tensor, rows: Inputs) -> Tensor:
            # Weights near 1 keep a backward pass within float16's range. Powers of 2 round nothing.
            weights = self._weigh(outputs, rows)
            largest = weights.flatten(2).abs().amax(-1, keepdim=True).clamp(min=1e-300)
            scales.append(2 ** largest.log2().ceil())
            return (weights.flatten(2) / scales[-1]).view(weights.shape)

        columns = [*map(self._columns, self._network.gradients(rows, weigh))]
        factors = torch.stack(columns, 1) if len(columns) > 1 else columns[0][:, None]
        return factors.to(self.dtype).mul_(torch.cat(scales).to(self.dtype))


def choose_factors(
    model: Model,
    pool: Rows,
    width: int | None,
    rank: int | None,
    seed: int,
    *,
    by_parameter: bool,
) -> Factors:
    """The factors of the model's unfrozen parameters.

    `width` and `rank` are upper limits, or None to suit the problem. `by_parameter` asks for a
    bound model, if there can be one, so that a criterion can name its parameters.
    """
    count = sum(value.numel() for value in trainable_parameters(model).values())
    if width is None:
        width = _WIDTH
        if count <= 2 * width and pool.count * width <= _SMALL // 8:
            width *= 2
    may_be_curve = (count <= _FEW or not _has_matrices(model)) and _size(model) <= LARGE
    if count <= width and (by_parameter or may_be_curve) and isinstance(pool.probe, Tensor):
        with trial():
            rows = pool.probe.to(model.device)
            copy = Snapshot(model.module, rows, model.frozen, model.forward)
        if len(copy.output_shape) == 1:
            factors = FromJacobians(model, pool, rank, seed)
            if by_parameter or factors.is_curve or factors.bound.is_looped:
                return factors
    return FromGradients(model, pool, width, rank, seed)


def trainable_parameters(model: Model) -> dict[str, Tensor]:
    named = model.module.named_parameters()
    return {name: p for name, p in named if p.requires_grad and name not in model.frozen}


def _size(model: Model) -> int:
    return sum(value.numel() for value in model.module.parameters())


def _has_matrices(model: Model) -> bool:
    return any(value.ndim > 1 for value in trainable_parameters(model).values())


def root_of(information: Tensor) -> Tensor:
    """U, (1, P, P), with U'U the matrix to within rounding, even if it is singular."""
    diagonal = information.diagonal()
    # The sums of many repeated rows all round the same way, and so can need a larger lift.
    for share in (1e-14, 1e-12, 1e-10, 1e-8, 1e-6):
        lifted = information + (share * len(diagonal) * diagonal + (diagonal == 0)).diag()
        root, failed = torch.linalg.cholesky_ex(lifted, upper=True)
        if not failed and root.diagonal().isfinite().all():
            return (root * (diagonal > 0))[None]
    return torch.full_like(information, torch.nan)[None]  # which leaves no gain to report


def _default_rank(responses: Responses, numbers_per_rank: int) -> int:
    # A classifier's leading contrast alone picks as well as two, in half the time.
    return max(min(1 if responses.is_choice else _RANK, _LARGE // numbers_per_rank), 1)
