"""A fitted scikit-learn linear model as a module."""

from typing import Any

import numpy as np
import torch
from torch import nn

from torchal.models.likelihoods import Likelihood


def is_linear_estimator(candidate: object) -> bool:
    return hasattr(candidate, "coef_") and hasattr(candidate, "intercept_")


def linear_head(estimator: Any, likelihood: Likelihood) -> nn.Linear:
    """A layer with the estimator's coefficients. A classifier's outputs follow its `classes_`."""
    coefficients = estimator.coef_
    weight = np.atleast_2d(
        coefficients.toarray() if hasattr(coefficients, "tocsr") else coefficients
    )
    bias = np.broadcast_to(estimator.intercept_, len(weight))
    classes = len(getattr(estimator, "classes_", ()))
    if classes > 2 and (len(weight) != classes or hasattr(estimator, "support_")):
        raise ValueError(
            f"{type(estimator).__name__} compares its classes in pairs; use one that scores each "
            "class, such as LogisticRegression or LinearSVC."
        )
    if classes == 2 and likelihood.traits(2).is_choice:  # it keeps only the logits' difference
        weight, bias = (np.concatenate([-part, part]) / 2 for part in (weight, bias))
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")  # which draws no numbers
    layer.weight = nn.Parameter(torch.from_numpy(np.array(weight, order="C")))
    layer.bias = nn.Parameter(
        torch.from_numpy(bias.astype(weight.dtype)), getattr(estimator, "fit_intercept", True)
    )
    return layer
