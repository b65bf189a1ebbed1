"""What users see of one of `Auto`'s looks."""

from dataclasses import dataclass

from torchal.learning.strategy import Stage


@dataclass(frozen=True)
class AutoStage(Stage):
    """What a look of `Auto` estimated and decided. A network's inputs are all probes."""

    exponent: float
    """The next draws favour leverage to this power: 0.5, unless the noise varies with it."""
    saving: float
    """The share of random sampling's risk that they are forecast to save, were the model right."""
    probes: int
    """How many of the next inputs are optimal points, not draws."""
