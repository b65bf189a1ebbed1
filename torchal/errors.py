"""The errors that a caller may want to tell apart. Importing them needs no torch."""

from collections.abc import Sequence

__all__ = [
    "ConvergenceWarning",
    "DesignError",
    "InestimableError",
    "ModuleError",
    "OffsetError",
    "ReadError",
    "TargetError",
    "TooFewRunsError",
    "UndefinedError",
]


class ModuleError(ValueError):
    """The module cannot be used as it is written: it mixes rows, is random or hides a gradient."""


class UndefinedError(ValueError):
    """The model or a quantity has no finite value or gradient; at input number `row`, if known."""

    def __init__(self, message: str, row: int | None = None) -> None:
        super().__init__(message)
        self.row = row


class ReadError(ValueError):
    """A file or a table cannot be read as it is."""


class DesignError(ValueError):
    """No design meets the request."""


class InestimableError(DesignError):
    """No design on the space can estimate the target: the `undetermined` parameters stay open."""

    def __init__(self, message: str, undetermined: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.undetermined = list(undetermined)


class TooFewRunsError(DesignError):
    """The plan needs `more` runs to estimate the target."""

    def __init__(self, message: str, more: int = 1) -> None:
        super().__init__(message)
        self.more = more


class OffsetError(DesignError):
    """Inputs lie so far from 0 that rounding hides parameters; subtract a constant from them."""


class TargetError(DesignError):
    """The target's gradient is zero or not finite, so no design is better than another."""


class ConvergenceWarning(UserWarning):
    """A fit stopped short of an optimum, or there is none."""
