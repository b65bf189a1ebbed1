"""Fisher factors of a bounded size, whatever the size of the model."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import reduce

import torch
from torch import Tensor

from torchal.errors import ModuleError
from torchal.models.arrays import as_tensor, require_row_shape
from torchal.models.derivatives.backends import Derivatives
from torchal.models.derivatives.checks import checked_copy
from torchal.models.derivatives.torch_compat import raise_if_out_of_memory
from torchal.models.likelihoods import Categorical
from torchal.models.model import BoundModel, Model
from torchal.numerics.chunks import memory_budget, slices, tile_size
from torchal.numerics.linalg import gram_root, join_roots
from torchal.pool.gradients import Network
from torchal.pool.outputs import leading_factors
from torchal.pool.rows import Rows
from torchal.pool.sketch import Sketch

_WIDTH = 512
_RANK = 4
_SMALL = 2**26
"""A pool's factors are kept whole, and in float64, up to this many numbers."""
_LARGE = 2**29
"""The default rank falls, as far as 1, to keep a pool's factors below this many numbers."""

_FEW = 32
"""A linear layer with so few parameters is a curve, as is any module with no matrix of them."""

_CURVE_RIDGE, _WHOLE_RIDGE, _SKETCH_RIDGE = 1e-3, 1e-4, 1e-2
"""Default prior precisions, relative to the trace of one row's information. With less, a sketch
would take the gradient that it has folded onto its few columns for something that it had learnt."""


