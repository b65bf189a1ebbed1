"""Responses that count events: successes, arrivals, or one class out of several."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import scipy
import torch
from torch import Tensor

from torchal.models.arrays import (
    Array,
    Device,
    as_columns,
    as_tensor,
    require_count,
    require_finite,
)
from torchal.models.likelihoods.base import Likelihood, refuse
from torchal.models.likelihoods.censoring import Tail, poisson_tail
from torchal.models.likelihoods.links import LINKS, LinkName
from torchal.models.likelihoods.traits import Traits
from torchal.numerics.branches import somewhere

_MOST_SUMMED = 256
"""Up to this many trials, adding up the masses is faster than a search, and stays on the device."""


class Counts(Likelihood):
    """An exponential family, in which the divergence is the loss at the true mean."""

    _takes = "logits"
    _steps_to_mean: tuple[str, ...] = ("sigmoid", "softmax")

    def check_last_step(self, step: str) -> None:
        if step in self._steps_to_mean:
            raise ValueError(
                f"The model ends in {step}, but {self} takes {self._takes} and finds the mean "
                f"itself; leave the {step} out."
            )

    def kl(
        self, output: Tensor, dispersion: Tensor, true_output: Tensor, noise: Likelihood
    ) -> Tensor:
        if not self._shares_family(noise):
            raise ValueError(f"noise={noise} cannot be scored against {self}; use one like it.")
        return self.loss(output, noise.mean(true_output)).sum(-1)

    def _shares_family(self, other: Likelihood) -> bool:
        return isinstance(other, type(self))


@dataclass(frozen=True, repr=False)
class Binomial(Counts):
    """y counts the successes in `trials` tries, and the module returns their chance's `link`.

    Where the number of tries differs between rows, pass `trials=` to `fit`.
    """

    trials: int = 1
    link: LinkName = "logit"

    def __post_init__(self) -> None:
        object.__setattr__(self, "trials", require_count(self.trials, "trials"))
        if self.link not in LINKS:
            raise ValueError(f"link={self.link!r} is not valid; use one of {', '.join(LINKS)}.")

    def traits(self, outputs: int, device: Device = None) -> Traits:
        return Traits(saturates=True, trials=self.trials)

    def loss(self, output: Tensor, y: Tensor) -> Tensor:
        log_p, log_q = LINKS[self.link].logs(output)
        if self.trials == 1 and not somewhere(y.frac()):  # shares come only from `trials=` and `kl`
            return -torch.where(y > 0.0, log_p, log_q)
        share = y / self.trials
        return self.trials * (_half_deviance(log_p, share) + _half_deviance(log_q, 1 - share))

    def slope(self, output: Tensor, y: Tensor) -> Tensor:
        up, down = LINKS[self.link].rates(output)
        return (self.trials - y) * down - y * up

    def information(self, output: Tensor) -> Tensor:
        up, down = LINKS[self.link].rates(output)
        return self.trials * up * down

    def log_peak(self, output: Tensor, y: Tensor, precision: Tensor) -> Tensor:
        tries, successes = self.trials * precision, y * precision
        return _log_mode(successes) + _log_mode((tries - successes).clamp(min=0)) - _log_mode(tries)

    def mean(self, output: Tensor) -> Tensor:
        return self.trials * self.probability(output)

    def probability(self, output: Tensor) -> Tensor:
        """The chance that one try succeeds."""
        return LINKS[self.link].logs(output)[0].exp()

    def rough_output(self, y: Tensor) -> Tensor:
        return LINKS[self.link].output((y / self.trials).clamp(0.02, 0.98))

    def sample(self, output: Tensor, uniform: Tensor) -> Tensor:
        if self.trials <= _MOST_SUMMED:
            logs = LINKS[self.link].logs(output.double())  # the masses outrange single precision
            log_p, log_q = (log.clamp(min=-1e300) for log in logs)
            count, below = 0.0 * (log_p + uniform).abs(), torch.zeros_like(log_p)  # NaN stays NaN
            for successes in range(self.trials):
                log_mass = (log_p * successes).add_(log_q, alpha=self.trials - successes)
                below.add_(log_mass.exp_(), alpha=float(math.comb(self.trials, successes)))
                count += below < uniform
            return count.to(output.dtype)
        chance = self.probability(output).detach().cpu()  # torch has no incomplete beta function
        counts = scipy.stats.binom.ppf(uniform.cpu().numpy(), self.trials, chance.numpy())
        return torch.as_tensor(counts).clamp(min=0).to(output)

    def violations(self, y: Tensor) -> Iterator[tuple[Tensor, str]]:
        yield (y < 0) | (y > self.trials), f"{self} takes successes from 0 to {self.trials}"
        yield is_fractional(y), f"{self} takes whole counts, not shares"

    def _remedy(self, rule: str) -> str:
        return f"{rule}, so recode y, or say how many tries each row had with trials="

    def __repr__(self) -> str:
        trials = f"trials={self.trials}, " if self.trials > 1 else ""
        return f"{type(self).__name__}({trials}link={self.link!r})"

    def _shares_family(self, other: Likelihood) -> bool:
        return other.traits(1).trials == self.trials


@dataclass(frozen=True, repr=False)
class Bernoulli(Binomial):
    """y is 0 or 1, and the module returns the `link` of the chance of a 1: by default a logit."""

    trials: int = field(default=1, init=False)


@dataclass(frozen=True)
class Poisson(Counts):
    """y counts events, and the module returns the logarithm of their expected number."""

    _takes = "the log of the mean count"
    _steps_to_mean = ("exp", "softplus")

    def traits(self, outputs: int, device: Device = None) -> Traits:
        return Traits(saturates=True)

    def loss(self, output: Tensor, y: Tensor) -> Tensor:
        return _half_deviance(output, y)

    def slope(self, output: Tensor, y: Tensor) -> Tensor:
        return output.exp() - y

    def information(self, output: Tensor) -> Tensor:
        return output.exp()

    def log_peak(self, output: Tensor, y: Tensor, precision: Tensor) -> Tensor:
        return _log_mode(y * precision)

    def tail(self, output: Tensor, y: Tensor, side: Tensor, size: Tensor | float) -> Tail:
        return poisson_tail(output, y, side)

    def mean(self, output: Tensor) -> Tensor:
        return output.exp()

    def rough_output(self, y: Tensor) -> Tensor:
        return y.clamp(min=0.25).log()

    def sample(self, output: Tensor, uniform: Tensor) -> Tensor:
        rate = output.exp()
        return _poisson_quantile(rate, uniform)

    def violations(self, y: Tensor) -> Iterator[tuple[Tensor, str]]:
        yield (y < 0) | is_fractional(y), f"{self} takes whole counts, 0 or more"


@dataclass(frozen=True)
class Categorical(Counts):
    """y is a class number from 0, and the module returns one logit for each class.

    A response may also be a row of probabilities, such as a one-hot row.
    """

    def traits(self, outputs: int, device: Device = None) -> Traits:
        return Traits(saturates=True, is_choice=True)

    def loss(self, output: Tensor, y: Tensor) -> Tensor:
        return _half_deviance(_log_softmax(output), y)

    def slope(self, output: Tensor, y: Tensor) -> Tensor:
        # p - y with the likeliest class's entry taken from the others, as 1 - p would round to 0.
        excess = _softmax(output) - y
        likeliest = output.max(-1, keepdim=True).indices
        others = excess.scatter(-1, likeliest, 0.0)
        return others.scatter(-1, likeliest, -others.sum(-1, keepdim=True))

    def information(self, output: Tensor) -> Tensor:
        log_p = _log_softmax(output)
        return -log_p.exp() * log_p.expm1()

    def log_peak(self, output: Tensor, y: Tensor, precision: Tensor) -> Tensor:
        return precision * y.xlogy(y)

    def factors(self, output: Tensor, jacobian: Tensor) -> Tensor:
        chances = _softmax(output)[..., None]
        jacobian = jacobian.contiguous()  # or each row's small product would make its own copy
        # Measured from the likeliest class, a shift of all the logits cancels exactly.
        likeliest = torch.zeros_like(output).scatter(-1, output.argmax(-1, keepdim=True), 1.0)
        relative = jacobian - likeliest[..., None, :] @ jacobian
        roots = chances.sqrt()
        return (relative * roots).addcmul_(roots, chances.mT @ relative, value=-1)

    def mean(self, output: Tensor) -> Tensor:
        return _softmax(output)

    def sample(self, output: Tensor, uniform: Tensor) -> Tensor:
        edges = _softmax(output).cumsum(-1)[..., :-1]
        label = (uniform[..., :1] > edges).sum(-1, keepdim=True)
        return _one_hot(label, output.shape[-1]) + 0 * edges[..., :1]  # NaN logits stay NaN

    def check_outputs(self, count: int) -> None:
        if count < 2:
            raise ValueError(
                f"The module has {count} output, but {self} needs a logit for each class; "
                "use Bernoulli() for a single logit."
            )

    def violations(self, y: Tensor) -> Iterator[tuple[Tensor, str]]:
        sums_to_one = (y.sum(-1, keepdim=True) - 1).abs() < 1e-5
        yield (y < 0) | ~sums_to_one, "give class numbers, or rows of probabilities that sum to 1"

    def arrange(
        self, values: Array, name: str, shape: tuple[int, int], device: Device = None
    ) -> Tensor:
        self.check_outputs(shape[1])
        y = as_tensor(values, name, device)
        if y.shape == shape:
            return y
        label = as_columns(y, name, (shape[0], 1))
        return _one_hot(label.round(), shape[1]).masked_fill(is_fractional(label), math.nan)

    def encode(
        self, values: Array, name: str, shape: tuple[int, int], device: Device = None
    ) -> Tensor:
        given, y = as_tensor(values, name, device), self.arrange(values, name, shape, device)
        require_finite(given, name)
        if given.shape != shape:
            remedy = f"the module has {shape[1]} logits, so give classes from 0 to {shape[1] - 1}"
            refuse(~self.usable(y)[:, None], given.reshape(-1, 1), name, remedy)
        return super().encode(y, name, shape)

    def decode(self, y: Tensor) -> Tensor:
        return y.argmax(-1)


def is_fractional(y: Tensor) -> Tensor:
    return (y - y.round()).abs() > 1e-6 * y.abs().clamp(1, 1e3)


def _softmax(logits: Tensor) -> Tensor:
    """On a CPU, torch's own takes several times as long over a short axis."""
    odds = (logits - logits.detach().amax(-1, keepdim=True)).exp()
    return odds / odds.sum(-1, keepdim=True)


