"""Ways to choose the next rows, behind one signature."""

import contextlib
import io
import itertools
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch import Tensor

import torchal as tal

Picker = Callable[[tal.Model, Tensor, Tensor, int, int], Tensor]
"""Takes the model, the pool, the labelled inputs, n and a seed. Gives n indices into the pool."""

PEER_NOISE = 1e-3
"""bmdal_reg's noise sd, for a kernel scaled to a mean diagonal of 1."""

_PEER_SETTINGS: dict[str, dict[str, Any]] = {
    "bait": {
        "kernel_transforms": [("rp", [512]), ("train", [PEER_NOISE, None])],
        "bait_sigma": PEER_NOISE,
        "overselection_factor": 1.0,
        "allow_float64": True,
    },
    "lcmd": {"kernel_transforms": [("rp", [512])]},
}


def _torchal(model: tal.Model, pool: Tensor, given: Tensor, n: int, seed: int) -> Tensor:
    return tal.select(model, pool, n, given=given, seed=seed).indices


def _random(model: tal.Model, pool: Tensor, given: Tensor, n: int, seed: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(seed).choice(len(pool), n, replace=False))


@torch.no_grad()
def _margin(model: tal.Model, pool: Tensor, given: Tensor, n: int, seed: int) -> Tensor:
    """The rows whose two likeliest classes are closest in probability."""
    first, second = model.module(pool).softmax(1).topk(2).values.T
    return (first - second).argsort()[:n].cpu()


@torch.no_grad()
def _badge(model: tal.Model, pool: Tensor, given: Tensor, n: int, seed: int) -> Tensor:
    """k-means++ on a linear head's gradients at its own guesses (Ash and others 2020)."""
    chances = model.module(pool).softmax(1)
    errors = chances - torch.nn.functional.one_hot(chances.argmax(1), chances.shape[1])
    lengths = errors.square().sum(1) * pool.square().sum(1)
    generator, picks = torch.Generator().manual_seed(seed), [int(lengths.argmax())]
    nearest = torch.full_like(lengths, torch.inf)
    while len(picks) < n:
        last = picks[-1]
        distances = lengths + lengths[last] - 2 * (errors @ errors[last]) * (pool @ pool[last])
        nearest = nearest.minimum(distances.clamp(min=1e-30))
        nearest[last] = 0
        picks.append(int(torch.multinomial(nearest, 1, generator=generator)))
    return torch.tensor(picks)


def _typiclust(model: tal.Model, pool: Tensor, given: Tensor, n: int, seed: int) -> Tensor:
    """The densest row of each large cluster that has few labels (Hacohen and others 2022)."""
    rows, count = torch.cat([pool, given]), min(len(given) + n, 500)
    means = KMeans(count, init="random", n_init=1, max_iter=15, random_state=seed).fit(rows)
    cluster, is_open = torch.from_numpy(means.labels_), torch.arange(len(rows)) < len(pool)
    sizes, labels = (torch.bincount(part, minlength=count) for part in (cluster, cluster[~is_open]))
    order = [c for c in (labels * len(rows) - sizes).argsort().tolist() if sizes[c] > 5]
    picks: list[int] = []
    for place in itertools.cycle(order):
        (members,) = torch.where((cluster == place) & is_open)
        if len(members):
            distances = torch.cdist(rows[members], rows[members]).sort().values
            picks.append(
                int(members[distances[:, : min(20, len(members) // 2) + 1].sum(1).argmin()])
            )
            is_open[picks[-1]] = False
        if len(picks) == n:
            break
    return torch.tensor(picks)


def load_peer() -> tuple[Any, Any]:
    vars(np).setdefault("Inf", np.inf)  # bmdal_reg predates NumPy 2
    from bmdal_reg.bmdal.algorithms import select_batch
    from bmdal_reg.bmdal.feature_data import TensorFeatureData

    return select_batch, TensorFeatureData


def _peer(method: str, model: tal.Model, pool: Tensor, given: Tensor, n: int, seed: int) -> Tensor:
    select_batch, wrap = load_peer()
    torch.manual_seed(seed)
    data = {"train": wrap(given), "pool": wrap(pool)}
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        indices, details = select_batch(
            n, [model.module], data, None, "grad", selection_method=method, **_PEER_SETTINGS[method]
        )
    if details["selection_status"] is not None:
        raise RuntimeError(f"bmdal_reg's {method} reports: {details['selection_status']}")
    return indices.cpu()


PICKERS: dict[str, Picker] = {
    "torchal": _torchal,
    "random": _random,
    "margin": _margin,
    "bmdal_reg BAIT": partial(_peer, "bait"),
    "bmdal_reg LCMD": partial(_peer, "lcmd"),
    "BADGE": _badge,
    "TypiClust": _typiclust,
}

PEERS = [name for name in PICKERS if name.startswith("bmdal_reg") and find_spec("bmdal_reg")]
"""Empty where the package is not installed."""
