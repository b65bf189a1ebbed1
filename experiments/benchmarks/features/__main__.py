"""Time every feature on a small input and on one ten times its usual size, beside its peer.

Each tool has one thread of a fresh process. The table is printed as Markdown, and features.csv
adds each first call's time and each tool's outcome. The exact design's peer needs Rscript;
see exact_designs.
"""

from collections.abc import Iterator
from itertools import count

from tqdm import tqdm

from experiments.benchmarks.features import designs, fits, loops, pools, studies
from experiments.benchmarks.features.feature import Feature, measure
from experiments.benchmarks.features.table import markdown
from experiments.benchmarks.timing import in_new_process
from experiments.common import Row, parser, save

FEATURES = [feature for part in (fits, designs, pools, loops, studies) for feature in part.FEATURES]


def rows_of(feature: Feature, seed: int) -> Iterator[Row]:
    for number in count():
        measured, _ = in_new_process(measure, feature, number, seed)
        if measured is None:
            return
        tool, first, runs = measured
        for size, run in zip(feature.sizes, runs, strict=True):
            row = {"feature": feature.name, "size": size, "unit": feature.unit, "tool": tool}
            row |= {"seconds": run.seconds, "peak_mb": round(run.megabytes)}
            row |= {"first_call_seconds": first} if size == feature.sizes[0] else {}
            yield row | ({"outcome": run.outcome, "of": feature.outcome} if feature.outcome else {})


def main() -> None:
    options = parser(__doc__)
    options.add_argument(
        "--only", default="", help="just print the features with this in their names"
    )
    chosen = options.parse_args()
    features = [feature for feature in FEATURES if chosen.only in feature.name]
    rows = [row for feature in tqdm(features) for row in rows_of(feature, chosen.seed)]
    print(markdown(rows))
    if not chosen.only:
        save(chosen.output / "benchmarks", "features", rows)


if __name__ == "__main__":
    main()
