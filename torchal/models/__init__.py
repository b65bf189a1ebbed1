"""Modules, likelihoods and their Fisher information."""

from torchal.models.curves import (
    Emax,
    ExponentialDecay,
    FourParameterLogistic,
    MichaelisMenten,
    OneCompartment,
)
from torchal.models.formula import Formula
from torchal.models.likelihoods import (
    Bernoulli,
    Binomial,
    Categorical,
    Gaussian,
    Likelihood,
    Poisson,
)
from torchal.models.model import Model, fisher
from torchal.models.modules import Polynomial, SigmoidPerceptron
from torchal.models.surface import ResponseSurface

__all__ = [
    "Bernoulli",
    "Binomial",
    "Categorical",
    "Emax",
    "ExponentialDecay",
    "Formula",
    "FourParameterLogistic",
    "Gaussian",
    "Likelihood",
    "MichaelisMenten",
    "Model",
    "OneCompartment",
    "Poisson",
    "Polynomial",
    "ResponseSurface",
    "SigmoidPerceptron",
    "fisher",
]
