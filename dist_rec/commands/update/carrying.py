"""Carrying what updates gave one version over to another: after a rollback, or to a retrained model.

An update's data notes the users and items that updates have touched since the training. Their rows,
catalogue entries and profiles can then be written out as files again, and read like any others.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.config import DataOptions
from dist_rec.core.ragged import one_chunk
from dist_rec.data.catalogue.prepare.changes import has_same_table
from dist_rec.data.interactions.baskets import KEY_MARK
from dist_rec.data.interactions.erasures import Erasures
from dist_rec.data.interactions.prepare.earlier_rows import ROW_LISTS, Earlier, user_blocks
from dist_rec.data.interactions.prepare.joining import ADDED
from dist_rec.data.interactions.prepare.removal import drop_erased
from dist_rec.data.prepared import Prepared
from dist_rec.data.read.columns import REVIEWS
from dist_rec.data.read.workspace import Workspace, workspace
from dist_rec.storage.layers import add_layer, layer_files, read_layers
from dist_rec.storage.manifest import digest, write_manifest
from dist_rec.storage.migrate.folders import any_row_may_be_updated
from dist_rec.storage.storage import Location

_UPDATED = "updated"  # layers: the `user_id` and `item_id` of the rows that updates gave
_FORMER_ENTRIES = "former_entries.parquet"  # the `id` and a `digest` of each entry that updates replaced
_FORMER_PROFILES = "former_profiles.parquet"  # the same of profiles
_NO_PAIRS = pa.schema({"user_id": pa.string(), "item_id": pa.string()}).empty_table()
_NO_ENTRIES = pa.schema({"id": pa.string(), "digest": pa.string()}).empty_table()
_ROW = "user_id, item_id, timestamp, rating, event, text, basket_id, quantity"  # SQL


def note_changes(earlier: Prepared, data: Prepared, erased: Erasures) -> Prepared:
    """Add to `data`, which was made of `earlier`, the record of all that updates have changed."""
    added = data.table(ADDED, _NO_PAIRS.column_names)
    layers = layer_files(earlier.folder, _UPDATED)
    if not layers or data.manifest["erasures_met"] != earlier.manifest.get("erasures_met"):
        with workspace() as work:
            _load_updated(work, earlier)
            work.append("updated", added)
            drop_erased(work, erased, "updated", "")
            added = work.table("FROM updated")
        layers = []
    add_layer(layers, data.folder, _UPDATED, _distinct(added), _distinct)
    if "catalogue" in data.manifest and not has_same_table(earlier.folder, data.folder, "catalogue"):
        before = earlier.catalogue().table
        note_former_entries(
            [earlier.folder], before, _changed_ids(before, data.catalogue().table), data.folder
        )
    else:
        _keep_record(_FORMER_ENTRIES, earlier, data)
    if "profiles" in data.manifest and not has_same_table(earlier.folder, data.folder, "profiles"):
        _note_former_profiles(earlier, data)
    elif "profiles" in data.manifest:
        _keep_record(_FORMER_PROFILES, earlier, data)
    write_manifest(data.folder, "prepared", data.manifest)
    return Prepared.open(data.folder)


def _distinct(pairs: pa.Table) -> pa.Table:
    names = _NO_PAIRS.column_names
    return (
        pairs.group_by(names, use_threads=False)
        .aggregate([])
        .sort_by([(name, "ascending") for name in names])
    )


def _keep_record(name: str, earlier: Prepared, data: Prepared) -> None:
    if (earlier.folder / name).exists():
        (earlier.folder / name).share_to(data.folder / name)
    else:
        (data.folder / name).write_table(_NO_ENTRIES)


def _note_former_profiles(earlier: Prepared, data: Prepared) -> None:
    """Only users who still have a profile are noted, so nothing is left of one who is erased."""
    before = earlier.profiles().table
    after = data.profiles()
    entries = _with_former(_FORMER_PROFILES, [earlier.folder], before, _changed_ids(before, after.table))
    (data.folder / _FORMER_PROFILES).write_table(entries.filter(pc.is_in(entries["id"], after.ids)))


def lacking_profiles(source: Prepared, target: Prepared) -> pa.Table:
    """Return the profiles that updates gave `source`, as far as they are newer than those of `target`."""
    return lacking_entries(source.folder, source.profiles().table, target.profiles().table, _FORMER_PROFILES)


def with_files_of(sources: Sequence[Prepared], data: Prepared) -> Prepared:
    """Note in `data`, which has the sources' rows, the files that those came in, as they may come again."""
    received = {name for one in sources for name in one.manifest["received"]}
    if received != set(data.manifest["received"]):
        write_manifest(data.folder, "prepared", data.manifest | {"received": sorted(received)})
    return Prepared.open(data.folder)


