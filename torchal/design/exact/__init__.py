"""Exact designs: a whole number of runs at each setting."""

from torchal.design.exact.plans import ExactDesign, exact_design

__all__ = ["ExactDesign", "exact_design"]
