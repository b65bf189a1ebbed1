"""Many fits as their user sees them."""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from torchal.estimation.many.parts import Part
from torchal.estimation.result import Fit
from torchal.models.arrays import Array
from torchal.models.model import BoundModel
from torchal.models.quantities import entry_names
from torchal.prose import counted


class Fits:
    """A fit for each of R data sets, which are the first axis of every array here.

    `fits[r]` is the whole `Fit` of set number r, and `fits["A"]` of the set with that label. A
    number that is another set's label is refused: use `labelled` or `numbered`. A set that `fit`
    would refuse is not converged, has NaN for its numbers, and says why in its message.
    """

    def __init__(self, model: BoundModel, labels: Sequence[Hashable], parts: list[Part]) -> None:
        self._model, self._parts = model, parts
        self.labels = list(labels)
        """What each data set is called: by `by`, a dict's keys, a frame's index, or its number."""
        self.names = entry_names(model)
        """A name for each entry of each parameter, such as "K" or "weight[0,1]"."""
        self._homes = torch.empty(len(labels), 2, dtype=torch.long, device=model.device)
        for home, part in enumerate(parts):
            places = torch.arange(len(part.numbers), device=model.device)
            self._homes[part.numbers] = torch.stack([torch.full_like(places, home), places], 1)
        self._theta = self._gathered(lambda part: part.theta)
        self.parameters = self._named(self._theta.clone())
        """The estimates: each trainable parameter's name, and a tensor (R, ...)."""
        self.converged = self._gathered(lambda part: part.converged)
        """Whether each search reached an optimum, (R,). If not, its message says why."""
        self.objective = self._gathered(lambda part: part.objective)
        """Half the deviance plus the prior's penalty, (R,); an unknown sd counts as 1."""

    @property
    def stderr(self) -> dict[str, Tensor]:
        """The standard errors, laid out as `parameters`; infinite where undetermined."""
        return self._named(self._errors.clone())

    @property
    def covariance(self) -> Tensor:
        """(R, P, P), in the order of `names`."""
        return self._gathered(lambda part: part.covariance)

    @property
    def identified(self) -> Tensor:
        """Whether each data set determines every parameter, (R,)."""
        return self._errors.isfinite().all(1)

    @property
    def sd(self) -> Tensor | None:
        """Each estimated noise sd: (R,), or (R, c) if the outputs' differ; None if it is stated."""
        if not self._model.likelihood.estimates_dispersion:
            return None
        return self._gathered(lambda part: part.sd)

    @property
    def messages(self) -> list[str]:
        """How each search ended, and what to do if it failed."""
        return [self._parts[home].message(place) for home, place in self._homes.tolist()]

    def predict(self, x: Array) -> Tensor:
        """Each fitted module's output at the same inputs: (R, n), or (R, n, c)."""
        rows = self._model.rows(x)
        return self._gathered(lambda part: part.outputs(rows)).squeeze(2)

    def table(self) -> dict[str, list[Any]]:
        """A row for each data set, as columns for `pd.DataFrame`: "K", "K stderr" and so on."""
        columns: dict[str, list[Any]] = {"data set": self.labels}
        pairs = zip(self._theta.T.tolist(), self._errors.T.tolist(), strict=True)
        for name, (values, errors) in zip(self.names, pairs, strict=True):
            columns |= {name: values, f"{name} stderr": errors}
        return columns | {"converged": self.converged.tolist(), "message": self.messages}

    def labelled(self, label: Hashable) -> Fit:
        """The `Fit` of the set with this label, which may be a number."""
        if label not in self._numbers:
            raise KeyError(
                f"No data set is labelled {label!r}; the labels begin {self.labels[:5]}."
            )
        return self.numbered(self._numbers[label])

    def numbered(self, number: int) -> Fit:
        """The `Fit` at this place in the arrays, from 0."""
        if not -len(self) <= number < len(self):
            raise IndexError(
                f"There are {counted(len(self), 'data set')}, so none is number {number}."
            )
        home, place = self._homes[number].tolist()
        return self._parts[home].fit(place)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, key: SupportsIndex | Hashable) -> Fit:
        if isinstance(key, slice | list) or getattr(key, "ndim", 0) > 0:
            raise TypeError(
                "Fits give one Fit at a time; to take several, index an array such as "
                "fits.parameters[name], or use fits.table()."
            )
        if not isinstance(key, SupportsIndex):
            return self.labelled(key)
        number = operator.index(key)
        if self._numbers.get(number, number) != number:
            raise KeyError(
                f"{number} is the label of data set number {self._numbers[number]}; say which you "
                f"mean, with fits.labelled({number}) or fits.numbered({number})."
            )
        return self.numbered(number)

    def __iter__(self) -> Iterator[Fit]:
        return map(self.numbered, range(len(self)))

    def __repr__(self) -> str:
        return f"Fits({counted(len(self), 'data set')}, {int(self.converged.sum()):,} converged)"

    @cached_property
    def _numbers(self) -> dict[Hashable, int]:
        return {label: number for number, label in reversed(list(enumerate(self.labels)))}

    @cached_property
    def _errors(self) -> Tensor:
        return self._gathered(lambda part: part.errors)

    def _named(self, flat: Tensor) -> dict[str, Tensor]:
        shapes = self._model.shapes
        pieces = flat.split_with_sizes([shape.numel() for shape in shapes.values()], 1)
        return {k: v.reshape(-1, *shapes[k]) for k, v in zip(shapes, pieces, strict=True)}

    def _gathered(self, field: Callable[[Part], Tensor]) -> Tensor:
        offsets = self._homes.new_tensor([0, *(len(part.numbers) for part in self._parts)])
        home, place = self._homes.unbind(1)
        return torch.cat([field(part) for part in self._parts])[offsets.cumsum(0)[home] + place]
