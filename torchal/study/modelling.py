"""The model that a recipe describes, and the checks that it puts on data."""

import importlib.util
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torchal.estimation import ConvergenceWarning, Fit, fit
from torchal.models import (
    Bernoulli,
    Binomial,
    Formula,
    FourParameterLogistic,
    Gaussian,
    Likelihood,
    Model,
    OneCompartment,
    Poisson,
    ResponseSurface,
)
from torchal.models.copies import float64_copy
from torchal.models.curves import CURVES, Curve
from torchal.models.data import Array, finite_rows
from torchal.models.model import BoundModel
from torchal.study.config import LikelihoodSection, Recipe
from torchal.study.tables import Table

UserModule = nn.Module | str | Path | None
"""A module, or "file.py:name" where the name is a module or makes one with no arguments."""

_CPU = torch.device("cpu")


class Inhibition(FourParameterLogistic):
    """The four-parameter logistic, for those who call its midpoint IC50."""

    template = FourParameterLogistic.template.replace("EC50", "IC50")
    defaults: ClassVar = {"E0": 1.0, "Einf": 0.0, "IC50": 1.0, "slope": 1.0}
    positive_parameters = ("IC50", "slope")

    def grid(self, low: Tensor, high: Tensor) -> dict[str, Tensor]:
        return {name.replace("EC50", "IC50"): v for name, v in super().grid(low, high).items()}


NAMED_CURVES: dict[str, type[Curve]] = {"ic50": Inhibition, **CURVES}


def build_model(
    recipe: Recipe, inputs: Sequence[str], labels: Mapping[str, Sequence[str]], own: UserModule
) -> Model:
    """`inputs` names the columns, for a model that does not name them itself."""
    given = recipe.parameters
    starts = {name: each.start for name, each in given.items() if each.start is not None}
    section = recipe.model
    if own is not None and section.module is None:
        raise ValueError("A module was named, but the model is not one; leave the module out.")
    with _CPU:
        if section.formula is not None:
            module: nn.Module = Formula(section.formula, dict.fromkeys(given, 1.0) | starts)
        elif section.curve is not None:
            module = _curve(section.curve, list(inputs), section.dose, starts)
        elif section.surface is not None:
            module = _starting_at(ResponseSurface(section.surface, levels=labels), starts)
        else:
            module = _starting_at(float64_copy(_trusted(own, str(section.module)), _CPU)[0], starts)
    if undeclared := [name for name in labels if name not in getattr(module, "input_levels", {})]:
        raise ValueError(
            f"{undeclared[0]} holds text, {list(labels[undeclared[0]])[:5]}, which needs a surface "
            "or a module with input_levels; if numbers were meant, check their spelling."
        )
    return Model(
        module,
        build_likelihood(recipe.likelihood),
        section.prior_sd,
        bounds={name: each.bounds for name, each in given.items() if each.bounds},
        positive=[name for name, each in given.items() if each.positive],
        frozen=[name for name, each in given.items() if each.fixed is not None],
    )


def build_likelihood(section: LikelihoodSection) -> Likelihood:
    if section.family == "gaussian":
        sd = section.sd if section.sd_is_known else None
        return Gaussian(sd, power=section.power, floor=section.floor)
    if section.family == "binomial":
        return Binomial(section.trials or 1, section.link)
    return Bernoulli(link=section.link) if section.family == "bernoulli" else Poisson()


def quiet_fit(model: Model, x: Tensor, y: Array, **options: Any) -> Fit:
    """A fit that stopped short says so in its summary, and needs no warning as well."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return fit(model, x, y, **options)


def check_responses(
    likelihood: Likelihood,
    table: Table,
    column: str,
    values: Mapping[int, float],
    trials: Mapping[int, int | None],
) -> None:
    """Note each row of `table` whose value the likelihood rules out."""
    groups: dict[int | None, list[int]] = {}
    for row in values:
        groups.setdefault(trials[row], []).append(row)
    for count, rows in groups.items():
        y = torch.tensor([values[row] for row in rows], dtype=torch.float64, device=_CPU)
        for broken, remedy in (Binomial(count) if count else likelihood).violations(y):
            for place in broken.nonzero()[:, 0].tolist():
                rule = remedy.partition(", so")[0]  # the rest speaks of Python's arguments
                table.fault(rows[place], column, f"it is {y[place]:g}, but {rule}")


def check_settings(
    model: Model, x: Tensor, table: Table, rows: Sequence[int], inputs: Sequence[str]
) -> None:
    """Note each row at which the model has no value, as a Hill curve has none at dose -1."""
    bound = BoundModel(model, x)
    nearby = (1.001 * bound.start).clamp(bound.lower, bound.upper)  # slope 1 would hide it
    defined = finite_rows(bound.function.call(nearby, x)).tolist()
    for row, is_defined, values in zip(rows, defined, x.tolist(), strict=True):
        if not is_defined:
            where = ", ".join(f"{n} = {v:g}" for n, v in zip(inputs, values, strict=True))
            table.fault(row, " or ".join(inputs), f"the model has no value at {where}")


def _curve(
    name: str, inputs: list[str], dose: float | str | None, starts: dict[str, float]
) -> Curve:
    if name not in NAMED_CURVES:
        raise ValueError(f"There is no curve {name!r:.60}; choose from {', '.join(NAMED_CURVES)}.")
    curve = NAMED_CURVES[name]
    if unknown := [key for key in starts if key not in curve.defaults]:
        raise ValueError(f"The {name} curve has {', '.join(curve.defaults)}, not {unknown[0]}.")
    if dose is not None and curve is not OneCompartment:
        raise ValueError(f"The {name} curve takes no dose in [model]; remove that line.")
    if len(others := [each for each in inputs if each != dose]) != 1:
        raise ValueError(f"The {name} curve has one input, and {others} were named; name one.")
    keywords: dict[str, Any] = starts if dose is None else starts | {"dose": dose}
    return curve(others[0], **keywords)


@torch.no_grad()
def _starting_at(module: nn.Module, starts: Mapping[str, float]) -> nn.Module:
    parameters = dict(module.named_parameters())
    for name, value in starts.items():
        if name not in parameters:
            raise ValueError(
                f"The model has no parameter {name!r}; it has {list(parameters)[:30]}."
            )
        parameters[name].fill_(value)
    return module


def _trusted(own: UserModule, named: str) -> nn.Module:
    """The user's module. What a study's own files name is never run."""
    if own is None:
        raise ValueError(
            f"This study's model is Python code, {named!r}, which runs only if you name it "
            "yourself. Read the file, and if you trust it add --module PATH/TO/FILE.py:NAME "
            "(in Python, Study(folder, module=...))."
        )
    if isinstance(own, nn.Module):
        return own
    file, separator, name = str(own).rpartition(":")
    if not separator or not name.isidentifier() or not file.endswith(".py"):
        raise ValueError(f"{str(own)!r} does not name a module; write it as FILE.py:NAME.")
    spec = importlib.util.spec_from_file_location(f"torchal_model_{Path(file).stem}", file)
    assert spec is not None
    assert spec.loader is not None
    code = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # the same start for every command
            spec.loader.exec_module(code)
            found = getattr(code, name)
            module = found if isinstance(found, nn.Module) else found()
    except Exception as error:  # a user's code may raise anything
        raise ValueError(f"{own} failed: {type(error).__name__}: {error}") from error
    if not isinstance(module, nn.Module):
        raise ValueError(f"{own} gave a {type(module).__name__}; it must give an nn.Module.")
    return module
