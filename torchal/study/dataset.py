"""One table fitted without a study: `torchal fit`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchal.estimation import Fit
from torchal.estimation.summary import listed
from torchal.models import Binomial, Model, ResponseSurface
from torchal.study.checks import check_responses, check_settings
from torchal.study.config import Recipe, validated
from torchal.study.files import write_whole
from torchal.study.findings import fit_json, picture
from torchal.study.modelling import build_model, quiet_fit
from torchal.study.numerals import readings
from torchal.study.own_code import UserModule
from torchal.study.record import describe
from torchal.study.results import Layout
from torchal.study.tables import Source, Table
from torchal.study.templating import plain
from torchal.study.text import counted, folded
from torchal.study.wording import reworded

_PICTURES = ("png", "svg", "pdf")


@dataclass(frozen=True)
class TableFit:
    fit: Fit
    layout: Layout
    rows: list[int]
    """The sheet's own number for each row that was fitted."""
    left_out: dict[str, list[int]]
    """The other rows, by their reason."""

    def as_json(self) -> dict[str, Any]:
        outliers = [self.rows[place] for place in self.fit.outliers()]
        return fit_json(self.fit) | {"rows_left_out": self.left_out, "outlier_rows": outliers}

    def draw(self, path: Path) -> None:
        if (kind := path.suffix.lower()[1:]) not in _PICTURES:
            raise ValueError(
                f"{path.name!r} is not a picture's name; end it in .png, .svg or .pdf."
            )
        write_whole(path, picture(self.fit, self.layout, kind))

    def __str__(self) -> str:
        lines = [reworded(self.fit.summary(rows=[f"row {number}" for number in self.rows]))]
        lines += [
            f"Left out {counted(len(rows), 'row')} as {reason}: {listed(rows)}."
            for reason, rows in self.left_out.items()
        ]
        return "\n".join(lines)


def fit_table(
    source: Source,
    sections: Mapping[str, Any],
    *,
    inputs: Sequence[str] = (),
    trials: str | None = None,
    where: Mapping[str, str] | None = None,
    module: UserModule = None,
    errors: str | None = None,
) -> TableFit:
    """`sections` are those of study.toml that describe a model. `trials` is a column or a count."""
    content, where = plain(sections), where or {}
    if trials is not None:
        count = int(trials) if trials.isdecimal() else 1
        content["likelihood"] = {"family": "binomial", "trials": count} | content["likelihood"]
    recipe = validated(Recipe, content, "")
    column = None if trials is None or trials.isdecimal() else trials
    response = recipe.model.response_name
    surface = recipe.model.surface
    model = None if surface else build_model(recipe, inputs or ["x"], {}, module)
    names = getattr(model.module if model else ResponseSurface(str(surface)), "input_names", None)
    if not (names := list(names or inputs)):
        raise ValueError("Name the module's input columns, in order, with --input.")

    if response in names or not set(inputs) <= set(names):
        raise ValueError(
            f"The model predicts {response} from {', '.join(names)}; check --input and --response."
        )

    hint = " Name the columns with --input and --response."
    if surface or recipe.model.formula:
        hint = ' The response\'s column goes before "~".' if response == "response" else ""
        hint += "" if surface else " A parameter needs --start NAME=VALUE."
    required = dict.fromkeys([*names, response, *where, *([column] if column else [])])
    table = Layout(names, {}, response).table(source, *required, hint=hint)
    rows = [row for row in range(len(table)) if _is_chosen(table, row, where)]
    if not rows:
        raise ValueError(f"No row of {table.name} has {describe(dict(where))}; check the spelling.")
    labels = _categories(table, rows, names) if surface else {}
    labels |= {
        n: list(map(str, v)) for n, v in getattr(model and model.module, "input_levels", {}).items()
    }
    model = model or build_model(recipe, names, labels, None)
    options = {"seed": recipe.seed} | ({"errors": errors} if errors else {})
    return _fit_rows(model, Layout(names, labels, response, column), table, rows, options)


def _fit_rows(
    model: Model, layout: Layout, table: Table, rows: list[int], options: Mapping[str, Any]
) -> TableFit:
    values: dict[int, float] = {}
    left_out: dict[str, list[int]] = {}
    for row in rows:
        status, value, _ = layout.outcome(table, row, strict=False)
        if status == "done" and value is not None:
            values[row] = float(value)
        else:
            reason = "blank" if status == "pending" else status
            left_out.setdefault(reason, []).append(table.row_numbers[row])
    # A row whose response is at fault still has its other cells looked at.
    wanted = sorted({*values, *table.faulty_rows})
    settings = {row: layout.settings(table, row) for row in wanted}
    tries = {row: layout.trial_count(table, row, required=True) for row in values}
    check_responses(model.likelihood, table, layout.response, values, tries)
    table.raise_faults()
    if not values:
        raise ValueError(f"{table.name} has no number in its column {layout.response!r}.")
    x = model.rows({name: [settings[row][name] for row in values] for name in layout.inputs})
    counts = (
        list(tries.values()) if isinstance(model.likelihood, Binomial) and layout.trials else None
    )
    try:
        fitted = quiet_fit(model, x, list(values.values()), trials=counts, **options)
    except ValueError:
        check_settings(model, x, table, list(values), layout.inputs)  # to name the sheet's rows
        table.raise_faults()
        raise
    return TableFit(fitted, layout, [table.row_numbers[row] for row in values], left_out)


def _is_chosen(table: Table, row: int, where: Mapping[str, str]) -> bool:
    def agree(text: str, wanted: str) -> bool:
        number = readings(wanted).get(".", math.nan)
        return folded(text) == folded(wanted) or number in readings(text).values()

    return all(agree(table.text(row, column), wanted) for column, wanted in where.items())


def _categories(table: Table, rows: list[int], names: Sequence[str]) -> dict[str, list[str]]:
    """The labels of each column that holds mostly text, in order of appearance."""
    found = {}
    for name in names:
        texts = [table.text(row, name) for row in rows if table.text(row, name)]
        if 2 * sum(not readings(text) for text in texts) > len(texts):
            spellings: dict[str, str] = {}
            for text in texts:
                spellings.setdefault(folded(text), text)
            found[name] = list(spellings.values())
    return found