def _load_updated(work: Workspace, data: Prepared) -> None:
    work.append("updated", _NO_PAIRS)
    for pairs in read_layers(data.folder, _UPDATED):
        work.append("updated", pairs)
    if any_row_may_be_updated(data.folder):
        for users in data.shards("users").read(["user_id", "items"]):
            work.append("updated", _pairs(users, data.catalogue().ids))


def _pairs(users: pa.Table, item_ids: pa.Array) -> pa.Table:
    items = one_chunk(users["items"])
    owners = users["user_id"].take(pc.list_parent_indices(items))
    return pa.table({"user_id": owners, "item_id": item_ids.take(items.flatten())})


def lacking_rows(sources: Sequence[Prepared], target: Prepared) -> pa.Table:
    """Return the rows that updates gave the `sources` and that `target` lacks, as a file would have them."""
    with workspace() as work:
        for source in sources:
            work.run("DROP TABLE IF EXISTS updated")
            _load_updated(work, source)
            _load_updated_rows(work, source, "theirs")
            _load_updated_rows(work, target, "ours")
            # Equal rows may be real repeats, so each copy has a number.
            numbered = f"SELECT *, ({_ROW}, row_number() OVER (PARTITION BY {_ROW})) AS copy FROM"
            sql = f"FROM ({numbered} theirs) ANTI JOIN ({numbered} ours) USING (copy)"
            work.run(f"CREATE TABLE IF NOT EXISTS lacking AS {sql} LIMIT 0")
            work.run(f"INSERT INTO lacking FROM ({sql}) ANTI JOIN lacking USING (copy)")
        rows = work.table(
            "SELECT * EXCLUDE copy REPLACE (nullif(text, '') AS text) FROM lacking ORDER BY ALL"
        ).combine_chunks()
    unused = [name for name in rows.column_names[2:] if rows[name].null_count == len(rows)]
    return rows.drop_columns(unused)


def _load_updated_rows(work: Workspace, data: Prepared, table: str) -> None:
    """Create `table` of the data's rows whose user and item are in the table `updated`."""
    Earlier(work, data).number("user", "SELECT user_id FROM updated")
    numbers = work.table("SELECT number FROM numbered_users ORDER BY number")[0].to_numpy()
    item_ids = data.catalogue().ids
    work.run(f"DROP TABLE IF EXISTS {table}")
    for block in user_blocks(data, numbers):
        work.append(table, _as_given(data.users_numbered(block, [*ROW_LISTS, "texts"]), item_ids, data))
    work.run(f"DELETE FROM {table} WHERE (user_id, item_id) NOT IN (SELECT (user_id, item_id) FROM updated)")


def _as_given(users: pa.Table, item_ids: pa.Array, data: Prepared) -> pa.Table:
    """Turn a block of `users` back into rows, so that other settings can judge them anew."""

    def values(name: str) -> pa.Array:
        return one_chunk(users[name]).flatten()

    def ids(name: str) -> pa.Array:
        return pc.binary_join_element_wise(KEY_MARK, values(name).cast(pa.string()), "")

    events = data.manifest["events"]
    event_names = pa.array([event["name"] for event in events], pa.string())
    event_weights = pa.array([event["weight"] for event in events], pa.float32())
    of_event = event_weights.take(values("events")).fill_null(1).to_numpy()
    strength = values("own_weights").to_numpy()
    is_liked = values("liked").to_numpy(zero_copy_only=False)
    threshold = data.options["positive_above"]
    is_rated_low = pc.less_equal(values("ratings"), threshold).fill_null(False).to_numpy(zero_copy_only=False)
    is_returned = values("quantities").fill_null(1).to_numpy() < 0
    has_negative_weight = ~is_liked & ~is_rated_low & ~is_returned & (of_event > 0)
    weight = np.where(has_negative_weight, -strength, strength) / np.abs(of_event)
    is_implied = (weight == 1) & ("weight" not in data.manifest["headers"])
    pairs = _pairs(users, item_ids)
    columns = {
        "timestamp": pc.if_else(values("basket_keys").is_null(), values("times"), values("own_times")),
        "rating": values("ratings"),
        "event": event_names.take(values("events")),
        "weight": pa.array(weight, pa.float32(), mask=is_implied),
        "text": values("texts").fill_null(""),
        "basket_id": ids("basket_keys"),
        "session_id": ids("session_keys"),
        "quantity": values("quantities"),
    }
    return pa.table(dict(zip(pairs.column_names, pairs.columns, strict=True)) | columns)


