"""Standard errors, intervals and bands."""
