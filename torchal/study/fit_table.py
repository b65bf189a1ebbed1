"""One table fitted without a study: `torchal fit`."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchal.errors import ConvergenceWarning, UndefinedError
from torchal.estimation import fit_many
from torchal.estimation.fitting import quiet_fit
from torchal.models import Model, ResponseSurface
from torchal.prose import listed
from torchal.study.config.schema import Recipe, plain, validated
from torchal.study.config.sections import Parameter
from torchal.study.output.table_fit import Part, TableFit
from torchal.study.setup.checks import (
    check_domain,
    check_responses,
    check_settings,
    require_link_scale,
)
from torchal.study.setup.groups import Grouping
from torchal.study.setup.limits import Detection
from torchal.study.setup.model import build_model, formula_names, with_noise_to_find
from torchal.study.setup.own_code import UserModule
from torchal.study.sheets.cells import is_missing, other_than_numbers
from torchal.study.sheets.numerals import are_codes, spell
from torchal.study.sheets.readings import chosen_rows, read_responses
from torchal.study.sheets.rows import Layout
from torchal.study.sheets.table import Source, Table
from torchal.study.sheets.text import folded

_NO_GROUPS = Grouping()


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
    grouping: Grouping = _NO_GROUPS,
) -> TableFit:
    """`sections` are as in study.toml. `sd` is a known one, and `trials` a column or a count."""
    content, where = plain(sections), where or {}
    if sd is not None:
        content["likelihood"] |= {"sd": sd, "sd_is_known": True}
    if trials is not None:
        content["likelihood"] |= {"trials": int(trials) if trials.isdecimal() else 1}
    recipe = validated(Recipe, content, "")
    column = None if trials is None or trials.isdecimal() else trials
    section = recipe.model
    model = None
    if section.formula:
        names = [name for name in formula_names(recipe) if name not in recipe.parameters]
        if recipe.parameters:
            build_model(recipe, names, {}, module)  # to find the formula's faults before the file's
    elif section.surface:
        names = list(ResponseSurface(section.text).input_names)
    else:
        model = build_model(recipe, inputs or ["x"], {}, module)
        if not (names := list(model.columns.names or inputs)):
            raise ValueError("Name the module's input columns, in order, with --input.")
    layout = Layout(names, {}, section.response_name, column)
    table = _read(source, recipe, layout, inputs, [*where, *grouping.columns])

    if unstarted := [name for name in names if name not in table.columns]:
        starts = dict.fromkeys(unstarted, Parameter(guess=1))
        recipe = recipe.model_copy(update={"parameters": recipe.parameters | starts})
        table.remarks.append(
            f"No column is named {listed(unstarted)}: taken as parameters, from 1."
        )
        names = [name for name in names if name not in unstarted]
    rows = chosen_rows(table, where)
    labels = _categories(table, rows, names) if section.surface else {}
    model = model or build_model(recipe, names, labels, module)
    labels |= {name: list(map(str, levels)) for name, levels in model.columns.levels.items()}
    layout = replace(layout, inputs=names, labels=labels)
    model = grouping.applied(model if errors else with_noise_to_find(recipe, model))
    return _fit_rows(model, recipe, layout, table, rows, errors, grouping)


def _read(
    source: Source, recipe: Recipe, layout: Layout, inputs: Sequence[str], texts: Sequence[str]
) -> Table:
    section, names, response = recipe.model, layout.inputs, layout.response
    if response in names or not set(inputs) <= set(names):
        raise ValueError(
            f"The model predicts {response} from {', '.join(names)}; check --input and --response."
        )
    hint = " Name the columns with --input and --response."
    if section.surface or section.formula:
        hint = ' The response\'s column goes before "~".' if response == "response" else ""
        hint += "" if section.surface else " A parameter needs --start NAME=VALUE."
    # With no starting value at all, the table shows which of a formula's names are inputs.
    is_open = section.formula and all(
        each.start is None or each.fixed is not None for each in recipe.parameters.values()
    )
    some_of = names if is_open and not inputs else []
    settings = [*(inputs if is_open else names), *texts]
    required = dict.fromkeys([*settings, response, *([layout.trials] if layout.trials else [])])
    request = layout.request(*required, some_of=some_of, settings=settings, texts=texts, hint=hint)
    return Table(source, request, time_unit="minutes")


def _fit_rows(
    model: Model,
    recipe: Recipe,
    layout: Layout,
    table: Table,
    rows: NDArray[np.intp],
    errors: Any,
    grouping: Grouping,
) -> TableFit:
    used, values, others = read_responses(layout, table, rows)
    trials = (
        [layout.trial_count(table, row, required=True) for row in used] if layout.trials else None
    )
    check_responses(model, recipe, table, used, values, trials)
    limits = {row: each.limit for row, each in others.items() if each.status == "censored"}
    detection = Detection(recipe, values, limits.values())
    placed = {row: limit for row, each in limits.items() if (limit := detection.placed(each))}
    for row in sorted(others.keys() - placed):
        table.leave_out(row, others[row].status)
    table.remarks += detection.remarks
    sides = np.zeros(len(used))
    if placed:
        used, order = np.unique(np.append(used, list(placed)), return_index=True)
        values = np.append(values, np.array([each.value for each in placed.values()]))[order]
        sides = np.append(sides, [each.side for each in placed.values()])[order]
    # A row whose response is at fault still has its other cells looked at.
    wanted = np.append(used, list(table.faulty_rows)) if table.faulty_rows else used
    settings = {name: layout.setting_column(table, wanted, name) for name in layout.inputs}
    check_domain(model, table, wanted, settings)
    groups = grouping.labels(table, used.tolist() if grouping.columns else ())
    table.raise_faults()
    if not len(used):
        raise ValueError(f"{table.name} has no number in its column {layout.response!r}.")
    if grouping.reference not in (None, *(groups or ())):
        known = listed(list(dict.fromkeys(groups or ())))
        raise ValueError(f"There is no group {grouping.reference!r:.60}; use one of {known}.")
    x, (y, marks) = model.rows(settings), detection.censored(values, sides)
    options: dict[str, Any] = {
        "trials": trials,
        "censored": marks if marks.any() else None,
    }
    require_link_scale(model, x, is_new=True)

    def fitted(errors: Any) -> dict[str, Part]:
        chosen: dict[str, Any] = options | {"seed": recipe.seed, "errors": errors}
        # A ratio's interval comes from one fit of both groups.
        if groups and grouping.by and not (grouping.shared or grouping.reference):
            return _each_alone(model, x, y, used, groups, chosen)
        return {"": Part(quiet_fit(model, x, y, groups=groups, **chosen), used)}

    try:
        parts = fitted(errors)
        if not (errors or model.random) and any(p.fit.overdispersed for p in parts.values()):
            parts = fitted("sandwich")
    except UndefinedError:
        check_settings(model, x, table, used, layout.inputs)  # to name the sheet's rows
        table.raise_faults()
        raise
    response = recipe.model.transform or layout.response
    return TableFit(parts, table, layout.inputs, response, grouping.reference)


def _each_alone(
    model: Model, x: Any, y: Any, rows: NDArray[np.intp], groups: list[str], options: dict[str, Any]
) -> dict[str, Part]:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # each fit says so
        fits = fit_many(replace(model, separate=()), x, y, by=groups, **options)
    own: dict[str, list[int]] = {}
    for label, row in zip(groups, rows.tolist(), strict=True):
        own.setdefault(label, []).append(row)
    return {label: Part(fits[label], np.array(each)) for label, each in own.items()}


def _categories(table: Table, rows: NDArray[np.intp], names: Sequence[str]) -> dict[str, list[str]]:
    """The labels of each column that holds mostly text or codes, in order of appearance."""
    found = {}
    for name in names:
        if not isinstance(column := table.columns[name], list):
            continue
        cells = [cell for row in rows.tolist() if (cell := column[row]) != ""]
        words = [cells[row] for row in other_than_numbers(cells)]
        counts = Counter(cell for cell in cells if isinstance(cell, str))
        # Labels are spelt the same each time, as amounts that were typed by hand are not.
        is_coded = are_codes(counts) and min(counts.values()) > 1
        if is_coded or (2 * len(words) > len(cells) and not all(map(is_missing, words))):
            table.mend_labels(name)
            mended = dict.fromkeys(table.columns[name][row] for row in rows.tolist())
            found[name] = labels = [spell(cell) for cell in mended if cell != ""]
            alike = Counter(map(folded, labels))
            if twins := [label for label in labels if is_coded or alike[folded(label)] > 1]:
                table.remarks.append(f"Under {name}, these are different labels: {listed(twins)}.")
    return found
