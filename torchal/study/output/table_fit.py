"""What `torchal fit` prints and draws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchal.estimation import Fit, Interval
from torchal.files import write_whole
from torchal.study.output.fit import finite, fit_json, interval_texts, summary
from torchal.study.output.slices import Subject
from torchal.study.sheets.table import Table

_PICTURES = ("png", "svg", "pdf")


class Part(NamedTuple):
    fit: Fit
    rows: NDArray[np.intp]
    """The table's rows that it was given."""

    @property
    def is_refused(self) -> bool:
        return not self.fit.rows_used


@dataclass(frozen=True)
class _Places(Sequence[str]):
    """Where each fitted row is in the sheet. A summary names few of them."""

    table: Table
    rows: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, place: Any) -> Any:
        return self.table.place(self.rows[place])


@dataclass(frozen=True)
class TableFit:
    parts: Mapping[str, Part]
    """A fit for each group that shares nothing, by its label, or else one fit under ""."""
    table: Table
    inputs: Sequence[str]
    response: str
    reference: str | None

    @property
    def fit(self) -> Fit:
        return self.parts[""].fit

    @cached_property
    def ratios(self) -> dict[str, Interval]:
        """Each group's own parameters over the reference's."""
        if self.reference is None:
            return {}
        groups = [each for each in self.fit.group_parameters if each != self.reference]
        return {
            f"{name}[{group}]/{name}[{self.reference}]": self.fit.ratio(name, group, self.reference)
            for name in self.fit.model.separate
            for group in groups
        }

    def as_json(self) -> dict[str, Any]:
        own = {label: self._json(part) for label, part in self.parts.items()}
        return (own[""] if "" in own else _joined(own)) | {
            "rows_left_out": self.table.left_out,
            "ratios": {
                name: finite([end.tolist() for end in (each.estimate, each.low, each.high)])
                for name, each in self.ratios.items()
            },
            "columns_left_out": self.table.unused,
            "remarks": self.table.remarks,
        }

    def _json(self, part: Part) -> dict[str, Any]:
        (fit, rows), numbers = part, self.table.row_numbers
        if part.is_refused:
            return {"converged": False, "identified": False, "rows_used": 0, "message": fit.message}
        return fit_json(fit) | {
            "outlier_rows": [numbers[rows[place]] for place in fit.outliers()],
            "censored_rows": [numbers[row] for row in rows[fit.censored.bool().cpu().numpy()]],
            "aic": finite(fit.aic),
        }

    def draw(self, path: Path) -> None:
        if (kind := path.suffix.lower()[1:]) not in _PICTURES:
            raise ValueError(
                f"{path.name!r} is not a picture's name; end it in .png, .svg or .pdf."
            )
        from torchal.study.output.pictures import Picture  # matplotlib is slow to import

        subjects = []
        for label, part in self.parts.items():
            fit, inputs = part.fit, self.inputs
            if fit.model.separate:
                subjects += [Subject(str(g), fit, inputs, group=g) for g in fit.group_parameters]
            elif not part.is_refused:
                subjects.append(Subject(label, fit, inputs, list(map(str, fit.groups or ()))))
        write_whole(path, Picture(subjects, self.response).content(["curves", "residuals"], kind))

    def __str__(self) -> str:
        summaries = [
            f"{label}: " * bool(label)
            + (
                part.fit.message
                if part.is_refused
                else summary(part.fit, _Places(self.table, part.rows))
            )
            for label, part in self.parts.items()
        ]
        ratios = [
            "{} = {} (95% interval: {}).".format(name, *interval_texts(*map(float, ends)))
            for name, (estimate, _, *limits) in self.ratios.items()
            for ends in zip(*(each.flatten() for each in (estimate, *limits)), strict=True)
        ]
        return "\n".join(["\n\n".join(summaries), *ratios, *self.table.account()])


def _joined(groups: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """The keys of one fit with separate parameters. What each has of its own is under `groups`."""
    parts = groups.values()
    aics = [each.get("aic") for each in parts]
    failed = (f"{label}: {x['message']}" for label, x in groups.items() if not x["converged"])
    return {
        **{
            key: {
                f"{name}[{label}]": value
                for label, each in groups.items()
                for name, value in each.get(key, {}).items()
            }
            for key in ("parameters", "stderr", "intervals")
        },
        **{key: all(each[key] for each in parts) for key in ("converged", "identified")},
        **{
            key: sorted(row for each in parts for row in each.get(key, ()))
            for key in ("outlier_rows", "censored_rows")
        },
        **{
            key: values.pop() if len(values := {each.get(key) for each in parts}) == 1 else None
            for key in ("confidence", "sd", "likelihood", "lack_of_fit_p")
        },
        "rows_used": sum(each["rows_used"] for each in parts),
        "aic": None if None in aics else sum(filter(None, aics)),
        "group_sd": {},
        "message": " ".join(failed) or "Every fit converged.",
        "groups": groups,
    }
