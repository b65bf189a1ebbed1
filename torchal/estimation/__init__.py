"""Maximum likelihood fits and their uncertainty."""

from torchal.estimation.fitting import ConvergenceWarning, Fit, fit
from torchal.estimation.intervals import Interval
from torchal.estimation.lack_of_fit import LackOfFit

__all__ = ["ConvergenceWarning", "Fit", "Interval", "LackOfFit", "fit"]
