"""The model that a recipe describes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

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
from torchal.models.arrays import Array, as_tensor
from torchal.models.columns import Columns
from torchal.models.derivatives.copies import float64_copy
from torchal.models.modules.curves import CURVES, Curve
from torchal.models.modules.formula import Expression
from torchal.models.modules.parser import names, parse
from torchal.study.config.schema import Recipe
from torchal.study.config.sections import LikelihoodSection
from torchal.study.setup.own_code import UserModule, trusted
from torchal.tokens import split_response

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
            module: nn.Module = Formula(section.text, dict.fromkeys(given, 1.0) | starts)
        elif section.curve is not None:
            module = _curve(section.curve, list(inputs), section.dose, starts)
        elif section.surface is not None:
            module = _starting_at(ResponseSurface(section.text, levels=labels), starts)
        else:
            module = _starting_at(float64_copy(trusted(own, str(section.module)), _CPU), starts)
    if undeclared := [name for name in labels if name not in Columns.of(module).levels]:
        raise ValueError(
            f"{undeclared[0]} holds text, {list(labels[undeclared[0]])[:5]}, which needs a surface "
            "or a module with input_levels; if numbers were meant, check their spelling."
        )
    frozen = [name for name, each in given.items() if each.fixed is not None]
    if frozen and set(frozen) >= set(dict(module.named_parameters())):
        raise ValueError("Every parameter is fixed; leave at least one to be estimated.")
    return Model(
        module,
        build_likelihood(recipe.likelihood),
        section.prior_sd,
        bounds={name: each.bounds for name, each in given.items() if each.bounds},
        positive=[name for name, each in given.items() if each.positive],
        frozen=frozen,
    )


def build_likelihood(section: LikelihoodSection) -> Likelihood:
    if section.family == "gaussian":
        sd = section.sd if section.sd_is_known else None
        if section.power in (None, "auto") and not sd:
            return Gaussian()
        return Gaussian(sd, power=section.power or 0.0, floor=section.floor)
    if section.family == "binomial":
        return Binomial(section.trials or 1, section.link)
    return Bernoulli(link=section.link) if section.family == "bernoulli" else Poisson()


def with_noise_to_find(recipe: Recipe, model: Model) -> Model:
    """The model for a fit. Where nothing is said of the noise, the data choose whether it grows."""
    section = recipe.likelihood
    is_unstated = section.power is None and not (section.sd_is_known or recipe.model.transform)
    if section.family != "gaussian" or not (is_unstated or section.power == "auto"):
        return model
    noise = Gaussian(power="choose" if is_unstated else "auto", floor=section.floor)
    return replace(model, likelihood=noise)


def formula_names(recipe: Recipe) -> list[str]:
    """The names on a formula's right side, inputs and parameters alike."""
    text = recipe.model.text
    return [name for name in names(parse(text, split_response(text)[1])) if name != "pi"]


def responses(recipe: Recipe, values: Array) -> Tensor:
    """What the model predicts: the results, or a function of them such as their logarithm."""
    name, left = recipe.model.response_name, recipe.model.transform
    y = as_tensor(values, name, "cpu")
    return Expression(parse(left), [name])({name: y}) if left else y


def _curve(
    name: str, inputs: list[str], dose: float | str | None, starts: dict[str, float]
) -> Curve:
    if name not in NAMED_CURVES:
        raise ValueError(f"There is no curve {name!r:.60}; choose from {', '.join(NAMED_CURVES)}.")
    curve = NAMED_CURVES[name]
    if unknown := [key for key in starts if key not in curve.defaults]:
        raise ValueError(f"The {name} curve has {', '.join(curve.defaults)}, not {unknown[0]}.")
    if dose is not None and curve is not OneCompartment:
        raise ValueError(f"The {name} curve takes no dose, as one-compartment does; leave it out.")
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
