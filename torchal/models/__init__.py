"""Modules, likelihoods and their Fisher information."""

from torchal.models.likelihoods import Gaussian, Likelihood
from torchal.models.model import Model, fisher
from torchal.models.modules import Polynomial, SigmoidPerceptron

__all__ = ["Gaussian", "Likelihood", "Model", "Polynomial", "SigmoidPerceptron", "fisher"]
