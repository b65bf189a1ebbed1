"""Fits and pools refuse the same modules, wherever the parameters start, and no others."""

import math
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import torchal as tal
from tests.models.derivatives.test_any_module import Custom, bind, draw, information, seeded


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value.sin()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def captured():
    module = Custom(None)
    module.function = lambda m, x: module.a * x + m.b
    return module


def derived():
    module = Custom(lambda m, x: m.scale * x + m.b)
    module.scale = module.a.exp()
    return module


def counting(module, x):
    module.calls.append(None)
    module.total += 1
    return module.a * x + module.b * module.total


def with_counter():
    module = Custom(counting, calls=[])
    module.register_buffer("total", torch.zeros(()))
    return module


def detached_layer():
    layers = nn.ModuleList([nn.Linear(1, 40), nn.Linear(40, 1)])
    return Custom(lambda m, x: m.layers[1](m.layers[0](x).detach().tanh()), layers=layers)


def batch_statistics():
    return nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1, track_running_stats=False))


REFUSED = {
    "math.exp": (lambda m, x: math.exp(m.a) * x + m.b, "in a disagrees with finite differences"),
    "half a path": (lambda m, x: m.b * x + m.b.item() + m.a, "in b disagrees"),
    "detach": (lambda m, x: m.a.detach() * x + m.b, "in a disagrees"),
    "small lost path": (lambda m, x: 1e-6 * m.a.detach() * x + m.b * x, "in a disagrees"),
    "torch.tensor": (lambda m, x: torch.tensor([m.a, m.b]).sum() * x, "in a, b disagrees"),
    "numpy": (lambda m, x: torch.from_numpy(np.exp((m.a * x).numpy())), "cannot be differentiated"),
    "max": (lambda m, x: m.a * x / x.max() + m.b, "mixes rows"),
    "mean": (lambda m, x: m.a * (x - x.mean()) + m.b, "mixes rows"),
    "cumsum": (lambda m, x: m.a * x.cumsum(0) + m.b, "mixes rows"),
    "length": (lambda m, x: m.a * x / len(x) + m.b, "mixes rows"),
    "batch branch": (lambda m, x: m.a * x if x.sum() > 0 else m.b * x, "mixes rows"),
    "overwritten": (lambda m, x: (m.a * x).exp().add_(m.b), "cannot be differentiated"),
    "wrong backward": (lambda m, x: Doubled.apply(m.a * x) + m.b, "in a disagrees"),
    "no_grad": (lambda m, x: torch.no_grad()(torch.exp)(m.a) * x + m.b, "in a disagrees"),
    "data": (lambda m, x: m.a.data * x + m.b, "in a disagrees"),
    "noise": (lambda m, x: m.a * x + m.b * torch.randn_like(x), "is random"),
    "rare dropout": (lambda m, x: functional.dropout(m.a * x, 1e-9) + m.b, "is random"),
    "numpy noise": (lambda m, x: m.a * x + np.random.default_rng().normal(), "is random"),
    "broadcast": (lambda m, x: m.a * x - m.b * x[:, 0], r"broadcast to \(n, n\)"),
    "tuple": (lambda m, x: (m.a * x, m.b * x), "returned tuple"),
    "classes": (lambda m, x: (m.a * x).argmax(1), "returned torch.int64"),
    "one number": (lambda m, x: (m.a * x).sum(), r"shape \(\)"),
    "wrong width": (lambda m, x: m.a * x[:, 1], "failed on inputs of shape"),
}
REFUSED_MODULES = {
    "captured": (captured, "captured by a lambda"),
    "derived": (derived, "computed in __init__"),
    "unregistered": (
        lambda: Custom(lambda m, x: m.kept[0] * x + m.a, kept=[nn.Parameter(torch.ones(()))]),
        "plain list",
    ),
    "counter": (with_counter, "keeps state"),
    "detached layer": (detached_layer, "layers.0.weight, layers.0.bias disagrees"),
    "batch statistics": (batch_statistics, "mixes rows"),
    "hidden by zeros": (lambda: Custom(REFUSED["max"][0], a=0.0, b=0.0), "mixes rows"),
    "locked": (lambda: Custom(lambda m, x: m.a * x, lock=threading.Lock()), "cannot be copied"),
    "all frozen": (lambda: nn.Linear(1, 1).requires_grad_(False), "no trainable parameters"),
    "lazy": (lambda: nn.LazyLinear(1), "run the module once"),
} | {kind: (lambda f=f: Custom(f), message) for kind, (f, message) in REFUSED.items()}


