"""The next version of a model of reviews: new data, a model trained on, and its validation."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dist_rec.commands.hardware import executor_for, launcher, on_a_cluster, require_shared, run_once
from dist_rec.commands.observers import console_observer
from dist_rec.commands.train.worker import scratch_in
from dist_rec.commands.update.carrying import (
    lacking_entries,
    lacking_profiles,
    lacking_rows,
    note_changes,
    reading_of,
    with_files_of,
)
from dist_rec.commands.update.held_data import data_of
from dist_rec.commands.update.judging import Judge
from dist_rec.commands.update.reading import reading_options
from dist_rec.commands.update.training import rows_since_count, trained_on, training_config
from dist_rec.commands.update.turns import Turn, log_update
from dist_rec.config import DeviceOptions
from dist_rec.core.console import aligned, say
from dist_rec.core.errors import DistRecError
from dist_rec.core.observer import Observer
from dist_rec.data.interactions.erasures import Erasures
from dist_rec.data.interactions.prepare.adding import add_rows
from dist_rec.data.interactions.prepare.joining import ADDED, NEW_ROWS, Changes
from dist_rec.data.interactions.prepare.removal import ERASED_AGAIN, REMOVED_ROWS
from dist_rec.data.prepared import CHANGED_USERS, Prepared
from dist_rec.data.read.files import find_files
from dist_rec.models.bundle import Bundle
from dist_rec.parallel.world import World
from dist_rec.storage.manifest import write_manifest
from dist_rec.storage.schemas import Lineage
from dist_rec.storage.storage import Location
from dist_rec.storage.versions import Version, read_state
from dist_rec.training.saving import save_bundle

_SHOWN_COUNTS = ("rows read", "dropped", "repeats", NEW_ROWS, REMOVED_ROWS, "users", "items", "new words")


def update_rows(turn: Turn) -> int:
    """Publish the rows that wait and those of the command. Return how many of them were of erased ids."""
    config = turn.config
    earlier = data_of(turn.start, config.prepared)
    training_config(turn.start, config)  # settings that cannot work are refused first
    files = find_files(Location.of(config.data)) if config.data else []
    items = find_files(Location.of(config.items)) if config.items else []
    profiles = find_files(Location.of(config.profiles)) if config.profiles else []
    changes = Changes(
        reading_options(turn.start, config), validates_anew=True, erased=turn.erased, force=config.force
    )
    carried = _with_rows_of(turn, turn.waiting, earlier, turn.data_folder("carried"))
    data = _next_data(carried or earlier, turn.data_folder(), changes, config, files, items, profiles)
    if carried:
        data = _counting_as_new(carried, data)
    _introduce(data)
    if _differs(earlier, data):
        _publish(turn, earlier, data, is_judged=True, only_adds=carried is None and not turn.erases)
    else:
        say("there is nothing new to add, so nothing changes")
    return data.manifest["report"].get(ERASED_AGAIN, 0)


def erase_rows(turn: Turn) -> None:
    """Publish a version without the erased rows. Those that wait after a rollback go on waiting."""
    turn = replace(turn, config=replace(turn.config, epochs=None, lr=None))
    earlier = data_of(turn.start, turn.config.prepared)
    changes = Changes(validates_anew=True, erased=turn.erased, force=True)
    waiting = [
        without_erased(Prepared.open(folder), turn.data_folder(f"waiting{number}"), turn.erased, turn.config)
        for number, folder in enumerate(turn.waiting)
    ]
    data = _next_data(earlier, turn.data_folder(), changes, turn.config)
    say(f"{data.manifest['report'].get(REMOVED_ROWS, 0):,} rows are removed")
    _publish(turn, earlier, data, is_judged=False, waiting=[one.folder.name for one in waiting])


def carry_rows(turn: Turn, sources: Sequence[Location]) -> bool:
    """Publish a retrained model with the rows of the updates in `sources`, unless it has them all."""
    earlier = data_of(turn.start)
    data = _with_rows_of(turn, sources, earlier, turn.data_folder())
    if data is None or not _differs(earlier, data):
        with_files_of([earlier, *map(Prepared.open, sources)], earlier)
        return False
    _publish(turn, earlier, data, is_judged=False)  # each update was judged in its time
    return True


def without_erased(data: Prepared, out: Location, erased: Erasures, hardware: DeviceOptions) -> Prepared:
    """Return the data at `out`, where every other row keeps its split."""
    return _next_data(data, out, Changes(erased=erased, force=True), hardware)


def _next_data(
    earlier: Prepared,
    out: Location,
    changes: Changes,
    hardware: DeviceOptions,
    files: Sequence[Location] = (),
    items: Sequence[Location] = (),
    profiles: Sequence[Location] = (),
) -> Prepared:
    inputs = [earlier.folder, *files[:1], *items[:1], *profiles[:1]]
    with executor_for(hardware, inputs, [out.parent]) as executor:
        data = add_rows(earlier, files, out, "train", items, executor, changes, profiles)
    return note_changes(earlier, data, changes.erased)


def _with_rows_of(
    turn: Turn, folders: Sequence[Location], earlier: Prepared, out: Location
) -> Prepared | None:
    """Return `earlier` with what updates gave the data in `folders`, or None if it lacks nothing."""
    if not folders:
        return None
    sources = [Prepared.open(folder) for folder in folders]
    rows = lacking_rows(sources, earlier)
    entries = lacking_entries(folders[-1], sources[-1].catalogue().table, earlier.catalogue().table)
    given = turn.data_folder("given")
    files = _as_files(rows, given / "rows.parquet")
    items = _as_files(entries, given / "items.parquet")
    profiles = _as_files(lacking_profiles(sources[-1], earlier), given / "profiles.parquet")
    if not (files or items or profiles):
        return None
    changes = Changes(reading_of(rows, sources, earlier), validates_anew=True, erased=turn.erased, force=True)
    # Equal rows may have been carried to this data before, and these are no copies of any that it has.
    unaware = replace(earlier, manifest=earlier.manifest | {"received": []})
    data = _next_data(unaware, out, changes, turn.config, files, items, profiles)
    say(f"keeping {data.manifest['report'][NEW_ROWS]:,} rows of earlier updates that this version lacks")
    return with_files_of([earlier, *sources], data)


def _as_files(table: pa.Table, file: Location) -> list[Location]:
    """Write a table that has anything to say, so that it is read like a user's file."""
    if not len(table) or table.num_columns == 1:
        return []
    file.write_table(table)
    return [file]


