"""Scripts that draw figures/, run as `python -m experiments.NAME`."""
