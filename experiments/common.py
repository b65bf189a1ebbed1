"""What every experiment shares: its options, its look, and where its results go."""

import argparse
import csv
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]

Row = Mapping[str, Any]

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, GREY = COLOURS = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#555555",
)

matplotlib.rcParams.update(
    {
        "axes.prop_cycle": cycler(color=COLOURS),
        "axes.spines.right": False,
        "axes.spines.top": False,
        "axes.titlelocation": "left",
        "axes.titlesize": 10,
        "figure.constrained_layout.use": True,
        "font.family": "STIXGeneral",
        "font.size": 10,
        "legend.fontsize": 9,
        "legend.frameon": False,
        "lines.linewidth": 1.3,
        "lines.markersize": 3.5,
        "mathtext.fontset": "stix",
        "savefig.dpi": 250,
    }
)


def parser(description: str | None, replicates: int | None = None) -> argparse.ArgumentParser:
    """The options of an experiment, to which it may add its own."""
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--replicates", type=int, default=replicates, help="runs for each point")
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--device", type=_present, default="cpu", help="cpu, cuda or cuda:N")
    options.add_argument("--output", type=Path, default=ROOT / "figures", help="where to write")
    return options


def _present(device: str) -> str:
    if device != "cpu":
        import torch  # slow to import

        try:
            torch.ones(1, device=device).item()
        except (AssertionError, ImportError, RuntimeError) as error:
            reason = str(error).splitlines()[0].partition(". ")[0]
            raise argparse.ArgumentTypeError(
                f"{device!r} is not available here; use cpu. ({reason})"
            ) from error
    return device


def reference_data(*path: str) -> Path:
    """A public data file. These are not part of the repository."""
    file = Path(os.environ.get("TORCHAL_REFERENCE_DATA", ROOT.parent / "shared" / "data"), *path)
    if not file.exists():
        raise SystemExit(
            f"{file} is missing; set TORCHAL_REFERENCE_DATA to a folder with {Path(*path)} in it."
        )
    return file


def draw_band(axes: Axes, rows: Sequence[Row], x: str, y: str, error: str, **style: Any) -> None:
    """The column `y` against the column `x`, with a band of one `error` either side."""
    across, value, spread = (np.array([row[name] for row in rows]) for name in (x, y, error))
    (line,) = axes.plot(across, value, **style)
    colour = line.get_color()
    axes.fill_between(across, value - spread, value + spread, color=colour, alpha=0.2, lw=0)


def draw_limit(axes: Axes, risk: float, label: str) -> None:
    axes.axhline(risk, color="black", ls="--", lw=0.9, label=label)


def save(folder: Path, name: str, rows: Sequence[Row], figure: Figure | None = None) -> None:
    """Write `name`.csv and, given a figure, `name`.png."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{name}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, _columns(rows), lineterminator="\n")
        writer.writeheader()
        writer.writerows({key: _text(value, 7) for key, value in row.items()} for row in rows)
    if figure is not None:
        figure.savefig(folder / f"{name}.png")
    print(f"Wrote {folder / name}.csv" + ("" if figure is None else " and .png"))


def print_table(rows: Sequence[Row]) -> None:
    columns = _columns(rows)
    lines = [columns, *([_text(row.get(name, ""), 4) for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def _columns(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _text(value: object, digits: int) -> str:
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)
