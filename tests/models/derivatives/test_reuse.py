"""A repeated call reuses its checked copy, and gives what a first call would after any edit."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import torchal as tal
from tests.models.derivatives.test_any_module import draw
from torchal.models.derivatives import reuse, snapshot
from torchal.models.model import BoundModel

X = torch.linspace(0.1, 2, 40, dtype=torch.float64)[:, None]
OUTSIDE = {}


class Steeper(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda value: value.clone())
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, slope: slope * OUTSIDE["slope"])


class Decay(nn.Module):
    shared = 1.0

    def __init__(self):
        super().__init__()
        self.rate = nn.Parameter(torch.tensor(0.5, dtype=torch.float64))
        self.head, self.squash = nn.Linear(1, 1).double(), nn.Tanh()
        self.register_buffer("shift", torch.tensor(0.2, dtype=torch.float64))
        self.power, self.options, self.array = 1.0, {"gains": [1.0]}, np.ones(1)

    def forward(self, x):
        x = x * self.options["gains"][0] * float(self.array[0]) * self.shared + self.shift
        x = torch.where((x - 1.3).abs() < OUTSIDE["gap"], 0.0, x) * OUTSIDE["tensor"]
        x = x - x.mean() if OUTSIDE["centred"] else x
        return self.head(OUTSIDE["function"](self.squash(x) ** self.power * -self.rate))


@pytest.fixture(autouse=True)
def afresh():
    reuse._kept.clear()
    OUTSIDE.update(gap=0.0, tensor=torch.ones(1), centred=False, function=torch.exp, slope=1.0)
    yield
    Decay.shared = 1.0


@pytest.fixture
def copies(monkeypatch):
    made, copy = [], snapshot.private_copy
    monkeypatch.setattr(snapshot, "private_copy", lambda *args: made.append(1) or copy(*args))
    return made


def information(module, x=X, **options):
    return tal.fisher(tal.Model(module, tal.Gaussian(1), **options), x)


def by_autograd(module):
    free = [p for p in module.parameters() if p.requires_grad]
    rows = [torch.autograd.grad(y, free, retain_graph=True) for y in module(X).flatten()]
    jacobian = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
    return jacobian.T @ jacobian / len(X)


def wide():
    return nn.Sequential(nn.Linear(1, 700), nn.Tanh()).requires_grad_(False).append(nn.PReLU())


@pytest.mark.parametrize("build", [Decay, tal.Emax, wide])
def test_an_unchanged_module_is_copied_once_whatever_the_rows(build, copies):
    module = build()
    found = [information(module, x) for x in (X, X, 2 * X, X)]
    assert len(copies) == 1
    reuse._kept.clear()
    assert found[2].equal(information(module, 2 * X))
    assert found[0].equal(found[3])


def test_a_formula_that_is_typed_again_is_the_same(copies):
    for start in (1, 1, 2):
        found = information(tal.Formula("exp(a*x)", {"a": start}))
        assert found.item() == pytest.approx((X * (start * X).exp()).square().mean().item())
    assert len(copies) == 2


EDITS = {
    "through .data": lambda m: m.rate.data.mul_(2),
    "through NumPy": lambda m: m.rate.detach().numpy().fill(3),
    "a buffer": lambda m: m.shift.data.add_(1),
    "an attribute": lambda m: setattr(m, "power", 2.0),
    "a nested list": lambda m: m.options["gains"].insert(0, 3.0),
    "an array": lambda m: m.array.fill(2),
    "requires_grad": lambda m: m.rate.requires_grad_(False),
    "a submodule": lambda m: setattr(m, "squash", nn.Sigmoid()),
    "a hook": lambda m: m.head.register_forward_hook(lambda _, x, y: 2 * y),
    "the class": lambda m: setattr(Decay, "shared", 2.0),
    "a global tensor": lambda m: OUTSIDE["tensor"].data.mul_(2),
    "a global function": lambda m: OUTSIDE.update(function=torch.cos),
    "a global that no probed row feels": lambda m: OUTSIDE.update(gap=0.03),
}


@pytest.mark.parametrize("edit", EDITS)
def test_any_edit_is_seen(edit):
    module = Decay()
    before = information(module)
    EDITS[edit](module)
    after = information(module)
    torch.testing.assert_close(after, by_autograd(module))
    assert not after.equal(before)


@pytest.mark.parametrize("way", ["forward", "hook", "subclass"])
def test_a_closure_around_a_formula_is_seen(way):
    gain = 1.0

    class Scaled(tal.Formula):
        def forward(self, x):
            return gain * super().forward(x)

    module = (Scaled if way == "subclass" else tal.Formula)("exp(a*x)", {"a": 1})
    options = {"forward": lambda m, x: gain * m(x)} if way == "forward" else {}
    if way == "hook":
        module.register_forward_hook(lambda _, x, y: gain * y)
    before = information(module, **options)
    gain = 3.0
    torch.testing.assert_close(information(module, **options), 9 * before)


def test_an_edit_to_every_formula_is_seen(monkeypatch):
    module, forward = tal.Formula("exp(a*x)", {"a": 1}), tal.Formula.forward
    before = information(module)
    with nn.modules.module.register_module_forward_hook(lambda _, x, y: 3 * y):
        torch.testing.assert_close(information(module), 9 * before)
    assert information(module).equal(before)
    monkeypatch.setattr(tal.Formula, "forward", lambda self, x: 2 * forward(self, x))
    torch.testing.assert_close(information(module), 4 * before)


def test_training_mode_changes_nothing():
    module = nn.Sequential(nn.Linear(1, 2), nn.Dropout(), nn.BatchNorm1d(2)).double()
    first = information(module.train())
    assert information(module.eval()).equal(first)
    module.train()(X)  # which moves the running statistics
    assert not information(module).equal(first)


@pytest.mark.parametrize(
    ("change", "fault"), [({"centred": True}, "mixes rows"), ({"slope": 2.0}, "finite differences")]
)
def test_a_fault_that_a_global_switches_on_is_refused(change, fault):
    module = Decay()
    OUTSIDE["function"] = lambda z: Steeper.apply(z).exp()
    information(module)
    OUTSIDE.update(change)
    with pytest.raises(tal.ModuleError, match=fault):
        information(module)


@pytest.mark.parametrize(
    ("forward", "fault"),
    [
        (lambda m, x: m(torch.where((x > 5).sum() > 0, x / 10, x)), "mixes rows"),
        (lambda m, x: torch.where(x > 5, m(x).detach(), m(x)), "finite differences"),
    ],
)
def test_a_fault_that_only_new_rows_show_is_refused(forward, fault):
    module = nn.Linear(1, 1)
    information(module, forward=forward)
    with pytest.raises(tal.ModuleError, match=fault):
        information(module, 5 * X, forward=forward)


def test_editing_a_result_changes_no_later_call():
    model = tal.Model(tal.Formula("a*x", {"a": 2}), tal.Gaussian(1))
    tal.fit(model, X, 3 * X).starts.fill_(9)
    assert BoundModel(model, X).start.item() == 2


def test_a_pickle_holds_no_rows_of_an_earlier_call():
    model, secret = tal.Model(tal.Emax(), tal.Gaussian(1)), draw(5, 1).abs()
    assert secret.numpy().tobytes() in pickle.dumps(BoundModel(model, secret))
    pickled = pickle.dumps(BoundModel(model, X[:5]))
    assert secret.numpy().tobytes() not in pickled
    assert pickle.loads(pickled).derivatives.way == "unrolled"


@pytest.mark.parametrize("captured", [False, True])
def test_no_module_is_kept_alive(captured):
    def use():
        module = Decay()
        if captured:
            module.register_forward_hook(lambda _, x, y: y * module.power)
        information(module)
        return weakref.ref(module)

    reference = use()
    gc.collect()
    assert reference() is None


def test_threads_share_copies_without_mixing_them_up(monkeypatch):
    monkeypatch.setattr(reuse, "_KEPT", 2)
    modules = [Decay() for _ in range(3)]
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(information, modules * 4))
    torch.testing.assert_close(found, [by_autograd(module) for module in modules] * 4)
    assert len(reuse._kept) == 2
