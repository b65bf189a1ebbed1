"""Which of many data sets can be fitted, and those as batches or one at a time."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from torchal.errors import UndefinedError
from torchal.estimation.many.layout import Table
from torchal.estimation.observations import Observations
from torchal.estimation.responses import Errors, observed
from torchal.models.arrays import Array, finite_rows
from torchal.models.likelihoods.counts import is_fractional
from torchal.models.model import BoundModel

_MOST_PROBED = 2**12


class DataSets:
    """A table's data sets. A row whose responses are all NaN has no reading, and is left out.

    A set that `fit` would refuse is marked, so that it reaches no batch.
    """

    def __init__(self, table: Table, errors: Errors | None) -> None:
        self.table, self.labels = table, table.labels
        self._ends = table.lengths.cumsum(0)
        self._is_read = ~table.columns["y"].isnan().all(1)
        self._counts_in = self._is_read
        if (weights := table.columns.get("weights")) is not None:
            self._counts_in = self._is_read & (weights != 0).all(1)
        self.counts = self._sums(self._counts_in)
        """How many rows of each set count, (R,)."""
        outside = self._outside_domain()
        sound = (self.counts > 0) & ~outside

        model = replace(table.model, likelihood=table.model.likelihood.to_begin_with())
        self.model = BoundModel(model, self._examples(sound))
        self.is_refused = ~sound | (self._sums(self._is_read & ~self._possible()) > 0)
        is_censored = self._censored()
        self._has_censoring = self._sums(is_censored.any(1) & self._counts_in) > 0
        if self._has_censoring.any():
            measured = (~is_censored & ~table.columns["y"].isnan()).any(1)
            self.is_refused |= self._sums(measured & self._counts_in) == 0
        self.errors = errors
        if errors is None and weights is not None:  # one kind for all the sets
            counted = self._counts_in & ~self.is_refused[self._owners]
            self.errors = "model" if (weights[counted] == 1).all() else "sandwich"

    def batches(self) -> Iterator[tuple[Tensor, Observations]]:
        """The numbers and data of sets that are alike, padded to at most twice their rows."""
        for kind in (False, True):
            (left,) = torch.where(~self.is_refused & (self._has_censoring == kind))
            while len(left):
                counts = self.counts[left]
                is_long = 2 * counts > counts.max()
                yield left[is_long], self._batch(left[is_long])
                left = left[~is_long]

    def arguments(self, number: int) -> tuple[Tensor, dict[str, Array]]:
        """One set as `fit` takes it. A row with no reading repeats another, at a weight of 0."""
        places = self._places(number)
        is_read = self._is_read[places]
        places = places.where(is_read, places[is_read][0])
        columns = {name: values[places] for name, values in self.table.columns.items()}
        if not is_read.all():
            columns["weights"] = columns.get("weights", 1.0) * is_read[:, None].double()
        return self._inputs(places), {k: v.squeeze(1) for k, v in columns.items()}

    def alone(self, number: int) -> Observations:
        """One set with all its rows, or the error that `fit` would raise."""
        if not self._is_read[self._places(number)].any():
            raise ValueError("There are no readings; give some, or leave the data set out.")
        x, columns = self.arguments(number)
        return self._observed(self.table.model.rows(x), columns)

    def fault(self, number: int) -> str:
        """Why a set `is_refused`, in `fit`'s words."""
        try:
            self.alone(number)
        except ValueError as error:
            return str(error)
        raise AssertionError("a set that was refused is sound")

    def as_given(self, number: int) -> tuple[Tensor, Tensor]:
        """One set's inputs, and which of its rows have no reading."""
        places = self._places(number)
        return self._inputs(places), ~self._is_read[places]

    def _batch(self, numbers: Tensor) -> Observations:
        table, counts = self.table, self.counts[numbers]
        count, width = len(numbers), int(counts.max())
        is_whole = count * width == len(self._is_read) == int(counts.sum())
        steps = torch.arange(width, device=numbers.device)
        is_real, columns = steps < counts[:, None], table.columns
        if is_whole:  # as it was given, so that inputs that are shared stay so
            x = table.x.view(-1, width, *table.x.shape[1:]).expand(count, width, *table.x.shape[1:])
        else:
            before = (self.counts.cumsum(0) - self.counts)[numbers, None]
            places = self._counted_places[before + steps * is_real]
            x, columns = self._inputs(places), {k: v[places.view(-1)] for k, v in columns.items()}
        # Of the inputs, only their number and device matter here.
        flat = self._observed(columns["y"], {k: v.squeeze(1) for k, v in columns.items()})
        fields = {k: v for k, v in vars(flat).items() if k not in ("x", "scale") and v is not None}
        data = Observations(x, **{k: v[0].unflatten(0, (count, width)) for k, v in fields.items()})
        return data if is_real.all() else data.sharpened(is_real[..., None].double())

    def _observed(self, rows: Tensor, columns: dict[str, Tensor]) -> Observations:
        stated, outputs = self.table.model.likelihood, self.model.output_count
        return observed(stated, rows, outputs, errors=self.errors, **columns)

    def _possible(self) -> Tensor:
        """Which rows, (N,), hold values that `observed` takes."""
        columns, likelihood = self.table.columns, self.model.likelihood
        y = columns["y"]
        y = likelihood.arrange(y.squeeze(1), "y", (len(y), self.model.output_count), y.device)
        if (tries := columns.get("trials")) is None:
            possible = likelihood.usable(y)
        else:
            wrong = (y < 0) | (y > tries) | is_fractional(y) | is_fractional(tries)
            possible = ~(wrong | (tries < 1) | ~tries.isfinite()).any(1)
        if (weights := columns.get("weights")) is not None:
            possible &= ((weights >= 0) & weights.isfinite()).all(1)
        if (sides := columns.get("censored")) is not None:
            possible &= ((sides == 0) | (sides.abs() == 1)).all(1)
        return possible

    def _censored(self) -> Tensor:
        y, (low, high) = self.table.columns["y"], self.table.model.likelihood.range
        at_limits = (y <= low) | (y >= high)
        sides = self.table.columns.get("censored")
        return at_limits if sides is None else at_limits | ((sides != 0) & ~y.isnan())

    def _outside_domain(self) -> Tensor:
        """The sets, (R,), that have a reading at an input that the model cannot take."""
        table = self.table
        if len(table.x) < len(self._is_read):  # shared, and so checked as they were read
            return torch.zeros_like(self.counts, dtype=torch.bool)
        is_finite = finite_rows(table.x) if len(table.x) else self._is_read
        outside = self._sums(self._is_read & ~is_finite) > 0
        suspects = [range(len(outside))] if table.model.columns.check else []
        while suspects:  # only the module can tell, and it names one row at a time
            sets = suspects.pop()
            span = slice(self._ends[sets[0]] - table.lengths[sets[0]], self._ends[sets[-1]])
            try:
                rows = table.x[span][self._is_read[span] & is_finite[span]]
                if len(rows):
                    table.model.columns.require_fits(rows, "x")
            except UndefinedError:
                if len(sets) == 1:
                    outside[sets[0]] = True
                else:
                    suspects += [sets[: len(sets) // 2], sets[len(sets) // 2 :]]
        return outside

    def _examples(self, sound: Tensor) -> Tensor:
        """Inputs to check the module on."""
        if not sound.any():
            if self.counts.any():  # then this names the fault
                self.table.model.rows(self.arguments(int(self.counts.argmax()))[0])
            raise ValueError("No data set has a reading that counts; check y and the weights.")
        if len(self.table.x) < len(self._is_read) and self._counts_in.all():
            return self.table.x
        (places,) = torch.where(self._counts_in & sound[self._owners])
        return self._inputs(places[:: -(-len(places) // _MOST_PROBED) | 1])

    def _inputs(self, places: Tensor) -> Tensor:
        return self.table.x[places % max(len(self.table.x), 1)]

    def _places(self, number: int) -> Tensor:
        end, length = int(self._ends[number]), int(self.table.lengths[number])
        return torch.arange(end - length, end, device=self._ends.device)

    def _sums(self, marks: Tensor) -> Tensor:
        """How many rows of each set are marked, (R,)."""
        if (count := int(marks.count_nonzero())) in (0, len(marks)):
            return self.table.lengths * bool(count)
        running = torch.cat([self._ends.new_zeros(1), marks.cumsum(0)])
        return running[self._ends] - running[self._ends - self.table.lengths]

    @cached_property
    def _counted_places(self) -> Tensor:
        return self._counts_in.nonzero()[:, 0]

    @cached_property
    def _owners(self) -> Tensor:
        return torch.repeat_interleave(self.table.lengths)
