"""The tasks and the rivals of `experiments.surrogates`."""
