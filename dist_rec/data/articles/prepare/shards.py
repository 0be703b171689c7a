"""An article folder to the prepared folder."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dist_rec.config import FIVE_STAR_THRESHOLD, DataOptions
from dist_rec.core.errors import DistRecError
from dist_rec.data.articles.negatives import NegativeSampler
from dist_rec.data.articles.prepare.links import NO_LINKS, link_each_to_itself, load_links, reads_references
from dist_rec.data.articles.prepare.splits import DRAWN_NEGATIVES, hold_out_queries, with_negatives
from dist_rec.data.interactions.histories import SPLITS
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.prepare.texts import TextKind, write_text_shards
from dist_rec.data.prepared import Sizes
from dist_rec.data.read.columns import ARTICLES, CITING_ARTICLES, Columns
from dist_rec.data.read.judgments import group_lists, load_feedback, load_judgments, unused_feedback
from dist_rec.data.read.tables import Reader
from dist_rec.data.read.workspace import Workspace, workspace
from dist_rec.storage.scratch import read_scratch, write_scratch
from dist_rec.storage.shards import Part, write_part
from dist_rec.storage.steps import Resources, Steps
from dist_rec.storage.storage import Location

_VECTOR_DIM = 128
_TRAINING_SUPPORT = 32  # articles of its user's feedback that a training list keeps
_NEAR_FAN_OUT = 8  # positives followed at each of the two hops


def write_articles(
    steps: Steps, staging: Staging, tables: Mapping[str, Sequence[Location]]
) -> dict[str, Any]:
    """Write the folder's files and return the body of its manifest."""
    plan = steps.once("grouping judgments", partial(_plan, staging, tables))
    text = write_text_shards(
        steps, staging, TextKind("articles", _rows, _stored, 1, _VECTOR_DIM), plan.pop("texts")
    )
    if not text.sizes["words"]:
        raise DistRecError(f"{tables['articles'][0]}: no word stands in two articles, so none can be matched")
    options = staging.options
    if options.positive_above is None:  # labels do not use it, but prepared data always records a number
        options = replace(options, positive_above=FIVE_STAR_THRESHOLD)
    return plan | {
        "options": asdict(options),
        "sizes": asdict(Sizes(**plan["sizes"] | text.sizes)),
        "shards": plan["shards"] | {"articles": text.parts},
        "report": plan["report"] | {"articles without a known word": int(text.lengths[0])} | text.report,
        "digests": plan["digests"] + text.digests,
    }


def _rows(staging: Staging, shard: int) -> pa.Table:
    return read_scratch(staging.file("plans", shard))


def _stored(rows: pa.Table) -> pa.Table:
    return rows.select([name for name in ("tokens", "text", "sentence") if name in rows.column_names])


