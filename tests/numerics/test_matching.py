import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from torchal.numerics.matching import first_rows, nearest_rows, same_rows


@pytest.mark.parametrize(("count", "inputs"), [(20, 3), (2500, 3), (2500, 20)])
def test_nearest_rows_do_not_depend_on_units(count, inputs):
    rows, among = np.random.default_rng(0).random((2, count, inputs))
    among[:2] = [[0], [1]]
    units = 10.0 ** np.arange(inputs)
    found = nearest_rows(torch.from_numpy(rows * units), torch.from_numpy(among * units))
    assert found.tolist() == cdist(rows, among).argmin(1).tolist()


def test_a_row_is_known_in_single_precision_but_not_taken_for_its_neighbour():
    tenths = torch.arange(10, dtype=torch.float64)[:, None] / 10
    assert same_rows(tenths[[3, 7]].float().double(), tenths).tolist() == [3, 7]
    times = 1.7e9 + 100 * tenths
    assert same_rows(torch.cat([times[[3]], times[[3]] + 4]), times).tolist() == [3, -1]


def test_first_rows_are_the_first_of_their_kind():
    rows = torch.tensor([[2, 1], [1, 2], [2, 1], [1, 1], [1, 2]])
    assert first_rows(rows).tolist() == [0, 1, 3]
