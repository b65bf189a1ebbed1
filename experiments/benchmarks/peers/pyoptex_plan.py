"""Prints pyoptex's best plan for a full quadratic on the 3^k grid, one run a line.

Arguments: factors, runs, criterion (D or I), seconds, seed. pyoptex needs pandas 2, so this runs
in an environment of its own.
"""

import sys

from pyoptex._seed import set_seed
from pyoptex.doe.fixed_structure import (
    Factor,
    create_fixed_structure_design,
    create_parameters,
    default_fn,
)
from pyoptex.doe.fixed_structure.metric import Dopt, Iopt
from pyoptex_search import print_best, quadratic


def main() -> None:
    count, runs, criterion, seconds, seed = sys.argv[1:]
    set_seed(int(seed))
    names = [f"x{i}" for i in range(int(count))]
    factors = [Factor(name, type="continuous", levels=[-1, 0, 1]) for name in names]
    metric = Dopt() if criterion == "D" else Iopt()
    expand = quadratic(factors, metric, exact_moments=criterion == "I")
    parameters = create_parameters(factors, default_fn(factors, metric, expand), int(runs))
    print_best(create_fixed_structure_design, parameters, float(seconds))


if __name__ == "__main__":
    main()