def sketched(module, x, width=1):
    return tal.select(tal.Model(module, tal.Gaussian()), x, 2, width=width)


@pytest.mark.parametrize("kind", REFUSED_MODULES)
@pytest.mark.parametrize("use", [information, sketched])
def test_refusals_give_the_cause(kind, use):
    build, message = REFUSED_MODULES[kind]
    module, state = seeded(build), torch.get_rng_state()
    with pytest.raises(tal.ModuleError, match=message):
        use(module, draw(30, 1))
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("use", [information, sketched])
def test_a_bare_squeeze_is_accepted(use):
    use(Custom(lambda m, x: (m.a * x + m.b).squeeze()[:, None]), draw(30, 1))


def centred(module, x):
    return module.a * x[:, 0] + module.b * (x[:, 1] - x[:, 1].mean())


HIDDEN_MIXING = {
    "behind a zero": (centred, 1.0, 0.0),
    "behind a small start": (centred, 1e6, 1e-12),
    "behind a branch": (lambda m, x: centred(m, x) if x.isfinite().all() else None, 1.0, 0.0),
    "behind a shut gate": (lambda m, x: m.a * x[:, 0] + m.b.relu() * x[:, 1].max(), 1.0, -1.0),
    "dwarfed": (lambda m, x: m.a * x[:, 0] + m.b + x[:, 1].mean(), 1e9, 0.0),
    "on a high plateau": (lambda m, x: 1e9 + centred(m, x), 1.0, 1.0),
}


@pytest.mark.parametrize("kind", HIDDEN_MIXING)
def test_mixing_is_found_wherever_the_parameters_start(kind):
    function, a, b = HIDDEN_MIXING[kind]
    with pytest.raises(tal.ModuleError, match="mixes rows"):
        information(Custom(function, a, b), draw(60, 2) * torch.tensor([100.0, 1.0]))


@pytest.mark.parametrize(("a", "b", "level"), [(0.0, 0.0, 1e6), (1.0, 1e-12, 0), (1.0, 1.0, 1e9)])
def test_a_hidden_gradient_is_found_wherever_the_parameters_start(a, b, level):
    module = Custom(lambda m, x: level + m.a * x * math.exp(m.b), a, b)
    with pytest.raises(tal.ModuleError, match="in b disagrees"):
        information(module, draw(30, 1).abs())


@pytest.mark.parametrize("activation", [nn.Tanh, nn.Sigmoid, nn.ReLU, nn.SiLU, nn.Hardtanh])
@pytest.mark.parametrize("hidden", [1, 3, 32, 4000])
def test_a_saturated_network_is_neither_refused_nor_taken_for_linear(activation, hidden):
    layers = seeded(lambda: (nn.Linear(2, hidden), activation(), nn.Linear(hidden, 1)))
    x = 1e5 + 1e3 * draw(20, 2)
    assert not bind(nn.Sequential(*layers), x).is_linear
    assert sketched(nn.Sequential(*layers), x, width=4).derivatives.way != "loop"


def test_a_network_that_is_dead_far_and_wide_is_not_linear():
    module = Custom(lambda m, x: m.a * torch.relu(x + m.b - 1e6))
    assert not bind(module, draw(9, 1)).is_linear


def test_a_curve_on_a_flat_start_is_not_linear():
    peak = tal.Formula("c*x + a*exp(-(x - m)^2)", {"c": 1, "a": 1, "m": 1})
    assert not bind(peak, 500 + draw(9, 1)).is_linear
