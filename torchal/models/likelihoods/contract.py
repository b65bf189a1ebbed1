"""A check that a likelihood's methods describe one and the same distribution."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchal.models.arrays import require_count
from torchal.models.likelihoods.base import Likelihood
from torchal.models.likelihoods.traits import measure_traits
from torchal.numerics.streams import Streams

_DRAWS = 40_000


def check_likelihood(
    likelihood: Likelihood,
    reference: Callable[[Tensor], Distribution] | None = None,
    *,
    outputs: int = 1,
    centre: float = 0.0,
) -> None:
    """Raise an AssertionError that lists each way in which the likelihood contradicts itself.

    It is tried on a module's `outputs` within 1 of `centre`. `reference` gives the same
    distribution from `torch.distributions` for such outputs, and adds a check of the density.
    """
    likelihood.check_outputs(require_count(outputs, "outputs"))
    streams = Streams(0, range(1), torch.device("cpu"))
    points = centre + 2 * streams.uniform("outputs", 3, outputs)[0] - 1
    # Stratified draws make the averages accurate.
    strata = (streams.uniform("strata", _DRAWS, outputs)[0].argsort(0).double() + 0.5) / _DRAWS
    faults: dict[str, None] = {}
    for output, other in zip(points, points.roll(1, 0), strict=True):
        output, other = output.expand_as(strata), other.expand_as(strata)
        y = likelihood.sample(output, strata)
        rules = [*_sampled_rules(likelihood, output, other, y), *_exact_rules(likelihood, other, y)]
        if reference is not None:
            rise = (likelihood.loss(other, y) - likelihood.loss(output, y)).sum(1)
            fall = (reference(output).log_prob(y) - reference(other).log_prob(y)).view(_DRAWS, -1)
            rules.append((_agree(rise, fall.sum(1)), "loss must follow the reference's density"))
        faults |= {rule: None for holds, rule in rules if not holds}
    if faults:
        raise AssertionError(f"{type(likelihood).__name__} is not consistent: {'; '.join(faults)}.")


def _sampled_rules(
    likelihood: Likelihood, output: Tensor, other: Tensor, y: Tensor
) -> Iterator[tuple[bool, str]]:
    """What must hold on average over responses `y` drawn at `output`."""
    yield bool(likelihood.usable(y).all()), "sample must give responses that violations allows"
    gap = (y - likelihood.mean(output)).mean(0)
    yield bool((gap.abs() <= 5e-3 * y.std(0)).all()), "mean must be the average of sample"

    slopes = likelihood.slope(output, y)
    root = likelihood.factors(output[:1], torch.eye(y.shape[1]).to(y)[None])[0]
    information = likelihood.information(output).expand_as(output)[0]
    units = information.sqrt()
    yield bool((slopes.mean(0).abs() <= 5e-3 * units).all()), "loss must be least at the truth"
    yield _agree(root.square().sum(0), information), "factors must square to information"
    errors = (root.T @ root - slopes.T @ slopes / len(y)).abs() / units.outer(units)
    matches = errors.diag().max() < 0.01 and errors.max() < 0.03
    yield bool(matches), "information must be the variance of the loss's slope"

    kl = likelihood.kl(other[:1], y.new_ones(()), output[:1], likelihood)
    rise = (likelihood.loss(other, y) - likelihood.loss(output, y)).sum(1)
    matches = (kl - rise.mean()).abs().max() <= 5e-3 * rise.std()
    yield bool(matches), "kl must be the expected rise in loss"


def _exact_rules(likelihood: Likelihood, output: Tensor, y: Tensor) -> Iterator[tuple[bool, str]]:
    loss = likelihood.loss(output, y)
    yield loss.shape == y.shape and bool(loss.isfinite().all()), "loss must be finite, like y"
    perfect = likelihood.loss(output, likelihood.mean(output))
    yield bool(perfect.abs().max() < 1e-12), "loss must be 0 where y is the mean"
    slope = Likelihood.slope(likelihood, output, y)
    yield _agree(likelihood.slope(output, y), slope), "slope must be the derivative of loss"
    stated, shown = likelihood.traits(y.shape[1]), measure_traits(likelihood, y.shape[1])
    if stated.grows:  # no probe can tell that
        shown = shown._replace(is_normal=True)
    yield stated == shown, f"traits must be {shown}"


def _agree(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-6, atol=1e-9)
