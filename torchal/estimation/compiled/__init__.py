"""A search's model, likelihood and step, recorded from torch and compiled to machine code."""
