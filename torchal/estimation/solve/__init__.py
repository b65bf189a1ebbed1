"""From data and starts to estimates, for many data sets at once."""
