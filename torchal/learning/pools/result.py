"""What a run on a pool found."""

import math
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from torchal.estimation.result import Fit
from torchal.learning.pools.sample import ErrorEstimate
from torchal.learning.run.result import Result


@dataclass(frozen=True, repr=False)
class PoolResult(Result):
    """The `Result` of a run on a `Pool`. Its `x` is in the pool's own form, and it has no stages.

    With `train`, its `fit` is a `Trained`.
    """

    indices: Tensor
    """Every labelled row, (n,), in the order of `y`: those given, picked and tested."""
    skipped: Tensor
    """The rows that were asked for and passed over."""
    test: ErrorEstimate | None
    """What the test sample says of the fit's error, if there is one."""

    @cached_property
    def contradicted(self) -> bool | None:
        return super().contradicted if isinstance(self.fit, Fit) else None

    @cached_property
    def error(self) -> float:
        """The test sample's estimate. With none it is as for any `Result`, or NaN with `train`."""
        if self.test is not None:
            return self.test.estimate
        return super().error if isinstance(self.fit, Fit) else math.nan

    def __repr__(self) -> str:
        skipped = f", {len(self.skipped)} skipped" * bool(len(self.skipped))
        tested = "" if self.test is None else f"; {self.test}"
        return f"PoolResult({len(self.y)} labels{skipped}{tested})\n{self.fit!r}"
