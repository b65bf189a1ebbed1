"""Fits to groups of rows: parameters that are separate for each, or vary at random."""
