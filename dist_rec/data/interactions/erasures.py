"""The users and items that were removed from a model for good. docs/formats.md describes the record."""

import hashlib
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.data.known_ids import spelling_key
from dist_rec.storage.conditional import change_json, read_whole_json
from dist_rec.storage.storage import Location

RECORD = "erasures.json"  # in a model's folder, beside its versions


@dataclass(frozen=True)
class Erasures:
    """An id is recorded as a salted hash, by which it can be recognised when it comes again."""

    salt: str = ""
    hashes: Mapping[str, frozenset[str]] = field(default_factory=dict)  # of the `users` and of the `items`
    requests: int = 0  # the commands that added to the record
    finished: int = 0  # those of them whose copies are all gone

    @classmethod
    def of(cls, model: Location) -> "Erasures":
        return cls._parsed(read_whole_json(model / RECORD))

    @classmethod
    def _parsed(cls, record: dict[str, Any] | None) -> "Erasures":
        if record is None:
            return cls()
        hashes = {of: frozenset(record[of]) for of in ("users", "items")}
        return cls(record["salt"], hashes, record["requests"], record["finished"])

    def _as_record(self) -> dict[str, Any]:
        hashes = {of: sorted(self.hashes.get(of, ())) for of in ("users", "items")}
        return {"salt": self.salt, "requests": self.requests, "finished": self.finished, **hashes}

    def has(self, of: str) -> bool:
        return bool(self.hashes.get(of))

    def among(self, of: str, ids: pa.Array | pa.ChunkedArray) -> pa.Array:
        """Return the distinct ones of these ids that are of erased `users` or `items`."""
        if not (hashes := self.hashes.get(of)):
            return pa.array([], pa.string())
        names = pc.unique(ids).drop_null().to_pylist()
        return pa.array([name for name in names if not hashes.isdisjoint(self._hashes(name))], pa.string())

    def _hashes(self, name: str) -> tuple[str, str]:
        """Return the hash that stands for every spelling of the id, and that of this spelling alone."""
        any_spelling = hashlib.sha256(f"{self.salt}~{spelling_key(name)}".encode())
        as_spelled = hashlib.sha256(f"{self.salt}={name}".encode())
        return any_spelling.hexdigest()[:24], as_spelled.hexdigest()[:24]

    def with_ids(self, of: str, ids: Iterable[str], spared: Iterable[str]) -> "Erasures":
        """An export may spell 17 as `17.0`, so every spelling is erased, unless one is a `spared` id."""
        shared = set(map(spelling_key, spared))
        added = {self._hashes(name)[spelling_key(name) in shared] for name in ids}
        return replace(self, hashes={**self.hashes, of: self.hashes.get(of, frozenset()) | added})

    def without_ids(self, of: str, ids: Iterable[str]) -> "Erasures":
        lifted = {one for name in ids for one in self._hashes(name)}
        return replace(self, hashes={**self.hashes, of: self.hashes.get(of, frozenset()) - lifted})


def record_request(model: Location, ids: Mapping[str, tuple[list[str], list[str]]], applied: int) -> None:
    """Add to the record. For `users` and `items`, `ids` has those to erase and the model's other ones.

    `applied` counts the requests that the model meets. A version that was shipped alone has no record.
    """
    salt = secrets.token_hex(16)

    def change(record: dict[str, Any] | None) -> dict[str, Any] | None:
        before = after = Erasures._parsed(record) if record else Erasures(salt)
        for of, (erased, spared) in ids.items():
            known = set(before.among(of, pa.array(erased, pa.string())).to_pylist())
            if new := [name for name in erased if name not in known]:
                after = after.with_ids(of, new, spared)
        if after is before:
            return record
        return replace(after, requests=max(after.requests, applied) + 1)._as_record()

    change_json(model / RECORD, change)


def record_finished(model: Location, requests: int) -> None:
    change_json(model / RECORD, lambda record: record | {"finished": max(requests, record["finished"])})


def record_readmitted(model: Location, of: str, ids: list[str]) -> None:
    """Take ids off the record, so that their rows are read again. Nothing that was erased comes back."""
    change_json(
        model / RECORD, lambda record: record and Erasures._parsed(record).without_ids(of, ids)._as_record()
    )
