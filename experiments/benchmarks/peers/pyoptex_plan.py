"""Prints pyoptex's best plan for a full quadratic on the 3^k grid, one run a line.

Arguments: factors, runs, criterion (D or I), seconds, seed. pyoptex needs pandas 2, so this runs
in an environment of its own.
"""

import sys
import time
from itertools import product

import numpy as np
from pyoptex._seed import set_seed
from pyoptex.doe.fixed_structure import (
    Factor,
    create_fixed_structure_design,
    create_parameters,
    default_fn,
)
from pyoptex.doe.fixed_structure.metric import Dopt, Iopt
from pyoptex.utils.model import model2Y2X, partial_rsm_names


def main() -> None:
    count, runs, criterion, seconds, seed = sys.argv[1:]
    set_seed(int(seed))
    names = [f"x{i}" for i in range(int(count))]
    factors = [Factor(name, type="continuous", levels=[-1, 0, 1]) for name in names]
    expand = model2Y2X(partial_rsm_names(dict.fromkeys(names, "quad")), factors)
    metric = Dopt() if criterion == "D" else Iopt()
    # It would estimate the moments from a sample; give it the exact ones that plans are judged by.
    terms = expand(np.array(list(product([-1.0, 0.0, 1.0], repeat=len(names)))))
    metric.moments, metric.preinit = terms.T @ terms / len(terms), lambda _: None
    parameters = create_parameters(factors, default_fn(factors, metric, expand), int(runs))
    results = [create_fixed_structure_design(parameters, n_tries=1)]  # compiles, off the clock
    deadline = time.process_time() + float(seconds)
    while time.process_time() < deadline:
        results.append(create_fixed_structure_design(parameters, n_tries=1))
    np.savetxt(sys.stdout, max(results, key=lambda result: result[1].metric)[0].to_numpy(float))


if __name__ == "__main__":
    main()
