"""Designs are computed on the model's device, whatever the default is."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import torchal as tal
from experiments.benchmarks.quadratics import Quadratic


def designs(model):
    box = tal.Box([0, 0], 1, constraint=lambda x: x[:, 0] + x[:, 1] <= 1.5)
    grid = tal.Grid({"a": tal.Stepped(0, 1, 0.25), "b": ["u", "v"]})
    quantity = tal.COptimal(lambda p: p["bias"] / p["weight"][0, 0])
    priced = {"cost": lambda x: 1 + x[:, 0], "budget": 9, "effort": 0.1}
    robust = {"over": {"bias": (-1, 1)}, "given": [[0, 0]], "effort": 0.1}
    return [
        tal.optimal_design(model, box, tal.IOptimal(), tolerance=1e-6),
        tal.optimal_design(model, tal.Bins([0, 0], 1, 3), tal.AOptimal()),
        tal.optimal_design(model, tal.Simplex(2), tal.DOptimal()),
        tal.optimal_design(model, grid, quantity),
        tal.exact_design(model, box, tal.DOptimal("weight"), **priced),
        tal.exact_design(model, grid, tal.AOptimal(), 5, distinct=4, **robust),
        tal.exact_design(model, grid, n=6, groups=3, shared="a", effort=0.05),
        tal.exact_design(replace(model, random={"bias": 1}), grid, n=6, groups=2, effort=0.02),
        tal.exact_design(replace(model, likelihood=tal.Gaussian(1)), tal.Box([0, 0], 1), n=4),
        tal.optimal_design(model, tal.Box([0, 0], 1, equality=lambda x: x.sum(1) - 0.8)),
        tal.score(model, [[0, 0], [1, 0], [0, 1]], grid),
    ]


def logistic():
    module = nn.Linear(2, 1)
    module.load_state_dict({"weight": torch.tensor([[1.0, -2.0]]), "bias": torch.tensor([0.5])})
    return tal.Model(module, tal.Bernoulli())


def test_the_default_device_is_never_used():
    model = logistic()
    with torch.device("meta"):
        found = designs(model)
        errors = [design.stderr["bias"] for design in found]
    assert [design.value for design in found] == [design.value for design in designs(model)]
    assert {error.device.type for error in errors} == {"cpu"}


def test_another_device_agrees_with_the_cpu(device):
    model = logistic()
    expected = designs(model)
    model.module.to(device)
    for design, reference in zip(designs(model), expected, strict=True):
        assert design.points.device == device
        exact = isinstance(design, tal.ExactDesign)
        assert design.value == pytest.approx(reference.value, rel=0.02 if exact else 1e-5)


def test_many_factors_agree_on_another_device(device):
    model, cube = tal.Model(Quadratic(10), tal.Gaussian(1.0)), tal.Box([-1] * 10, 1)
    model.module.to(device)
    with torch.device("meta"):
        plan = tal.exact_design(model, cube, n=70, effort=0.01)
        assert plan.efficiency > 0.65
    assert plan.points.device == device
