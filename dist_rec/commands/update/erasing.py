"""An erasure: it is recorded first, then a version without the rows is published, and then the copies go.

Each step can be done twice, so whichever command comes next finishes one that was killed.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.commands.update.article_versions import erase_from_articles
from dist_rec.commands.update.copies import delete_cached, delete_copies, user_ids_in
from dist_rec.commands.update.reading import reading_options
from dist_rec.commands.update.rows import erase_rows
from dist_rec.commands.update.turns import Turn, take_turn
from dist_rec.config import DataOptions, UpdateConfig
from dist_rec.core.console import say
from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import one_chunk
from dist_rec.data.interactions.erasures import Erasures, record_finished, record_readmitted, record_request
from dist_rec.data.known_ids import spelling_keys
from dist_rec.data.prepared import Prepared
from dist_rec.data.read.columns import Columns
from dist_rec.data.read.files import matching_files
from dist_rec.data.read.headers import listed
from dist_rec.data.read.spellings import match_known
from dist_rec.data.read.tables import Reader
from dist_rec.data.read.workspace import Workspace, workspace
from dist_rec.models.bundle import Bundle
from dist_rec.storage.manifest import holds
from dist_rec.storage.run_folder import data_store
from dist_rec.storage.storage import Location
from dist_rec.storage.versions import copy_version, kept_versions, read_state

_BLOCK_IDS = 2**20


class Request(NamedTuple):
    """What one file of `remove_users` or `remove_items` names, apart from the ids that are erased already."""

    known: list[str]
    unknown: list[str]
    spared: list[str]  # the model's other ids that are spellings of the named ones
    is_repeat: bool  # whether it also names ids that are erased already

    @property
    def names_nobody(self) -> bool:
        return bool(self.unknown) and not (self.known or self.is_repeat)


def request_erasure(model: Location, config: UpdateConfig) -> DistRecError | None:
    """Record the command's ids. The error that is returned stands unless its new rows have one of them."""
    files = {"users": config.remove_users, "items": config.remove_items}
    requests = {of: _read_request(model, config, of, path) for of, path in files.items() if path}
    error = None
    for of, request in requests.items():
        examples = listed([repr(name[:60]) for name in request.unknown[:3]])
        if request.names_nobody and not config.force:
            problem = (
                f"remove_{of}: the model knows none of its {len(request.unknown):,} ids, such as {examples}"
            )
            error = DistRecError(f"{problem}; check the file, or give force=true to bar their future rows")
            if not config.data:
                raise error
        elif request.unknown:
            say(
                f"warning: {len(request.unknown):,} of the {of} to remove are unknown, such as {examples}; "
                "any rows of theirs that come later are dropped"
            )
    ids = {of: (request.known + request.unknown, request.spared) for of, request in requests.items()}
    if ids:
        record_request(model, ids, read_state(model).get("erasures", 0))
    if any(request.is_repeat and not request.known for request in requests.values()):
        say("some of these ids are erased already")
        # Another command may have read the same files since.
        delete_cached(Erasures.of(model), model)
    return error


def _read_request(model: Location, config: UpdateConfig, of: str, path: str) -> Request:
    with workspace() as work:
        _load_ids(work, Bundle.open(model), config, of, path)
        # This comes first, or an id that is gone could pass for a spelling of somebody else's.
        work.append("erased", pa.table({"id": Erasures.of(model).among(of, work.table("FROM given")[0])}))
        is_repeat = work.value("DELETE FROM given WHERE id IN (FROM erased)") > 0
        work.append("known", pa.table({"id": pa.array([], pa.string())}))
        for ids in _known_ids(model, of):
            work.append("known", pa.table({"id": ids.drop_null()}))
        if note := match_known(work, "given", "id", "FROM known", source=f"remove_{of}"):
            say(note)
        operations = "given INTERSECT FROM known", "given EXCEPT FROM known"
        known, unknown = (work.table(f"FROM {one} ORDER BY id")[0].to_pylist() for one in operations)
        keys = spelling_keys(pa.array(known + unknown, pa.string()))
        blocks = (one_chunk(block["id"]) for block in work.blocks("known", _BLOCK_IDS))
        alike = {
            name for ids in blocks for name in ids.filter(pc.is_in(spelling_keys(ids), keys)).to_pylist()
        }
    spared = sorted(alike.difference(known))
    return Request(known, unknown, spared, is_repeat)


