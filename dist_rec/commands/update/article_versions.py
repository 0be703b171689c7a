"""The next version of a model of articles: with more articles, or without some users."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.commands.hardware import run_once
from dist_rec.commands.observers import console_observer
from dist_rec.commands.update.articles import write_with_articles
from dist_rec.commands.update.carrying import lacking_entries, note_former_entries, plain_reading
from dist_rec.commands.update.held_data import data_of
from dist_rec.commands.update.reading import reading_options
from dist_rec.commands.update.turns import Turn
from dist_rec.config import DataOptions
from dist_rec.core.console import say
from dist_rec.core.observer import Observer
from dist_rec.core.ragged import one_chunk
from dist_rec.data.interactions.erasures import Erasures
from dist_rec.data.interactions.histories import SPLITS
from dist_rec.data.prepared import Prepared
from dist_rec.data.read.columns import ARTICLES
from dist_rec.data.read.files import find_files
from dist_rec.data.read.tables import Reader
from dist_rec.data.read.workspace import workspace
from dist_rec.models.bundle import Bundle
from dist_rec.models.first_stage import stored_corpus
from dist_rec.parallel.world import World
from dist_rec.storage.manifest import digest, holds, write_manifest
from dist_rec.storage.run_folder import data_store
from dist_rec.storage.shards import Part, write_part
from dist_rec.storage.storage import Location
from dist_rec.storage.versions import Version, copy_version
from dist_rec.training.saving import data_summary

_GIVEN = "articles.parquet"  # each article that an update gave: its id, its columns, and its abstract


def update_articles(turn: Turn) -> None:
    assert turn.config.items
    files = find_files(Location.of(turn.config.items))
    _add(turn, files, reading_options(turn.start, turn.config))


def carry_articles(turn: Turn, sources: Sequence[Location]) -> bool:
    """Publish the model with the articles of the updates in `sources`, unless it has them all."""
    if not sources:
        return False
    given = _latest([(folder / _GIVEN).read_table() for folder in sources])
    titles = given.drop_columns("abstract")
    lacking = lacking_entries(sources[-1], titles, turn.start.catalogue.table)[0]
    is_unknown = pc.invert(pc.is_in(given[0], turn.start.catalogue.ids.cast(pa.string())))
    given = given.filter(pc.or_(is_unknown, pc.is_in(given[0], one_chunk(lacking))))
    if not len(given):
        return False
    say(f"keeping {len(given):,} articles of earlier updates")
    (file := turn.data_folder("given") / _GIVEN).write_table(given)
    columns = {name: name if name in given.column_names else None for name in ARTICLES.names}
    return _add(turn, [file], plain_reading(DataOptions(**turn.start.options), columns))


def _add(turn: Turn, files: Sequence[Location], options: DataOptions) -> bool:
    with console_observer() as console:
        work = partial(_publish_with, turn, files, options)
        return run_once(work, turn.config, [turn.model, files[0]], console)


def _publish_with(
    turn: Turn, files: Sequence[Location], options: DataOptions, world: World, observer: Observer
) -> bool:
    """Runs on one worker."""
    start = turn.start
    manifest = write_with_articles(start, files, options, turn.draft, world, observer)
    if manifest is None:
        return False
    draft = Bundle(turn.model, Version(turn.base.name, turn.draft, manifest))
    _note_given(turn, files, options, draft)
    start.keep_as_tested()
    # Only an erasure takes users out of the held-out lists, so the count of erasures stays.
    lineage = turn.lineage(draft.catalogue.ids) | {"erasures": turn.base.state.get("erasures", 0)}
    turn.publish(manifest | lineage | {"added_articles": turn.data_folder().name})
    return True


def _note_given(turn: Turn, files: Sequence[Location], options: DataOptions, draft: Bundle) -> None:
    """A model holds no abstracts, so the RUN keeps them for a retrained model to read."""
    with workspace() as work:
        reader = Reader(work, options, turn.start.headers)
        work.append("known", pa.table({"article_id": draft.catalogue.ids}))
        reader.known["article_id"] = "SELECT article_id FROM known"
        reader.load("articles_raw", files, ARTICLES)
        texts = work.table(
            """SELECT article_id, arg_max(title, length(title)) AS title,
                      arg_max(abstract, length(abstract)) AS abstract
            FROM articles_raw SEMI JOIN known USING (article_id) GROUP BY article_id ORDER BY article_id"""
        )
    ids = one_chunk(texts[0])
    given = draft.catalogue.of_items(ids).table
    for name in "title", "abstract":
        if name not in given.column_names:
            given = given.append_column(name, texts[name])
    earlier = added_articles(turn.start, turn.data_folder("earlier"))
    tables = [(folder / _GIVEN).read_table() for folder in earlier]
    (turn.data_folder() / _GIVEN).write_table(_latest([*tables, given]))
    note_former_entries(earlier, turn.start.catalogue.table, ids, turn.data_folder())


def _latest(tables: Sequence[pa.Table]) -> pa.Table:
    """Join tables of articles, in which a later row replaces an earlier one."""
    tables = [table.set_column(0, "article_id", table[0].cast(pa.string())) for table in reversed(tables)]
    joined = pa.concat_tables(tables, promote_options="permissive")
    return joined.take(pc.index_in(pc.unique(joined[0]), one_chunk(joined[0])))


def added_articles(bundle: Bundle, spare: Location) -> list[Location]:
    """Return the folder of the articles that updates gave a version, if any did.

    If the RUN lacks it, it is written to `spare`, with the words that the model knew of each.
    """
    if "added_articles" in bundle.manifest:
        folder = data_store(bundle.folder) / bundle.manifest["added_articles"]
        if (folder / _GIVEN).exists():
            return [folder]
    trained = bundle.data["report"].get("articles", len(bundle.catalogue))
    if trained == len(bundle.catalogue):
        return []
    entries = bundle.catalogue.table[trained:]
    corpus = stored_corpus(bundle.stored("articles"))
    tokens = [corpus[number].tolist() for number in range(trained, len(bundle.catalogue))]
    if "title" in entries.column_names:  # an article's words begin with those of its title
        lengths = bundle.vocabulary.encode(one_chunk(entries["title"]).fill_null("")).lengths
        tokens = [own[length:] for own, length in zip(tokens, lengths, strict=True)]
    words = ["", *bundle.table("vocabulary")["word"].to_pylist()]
    abstracts = pa.array([" ".join(words[token] for token in own) for own in tokens])
    (spare / _GIVEN).write_table(entries.append_column("abstract", abstracts))
    return [spare]


def erase_from_articles(turn: Turn) -> None:
    """Publish the same model without the erased users' lists, and with the removed articles unlisted."""
    start = turn.start
    copy_version(start.version, turn.draft)
    manifest = start.manifest | {"update": {}}
    data = None
    if turn.config.prepared or holds(start.prepared, "prepared"):
        data = without_lists(data_of(start, turn.config.prepared), turn.data_folder("lists"), turn.erased)
        manifest |= {"prepared": data.folder.uri, "data": data_summary(data)}
    held_out = {split: _rewrite_held_out(turn, data, split) for split in ("valid", "test")}
    manifest["shards"] = start.manifest["shards"] | held_out
    waiting = [folder.name for folder in turn.waiting]
    turn.publish(manifest | turn.lineage(start.catalogue.ids) | {"waiting": waiting})


