"""Every call that takes inputs gives the same answer for a data frame as for its ordered rows."""

import numpy as np
import pandas as pd
import pytest
import torch

import torchal as tal

ROWS = np.array([[u, v, k] for u in (0, 1, 2) for v in (10, 30) for k in (0, 1)], dtype=float)
FRAME = pd.DataFrame(
    {
        "kind": np.array(["p", "q"])[ROWS[:, 2].astype(int)],
        "note": "",
        "v": ROWS[:, 1],
        "u": ROWS[:, 0],
    }
)
MODEL = tal.Model(
    tal.ResponseSurface("u + v + kind", levels={"kind": ["p", "q"]}), tal.Gaussian(1.0)
)


def truth(x):
    return x[:, 0] ** 2 + x[:, 1] - 3 * x[:, 2]


def trainer(strategy, x):
    return tal.Trainer(MODEL, strategy, population=x, budget=24)


def told(x):
    loop = trainer(tal.Fixed(tal.Design(ROWS)), ROWS)
    return loop.tell(loop.start(seed=0), x, truth(ROWS)).x


def design(space, criterion, **options):
    return tal.optimal_design(MODEL, space, criterion, **options)


CALLS = {
    "fisher": lambda x: tal.fisher(MODEL, x),
    "fit": lambda x: tal.fit(MODEL, x, truth(ROWS)).predict(ROWS),
    "predict": lambda x: tal.fit(MODEL, ROWS, truth(ROWS)).predict(x),
    "Points": lambda x: design(tal.Points(x), tal.AOptimal()).points,
    "IOptimal": lambda x: design(tal.Points(ROWS), tal.IOptimal(x[:5])).value,
    "given": lambda x: design(tal.Points(ROWS), tal.AOptimal(), given=x[:5], n=4).value,
    "exact_design": lambda x: tal.exact_design(MODEL, tal.Points(x), tal.DOptimal(), n=5).points,
    "score": lambda x: tal.score(MODEL, tal.Design(x), tal.Points(ROWS), tal.AOptimal()).value,
    "variance": lambda x: design(tal.Points(ROWS), tal.DOptimal()).prediction_variance(x),
    "select": lambda x: tal.select(MODEL, x, n=3, given=x[:2]).gains,
    "population": lambda x: trainer(tal.Passive(), x).run(truth, seed=0).x,
    "Fixed": lambda x: trainer(tal.Fixed(tal.Design(x)), ROWS).run(truth, seed=0).x,
    "ALA": lambda x: trainer(tal.ALA(tal.Points(x), pilot=12), x).run(truth, seed=0).x,
    "tell": told,
}


@pytest.mark.parametrize("call", CALLS)
def test_a_frame_is_matched_by_name(call):
    torch.testing.assert_close(CALLS[call](FRAME), CALLS[call](ROWS))