def plain_reading(options: DataOptions, columns: dict[str, str | None]) -> DataOptions:
    """Return the options for a file that we wrote, to which the quirks of the user's files do not apply."""
    options = replace(options, item_columns={}, profile_columns={})
    return replace(options, columns=columns, date_format="unix", decimal=None, unrated=None, encoding=None)


def reading_of(rows: pa.Table, sources: Sequence[Prepared], target: Prepared) -> DataOptions:
    """The target's settings judge the rows. The sources' fill in for ratings and events that it never had."""
    options = DataOptions(**target.options)
    columns = {name: name if name in rows.column_names else None for name in REVIEWS.names}
    events = {event["name"]: event["weight"] for one in sources for event in one.manifest["events"]}
    events = {name: weight for name, weight in events.items() if name not in _event_names(target)}
    if "rating" not in target.manifest["headers"]:
        options = replace(options, positive_above=sources[-1].options["positive_above"])
    return replace(plain_reading(options, columns), events=events | options.events)


def _event_names(data: Prepared) -> set[str]:
    return {event["name"] for event in data.manifest["events"]}


def note_former_entries(
    earlier: Sequence[Location], before: pa.Table, ids: pa.Array, folder: Location
) -> None:
    """Record in `folder` that the `ids` had the entries of the catalogue `before`, or none."""
    (folder / _FORMER_ENTRIES).write_table(_with_former(_FORMER_ENTRIES, earlier, before, ids))


def _with_former(record: str, earlier: Sequence[Location], before: pa.Table, ids: pa.Array) -> pa.Table:
    replaced = pa.table([ids, _digests(before, ids)], schema=_NO_ENTRIES.schema)
    entries = pa.concat_tables([*(_former_entries(folder / record) for folder in earlier), replaced])
    return entries.group_by(["id", "digest"], use_threads=False).aggregate([])


def _former_entries(file: Location) -> pa.Table:
    return file.read_table() if file.exists() else _NO_ENTRIES


def lacking_entries(
    folder: Location, entries: pa.Table, target: pa.Table, record: str = _FORMER_ENTRIES
) -> pa.Table:
    """Return those `entries` of the update in `folder` that are newer than the catalogue `target`.

    They are newer if `target` has no entry, or one that updates replaced. Any other comes from a newer file.
    """
    former = _former_entries(folder / record)
    if (folder / record).exists():
        entries = entries.filter(pc.is_in(entries[0].cast(pa.string()), former["id"]))
    ids = one_chunk(entries[0]).cast(pa.string())
    replaced = set(zip(*former.to_pydict().values(), strict=True))
    now = zip(ids.to_pylist(), _digests(target, ids), strict=True)
    is_newer = [entry == digest({}) or (name, entry) in replaced for name, entry in now]
    return entries.filter(pa.array(is_newer, pa.bool_()))


def _digests(catalogue: pa.Table, ids: pa.Array) -> list[str]:
    rows = catalogue.take(pc.index_in(ids.cast(catalogue[0].type), one_chunk(catalogue[0]))).to_pylist()
    return [
        digest({name: str(value) for name, value in list(row.items())[1:] if value is not None})
        for row in rows
    ]


def _changed_ids(before: pa.Table, after: pa.Table) -> pa.Array:
    """Return the ids whose entries differ. An id without an entry has nulls."""
    if after.num_columns == 1 or before.equals(after):
        return _NO_ENTRIES["id"].combine_chunks()
    with workspace() as work:
        work.append("before", before)
        work.append("after", after)
        work.run("CREATE TABLE padded AS FROM after LIMIT 0")
        key = after.column_names[0]
        work.run(f"INSERT INTO padded BY NAME FROM (SELECT {key} FROM after) LEFT JOIN before USING ({key})")
        return one_chunk(work.table(f"SELECT {key} FROM (FROM after EXCEPT FROM padded) ORDER BY ALL")[0])
