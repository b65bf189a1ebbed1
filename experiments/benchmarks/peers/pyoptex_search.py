"""What the pyoptex scripts share: the criterion, and a search against the clock."""

import sys
import time
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
from pyoptex.utils.model import model2Y2X, partial_rsm_names


def quadratic(factors: list[Any], metric: Any, exact_moments: bool) -> Any:
    """The full quadratic's expansion. Unless told, `metric` would sample its moments."""
    expand = model2Y2X(partial_rsm_names({each.name: "quad" for each in factors}), factors)
    if exact_moments:
        terms = expand(np.array(list(product([-1.0, 0.0, 1.0], repeat=len(factors)))))
        metric.moments, metric.preinit = terms.T @ terms / len(terms), lambda _: None
    return expand


def print_best(create: Callable[..., Any], parameters: Any, seconds: float) -> None:
    results = [create(parameters, n_tries=1)]  # compiles, off the clock
    deadline = time.process_time() + seconds
    while time.process_time() < deadline:
        results.append(create(parameters, n_tries=1))
    np.savetxt(sys.stdout, max(results, key=lambda result: result[1].metric)[0].to_numpy(float))
