"""Exact designs for a full quadratic on the 3^k grid, beside AlgDesign and pyoptex.

Each peer restarts its search for 30 s of processor time, and every plan is scored here, by one
formula: det(M)^(1/d) for D, where larger is better, and tr(L M^-1) for I, where smaller is.

AlgDesign needs Rscript (conda-forge: r-algdesign), and pyoptex a Python with pandas 2. Name them
with the options below, or with TORCHAL_RSCRIPT and TORCHAL_PYOPTEX_PYTHON.
"""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import torchal as tal
from experiments.benchmarks.quadratics import Quadratic, factorial, quality
from experiments.benchmarks.timing import report, timed, use_one_thread
from experiments.common import Row, parser

PEERS = Path(__file__).parent / "peers"
ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS", "NUMBA")}


def peer_plan(command: list[object]) -> Tensor:
    finished = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | ONE_THREAD
    )
    if finished.returncode:
        raise SystemExit(f"{command[1]} failed; see --help.\n{finished.stderr[-2000:]}")
    return torch.from_numpy(np.loadtxt(finished.stdout.splitlines()))


def curve_timings(seed: int) -> list[Row]:
    curve = tal.FourParameterLogistic(E0=100, Einf=0, EC50=5, slope=0.85)
    model = tal.Model(curve, tal.Gaussian(sd=5.0))
    rows: list[Row] = []
    for name, over in {"one guess": None, "EC50 from 0.01 to 50": {"EC50": (0.01, 50)}}.items():
        job = partial(tal.exact_design, model, tal.Box(0, 100), n=16, over=over, seed=seed)
        seconds, plan = timed(job)
        row = {"problem": f"16 runs, logistic curve, {name}", "criterion": "D"}
        rows.append(row | {"seconds": seconds, "efficiency": plan.efficiency})
    return rows


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--seconds", type=float, default=30, help="each peer's time")
    options.add_argument("--rscript", default=os.environ.get("TORCHAL_RSCRIPT", "Rscript"))
    options.add_argument(
        "--pyoptex", default=os.environ.get("TORCHAL_PYOPTEX_PYTHON", sys.executable)
    )
    chosen = options.parse_args()
    peers = {
        "algdesign": (chosen.rscript, PEERS / "algdesign_plan.R"),
        "pyoptex": (chosen.pyoptex, PEERS / "pyoptex_plan.py"),
    }
    for program, _ in peers.values():
        if shutil.which(program) is None:
            raise SystemExit(f"{program} was not found; see --help.")
    use_one_thread()
    rows: list[Row] = []
    for factors, runs in ((5, 30), (8, 60)):
        grid = factorial(3, factors)
        model = tal.Model(Quadratic(factors).to(chosen.device), tal.Gaussian(sd=1.0))
        for kind, criterion in {"D": tal.DOptimal(), "I": tal.IOptimal(grid)}.items():
            job = partial(
                tal.exact_design, model, tal.Points(grid), criterion, runs, seed=chosen.seed
            )
            seconds, plan = timed(job)
            row: dict[str, object] = {
                "problem": f"{runs} runs, {factors} factors",
                "criterion": kind,
            }
            row |= {"seconds": seconds, "efficiency": plan.efficiency}
            row |= {"torchal": f"{quality(plan.points, grid, kind):.6f}"}
            for name, command in peers.items():
                found = peer_plan([*command, factors, runs, kind, chosen.seconds, chosen.seed])
                row[name] = f"{quality(found, grid, kind):.6f}"
            rows.append(row | {"peer_seconds": chosen.seconds})
    report(chosen.output, "exact_designs", rows + curve_timings(chosen.seed))


if __name__ == "__main__":
    main()
