"""Results drawn on matplotlib axes."""

from torchal.plot.design import prediction_variance, sensitivity
from torchal.plot.fit import fit

__all__ = ["fit", "prediction_variance", "sensitivity"]
