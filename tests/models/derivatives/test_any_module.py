"""Every kind of module gets the Jacobian that finite differences give, or a refusal."""

import copy
import math
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchal as tal
from torchal.models.derivatives.function import ModuleFunction


class Custom(nn.Module):
    """A forward, `function(self, x)`, with scalar parameters a and b and any other attributes."""

    def __init__(self, function, a=0.7, b=1.3, **attributes):
        super().__init__()
        self.function = function
        self.a, self.b = (nn.Parameter(torch.tensor(value)) for value in (a, b))
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


class OldStyleSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.save_for_backward(value)
        return value**2

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy((2 * ctx.saved_tensors[0] * gradient).detach().numpy())


def odeint(*arguments, **options):
    return pytest.importorskip("torchdiffeq").odeint(*arguments, **options)


def odeint_adjoint(*arguments, **options):
    return pytest.importorskip("torchdiffeq").odeint_adjoint(*arguments, **options)


def seeded(build):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return build()


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


def convolution():
    norm = nn.BatchNorm2d(2)
    norm.running_mean += 0.3
    layers = [nn.Conv2d(1, 2, 3), norm, nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout(0.5)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 3))


def recurrent(kind):
    return Custom(lambda m, x: m.a * m.cell(x)[0][:, -1] + m.b, cell=kind(2, 2, batch_first=True))


def attention():
    layer = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.3, batch_first=True)
    return Custom(lambda m, x: m.a * m.layer(x)[:, 0, :2] + m.b, layer=layer)


def frozen_attention():
    module = attention()
    module.layer.requires_grad_(False)
    return module


def tied_and_reused():
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), first)


def listed():
    module = Custom(lambda m, x: m.kept[0] * torch.sin(m.b * x[:, 0]) + m.a**2)
    module.kept = [module.a]
    return module


def listed_layer():
    module = Custom(lambda m, x: m.a * m.steps[0](x) + m.b, layer=nn.Linear(2, 2))
    module.steps = [module.layer]
    return module


def partly_frozen():
    network = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
    network[0].weight.requires_grad_(False)
    return network


def remembering():
    def forward(module, x):
        module.last = module.a * torch.tanh(module.b * x)
        return module.last

    module = Custom(forward)
    module(torch.ones(2, 1))
    return module


def filled(module, x):
    output = x.new_zeros(len(x))
    positive = x[:, 0] > 0
    output[positive] = module.a * x[positive, 0].sqrt()
    output[~positive] = module.b**2 * x[~positive, 0]
    return output


def growth(module, x, solve=odeint, **options):
    """Logistic growth from 0.1, with each row's time rescaled to the unit interval."""
    time = x[:, 0].abs()
    ends = time.new_tensor([0.0, 1.0])

    def rate(_, size):
        return time * module.a * size * (1 - size / module.b)

    return solve(rate, torch.full_like(time, 0.1), ends, **options)[-1]


SUPPORTED = {
    "convolution": (convolution, (1, 6, 6), "vmap"),
    "lstm": (lambda: recurrent(nn.LSTM), (3, 2), "vmap"),
    "gru": (lambda: recurrent(nn.GRU), (3, 2), "vmap"),
    "attention": (attention, (3, 4), "vmap"),
    "frozen attention": (frozen_attention, (3, 4), "vmap"),
    "tied and reused": (tied_and_reused, (2,), "unrolled"),
    "partly frozen": (partly_frozen, (2,), "unrolled"),
    "parameter in a list": (listed, (1,), "unrolled"),
    "layer in a list": (listed_layer, (2,), "unrolled"),
    "remembers its output": (remembering, (1,), "unrolled"),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), (2,), None),
    "boolean mask": (lambda: Custom(filled), (1,), "loop"),
    "branch for each row": (
        lambda: Custom(lambda m, x: torch.stack([m.a * r if r > 0 else m.b * r**2 for r in x])),
        (1,),
        "loop",
    ),
    "branch on one row": (lambda: Custom(lambda m, x: m.a * x if x > 0 else m.b**x), (1,), "loop"),
    "branch outside torch": (
        lambda: Custom(lambda m, x: torch.stack([m.a if r > 0 else m.b for (r,) in x.tolist()])),
        (1,),
        "loop",
    ),
    "old-style function": (
        lambda: Custom(lambda m, x: OldStyleSquare.apply(m.a * x + m.b)),
        (1,),
        "loop",
    ),
    "checkpoint": (
        lambda: Custom(
            lambda m, x: checkpoint(lambda x: (m.a * x).sin() * m.b, x, use_reentrant=False)
        ),
        (1,),
        None,
    ),
    "writes to its input": (lambda: Custom(lambda m, x: m.a * x.add_(1) + m.b), (1,), "unrolled"),
    "solver": (lambda: Custom(lambda m, x: growth(m, x, rtol=1e-9, atol=1e-11)), (1,), "loop"),
}


