"""The figures of Kanamori's paper. `python -m experiments.paper` redraws them all."""
