import pytest
import scipy.stats
import torch

import torchal as tal
from experiments.paper.problems import CUBIC, cubic
from torchal.models.derivatives.unroll import Program
from torchal.numerics.chunks import halving_tiles, tile_size

CPU = torch.device("cpu")


def test_a_job_is_tried_again_only_for_want_of_memory_and_not_for_ever():
    sizes, whole = [], tile_size(CPU)

    @halving_tiles
    def job(error):
        sizes.append(tile_size(CPU))
        raise error

    with pytest.raises(RuntimeError, match="other"):
        job(RuntimeError("other"))
    assert sizes == [whole]
    with pytest.raises(torch.OutOfMemoryError):
        job(torch.OutOfMemoryError())
    assert sizes[1:] == [whole >> halvings for halvings in range(7)]
    assert tile_size(CPU) == whole


def test_a_fit_goes_on_in_smaller_tiles(monkeypatch):
    x = torch.linspace(0, 3, 6000, dtype=torch.float64)
    model = tal.Model(tal.Formula("a*exp(-k*x)", {"a": 1, "k": 1}), tal.Gaussian())
    y = 2 * (-x / 2).exp() + (50 * x).sin() / 10
    expected, at, refusals = tal.fit(model, x, y).parameters, Program.at, []

    def within_memory(program, theta, x):
        if len(theta) * x.shape[1] > 12_000:
            refusals.append(len(theta))
            raise torch.OutOfMemoryError
        return at(program, theta, x)

    monkeypatch.setattr(Program, "at", within_memory)
    torch.testing.assert_close(tal.fit(model, x, y).parameters, expected)
    assert refusals


def test_many_fits_and_their_errors_go_on_in_smaller_tiles(monkeypatch):
    x = torch.linspace(0, 3, 30, dtype=torch.float64)
    model = tal.Model(tal.Formula("a*exp(-k*x)", {"a": 1, "k": 1}), tal.Gaussian())
    y = 2 * (-x / 2).exp() + (torch.arange(1, 301)[:, None] * x).sin() / 10
    expected, at = tal.fit_many(model, x, y, errors="sandwich").stderr, Program.at

    def within_memory(program, theta, x):
        if len(theta) * x.shape[1] > 8000:
            raise torch.OutOfMemoryError
        return at(program, theta, x)

    monkeypatch.setattr(Program, "at", within_memory)
    torch.testing.assert_close(tal.fit_many(model, x, y, errors="sandwich").stderr, expected)
    pooled = tal.fit(model, x.repeat(300), y.flatten(), restarts=1, errors="sandwich")
    found = pooled.summary(), pooled.band(x.repeat(300)).low
    monkeypatch.undo()
    roomy = tal.fit(model, x.repeat(300), y.flatten(), restarts=1, errors="sandwich")
    assert found[0].splitlines()[2:] == roomy.summary().splitlines()[2:]
    torch.testing.assert_close(found[1], roomy.band(x.repeat(300)).low)


def test_risk_goes_on_in_smaller_chunks():
    def truth(x):
        if len(x) > 1500:
            torch.empty(2**60, dtype=torch.uint8)
        return cubic(x)

    trainer = tal.Trainer(CUBIC, tal.Passive(), scipy.stats.beta(2, 3), 40)
    found, expected = (tal.risk(trainer, each, 100).losses for each in (truth, cubic))
    torch.testing.assert_close(found, expected)
