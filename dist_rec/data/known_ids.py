"""Matching the ids that a user gives to those that are known. Every file, call and request comes here.

Ids are text, but the tools that they pass through respell them: `17001.0`, `7` for `007`, `'@name`, `SKU-1`
for `sku-1`. An exact match wins. Otherwise an id stands for the one known id that it is a spelling of.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Container
from decimal import Decimal
from functools import cached_property
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import one_chunk

NUMBER = r"^ *(-?)0*([0-9]+?)(?:\.0*|(\.[0-9]*?[1-9])0*)? *$"
SHORTEST = r"\1\2\3"
_NUMBER = re.compile(NUMBER)
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}(,[0-9]{3})+(\.0+)?")
_SCIENTIFIC = re.compile(r"[1-9](?:[.,]([0-9]+))?[eE]\+([0-9]{2})")
_ROUNDED_FROM = 11  # the exponent at which a spreadsheet begins to drop digits
_WRAPPING = " \t\r\n\xa0\u2009\u200b\u200e\u200f\u202f\u3000\ufeff'\""
# Such an id is its own key, or that key in capitals, and so needs no place in an index.
_PLAIN = r"^[1-9][0-9]*$|^[0-9_.:/@-]*(?:[a-z][a-z0-9_.:/@-]*|[A-Z][A-Z0-9_.:/@-]*)$"
_IS_PLAIN = re.compile(_PLAIN)


class Spellings(ABC):
    """Finds the known id that a given one stands for."""

    @abstractmethod
    def __contains__(self, name: object) -> bool:
        """Whether an id is spelled exactly so."""

    @abstractmethod
    def with_key(self, key: str) -> set[str]:
        """Return the ids that have this `spelling_key`."""

    @property
    @abstractmethod
    def case_counts(self) -> bool:
        """Whether all the `case_signs` hold."""

    def find(self, given: str, subject: str) -> str | None:
        """Return None for an unknown id. `subject` begins the error if the id could be several."""
        if given in self:
            return given
        if given.startswith("'") and given[1:] in self:  # as our CSV files guard a formula
            return given[1:]
        if _has_lost_digits(given):
            raise DistRecError(f"{subject} {given!r} has lost digits in a spreadsheet; save the ids as text")
        bare = _bare(given)
        key = bare.lower()
        fitting = self.with_key(key)
        if not key or not fitting:
            return None
        same_case = {name for name in fitting if _bare(name) == bare}
        if same_case or self.case_counts:
            fitting = same_case
        if len(fitting) > 1:
            one, other = sorted(fitting)[:2]
            raise DistRecError(
                f"{subject} {given[:100]!r} could be {one!r} or {other!r}, which are both known; "
                "spell it as the one that you mean"
            )
        return fitting.pop() if fitting else None


class KnownIds(Spellings):
    """`exact` holds the `ids` for quick look-ups. If they are a part of all known ids, `whole` is all."""

    def __init__(
        self, ids: pa.Array, exact: Container[str], of_users: bool = False, whole: pa.Array | None = None
    ) -> None:
        self._of_users = of_users
        self._ids = ids
        self._exact = exact
        self._whole = ids if whole is None else whole

    def __contains__(self, name: object) -> bool:
        return name in self._exact

    def with_key(self, key: str) -> set[str]:
        return {name for name in (key, key.upper()) if name in self._exact}.union(self._unusual.get(key, ()))

    @cached_property
    def _unusual(self) -> dict[str, tuple[str, ...]]:
        """The ids that are not plain, by their keys."""
        by_key: dict[str, tuple[str, ...]] = {}
        for name in self._ids.filter(pc.invert(pc.match_substring_regex(self._ids, _PLAIN))).to_pylist():
            key = spelling_key(name)
            by_key[key] = (*by_key.get(key, ()), name)
        return by_key

    @cached_property
    def case_counts(self) -> bool:
        return bool(case_signs(self._whole, self._of_users).all())


def case_signs(ids: pa.Array | pa.ChunkedArray, of_users: bool) -> np.ndarray:
    """Return what must all hold for case to count. For users, a sign holds if it does for any block.

    Known ids such as `aB3` and `ab3` show that a third spelling is another thing. Taking one person for
    another does more harm, so users' case counts unless all have the same.
    """
    ids = one_chunk(ids)
    lower = pc.utf8_lower(ids)
    has_capitals = pc.not_equal(ids, lower)
    has_small_letters = pc.not_equal(ids, pc.utf8_upper(ids))
    if of_users:
        return np.array([has_capitals.true_count > 0, has_small_letters.true_count > 0])
    mixed = lower.filter(pc.and_(has_capitals, has_small_letters)).unique()
    return np.array([len(lower.filter(pc.is_in(lower, mixed))) > len(mixed)])


def respellings(given: pa.Array, known: pa.Array, subject: str, of_users: bool = False) -> dict[str, str]:
    """Map each given id that is another spelling of a known one to that one. The `known` are distinct."""
    given = given.drop_null().unique().cast(pa.large_string())
    known = known.drop_null().cast(pa.large_string())
    strangers = given.filter(pc.invert(pc.is_in(given, known)))
    if not len(strangers):
        return {}
    # Either side may be millions, so only those that look alike are compared in Python.
    theirs = outline(strangers)
    ours = outline(known)
    near = known.filter(pc.is_in(ours, theirs))
    is_suspect = pc.or_(pc.is_in(theirs, ours), pc.match_substring(strangers, "e+", ignore_case=True))
    ids = KnownIds(near, set(near.to_pylist()), of_users, known)
    found = {name: ids.find(name, subject) for name in sorted(strangers.filter(is_suspect).to_pylist())}
    return {name: twin for name, twin in found.items() if twin is not None}


def described(matches: dict[str, str], noun: str) -> str:
    """Tell the user of some `respellings`."""
    given = min(matches)
    return (
        f"{len(matches):,} of the {noun}s differ from known ones only in spelling: "
        f"{given[:100]!r} is given and {matches[given]!r} is known"
    )


def spelling_key(name: str) -> str:
    """Return what all the spellings of an id share."""
    return _bare(name).lower()


def spelling_keys(ids: pa.Array) -> pa.Array:
    """Return the `spelling_key` of each id. Only those that are not plain pass through Python."""
    is_unusual = pc.invert(pc.match_substring_regex(ids, _PLAIN))
    unusual = pa.array([spelling_key(name) for name in ids.filter(is_unusual).to_pylist()], ids.type)
    return pc.replace_with_mask(pc.ascii_lower(ids), is_unusual, unusual)


def shortest(name: str) -> str:
    """Drop the zeros that pad an id that is a number. Any other id stays as it is."""
    return _NUMBER.sub(SHORTEST, name)


def _bare(name: str) -> str:
    """Return an id without its wrapping, and a number in its shortest spelling."""
    if name.isascii() and name.isalnum():  # most ids, of which an index may hold millions
        return (name.lstrip("0") or "0") if name.isdigit() else name
    if _IS_PLAIN.fullmatch(name):
        return name
    name = normalize("NFD", name).removeprefix('="').strip(_WRAPPING).replace("\xa0", " ")
    if _THOUSANDS.fullmatch(name):
        name = name.replace(",", "")
    elif _SCIENTIFIC.fullmatch(name) and not _has_lost_digits(name):
        name = format(Decimal(name.replace(",", ".")), "f")
    digits = name.removeprefix("+")
    return shortest(digits) if _NUMBER.match(digits) else name


def _has_lost_digits(name: str) -> bool:
    """`1.23457E+12` stands for many numbers, while R's `1e+05` is exact."""
    number = _SCIENTIFIC.fullmatch(name)
    return number is not None and int(number[2]) >= _ROUNDED_FROM and len(number[1] or "") < int(number[2])


def outline(ids: pa.Array) -> pa.Array:
    """Ids with the same `spelling_key` have the same outline, which is quick to compute for many."""
    letters = pc.utf8_lower(pc.utf8_normalize(ids, "NFD"))
    return pc.replace_substring_regex(letters, r"e\+[0-9]+|[^1-9a-z]+", "")
