"""Plans in which one run at a time gives way to one of a few others, that no list need hold."""

import math

import torch
from torch import Tensor
from torch.linalg import vecdot

from torchal.design.exact.exchange import Terms

HOT = 6.0
"""The first temperature of a search, as a change in the loss times the runs and the parameters."""


class Swaps:
    """B plans under S terms, for runs of one row each.

    It holds W, with W W' = M^-1, and for a trace C W under it. So badly scaled factors cost only
    the square root of their condition.
    """

    def __init__(self, terms: Terms, root: Tensor, basis: Tensor) -> None:
        """`root`, (S, B, P, P), is W for the terms, and `basis`, (S, P, P), lifts the options."""
        parts = [basis] if terms.target is None else [basis, terms.target]
        self._stack = (torch.cat(parts, 1)[:, None] @ root).flatten(0, 1)
        self._weights, self._size = terms.weights[:, None, None], root.shape[-1]

    def exchange(self, options: Tensor, noise: Tensor) -> Tensor:
        """Put the best of `options`, (S, B, J, P), in place of the first, and say which, (B,).

        `noise`, (B, J), is added to what each would take off the loss.
        """
        rows = options.flatten(0, 1).bmm(self._stack[:, : self._size])
        own, cross = 1 + vecdot(rows, rows), rows.bmm(rows[:, :1].mT)[..., 0]
        spare = 2 - own[:, :1]
        gains = ratio = torch.addcmul(own * spare, cross, cross)
        if (target := self._stack[:, self._size :]).numel():
            seen = rows.bmm(target.mT)
            norms, shared = vecdot(seen, seen), seen.bmm(seen[:, :1].mT)[..., 0]
            fall = (spare * norms + 2 * cross * shared - own * norms[:, :1]) / ratio
            gains = 1 / (1 - fall / target.square().sum((1, 2))[:, None])
        gains = gains.log().masked_fill_(ratio < 1e-6, -math.inf).view(options.shape[:3])
        best = ((gains * self._weights).sum(0) + noise).nan_to_num_(-math.inf, -math.inf).argmax(1)
        if best.any():
            each = torch.arange(len(rows), device=rows.device), best.repeat(len(options))
            entering, length = rows[each][:, None], own[each][:, None, None]
            shrunk = entering / -(length + length.sqrt())
            leaving = rows[:, :1].addcmul(shrunk, cross[each][:, None, None])
            left = ratio[each][:, None, None] / length
            self._stack.addcmul_(self._stack.bmm(entering.mT), shrunk)
            self._stack.addcmul_(self._stack.bmm(leaving.mT), leaving / (left + left.sqrt()))
        return best
