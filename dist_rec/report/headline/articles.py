"""An article model against the most linked articles, and against TF-IDF."""

from dataclasses import replace

import numpy as np
import torch

from dist_rec.data.articles.dates import date_column, dates_by
from dist_rec.data.articles.lists import Lists
from dist_rec.evaluation.articles import ranking_values
from dist_rec.evaluation.baselines import tuned_baseline
from dist_rec.evaluation.breakdown import diversity
from dist_rec.evaluation.comparison import TOP
from dist_rec.evaluation.loop import score_articles
from dist_rec.evaluation.scope import Scope, drawn_lists, own_candidates, whole_corpus
from dist_rec.evaluation.tally import Values
from dist_rec.models.article_scoring import LexicalModel
from dist_rec.models.pair_scorer import Scorer
from dist_rec.recommend.articles import ArticleEngine, SavedArticleEngine
from dist_rec.recommend.related import CandidateSource
from dist_rec.recommend.rules import ListRules
from dist_rec.report.headline.summary import LEADING, Headline, System, day, headline
from dist_rec.search.ranking import Ranking

_GROUPS = {"known": "articles with links", "new": "new articles"}
_BLOCK_LISTS = 256
_VALIDATION_LISTS = 300


class HeldOutLists:
    """Ranks a model's held-out lists as `evaluate` does: by a search, or among their own candidates."""

    def __init__(self, engine: SavedArticleEngine, split: str, most: int) -> None:
        self.engine = engine
        self.split = split
        self.lists = self.first_lists(split, most)
        manifest = engine.bundle.manifest
        self.searches = Scope.of_model(manifest).searches
        self.older_by = manifest.get("older_by") if self.searches else None
        self._rules = ListRules(dates=dates_by(engine.bundle.catalogue, self.older_by))

    def first_lists(self, split: str, most: int) -> Lists:
        """Lists are in hash order, so these are a random sample. They lose their support sets."""
        shards = self.engine.bundle.shards(split)
        return Lists.from_table(shards.take(np.arange(min(most, shards.rows)))).with_support(False)

    def ranked(self, engine: ArticleEngine, lists: Lists) -> Ranking:
        scope = Scope(self.searches, ranks_candidates=not self.searches)
        rankings = []
        for rows in np.split(np.arange(len(lists)), range(_BLOCK_LISTS, len(lists), _BLOCK_LISTS)):
            rankings.append(score_articles(engine, lists.take(rows), scope, None, self._rules).ranking)
        return Ranking.in_order(Ranking.joined(rankings).items.first(TOP))

    def by_model(self) -> Ranking:
        return self.ranked(self.engine, self.lists)

    def by_words(self, model: LexicalModel, lists: Lists) -> Ranking:
        return self.ranked(ArticleEngine.of_model(model, self.engine.corpus, torch.device("cpu"), TOP), lists)

    def by_counts(self, counts: np.ndarray) -> Ranking:
        def score(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            return counts[right]

        index = CandidateSource.dense(counts[:, None], torch.device("cpu")).searched
        source = CandidateSource(index, np.ones_like(counts)[:, None])
        return self.ranked(ArticleEngine(lambda mode: Scorer(score, score), [source], TOP), self.lists)


@torch.no_grad()
def article_headline(held_out: HeldOutLists, ranking: Ranking) -> Headline:
    """`ranking` is the model's own."""
    bundle, lists = held_out.engine.bundle, held_out.lists
    counts = bundle.table("items", ["train_positives"])[0].to_numpy().astype(np.float32)
    is_tuned = held_out.split == "test" and bundle.shards("valid").rows > 0
    tfidf = _tuned_tfidf(held_out) if is_tuned else tuned_baseline("tfidf", bundle, None)
    words = tfidf.sparse(held_out.engine.corpus, as_query=False)

    def system(name: str, description: str, found: Ranking) -> System:
        values = ranking_values(found, lists, searched=True)
        values["diversity"] = diversity(found.items, words, len(lists))
        for prefix, belongs in ("known", counts > 0), ("new", counts == 0):
            values |= _on_group(
                prefix, found, replace(lists, labels=lists.labels * belongs[lists.articles.values])
            )
        return System(name, description, values, len(np.unique(found.items.values)) / len(counts))

    own = bundle.manifest["name"]
    systems = [
        system(own, own, ranking),
        system("most linked", "the most linked articles", held_out.by_counts(counts)),
    ]
    if own != "tfidf":
        systems.append(system("tfidf", "TF-IDF", held_out.by_words(tfidf, lists)))
    candidates = own_candidates(drawn_lists(bundle.manifest["data"], [held_out.split]))
    if held_out.searches:
        candidates = whole_corpus(bundle.sizes.items, held_out.older_by)
    tuning = "was tuned on the validation queries" if is_tuned else "is not tuned"
    method = (
        f"Scored on {len(lists):,} {held_out.split} queries{_dates(held_out)}, without clicks, "
        f"against {candidates}. TF-IDF {tuning}."
    )
    return headline(systems, method, _GROUPS, "1 minus the mean TF-IDF cosine of two entries")


def _tuned_tfidf(held_out: HeldOutLists) -> LexicalModel:
    lists = held_out.first_lists("valid", _VALIDATION_LISTS)

    def validate(model: LexicalModel) -> float:
        return ranking_values(held_out.by_words(model, lists), lists, searched=True)[LEADING].mean()

    return tuned_baseline("tfidf", held_out.engine.bundle, validate)


def _on_group(prefix: str, found: Ranking, lists: Lists) -> Values:
    """`lists` keep only the group's positives. One that has none is left out."""
    return {f"{prefix}_{LEADING}": ranking_values(found, lists, searched=True)[LEADING]}


def _dates(held_out: HeldOutLists) -> str:
    catalogue = held_out.engine.bundle.catalogue
    if (column := date_column(catalogue)) is None:
        return ""
    dates = catalogue.numbers(column)[held_out.lists.queries]
    if not len(dates := dates[~np.isnan(dates)]):
        return ""
    first, last = (
        day(d) if catalogue.kinds[column] == "date" else f"{d:g}" for d in (dates.min(), dates.max())
    )
    return f" of {first}" if first == last else f" from {first} to {last}"
