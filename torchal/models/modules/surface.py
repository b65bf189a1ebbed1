"""Polynomial response surfaces, with categorical factors."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import combinations_with_replacement
from operator import mul
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchal.models.arrays import as_names, require_count
from torchal.models.columns import input_columns, level_codes
from torchal.models.derivatives.torch_compat import own_parameters
from torchal.models.modules.formula import Expression, add_scalars
from torchal.models.modules.parser import names
from torchal.models.modules.terms import MAX_COLUMNS, Part, model_columns, require_small
from torchal.tokens import split_response


class ResponseSurface(nn.Module):
    """A model that is linear in its parameters, one for each column of its model matrix.

    `terms` is a formula, such as "yield ~ (time + temp + catalyst)**2 + I(temp**2)", or the names
    of the inputs, for the full polynomial of `degree` (2 by default). `levels` lists the categories
    of each categorical input; the first is the baseline. Every parameter starts at 0.
    """

    is_typed_formula = True

    def __init__(
        self,
        terms: str | Sequence[str],
        *,
        degree: int | None = None,
        levels: Mapping[str, Sequence[Any]] | None = None,
        inputs: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.input_levels = {name: _labels(name, given) for name, given in (levels or {}).items()}
        if not isinstance(terms, str):
            inputs = inputs or as_names(terms, "terms")
            order = require_count(2 if degree is None else degree, "degree")
            terms = _polynomial(as_names(terms, "terms"), order, self.input_levels)
        elif degree is not None:
            raise ValueError("degree goes with a list of inputs; a formula states its own terms.")
        self.formula = terms
        """The terms as text."""
        response, begin = split_response(terms)
        self.response = response
        """The name on the left of `~`, if there is one."""
        factors, self._columns = model_columns(terms, begin, self.input_levels)
        used = [name for factor in factors for name in names(factor.steps) if name != "pi"]
        self.input_names = as_names(dict.fromkeys(used) if inputs is None else inputs, "inputs")
        """The inputs, in the order of a row's columns."""
        self._require_consistent_names(used)
        self._factors = [(label, Expression(steps, self.input_names)) for label, steps in factors]
        add_scalars(self, dict.fromkeys(self._columns, 0.0))

    def forward(self, x: Tensor) -> Tensor:
        columns = input_columns(self, x, self.input_names)
        ones = torch.ones_like(columns[self.input_names[0]])
        parts: dict[Part, Tensor] = {}
        for number, (label, expression) in enumerate(self._factors):
            value = parts[Part(number, None)] = expression(columns)
            if label in self.input_levels:
                marks = [(value == code) * ones for code in level_codes(self.input_levels[label])]
                known = sum(marks)  # a value between two levels has no meaning, and gives 0 / 0
                parts |= {Part(number, level): mark / known for level, mark in enumerate(marks)}
        matrix = [
            reduce(mul, map(parts.__getitem__, p)) if p else ones for p in self._columns.values()
        ]
        coefficients: list[Any] = list(own_parameters(self).values())
        return torch.stack(matrix).T @ torch.stack(coefficients)

    def extra_repr(self) -> str:
        return repr(self.formula)

    def _require_consistent_names(self, used: list[str]) -> None:
        if not self._columns:
            raise ValueError(f"{self.formula!r} leaves no term; add one.")
        if self.response in used:
            raise ValueError(f"{self.response!r} is on both sides of the formula; rename one.")
        for name in (*used, *self.input_levels):
            if name not in self.input_names:
                raise ValueError(
                    f"{name!r} is in the formula or its levels, but the inputs are "
                    f"{list(self.input_names)}; check its spelling."
                )


def _labels(name: str, given: Sequence[Any]) -> tuple[Any, ...]:
    ordered = not isinstance(given, str | set | frozenset) and np.ndim(given) == 1
    labels = tuple(np.asarray(given, dtype=object).tolist()) if ordered else ()
    if not 2 <= len(set(map(str, labels))) == len(set(labels)) == len(labels):
        raise ValueError(
            f"levels[{name!r}]={given!r} is not valid; list two or more categories, each once."
        )
    return labels


def _polynomial(inputs: Sequence[str], degree: int, levels: Mapping[str, Any]) -> str:
    """Every product of up to `degree` inputs. A categorical input has no powers."""
    require_small(math.comb(len(inputs) + degree, len(inputs)), MAX_COLUMNS, "columns")
    terms = []
    for order in range(1, degree + 1):
        for chosen in combinations_with_replacement(inputs, order):
            powers = {name: chosen.count(name) for name in chosen}
            if all(power == 1 for name, power in powers.items() if name in levels):
                factors = ((n if n.isidentifier() else f"`{n}`", p) for n, p in powers.items())
                terms.append(":".join(n if p == 1 else f"{n}**{p}" for n, p in factors))
    return " + ".join(terms)
