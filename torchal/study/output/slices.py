"""A fit of any number of inputs as curves along one of them, with the results beside each."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchal.estimation import Fit
from torchal.models.columns import level_codes
from torchal.study.sheets.numerals import brief

Floats = NDArray[Any]

MOST_PANELS = 12

_MOST_POINTS = 5000
_MOST_CURVES = 6
_CURVES_AMONG_PANELS = 3


@dataclass(frozen=True)
class Subject:
    """A fit to be drawn."""

    title: str
    fit: Fit
    inputs: Sequence[str]
    """The names of the fit's columns."""
    rounds: Sequence[str] = ()
    """The name of each row's round."""
    mixture: Sequence[str] = ()
    """The inputs whose sum stays as it is."""
    group: Hashable = None
    """The one group that is drawn, where each has parameters of its own."""
    spans: list[tuple[float, float, float]] = field(default_factory=list)
    """Estimates that are values of the input, such as an IC50, each between its limits."""
    has_band: bool = True
    """A flat response leaves the curve's shape, and so its band, without meaning."""


class Points(NamedTuple):
    across: Floats
    observed: Floats
    residuals: Floats
    curve: Floats
    """The index of the curve that each belongs to."""
    rounds: Floats
    censored: Floats
    outlying: Floats


class Slice:
    """The curves along one input: one for each of a few levels of a second, the rest held."""

    def __init__(self, subject: Subject, across: int, second: int | None, most: int) -> None:
        self.subject, self._across, self._second = subject, across, second
        x, groups = subject.fit.x.flatten(1).cpu().numpy(), subject.fit.groups or ()
        own = [row for row, label in enumerate(groups) if label == subject.group]
        self._own = np.array(own) if own else np.arange(len(x))
        self._x = x = x[self._own]
        self.name = subject.inputs[across]
        self.values = np.unique(x[:, across])
        self.labels = _labels(subject, across)
        """The label for each code, if the input has labels."""
        self._blend = [subject.inputs.index(name) for name in subject.mixture]
        self._middle = np.array(
            [
                min(_labels(subject, i), default=np.median(np.unique(x[:, i])))
                for i in range(x.shape[1])
            ]
        )
        self._middle[self._blend] = x[:, self._blend].mean(0)
        self._levels = np.zeros(1) if second is None else _spaced(np.unique(x[:, second]), most)
        self.legend, self.curves = "", [""]
        if second is not None:
            named = _labels(subject, second)
            self.legend = subject.inputs[second]
            self.curves = [named.get(level) or brief(level) for level in self._levels.tolist()]

    def band(self, grid: Floats, curve: int, level: float) -> list[Floats]:
        """The mean and its limits."""
        rows = self._rows(grid, curve)
        mean, _, low, high = self.subject.fit.band(rows, level, groups=self.subject.group)
        return [part.cpu().numpy() for part in (mean, low, high)]

    @property
    def moves_points(self) -> bool:
        """Whether a result that was made off the curves is drawn at its distance from the fit."""
        return not np.allclose(self._rows(self._x[:, self._across], self._nearest()), self._x)

    def points(self) -> Points:
        fit, x = self.subject.fit, self._x
        outlying = np.isin(self._own, fit.outliers())
        shown = (np.arange(len(x)) % -(-len(x) // _MOST_POINTS) == 0) | outlying
        rows = self._own[shown]
        across, curve = x[shown, self._across], self._nearest()[shown]
        shift = self._mean(self._rows(across, curve)) - self._mean(x[shown])
        return Points(
            across,
            fit.y.cpu().numpy()[rows] + shift,
            fit.residuals.cpu().numpy()[rows],
            curve,
            np.array(self.subject.rounds)[rows] if self.subject.rounds else np.full(len(rows), ""),
            fit.censored.cpu().numpy()[rows],
            outlying[shown],
        )

    def _nearest(self) -> Floats:
        if self._second is None:
            return np.zeros(len(self._x), dtype=int)
        return np.abs(self._x[:, self._second, None] - self._levels).argmin(1)

    def _rows(self, across: Floats, curve: Any) -> Floats:
        rows = np.tile(self._middle, (len(across), 1))
        if self._across in self._blend:  # the other components keep their proportions
            total, own = self._middle[self._blend].sum(), self._middle[self._across]
            rows[:, self._blend] *= ((total - across) / ((total - own) or 1.0))[:, None]
        rows[:, self._across] = across
        if self._second is not None:
            rows[:, self._second] = self._levels[curve]
        return rows

    def _mean(self, rows: Floats) -> Floats:
        fit = self.subject.fit
        outputs = fit.predict(rows, groups=self.subject.group)
        return fit.model.likelihood.mean(outputs[:, None])[:, 0].cpu().numpy()


def slices_of(subject: Subject, *, alone: bool = True) -> Iterator[Slice]:
    """Two inputs make one slice. With more, a subject that is drawn `alone` gets one for each."""
    x, names = subject.fit.x.flatten(1), subject.inputs
    counts = [len(column.unique()) for column in x.T]
    varied = [place for place, count in enumerate(counts) if count > 1] or [0]
    # An input with many numbers makes a good axis, and one with a few labels good curves.
    ranked = sorted(varied, key=lambda place: (bool(_labels(subject, place)), -counts[place]))
    is_one = not alone or (len(varied) <= 2 and not subject.mixture)
    for across in ranked[:1] if is_one else varied[:MOST_PANELS]:
        others = [i for i in ranked if i != across and names[i] not in subject.mixture]
        most = _MOST_CURVES if is_one else _CURVES_AMONG_PANELS
        yield Slice(subject, across, others[-1] if others else None, most)


def _labels(subject: Subject, place: int) -> dict[float, str]:
    labels = subject.fit.model.columns.levels.get(subject.inputs[place], ())
    return dict(zip(level_codes(labels), map(str, labels), strict=True))


def _spaced(values: Floats, count: int) -> Floats:
    """Up to `count` of the sorted values, evenly by rank."""
    return values[np.unique(np.linspace(0, len(values) - 1, count).round().astype(int))]
