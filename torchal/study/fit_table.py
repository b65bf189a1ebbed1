"""One table fitted without a study: `torchal fit`."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchal.estimation import Fit
from torchal.models import Model, ResponseSurface
from torchal.prose import listed
from torchal.study.config.schema import Recipe, plain, validated
from torchal.study.output.fit import fit_json, picture, summary
from torchal.study.setup.checks import check_responses, check_settings, require_link_scale
from torchal.study.setup.model import build_model, quiet_fit
from torchal.study.setup.own_code import UserModule
from torchal.study.sheets.numerals import readings, shapes, spell
from torchal.study.sheets.rows import Layout
from torchal.study.sheets.table import Source, Table
from torchal.study.sheets.text import folded
from torchal.study.storage.files import write_whole
from torchal.study.storage.record import describe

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
        lines = [summary(self.fit, [f"row {number}" for number in self.rows])]
        lines += [
            f"Left out as {reason}: row{'s' * (len(rows) > 1)} {listed(rows)}."
            for reason, rows in self.left_out.items()
        ]
        return "\n".join(lines)


def fit_table(
    source: Source,
    sections: Mapping[str, Any],
    *,
    inputs: Sequence[str] = (),
    sd: float | None = None,
    trials: str | None = None,
    where: Mapping[str, str] | None = None,
    module: UserModule = None,
    errors: str | None = None,
) -> TableFit:
    """`sections` are as in study.toml. `sd` is a known one, and `trials` a column or a count."""
    content, where = plain(sections), where or {}
    if sd is not None:
        content["likelihood"] |= {"sd": sd, "sd_is_known": True}
    if trials is not None:
        content["likelihood"] |= {"trials": int(trials) if trials.isdecimal() else 1}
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
    rows, left_out = _choose(table, where)
    labels = _categories(table, rows, names) if surface else {}
    labels |= {
        n: list(map(str, v)) for n, v in getattr(model and model.module, "input_levels", {}).items()
    }
    model = model or build_model(recipe, names, labels, None)
    options = {"seed": recipe.seed} | ({"errors": errors} if errors else {})
    fitted = _fit_rows(model, Layout(names, labels, response, column), table, rows, options)
    return replace(fitted, left_out=fitted.left_out | left_out)


def _choose(table: Table, where: Mapping[str, str]) -> tuple[list[int], dict[str, list[int]]]:
    """The rows that match, and the sheet's numbers of those that fail only by a blank cell.

    A label that is typed once for a block, or in merged cells, leaves such blanks below it.
    """
    rows = list(range(len(table)))
    for name, wanted in where.items():
        cells = table.columns[name]
        chosen = {cell for cell in set(cells) if cell == "" or _agree(spell(cell), wanted)}
        rows = [row for row in rows if cells[row] in chosen]
    left_out = {}
    for name, wanted in where.items():
        cells = table.columns[name]
        if wanted and (blank := [table.row_numbers[row] for row in rows if cells[row] == ""]):
            left_out[f"blank under {name}"] = blank
            rows = [row for row in rows if cells[row] != ""]
    if not rows:
        raise ValueError(f"No row of {table.name} has {describe(dict(where))}; check the spelling.")
    return rows, left_out


def _fit_rows(
    model: Model, layout: Layout, table: Table, rows: list[int], options: Mapping[str, Any]
) -> TableFit:
    values = table.plain_numbers(layout.response)
    for row in table.filled_rows("status"):
        values[row] = None
    left_out: dict[str, list[int]] = {}
    for row in [row for row in rows if values[row] is None]:
        status, value, _ = layout.outcome(table, row, strict=False)
        if status == "done" and value is not None:
            values[row] = float(value)
        else:
            reason = "blank" if status == "pending" else status
            left_out.setdefault(reason, []).append(table.row_numbers[row])
    used = [row for row in rows if values[row] is not None]
    y = [values[row] or 0.0 for row in used]
    # A row whose response is at fault still has its other cells looked at.
    wanted = used + [row for row in table.faulty_rows if values[row] is None]
    settings = {name: layout.setting_column(table, wanted, name) for name in layout.inputs}
    trials = (
        [layout.trial_count(table, row, required=True) for row in used] if layout.trials else None
    )
    check_responses(model, table, layout.response, used, y, trials)
    table.raise_faults()
    if not used:
        raise ValueError(f"{table.name} has no number in its column {layout.response!r}.")
    x = model.rows(settings)
    require_link_scale(model, x)
    try:
        fitted = quiet_fit(model, x, y, trials=trials, **options)
    except ValueError:
        check_settings(model, x, table, used, layout.inputs)  # to name the sheet's rows
        table.raise_faults()
        raise
    return TableFit(fitted, layout, [table.row_numbers[row] for row in used], left_out)


def _agree(text: str, wanted: str) -> bool:
    number = readings(wanted).get(".", math.nan)
    return folded(text) == folded(wanted) or number in readings(text).values()


def _categories(table: Table, rows: list[int], names: Sequence[str]) -> dict[str, list[str]]:
    """The labels of each column that holds mostly text, in order of appearance."""
    found = {}
    for name in names:
        cells = [cell for row in rows if (cell := table.columns[name][row]) != ""]
        forms = Counter(shapes(cells))
        if 2 * sum(count for form, count in forms.items() if form and not readings(form)) > len(
            cells
        ):
            spellings: dict[str, str] = {}
            for text in map(spell, dict.fromkeys(cells)):
                spellings.setdefault(folded(text), text)
            found[name] = list(spellings.values())
    return found
