import copy

import pytest
import scipy.stats
import torch
from torch import nn

import torchal as tal
from tests.design.greedy.test_picks import brute_force
from tests.pool import networks
from tests.pool.networks import Wired, jacobian, normal, perceptron
from torchal.pool import memory, select

LIKELIHOODS = {
    "one output": (tal.Gaussian(sd=0.3), 1, lambda z: (0 * z + 0.3**-2).diag()),
    "three outputs": (tal.Gaussian(), 3, lambda z: (0 * z + 1).diag()),
    "counts": (tal.Poisson(), 2, lambda z: z.exp().diag()),
    "binary": (tal.Bernoulli(), 1, lambda z: (z.sigmoid() * (-z).sigmoid()).diag()),
    "classes": (tal.Categorical(), 6, lambda z: (p := z.softmax(0)).diag() - p.outer(p)),
}


def dense_factors(module, rows, output_information):
    module, rows = copy.deepcopy(module).double(), rows.double()
    values, vectors = torch.linalg.eigh(
        torch.stack([*map(output_information, module(rows).detach())])
    )
    return (vectors * values.clamp(min=0).sqrt()[:, None]).mT @ jacobian(module, rows)


@pytest.mark.parametrize("case", LIKELIHOODS)
@pytest.mark.parametrize("goal", ["pool", "target", "determinant"])
def test_a_small_model_gets_the_picks_of_brute_force(case, goal):
    likelihood, outputs, information = LIKELIHOODS[case]
    module = perceptron(2, 4, outputs)
    rows = pool, given, target = 2 * normal(50, 2), normal(5, 2, seed=1), 1 + normal(9, 2, seed=2)
    options = {"target": {"target": target}, "determinant": {"criterion": tal.DOptimal()}}
    model = tal.Model(module, likelihood, prior_sd=2.0)
    picked = select(model, pool, 12, given=given, calibrate=False, **options.get(goal, {}))

    candidates, earlier, wanted = (dense_factors(module, each, information) for each in rows)
    wanted = wanted if goal == "target" else candidates
    fixed = torch.cat([earlier.flatten(0, 1), torch.eye(picked.parameters) / 2])
    kind = "determinant" if goal == "determinant" else "trace"
    root = wanted.flatten(0, 1) / len(wanted) ** 0.5
    indices, gains = brute_force(kind, candidates, fixed, root, 12, repeats=False)
    assert picked.method == "exact"
    assert picked.indices.tolist() == indices
    assert picked.gains.tolist() == pytest.approx(gains, rel=1e-7)


@pytest.mark.parametrize("case", ["one output", "three outputs", "counts", "classes"])
def test_sketched_picks_get_most_of_what_exact_ones_gain_over_random(case):
    likelihood, outputs, information = LIKELIHOODS[case]
    module, pool = perceptron(3, 24, 24, outputs), 2 * normal(150, 3)
    module[-1].weight.data *= 10 if case == "classes" else 1
    model = tal.Model(module, likelihood, prior_sd=3.0)
    factors = dense_factors(module, pool, information)
    everything = factors.flatten(0, 1)

    def risk(indices):
        rows = factors[indices].flatten(0, 1)
        precision = rows.T @ rows + torch.eye(rows.shape[1]) / 9
        return (torch.linalg.solve(precision, everything.T) * everything.T).sum()

    sketched, exact = (select(model, pool, 20, width=w, calibrate=False) for w in (256, None))
    assert (sketched.method, sketched.width, exact.method) == ("sketched", 256, "exact")
    chance = sum(map(risk, torch.arange(140).split(20))) / 7
    assert chance - risk(sketched.indices) > 0.7 * (chance - risk(exact.indices)) > 0


@pytest.mark.parametrize("make", networks.ZOO)
@pytest.mark.parametrize("width", [None, 8])
def test_any_network_is_served_and_left_as_it_was(make, width):
    module, rows = make()
    before, state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        picked = select(tal.Model(module, tal.Gaussian()), rows.clone(), 7, width=width)
    assert sorted(picked.indices.tolist()) == list(range(7))
    assert torch.get_rng_state().equal(state)
    assert module.training
    assert all(parameter.grad is None for parameter in module.parameters())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("hidden", [4, 64])
