"""Results drawn on matplotlib axes."""

from torchal.plot.design import prediction_variance, sensitivity

__all__ = ["prediction_variance", "sensitivity"]
