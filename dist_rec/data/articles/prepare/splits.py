"""Held-out queries and their negatives, where an article folder does not give them."""

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import Ragged, one_chunk
from dist_rec.data.articles.negatives import NegativeSampler
from dist_rec.data.read.workspace import Workspace

_MOST_HELD_OUT = 1000  # queries in a split: enough for an interval of about 0.02, and quick to score
DRAWN_NEGATIVES = 20


def hold_out_queries(work: Workspace, name: str, seed: int) -> dict[str, int]:
    """Move about a tenth of the training queries, with all their users, to `{name}_pairs`."""
    count = min(_MOST_HELD_OUT, work.value("SELECT count(DISTINCT query) FROM train_pairs") // 10)
    work.run(
        f"""CREATE TABLE {name}_pairs AS FROM train_pairs WHERE query IN (
            SELECT query FROM train_pairs GROUP BY query
            ORDER BY md5_number_lower(concat_ws(chr(31), $1::VARCHAR, query)), query LIMIT $2)""",
        seed,
        count,
    )
    work.run(f"DELETE FROM train_pairs WHERE query IN (SELECT query FROM {name}_pairs)")
    # Relatedness is often listed both ways, and (b, a) in training would give away a held-out (a, b).
    mirrored = work.value(
        f"""DELETE FROM train_pairs t
        WHERE EXISTS (FROM {name}_pairs h WHERE h.query = t.article AND h.article = t.query)"""
    )
    return {f"queries held out as {name}": count, f"train rows dropped: mirror a {name} row": mirrored}


def with_negatives(lists: pa.Table, sampler: NegativeSampler, rng: np.random.Generator) -> pa.Table:
    """Add up to `DRAWN_NEGATIVES` articles, labelled 0, to the lists that are `flat`: all of one label.

    Any order of such a list would score 1. `related` holds what is known to suit the query, and is not drawn.
    """
    queries, articles = lists["query"].to_numpy(), Ragged.from_arrow(lists["articles"])
    wanted, related = DRAWN_NEGATIVES * lists["flat"].to_numpy(), Ragged.from_arrow(lists["related"])
    owners = np.repeat(np.arange(len(lists)), wanted)
    drawn = sampler.draw(owners, queries, related, rng)
    unrelated = (drawn != queries[owners]) & ~related.contains(owners, drawn)
    merged = articles.union(Ragged.from_lengths(drawn, wanted).where(unrelated))
    given = articles.find(merged.owners, merged.values)
    labels = np.where(given >= 0, Ragged.from_arrow(lists["labels"]).values[given], 0)
    columns = {name: one_chunk(lists[name]) for name in lists.column_names if name not in ("flat", "related")}
    columns["articles"] = merged.to_arrow(pa.int32())
    columns["labels"] = merged.with_values(labels).to_arrow(pa.float32())
    return pa.table(columns)
