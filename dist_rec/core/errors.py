"""The error that users can act on, and messages without secrets."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_OUT_OF_MEMORY = "out of memory"
# It is `user:password@`, where the colon is not a port's, or the lone token of an HTTP URL.
URL_LOGIN = re.compile(
    r"(?::/+(?=[^/:@?\s]{0,256}:(?!\d+[/?]))|https?:/+(?=[^/:@?\s]{1,2048}@))"
    r"(?P<login>\S{1,2048}?(?:@[^/?@\s]{0,256}){0,8})@",
    re.IGNORECASE,
)
_SECRET_PARAMETER = re.compile(
    r"([?&;][\w.-]{0,40}(?:sig|signature|token|secret|password|pwd|credential|key|keyid)=)[^&\s'\"]+",
    re.IGNORECASE,
)


def masked(text: str) -> str:
    """Return the text with `***` for the login and the secret parameters of each URL in it."""
    text = URL_LOGIN.sub(lambda url: f"{url[0][: url.start('login') - url.start()]}***@", text)
    return _SECRET_PARAMETER.sub(r"\1***", text)


class DistRecError(Exception):
    """A problem with the input, the settings or the machine. Commands print it as one line."""

    def __init__(self, *texts: str) -> None:
        super().__init__(*map(masked, texts))


class Diverged(DistRecError):
    """Training reached values that are not finite."""


class CannotFit(DistRecError):
    """This model, with these settings, cannot learn from this data on this machine."""


class Interrupted(DistRecError):
    """A disk or a worker failed. What was finished is kept, for the same command to go on from."""


class NoWorkers(Interrupted):
    """The cluster gave no workers within `wait_minutes`."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of an optional library."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise DistRecError(
            f"{error.name} is not installed; install dist_rec with its `{extra}` extra"
        ) from error


def nearest(word: str, known: Iterable[str]) -> str:
    """The known name most like `word`. A key also matches by its last part: `alpha`, `model.alpha`."""
    names = sorted(known)
    tails = {name.rpartition(".")[2]: name for name in names}
    [match] = get_close_matches(word, [*names, *tails], n=1, cutoff=0)
    return match if match in names else tails[match]


def actionable(error: BaseException) -> DistRecError | None:
    """The error as one that users can act on, or None if it is a fault of ours."""
    if isinstance(error, DistRecError):
        return error
    if _is_out_of_memory(error):
        notes = [note for note in getattr(error, "__notes__", ()) if note.startswith(_OUT_OF_MEMORY)]
        advice = notes[0] if notes else f"{_OUT_OF_MEMORY}; use a machine with more"
        return DistRecError(f"{advice} ({first_line(error)[:160]})")
    return Interrupted(first_line(error)) if isinstance(error, OSError) else None


@contextmanager
def memory_advice(activity: str, remedy: str) -> Iterator[None]:
    """Say what helps if the block, or the decorated function, runs out of memory. The innermost counts.

    The advice is a note on the error, so it reaches the driver from a worker too.
    """
    try:
        yield
    except Exception as error:
        if _is_out_of_memory(error):
            error.add_note(f"{_OUT_OF_MEMORY} while {activity}; {remedy}")
        raise


def _is_out_of_memory(error: BaseException) -> bool:
    # torch raises a plain RuntimeError on a CPU, and a subclass of it on a GPU. So does FAISS on a GPU.
    said = isinstance(error, RuntimeError) and re.search("allocate memory|out of memory", str(error))
    return bool(said) or isinstance(error, MemoryError)


def first_line(error: BaseException) -> str:
    return masked(next(iter(str(error).strip().splitlines()), type(error).__name__))
