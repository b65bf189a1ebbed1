import random

import numpy as np
import pytest
import torch

import torchal as tal

START, X = {"a": 0.7, "b": 1.9}, np.array([0.3, 1.1, 2.5])
NAMES = {"exp": np.exp, "sin": np.sin, "sqrt": np.sqrt, "x": X, **START}


def expression(choose, depth):
    """Text that means the same in Python, with few brackets so that precedence matters."""
    if depth == 0:
        return choose(["a", "b", "x", "2.", ".5", "1e-1"])
    left, right = expression(choose, depth - 1), expression(choose, choose(range(depth)))
    forms = ["{} + {}", "{}-{}", "{}*{}", "{} / {}", "-{}", "({})", "sin({})", "exp({})", "x**-{}"]
    return choose([*forms, "sqrt({})", "{}**{}"]).format(left, right)


def test_random_expressions_agree_with_python():
    generator, compared = random.Random(0), 0
    for _ in range(500):
        text = f"{expression(generator.choice, 4)} + a * b * x"
        try:
            with np.errstate(all="raise"):
                expected = eval(text, {}, NAMES)
        except ArithmeticError:
            continue
        if np.isrealobj(expected) and np.abs(expected).max() < 1e6:
            found = tal.Formula(f"y ~ {text}", START)(torch.tensor(X)[:, None]).detach()
            assert found.flatten().tolist() == pytest.approx(expected, rel=1e-6), text
            compared += 1
    assert compared > 300


def test_garbage_is_a_formula_or_a_value_error():
    generator, accepted = random.Random(0), 0
    pieces = [*"ab x~+-*/^(),.e0`'\"[]_=\\\n\0é²−", "**", "exp(", "1e999", "__import__", "lambda"]  # noqa: RUF001
    for _ in range(3000):
        text = list("y ~ a * exp(-b * x) / (1 + x)")
        for _ in range(generator.randint(1, 3)):
            place = generator.randrange(len(text))
            text[place : place + generator.randint(0, 1)] = [generator.choice(pieces)]
        try:
            formula = tal.Formula("".join(text), START)
        except ValueError:
            continue
        accepted += 1
        assert formula(torch.ones(2, len(formula.input_names), dtype=torch.float64)).numel() == 2
    assert 100 < accepted < 2000