def differences(module, x, step=1e-6):
    """Outputs and central differences, one row at a time, with the module's own parameters."""
    for part in module.modules():
        vars(part).pop("last", None)
    module = copy.deepcopy(module).double().eval()

    def outputs():
        return torch.cat([module(row.clone()).reshape(1, -1) for row in x.split(1)])

    columns = []
    with torch.no_grad():
        for parameter in module.parameters():
            for entry in parameter.view(-1) if parameter.requires_grad else ():
                entry += step
                right = outputs()
                entry -= 2 * step
                columns.append((right - outputs()) / (2 * step))
                entry += step
        return outputs(), torch.stack(columns, dim=-1)


def bind(module, x):
    return ModuleFunction(module, x)


def information(module, x):
    return tal.fisher(tal.Model(module, tal.Gaussian(sd=1.0)), x)


def gram(jacobian):
    return torch.einsum("ncp,ncq->pq", jacobian, jacobian) / len(jacobian)


@pytest.mark.parametrize("kind", SUPPORTED)
def test_derivatives_match_finite_differences(kind):
    build, shape, way = SUPPORTED[kind]
    x = draw(5, *shape)
    function = bind(seeded(build), x)
    theta = torch.stack([function.start, 1.1 * function.start])
    outputs, jacobian = function.jacobian(theta, x[None])
    for replicate, module in enumerate([seeded(build), function.module_at(theta[1])]):
        expected = differences(module, x)
        torch.testing.assert_close(outputs[replicate], expected[0])
        torch.testing.assert_close(jacobian[replicate], expected[1], rtol=1e-5, atol=1e-6)
    assert way in (None, function.derivatives.way)

    vector = draw(*outputs.shape)
    product = torch.einsum("rncp,rnc->rp", jacobian, vector)
    for count in (1, 2):
        torch.testing.assert_close(function.outputs(theta[:count], x[None]), outputs[:count])
        backward = function.pullback(theta[:count], x[None])[1]
        torch.testing.assert_close(backward(vector[:count]), product[:count], rtol=1e-6, atol=1e-7)
    leaf = theta[1].clone().requires_grad_()
    (function.call(leaf, x) * vector[1]).sum().backward()
    torch.testing.assert_close(leaf.grad, product[1], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("kind", SUPPORTED)
def test_the_module_and_global_state_are_untouched(kind):
    build, shape, _ = SUPPORTED[kind]
    module, x = seeded(build), draw(5, *shape)
    list(module.modules())[-1].eval()  # a mix of modes must come back as it was
    modes = [part.training for part in module.modules()]
    parameters = list(module.named_parameters(remove_duplicate=False))
    values, random_state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    information(module, x)
    assert [part.training for part in module.modules()] == modes
    after = dict(module.named_parameters(remove_duplicate=False))
    assert all(
        after[name] is parameter and parameter.grad is None for name, parameter in parameters
    )
    torch.testing.assert_close(module.state_dict(), values, rtol=0, atol=0)
    assert torch.get_rng_state().equal(random_state)
    assert torch.get_default_dtype() == torch.float32
    assert torch.backends.mha.get_fastpath_enabled()
    assert x.equal(draw(5, *shape))


@pytest.mark.parametrize("kind", ["convolution", "gru", "tied and reused", "boolean mask"])
@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta")]
)
def test_the_callers_context_changes_nothing(kind, context):
    build, shape, _ = SUPPORTED[kind]
    module, x = seeded(build), draw(5, *shape)
    with context():
        found = information(module, x)
    torch.testing.assert_close(found, information(module, x))


@pytest.mark.parametrize("adjoint", [False, True])
def test_an_ode_at_default_tolerances_has_the_information_of_its_solution(adjoint):
    def solved(module, x):
        options = {"solve": odeint_adjoint, "adjoint_params": (module.a, module.b)}
        return growth(module, x, **(options if adjoint else {}))

    exact = Custom(lambda m, x: m.b / (1 + (m.b / 0.1 - 1) * torch.exp(-m.a * x[:, 0])))
    x = torch.linspace(0, 8, 9)
    torch.testing.assert_close(
        information(Custom(solved), x), information(exact, x), rtol=1e-4, atol=0
    )


