"""A simulated bench, and jobs for child processes."""

import csv
import os
import signal
import sys

import numpy as np

from torchal.study import Study


def viability(dose, ic50=0.42, slope=0.85):
    return 100 / (1 + (np.asarray(dose, dtype=float) / ic50) ** slope)


def measured(runs, seed=0, **curve):
    """Columns for `tell`: the example study's curve, with noise of sd 5."""
    doses = [run.settings["dose"] for run in runs]
    noisy = np.random.default_rng(seed).normal(viability(doses, **curve), 5)
    return {"id": [run.id for run in runs], "dose": doses, "response": noisy.round(2).tolist()}


def read_csv(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_grid(path, values, rows=8, columns=12):
    """A plate reader's file, from a dict by well."""
    lines = [
        "Plate 1, luminescence as % of control",
        ",".join(["", *map(str, range(1, columns + 1))]),
    ]
    for letter in "ABCDEFGHIJKLMNOP"[:rows]:
        cells = (values.get(f"{letter}{n + 1}", "") for n in range(columns))
        lines.append(",".join([letter, *map(str, cells)]))
    path.write_text("\n".join(lines) + "\n")
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def call(folder, method, *arguments):
    getattr(Study(folder), method)(*arguments)


def call_together(barrier, folder, method, *arguments):
    barrier.wait()
    call(folder, method, *arguments)


def die_at_step(step, folder, *command):
    """Be killed just before the step-th call that writes, moves or removes one of the files."""
    steps = iter(range(step, -1, -1))

    def hook(event, arguments):
        writes = event in ("os.rename", "os.remove") or (event == "open" and arguments[1] == "x")
        if writes and str(arguments[0]).startswith(str(folder)) and next(steps) == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    call(folder, *command)


def run_out_of_room(size, fatal, folder, *command):
    """No file may pass `size` bytes. A write that would is cut short, and fails or is `fatal`."""
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fatal else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    try:
        call(folder, *command)
    except OSError as error:
        sys.exit(3 if "was not written" in str(error) else 1)
