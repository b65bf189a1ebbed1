"""Prints pyoptex's best split-plot plan for a full quadratic on the 3^k grid, one run a line.

Arguments: shared factors, other factors, groups, runs in each, criterion (D or I), seconds, seed.
The variance ratio is 1. pyoptex needs pandas 2, so this runs in an environment of its own.
"""

import sys

from pyoptex._seed import set_seed
from pyoptex.doe.fixed_structure import Factor
from pyoptex.doe.fixed_structure.splitk_plot import (
    Plot,
    create_parameters,
    create_splitk_plot_design,
    default_fn,
)
from pyoptex.doe.fixed_structure.splitk_plot.metric import Dopt, Iopt
from pyoptex_search import print_best, quadratic


def main() -> None:
    shared, others, groups, size = map(int, sys.argv[1:5])
    criterion, seconds, seed = sys.argv[5:]
    set_seed(int(seed))
    plots = [Plot(level=1, size=groups, ratio=1)] * shared + [Plot(level=0, size=size)] * others
    factors = [
        Factor(f"x{i}", plot, type="continuous", levels=[-1, 0, 1]) for i, plot in enumerate(plots)
    ]
    metric = Dopt() if criterion == "D" else Iopt()
    expand = quadratic(factors, metric, exact_moments=criterion == "I")
    parameters = create_parameters(factors, default_fn(factors, metric, expand))
    print_best(create_splitk_plot_design, parameters, float(seconds))


if __name__ == "__main__":
    main()
