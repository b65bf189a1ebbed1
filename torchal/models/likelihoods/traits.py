"""What kind of thing a likelihood is, as far as fits, designs and loops need to know."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from torchal.models.arrays import Device

if TYPE_CHECKING:
    from torchal.models.likelihoods.base import Likelihood

_FAR = 40.0
"""A logit or a log at which a count is certain to within rounding."""


class Traits(NamedTuple):
    """Nothing outside a likelihood asks for its type. It asks for these."""

    is_additive: bool = False
    """y is the output plus noise that does not depend on it."""
    is_normal: bool = False
    """y is normal around the output, with the likelihood's `noise_variance`."""
    saturates: bool = False
    """Some response becomes certain as an output runs off, so data can be separated."""
    is_choice: bool = False
    """The outputs are the logits of one choice, which no common shift changes."""
    trials: int | None = None
    """How many tries there are, if y counts the successes among them."""

    @property
    def is_quadratic(self) -> bool:
        """Whether the loss is a sum of squares with fixed weights."""
        return self.is_normal and self.is_additive

    @property
    def grows(self) -> bool:
        """Whether normal noise changes with the mean."""
        return self.is_normal and not self.is_additive


def measure_traits(likelihood: "Likelihood", outputs: int, device: Device = None) -> Traits:
    """The traits that a likelihood shows at a few outputs."""
    near = torch.linspace(0.1, 0.9, 4 * outputs, dtype=torch.float64, device=device).view(4, -1)
    y = near + 100.0 ** torch.arange(-1, 3, dtype=near.dtype, device=device)[:, None]
    # In one row the first output is far below the rest, and in the other far above.
    far = near.new_zeros(2, outputs)
    far[0, 0], far[1, 0] = -_FAR, _FAR

    def information(output: Tensor) -> Tensor:
        return likelihood.information(output).expand_as(output)

    def vanishes() -> Tensor:
        return information(far)[:, 0] < 1e-9 * information(near)[0, 0]

    def ignores_a_shift() -> Tensor:
        shifted = likelihood.factors(near, torch.ones_like(near)[..., None])[..., 0]
        return shifted.square() < 1e-20 * information(near)

    if _holds(lambda: likelihood.loss(near, y).isclose(likelihood.loss(near + 1, y + 1), atol=0)):
        normal = _holds(
            lambda: likelihood.slope(near, y).isclose(information(near) * (near - y), atol=0)
        )
        return Traits(is_additive=True, is_normal=normal)
    if not _holds(lambda: vanishes().any() & likelihood.mean(far).isfinite()):
        return Traits()
    if outputs > 1 and _holds(ignores_a_shift):
        return Traits(saturates=True, is_choice=True)
    least, most = sorted(likelihood.mean(far)[:, 0].tolist())
    counts = bool(vanishes().all()) and abs(least) + abs(most - round(most)) < 1e-6 < most
    return Traits(saturates=True, trials=round(most) if counts else None)


def _holds(test: Callable[[], Tensor]) -> bool:
    try:
        return bool(test().all())
    except ValueError:  # as torch.distributions raises outside its support
        return False
