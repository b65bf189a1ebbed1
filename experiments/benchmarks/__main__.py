"""Run every CPU benchmark in turn, each in a process of its own. Options are passed on."""

import subprocess
import sys

BENCHMARKS = (
    "features",
    "risk",
    "speed",
    "auto",
    "cluster",
    "fitting",
    "approximate_designs",
    "exact_designs",
    "many_factors",
    "split_plots",
    "pool_selection",
)

failed = []
for name in BENCHMARKS:
    print(f"\n{name}", flush=True)
    if subprocess.call([sys.executable, "-m", f"{__package__}.{name}", *sys.argv[1:]]):
        failed.append(name)
if failed:
    sys.exit(f"These benchmarks failed: {', '.join(failed)}")
