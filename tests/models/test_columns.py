"""Every call that takes inputs gives the same answer for a data frame as for its ordered rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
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


A, B = np.random.default_rng(0).random((2, 30)) * [[1], [100]]
PLAIN = tal.Model(torch.nn.Linear(2, 1), tal.Gaussian(1.0))
GRID = tal.Grid({"a": tal.Continuous(0, 1), "b": tal.Continuous(0, 100)})
KINDS = {"dict": dict, "pandas": pd.DataFrame, "polars": pl.DataFrame, "pyarrow": pa.table}
PLAIN_CALLS = {
    "predict": lambda x, other: tal.fit(PLAIN, x, A + 2 * B).predict(other),
    "fisher": lambda x, other: tal.fisher(tal.fit(PLAIN, x, A + 2 * B).model, other),
    "inputs": lambda x, other: tal.fisher(replace(PLAIN, inputs=["a", "b"]), other),
    "given": lambda x, other: tal.optimal_design(PLAIN, tal.Points(x), given=other, n=3).value,
    "IOptimal": lambda x, other: tal.optimal_design(PLAIN, GRID, tal.IOptimal(other)).value,
    "score": lambda x, other: tal.score(PLAIN, other, GRID, tal.IOptimal()).efficiency,
    "Design": lambda x, other: tal.score(PLAIN, tal.Design(other), GRID, tal.IOptimal()).value,
    "select": lambda x, other: tal.select(PLAIN, x, 3, given=other).gains,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("call", PLAIN_CALLS)
def test_a_module_without_names_takes_those_of_the_first_table(call, kind):
    first, swapped = KINDS[kind]({"a": A, "b": B}), KINDS[kind]({"b": B, "extra": A, "a": A})
    rows = np.column_stack([A, B])
    torch.testing.assert_close(PLAIN_CALLS[call](first, swapped), PLAIN_CALLS[call](rows, rows))


@pytest.mark.parametrize("kind", KINDS)
def test_labels_are_read_from_every_kind_of_table(kind):
    assert MODEL.rows(KINDS[kind](FRAME.to_dict("list"))).tolist() == ROWS.tolist()


def test_headings_that_are_numbers_are_names_too():
    spectra = pd.DataFrame({400: A, 410: B})
    predicted = tal.fit(PLAIN, spectra, A + 2 * B).predict(spectra[[410, 400]])
    np.testing.assert_allclose(predicted, A + 2 * B)


@pytest.mark.parametrize("binned", [False, True])
def test_a_design_is_matched_to_a_model_with_its_inputs_in_another_order(binned):
    def posed(order):
        module = tal.ResponseSurface("a + b + I(b**2)", inputs=["ab"[i] for i in order])
        high, count = np.array([1, 100])[order], np.array([2, 5])[order]
        space = tal.Bins(0, high, count) if binned else tal.Box(0, high)
        return tal.Model(module, tal.Gaussian(1.0)), space

    found, (model, space) = tal.optimal_design(*posed([0, 1])), posed([1, 0])
    assert tal.score(model, found, space).value == pytest.approx(found.value)


def test_indexes_that_disagree_are_not_paired_by_position():
    frame = pd.DataFrame({"a": A, "b": B})
    other = frame.sort_values("a")
    for call in (
        lambda: tal.fisher(PLAIN, {"a": frame.a, "b": other.b}),
        lambda: tal.fisher(replace(PLAIN, inputs=["a", "b"]), {"a": frame.a, "b": other.b}),
        lambda: tal.Design(frame, other.b),
        lambda: tal.optimal_design(PLAIN, tal.Points(frame), cost=other.b, budget=500),
    ):
        with pytest.raises(ValueError, match="different pandas indexes"):
            call()


def test_labels_that_read_as_one_number_stay_apart():
    lots = ["1.1", "1.10", "007", "7", "2"]
    model = tal.Model(tal.ResponseSurface("0 + lot", levels={"lot": lots}), tal.Gaussian(1.0))
    fit = tal.fit(model, {"lot": lots}, [1, 2, 3, 4, 5])
    np.testing.assert_allclose(fit.predict({"lot": lots[::-1]}), [5, 4, 3, 2, 1])


def test_a_module_can_refuse_inputs_outside_its_domain():
    class Positive(torch.nn.Linear):
        def check_inputs(self, rows, name):
            if (rows < 0).any():
                raise ValueError(f"{name} is negative")

    model = tal.Model(Positive(1, 1), tal.Gaussian(1.0))
    with pytest.raises(ValueError, match="The space is negative"):
        tal.optimal_design(model, tal.Box(-9, -3))
    with pytest.raises(ValueError, match="x is negative"):
        tal.fit(model, [1, 2, 3], [1, 2, 3]).predict([-1])


def test_listed_rows_are_matched_by_name():
    model = tal.Model(torch.nn.Linear(2, 1), tal.Gaussian(), inputs=["a", "b"])
    frame = pd.DataFrame({"b": [10, 20], "a": [1, 2]})
    for rows in ([frame.iloc[0], frame.iloc[1]], frame.to_dict("records")):
        assert model.rows(rows).tolist() == [[1, 10], [2, 20]]
    with pytest.raises(ValueError, match="nan in row 1"):
        model.rows([{"a": 1, "b": 10}, {"a": 2}])
