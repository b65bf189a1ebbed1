import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

import torchal as tal
from tests.pool.networks import Wired, normal, perceptron
from torchal.pool import factors, select

POOL = normal(70, 3)
MODEL = tal.Model(perceptron(3, 6, 1), tal.Gaussian())


class Labelled(data.Dataset):
    def __init__(self, rows=POOL):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index].numpy(), "label"


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(POOL)


class Scaled(data.TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] / 256, 0


def memory_map(folder):
    np.save(folder / "pool.npy", POOL.numpy())
    return np.load(folder / "pool.npy", mmap_mode="r")


KINDS = {
    "array": lambda folder: POOL.double().numpy()[::-1].copy()[::-1],
    "list": lambda folder: POOL.tolist(),
    "frame": lambda folder: pd.DataFrame(POOL.numpy(), index=range(500, 570)),
    "memory map": memory_map,
    "tensor data set": lambda folder: data.TensorDataset(POOL, torch.zeros(70)),
    "transforming data set": lambda folder: Scaled(256 * POOL),
    "data set": lambda folder: Labelled(),
    "stream": lambda folder: Stream(),
    "loader": lambda folder: data.DataLoader(Labelled(), batch_size=4),
    "shuffled loader": lambda folder: data.DataLoader(Labelled(), 32, shuffle=True, drop_last=True),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("width", [None, 16])
def test_every_kind_of_pool_gives_the_same_picks_in_small_chunks(
    kind, width, tmp_path, monkeypatch
):
    expected = select(MODEL, POOL, 10, given=POOL, target=POOL, width=width)
    monkeypatch.setattr(factors, "tile_size", lambda device: 75)
    source, state = KINDS[kind](tmp_path), torch.get_rng_state()
    picked = select(MODEL, source, 10, given=source, target=source, width=width)
    assert picked.indices.equal(expected.indices)
    assert torch.get_rng_state().equal(state)


def test_a_loader_over_some_rows_is_numbered_as_its_data_set():
    subset = torch.arange(5, 70, 2)
    loader = data.DataLoader(Labelled(), 8, sampler=data.SubsetRandomSampler(subset.tolist()))
    expected = subset[select(MODEL, POOL[subset], 20, exclude=[0, 1]).indices]
    assert select(MODEL, loader, 20, exclude={4, 5, 7}).indices.equal(expected)

    spoilt = POOL.index_fill(0, torch.tensor(41), torch.nan)
    with pytest.raises(ValueError, match="pool holds nan in row 41"):
        select(MODEL, data.DataLoader(Labelled(spoilt), 8, sampler=subset.tolist()), 3)


@pytest.mark.parametrize(
    "sampler", [data.RandomSampler(range(20)), data.WeightedRandomSampler([1] * 20 + [0] * 50, 5)]
)
def test_rows_that_a_sampler_never_gives_are_never_picked(sampler):
    picked = select(MODEL, data.DataLoader(Labelled(), 8, sampler=sampler), 10)
    assert picked.indices.equal(select(MODEL, POOL[:20], 10).indices)


def test_a_stream_that_shuffles_is_no_pool_but_may_be_given():
    class Shuffled(data.IterableDataset):
        def __iter__(self):
            self.shift = getattr(self, "shift", 0) + 1
            return iter(POOL.roll(self.shift, 0))

    with pytest.raises(ValueError, match="switch off its shuffling"):
        select(MODEL, Shuffled(), 3)
    expected = select(MODEL, POOL, 3, given=POOL)
    assert select(MODEL, POOL, 3, given=Shuffled()).indices.equal(expected.indices)


def test_longer_sequences_go_fewer_at_a_time(monkeypatch):
    monkeypatch.setattr(factors, "memory_budget", lambda device: 32_000)
    chunks, compute = [], factors.FromGradients._compute
    monkeypatch.setattr(
        factors.FromGradients,
        "_compute",
        lambda self, x: chunks.append(x.shape) or compute(self, x),
    )
    module = Wired(lambda m, x: m.body(x).mean(1), body=perceptron(3, 6, 1))
    sequences = [*normal(40, 1, 3), *normal(40, 200, 3)]
    select(tal.Model(module, tal.Gaussian()), data.DataLoader(sequences, 8), 3, width=16)
    assert chunks[0][:2] == (40, 1)
    assert max(count * length for count, length, _ in chunks) <= 1000


def test_excluded_rows_may_be_a_mask():
    mask = torch.arange(70) % 7 > 0
    assert sorted(select(MODEL, POOL, 10, exclude=mask).indices.tolist()) == list(range(0, 70, 7))


@pytest.mark.parametrize("width", [None, 16])
def test_batches_may_be_padded_to_different_lengths(width):
    sentences = [torch.arange(1, 2 + i % 9) * (1 + i // 9) for i in range(27)]
    parts = {"words": nn.Embedding(30, 4, padding_idx=0), "head": perceptron(4, 3, 1)}
    model = tal.Model(Wired(lambda m, x: m.head(m.words(x).sum(1)), **parts), tal.Gaussian())
    loader = data.DataLoader(sentences, 4, collate_fn=lambda batch: pad_sequence(batch, True))
    expected = select(model, pad_sequence(sentences, True), 5, width=width)
    assert select(model, loader, 5, width=width).indices.equal(expected.indices)


@pytest.mark.parametrize("width", [None, 16])
def test_whole_numbers_reach_a_float_network_as_floats(width):
    pixels = (40 * POOL).abs().to(torch.uint8) // 20
    expected = select(MODEL, pixels.float(), 5, width=width).indices
    assert select(MODEL, pixels.numpy(), 5, width=width).indices.equal(expected)


def test_a_frames_columns_are_matched_by_name():
    model = tal.Model(tal.Formula("a * x + b * z**2", {"a": 1, "b": 1}), tal.Gaussian())
    frame = pd.DataFrame({"note": "text", "z": POOL[:, 1], "x": POOL[:, 0]})
    assert select(model, frame, 6).indices.equal(select(model, POOL[:, :2], 6).indices)


def test_given_and_target_frames_are_matched_to_the_pools_columns():
    frame = pd.DataFrame(POOL.numpy(), columns=["a", "b", "c"])
    swapped = frame[["c", "a", "b"]]
    expected = select(MODEL, POOL, 6, given=POOL[:9], target=POOL[9:20])
    assert select(MODEL, frame, 6, given=swapped[:9], target=swapped[9:20]).gains.equal(
        expected.gains
    )


def test_what_cannot_be_a_pool_is_refused():
    for sparse in (POOL.to_sparse(), scipy.sparse.csr_array(POOL.numpy())):
        with pytest.raises(TypeError, match="pool is sparse"):
            select(MODEL, sparse, 3)
    with pytest.raises(TypeError, match="unknown length"):
        select(MODEL, data.Dataset(), 3)
    with pytest.raises(TypeError, match="read only once"):
        select(MODEL, iter(POOL), 3)


@pytest.mark.parametrize("width", [None, 16])
def test_fractions_are_never_cut_to_suit_a_pool_of_whole_numbers(width):
    module = Wired(lambda m, x: m.body(x / 2), body=perceptron(3, 6, 1))
    model, whole = tal.Model(module, tal.Gaussian()), (3 * POOL).long()
    expected = select(model, whole.float(), 5, given=POOL, width=width)
    assert select(model, whole, 5, given=POOL, width=width).gains.equal(expected.gains)

    words = tal.Model(nn.Sequential(nn.Embedding(9, 4), nn.Flatten()), tal.Gaussian())
    with pytest.raises(ValueError, match=r"takes whole numbers, but an input is 2\.5"):
        select(words, [1, 2.5, *range(9), *range(9)], 3, width=width)