def test_no_tensor_relies_on_the_default_device(hidden):
    model, pool = tal.Model(perceptron(2, hidden, hidden, 5), tal.Categorical()), normal(3000, 2)
    expected = select(model, pool, 6, given=pool[:9], exclude=range(9))
    with torch.device("meta"):
        picked = select(model, pool, 6, given=pool[:9], exclude=range(9))
    assert picked.indices.equal(expected.indices)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_hundreds_of_classes_in_any_precision(dtype):
    model = tal.Model(perceptron(5, 32, 300).to(dtype), tal.Categorical())
    picked = select(model, normal(200, 5), 10)
    assert (picked.method, picked.rank, picked.width) == ("sketched", 1, 512)
    assert (picked.gains > 0).all()


@pytest.mark.parametrize("hidden", [4, 64])
def test_a_pool_of_repeats_gives_every_distinct_row_and_n_indices(hidden):
    distinct = 2 * normal(5, 3)
    pool = torch.cat([distinct[:1].expand(2500, -1), distinct[1:].repeat(30, 1)])
    picked = select(tal.Model(perceptron(3, hidden, hidden, 1), tal.Gaussian()), pool, 60)
    assert len(picked.indices.unique()) == 60
    assert len(pool[picked.indices[:8]].unique(dim=0)) == 5
    if picked.method == "sketched":  # whose ridge, 0.01 tr L, leaves the criterion 100 to lose
        assert 99 < picked.gains.sum() < 100


@pytest.mark.parametrize("width", [None, 16])
@pytest.mark.parametrize("sd", [1e-12, 1e9])
def test_the_default_ridge_follows_the_noise(width, sd):
    module, pool = perceptron(2, 8, 1), normal(200, 2)
    plain, scaled = (
        select(tal.Model(module, tal.Gaussian(s)), pool, 20, width=width) for s in (1, sd)
    )
    assert scaled.indices.equal(plain.indices)
    torch.testing.assert_close(scaled.ridge * sd**2, plain.ridge)


@pytest.mark.parametrize("sd", [2**-20, 2**24])
def test_float16_gradients_neither_overflow_nor_vanish(sd):
    module, pool = perceptron(2, 8, 1).half(), normal(50, 2)
    plain, scaled = (select(tal.Model(module, tal.Gaussian(s)), pool, 9, width=16) for s in (1, sd))
    assert scaled.indices.equal(plain.indices)


def test_a_small_models_default_ridge_follows_each_input_unit():
    model, pool = tal.Model(nn.Linear(3, 1), tal.Gaussian()), normal(200, 3).double()
    rescaled = select(model, pool * torch.tensor([1e-6, 1, 1e6]), 15)
    assert rescaled.indices.equal(select(model, pool, 15).indices)


def test_a_target_draws_the_picks_towards_it():
    model = tal.Model(tal.Polynomial(degree=5), tal.Gaussian(sd=1), prior_sd=1.0)
    pool, population = torch.linspace(-1, 1, 401), scipy.stats.uniform(0.4, 0.2)
    for options in ({"target": population}, {"criterion": tal.IOptimal([0.45, 0.55])}):
        assert (pool[select(model, pool, 10, **options).indices] > 0.3).all()


@pytest.mark.parametrize("width", [None, 8])
def test_a_distribution_is_weighted_as_its_rows_would_be(width):
    model, pool = tal.Model(perceptron(1, 5, 1), tal.Gaussian()), normal(40)
    rows = select(model, pool, 6, target=[0, 1, 1, 2], width=width)
    law = select(model, pool, 6, target=scipy.stats.binom(2, 0.5), width=width)
    torch.testing.assert_close(law.gains, rows.gains, rtol=1e-4, atol=0)


