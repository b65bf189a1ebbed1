"""Modules, likelihoods and their Fisher information."""

from torchal.models.group_sd import GroupSd
from torchal.models.likelihoods import (
    Bernoulli,
    Binomial,
    Categorical,
    Gaussian,
    Likelihood,
    Poisson,
    StudentT,
    check_likelihood,
)
from torchal.models.model import Model, fisher
from torchal.models.modules.curves import (
    Emax,
    ExponentialDecay,
    FourParameterLogistic,
    MichaelisMenten,
    OneCompartment,
)
from torchal.models.modules.formula import Formula
from torchal.models.modules.paper import Polynomial, SigmoidPerceptron
from torchal.models.modules.surface import ResponseSurface

__all__ = [
    "Bernoulli",
    "Binomial",
    "Categorical",
    "Emax",
    "ExponentialDecay",
    "Formula",
    "FourParameterLogistic",
    "Gaussian",
    "GroupSd",
    "Likelihood",
    "MichaelisMenten",
    "Model",
    "OneCompartment",
    "Poisson",
    "Polynomial",
    "ResponseSurface",
    "SigmoidPerceptron",
    "StudentT",
    "check_likelihood",
    "fisher",
]
