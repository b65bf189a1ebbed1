"""Maximum likelihood fits and their uncertainty."""

from torchal.estimation.fitting import fit
from torchal.estimation.intervals import Interval
from torchal.estimation.lack_of_fit import LackOfFit
from torchal.estimation.outcome import ConvergenceWarning
from torchal.estimation.result import Fit

__all__ = ["ConvergenceWarning", "Fit", "Interval", "LackOfFit", "fit"]