def _plan(staging: Staging, tables: Mapping[str, Sequence[Location]], resources: Resources) -> dict[str, Any]:
    """Write the items and the lists, and hand the articles' texts on in shards. It runs on one worker."""
    options, out = staging.options, staging.result
    with workspace(resources.threads) as work:
        reader = Reader(work, options)
        columns = CITING_ARTICLES if reads_references(reader, tables) else ARTICLES
        report = load_articles(reader, tables["articles"], columns, options.article_text)
        report |= load_feedback(reader, tables.get("feedback", []))
        report |= _load_splits(reader, tables, options.split_seed)
        reader.finish()
        positives = (f"SELECT query, article, '{s}' AS part FROM {s}_pairs WHERE label > 0" for s in SPLITS)
        work.run(f"CREATE VIEW positives AS {' UNION ALL '.join(positives)}")
        counts = work.table(
            """SELECT article_id, count(*) FILTER (part = 'train') AS train_positives,
                   count(part) AS all_positives
            FROM articles LEFT JOIN positives USING (article) GROUP BY article, article_id ORDER BY article"""
        )
        (out / "items.parquet").write_table(counts.combine_chunks())
        grades = work.value("SELECT count(DISTINCT label) FROM train_pairs WHERE label > 0")
        found = {s: work.value(f"SELECT count(*) FROM {s}_pairs WHERE label > 0") for s in SPLITS}
        _find_near(work)
        if not grades:
            reader.notes.append(NO_LINKS)
            link_each_to_itself(work)
        shards = {split: _write_lists(work, split, options, out, report) for split in SPLITS}
        for number, block in enumerate(work.blocks("articles", options.shard_rows)):
            rows = {"text": block["text"], "document": block["article"], "counts": np.ones(len(block), bool)}
            write_scratch(staging.file("plans", number), pa.table(rows))
        supported = [
            s for s in SPLITS if work.value(f"SELECT count(*) FROM {s}_lists WHERE len(support) > 0")
        ]
        if "feedback" in tables and not supported:
            reader.notes.append(unused_feedback(work, tables["feedback"][0], list(SPLITS)))
        return {
            "texts": -(-len(counts) // options.shard_rows),
            "sizes": {"items": len(counts), "grades": grades},
            "positives": found,
            "shards": shards,
            "supported": supported,
            "report": report,
            "headers": reader.seen.used,
            "notes": reader.notes,
            "digests": [(out / split / part.name).digest() for split in SPLITS for part in shards[split]],
        }


def load_articles(reader: Reader, files: Sequence[Location], columns: Columns, which: str) -> dict[str, int]:
    """Number the articles in hash order, so that neither samples nor ties favour any of them."""
    work, (raw, headers) = reader.work, reader.load("articles_raw", files, columns)
    parts = ["title", "abstract"] if which == "both" else [which]
    if not set(headers.present) & set(parts):
        raise DistRecError(
            f"{files[0]} has no column {' or '.join(parts)}; "
            f"name it with columns.{parts[-1]}={headers.hints()}"
        )
    named = work.value("SELECT count(article_id) FROM articles_raw")
    # Titles and abstracts may come in separate files, so an article's other rows fill its gaps.
    joined = ", ".join(
        f"first({part} ORDER BY length(text) DESC, text) FILTER ({part} NOT NULL)" for part in parts
    )
    kept = work.value(
        f"""CREATE TABLE articles AS
        SELECT article_id,
               (row_number() OVER (ORDER BY md5_number_lower(article_id), article_id) - 1)::INT AS article,
               concat_ws(chr(10), {joined}) AS text
        FROM (SELECT *, concat_ws(chr(10), {", ".join(parts)}) AS text FROM articles_raw)
        WHERE article_id NOT NULL GROUP BY article_id ORDER BY article"""
    )
    return {
        "articles": kept,
        "article rows dropped: no id": raw.rows - named,
        "article rows dropped: a repeated id keeps its longest text": named - kept,
    }


def _load_splits(reader: Reader, tables: Mapping[str, Sequence[Location]], seed: int) -> dict[str, int]:
    work, report = reader.work, load_links(reader, tables)
    report["train rows dropped: the query itself"] = work.value(
        "DELETE FROM train_pairs WHERE query = article"
    )
    for split in "test", "valid":
        report |= (
            load_judgments(reader, split, tables[split])
            if split in tables
            else hold_out_queries(work, split, seed)
        )
        report[f"train rows dropped: also in {split}"] = work.value(
            f"""DELETE FROM train_pairs t WHERE EXISTS (FROM {split}_pairs h WHERE h.query = t.query
            AND h.article = t.article AND h.user_id IS NOT DISTINCT FROM t.user_id)"""
        )
    for split in SPLITS:
        report[f"{split} rows dropped: their query has no positive"] = work.value(
            f"""DELETE FROM {split}_pairs p WHERE NOT EXISTS (FROM {split}_pairs o
            WHERE o.query = p.query AND o.user_id IS NOT DISTINCT FROM p.user_id AND o.label > 0)"""
        )
    if "train" in tables and not work.value("SELECT count(*) FROM train_pairs"):
        raise DistRecError(f"{tables['train'][0]}: no training row has a label above 0")
    return report


def _find_near(work: Workspace) -> None:
    """For each training query, some positives of its positives that it does not list: hard negatives."""
    work.run(
        f"""CREATE TABLE near AS
        WITH hops AS (FROM (SELECT DISTINCT query, article FROM train_pairs WHERE label > 0)
                      QUALIFY {_NEAR_FAN_OUT} >= row_number() OVER (
                          PARTITION BY query ORDER BY md5_number_lower(concat_ws(' ', query, article))))
        SELECT query, list(article ORDER BY article) AS near
        FROM (SELECT a.query, b.article FROM hops a JOIN hops b ON b.query = a.article
              WHERE b.article <> a.query)
        ANTI JOIN train_pairs USING (query, article) GROUP BY query"""
    )


def _training_feedback(work: Workspace) -> str:
    """The name of the feedback less the articles of each user's held-out lists, which it would give away."""
    held_out = " UNION ALL ".join(
        f"SELECT user_id, {column} AS article FROM {split}_pairs"
        for split in ("valid", "test")
        for column in ("query", "article")
    )
    work.run(
        f"CREATE VIEW training_feedback AS FROM feedback ANTI JOIN ({held_out}) USING (user_id, article)"
    )
    return "training_feedback"


def _write_lists(
    work: Workspace,
    split: str,
    options: DataOptions,
    out: Location,
    report: dict[str, int],
) -> list[Part]:
    feedback = _training_feedback(work) if split == "train" else "feedback"
    most_support = _TRAINING_SUPPORT if split == "train" else None
    report[f"{split} lists"] = lists = group_lists(work, split, feedback, most_support)
    work.run(
        f"""CREATE TABLE {split}_rows AS SELECT l.*, coalesce(near, []) AS near,
               {split != "train"} AND list_min(labels) = list_max(labels) AS flat,
               CASE WHEN flat THEN related ELSE [] END AS related
        FROM {split}_lists l LEFT JOIN near ON near.query = l.query AND {split == "train"}
        JOIN (SELECT query, list(DISTINCT article) AS related FROM positives GROUP BY query) r
          ON r.query = l.query ORDER BY l.rowid"""
    )
    pairs = work.value(f"SELECT count(*) FROM {split}_pairs")
    flat = work.value(f"SELECT count(*) FROM {split}_rows WHERE flat")
    report[f"{split} lists given {DRAWN_NEGATIVES} drawn negatives"] = flat
    # Negatives are the split's other positives. Drawn by any other count, that count would give them away.
    counts = work.table(
        f"""SELECT count(query) AS lists FROM articles LEFT JOIN (FROM {split}_pairs WHERE label > 0)
        USING (article) GROUP BY article ORDER BY article"""
    )
    sampler = NegativeSampler(counts["lists"].to_numpy())
    rng, parts = np.random.default_rng([options.split_seed, SPLITS[split]]), []
    lists_in_a_shard = max(1, options.shard_rows * lists // max(1, pairs))
    for number, block in enumerate(work.blocks(f"{split}_rows", lists_in_a_shard)):
        table = with_negatives(block, sampler, rng)
        parts.append(write_part(out / split, f"part-{number:05d}.parquet", table))
    return parts
