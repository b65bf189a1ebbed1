"""Why no design exists, put for someone who has study.toml and no Python."""

from collections.abc import Iterator
from contextlib import contextmanager

from torchal.errors import InestimableError, TargetError, TooFewRunsError
from torchal.prose import counted, listed


@contextmanager
def in_plain_words() -> Iterator[None]:
    try:
        yield
    except InestimableError as error:
        raise ValueError(
            "No plan can reach the goal: at the guesses, these settings do not determine "
            f"{listed(error.undetermined)}. Add settings, change the guesses, or fix a parameter."
        ) from error
    except TooFewRunsError as error:
        raise ValueError(
            f"The round is too small for the goal; ask for {counted(error.more, 'more run')}."
        ) from error
    except TargetError as error:
        raise ValueError(
            "The goal cannot be aimed at from these guesses; change them or, for a parameter near "
            "0, ask for it within a number, not within a percentage or a fold."
        ) from error
