"""Prints pyoptex's best split-plot plan for a full quadratic on the 3^k grid, one run a line.

Arguments: shared factors, other factors, groups, runs in each, criterion (D or I), seconds, seed.
The variance ratio is 1. pyoptex needs pandas 2, so this runs in an environment of its own.
"""

import sys
import time
from itertools import product

import numpy as np
from pyoptex._seed import set_seed
from pyoptex.doe.fixed_structure import Factor
from pyoptex.doe.fixed_structure.splitk_plot import (
    Plot,
    create_parameters,
    create_splitk_plot_design,
    default_fn,
)
from pyoptex.doe.fixed_structure.splitk_plot.metric import Dopt, Iopt
from pyoptex.utils.model import model2Y2X, partial_rsm_names


def main() -> None:
    shared, others, groups, size = map(int, sys.argv[1:5])
    criterion, seconds, seed = sys.argv[5:]
    set_seed(int(seed))
    plots = [Plot(level=1, size=groups, ratio=1)] * shared + [Plot(level=0, size=size)] * others
    factors = [
        Factor(f"x{i}", plot, type="continuous", levels=[-1, 0, 1]) for i, plot in enumerate(plots)
    ]
    expand = model2Y2X(partial_rsm_names({each.name: "quad" for each in factors}), factors)
    metric = Dopt() if criterion == "D" else Iopt()
    if criterion == "I":  # it would estimate the moments from a sample; give it the exact ones
        terms = expand(np.array(list(product([-1.0, 0.0, 1.0], repeat=len(factors)))))
        metric.moments, metric.preinit = terms.T @ terms / len(terms), lambda _: None
    parameters = create_parameters(factors, default_fn(factors, metric, expand))
    results = [create_splitk_plot_design(parameters, n_tries=1)]  # compiles, off the clock
    deadline = time.process_time() + float(seconds)
    while time.process_time() < deadline:
        results.append(create_splitk_plot_design(parameters, n_tries=1))
    np.savetxt(sys.stdout, max(results, key=lambda result: result[1].metric)[0].to_numpy(float))


if __name__ == "__main__":
    main()
