"""What a study's configuration comes to: a model, and the settings that the lab can make."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import Any

import torch
from torch import Tensor

from torchal.design import Continuous, Grid, Points
from torchal.errors import DesignError
from torchal.models.columns import level_codes
from torchal.models.model import BoundModel
from torchal.study.config.schema import FILE, Config
from torchal.study.config.syntax import Span
from torchal.study.setup.checks import (
    check_domain,
    check_responses,
    check_settings,
    require_link_scale,
    undefined,
    untreated,
)
from torchal.study.setup.mixtures import blends
from torchal.study.setup.model import build_model
from torchal.study.setup.own_code import UserModule
from torchal.study.setup.rule import Rule
from torchal.study.sheets.table import Table
from torchal.study.storage.record import Result, Settings, describe

_MAX_ROUNDED_TOGETHER = 10
_MAX_LISTED = 20_000
"""More combinations of levels are searched, since each is judged at many parameter values."""


class Lab:
    def __init__(self, config: Config, module: UserModule) -> None:
        self.config = config
        self.model = build_model(config, list(config.settings), config.labels, module)
        self.inputs = list(self.model.columns.names or config.settings)
        """The settings' names, in the order of the model's columns."""
        if missing := [name for name in self.inputs if name not in config.settings]:
            raise ValueError(
                f"{FILE}: the model uses {missing[0]!r}; give it a guess under [parameters], or "
                "its possible values under [settings]."
            )
        if unused := [name for name in config.settings if name not in self.inputs]:
            raise ValueError(
                f"{FILE}: the model does not use the setting {unused[0]!r}; remove it."
            )
        self._labels = dict(self.model.columns.levels)
        self.layout = config.layout
        self._allowed = self._rule(config.round.allowed)

    @cached_property
    def space(self) -> Grid | Points:
        return self.restricted({}, ()) if self._controls_only else self._whole_space

    @cached_property
    def _controls_only(self) -> list[Settings]:
        """The untreated settings, which a fit takes, but which tell a design nothing."""
        rows = self._whole_space.cells(self.model.device)[0][:, 0]
        return self.settings(rows[~self.is_treated(rows)])

    @cached_property
    def _whole_space(self) -> Grid | Points:
        if empty := [name for name, factor in self.config.settings.items() if factor == []]:
            raise ValueError(
                f"{FILE} does not yet say which values of {empty[0]} the lab can make; fill them "
                "in under [settings]. If it is a parameter, move it to [parameters], with a guess."
            )
        try:
            space = self._space({}, ())
            space.cells()
        except DesignError as error:
            if self._allowed is None:
                raise
            raise DesignError(
                f"{FILE}: no setting was found that obeys [round] allowed; loosen it, or change "
                "[settings]. On ranges, == must be linear and not one of several alternatives."
            ) from error
        return space

    @cached_property
    def candidates(self) -> Tensor:
        """The space's rows, (K, inputs). A range is there as a fine grid."""
        return self.space.cells(self.model.device)[0][:, 0]

    @cached_property
    def bound(self) -> BoundModel:
        """The model at the guesses."""
        rows = self._whole_space.cells(self.model.device)[0][:, 0]
        bound = BoundModel(self.model, rows)
        if bound.output_count != 1:
            raise ValueError(
                f"The module has {bound.output_count} outputs, and a study has one "
                "response; for several, use Trainer."
            )
        require_link_scale(self.model, rows)
        return bound

    def flat(self, parameters: Mapping[str, Tensor]) -> Tensor:
        """The model's own among a fit's parameters, (P,)."""
        return torch.cat([parameters[name].flatten() for name in self.bound.shapes])

    def is_treated(self, rows: Tensor) -> Tensor:
        return ~untreated(self.bound, rows)

    def informative(self, settings: Sequence[Settings]) -> Tensor:
        """The rows that a design counts."""
        rows = self.rows(settings)
        return rows[self.is_treated(rows)]

    def require_defined(self, rows: Tensor, remedy: str) -> None:
        if places := undefined(self.bound, rows):
            where = describe(self.settings(rows[places[:1]])[0])
            raise ValueError(f"With its guesses, the model has no value at {where}; {remedy}.")

    def restricted(self, held: Settings, avoided: Collection[Settings]) -> Grid | Points:
        """The space with some factors `held` at one value each, and without the `avoided` rows."""
        return self._space(held, [*avoided, *self._controls_only])

    def _space(self, held: Settings, avoided: Collection[Settings]) -> Grid | Points:
        banned = self.rows(list(avoided)).cpu()

        factors: dict[str, Any] = {
            n: [held[n]] if n in held else self.config.settings[n] for n in self.inputs
        }
        mixture = self.config.round.mixture
        spans = {} if mixture else {n: f for n, f in factors.items() if isinstance(f, Span)}
        limits, equality = self._allowed.on_ranges(spans) if self._allowed else (None, None)

        def constraint(rows: Tensor) -> Tensor:
            is_open = rows.new_ones(len(rows), 1, dtype=torch.bool)
            for row in banned:
                is_open &= (rows != row).any(1, keepdim=True)
            found = is_open if limits is None else limits(rows)
            return found.where(is_open, math.inf) if found.is_floating_point() else found & is_open

        if mixture:
            rows = self.rows(blends(mixture, factors)).cpu()
            return Points(rows[constraint(rows).all(1)], name="The mixture")
        factors |= {name: Continuous(span.low, span.high) for name, span in spans.items()}
        grid = Grid(
            factors, constraint=constraint if limits or avoided else None, equality=equality
        )
        is_long = grid.is_listed and len(grid.cells()[0]) > _MAX_LISTED
        return (grid.sampled() if is_long else grid).bind(self.model)

    def rows(self, settings: Sequence[Settings]) -> Tensor:
        if not settings:
            return torch.empty(0, len(self.inputs), dtype=torch.float64, device=self.model.device)
        return self.model.rows({name: [each[name] for each in settings] for name in self.inputs})

    def settings(self, rows: Tensor) -> list[Settings]:
        """Rows of the space as a person would set them: labels, and three or four digits."""
        lookup = {n: dict(zip(level_codes(v), v, strict=True)) for n, v in self._labels.items()}
        return [
            {
                name: lookup[name][value] if name in lookup else value
                for name, value in zip(self.inputs, self._rounded(row), strict=True)
            }
            for row in rows.tolist()
        ]

    def check(self, table: Table, results: Mapping[int, Result]) -> None:
        """Note each row of `table` whose result the model or its likelihood rules out."""
        done = {row: each for row, each in results.items() if each.status == "done"}
        values = [each.value or 0.0 for each in done.values()]
        trials = [each.trials for each in done.values()]
        check_responses(self.model, self.config, table, list(done), values, trials)
        rows = [
            row
            for row, result in results.items()
            if result.status in ("done", "pending") and result.settings.keys() >= set(self.inputs)
        ]
        columns = {name: [results[row].settings[name] for row in rows] for name in self.inputs}
        check_domain(self.model, table, rows, columns)
        if rows := [row for row in rows if row not in table.faulty_rows]:
            x = self.rows([results[row].settings for row in rows])
            check_settings(self.model, x, table, rows, self.inputs)

    def _rounded(self, row: list[float]) -> list[float]:
        """The closest row of short numbers that is still allowed."""
        if self.config.round.mixture:
            return row
        # Steps of one size for all the settings can also meet an equality.
        for is_fine in (True, False):
            choices = [
                _short_neighbours(value, factor, is_fine) if isinstance(factor, Span) else [value]
                for value, factor in zip(
                    row, map(self.config.settings.get, self.inputs), strict=True
                )
            ]
            if self._allowed is None:
                return [each[0] for each in choices]
            choices[_MAX_ROUNDED_TOGETHER:] = [each[:1] for each in choices[_MAX_ROUNDED_TOGETHER:]]
            rows = torch.tensor(list(product(*choices)), dtype=torch.float64, device="cpu")
            if allowed := rows[self._allowed.allows(rows)][:1].tolist():
                return allowed[0]
        return row

    def _rule(self, text: str | None) -> Rule | None:
        if text is None:
            return None
        rule = Rule(text, self.inputs)
        if unknown := [n for n in rule.names if n not in self.inputs or n in self._labels]:
            raise ValueError(
                f"{FILE}: [round] allowed uses {unknown[0]!r}, which is not a numeric setting."
            )
        return rule


def _short_neighbours(value: float, factor: Span, is_fine: bool) -> list[float]:
    """The short numbers on either side of `value`, the closer first."""
    step = (factor.high - factor.low) / 200
    # A range that stays on one side of 0 may hold doses of very different sizes.
    if is_fine and factor.low * factor.high >= 0 and abs(value) > 1e-9 * step:
        step = min(step, abs(value) / 100)
    if value in (factor.low, factor.high):
        return [value]
    decimals = -math.floor(math.log10(step))
    nearest = round(value, decimals)
    toward = math.copysign(10.0**-decimals, value - nearest)
    found = (round(nearest + k * toward, decimals) for k in ((0, 1) if is_fine else (0, 1, -1)))
    return [min(max(each, factor.low), factor.high) + 0.0 for each in found]
