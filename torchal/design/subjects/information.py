"""What one subject's samples say of a population's means and variances.

The model is linearised in the subject's own effects, at the means. As is usual, what the spread of
the responses says of the means is left out, so the two blocks of the information are separate.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchal.models.adapted import AdaptedModel
from torchal.models.group_sd import GroupSd
from torchal.models.model import BoundModel
from torchal.models.quantities import entry_indices, entry_names
from torchal.numerics.information import root_of
from torchal.numerics.linalg import identity_like
from torchal.numerics.optimiser.curvature import Limits


class VaryingModel(AdaptedModel):
    """After the base's parameters come the variances that a fit would estimate: "var(name)" for
    each random one, "var(noise)" for sd^2, and "var(floor)" for growing noise's at a mean of 0.
    """

    def __init__(self, base: BoundModel, random: Mapping[str, GroupSd | None]) -> None:
        stated: dict[int, GroupSd] = {}
        for name, sd in random.items():
            if sd is None:
                raise ValueError(
                    f"A design depends on how much {name} varies; give its sd, as in "
                    f"random={{{name!r}: 0.3}}."
                )
            stated |= dict.fromkeys(entry_indices(base, [name], "random"), sd)
        names, means = entry_names(base), base.start
        free = sorted(entry for entry, sd in stated.items() if sd.kind != "known")
        known = sorted(set(stated) - set(free))
        variances = {f"var({names[e]})": means.new_tensor(stated[e].sd ** 2) for e in free}
        variances |= _noise_variances(base)
        added = sum(each.numel() for each in variances.values())
        ends = zip(base.limits, (0.0, torch.inf, True), strict=True)
        limits = Limits(*(pad(field, (0, added), value=end) for field, end in ends))
        start = base.unflatten(means) | variances
        super().__init__(base, start, limits, pad(base.prior_precision, (0, added)))
        self._random, self._free = free + known, len(free)
        self._known = means.new_tensor([stated[entry].sd ** 2 for entry in known])

    def jacobian(self, theta: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        size = len(self.base.start)
        outputs, jacobian = self.base.jacobian(theta[:, :size], x)
        return outputs, pad(jacobian, (0, theta.shape[1] - size))

    def schedule_factors(self, theta: Tensor, schedules: Tensor) -> Tensor:
        """Roots, (S, n, P, P), of the information of subjects with these rows, (n, m, ...)."""
        size, count = len(self.base.start), len(self._random)
        means, free, noise = theta.tensor_split([size, size + self._free], 1)
        outputs, jacobian = self.base.jacobian(means, schedules.flatten(0, 1)[None])
        factors, growth = (
            each.unflatten(1, schedules.shape[:2]).flatten(2, 3)
            for each in self._whitened(outputs, jacobian, noise)
        )
        variances = torch.cat([free, self._known.expand(len(theta), -1)], 1)
        units = means.where(self.base.positive, 1.0)[:, self._random] * variances.sqrt()
        effects = factors[..., self._random] * units[:, None, None]
        # With the effects' prior under them, a root's last block is what is left for the means.
        joint = torch.cat([effects, factors], 3)
        prior = identity_like(joint)[:count].expand(*joint.shape[:2], -1, -1)
        root = root_of(torch.cat([joint, prior], 2))
        own = torch.cholesky_inverse(root[..., :count, :count], upper=True)
        spread = _variance_root(effects, own, growth, free)
        upper = pad(root[..., count:, count:], (0, spread.shape[-1]))
        return torch.cat([upper, pad(spread, (size, 0))], 2)

    def _whitened(self, outputs: Tensor, jacobian: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Fisher factors for the means, and the log noise's slopes in its r variances, (..., r)."""
        likelihood, count = self.likelihood, self.output_count
        if noise.numel() == 0:
            return likelihood.factors(outputs, jacobian), jacobian[..., :0]
        noise, power = noise.view(len(noise), 1, -1, count), float(likelihood.growth[0])
        level = outputs.square() if power else torch.ones_like(outputs)
        levels = torch.stack([level, torch.ones_like(level)], 2)[:, :, : noise.shape[2]]
        parts = levels * noise ** (1 / (power or 1))
        # Censoring at the likelihood's limits leaves this share of a sample's information.
        kept = likelihood.factors(outputs, torch.ones_like(jacobian[..., :1])).square()
        kept = kept / likelihood.information(outputs)[..., None]
        slopes = (parts / parts.sum(2, keepdim=True) / noise).diag_embed().transpose(2, 3)
        variance = parts.sum(2)[..., None] ** (power or 1)
        return jacobian * (kept / variance).sqrt(), kept.sqrt() * slopes.flatten(3)


def _noise_variances(model: BoundModel) -> dict[str, Tensor]:
    likelihood, count = model.likelihood, model.output_count
    if likelihood.estimates_dispersion:
        raise ValueError(
            f"A design for subjects weighs their variation against the noise, which {likelihood} "
            "leaves open; give its sd."
        )
    if not likelihood.traits(count, model.device).is_normal:
        return {}
    power, floor = map(float, likelihood.growth)
    ones = model.start.new_ones(count)
    scale = (ones * likelihood.noise_variance(ones) / (1 + floor**2) ** power).squeeze(0)
    return {"var(noise)": scale} | ({"var(floor)": scale * floor ** (2 * power)} if floor else {})


def _variance_root(effects: Tensor, own: Tensor, growth: Tensor, variances: Tensor) -> Tensor:
    """A root of tr(V^-1 dV V^-1 dV') / 2, where V = I + Z Z', in time linear in the samples.

    Z is the `effects`, and `own` is (I + Z'Z)^-1. The first of them have `variances` to estimate,
    and the diagonal of V has the slopes `growth` in the noise's.
    """
    count, pulled = variances.shape[1], effects @ own
    seen = (effects.mT @ pulled)[..., :count, :count].square()
    between = seen / (variances[:, None, :, None] * variances[:, None, None])
    across = (pulled[..., :count].square() / variances[:, None, None]).mT @ growth
    leverage = (pulled * effects).sum(3, keepdim=True)
    overlaps = torch.einsum("snma,snmi,snmj->snaij", growth, pulled, effects)
    within = growth.mT @ ((1 - 2 * leverage) * growth)
    within += overlaps.flatten(3) @ overlaps.mT.flatten(3).mT
    matrix = torch.cat([torch.cat([between, across], 3), torch.cat([across.mT, within], 3)], 2) / 2
    scales = matrix.diagonal(dim1=2, dim2=3).clamp(min=1e-300).sqrt()[:, :, None]
    spectrum, directions = torch.linalg.eigh((matrix / scales / scales.mT).nan_to_num(0.0, 0, 0))
    return (spectrum * (spectrum > 1e-10)).sqrt()[..., None] * directions.mT * scales