class Factors(ABC):
    """Maps rows to F, (n, rank, width), whose F'F stands for a row's information."""

    def __init__(
        self, model: Model, pool: Rows, width: int, outputs: int, rank: int, seed: int
    ) -> None:
        model.likelihood.check_outputs(outputs)
        self.width, self.outputs, self.rank = width, outputs, min(rank, outputs)
        self.device, self.dtype = model.device, torch.float32
        self._likelihood, self._seed = model.likelihood, seed
        self._probe = pool.probe.to(self.device)
        self._sizes: dict[torch.Size, int] = {}

    def of(self, rows: Rows) -> Iterator[Tensor]:
        """The factors, a chunk at a time."""
        for first, batch in rows.chunks(self._size_for(self._probe, "pool"), self.device):
            # Longer sequences than the pool's first must go fewer at a time.
            for chunk in batch.split(self._size_for(batch, rows.name)):
                yield self._of_chunk(chunk, rows, first)
                first += len(chunk)

    def store(self, chunks: Iterable[Tensor], count: int) -> Tensor:
        """The chunks joined, without ever holding them twice."""
        stored = torch.empty(count, self.rank, self.width, dtype=self.dtype, device=self.device)
        first = 0
        for chunk in chunks:
            stored[first : first + len(chunk)] = chunk
            first += len(chunk)
        return stored

    def root(self, chunks: Iterable[Tensor]) -> Tensor:
        """U, (1, width, width), in float64, with U'U the sum of F'F."""
        total = torch.zeros(self.width, self.width, dtype=torch.float64, device=self.device)
        if self.dtype == torch.float64:  # forming F'F would lose half of their digits
            roots = (gram_root(chunk.flatten(0, 1)[None]) for chunk in chunks)
            return reduce(join_roots, roots, total[None])
        # Blocks below the diagonal are copied, not computed.
        bands = slices(self.width, max(self.width // 8, 64))
        for chunk in chunks:
            rows = chunk.flatten(0, 1).double()
            for band in bands:
                total[band, band.start :].addmm_(rows[:, band].T, rows[:, band.start :])
        return root_of(total.triu() + total.triu(1).T)

    def tiles(self, factors: Tensor) -> tuple[Tensor, ...]:
        """A pool's factors in parts that are small enough to convert to float64."""
        return factors.split(max(4 * tile_size(self.device) // (self.rank * self.width), 1))

    def _of_chunk(self, chunk: Tensor, rows: Rows, first: int) -> Tensor:
        try:
            factors = self._compute(chunk).to(self.dtype)
        except (RuntimeError, IndexError) as error:
            raise_if_out_of_memory(error)
            low, high = rows.numbers(torch.tensor([first, first + len(chunk) - 1], device="cpu"))
            raise ValueError(
                f"The module failed on one of rows {low} to {high} of {rows.name}: "
                f"{str(error).rstrip('.')}. Correct that row, or leave it out."
            ) from error
        rows.require_finite(factors, f"The module's output or gradient on {rows.name}", first)
        if rows.weights is None:
            return factors
        return factors * rows.weights[first : first + len(chunk), None, None].sqrt()

    def _size_for(self, rows: Tensor, name: str) -> int:
        """How many such rows make a chunk. Any shape is fine if the module takes it."""
        shape, usual = rows.shape[1:], self._probe.shape[1:]
        if shape not in self._sizes:
            if shape != usual:
                try:
                    self._prepare(rows[:8])
                except ModuleError:
                    require_row_shape(shape, name, usual, "the pool's first row")
            self._sizes[shape] = min(max(self._chunk_rows(rows), 1), 2**16)
        return self._sizes[shape]

    def _weigh(self, outputs: Tensor) -> Tensor:
        weights = leading_factors(self._likelihood, outputs, self.rank, self._seed)
        return weights + 0 * outputs[:, None]  # an undefined output may have a finite gradient

    @abstractmethod
    def _chunk_rows(self, rows: Tensor) -> int: ...

    @abstractmethod
    def _prepare(self, probe: Tensor) -> None: ...

    @abstractmethod
    def _compute(self, rows: Tensor) -> Tensor: ...

    @property
    @abstractmethod
    def derivatives(self) -> Derivatives: ...

    @abstractmethod
    def default_prior(self, factors: Tensor, target: Tensor | None) -> Tensor:
        """The root, (m, width), of a weak prior precision on the scale of a pool's `factors`.

        `target` is the root, (1, width, width), of the mean information of other rows that matter.
        """


class Whole(Factors):
    """One column for each parameter, from float64 Jacobians."""

    def __init__(self, model: Model, pool: Rows, rank: int | None, seed: int) -> None:
        self._model = model
        self.bound = BoundModel(model, as_tensor(pool.probe, pool.name, model.device))
        self._functions = {self.bound.row_shape: self.bound}
        width, outputs = len(self.bound.start), self.bound.output_count
        if rank is None:
            small = pool.count * outputs * max(width, outputs**2) <= _SMALL
            rank = outputs if small else _default_rank(model, pool.count * width)
        super().__init__(model, pool, width, outputs, rank, seed)
        has_matrices = any(len(shape) > 1 for shape in self.bound.shapes.values())
        self._is_curve = not has_matrices or (width <= _FEW and self.bound.is_linear)
        if self._is_curve or pool.count * self.rank * width <= _SMALL:
            self.dtype = torch.float64

    @property
    def derivatives(self) -> Derivatives:
        return self.bound.derivatives

    def _chunk_rows(self, rows: Tensor) -> int:
        return 4 * tile_size(self.device) // max(self.width * self.outputs, rows[0].numel())

    def _prepare(self, probe: Tensor) -> None:
        self._functions[probe.shape[1:]] = BoundModel(self._model, probe.double())

    def _compute(self, rows: Tensor) -> Tensor:
        function = self._functions[rows.shape[1:]]
        with torch.no_grad():
            outputs, jacobian = function.jacobian(function.start[None], rows[None].double())
        return self._weigh(outputs[0]) @ jacobian[0]

    def default_prior(self, factors: Tensor, target: Tensor | None) -> Tensor:
        if self._is_curve:
            # A share of the mean row's information, which no change of parameters can alter, and
            # so no offset or unit of the inputs. It would make a network's many faint directions
            # look as uncertain as its strong ones.
            mean = self.root(self.tiles(factors)) / len(factors) ** 0.5
            return (mean if target is None else join_roots(mean, target))[0] * _CURVE_RIDGE**0.5
        # Each parameter has its own unit. Its scale is taken from the rows where it matters, or a
        # unit that seldom fires would look far more uncertain than the rest.
        second, fourth = factors.new_zeros(2, self.width, dtype=torch.float64)
        for tile in self.tiles(factors):
            squares = tile.flatten(0, 1).double().square()
            second += squares.sum(0)
            fourth += squares.square_().sum(0)
        scales = fourth / second
        ridge = _WHOLE_RIDGE * self.width * torch.where(scales > 0, scales, scales.nanmean())
        return ridge.sqrt().diag()


class Sketched(Factors):
    """A fixed number of random mixtures of the parameters, from the network in its own dtype."""

    def __init__(self, model: Model, pool: Rows, width: int, rank: int | None, seed: int) -> None:
        probe = checked_copy(model.module, pool.probe.to(model.device), model.frozen)
        model.likelihood.check_last_step(probe.last_step)
        self._network = Network(probe, 4 * width)
        self._sketch = Sketch(self._network.parameters, width, seed)
        rank = rank or _default_rank(model, pool.count * width)
        super().__init__(model, pool, width, probe.snapshot.output_count, rank, seed)

    @property
    def derivatives(self) -> Derivatives:
        return self._network.derivatives

    def _chunk_rows(self, rows: Tensor) -> int:
        # A row's numbers are spread over the layers, so no one array is much larger than a tile.
        numbers = self._network.numbers_per_row(rows)
        numbers += 8 * self.rank * max(self.width, self.outputs)
        # A large network's weights must serve several rows each time that they are read.
        wanted = max(64 * tile_size(self.device) // numbers, 32)
        return min(wanted, memory_budget(self.device) // 2 // numbers)

    def _prepare(self, probe: Tensor) -> None:
        self._network.snapshot.adapt(probe)

    def _compute(self, rows: Tensor) -> Tensor:
        scales = []

        def weigh(outputs: Tensor) -> Tensor:
            # Weights near 1 keep a backward pass within float16's range. Powers of 2 round nothing.
            weights = self._weigh(outputs)
            largest = weights.abs().amax(-1, keepdim=True).clamp(min=1e-300)
            scales.append(2 ** largest.log2().ceil())
            return weights / scales[-1]

        sketches = torch.stack([*map(self._sketch, self._network.gradients(rows, weigh))], 1)
        return sketches.mul_(torch.cat(scales).float())

    def default_prior(self, factors: Tensor, target: Tensor | None) -> Tensor:
        total = factors.new_zeros((), dtype=torch.float64)
        for tile in self.tiles(factors):
            total += tile.double().norm() ** 2
        return (_SKETCH_RIDGE * total.expand(self.width) / len(factors)).sqrt().diag()


def choose_factors(
    model: Model,
    pool: Rows,
    unknowns: dict[str, int],
    width: int | None,
    rank: int | None,
    seed: int,
) -> Factors:
    """The factors of the parameters in `unknowns`, which gives their sizes.

    `width` and `rank` are upper limits, or None to suit the problem.
    """
    if width is None:
        width = _WIDTH
        if sum(unknowns.values()) <= 2 * width and pool.count * width <= _SMALL // 8:
            width *= 2
    frozen = [name for name, _ in model.module.named_parameters() if name not in unknowns]
    model = dataclasses.replace(model, frozen=frozen)
    if sum(unknowns.values()) > width:
        return Sketched(model, pool, width, rank, seed)
    return Whole(model, pool, rank, seed)


def root_of(information: Tensor) -> Tensor:
    """U, (1, P, P), with U'U the matrix to within rounding, even if it is singular."""
    diagonal = information.diagonal()
    # The sums of many repeated rows all round the same way, and so can need a larger lift.
    for share in (1e-14, 1e-12, 1e-10, 1e-8):
        lifted = information + (share * len(diagonal) * diagonal + (diagonal == 0)).diag()
        root, failed = torch.linalg.cholesky_ex(lifted, upper=True)
        if not failed and root.diagonal().isfinite().all():
            return (root * (diagonal > 0))[None]
    return torch.full_like(information, torch.nan)[None]  # which leaves no gain to report


def _default_rank(model: Model, numbers_per_rank: int) -> int:
    # A classifier's leading contrast alone picks as well as two, in half the time.
    wanted = 1 if isinstance(model.likelihood, Categorical) else _RANK
    return max(min(wanted, _LARGE // numbers_per_rank), 1)
