"""A table that has no ids, as the readings to use. Every other row is left out with its reason."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchal.errors import ReadError
from torchal.prose import listed
from torchal.study.sheets.numerals import are_codes, readings, spell
from torchal.study.sheets.rows import Layout, Outcome, could_mean, spellings
from torchal.study.sheets.table import Table
from torchal.study.sheets.text import is_word
from torchal.study.storage.record import describe


class Readings(NamedTuple):
    rows: NDArray[np.intp]
    """The rows that hold a number to be fitted."""
    values: NDArray[Any]
    others: dict[int, Outcome]
    """The runs that failed, were excluded, or were censored at their `limit`."""


def chosen_rows(table: Table, where: Mapping[str, str]) -> NDArray[np.intp]:
    """The rows that match. Those that fail only by a blank cell are listed."""
    rows = np.arange(len(table))
    for name, wanted in where.items():
        table.mend_labels(name, [wanted])
        cells = table.columns[name]
        texts = {spell(cell): cell for cell in set(cells)}
        if len(found := spellings(wanted, texts)) > 1 and (
            are_codes(found) or not readings(wanted)
        ):
            raise ReadError(f"{table.name} has {sorted(found)} under {name}; name one exactly.")
        if not are_codes(texts):  # amounts, of which 1 and 1.0 are the same
            found += [text for text in texts if readings(text) and could_mean(text, wanted)]
        if not (is_word(wanted) or wanted == wanted.lower() or len(wanted) == 1):
            found = [text for text in found if text.startswith(wanted) or readings(text)]
        if others := sorted(set(found) - {wanted}):
            table.remarks.append(f"Under {name}, {listed(others)} is taken for {wanted}.")
        if near := sorted(text for text in texts if text not in found and could_mean(text, wanted)):
            table.remarks.append(f"Under {name}, {listed(near)} is not taken for {wanted}.")
        kept = {"", *(texts[text] for text in found)}
        rows = rows[[cells[row] in kept for row in rows.tolist()]]
    for name in filter(where.get, where):
        is_blank = np.array([table.columns[name][row] == "" for row in rows.tolist()], dtype=bool)
        for row in rows[is_blank]:
            table.leave_out(row, f"blank under {name}")
        rows = rows[~is_blank]
    if not len(rows):
        raise ReadError(f"No row of {table.name} has {describe(dict(where))}; check the spelling.")
    return rows


def read_responses(layout: Layout, table: Table, rows: NDArray[np.intp]) -> Readings:
    values = table.plain_numbers(layout.response)
    values[table.filled_rows("status")] = np.nan
    for flag in filter(table.columns.__contains__, layout.flags):
        values[table.plain_numbers(flag) != 0] = np.nan
    others = {}
    for row in rows[np.isnan(values[rows])].tolist():
        outcome = layout.outcome(table, row, strict=False)
        if outcome.status == "done":
            values[row] = outcome.value
        elif outcome.flag or outcome.status == "pending":
            table.leave_out(row, f"flagged by {outcome.flag}" if outcome.flag else "blank")
        else:
            others[row] = outcome
    used = rows[~np.isnan(values[rows])]
    return Readings(used, values[used], others)
