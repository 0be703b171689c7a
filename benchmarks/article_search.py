"""What a saved article model serves in a corpus search: with clicks of each kind, and for new articles.

usage: python -m benchmarks.article_search RUN [JUDGMENTS.parquet] [older_by=year]

The positives are those of the run's test lists, or of JUDGMENTS. A genuine click is one of a query's
positives, which is then left out with the click and without it. Random clicks are drawn among the articles
that the query may list. `clicks=false` skips them all.
"""

import sys
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from dist_rec.core.ragged import Ragged
from dist_rec.data.articles.dates import dates_by
from dist_rec.data.articles.lists import Lists
from dist_rec.evaluation.articles import ndcgs, recalls
from dist_rec.evaluation.comparison import paired_p
from dist_rec.models.bundle import Bundle
from dist_rec.recommend.articles import SavedArticleEngine, queries_of
from dist_rec.recommend.older import Older
from dist_rec.recommend.rules import ListRules
from dist_rec.recommend.searching import Searching
from dist_rec.search.ranking import Ranking
from dist_rec.storage.storage import Location

BLOCK = 256
CLICKS = {  # genuine, random, another query's positives, and disliked results that are no positives
    "one genuine": (1, 0, 0, 0),
    "one random": (0, 1, 0, 0),
    "three random among five": (2, 3, 0, 0),
    "fifty random": (0, 50, 0, 0),
    "ten on another topic": (0, 0, 10, 0),
    "two dislikes": (0, 0, 0, 2),
}


class Searcher:
    def __init__(self, bundle: Bundle, older_by: str | None) -> None:
        self.engine = SavedArticleEngine(bundle, Searching("auto", 0.95, 100, torch.device("cpu")), 100)
        self.rules = ListRules(dates=dates_by(bundle.catalogue, older_by))

    def __call__(self, lists: Lists, excluded: Ragged, is_feed: bool = False) -> Ranking:
        queries = queries_of(lists, 20, self.rules, excluded=excluded)
        if is_feed:
            queries = [query._replace(item=None) for query in queries]
        starts = range(0, len(queries), BLOCK)
        return Ranking.joined([self.engine.rank(queries[start : start + BLOCK]) for start in starts])


def judged(bundle: Bundle, file: str | None) -> Lists:
    """Only the positives."""
    if file is None:
        lists = Lists.from_table(pa.concat_tables(bundle.shards("test").read())).without_answers()
        return lists.with_articles(lists.articles.where(lists.labels > 0))
    numbers, cited = (
        {name: n for n, name in enumerate(bundle.ids("items").to_pylist())},
        dict[int, list[int]](),
    )
    for row in pq.read_table(file).to_pylist():
        if row["label"] > 0:
            cited.setdefault(numbers[row["query_id"]], []).append(numbers[row["article_id"]])
    positives = Ragged.from_lists(list(cited.values()))
    labels = np.ones(len(positives.values), np.float32)
    return Lists(np.array(list(cited)), positives, labels, Ragged.empty(len(cited)), labels[:0])


def with_clicks(lists: Lists, plain: Ranking, counts: tuple[int, ...], searcher: Searcher) -> Lists:
    rng, (genuine, random, stale, disliked), sets = np.random.default_rng(0), counts, []
    everything = Ragged.singles(np.arange(len(searcher.engine.ids))).regroup(
        np.array([0, len(searcher.engine.ids)])
    )
    for row, query in enumerate(lists.queries):
        own, top = lists.articles[row], plain.items[row][:10]
        eligible = Older.than(searcher.rules.dates, lists.queries[row : row + 1]).among(everything).values
        others = [*rng.choice(eligible, random), *rng.permutation(lists.articles[row - 1])[:stale]]
        labels = {article: 1.0 for article in others if article != query and article not in own}
        labels |= dict.fromkeys(rng.permutation(own)[: min(genuine, len(own) - 1)], 1.0)
        sets.append(labels | dict.fromkeys(rng.permutation(top[~np.isin(top, own)])[:disliked], 0.0))
    support = Ragged.from_lists([list(one) for one in sets])
    labels_given = np.array([label for one in sets for label in one.values()], np.float32)
    remaining = lists.articles.where(~support.contains(lists.articles.owners, lists.articles.values))
    return replace(lists.with_articles(remaining), support=support, support_labels=labels_given)


def compare(title: str, lists: Lists, searcher: Searcher) -> None:
    without = ndcgs(searcher(lists.with_support(False), lists.support), lists)[:, -1]
    found = ndcgs(searcher(lists, Ragged.empty(len(lists))), lists)[:, -1]
    change, p = found.mean() / without.mean() - 1, paired_p(found, without)
    print(f"  {title:<28}{without.mean():.3f} to {found.mean():.3f}  {change:+.1%}  p={p:.2g}", flush=True)


def main(run: str, file: str | None, older_by: str | None, clicks: bool = True) -> None:
    bundle = Bundle.open(Location.of(run))
    searcher, lists = Searcher(bundle, older_by), judged(bundle, file)
    plain = searcher(lists.with_support(False), Ragged.empty(len(lists)))
    print(
        f"{bundle.manifest['name']}, {len(lists):,} queries: NDCG@10 {ndcgs(plain, lists)[:, -1].mean():.3f}"
    )
    is_new = bundle.table("items")["train_positives"].to_numpy() == 0
    of_new = lists.with_articles(lists.articles.where(is_new[lists.articles.values]))
    if len(of_new.labels):
        wanted, served = len(of_new.labels) / len(lists.labels), is_new[plain.items.first(10).values].mean()
        print(f"  articles that no training row links to: {wanted:.1%} of the positives, {served:.1%} of the")
        print(f"  top 10, recall@20 {recalls(plain.items, of_new).mean():.3f}")
    if not clicks:
        return
    print("NDCG@10 without and with clicks")
    if len(lists.support.values):
        compare("the users' own", lists, searcher)
        feeds = searcher(lists, Ragged.empty(len(lists)), is_feed=True)
        print(f"  {'and those alone, as a feed':<28}{ndcgs(feeds, lists)[:, -1].mean():.3f}")
    for title, counts in CLICKS.items():
        compare(title, with_clicks(lists, plain, counts, searcher), searcher)


if __name__ == "__main__":
    paths = [word for word in sys.argv[1:] if "=" not in word]
    keys = dict(word.split("=", 1) for word in sys.argv[1:] if "=" in word)
    main(paths[0], paths[1] if paths[1:] else None, keys.get("older_by"), keys.get("clicks") != "false")
