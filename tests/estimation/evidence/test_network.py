import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import BayesianRidge
from torch import nn

import torchal as tal
from tests.estimation.evidence.networks import (
    LEVEL,
    SIZE,
    TEST,
    draws,
    error,
    natural,
    noisy,
    perceptron,
    seeded,
    smooth,
    truth,
    unit_rows,
)
from tests.estimation.test_fitting import LargestTensor
from torchal.estimation.solve.plan import FitPlan

UNIT = unit_rows(60)
X = natural(UNIT)
Y = noisy(X)


class ByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.shift = nn.Parameter(torch.randn(3, 16) / 2), nn.Parameter(torch.zeros(16))
        self.outer, self.level = nn.Parameter(torch.randn(16) / 4), nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return torch.tanh(x @ self.inner + self.shift) @ self.outer + self.level


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.line, self.rest = nn.Linear(3, 1), perceptron(16)

    def forward(self, x):
        return self.line(x) + self.rest(x)


class Scaling(nn.Module):
    """One that takes logs, and has been told the size of y."""

    def __init__(self):
        super().__init__()
        self.body = perceptron(16)

    def forward(self, x):
        return 1e3 * self.body(torch.cat([x[:, :1].log(), x[:, 1:]], 1)) + 2e5


class Exponential(Scaling):
    def forward(self, x):
        return self.body(x).exp()


