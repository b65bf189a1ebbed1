import numpy as np
import pytest
import torch

from torchal.numerics.information import Information


@pytest.mark.parametrize("units", [(1, 1, 1), (1e-9, 1e9, 1e12)])
def test_only_combinations_of_the_rows_are_estimable_in_any_units(units):
    units = torch.tensor(units, dtype=torch.float64)
    information = Information.of(torch.tensor([[[1.0, 2, 0], [3, 6, 0]]]) * units)
    rows = torch.tensor([[[2.0, 4, 0], [0, 0, 0], [1, 0, 0], [1, 2, 1e-12]]]) * units
    assert information.rank.tolist() == [1]
    np.testing.assert_allclose(information.variances(rows), [[0.4, 0, np.inf, np.inf]])
    assert information.trace(rows[:, :2]).item() == pytest.approx(0.4)
    assert information.trace(rows[:, :3]).item() == np.inf