def test_a_small_model_takes_any_criterion():
    model, pool = tal.Model(nn.Linear(1, 1), tal.Gaussian()), torch.linspace(0, 1, 101)
    picked = select(model, pool, 4, given=[0.0, 1.0], criterion=tal.COptimal("bias"))
    assert picked.indices.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("width", [None, 16])
def test_naming_parameters_is_the_same_as_freezing_the_rest(width):
    module, pool = perceptron(2, 8, 8, 1), normal(100, 2)
    named = select(
        tal.Model(module, tal.Gaussian()), pool, 9, parameters=["2", "4.bias"], width=width
    )
    frozen = tal.Model(module, tal.Gaussian(), frozen=["0.weight", "0.bias", "4.weight"])
    assert named.parameters == 73
    assert named.indices.equal(select(frozen, pool, 9, width=width).indices)


def test_the_callers_autocast_changes_nothing():
    model, pool = tal.Model(perceptron(2, 8, 8, 1), tal.Gaussian()), normal(100, 2)
    expected = select(model, pool, 9, width=16)
    with torch.autocast("cpu"):
        assert select(model, pool, 9, width=16).gains.equal(expected.gains)


def test_a_compiled_network_is_run_as_it_was_written():
    module, pool, graphs = perceptron(2, 8, 8, 1), normal(100, 2), []
    compiled = torch.compile(module, backend=lambda graph, inputs: graphs.append(graph) or graph)
    found, expected = (
        select(tal.Model(each, tal.Gaussian()), pool, 9, width=16) for each in (compiled, module)
    )
    assert found.gains.equal(expected.gains)
    assert not graphs


@pytest.mark.parametrize("width", [None, 8])
def test_a_token_past_the_table_is_refused(width):
    pool = networks.tokens(100)
    pool[51, 2] = 12
    with pytest.raises(ValueError, match="rows 0 to 99 of pool: index out of range"):
        select(tal.Model(networks.tied_embedding()[0], tal.Gaussian()), pool, 3, width=width)


def test_the_seed_fixes_the_sketch():
    model, pool = tal.Model(perceptron(2, 8, 8, 1), tal.Gaussian()), normal(100, 2)
    first, again, other = (select(model, pool, 9, width=16, seed=seed).gains for seed in (1, 1, 2))
    assert first.equal(again)
    assert not first.equal(other)


def test_progress_shows_only_on_request_off_a_terminal(capsys):
    model = tal.Model(perceptron(2, 3, 1), tal.Gaussian())
    select(model, normal(20, 2), 2)
    assert capsys.readouterr().err == ""
    select(model, normal(20, 2), 2, progress=True)
    assert "Picks" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pool": []}, "pool is empty"),
        ({"pool": torch.empty(0, 2)}, "pool is empty"),
        ({"n": 21}, "n=21 is more than the 20 rows in the pool"),
        ({"n": 19, "exclude": [0, 1]}, "the 18 rows of the pool that are not excluded"),
        ({"n": 0}, "n=0 is not valid"),
        ({"exclude": [20]}, "indices from 0 to 19"),
        ({"exclude": [True, False]}, "mask of length 20"),
        ({"pool": normal(20, 2).index_fill(0, torch.tensor(17), torch.nan)}, "nan in row 17"),
        ({"given": [[0.0, float("inf")]]}, "given holds inf in row 0"),
        ({"given": normal(4, 3)}, "given has 3 input"),
        ({"target": []}, "target is empty"),
        ({"target": normal(3, 2), "criterion": tal.DOptimal()}, "no use for target"),
        ({"criterion": tal.AOptimal(), "width": 4}, "about single parameters"),
        ({"parameters": "head"}, "parameters names 'head'"),
        ({"parameters": []}, "no trainable parameters"),
    ],
)
@pytest.mark.parametrize("width", [None, 8])
def test_bad_requests_are_refused(options, message, width):
    model = tal.Model(perceptron(2, 3, 1), tal.Gaussian())
    with pytest.raises(ValueError, match=message):
        select(model, **{"pool": normal(20, 2), "n": 3, "width": width} | options)


