"""Maximum likelihood fits and their uncertainty."""

from torchal.estimation.fitting import ConvergenceWarning, Fit, fit

__all__ = ["ConvergenceWarning", "Fit", "fit"]
