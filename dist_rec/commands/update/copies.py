"""Deleting the copies that dist_rec has made of erased users' rows, in a RUN and in the caches."""

from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa

from dist_rec.commands.update.held_data import erasures_applied_to, held_copy, prune_data
from dist_rec.core.console import say
from dist_rec.core.errors import DistRecError, Interrupted
from dist_rec.data.interactions.erasures import Erasures
from dist_rec.data.prepared import Prepared
from dist_rec.data.text.sentences import sentence_cache
from dist_rec.models.bundle import Bundle
from dist_rec.recommend.profiles import SavedProfiles
from dist_rec.storage.host_files import release_copies
from dist_rec.storage.manifest import UNFINISHED, holds
from dist_rec.storage.run_folder import RETRAINED, TESTED, data_store, run_of, stored_tables
from dist_rec.storage.scratch import read_scratch
from dist_rec.storage.steps import remove_abandoned_steps
from dist_rec.storage.storage import Location, parquet_with, storage_root
from dist_rec.storage.temporary import remove_unless_locked
from dist_rec.storage.versions import delete_dead_versions

_TABLES_OF_USERS = ("users", "train", "valid", "test")


def delete_copies(model: Location, erased: Erasures) -> None:
    """The model's current version must be free of the erased rows."""
    bundle = Bundle.open(model)
    delete_dead_versions(model)
    prune_data(model, is_wanted=lambda name: erasures_applied_to(name) >= erased.requests)
    if run := run_of(model):
        for folder in TESTED, RETRAINED:
            (run / folder).delete()
        delete_checkpoints(run)
        run.delete_drafts()
    release_copies()
    delete_cached(erased, model, has_encoder=bool(bundle.options["encoder"]))


def delete_checkpoints(run: Location) -> None:
    """They have learned from the rows, and some models keep a vector for each user in them."""
    for folder in run, *(run / "trials").children():
        (folder / "checkpoints").delete()


def delete_cached(erased: Erasures, model: Location, has_encoder: bool = False) -> None:
    """Delete the cached data and the stored tables that have an erased user, whatever they were made for."""
    if not erased.has("users"):
        return
    cache = storage_root() / "prepared"
    entries = [entry for entry in _unheld(cache) if _has_user(entry, erased)]
    complete = [Prepared.open(entry) for entry in entries if _is_whole(entry)]
    if has_encoder or any(data.options["encoder"] for data in complete):
        sentence_cache().delete()  # its files do not say whose texts they are of
    _spare_other_runs({data.folder: data for data in complete}, model)
    for entry in entries:
        entry.delete()
    remove_abandoned_steps(stored_tables())
    for table in _unheld(stored_tables()):
        # A stored table has its user's own headers, so any column may be that of the users.
        if not table.name.startswith(".") and _has_user(table, erased, in_any_column=True):
            table.delete()


def _unheld(cache: Location) -> Iterator[Location]:
    """Yield a cache's entries. A hidden one on a disk is deleted instead, unless its command still runs."""
    for entry in cache.children():
        if entry.is_local and entry.name.startswith("."):
            remove_unless_locked(entry.uri)
        else:
            yield entry


def _spare_other_runs(doomed: dict[Location, Prepared], model: Location) -> None:
    """Give a copy to the runs that can be found and that still read their data from the cache."""
    places = {storage_root() / "runs", *([own.parent] if (own := run_of(model)) else [])}
    for place in places if doomed else ():
        with suppress(OSError):  # a folder that cannot be listed
            for run in place.children():
                with suppress(DistRecError, OSError):  # it may be anything, and anybody's
                    if holds(run, "run") and run / "model" != model:
                        _spare(Bundle.open(run), doomed)


def _spare(other: Bundle, doomed: dict[Location, Prepared]) -> None:
    if data := doomed.get(other.prepared):
        held_copy(data, data_store(other.folder))
        say(f"{other.folder.parent} was trained on the same rows, and keeps them; erase the users there too")


def _is_whole(entry: Location) -> bool:
    try:
        return holds(entry, "prepared")
    except DistRecError:
        return False


def _has_user(folder: Location, erased: Erasures, in_any_column: bool = False) -> bool:
    """A copy that cannot be read may have the user, and is of no use to anyone."""
    try:
        columns = (column for file in folder.files() for column in _id_columns(file, in_any_column))
        if any(len(erased.among("users", column)) for column in columns):
            return True
        # A deletion that was killed may have taken the ids and left other files.
        is_being_written = folder.name.startswith(".") or (folder / UNFINISHED).exists()
        return not (in_any_column or is_being_written or holds(folder, "prepared"))
    except Interrupted:
        raise
    except DistRecError:
        return True


def _id_columns(file: Location, in_any_column: bool) -> Iterator[pa.ChunkedArray]:
    if file.name.endswith(".arrow"):
        table = read_scratch(file)
    elif ".parquet" in file.name:
        with file.reading() as stream:
            parquet = parquet_with(stream, None)
            names = [name for name in parquet.schema_arrow.names if in_any_column or name == "user_id"]
            table = parquet.read(names)
    else:
        return
    for name, column in zip(table.column_names, table.columns, strict=True):
        if (in_any_column or name == "user_id") and (texts := _as_texts(column)) is not None:
            yield texts


def _as_texts(column: pa.ChunkedArray) -> pa.ChunkedArray | None:
    try:
        return column.cast(pa.large_string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # lists and bytes are no ids
        return None


def user_ids_in(source: Bundle | Prepared) -> Iterator[pa.ChunkedArray]:
    if isinstance(source, Bundle) and source.kind == "articles":
        return  # only its data says whose its lists are
    if isinstance(source, Bundle):
        yield pa.chunked_array([SavedProfiles(source).ids])
        yield pa.chunked_array([source.ids("users")])
        return
    if "profiles" in source.manifest:
        yield source.table("profiles", ["user_id"])[0]
    for name in source.manifest["shards"].keys() & _TABLES_OF_USERS:
        for table in source.shards(name).read(["user_id"]):
            yield table["user_id"]