def _counting_as_new(carried: Prepared, data: Prepared) -> Prepared:
    """The carried rows are new to the model too, so it trains on them and is judged with them."""
    added = pa.concat_tables([carried.table(ADDED), data.table(ADDED)])
    (data.folder / f"{ADDED}.parquet").write_table(added.sort_by("user_id"))
    changed = np.union1d(carried.changed_users(), data.changed_users())
    (data.folder / f"{CHANGED_USERS}.parquet").write_table(pa.table({"user": changed}))
    report = data.manifest["report"]
    report = report | {NEW_ROWS: report[NEW_ROWS] + carried.manifest["report"][NEW_ROWS]}
    write_manifest(data.folder, "prepared", data.manifest | {"report": report})
    return Prepared.open(data.folder)


def _introduce(data: Prepared) -> None:
    counts = [
        (label, n) for label, n in data.manifest["report"].items() if n and label.startswith(_SHOWN_COUNTS)
    ]
    for line in (
        *data.manifest["notes"],
        aligned([(f"  {label}", f"{count:>11,}") for label, count in counts]),
    ):
        say(line)


def _differs(earlier: Prepared, data: Prepared) -> bool:
    report = data.manifest["report"]
    has_rows = report[NEW_ROWS] or report.get(REMOVED_ROWS)
    if has_rows or not earlier.profiles().table.equals(data.profiles().table):
        return True
    return not earlier.catalogue().table.equals(data.catalogue().table)


def _publish(
    turn: Turn,
    earlier: Prepared,
    data: Prepared,
    is_judged: bool,
    only_adds: bool = False,
    waiting: Sequence[str] = (),
) -> None:
    """With `only_adds`, `data` is `earlier` with one delivery more, so the counts may be added to."""
    bundle = turn.start
    added = rows_since_count(bundle, earlier, data) if only_adds else None
    lineage = turn.lineage(data.catalogue().ids) | {"waiting": list(waiting), "rows_since_count": added or 0}
    if sharded_over := bundle.manifest.get("sharded_over"):
        lineage["sharded_over"] = sharded_over
    work = partial(_train_and_publish, turn, earlier, data, added is not None, is_judged, lineage)
    hardware = replace(turn.config, workers=turn.config.workers or (sharded_over if on_a_cluster() else 1))
    with console_observer() as console:
        if (hardware.workers or 1) == 1:
            run_once(work, hardware, [turn.model, data.folder], console)
            return
        with launcher(hardware) as launch:
            require_shared([turn.model, data.folder], [])
            launch(work, turn.data_folder("ray"), console)


def _train_and_publish(
    turn: Turn,
    earlier: Prepared,
    data: Prepared,
    adds_to_counts: bool,
    is_judged: bool,
    lineage: Lineage,
    world: World,
    observer: Observer,
) -> None:
    """Every rank calls this, and again if one is lost. The first judges the result."""
    if turn.base.name in read_state(turn.model).get("versions", []):
        return
    bundle = turn.start
    report = data.manifest["report"]
    record = turn.new_record() | {"new_rows": report[NEW_ROWS], "removed_rows": report.get(REMOVED_ROWS, 0)}
    judge = Judge(bundle, earlier, data, world.device, observer) if is_judged and world.leads else None
    if judge:
        record["served"] = judge.served_so_far()
    elif scores := bundle.manifest.get("update", {}).get("validation", {}).get("track_record"):
        record["validation"] = {"track_record": scores}  # by which the next update's rows are judged

    def approve(draft: Version) -> dict[str, Any]:
        if judge:
            record["validation"], objection = judge.compare(Bundle(turn.model, draft))
            if objection and not turn.config.force:
                log_update(turn.model, record | {"version": None})
                raise _rejection(turn, objection)
        if not turn.erases:
            bundle.keep_as_tested()
        return {**lineage, "update": record}

    if world.leads:
        turn.draft.delete()  # a lost worker may have left part of it
    with scratch_in(turn.data_folder("work"), world) as scratch:
        added_to = earlier if adds_to_counts else None
        task = trained_on(bundle, data, added_to, turn.config, scratch, world, observer)
        save_bundle(task, turn.model, bundle.metrics, approve, turn.keep, turn.base)
    if world.leads:
        log_update(turn.model, record)


def _rejection(turn: Turn, objection: str) -> DistRecError:
    remedy = "check the new rows, or give force=true"
    if turn.waiting:
        remedy += (
            ". If the rows of the versions that were gone back from are at fault, give discard_rows=true"
        )
    served = f"Version {turn.start.version.name} still serves"
    return DistRecError(f"the new model is not published: {objection}. {served}; {remedy}")