def _load_ids(work: Workspace, bundle: Bundle, config: UpdateConfig, of: str, path: str) -> None:
    """Create the table `given`, with the distinct ids of a file."""
    options: DataOptions = reading_options(bundle, config)
    named = {column: header for column, header in options.columns.items() if not isinstance(header, int)}
    reader = Reader(work, replace(options, columns=named), bundle.headers)
    columns = Columns(("user_id",) if of == "users" else ("item_id",))
    if of == "items" and bundle.kind == "articles":
        columns = Columns(("article_id",), also={"article_id": ("item_id", "id")})
    reader.load(f"{of}_raw", matching_files(Location.of(path)), columns)
    [column] = columns.names
    work.run(f"CREATE TABLE given AS SELECT DISTINCT {column} AS id FROM {of}_raw WHERE {column} NOT NULL")
    for note in reader.notes:
        say(note)


def _known_ids(model: Location, of: str) -> Iterator[pa.Array | pa.ChunkedArray]:
    """Yield the ids of every kept version and of all the RUN's data."""
    for folder in [model / "versions" / name for name in kept_versions(model)] or [model]:
        with suppress(DistRecError):  # a damaged version must not stand in the way of its deletion
            bundle = Bundle.open(folder)
            yield from user_ids_in(bundle) if of == "users" else [bundle.catalogue.ids]
    for folder in (*data_store(model).children(), Bundle.open(model).prepared):
        with suppress(DistRecError):
            if holds(folder, "prepared"):
                data = Prepared.open(folder)
                yield from user_ids_in(data) if of == "users" else [data.catalogue().ids]


def finish_erasures(model: Location, config: UpdateConfig) -> None:
    """Carry out what the record asks for, if anything."""
    erased = Erasures.of(model)
    if erased.finished >= erased.requests:
        return
    take_turn(model, config, _publish_without)
    delete_copies(model, erased)
    record_finished(model, erased.requests)
    say("the erasure is finished; your own files, exports and other runs are not touched")


def _publish_without(turn: Turn) -> None:
    if not turn.erases:
        return
    if turn.start.kind == "reviews":
        erase_rows(turn)
    else:
        erase_from_articles(turn)


@contextmanager
def minding_erasures(model: Location) -> Iterator[None]:
    """On an object store, another command may finish an erasure while the block still writes copies."""
    before = read_state(model).get("erasures", 0)
    requested = Erasures.of(model).requests
    try:
        yield
    finally:
        if read_state(model).get("erasures", 0) > max(before, requested):
            delete_copies(model, Erasures.of(model))


def readmit(model: Location, config: UpdateConfig) -> None:
    """Take ids off the record. A removed item may then be listed again, as one without rows."""
    for of, path in ("users", config.readmit_users), ("items", config.readmit_items):
        if not path:
            continue
        with workspace() as work:
            _load_ids(work, Bundle.open(model), config, of, path)
            ids = Erasures.of(model).among(of, work.table("FROM given")[0]).to_pylist()
        record_readmitted(model, of, ids)
        say(f"{len(ids):,} {of} are readmitted")
    take_turn(model, config, _publish_relisted)


def _publish_relisted(turn: Turn) -> None:
    start = turn.start
    removed = turn.erased.among("items", start.catalogue.ids).to_pylist()
    if set(removed) != set(start.manifest.get("removed_items", [])):
        copy_version(start.version, turn.draft)
        turn.publish(
            start.manifest | {"removed_items": removed, "waiting": turn.base.state.get("waiting", [])}
        )
