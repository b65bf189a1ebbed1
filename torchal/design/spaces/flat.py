"""The part of a box on which linear equalities hold."""

from functools import cached_property

import torch
from torch import Tensor

_ROUNDING = 1e-9
"""How far off an equality a row may be, where each input's range is 1."""
_SWEEPS = 20


class Flat:
    """Rows from `low` to `high` with `rows @ normals.T == levels`.

    Distances are in units of `scales`. An input whose scale is 0 is never moved.
    """

    def __init__(
        self, normals: Tensor, levels: Tensor, low: Tensor, high: Tensor, scales: Tensor
    ) -> None:
        self.normals, self.levels, self.low, self.high = normals, levels, low, high
        self.scales = scales

    @classmethod
    def of(cls, probes: Tensor, values: Tensor, low: Tensor, high: Tensor, moves: Tensor) -> "Flat":
        """Where linear functions are 0, given their `values`, (n, m), at the `probes`."""
        span = torch.where(high > low, high - low, 1.0)
        unit = torch.cat([(probes - low) / span, probes.new_ones(len(probes), 1)], 1)
        found = values / values.abs().amax(0).clamp(min=1e-300)
        planes = torch.linalg.pinv(unit, rtol=1e-10) @ found.nan_to_num(0.0, 0.0, 0.0)
        if not (unit @ planes - found).abs().max() < _ROUNDING:
            raise ValueError(
                "equality is not linear in the inputs; give sums such as x[:, 0] + 2*x[:, 1] - 1, "
                "or solve for one input inside the model."
            )
        if planes.shape[1] > 1:  # orthogonal ones are met in few sweeps, and repeats drop out
            basis, sizes, _ = torch.linalg.svd(planes, full_matrices=False)
            planes = basis[:, sizes > _ROUNDING]
        normals = planes[:-1].T.where(planes[:-1].T.abs() > 1e-13, 0.0) / span
        return cls(normals, normals @ low - planes[-1], low, high, span * moves)

    @cached_property
    def is_solvable(self) -> bool:
        """Whether the inputs that move can meet every equality."""
        rank = torch.linalg.matrix_rank(self.normals * self.scales, atol=_ROUNDING)
        return int(rank) == len(self.levels)

    @property
    def is_always_reached(self) -> bool:
        """Whether `project` lands every row on the flat."""
        is_plain = len(self.levels) == 1 and not self.normals[0, self.scales == 0].any()
        return is_plain and bool(self.contains(self.project(self.low)))

    def contains(self, rows: Tensor) -> Tensor:
        return (self._excess(rows).abs() < _ROUNDING).all(-1)

    def project(self, rows: Tensor) -> Tensor:
        """The closest rows on the flat, or ones near it if the ends allow none."""
        low, high, scales = (each.to(rows.device) for each in (self.low, self.high, self.scales))
        planes = list(zip(self.normals.to(rows.device), self.levels.tolist(), strict=True))
        for normal, level in planes * (1 if len(planes) == 1 else _SWEEPS):
            # The projection is clamp(rows - shift * pull), whose level falls piecewise linearly.
            pull = normal * scales.square()
            knots = torch.cat([(rows - high) / pull, (rows - low) / pull], -1)
            knots = knots.nan_to_num(0.0, 0.0, 0.0).sort().values
            sums = (rows[..., None, :] - knots[..., None] * pull).clamp(low, high) @ normal
            after = (sums >= level).sum(-1, keepdim=True).clamp(1, knots.shape[-1] - 1)
            above, below = sums.gather(-1, after - 1), sums.gather(-1, after)
            share = ((above - level) / (above - below)).nan_to_num(0.0).clamp(0, 1)
            rows = rows - knots.gather(-1, after - 1).lerp(knots.gather(-1, after), share) * pull
        rows = rows.clamp(low, high)
        if len(planes) > 1:
            rows = self._settled(rows, (rows > low) & (rows < high)).clamp(low, high)
        noise = 1e-15 * scales
        return rows.where(rows > low + noise, low).where(rows < high - noise, high)

    def move(self, origins: Tensor, offsets: Tensor) -> Tensor:
        """Inputs that are off their ends make up the difference, so a row keeps to its face."""
        low, high = self.low.to(origins.device), self.high.to(origins.device)
        free = (origins > low) & (origins < high)
        rows = self._settled((origins + offsets).clamp(low, high), free)
        is_outside = (rows.clamp(low, high) != rows).any(-1)
        astray = torch.where(is_outside | (self._excess(rows).abs().amax(-1) > 1e-14))
        return rows.index_put_(astray, self.project(rows[astray])) if len(astray[0]) else rows

    def solved(self, rows: Tensor) -> Tensor:
        """Rows on the flat, though not always within the ends. Uniform rows stay uniform."""
        return self._settled(rows, self._pivots)

    @cached_property
    def _pivots(self) -> Tensor:
        """The inputs to solve for: those that the equalities lean on most."""
        from scipy.linalg import qr  # slow to import

        order = qr(self.normals * self.scales, mode="r", pivoting=True)[1][: len(self.levels)]
        return torch.zeros_like(self.low, dtype=torch.bool).index_fill_(
            0, torch.from_numpy(order).long(), True
        )

    def _excess(self, rows: Tensor) -> Tensor:
        return rows @ self.normals.T.to(rows.device) - self.levels.to(rows.device)

    def _settled(self, rows: Tensor, free: Tensor) -> Tensor:
        """The least change of the `free` inputs that meets the equalities, where one does."""
        normals = self.normals.to(rows.device)
        if len(normals) == 1:  # far quicker, and a mixture's search spends much of its time here
            pull = normals[0] * self.scales.square().to(rows.device) * free
            return rows.addcmul(
                self._excess(rows), pull / (pull @ normals.T).clamp(min=1e-300), value=-1
            )
        pulls = normals * (self.scales.square().to(rows.device) * free)[..., None, :]
        shifts = self._excess(rows)[..., None, :] @ torch.linalg.pinv(pulls @ normals.T)
        return rows - (shifts @ pulls)[..., 0, :]
