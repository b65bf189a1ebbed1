"""Maximum likelihood fits and their uncertainty."""

from torchal.estimation.diagnostics.lack_of_fit import LackOfFit
from torchal.estimation.fitting import fit
from torchal.estimation.many.fitting import fit_many
from torchal.estimation.many.result import Fits
from torchal.estimation.result import Fit
from torchal.estimation.uncertainty.intervals import Interval

__all__ = ["Fit", "Fits", "Interval", "LackOfFit", "fit", "fit_many"]
