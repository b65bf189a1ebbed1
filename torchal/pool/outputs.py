"""The few combinations of a module's outputs that carry most of a row's information."""

import numpy as np
import torch
from torch import Tensor

from torchal.models.derivatives.snapshot import gradient
from torchal.models.likelihoods import Categorical, Likelihood

_ITERATIONS = 2


def leading_factors(likelihood: Likelihood, outputs: Tensor, rank: int, seed: int) -> Tensor:
    """G, (n, rank, c), with G'G close to the information B'B that a response holds on `outputs`.

    With rank = c it is B. Otherwise it is B on its leading singular vectors, by subspace iteration,
    which never forms a c x c matrix. For a classifier these are the contrasts between the likeliest
    classes. Outputs with equal noise keep the random mixtures that all the rows start from.
    """
    outputs = outputs.double()
    rows, count = outputs.shape
    if rank == count:
        identity = torch.eye(count, dtype=outputs.dtype, device=outputs.device)
        return likelihood.factors(outputs, identity).expand(rows, -1, -1)
    if isinstance(likelihood, Categorical):
        likeliest = outputs.topk(rank).indices[:, None]
        columns = outputs.new_zeros(rows, count, rank).scatter_(1, likeliest, 1.0)
    else:
        start = np.linalg.qr(np.random.default_rng(seed).standard_normal((count, rank))).Q
        columns = torch.from_numpy(start).to(outputs.device).expand(rows, -1, -1)
    for _ in range(_ITERATIONS):
        # `factors` is linear in its second argument, so its backward pass multiplies by B'.
        image = likelihood.factors(outputs, columns.requires_grad_())
        columns = gradient((image * _orthonormal(image.detach())).sum(), columns)
    return columns.mT


def _orthonormal(matrices: Tensor) -> Tensor:
    """Gram-Schmidt on each matrix's columns. A column that depends on earlier ones becomes 0."""
    done: list[Tensor] = []
    for column in matrices.unbind(-1):
        floor = 1e-12 * column.norm(dim=-1, keepdim=True)
        for earlier in done:
            column = column - earlier * (earlier * column).sum(-1, keepdim=True)
        length = column.norm(dim=-1, keepdim=True)
        done.append(torch.where(length <= floor, 0.0, column / length))
    return torch.stack(done, -1)