def test_an_ode_solved_once_through_all_the_times_can_be_fitted():
    def decay(module, x):
        times, place = torch.cat([x.new_zeros(1), x[:, 0]]).unique(return_inverse=True)
        return odeint(lambda _, y: -module.a * y, module.b, times)[place[1:]]

    x = np.array([3.0, 0.0, 0.5, 1.0, 1.0, 2.0])
    fit = tal.fit(tal.Model(Custom(decay), tal.Gaussian(0.1)), x, 2 * np.exp(-0.4 * x), restarts=0)
    assert [float(value) for value in fit.parameters.values()] == pytest.approx([0.4, 2], rel=1e-5)


def test_a_forward_that_gives_up_at_trial_parameters_is_nan_there():
    def forward(module, x):
        return torch.linalg.cholesky(module.a.view(1, 1))[0] * x if module.b > 0 else None

    function = bind(Custom(forward), draw(4, 1))
    outputs, _ = function.jacobian(torch.stack([function.start, -function.start]), draw(1, 4, 1))
    assert outputs[0].isfinite().all()
    assert outputs[1].isnan().all()


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.a * (x @ m.matrix) + m.b,
        lambda m, x: m.a * (x @ m.kept["matrix"]) + m.b,
        lambda m, x: m.a * (x.float() @ m.matrix) + m.b,
        lambda m, x: m.a * (x.to(torch.float32) @ torch.eye(2)) + m.b,
    ],
)
def test_float32_inside_the_module_is_widened(forward):
    module = Custom(forward, matrix=torch.eye(2), kept={"matrix": torch.eye(2)})
    x = draw(6, 2)
    expected = gram(torch.stack([x, torch.ones_like(x)], dim=-1))
    torch.testing.assert_close(information(module, x), expected, rtol=1e-14, atol=0)
    assert module.matrix.dtype == torch.float32


def test_a_recurrent_layer_may_make_its_own_float32_state():
    plain = seeded(lambda: recurrent(nn.GRU))
    explicit = copy.deepcopy(plain)
    explicit.function = lambda m, x: m.a * m.cell(x, torch.zeros(1, len(x), 2))[0][:, -1] + m.b
    torch.testing.assert_close(
        information(explicit, draw(4, 3, 2)), information(plain, draw(4, 3, 2))
    )


def test_a_forward_that_squeezes_away_a_single_row():
    module = Custom(lambda m, x: torch.stack([m.a * x.squeeze(), m.b * x.squeeze()], dim=1))
    x = draw(5, 1)
    torch.testing.assert_close(information(module, x), x.square().mean() * torch.eye(2).double())


def test_embeddings_get_integers():
    module = seeded(lambda: nn.Sequential(nn.Embedding(3, 1), nn.Flatten()))
    shares = torch.tensor([0.25, 0, 0.75], dtype=torch.float64)
    torch.testing.assert_close(information(module, [0, 2, 2, 2]), shares.diag())
    with pytest.raises(ValueError, match=r"whole numbers, but an input is 1\.5"):
        bind(module, torch.ones(2, 1).double()).outputs(draw(1, 3), torch.full((1, 1, 1), 1.5))
    with pytest.raises(ValueError, match="out of range"):
        information(module, [0, 3])


@pytest.mark.parametrize("option", [{}, {"sparse": True}, {"scale_grad_by_freq": True}])
def test_an_embeddings_padding_stays_put(option):
    module = seeded(
        lambda: nn.Sequential(nn.Embedding(3, 1, padding_idx=0, **option), nn.Flatten())
    )
    assert information(module, [0, 1, 2, 2]).diag().tolist() == [0, 0.25, 0.5]
    function = bind(module, torch.ones(2, 1).double())
    assert function.call(function.start + 1, torch.zeros(1, 1).double()) == 0
    assert function.scatter(draw(3))[0] == function.module_at(draw(3))[0].weight[0] == 0


@pytest.mark.parametrize(
    ("forward", "unit"),
    [
        (lambda m, x: m.a * (1 - torch.exp(-m.b * x)), 1e-14),
        (lambda m, x: m.a * (m.b * x).sin(), 1e9),
    ],
)
def test_useless_finite_differences_are_not_taken_for_faults(forward, unit):
    assert information(Custom(forward), unit * draw(5, 1))[1, 1] > 0


def test_kinks_are_not_taken_for_faults():
    at_kinks = Custom(lambda m, x: torch.relu(m.a * x) + (m.b * x).abs(), a=0.0, b=0.0)
    assert information(at_kinks, [-1.0, 0.0, 1.0]).isfinite().all()
    layers = seeded(lambda: [nn.Linear(4, 120), nn.Linear(120, 120), nn.Linear(120, 2)])
    wide = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])
    assert not bind(wide, draw(50, 4)).is_linear


