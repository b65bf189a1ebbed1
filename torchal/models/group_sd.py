"""What is known beforehand of how much a parameter varies between groups."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from torchal.models.arrays import as_names, require_positive


@dataclass(frozen=True)
class GroupSd:
    """The sd of a parameter between groups: of its logarithm, if it is positive.

    As a "start", `sd` is a guess that the data replace. As a "prior", it is the scale of a
    half-normal prior, which intervals average over, so that even one group will do. A "known" sd
    is taken as it is, and may be 0.
    """

    sd: float
    kind: Literal["start", "prior", "known"] = "start"

    def __post_init__(self) -> None:
        if self.kind not in ("start", "prior", "known"):
            raise ValueError(f"kind={self.kind!r} is not valid; use 'start', 'prior' or 'known'.")
        if self.kind != "known" or self.sd != 0:
            object.__setattr__(self, "sd", require_positive(self.sd, "The sd between groups"))


Random: TypeAlias = Collection[str] | Mapping[str, float | GroupSd | None]


def read_random(random: Random) -> dict[str, GroupSd | None]:
    """Each name, with what is said of its sd."""
    if not isinstance(random, Mapping):
        return dict.fromkeys(as_names(random, "random"))
    return {
        name: sd if isinstance(sd, GroupSd | None) else GroupSd(sd) for name, sd in random.items()
    }
