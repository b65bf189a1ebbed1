"""A model in which each group of rows has parameters of its own."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torchal.models.adapted import AdaptedModel
from torchal.models.arrays import Array
from torchal.models.model import BoundModel, Model
from torchal.models.quantities import entry_indices
from torchal.numerics.optimiser.curvature import Limits
from torchal.prose import listed


class GroupedModel(AdaptedModel):
    """Its rows are the base's, flattened, and then the number of their group, or G for none.

    A `separate` parameter has one copy for each of the G groups. A `random` one is shifted by each
    group's `effects`, on the log scale if it is positive.
    """

    def __init__(
        self,
        base: BoundModel,
        labels: Sequence[Hashable],
        separate: Collection[str],
        random: Iterable[str],
    ) -> None:
        self.labels, self.separate = list(labels), tuple(separate)
        entry_indices(base, separate, "separate")
        own = base.unflatten(torch.arange(len(base.start), device=base.device))
        sources: dict[str, Tensor] = {}
        places, size = [], 0
        for name, entries in own.items():
            copies = [f"{name}[{label}]" for label in labels] if name in separate else [name]
            sources |= dict.fromkeys(copies, entries)
            block = torch.arange(len(copies) * entries.numel(), device=base.device)
            block = size + block.view(len(copies), -1).expand(len(labels), -1)
            places.append(torch.cat([block, block[:1]]))
            size += len(copies) * entries.numel()
        source = torch.cat([entries.flatten() for entries in sources.values()])
        start = {name: base.start[entries] for name, entries in sources.items()}
        limits = Limits(*(field[source] for field in base.limits))
        super().__init__(base, start, limits, base.prior_precision[source])
        self.source = source
        """Which of the base's entries each entry is a copy of, (P,)."""
        self.places = torch.cat(places, dim=1)
        """Where each group finds each of the base's entries, (G + 1, P of the base)."""
        self.random = source.new_tensor(entry_indices(base, random, "random"))
        """The base's entries that vary at random, (q,)."""
        self.effects = self.start.new_zeros(1, len(labels), len(self.random))
        self.is_linear = base.is_linear and not (self.is_bounded and len(self.random))

    def with_effects(self, effects: Tensor) -> Self:
        """This model, with each group at these `effects`, (R or 1, G, q)."""
        model = self.copy()
        model.effects = effects
        return model

    def rows(self, values: Array, name: str = "x", groups: object = None) -> Tensor:
        """As the base's, for the `groups` of those labels; without any, for a typical group."""
        rows = self.base.rows(values, name)
        if groups is None and self.separate:
            raise ValueError(
                f"Each group has its own {listed(self.separate)}; say which with groups=, as in "
                f"groups={self.labels[0]!r}."
            )
        if groups is None:
            return self.joined(rows, [len(self.labels)] * len(rows))
        labels = read_labels([groups] * len(rows) if np.ndim(groups) == 0 else groups, len(rows))  # type: ignore[arg-type]
        return self.joined(rows, self.numbers(labels))

    def numbers(self, labels: Iterable[Hashable]) -> list[int]:
        known = {label: number for number, label in enumerate(self.labels)}
        try:
            return [known[label] for label in labels]
        except KeyError as error:
            raise ValueError(
                f"There is no group {error.args[0]!r}; use one of {self.labels[:30]}."
            ) from None

    def joined(self, rows: Tensor, numbers: Sequence[int]) -> Tensor:
        return torch.cat([rows.flatten(1), rows.new_tensor(numbers)[:, None]], dim=1)

    def split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The base's rows, and their groups' numbers."""
        return x[..., :-1].unflatten(-1, self.row_shape), x[..., -1].long()

    def of_groups(self, theta: Tensor) -> Tensor:
        """The base's parameters in each group, and then in none: (R, G + 1, P of the base)."""
        return self._shifted(theta)[0]

    def shifted(self, theta: Tensor, shift: Tensor) -> Tensor:
        """`theta` after a step that begins as `shift`, and is geometric in positive entries."""
        return torch.where(self.positive, theta * (shift / theta).exp(), theta + shift)

    def at(self, theta: Tensor) -> Model:
        """The base, in a typical group: a separate parameter is at its median."""
        return self.base.at(theta[self.places[:-1]].median(0).values)

    def data_start(self, x: Tensor, y: Tensor, weights: Tensor | None = None) -> Tensor | None:
        found = self.base.data_start(self.split(x)[0], y, weights)
        return None if found is None else found[:, self.source]

    def jacobian(self, theta: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.linearised(theta, x)[:2]

    def linearised(self, theta: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs, and their derivatives in theta and in their own group's effects."""
        rows, numbers = self.split(x.expand(len(theta), *x.shape[1:]))
        values, by_theta, by_effect = self._shifted(theta)
        outputs, jacobian = self._evaluate(values, rows, numbers)
        at = numbers[..., None]
        effects = jacobian[..., self.random] * by_effect.take_along_dim(at, 1)[:, :, None]
        if len(self.random):
            jacobian = jacobian * by_theta.take_along_dim(at, 1)[:, :, None]
        if self.separate:
            places = self.places[numbers][:, :, None].expand_as(jacobian)
            jacobian = jacobian.new_zeros(*outputs.shape, len(self.start)).scatter(
                3, places, jacobian
            )
        return outputs, jacobian, effects

    def _shifted(self, theta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each group's parameters, and their derivatives in the typical ones and in the effects."""
        typical, (lower, upper, positive) = theta[:, self.places], self.base.limits
        shifts = torch.zeros_like(typical)
        shifts[:, :-1, self.random] = self.effects
        factors = torch.where(positive, shifts.exp(), 1.0)
        free = torch.where(positive, typical * factors, typical + shifts)
        values = free.clamp(lower, upper)
        moves = values == free
        return values, factors * moves, (values.where(positive, 1.0) * moves)[..., self.random]

    def _evaluate(self, values: Tensor, rows: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
        if not self.is_looped:  # each row is a replicate of its own
            theta = values.take_along_dim(numbers[..., None], 1).flatten(0, 1)
            outputs, jacobian = self.base.jacobian(theta, rows.flatten(0, 1)[:, None])
            shape = *numbers.shape, self.output_count
            return outputs.reshape(shape), jacobian.reshape(*shape, -1)
        outputs = values.new_empty(*numbers.shape, self.output_count)
        jacobian = values.new_empty(*outputs.shape, values.shape[2])
        for replicate, own in enumerate(numbers):
            present, counts = own.unique(return_counts=True)
            members = own.argsort(stable=True).split(counts.tolist())
            for group, kept in zip(present.tolist(), members, strict=True):
                found = self.base.jacobian(
                    values[replicate, group][None], rows[replicate, kept][None]
                )
                outputs[replicate, kept], jacobian[replicate, kept] = found[0][0], found[1][0]
        return outputs, jacobian


def read_labels(groups: object, count: int, name: str = "groups") -> list[Hashable]:
    """One label for each of `count` rows."""
    cells = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups, dtype=object)
    if cells.shape not in ((count,), (count, 1)):
        raise ValueError(f"{name} has shape {cells.shape}; give a label for each of {count} rows.")
    labels = [cell.item() if isinstance(cell, np.generic) else cell for cell in cells.flat]
    for row, label in enumerate(labels):
        if label is None or (label == label) is not True:  # NaN, or pandas' NA
            raise ValueError(f"{name} has no label in row {row}; give one, or leave the row out.")
    return [
        int(label) if isinstance(label, float) and label % 1 == 0 else label for label in labels
    ]
