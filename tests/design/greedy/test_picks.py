import pytest
import torch

from torchal.design.greedy import picks as core
from torchal.design.greedy.picks import greedy
from torchal.design.greedy.updates import Selector
from torchal.design.losses import DeterminantCriterion, TraceCriterion

KINDS = ["trace", "determinant", "subset"]


def normal(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def criterion_of(kind, target):
    if kind == "trace":
        return TraceCriterion(target)
    return DeterminantCriterion(target if kind == "subset" else None)


def brute_force(kind, factors, fixed, target, n, repeats):
    """Invert every candidate's information matrix at every step."""

    def loss(information):
        if kind == "determinant":
            return -information.logdet()
        covariance = target @ information.inverse() @ target.T
        return covariance.logdet() if kind == "subset" else covariance.diagonal(0, -2, -1).sum(-1)

    information, candidates, picks, gains = fixed.T @ fixed, factors.mT @ factors, [], []
    for _ in range(n):
        gain = loss(information) - loss(information + candidates)
        if not repeats:
            gain[picks] = -torch.inf
        picks.append(int(gain.argmax()))
        gains.append(float(gain.max()))
        information = information + candidates[picks[-1]]
    return picks, gains


def powers(degree, low=-1.0, high=1.0):
    x = torch.linspace(low, high, 41, dtype=torch.float64)
    return (x[:, None] ** torch.arange(degree + 1))[None, :, None]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize("repeats", [True, False])
@pytest.mark.parametrize("shared", [True, False])
def test_each_replicate_matches_brute_force(kind, rank, repeats, shared):
    factors, fixed = normal(1 if shared else 3, 30, rank, 5), normal(3, 6, 5, seed=1)
    target = normal(3, 2, 5, seed=2)
    picks = greedy(factors, criterion_of(kind, target), 20, fixed=fixed, repeats=repeats)
    for r, own in enumerate(factors.expand(3, -1, -1, -1)):
        indices, gains = brute_force(kind, own, fixed[r], target[r], 20, repeats)
        assert picks.indices[r].tolist() == indices
        assert picks.gains[r].tolist() == pytest.approx(gains, rel=1e-8)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_drafts_are_kept_only_where_plain_greedy_agrees(monkeypatch, kind, rank, dtype):
    monkeypatch.setattr(core, "_SHORTLIST", 12)
    factors, fixed = normal(2, 100, rank, 48).to(dtype), normal(1, 90, 48, seed=1)
    target = normal(1, 4, 48, seed=2)
    picks = greedy(factors, criterion_of(kind, target), 40, fixed=fixed, repeats=False)
    for own, indices in zip(factors.double(), picks.indices, strict=True):
        assert indices.tolist() == brute_force(kind, own, fixed[0], target[0], 40, False)[0]


def test_a_long_list_is_read_far_less_than_once_a_pick(monkeypatch):
    factors, project, reads = normal(1, 20_000, 1, 128).float(), Selector.project, []

    def counted(state, *arguments):
        reads.append(state.factors.shape[1] == 20_000)
        return project(state, *arguments)

    monkeypatch.setattr(Selector, "project", counted)
    greedy(factors, DeterminantCriterion(), 100, fixed=normal(1, 1000, 128), repeats=False)
    assert sum(reads) < 20


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_weak_start_does_not_leave_rounding_errors_behind(dtype):
    factors, target = normal(1, 60, 1, 4).to(dtype), normal(1, 4, 4, seed=1)
    fixed = 0.01 * normal(1, 6, 4, seed=2)
    picks = greedy(factors, TraceCriterion(target), 30, fixed=fixed, repeats=False)
    indices, gains = brute_force("trace", factors[0].double(), fixed[0], target[0], 30, False)
    assert picks.indices[0].tolist() == indices
    assert picks.gains[0].tolist() == pytest.approx(gains, rel=1e-3)


def test_from_nothing_a_quadratic_gets_its_ends_and_middle():
    picks = greedy(powers(2), DeterminantCriterion(), 9)
    assert sorted(picks.indices[0].tolist()) == [0] * 3 + [20] * 3 + [40] * 3


@pytest.mark.parametrize("kind", KINDS)
def test_a_singular_start_becomes_regular_as_soon_as_it_can(kind):
    factors = powers(4, 100.0, 300.0)
    fixed = torch.stack([factors[0, [7] * 5, 0], factors[0, [1, 9, 17, 25, 33], 0]])
    target = factors[:, [3, 12, 22, 31, 38], 0]
    picks = greedy(factors, criterion_of(kind, target), 12, fixed=fixed)
    assert len({7, *picks.indices[0, :4].tolist()}) == 5
    # From then on, and for the regular replicate beside it, the ridge leaves no trace.
    scale = factors.amax((0, 1, 2))
    rest = factors[0] / scale, target[0] / scale
    filled = torch.cat([fixed[0], factors[0, picks.indices[0, :4], 0]]) / scale
    for start, gains in ((filled, picks.gains[0, 4:]), (fixed[1] / scale, picks.gains[1, :8])):
        expected = brute_force(kind, rest[0], start, rest[1], 8, True)[1]
        assert gains.tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", ["trace", "determinant"])
def test_redundant_parameters_change_nothing(kind):
    factors, fixed, target = normal(1, 30, 2, 3), normal(1, 4, 3, seed=1), normal(1, 3, 3, seed=2)
    spread = torch.cat([normal(3, 5, seed=3), torch.zeros(3, 1)], 1)
    plain = greedy(factors, criterion_of(kind, target), 10, fixed=fixed)
    wide = greedy(factors @ spread, criterion_of(kind, target @ spread), 10, fixed=fixed @ spread)
    assert wide.indices.equal(plain.indices)
    torch.testing.assert_close(wide.gains, plain.gains)


def test_only_available_candidates_are_picked_and_the_mask_is_left_alone():
    available = torch.arange(41) % torch.tensor([[2], [5]]) == 1
    before = available.clone()
    picks = greedy(powers(2), DeterminantCriterion(), 8, available=available, repeats=False)
    assert available.equal(before)
    assert available.gather(1, picks.indices).all()
    assert sorted(picks.indices[1].tolist()) == list(range(1, 41, 5))


def test_nan_stays_in_its_replicate_across_groups(monkeypatch):
    factors, fixed, target = normal(5, 20, 1, 3), normal(5, 2, 3, seed=1), normal(1, 3, 3, seed=2)
    clean = greedy(factors, TraceCriterion(target), 6, fixed=fixed, repeats=False)
    factors[1, 4], fixed[3] = torch.nan, torch.nan
    monkeypatch.setattr(core, "tile_size", lambda device: 200)
    with torch.device("meta"):
        picks = greedy(factors, TraceCriterion(target), 6, fixed=fixed, repeats=False)
    assert picks.indices[::2].equal(clean.indices[::2])
    assert picks.gains[1::2].isnan().all()
    assert all(len(set(row)) == 6 for row in picks.indices.tolist())


@pytest.mark.parametrize("kind", ["trace", "determinant"])
def test_copies_of_a_pick_are_not_left_with_float32_noise_under_a_very_weak_start(kind):
    factors, target = normal(1, 30, 1, 40).float().repeat(1, 5, 1, 1), normal(1, 40, 40, seed=1)
    fixed = 1e-4 * torch.eye(40, dtype=torch.float64)[None]
    picks = greedy(factors, criterion_of(kind, target), 20, fixed=fixed, repeats=False)
    indices, gains = brute_force(kind, factors[0].double(), fixed[0], target[0], 20, False)
    assert (picks.indices[0] % 30).tolist() == [index % 30 for index in indices]
    assert picks.gains[0].tolist() == pytest.approx(gains, rel=1e-3)


def test_a_target_ruled_by_one_direction_leaves_the_others_their_digits():
    factors, target = normal(1, 50, 1, 6).float(), normal(1, 6, 6, seed=1)
    target[0, 0], factors[0, 0, 0] = 1e4 * torch.eye(6)[0], 1e5 * torch.eye(6)[0]
    fixed = torch.eye(6, dtype=torch.float64)[None]
    picks = greedy(factors, TraceCriterion(target), 8, fixed=fixed, repeats=False)
    indices, gains = brute_force("trace", factors[0].double(), fixed[0], target[0], 8, False)
    assert picks.indices[0].tolist() == indices
    assert picks.gains[0].tolist() == pytest.approx(gains, rel=1e-3)


@pytest.mark.parametrize("rank", [1, 2])
def test_a_long_float32_list_keeps_its_digits_under_a_lopsided_target(rank):
    factors, fixed = normal(2, 200, rank, 6).float(), normal(2, 9, 6, seed=2)
    target = normal(1, 4, 6, seed=1) * torch.tensor([1e3, 1, 1, 1e-3])[:, None]
    factors[:, 0, 0] = 1e2 * target[0, 0]
    picks = greedy(factors, TraceCriterion(target), 8, fixed=fixed, repeats=False)
    for r, own in enumerate(factors.double()):
        indices, gains = brute_force("trace", own, fixed[r], target[0], 8, False)
        assert picks.gains[r].tolist() == pytest.approx(gains, rel=1e-3)
        assert picks.indices[r, 1:].tolist() == indices[1:]