def _rewrite_held_out(turn: Turn, data: Prepared | None, split: str) -> list[Part]:
    """A model's lists do not say whose clicks they hold, so without the data they all go."""
    (turn.draft / split).delete()
    stored = next(turn.start.shards(split).read(), None)
    if data is None or stored is None:
        return []
    parts = []
    for part in data.shards(split).parts:
        lists = (data.folder / split / part.name).read_table(stored.column_names)
        parts.append(write_part(turn.draft / split, part.name, lists))
    return parts


def without_lists(data: Prepared, out: Location, erased: Erasures) -> Prepared:
    """Return prepared articles at `out`, without the lists of the erased users."""
    for name in data.folder.listing():
        if name.endswith(".parquet"):
            (data.folder / name).copy_to(out / name)
    shards = _drop_lists(out, data.manifest["shards"], erased)
    manifest = data.manifest | {"shards": data.manifest["shards"] | shards}
    if any(shards[split] != data.manifest["shards"][split] for split in shards):
        manifest["fingerprint"] += f"-{digest(shards)}"
        manifest["positives"] = {
            split: _positives(replace(data, folder=out, manifest=manifest), split) for split in SPLITS
        }
    write_manifest(out, "prepared", manifest)
    return Prepared.open(out)


def _positives(data: Prepared, split: str) -> int:
    if not data.manifest["positives"][split]:  # articles without links are paired with themselves
        return 0
    labels = (pc.list_flatten(table["labels"]) for table in data.shards(split).read(["labels"]))
    return sum(int((part.to_numpy() > 0).sum()) for part in labels)


def _drop_lists(folder: Location, shards: dict[str, Any], erased: Erasures) -> dict[str, Any]:
    """Rewrite the lists in a folder that is not published yet, and return their shards."""
    rewritten: dict[str, Any] = {}
    for split in shards.keys() & SPLITS.keys():
        rewritten[split] = []
        for name, _ in shards[split]:
            lists = (folder / split / name).read_table()
            gone = erased.among("users", lists["user_id"]).cast(lists["user_id"].type)
            (folder / split / name).delete()
            if len(lists := lists.filter(pc.invert(pc.is_in(lists["user_id"], gone)))):
                rewritten[split].append(list(write_part(folder / split, name, lists)))
    return rewritten
