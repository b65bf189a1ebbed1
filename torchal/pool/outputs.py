"""The few combinations of a module's outputs that carry most of a row's information."""

import numpy as np
import torch
from torch import Tensor, nn

from torchal.models.derivatives.batch import Batch, Inputs, row_shapes
from torchal.models.derivatives.probe import Probe
from torchal.models.derivatives.snapshot import gradient
from torchal.models.likelihoods import Likelihood
from torchal.pool.calibration import Calibration, calibration

_ITERATIONS = 2
_MASKS = ("decoder_attention_mask", "attention_mask", "pixel_mask")


def padding_mask(rows: Inputs, shape: torch.Size, token: int | None = None) -> Tensor | None:
    """Which positions, of this shape, are real: by the rows' own mask, or by a padding token."""
    if isinstance(rows, Batch):
        masks = [rows.parts[key] != 0 for key in _MASKS if key in rows.parts]
    else:
        masks = [] if token is None else [rows != token]
    return next((mask for mask in masks if mask.shape == shape), None)


class Positions:
    """Where a module's outputs for each token or pixel lie, and which of them are padding."""

    def __init__(self, probe: Probe) -> None:
        shape, inputs = tuple(probe.snapshot.output_shape), row_shapes(probe.rows)
        count = len(shape) - 1
        # The positions' axes are those of an input. Failing that, torch's layers settle it.
        is_first = any(each[-count:] == shape[1:] for each in inputs)
        if is_first == any(shape[:-1] in (each[:count], each[-count:]) for each in inputs):
            is_first = count > 1 or probe.last_step == "convolution"
        self.axis = 1 if is_first else -1
        """That of the channels, in a batch of outputs."""
        self.channels = shape[0 if is_first else -1]
        tables = (m for m in probe.snapshot.module.modules() if isinstance(m, nn.Embedding))
        self._padding = getattr(next(tables, None), "padding_idx", None)

    def read(self, outputs: Tensor, rows: Inputs) -> tuple[Tensor, Tensor]:
        """The outputs as (n, T, c), and a mask, (n, T), of the positions that count."""
        outputs = outputs.movedim(self.axis, -1)
        mask = padding_mask(rows, outputs.shape[:-1], self._padding)
        mask = torch.ones_like(outputs[..., 0], dtype=torch.bool) if mask is None else mask
        return outputs.flatten(1, -2), mask.flatten(1)

    def write(self, weights: Tensor, outputs: Tensor) -> Tensor:
        """Weights, (n, r, T, c), in the layout of these outputs: (n, r, ...)."""
        weights = weights.unflatten(2, outputs.movedim(self.axis, -1).shape[1:-1])
        return weights if self.axis == -1 else weights.movedim(-1, 2)


class Responses:
    """Turns outputs into the `rank` combinations of them that stand for a row's response."""

    def __init__(
        self, likelihood: Likelihood, channels: int, positions: Positions | None, seed: int
    ) -> None:
        likelihood.check_outputs(channels)
        self._likelihood, self._positions, self._seed = likelihood, positions, seed
        traits = likelihood.traits(channels, "cpu")
        self.channels, self.is_choice = channels, traits.is_choice
        self.is_classifier = traits.is_choice or (traits.trials == 1 and channels == 1)
        self.has_positions = positions is not None
        self.full_rank = channels - traits.is_choice
        """That of one position's information: a shift of all the logits changes nothing."""
        self.calibration = Calibration()

    def calibrate(self, outputs: list[Tensor], chunks: list[Inputs], labelled: int) -> None:
        logits = [values[mask] for values, mask in map(self._read, outputs, chunks)]
        joined = torch.cat(logits)
        labels = labelled * len(joined) // sum(map(len, chunks))
        sample = self._as_choice(joined[:: -(-joined.numel() // 2**22) or 1])
        self.calibration = calibration(sample, labels)

    def weights(self, outputs: Tensor, rows: Inputs, rank: int) -> tuple[Tensor, Tensor]:
        """The combinations, (n, rank, ...), and each row's predicted class, (n,)."""
        values, mask = self._read(outputs, rows)
        values = self.calibration(values.double()).where(mask[..., None], 0)
        each = (
            rank if self._positions is None else min(1 if self.is_choice else rank, self.channels)
        )
        factors = leading_factors(self._likelihood, values.flatten(0, 1), each, self._seed)
        # An undefined output may have a finite gradient.
        factors = factors.unflatten(0, mask.shape) + 0 * values[:, :, None]
        classes = self._as_choice(values).argmax(-1)
        if self._positions is None:
            return factors[:, 0], classes[:, 0]
        # With random signs, the positions' information adds up on average. They follow a row's own
        # positions, so that padding changes nothing.
        factors = factors * mask[..., None, None]
        signs = np.random.default_rng(self._seed).random((mask.shape[1], rank, each)) < 0.5
        mixing = (2 * torch.from_numpy(signs).to(factors) - 1)[mask.cumsum(1) - 1] / rank**0.5
        least_sure = factors.square().sum((2, 3)).argmax(1, keepdim=True)
        weights = self._positions.write((mixing @ factors).transpose(1, 2), outputs)
        return weights, classes.gather(1, least_sure)[:, 0]

    def _read(self, outputs: Tensor, rows: Inputs) -> tuple[Tensor, Tensor]:
        if self._positions is not None:
            return self._positions.read(outputs, rows)
        return outputs[:, None], torch.ones_like(outputs[:, :1], dtype=torch.bool)

    def _as_choice(self, logits: Tensor) -> Tensor:
        return logits if self.channels > 1 else torch.cat([torch.zeros_like(logits), logits], -1)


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
    if likelihood.traits(count, outputs.device).is_choice:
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
