"""Whether a search found an optimum, told alike by every way in."""

import warnings

import numpy as np
import pytest

import torchal as tal
from torchal.errors import ConvergenceWarning
from torchal.estimation.fitting import quiet_fit


def test_a_saddle_gets_one_verdict_from_fit_trainer_and_risk():
    model = tal.Model(tal.Formula("y ~ a*b*x", {"a": 0, "b": 0}), tal.Gaussian(0.1))
    x = np.linspace(0.1, 1, 10)
    trainer = tal.Trainer(model, tal.Passive(), x, budget=10, restarts=0)
    with pytest.warns(ConvergenceWarning, match="no gradient"):
        looped = trainer.run(lambda x: 2 * x).fit
    with pytest.warns(ConvergenceWarning, match="no gradient"):
        single = tal.fit(model, looped.x, looped.y, restarts=0)
    assert not looped.converged
    assert looped.message == single.message
    assert tal.risk(trainer, truth=lambda x: 2 * x, replicates=5).failures == 5


def test_a_quiet_fit_keeps_its_verdict_and_does_not_warn():
    model = tal.Model(tal.Polynomial(1), tal.Bernoulli())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert quiet_fit(model, [0, 1, 2, 3], [0, 0, 1, 1]).separated