class Tabular(nn.Module):
    def __init__(self):
        super().__init__()
        self.kinds, self.body = nn.Embedding(2, 2), perceptron(16, inputs=5)

    def forward(self, x):
        return self.body(torch.cat([self.kinds((x[:, 0] > 1e5).long()), x], 1))


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rest = nn.Linear(3, 4), perceptron(12, inputs=7)

    def forward(self, x):
        return self.rest(torch.cat([self.first(x).tanh(), x], 1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRU(3, 6, batch_first=True), nn.Linear(6, 1)

    def forward(self, x):
        return self.head(self.cell(x[:, None])[1][0])


NETWORKS = {
    "tanh": lambda: perceptron(16),
    "relu": lambda: perceptron(32, activation=lambda: nn.ReLU(inplace=True)),
    "deep": lambda: perceptron(8, 8, activation=nn.SiLU),
    "norm": lambda: nn.Sequential(nn.Linear(3, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 1)),
    "convolution": lambda: nn.Sequential(
        nn.Unflatten(1, (3, 1)), nn.Conv1d(3, 16, 1), nn.Tanh(), nn.Flatten(), nn.Linear(16, 1)
    ),
    "softplus": lambda: nn.Sequential(perceptron(16), nn.Softplus()),
    "exponential": Exponential,
    "normed inputs": lambda: nn.Sequential(nn.BatchNorm1d(3), perceptron(16)),
    "embedding": Tabular,
    "dense": Dense,
    "recurrent": Recurrent,
    "by hand": ByHand,
    "skipping": Skipping,
    "scaling": Scaling,
}


@pytest.fixture(scope="module")
def fit():
    return tal.fit(tal.Model(perceptron(16), tal.Gaussian()), X, Y)


@pytest.mark.parametrize("build", NETWORKS.values(), ids=NETWORKS)
def test_any_network_learns_in_natural_units(build):
    assert error(tal.fit(tal.Model(seeded(build), tal.Gaussian()), X, Y, restarts=1).predict) < 0.13


def test_the_noise_is_found_and_not_interpolated(fit):
    assert error(fit.predict) < 0.05
    assert fit.sd == pytest.approx(float((Y - truth(X)).std()), rel=0.25)
    assert 0.7 < float(fit.residuals.std()) < 1.3
    assert fit.regularised
    assert not fit.identified
    assert "evidence" in fit.summary()


def test_bands_are_finite_and_cover(fit):
    _, stderr, low, high = fit.band(TEST)
    assert ((low < truth(TEST)) & (truth(TEST) < high)).double().mean() > 0.88
    assert stderr.square().mean().sqrt() < 0.1 * SIZE
    assert fit.band(natural(3 + UNIT)).stderr.mean() > 10 * stderr.mean()
    _, _, low, high = fit.band(TEST, kind="observation")
    assert 0.88 < ((low < noisy(TEST)) & (noisy(TEST) < high)).double().mean() < 0.999


def test_an_idle_input_is_switched_off(fit):
    effects = (fit.parameters["0.weight"] * X.std(0)).norm(dim=0)
    assert effects[2] < 0.1 * effects[:2].min()


def test_the_answer_does_not_depend_on_the_units(fit):
    standard = tal.fit(tal.Model(perceptron(16), tal.Gaussian()), UNIT, (Y - LEVEL) / SIZE)
    apart = standard.predict(unit_rows(500, seed=9)) - (fit.predict(TEST) - LEVEL) / SIZE
    assert apart.square().mean().sqrt() < 0.015


def test_the_module_gives_the_predictions_in_the_users_units_and_dtype(fit):
    module = pickle.loads(pickle.dumps(copy.deepcopy(fit.model.module)))
    torch.testing.assert_close(module(TEST)[:, 0], fit.predict(TEST))
    assert module(TEST.float()).dtype == torch.float32
    torch.testing.assert_close(module(TEST.float())[:, 0], fit.predict(TEST.float()).float())
    own = perceptron(16).double()
    own.load_state_dict(fit.parameters)
    assert error(lambda x: own(x).detach()) < 0.08


def test_a_pretrained_start_is_kept():
    many = natural(unit_rows(80, seed=1))
    trained = perceptron(16).double()
    trained.load_state_dict(
        tal.fit(tal.Model(trained, tal.Gaussian()), many, truth(many)).parameters
    )
    tuned, fresh = (
        error(tal.fit(tal.Model(network, tal.Gaussian()), X[:15], Y[:15]).predict)
        for network in (trained, perceptron(16))
    )
    assert tuned < 0.03 < fresh / 2


def test_a_start_that_the_units_saturate_is_not_searched_from(fit):
    own = nn.utils.parameters_to_vector(perceptron(16).parameters()).double()
    assert not torch.isclose(fit.starts, own, rtol=1e-3).all(1).any()


def test_frozen_layers_and_named_inputs_survive():
    network, table = perceptron(12, 12), pd.DataFrame(UNIT.numpy(), columns=["p", "d", "t"])
    model = tal.Model(network, tal.Gaussian(), frozen=["0.weight", "0.bias"])
    found = tal.fit(model, table, smooth(UNIT), restarts=1)
    for name, value in found.model.module.named_parameters():
        assert not name.endswith("0.weight") or torch.equal(value.float(), network[0].weight)
    assert torch.equal(found.model.rows(table[["t", "p", "d"]]), UNIT)
    torch.testing.assert_close(found.predict(table), smooth(UNIT), atol=0.1, rtol=0)


@pytest.mark.parametrize("sd", [0, 0.05 * SIZE])
def test_a_stated_sd_or_none_at_all(sd):
    found = tal.fit(tal.Model(perceptron(16), tal.Gaussian(sd)), X, Y if sd else truth(X))
    assert error(found.predict) < (0.05 if sd else 0.01)
    assert found.band(TEST).stderr.isfinite().all()


def test_two_outputs_in_different_units_each_get_their_noise():
    y = torch.stack([Y, 1e-6 * (UNIT[:, 1] ** 2 + 0.2 * draws(60))], 1)
    y[0, 1] = torch.nan
    found = tal.fit(tal.Model(perceptron(16, outputs=2), tal.Gaussian()), X, y, restarts=1)
    assert found.sd.tolist() == pytest.approx([0.05 * SIZE, 2e-7], rel=0.3)
    assert error(lambda x: found.predict(x)[:, 0]) < 0.07


def test_counts_and_classes():
    counts = np.random.default_rng(0).poisson(500 * smooth(UNIT).exp())
    found = tal.fit(tal.Model(perceptron(16), tal.Poisson()), X, counts, restarts=1)
    assert error(lambda x: LEVEL + SIZE * (found.predict(x) - np.log(500))) < 0.08
    classes = tal.fit(tal.Model(perceptron(16, outputs=2), tal.Categorical()), X, Y > LEVEL)
    assert (classes.predict(TEST).argmax(1) == (truth(TEST) > LEVEL)).double().mean() > 0.93
    _, _, low, high = classes.band(TEST)
    assert ((low >= 0) & (low < high) & (high <= 1)).all()


def test_a_classifiers_bands_cover_an_effect_that_its_labels_hardly_show():
    def chance(unit):
        return torch.sigmoid(2 * unit[:, 0] + 1.5 * torch.cos(3 * unit[:, 1]))

    covered, tests = [], unit_rows(200, seed=9)
    for seed in range(4):
        rows = unit_rows(60, seed)
        labels = np.random.default_rng(seed).binomial(1, chance(rows))
        _, _, low, high = tal.fit(tal.Model(perceptron(16), tal.Bernoulli()), rows, labels).band(
            tests
        )
        covered.append((low <= chance(tests)) & (chance(tests) <= high))
    assert torch.cat(covered).double().mean() > 0.88


def test_an_unseen_category_gets_no_wild_prediction():
    def with_indicator(x, value):
        return torch.cat([x, torch.full_like(x[:, :1], value)], 1)

    found = tal.fit(tal.Model(perceptron(16, inputs=4), tal.Gaussian()), with_indicator(X, 0), Y)
    assert error(lambda x: found.predict(with_indicator(x, 1))) < 0.7
    unseen, seen = (found.band(with_indicator(TEST, value)).stderr.mean() for value in (1, 0))
    assert unseen > 3 * seen


def test_an_input_that_spans_decades():
    x, test = 10 ** (3 * UNIT[:, 0]), torch.logspace(-2.8, 2.8, 100, dtype=torch.float64)
    model = tal.Model(perceptron(32, inputs=1), tal.Gaussian())
    found = tal.fit(model, x, x.log10() + 0.05 * draws(60), restarts=1)
    assert (found.predict(test) - test.log10()).square().mean().sqrt() < 0.07


def test_only_the_ratios_of_weights_matter():
    model, weights = tal.Model(perceptron(8), tal.Gaussian()), 1.5 + UNIT[:, 2]
    small, large = (tal.fit(model, X, Y, weights=k * weights, restarts=0) for k in (1 / 64, 1024))
    torch.testing.assert_close(small.band(X).stderr, large.band(X).stderr, rtol=0.02, atol=0)


def test_a_constant_is_learnt():
    found = tal.fit(tal.Model(perceptron(8), tal.Gaussian()), X[:15], 7 + 0 * Y[:15], restarts=1)
    assert found.predict(TEST).tolist() == pytest.approx([7] * 500, abs=0.01)


def test_an_ensemble_that_is_fitted_again_does_not_grow(fit):
    again = tal.fit(fit.model, X, Y, restarts=0).model.module
    assert len(list(again.parameters())) == len(list(fit.model.module.parameters()))


def test_no_matrix_is_square_in_the_parameters():
    model = tal.Model(perceptron(70, 70), tal.Gaussian())
    with LargestTensor() as largest:
        found = tal.fit(model, X[:20], Y[:20], restarts=0)
        assert found.band(X[:20]).stderr.isfinite().all()
        assert "evidence" in found.summary()
    assert largest.size < 50 * len(found.names)


@pytest.mark.filterwarnings("ignore::torchal.ConvergenceWarning")  # spare units may run off
def test_plenty_of_labels_get_plain_maximum_likelihood_in_any_units():
    x = natural(unit_rows(300))
    found = tal.fit(tal.Model(perceptron(5), tal.Gaussian()), x, noisy(x), max_iterations=100)
    assert not found.regularised
    assert error(found.predict) < 0.03


def test_a_stated_prior_and_a_formula_are_left_alone():
    network = tal.Model(perceptron(8), tal.Gaussian(0.05), prior_sd=1)
    assert not tal.fit(network, UNIT[:20], smooth(UNIT[:20])).regularised
    few = tal.fit(tal.Model(tal.Polynomial(3), tal.Gaussian(1)), [0, 1], [1, 2])
    assert not few.regularised
    assert not few.identified


def test_one_width_agrees_with_bayesian_ridge():
    x, y = draws(12), 40 * draws(12, seed=1) + 100
    y = y + 60 * x - 30 * x**2
    found = tal.fit(tal.Model(tal.Polynomial(3), tal.Gaussian(), "auto"), x, y)
    flat = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
    ridge = BayesianRidge(tol=1e-10, fit_intercept=False, **flat).fit(np.vander(x, 4, True), y)
    assert found.parameters["coefficients"].tolist() == pytest.approx(ridge.coef_, rel=1e-3)
    assert found.sd == pytest.approx(ridge.alpha_**-0.5, rel=1e-2)
    np.testing.assert_allclose(found.covariance, ridge.sigma_, rtol=2e-2)


def test_a_linear_layer_finds_the_few_inputs_that_matter():
    x = 1e3 + 50 * draws(40, 30)
    y = 0.1 * x[:, 0] - 0.2 * x[:, 1] + draws(40, seed=1)
    chosen, plain = (
        tal.fit(tal.Model(nn.Linear(30, 1), tal.Gaussian(), prior), x, y)
        for prior in ("auto", None)
    )
    assert chosen.parameters["weight"][0, 2:].norm() < plain.parameters["weight"][0, 2:].norm() / 2
    _, stderr, low, high = chosen.intervals()["weight"]
    assert low[0, 0] < 0.1 < high[0, 0]
    assert float(stderr[0, 0]) == pytest.approx(1 / (50 * 40**0.5), rel=0.5)


def test_a_formula_too_large_for_the_evidence_is_refused(monkeypatch):
    monkeypatch.setattr(FitPlan, "affords_evidence", False)
    with pytest.raises(ValueError, match="give prior_sd a number"):
        tal.fit(tal.Model(tal.Polynomial(3), tal.Gaussian(), "auto"), UNIT[:, 0], Y)


def test_rows_that_were_entered_twice_count_once():
    x, y = X.repeat(2, 1), Y.repeat(2)
    fit = tal.fit(tal.Model(perceptron(16), tal.Gaussian()), x, y, restarts=1)
    assert float(fit.sd) == pytest.approx(0.05 * SIZE, rel=0.4)


def test_no_outputs_noise_is_inflated_by_anothers_units():
    y = torch.stack([smooth(UNIT), 1e3 * torch.cos(3 * UNIT[:, 1])], 1)[:15]
    y += draws(15, 2) * torch.tensor([0.1, 30])
    fit = tal.fit(tal.Model(perceptron(16, outputs=2), tal.Gaussian()), X[:15], y)
    assert (fit.sd < y.std(0)).all()


def test_a_saturated_unit_is_not_taken_for_an_indicator_that_equals_it():
    x = torch.cat([X, (torch.arange(60) < 40).double()[:, None]], 1)
    fit = tal.fit(tal.Model(perceptron(16, inputs=4), tal.Gaussian()), x, Y, restarts=0)
    assert error(lambda rows: fit.predict(torch.cat([rows, torch.ones(len(rows), 1)], 1))) < 0.1


def test_a_network_learns_from_censored_readings():
    floor = Y.quantile(0.3)
    model, sides = tal.Model(perceptron(16), tal.Gaussian()), -(floor > Y).long()
    fit = tal.fit(model, X, Y.clamp(min=floor), censored=sides, restarts=1)
    assert fit.regularised
    assert float(fit.sd) == pytest.approx(0.05 * SIZE, rel=0.4)
    errors, seen = (fit.predict(TEST).flatten() - truth(TEST)) / SIZE, truth(TEST) > floor
    assert errors[seen].square().mean().sqrt() < 0.08
    depth = (floor - truth(TEST)[~seen]).mean() / SIZE  # the bias if the limit were taken as read
    assert errors[~seen].mean().abs() < 0.6 * depth


def test_a_network_with_groups_is_not_left_to_interpolate():
    model = tal.Model(perceptron(16), tal.Gaussian(), separate=["2.bias"])
    with pytest.raises(ValueError, match="give prior_sd a number"):
        tal.fit(model, X, Y, groups=np.arange(60) % 2)
