"""How responses scatter around a module's outputs."""

from torchal.models.likelihoods.base import Likelihood
from torchal.models.likelihoods.contract import check_likelihood
from torchal.models.likelihoods.counts import Bernoulli, Binomial, Categorical, Poisson
from torchal.models.likelihoods.gaussian import Gaussian
from torchal.models.likelihoods.student import StudentT

__all__ = [
    "Bernoulli",
    "Binomial",
    "Categorical",
    "Gaussian",
    "Likelihood",
    "Poisson",
    "StudentT",
    "check_likelihood",
]
