"""Recorded measurements, standing in for the experiment that made them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchal.models.arrays import Array, as_rows, as_tensor, require_row_shape, require_same_index
from torchal.models.columns import Columns, column_names
from torchal.models.likelihoods import Gaussian, Likelihood
from torchal.models.model import Model
from torchal.numerics.matching import row_ranks


class Replay:
    """An oracle and a loss made from recorded inputs `x` and responses `y`.

    Pass `oracle=replay.oracle, loss=replay.loss` to `risk`, with `replay.x` as the population and
    `Points(replay.levels)` as the space. A table's columns are matched to the inputs of `model`.
    """

    def __init__(self, x: Array, y: Array, *, model: Model | None = None, seed: int = 0) -> None:
        self._columns = Columns() if model is None else model.columns
        # An oracle is asked for bare rows, whose order only the model knows.
        if self._columns.names is None and len(names := column_names(x) or ()) > 1:
            raise ValueError(
                f"x has the columns {list(names)}; pass model=, with a Model that names its "
                "inputs by a formula or by inputs=, so that they can be put in its order."
            )
        require_same_index({"x": x, "y": y})
        self.x, self.y = self._columns.rows(x, "x", "cpu"), as_rows(y, "y", "cpu").squeeze(1)
        if len(self.x) != len(self.y):
            raise ValueError(f"x has {len(self.x)} rows and y has {len(self.y)}; give one y per x.")
        level_of_row = row_ranks(self.x)
        order, self._counts = level_of_row.argsort(stable=True), level_of_row.bincount()
        self._by_level = self.y[order]
        self.levels = self.x[order[self._counts.cumsum(0) - 1]]
        """The distinct inputs, sorted."""
        self._generator = np.random.default_rng(seed)

    def oracle(self, x: Array, uniform: Tensor | None = None) -> Tensor:
        """For each row, one of the responses recorded there, picked by its U(0, 1) draw."""
        rows = self._columns.rows(x)
        require_row_shape(rows.shape[1:], "x", self.x.shape[1:], "the recording")
        if uniform is None:
            uniform = as_tensor(self._generator.random(len(rows)), "uniform", rows.device)
        level, counts = self._level(rows), self._counts.to(rows.device)
        first = counts.cumsum(0) - counts
        return self._by_level.to(rows.device)[first[level] + (uniform * counts[level]).long()]

    def loss(
        self, predict: Callable[[Array], Tensor], likelihood: Likelihood | None = None
    ) -> Tensor:
        """The mean squared error over all the recorded rows.

        `likelihood`, which `risk` supplies, turns logits or log rates into expected responses.
        """
        likelihood = Gaussian() if likelihood is None else likelihood
        outputs = predict(self.x).reshape(len(self.x), -1)
        y = likelihood.arrange(self.y, "y", (len(self.x), outputs.shape[1]), outputs.device)
        return (likelihood.mean(outputs) - y).square().mean()

    def _level(self, rows: Tensor) -> Tensor:
        """Each row's place among the levels."""
        levels = self.levels.to(rows.device)
        rank = row_ranks(torch.cat([levels, rows]))
        known, asked = rank[: len(levels)], rank[len(levels) :]
        if len(unknown := rows[~torch.isin(asked, known)]):
            raise ValueError(
                f"Nothing was recorded at x={unknown[0].tolist()}; use the recorded inputs as the "
                "population, and Points(replay.levels) as the space."
            )
        return asked