@pytest.mark.parametrize("width", [None, 8])
def test_nothing_falls_back_to_random(width):
    pool = normal(20, 2).abs()
    deaf = Wired(lambda m, x: 0 * m.body(x), body=perceptron(2, 3, 1))
    with pytest.raises(ValueError, match="No row of the pool gains anything"):
        select(tal.Model(deaf, tal.Gaussian()), pool, 3, width=width)
    pool[13] = -1
    rooted = Wired(lambda m, x: m.body(x.sqrt()), body=perceptron(2, 3, 1))
    with pytest.raises(ValueError, match="gradient on pool holds nan in row 13"):
        select(tal.Model(rooted, tal.Gaussian()), pool, 3, width=width)


def test_a_request_past_the_free_memory_is_refused_before_the_pool_is_run(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 10**9)
    seen = []
    module = Wired(lambda m, x: seen.append(len(x)) or m.body(x), body=perceptron(2, 64, 64, 1))
    with pytest.raises(MemoryError, match=r"1,000,000 rows.* 2.8 GB.* 1.0 GB are free"):
        select(tal.Model(module, tal.Gaussian()), torch.zeros(10**6, 2), 5)
    assert len(seen) < 30


def test_torchs_precision_settings_are_never_touched():
    def forward(module, x):
        with torch.backends.cudnn.flags(enabled=False):  # raises if the two interfaces are mixed
            return module.body(x)

    kinds = torch.backends.cudnn.conv, torch.backends.mkldnn.matmul
    module, seen = perceptron(4, 6, 1), set()
    module.register_forward_pre_hook(lambda *_: seen.add(tuple(k.fp32_precision for k in kinds)))
    module(normal(1, 4))
    select(tal.Model(module, tal.Gaussian()), normal(20, 4), 2, width=8)
    assert len(seen) == 1
    select(tal.Model(Wired(forward, body=module), tal.Gaussian()), normal(20, 4), 2, width=8)


@pytest.mark.parametrize(
    ("degree", "low", "span"), [(1, 1.7e9, 3e6), (2, 293, 20), (2, 1990, 35), (3, 1990, 35)]
)
@pytest.mark.parametrize("count", [1, 20])
def test_a_curves_picks_do_not_depend_on_the_inputs_offset(degree, low, span, count):
    model, unit = tal.Model(tal.Polynomial(degree), tal.Gaussian()), normal(500).double().sigmoid()
    plain, shifted = (select(model, x, count) for x in (unit, low + span * unit))
    assert shifted.indices.equal(plain.indices)
    torch.testing.assert_close(shifted.gains, plain.gains, rtol=1e-5, atol=0)


@pytest.mark.parametrize(("degree", "low", "span"), [(2, 1.7e9, 600), (3, 2460000, 20)])
def test_an_offset_that_hides_a_parameter_is_refused(degree, low, span):
    rows = low + span * torch.linspace(0, 1, 40, dtype=torch.float64)
    with pytest.raises(tal.OffsetError, match="Subtract a constant"):
        select(tal.Model(tal.Polynomial(degree), tal.Gaussian(0.1)), rows, 3)


def test_a_pool_outside_a_curves_domain_is_refused():
    with pytest.raises(ValueError, match="-4"):
        select(tal.Model(tal.MichaelisMenten(Vm=1, K=1), tal.Gaussian(1)), [-4, 1, 2, 3], 2)


@pytest.mark.parametrize("hidden", [4, 400])
def test_a_network_that_ends_in_a_softmax_is_refused(hidden):
    network = nn.Sequential(nn.Linear(5, hidden), nn.ReLU(), nn.Linear(hidden, 3), nn.Softmax(1))
    with pytest.raises(ValueError, match="leave the softmax out"):
        tal.select(tal.Model(network, tal.Categorical()), torch.randn(50, 5), 4)
