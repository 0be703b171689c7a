"""One command's turn at changing a model, which it takes again if another command gets there first."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar

import pyarrow as pa

from dist_rec.commands.update.held_data import prune_data
from dist_rec.config import UpdateConfig
from dist_rec.core.console import say
from dist_rec.core.errors import Interrupted
from dist_rec.data.interactions.erasures import Erasures
from dist_rec.models.bundle import Bundle
from dist_rec.storage.conditional import change_json
from dist_rec.storage.run_folder import data_store, run_of
from dist_rec.storage.schemas import Lineage, VersionManifest
from dist_rec.storage.storage import Location
from dist_rec.storage.versions import KEPT_VERSIONS, Base, Overtaken, publish, read_state

T = TypeVar("T")
_MOST_TURNS = 5


@dataclass(frozen=True)
class Turn:
    model: Location
    base: Base
    start: Bundle  # the version that the next one is made of
    erased: Erasures
    config: UpdateConfig

    @property
    def draft(self) -> Location:
        return self.model / "versions" / self.base.name

    @property
    def keep(self) -> int:
        return self.config.keep or KEPT_VERSIONS

    @property
    def erases(self) -> bool:
        """Whether the record has a request that the current version does not meet."""
        return self.erased.requests > self.base.state.get("erasures", 0)

    @property
    def waiting(self) -> list[Location]:
        """The data of the versions that were gone back from, whose rows the next update takes up."""
        return [data_store(self.model) / name for name in self.base.state.get("waiting", [])]

    def data_folder(self, part: str = "") -> Location:
        """Its name shows which version it is for, so no other command prunes it while that may come."""
        return data_store(self.model) / "-".join(filter(None, [self.base.name, part]))

    def new_record(self) -> dict[str, Any]:
        """Begin the entry of updates.json."""
        return {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "from_version": self.base.state.get("current", self.start.version.name),
            "version": self.base.name,
            "new_rows": 0,
            "removed_rows": 0,
            "served": {},
            "validation": {},
        }

    def lineage(self, item_ids: pa.Array) -> Lineage:
        """Return what the next version's manifest says of its past, given the ids of its catalogue."""
        removed = self.erased.among("items", item_ids).to_pylist()
        return {
            "training": self.start.training,
            "erasures_at_training": self.start.manifest.get("erasures_at_training", 0),
            "erasures": self.erased.requests,
            "removed_items": removed
            if self.erased.requests
            else self.start.manifest.get("removed_items", []),
            "waiting": [],
        }

    def publish(self, manifest: VersionManifest) -> None:
        publish(self.model, self.draft, manifest, self.keep, self.base.state)


def take_turn(model: Location, config: UpdateConfig, work: Callable[[Turn], T]) -> T:
    """Do `work` on the current version. If another command changes that meanwhile, do it on the new one."""
    for _ in range(_MOST_TURNS):
        base = Base.of(model)
        is_settled = True
        try:
            return work(Turn(model, base, Bundle.open(model), Erasures.of(model), config))
        except Exception as error:
            # The winner prunes what the loser was reading, so losing can show as any failure.
            state = read_state(model)
            if state == base.state or base.name in state.get("versions", []):
                is_settled = not isinstance(error, Interrupted)  # a write that timed out may yet land
                raise
            say(f"another command has changed {model}; starting again from its version")
        finally:
            if is_settled:
                _clear_up(model, base.name)
    raise Overtaken(f"other commands keep changing {model}; run this one again")


def _clear_up(model: Location, name: str) -> None:
    if name not in read_state(model).get("versions", []):
        (model / "versions" / name).delete()
    prune_data(model, own=name)


def log_update(model: Location, record: dict[str, Any]) -> None:
    """Add an entry to the RUN's updates.json, unless it is there."""

    def with_record(entries: list[dict[str, Any]] | None) -> list[dict[str, Any]]:
        entries = entries or []
        is_known = record["version"] and any(entry["version"] == record["version"] for entry in entries)
        return entries if is_known or record in entries else [*entries, record]

    if run := run_of(model):
        change_json(run / "updates.json", with_record)