def _log_softmax(logits: Tensor) -> Tensor:
    shifted = logits - logits.detach().amax(-1, keepdim=True)
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


def _one_hot(label: Tensor, classes: int) -> Tensor:
    return (label == torch.arange(classes, device=label.device)).double()


def _half_deviance(log_mean: Tensor, y: Tensor) -> Tensor:
    """y log(y / mean) - y + mean, without the cancellation near mean = y."""
    negligible = y < 1e-200
    gap = log_mean - y.masked_fill(negligible, 1).log()
    return torch.where(negligible, log_mean.exp(), y * (gap.expm1() - gap))


def _log_mode(count: Tensor) -> Tensor:
    """The log of the Poisson chance of a count whose mean is that count."""
    return count.xlogy(count) - count - (count + 1).lgamma()


def _poisson_quantile(mean: Tensor, uniform: Tensor) -> Tensor:
    """The least count whose distribution function reaches `uniform`, found on the device."""
    reach = 9 * mean.sqrt() + 20
    count = ((mean - reach).floor().clamp(min=0) - 1).expand_as(mean + uniform)
    widest = float(2 * reach.nan_to_num(0, 0).max() + 2)
    for power in reversed(range(math.ceil(math.log2(widest)))):
        higher = count + 2.0**power
        count = torch.where(torch.special.gammaincc(higher + 1, mean) < uniform, higher, count)
    return count + 1
