"""What the headers of users' files served as, and how that is told to them."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field

from dist_rec.core.errors import DistRecError

_MOST_LISTED = 100  # JSON records may have thousands of optional keys
_MOST_HEADER_CHARACTERS = 60


class Misfit(DistRecError):
    """A header was guessed to be a column, and its values show otherwise. The message is a warning."""

    def __init__(self, header: str, column: str, reason: str) -> None:
        super().__init__(header, column, reason)
        self.header = header

    def __str__(self) -> str:
        return "the header {!r} is not read as the {}: {}".format(*self.args)

    def as_stop(self) -> DistRecError:
        """Return the error for a column that cannot be left unread, since the model would differ."""
        header, column, reason = self.args
        return DistRecError(
            f"the header {header!r} cannot be read as the {column}: {reason}. "
            f"To do without the column, set columns.{column}=null"
        )


@dataclass
class Headers:
    """What the files that were read had."""

    used: dict[str, list[str]] = field(default_factory=dict)  # each column's headers
    guessed: list[str] = field(default_factory=list)  # those of them that were only likely
    unread: list[str] = field(default_factory=list)  # headers that name none of the columns
    mapped: list[str] = field(default_factory=list)  # entries of the `columns` key that were found
    warnings: dict[str, str] = field(default_factory=dict)  # one for each subject
    reasons: dict[str, str] = field(default_factory=dict)  # why a header is not the column that it suggests

    @property
    def present(self) -> list[str]:
        return list(self.used)

    def is_guess(self, column: str) -> bool:
        return any(header in self.guessed for header in self.used.get(column, ()))

    def add(self, other: "Headers") -> None:
        for column, headers in other.used.items():
            self.used[column] = _union(self.used.get(column, []), headers)
        self.guessed = _union(self.guessed, other.guessed)
        self.unread = _union(self.unread, other.unread)
        self.mapped = _union(self.mapped, other.mapped)
        self.reasons = other.reasons | self.reasons
        self.warnings |= {
            subject: text for subject, text in other.warnings.items() if subject not in self.warnings
        }

    def notes(self, table: str) -> list[str]:
        """The lines that every use of the table prints."""
        served = [
            column if headers == [column] else f"{column} from {listed(headers, ' or ')}"
            for column, headers in self.used.items()
        ]
        lines = [f"{table} columns: {', '.join(served)}"] if served else []
        if self.unread:
            hint = "columns.NAME=HEADER reads one"
            if table == "articles":
                hint = f"as text; any but the references join the catalogue, and {hint}"
            lines.append(f"{table} headers not read: {listed(self.unread)} ({hint})")
        lines += [text for header, text in self.reasons.items() if text and header in self.unread]
        return lines + [f"warning: {text}" for text in self.warnings.values()]

    def unlabelled(self, column: str) -> str:
        """How a report names the rows that count as positives for want of a rating or label."""
        return "taken as positive: " + (f"blank {column}" if column in self.used else f"no {column} column")

    def hints(self) -> str:
        """The end of an error about a column that is needed and absent."""
        said = self.reasons | self.warnings
        misfits = "".join(f"; {text}" for subject, text in said.items() if text and subject in self.unread)
        return f" (not read: {listed(self.unread)}){misfits}" if self.unread else ""


def listed(headers: list[str], separator: str = ", ") -> str:
    """Headers for a message. They are users' text, and may be empty, long or unprintable."""
    shown = [
        header if header.strip() and header.isprintable() else repr(header)
        for header in (header[:_MOST_HEADER_CHARACTERS] for header in headers[:_MOST_LISTED])
    ]
    more = len(headers) - len(shown)
    return separator.join(shown) + (f" and {more:,} more" if more else "")


def naming(column: str, header: str) -> str:
    """Return the word that reads a header as a column, as it is typed in a shell."""
    is_plain = header.isprintable() and not re.fullmatch(r"""\d+|null|['"].*""", header)
    value = header if is_plain else repr(header)
    return shlex.quote(f"columns.{column}={value}")


def _union(first: Iterable[str], second: Iterable[str]) -> list[str]:
    return list(dict.fromkeys([*first, *second]))
