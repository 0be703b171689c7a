"""A few lists by title, each entry with its reason. They are picked without regard to how good they are."""

import numpy as np
import pyarrow as pa
import torch

from dist_rec.data.articles.lists import Lists
from dist_rec.data.catalogue.table import Catalogue
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.prepared import Prepared
from dist_rec.evaluation.items import DEPTH
from dist_rec.recommend.articles import SavedArticleEngine
from dist_rec.recommend.engine import Engine
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.query import Query
from dist_rec.report.figures import ANSWER, Entry, ExampleList, ExampleLists
from dist_rec.search.ranking import Ranking

_ENTRIES = 6
_QUERIES = 3
_SHARED_WORDS = 3
_SHOWN_ROWS = 6  # a user's latest rows that are named
_EXPLAINED_ROWS = 50  # a user's latest rows that may be a reason
_RUNNERS_UP = slice(14, None, 7)  # of a top 50
_USERS = {"A short history": 0.1, "A typical history": 0.5, "A long history": 0.9}  # quantiles of its length


@torch.no_grad()
def item_lists(saved: SavedItems, users: pa.Table, data: Prepared | None) -> list[ExampleLists]:
    """Three of these `users`. `data` has their reviews, for a model that reads them."""
    lengths = Histories.from_table(users).through(saved.last_split).items.lengths
    if not lengths.any():
        return []
    typical = np.quantile(lengths[lengths > 0], list(_USERS.values()), method="lower")
    headings = {
        int(np.argmax(lengths == length)): heading for heading, length in zip(_USERS, typical, strict=True)
    }
    engine = Engine.of(saved, users)
    lists = []
    for row, heading in headings.items():
        user = users.slice(row, 1)
        items = engine.rank([Query(row, k=DEPTH)]).items.values
        if data:
            user = data.shards("users").take(user["user"].to_numpy())
        lists.append(_item_list(saved, heading, user, items))
    notes = []
    if any(entry.reason for example in lists for entry in example.entries):
        notes.append("A reason names the item of the user's history that lifts a new entry most.")
    if saved.scored:
        notes.append(f"A tick marks a hit in the {saved.scored} rows.")
    return [ExampleLists("examples", "Some lists", " ".join(notes), lists, section=ANSWER)]


def _item_list(saved: SavedItems, heading: str, user: pa.Table, ranked: np.ndarray) -> ExampleList:
    everything = Histories.from_table(user)
    history = everything.through(saved.last_split)
    titles = _titles(saved, history)
    context = f"{len(titles):,} items, latest first: " + "; ".join(reversed(titles[-_SHOWN_ROWS:]))
    model, items = saved.model, ranked[:_ENTRIES]
    reasons = [""] * len(items)
    if not model.learns_users and (everything.tokens is not None or not model.reads_text):
        reasons = _reasons(saved, model.rows_read(everything, saved.last_split), ranked)
    log = everything.through(saved.last_split, repeats=True)
    for place, item in enumerate(items):
        if count := np.count_nonzero(log.items.values == item):
            reasons[place] = "again: in their history " + ("once" if count == 1 else f"{count} times")
    wanted = saved.bundle.targets.wanted(everything, saved.scored).values if saved.scored else items[:0]
    heading = f"{heading}: {user['user_id'][0].as_py()}"
    return ExampleList(heading, context, _entries(saved.catalogue, items, reasons, wanted))


def _titles(saved: SavedItems, history: Histories) -> list[str]:
    rows = zip(saved.catalogue.titles(history.items.values), history.liked, strict=True)
    return [title if liked else f"{title} (not liked)" for title, liked in rows]


def _reasons(saved: SavedItems, history: Histories, ranked: np.ndarray) -> list[str]:
    """A row may lift all of a user's scores alike, so its effect counts beyond that on the runners-up."""
    titles = _titles(saved, history)
    rows = np.arange(len(titles))[-_EXPLAINED_ROWS:]

    def effects(item: int) -> np.ndarray:
        return saved.model.row_effects(history, rows, item, lambda: saved.reweighted(saved.vectors[item]))[1]

    others = [effects(item) for item in ranked[_RUNNERS_UP].tolist()]
    level = np.median(others, axis=0) if others else 0
    lifts = [effects(item) - level for item in ranked[:_ENTRIES].tolist()]
    return [f"because of {titles[rows[lift.argmax()]]}" if lift.max() > 0 else "" for lift in lifts]


def article_lists(
    engine: SavedArticleEngine, lists: Lists, ranking: Ranking, split: str
) -> list[ExampleLists]:
    """The first of these `lists`."""
    catalogue, vocabulary = engine.bundle.catalogue, engine.bundle.vocabulary
    documents, positives = np.array(vocabulary.documents), lists.articles.where(lists.labels > 0)

    def reason(query: int, article: int) -> str:
        shared = np.intersect1d(engine.corpus[query], engine.corpus[article]) - 1  # word ids count from 1
        rarest = shared[np.argsort(documents[shared], kind="stable")[:_SHARED_WORDS]]
        return "shares " + ", ".join(vocabulary.words[word] for word in rarest) if len(rarest) else ""

    found = []
    for row, query in enumerate(lists.queries[:_QUERIES].tolist()):
        articles = ranking.items[row][:_ENTRIES]
        entries = _entries(
            catalogue, articles, [reason(query, article) for article in articles], positives[row]
        )
        context = f"Article {catalogue.ids[query].as_py()}, with {len(positives[row])} related ones to find."
        found.append(ExampleList(catalogue.titles(np.array([query]))[0], context, entries))
    note = "Each entry has the rarest words that it shares with the query."
    note += f" A tick marks a positive of the {split} rows."
    return [ExampleLists("examples", "Some lists", note, found, section=ANSWER)]


def _entries(catalogue: Catalogue, items: np.ndarray, reasons: list[str], wanted: np.ndarray) -> list[Entry]:
    categories = [""] * len(items)
    if columns := catalogue.named("category"):
        categories = [str(value or "") for value in catalogue.column(columns[0]).take(items).to_pylist()]
    ids, hits = catalogue.ids.take(items).to_pylist(), np.isin(items, wanted).tolist()
    return list(map(Entry, ids, catalogue.titles(items), categories, reasons, hits))
