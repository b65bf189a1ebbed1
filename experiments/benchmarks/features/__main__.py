"""Time every feature on a small input and on one ten times its usual size, beside its peer.

Each tool has one thread of a fresh process. Each feature's rows replace its old ones in
features.csv as soon as it ends, so the sweep can be run in parts, and one that fails stops no
other. The table is printed as Markdown; the file adds each first call's time and each tool's
outcome. The exact design's peer needs Rscript; see exact_designs.
"""

import re
import sys
import time
import traceback
from collections.abc import Iterator
from itertools import count

from experiments.benchmarks.features import assays, designs, fits, loops, networks, pools, studies
from experiments.benchmarks.features.feature import Feature, measure
from experiments.benchmarks.features.table import markdown, merged, read
from experiments.benchmarks.timing import in_new_process
from experiments.common import Row, parser, save

PARTS = {
    part.__name__.rpartition(".")[2]: part.FEATURES
    for part in (fits, assays, networks, designs, pools, loops, studies)
}


def rows_of(feature: Feature, seed: int) -> Iterator[Row]:
    for number in count():
        (tool, first, runs, is_last), _ = in_new_process(measure, feature, number, seed)
        for size, run in zip(feature.sizes, runs, strict=True):
            row = {"feature": feature.name, "size": size, "unit": feature.unit, "tool": tool}
            row |= {"seconds": run.seconds, "peak_mb": round(run.megabytes)}
            row |= {"first_call_seconds": first} if size == feature.sizes[0] else {}
            yield row | ({"outcome": run.outcome, "of": feature.outcome} if feature.outcome else {})
        if is_last:
            return


def main() -> None:
    options = parser(__doc__)
    options.add_argument(
        "--parts", nargs="*", choices=PARTS, default=PARTS, help="none: just print"
    )
    options.add_argument("--only", default="", help="just the features that match this pattern")
    chosen = options.parse_args()
    folder, failed = chosen.output / "benchmarks", []
    names = [feature.name for part in PARTS.values() for feature in part]
    table = read(folder / "features.csv")
    for feature in (feature for part in chosen.parts for feature in PARTS[part]):
        if not re.search(chosen.only, feature.name):
            continue
        began, rows = time.perf_counter(), list[Row]()
        try:
            for row in rows_of(feature, chosen.seed):
                rows.append(row)  # torchal's stay if its peer is missing
        except Exception:
            traceback.print_exc()
            failed.append(feature.name)
        print(f"{feature.name}: {time.perf_counter() - began:.0f} s", flush=True)
        if rows:
            save(folder, "features", table := merged(table, rows, names))
    print(markdown(table))
    if failed:
        sys.exit(f"These failed, or their peers did: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
