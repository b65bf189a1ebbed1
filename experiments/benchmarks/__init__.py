"""Timings beside other tools, run as `python -m experiments.benchmarks.NAME`."""
