"""Modules, likelihoods and their Fisher information."""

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

__all__ = [
    "Bernoulli",
    "Binomial",
    "Categorical",
    "Gaussian",
    "Likelihood",
    "Model",
    "Poisson",
    "Polynomial",
    "SigmoidPerceptron",
    "fisher",
]
