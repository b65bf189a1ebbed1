"""Jaakkola's lecture on active learning (MIT 6.867, lecture 3).

`python -m experiments.lecture` redraws its three figures.
"""
