"""The error that users can act on."""

from collections.abc import Iterable
from difflib import get_close_matches


class DistRecError(Exception):
    """A problem with the input, the settings or the machine. Commands print it as one line."""


class Diverged(DistRecError):
    """Training reached values that are not finite."""


def nearest(word: str, known: Iterable[str]) -> str:
    """The known name most like `word`. A key also matches by its last part: `alpha`, `model.alpha`."""
    names = sorted(known)
    tails = {name.rpartition(".")[2]: name for name in names}
    [match] = get_close_matches(word, [*names, *tails], n=1, cutoff=0)
    return match if match in names else tails[match]


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
