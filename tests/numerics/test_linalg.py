import numpy as np
import pytest
import torch

from torchal.numerics.linalg import (
    eigh,
    gram,
    gram_root,
    join_roots,
    root_of_tiles,
    whiten,
)


def conditioned(condition, rows=40, columns=6):
    generator = np.random.default_rng(0)
    left = np.linalg.qr(generator.normal(size=(rows, columns)))[0]
    right = np.linalg.qr(generator.normal(size=(columns, columns)))[0]
    values = np.geomspace(1, 1 / condition, columns)
    return torch.tensor(left * values @ right), values


@pytest.mark.parametrize("condition", [1, 1e4, 1e8, 1e12])
def test_the_root_keeps_small_singular_values_that_the_gram_matrix_loses(condition):
    factors, values = conditioned(condition)
    whole = gram_root(factors[None])
    joined = join_roots(gram_root(factors[None, :3]), gram_root(factors[None, 3:]))
    for root in (whole[0], joined[0]):
        assert torch.equal(root, root.triu())
        np.testing.assert_allclose(
            torch.linalg.svdvals(root), values, rtol=1e-14 * condition + 1e-11
        )


def test_a_ridge_is_added_to_a_singular_matrix():
    factors = conditioned(10)[0][None, :2]
    ridge = torch.full((1, 6), 1e-20, dtype=torch.float64)
    assert float(torch.linalg.svdvals(gram_root(factors, ridge)).min()) == pytest.approx(
        1e-10, rel=1e-4
    )


@pytest.mark.parametrize("units", [[1, 1, 1, 1], [1e-9, 1, 1e9, 1]])
def test_whitening_finds_the_rank_in_any_units(units):
    a, b = conditioned(10)[0][:, :2].T
    factors = torch.stack([a, b, a + b, 0 * a], 1) * torch.tensor(units, dtype=torch.float64)
    basis, null = (part[0] for part in whiten(gram_root(factors[None])))
    whitened = factors @ basis
    np.testing.assert_allclose(
        torch.linalg.eigvalsh(whitened.T @ whitened), [0, 0, 1, 1], atol=1e-12
    )
    assert int(null.any(0).sum()) == 2
    assert (factors @ null).abs().max() < 1e-13


@pytest.mark.parametrize("size", [1e-150, 1e-156, 1e-158, 1e-160])
def test_the_far_tail_of_a_peak_has_a_root_though_its_squares_underflow(size):
    x = torch.linspace(0, 1, 100, dtype=torch.float64)
    tail = size * (-300 * x).exp()
    factors = torch.stack([x**0, tail, tail * (x + 3), tail * (x + 3) ** 2], 1)[None]
    torch.testing.assert_close(gram(gram_root(factors)), gram(factors))


def test_a_nan_matrix_spoils_no_other():
    factors = conditioned(1e9)[0]
    basis = whiten(gram_root(torch.stack([factors, factors * torch.nan])))[0]
    torch.testing.assert_close(
        basis[0], whiten(gram_root(factors[None]))[0][0], rtol=1e-5, atol=1e-3
    )
    assert basis[1].isnan().any()


def normal(*shape):
    return torch.from_numpy(np.random.default_rng(0).normal(size=shape))


def test_a_wide_gram_matrix_is_whole():
    factors = normal(2, 300, 171)
    torch.testing.assert_close(gram(factors), factors.mT @ factors)


def dependent(factors, rows=slice(None)):
    factors[rows, 2] = factors[rows, 0] - 3 * factors[rows, 4]
    return factors


def emptied(factors, rows=slice(None), size=1):
    factors[rows, 1] = 0
    factors[:, 1] *= size
    return factors


TALL = {
    "regular": (lambda f: f, 1),
    "singular": (dependent, 1),
    "with an empty column": (lambda f: emptied(dependent(f)), 1),
    "singular at first": (lambda f: dependent(f, slice(30)), 1),
    "empty at first": (lambda f: emptied(f, slice(30)), 1),
    "empty at first and then tiny": (lambda f: emptied(f, slice(30), 1e-20), 1),
    "nearly singular later": (lambda f: dependent(f) + 1e-9 * normal(6, 90).T.tril(-30), 2),
    "ill-conditioned": (lambda f: conditioned(1e9, len(f))[0], 2),
}


@pytest.mark.parametrize(("spoil", "readings"), TALL.values(), ids=TALL)
def test_a_root_from_tiles_has_the_singular_values_of_the_whole(spoil, readings):
    factors = torch.stack([spoil(normal(90, 6)), normal(90, 6)]) * torch.logspace(-6, 6, 6)
    calls = []

    def tiles():
        calls.append(1)
        return iter(factors.split(30, dim=1))

    root, lengths = root_of_tiles(tiles), factors.norm(dim=1, keepdim=True).clamp(min=1e-300)
    found, expected = (torch.linalg.svdvals(each / lengths) for each in (root, factors))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-14)
    torch.testing.assert_close(gram(root / lengths), gram(factors / lengths))
    assert torch.equal(root, root.triu())
    assert len(calls) == readings


def test_a_nan_tile_spoils_only_its_own_root():
    factors = normal(2, 90, 3)
    factors[0, 70, 1] = torch.nan
    root = root_of_tiles(lambda: iter(factors.split(30, dim=1)))
    assert root[0].isnan().any()
    torch.testing.assert_close(gram(root)[1], gram(factors)[1])


def test_eigh_takes_any_number_of_matrices_and_a_nan():
    matrices = gram(normal(5000, 3, 2))
    matrices[7] = torch.nan
    values, vectors = eigh(matrices)
    torch.testing.assert_close(vectors * values[:, None] @ vectors.mT, matrices.nan_to_num())
