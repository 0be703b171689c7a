"""Adding rows to prepared data. Every user, item, word and type of event keeps its number.

The earlier rows go through the steps of `prepare` again beside the new ones. They keep their splits, verdicts
and sentence vectors, and no word vector is fitted again.
"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.config import DataOptions
from dist_rec.data.events import is_like
from dist_rec.data.histories import SPLITS, TEST
from dist_rec.data.prepare.catalogue import with_catalogue
from dist_rec.data.prepare.catalogue_sentences import with_catalogue_sentences
from dist_rec.data.prepare.interactions.merging import merge_repeats
from dist_rec.data.prepare.interactions.numbering import write_plans
from dist_rec.data.prepare.interactions.plan import keep_rows, require_positives
from dist_rec.data.prepare.interactions.reading import USER_HASH, draw, read_files
from dist_rec.data.prepare.interactions.shards import EARLIER_CHUNKS, LISTS, write_users
from dist_rec.data.prepare.interactions.splits import split_dates
from dist_rec.data.prepare.interactions.weights import weigh
from dist_rec.data.prepare.sources import finish_folder
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.prepared import Prepared
from dist_rec.data.ragged import one_chunk
from dist_rec.data.read.workspace import Workspace, workspace
from dist_rec.data.row_columns import NEVER, with_row_columns
from dist_rec.data.text.sentences import sentence_cache
from dist_rec.errors import DistRecError
from dist_rec.io.manifest import VERSIONS, claim, digest
from dist_rec.io.scratch import read_scratch, write_scratch
from dist_rec.io.steps import Executor, Resources, Steps, ThisProcess, steps_towards
from dist_rec.io.storage import Location

_SAME_ROW = "user_id", "item_id", "time", "rating", "own_weight", "liked", "event"


def add_rows(
    earlier: Prepared,
    files: Sequence[Location],
    out: Location,
    split: str = "train",
    catalogue: Sequence[Location] = (),
    executor: Executor | None = None,
) -> Prepared:
    """New prepared data at `out`, with the rows of `files` in `split`, read by the earlier settings.

    A row that the data has already is passed over, so the same files given twice change nothing. A user and
    item that are held out stay so. `year` and `k_core` drop no new row. `catalogue` replaces the earlier one.
    """
    if earlier.kind != "reviews":
        raise DistRecError(f"{earlier.folder} holds articles; rows can be added only to reviews")
    if out == earlier.folder:
        raise DistRecError(f"{out} is the data that rows are added to; give another folder")
    claim(out, "prepared")
    stamps = [[file.stamp() for file in table] for table in (files, catalogue)]
    key = digest([VERSIONS["prepared"], earlier.manifest["fingerprint"], split, stamps])
    with steps_towards(out, key, executor or ThisProcess()) as steps:
        staging = Staging(steps.folder, DataOptions(**earlier.manifest["options"]), sentence_cache(), earlier)
        body = _write(steps, staging, earlier, files, SPLITS[split], catalogue)
        body = with_catalogue_sentences(steps, staging, body)
        head = {"kind": "reviews", "source": earlier.manifest["source"], "key": key}
        steps.publish(finish_folder(staging, head | body), out)
    return Prepared.open(out)


def _write(
    steps: Steps,
    staging: Staging,
    earlier: Prepared,
    files: Sequence[Location],
    split: int,
    catalogue: Sequence[Location],
) -> dict[str, Any]:
    read = read_files(steps, replace(staging, options=_reading_options(earlier, staging.options)), files)
    options, headers = staging.options, read.headers.used | earlier.manifest.get("headers", {})
    if "rating" in read.headers.used:
        options = replace(options, positive_above=read.options.positive_above)
    staging = replace(staging, options=options)
    parts = range(len(earlier.manifest["shards"]["users"]))
    steps.each("reading the earlier rows", partial(_unpack, staging, earlier), parts)
    plan = steps.once("adding rows", partial(_plan, staging, earlier, read.chunks, split, bool(catalogue)))
    body = write_users(steps, staging, plan)
    body |= {"options": asdict(options), "headers": headers, "notes": read.notes + plan["notes"]}
    # A model that trains on from its weights must read an earlier row as it did.
    body["sizes"]["mean_weight"] = earlier.sizes.mean_weight
    if catalogue or "catalogue" not in earlier.manifest:
        return with_catalogue(steps, staging, "reviews", catalogue, body)
    return _with_earlier_catalogue(staging, earlier, body)


def _reading_options(earlier: Prepared, options: DataOptions) -> DataOptions:
    """A few new rows could not confirm a guess at a header or a scale, so the earlier ones are given."""
    headers, columns = earlier.manifest.get("headers", {}), options.columns
    if not any(isinstance(place, int) for place in columns.values()):
        columns = {name: own for name, own in headers.items() if name != "split"} | columns
    had_no_ratings = headers and "rating" not in headers
    threshold = None if had_no_ratings else options.positive_above
    return replace(options, columns=columns, positive_above=threshold, split_by="random")


def _unpack(staging: Staging, earlier: Prepared, part: int, resources: Resources) -> None:
    """A shard of the earlier users, as a chunk of rows and one of texts."""
    name = earlier.manifest["shards"]["users"][part][0]
    users = with_row_columns((earlier.folder / "users" / name).read_table())
    owners = pc.list_parent_indices(one_chunk(users["items"]))
    rows = {
        column: one_chunk(users[name]).flatten()
        for name, column in LISTS.items()
        if name in users.column_names and name != "tokens"
    }
    texts = {column: rows.pop(column) for column in ("text", "sentence") if column in rows}
    number = EARLIER_CHUNKS + part
    write_scratch(staging.file("texts", number), pa.table(texts), for_picking=True)
    rows.setdefault("own_weight", rows["weight"])
    rows |= {name: users[name].take(owners) for name in ("user", "user_id")}
    rows["origin"] = np.arange(len(owners)) + (number << 32)
    write_scratch(staging.file("rows", number), pa.table(rows))


def _plan(
    staging: Staging,
    earlier: Prepared,
    chunks: Sequence[int],
    split: int,
    replaces_catalogue: bool,
    resources: Resources,
) -> dict[str, Any]:
    options = staging.options
    if not chunks:
        raise DistRecError("there are no rows to add")
    with workspace(resources.threads) as work:
        for number in chunks:
            work.append("raw", read_scratch(staging.file("rows", number)))
        for part in range(len(earlier.manifest["shards"]["users"])):
            work.append("stored", read_scratch(staging.file("rows", EARLIER_CHUNKS + part)))
        weighing = weigh(work, options, earlier.manifest.get("events", []))
        read = work.value("SELECT count(*) FROM raw")
        kept = keep_rows(work, options, "user_id NOT NULL AND item_id NOT NULL", str(split))
        _number_earlier(work, earlier, replaces_catalogue)
        report = {"rows read": read, "dropped: no user or item id, or weight 0": read - kept}
        report["dropped: in the data already"] = _join(work, options, weighing.events)
        report["repeats of a user and item"] = merge_repeats(work, options.repeats)
        require_positives(work, options)
        found = {
            "test_rows_are_later": earlier.test_rows_are_later and not _has_rows_after_test(work),
            "split_dates": split_dates(work) if earlier.manifest.get("split_dates") else {},
            "events": weighing.events,
            "notes": weighing.notes,
        }
        return found | write_plans(work, staging, report)


def _number_earlier(work: Workspace, earlier: Prepared, replaces_catalogue: bool) -> None:
    """Items that only the catalogue lists are numbered after the others.

    Their numbers last only if they join the others, as far as the last number that is needed: a new item's
    comes after them all.
    """
    work.run("CREATE TABLE numbered_users AS SELECT DISTINCT user_id, user AS number FROM stored")
    ids = earlier.catalogue().table[0]
    work.append("numbered_items", pa.table({"item_id": ids, "number": np.arange(len(ids), dtype=np.int32)}))
    if not replaces_catalogue:
        sql = "SELECT max(coalesce(number, ?)) FROM kept LEFT JOIN numbered_items USING (item_id)"
        last = max(work.value(sql, len(ids)) or 0, earlier.sizes.items - 1)
        work.run("DELETE FROM numbered_items WHERE number > ?", last)


def _join(work: Workspace, options: DataOptions, events: list[dict[str, Any]]) -> int:
    """Put the rows of `stored` among the new ones in `kept`; return how many new ones they had already."""
    likes = [code for code, event in enumerate(events) if is_like(event["name"])]
    work.run(
        f"""CREATE TABLE old AS
        SELECT origin, user_id, item_id, {USER_HASH} AS user_hash, {draw(options)} AS draw,
               rating, time, event, liked, split,
               rating NOT NULL OR NOT liked OR coalesce(event IN ?::SMALLINT[], false) AS verdict,
               own_weight, own_weight AS weight, {NEVER} AS replaced, 0 AS precedence,
               (stored.replaced <= split)::UBIGINT AS tie
        FROM stored JOIN numbered_items ON item = number""",
        likes,
    )
    work.run("DROP TABLE stored")
    # Equal rows may be real repeats, so a row's third copy is new unless the data has three.
    same = ", ".join(_SAME_ROW)
    copies = f"SELECT origin, ({same}) AS row, row_number() OVER (PARTITION BY {same} ORDER BY tie) AS copy"
    known = work.value(
        f"""DELETE FROM kept WHERE origin IN (
            SELECT origin FROM ({copies} FROM kept)
            SEMI JOIN ({copies} FROM old WHERE draw IN (SELECT draw FROM kept)) USING (row, copy))"""
    )
    work.run(
        """UPDATE kept SET split = last
        FROM (SELECT user_id, item_id, max(split) AS last FROM old WHERE split > 0 GROUP BY ALL) AS held
        WHERE kept.user_id = held.user_id AND kept.item_id = held.item_id AND split < last"""
    )
    work.run("UPDATE kept SET tie = tie | 2")  # so that no new row displaces its earlier equal
    work.run("INSERT INTO kept BY NAME FROM old")
    work.run("DROP TABLE old")
    return known


def _has_rows_after_test(work: Workspace) -> bool:
    return work.value(
        f"""SELECT count(*) > 0 FROM (
            SELECT user_id FROM kept GROUP BY user_id
            HAVING max(time) FILTER (split < {TEST}) > min(coalesce(time, '-inf')) FILTER (split = {TEST}))"""
    )


def _with_earlier_catalogue(staging: Staging, earlier: Prepared, body: dict[str, Any]) -> dict[str, Any]:
    """It gets an empty row for each new item."""
    table = earlier.catalogue().table
    new = (staging.result / "items.parquet").read_table(["item_id"])[0][len(table) :]
    blank = [pa.nulls(len(new), field.type) for field in list(table.schema)[1:]]
    table = pa.concat_tables([table, pa.table([new.cast(table[0].type), *blank], schema=table.schema)])
    (file := staging.result / "catalogue.parquet").write_table(table.combine_chunks())
    return body | {
        "catalogue": earlier.manifest["catalogue"],
        "sizes": body["sizes"] | {"items_without_rows": len(table) - body["sizes"]["items"]},
        "digests": [*body["digests"], file.digest()],
    }
