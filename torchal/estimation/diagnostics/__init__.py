"""Verdicts on a fit: its convergence, its residuals and its model."""
