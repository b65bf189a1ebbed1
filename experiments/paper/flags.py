"""The flags that vary the paper's examples, and the folder that a variant's results go to."""

import argparse
import ast
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import scipy.stats

import torchal as tal
from experiments import common, sweep
from experiments.paper.problems import Truth
from torchal.models.modules.parser import names, parse

PUBLISHED = common.ROOT / "figures"


@dataclasses.dataclass(frozen=True)
class Changes:
    """Departures from the paper, as they were typed. None keeps the paper's setting."""

    hidden: int | None = None
    truth: str | None = None
    noise: float | None = None
    population: str | None = None
    optimiser: str | None = None

    @classmethod
    def of(cls, options: argparse.Namespace) -> "Changes":
        return cls(*(getattr(options, field.name, None) for field in dataclasses.fields(cls)))

    def __str__(self) -> str:
        given = (f"{name} {value}" for name, value in vars(self).items() if value is not None)
        return "; ".join(given)


def parser(
    description: str | None, *, perceptron: bool, simulates: bool = True
) -> argparse.ArgumentParser:
    """`replicates` and `output` are None unless they are typed; `completed` fills them in."""
    options = (sweep.parser if simulates else common.parser)(description, None)
    options.set_defaults(output=None)
    if perceptron:
        options.add_argument("--hidden", type=_positive(int), help="the model's hidden units")
    options.add_argument("--truth", type=_readable(truth), help='in x, such as "x^3 - x"')
    options.add_argument("--noise", type=_positive(float), help="the labels' standard deviation")
    options.add_argument(
        "--population", type=_readable(population), help='from scipy.stats, such as "beta(2, 3)"'
    )
    if simulates:
        options.add_argument(
            "--optimiser", choices=["textbook"], help="L-BFGS without the Fisher preconditioner"
        )
    return options


def completed(options: argparse.Namespace, replicates: int | None = None) -> argparse.Namespace:
    """Unless --output is given, only the published settings write to the published figures."""
    changes, output = Changes.of(options), options.output
    if changes == Changes() and options.seed == 0 and options.replicates is None:
        output = output or PUBLISHED
    variant = Path("variants", sweep.digest([str(changes), options.seed, options.replicates]))
    filled = {
        "output": output or PUBLISHED / variant,
        "replicates": options.replicates or replicates,
    }
    return argparse.Namespace(**vars(options) | filled)


def truth(text: str) -> Truth:
    """A formula in x alone."""
    if unknown := [name for name in names(parse(text, 0)) if name not in ("x", "pi")]:
        raise ValueError(f"{text!r} has no value for {unknown}; use only x and numbers.")
    # A Formula needs a parameter.
    return tal.Formula(f"one * ({text})", {"one": 1}, inputs=["x"]).requires_grad_(False)


def population(text: str) -> Any:
    """A continuous distribution of scipy.stats with its numbers. The text is parsed, never run."""
    given: list[ast.expr]
    named: list[ast.keyword]
    try:
        match ast.parse(text.strip(), mode="eval").body:
            case ast.Name(name):
                given, named = [], []
            case ast.Call(ast.Name(name), given, named):
                pass
            case _:
                raise ValueError("it is not a name with numbers")
        family = getattr(scipy.stats, name, None)
        if not isinstance(family, scipy.stats.rv_continuous):
            raise ValueError(f"scipy.stats has no continuous distribution {name}")
        distribution = family(
            *map(_number, given), **{str(word.arg): _number(word.value) for word in named}
        )
        if not math.isfinite(distribution.median()):
            raise ValueError(f"{name} does not allow those numbers")
    except (SyntaxError, TypeError, ValueError) as error:
        reason = str(error).replace("_parse_args()", "it")
        raise ValueError(
            f'{text!r} is not valid ({reason}); write it like "beta(3, 4, loc=-1, scale=2)".'
        ) from error
    return distribution


def _number(node: ast.expr) -> float:
    return float(ast.unparse(node))


def _readable(read: Callable[[str], object]) -> Callable[[str], str]:
    """Keeps the text, which names the settings in checkpoints and on figures."""

    def check(text: str) -> str:
        try:
            read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error
        return text

    return check


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not valid; use a finite number above 0.")
        return value

    return number
