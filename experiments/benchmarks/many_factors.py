"""D-optimal designs for a full quadratic in 12 and 20 factors, against Kiefer's optimum.

The time of a matrix product is given too, since machines differ.
"""

from functools import partial

import torch

import torchal as tal
from experiments.benchmarks.quadratics import Quadratic, kiefer_efficiency
from experiments.benchmarks.timing import report, timed, use_one_thread
from experiments.common import Row, parser


def main() -> None:
    options = parser(__doc__).parse_args()
    use_one_thread()
    matrix = torch.ones(2000, 2000, dtype=torch.float64)
    rows: list[Row] = [{"problem": "2,000^2 product", "seconds": timed(lambda: matrix @ matrix)[0]}]
    for factors, runs in ((12, 114), (20, 289)):
        model = tal.Model(Quadratic(factors).to(options.device), tal.Gaussian(sd=1.0))
        cube = tal.Box([-1] * factors, 1)
        for job in (
            partial(tal.optimal_design, model, cube),
            partial(tal.exact_design, model, cube, n=runs, seed=options.seed),
        ):
            seconds, design = timed(job, repeats=1)
            row = {"problem": f"{job.func.__name__}, {factors} factors", "seconds": seconds}
            true = kiefer_efficiency(design.points, design.weights)
            rows.append(row | {"points": len(design.points), "efficiency": f"{true:.8f}"})
    report(options.output, "many_factors", rows)


if __name__ == "__main__":
    main()