def test_a_nan_gradient_names_its_row_and_stays_there():
    hill = Custom(lambda m, x: 1 / (1 + (x / m.b) ** m.a))
    branching = Custom(lambda m, x: hill.function(m, x) if (x >= 0).all() else None)
    x = torch.tensor([1.0, 2, 0, 3, 4, 5], dtype=torch.float64)[:, None]
    for module in (hill, branching):
        with pytest.raises(ValueError, match=r"gradient is NaN in row 2.*dose 0"):
            information(module, x)
        function = bind(module, x)
        jacobian = function.jacobian(function.start[None], x[None])[1][0, :, 0]
        assert jacobian.isfinite().all(1).tolist() == [True, True, False, True, True, True]


def test_threads_may_share_a_snapshot():
    x = draw(4, 3, 2)
    function = bind(seeded(lambda: recurrent(nn.GRU)), x)
    theta = draw(16, len(function.start))
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda row: function.call(row, x), theta))
    torch.testing.assert_close(torch.stack(found), function.outputs(theta, x[None]))


def test_a_snapshot_can_be_pickled_after_use():
    x = draw(4, 1).abs()
    function = bind(tal.FourParameterLogistic(), x)
    expected = function.jacobian(function.start[None], x[None])
    restored = pickle.loads(pickle.dumps(function))
    torch.testing.assert_close(restored.jacobian(restored.start[None], x[None]), expected)


def test_linearity():
    x = draw(6, 1)
    assert bind(tal.Polynomial(2), x).is_linear
    assert bind(nn.Linear(700, 2), draw(3, 700)).is_linear
    assert not bind(Custom(lambda m, x: m.a * m.b * x), x).is_linear
    assert not bind(Custom(lambda m, x: m.a.abs() * x + m.b.abs()), x).is_linear


def test_a_small_model_does_not_import_the_compiler():
    program = (
        "import sys, torchal as tal;"
        "tal.fisher(tal.Model(tal.FourParameterLogistic(), tal.Gaussian()), [0, 1, 2]);"
        "sys.exit('torch._dynamo' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


@pytest.mark.parametrize("kind", SUPPORTED)
def test_a_device_agrees_with_the_cpu(kind, device):
    if kind == "old-style function":
        pytest.skip("its backward pass goes through NumPy")
    build, shape, _ = SUPPORTED[kind]
    module, x = seeded(build), draw(5, *shape)
    expected = information(module, x)
    torch.testing.assert_close(
        information(module.to(device), x).cpu(), expected, rtol=1e-6, atol=1e-8
    )


@pytest.mark.parametrize("size", [3e-14, 1e-13, 5e-13, 1e-11, 1e-9])
@pytest.mark.parametrize("remainder", [lambda z: z.exp() - 1 - z, lambda z: (1 + z).log() - z])
def test_terms_that_cancel_are_not_taken_for_a_hidden_gradient(size, remainder):
    module = Custom(lambda m, x: remainder(m.a * x) + 0 * m.b, a=size)
    assert information(module, torch.linspace(0, 1, 20)[:, None]).isfinite().all()


def test_parameters_that_the_forward_rejects_cost_only_their_own_replicate():
    x = draw(5, 1)
    function = bind(
        Custom(lambda m, x: torch.distributions.Normal(m.a, m.b, True).cdf(x), b=1.0), x
    )
    theta = torch.tensor([[0.5, 2.0], [0.5, -2.0]], dtype=torch.float64)
    outputs, jacobian = function.jacobian(theta, x[None])
    normal = torch.distributions.Normal(*theta[0])
    torch.testing.assert_close(jacobian[0, :, :, 0], -normal.log_prob(x).exp())
    for found in (outputs, function.outputs(theta, x[None]), function.pullback(theta, x[None])[0]):
        torch.testing.assert_close(found[0], normal.cdf(x))
        assert found[1].isnan().all()


def test_a_start_of_nan_is_named():
    with pytest.raises(ValueError, match="parameter b starts at NaN"):
        information(Custom(lambda m, x: m.a * x + m.b, b=math.nan), draw(5, 1))


def test_a_module_that_needs_torch_func_is_fitted():
    class Shares(nn.Module):  # a softmax cannot be unrolled
        def __init__(self):
            super().__init__()
            self.slopes = nn.Parameter(torch.tensor([1.0, -1.0]))

        def forward(self, x):
            return torch.cat([x * self.slopes, 0 * x], 1).softmax(1)[:, 0]

    x = torch.linspace(-2, 2, 20, dtype=torch.float64)
    y = (2 * x).exp() / ((2 * x).exp() + (-0.5 * x).exp() + 1)
    fit = tal.fit(tal.Model(Shares(), tal.Gaussian(sd=0.1)), x, y, restarts=0)
    assert fit.parameters["slopes"].tolist() == pytest.approx([2, -0.5])
