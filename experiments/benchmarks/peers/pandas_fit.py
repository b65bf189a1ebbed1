"""What a scientist would write to fit a growth curve to a CSV file."""

import sys

import numpy as np
import pandas as pd
from scipy.optimize import curve_fit

table = pd.read_csv(sys.argv[1])
estimates, covariance = curve_fit(
    lambda day, top, lag, rate: top * np.exp(-lag * np.exp(-rate * day)),
    table["day"],
    table["size"],
    [50, 3, 0.3],
)
print(estimates, np.sqrt(covariance.diagonal()))
