"""Fitting `polar_hybrid`'s blends and its re-ranker on validation lists."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from dist_rec.config import RunOptions
from dist_rec.core.ragged import Ragged
from dist_rec.data.articles.graph import Graph
from dist_rec.data.articles.lists import Lists
from dist_rec.models.first_stage import FirstStage
from dist_rec.models.pair_scorer import Mode
from dist_rec.models.polar_hybrid.clicks import MODES
from dist_rec.models.polar_hybrid.model import BLENDS, PRIORS, PolarHybrid
from dist_rec.models.polar_hybrid.representations import stacked, weighted_sum
from dist_rec.models.polar_hybrid.scoring import EncodedCorpus, Scoring
from dist_rec.models.polar_hybrid.task.click_fit import fit_clicks
from dist_rec.parallel.world import World
from dist_rec.recommend.older import Older
from dist_rec.recommend.related import (
    CandidateSource,
    Eligible,
    candidate_sources,
    feed_candidates,
    query_scores,
    search_candidates,
)
from dist_rec.search.selection import best_listed
from dist_rec.training.blending import Judged, shared_blend
from dist_rec.training.reranker_fit import JudgedLists, fit_reranker

_RIVALS = 24  # sampled from a search's candidates
_BLOCK_LISTS = {"cpu": 256, "cuda": 2**13}
_RECENT_SHARE = 0.1
_MOST_RECENT_SHARE = 0.3
_NEARLY_ALL = 0.98
_MOST_DECAY = 1  # of the re-ranker's weights; a list of references says more than a user's next item
# The embedding has trained on the articles that stand for new ones, so real new ones get fewer places.
_OPTIMISM = 1.3
_TOP = 10
_BONBLENDS = [step / 20 for step in range(31)]
_LEAST_CNN_EFFECT = 0.1  # in log-odds; below it the CNN is not worth its time


@dataclass
class Calibration:
    model: PolarHybrid
    lists: Lists
    dates: np.ndarray
    world: World
    seed: int

    def fit_all(self, encoded: EncodedCorpus, earlier: EncodedCorpus) -> None:
        """In the `earlier` corpus, the most recent articles have no links yet.

        Served lists must weigh such articles against those with links, and validation lists may have none.
        """
        model = self.model
        world = self.world
        corpora = [encoded] if earlier is encoded else [encoded, earlier]
        self.fit_listed_blend(encoded, may_drop_cnn=True)
        self.fit_searched_blend(corpora)
        with world.waiting_for_first():
            if world.leads:
                self._fit_reranker(corpora)
                self._fit_bonus(earlier)
                fitted = [self._fit_clicks(mode, encoded if mode == "listed" else earlier) for mode in MODES]
                model.click_weights = torch.stack(fitted)
        model.click_weights, model.second_stage = world.from_first((model.click_weights, model.second_stage))

    def fit_listed_blend(self, encoded: EncodedCorpus, may_drop_cnn: bool = False) -> None:
        """Priors count only in a search. In judged lists they would learn how the negatives were chosen."""
        scoring = self.model.scoring_of(encoded)
        names = [part for part in self.model.parts if part not in PRIORS]
        parts = [_comparisons(scoring, names, lists) for lists in self._blocks(self.world)]
        weights = self._fit_blend("listed", names, parts)
        if may_drop_cnn and "cnn" in names:
            column = names.index("cnn")
            squares = sum(float(part.margins[:, column].square().sum()) for part in parts)
            squares, count = self.world.sum([squares, sum(len(part.margins) for part in parts)])
            if weights[column] * np.sqrt(squares / max(1, count)) < _LEAST_CNN_EFFECT:
                self.model.blend[BLENDS.index(("listed", "query")), self.model.parts.index("cnn")] = 0

    def fit_searched_blend(self, corpora: list[EncodedCorpus]) -> None:
        """Fit it on each list's positives that a search finds, among a sample of the rest that it finds."""
        names = [part for part in self.model.parts if part != "cnn"]
        parts = []
        for scoring in map(self.model.scoring_of, corpora):
            for lists in self._searched(scoring, self.world):
                found = lists.articles
                # Articles are numbered in hash order, so this sample is random, and the same on any rank.
                every = -(-found.lengths // _RIVALS)[found.owners]
                keep = ((found.values + lists.queries[found.owners]) % every == 0) | (lists.labels > 0)
                parts.append(_comparisons(scoring, names, lists.with_articles(found.where(keep))))
        self._fit_blend("searched", names, parts)

    def _fit_blend(self, mode: Mode, names: list[str], parts: list[Judged]) -> np.ndarray:
        row = BLENDS.index((mode, "query"))
        used = [self.model.parts.index(name) for name in names]
        weights = self.model.usual_blend()[row].numpy()
        weights[used] = shared_blend(self.world, parts, weights[used], np.isin(names, PRIORS))
        self.model.blend[row] = torch.from_numpy(weights)
        return weights[used]

    def _blocks(self, world: World) -> Iterator[Lists]:
        """Yield a rank's share of the lists, without their support sets."""
        rows = np.array_split(np.arange(len(self.lists)), world.size)[world.rank]
        size = _BLOCK_LISTS[world.device.type]
        for start in range(0, len(rows), size):
            yield self.lists.take(rows[start : start + size]).with_support(False)

    @cached_property
    def _limits(self) -> np.ndarray | None:
        """For each article, the date that its candidates must lie before, if positives nearly always do.

        References are older than what cites them. Newer articles would otherwise count as mistakes, and since
        they have few links, the model would learn to shun all that have few.
        """
        positives = self.lists.articles.where(self.lists.labels > 0)
        gaps = self.dates[self.lists.queries[positives.owners]] - self.dates[positives.values]
        if np.mean(gaps > 0) >= _NEARLY_ALL:
            return self.dates
        return np.nextafter(self.dates, np.inf) if np.mean(gaps >= 0) >= _NEARLY_ALL else None

    def _sources(self, scoring: Scoring) -> list[CandidateSource]:
        articles = scoring.encoded.articles
        stage = FirstStage(articles.embedding, articles.embedding_codes, articles.lexicon)
        return candidate_sources(stage, self.world.device)

    def _found(self, scoring: Scoring, sources: list[CandidateSource], lists: Lists) -> Ragged:
        """Return the candidates of a search without support sets."""
        older = Older.than(self._limits, lists.queries)
        if self._limits is not None:
            older = Older(self.dates, older.limits)
        eligible = Eligible(Ragged.empty(len(lists)), None, older)
        scorer = self.model.scorer_of(scoring, "searched")
        return search_candidates(sources, scorer, lists.with_support(False), RunOptions.pool, eligible)

    def _searched(self, scoring: Scoring, world: World) -> Iterator[Lists]:
        """Yield the lists with the candidates of a search in place of their own articles."""
        sources = self._sources(scoring)
        return (lists.with_articles(self._found(scoring, sources, lists)) for lists in self._blocks(world))

    def _fit_reranker(self, corpora: list[EncodedCorpus]) -> None:
        if (stage := self.model.second_stage) is None:
            return
        parts = []
        queries = []
        for scoring in map(self.model.scoring_of, corpora):
            blended = weighted_sum(scoring.parts, self.model.query_weights("searched"))
            for lists in self._searched(scoring, World(self.world.device)):
                found = lists.articles
                labels = lists.labels.clip(min=0)
                totals = np.bincount(found.owners, labels, len(found))
                gains = labels / np.sqrt(totals.clip(min=1e-9))[found.owners]
                features = scoring.features(lists.queries[found.owners], found.values)
                parts.append(JudgedLists.of(found, query_scores(blended, lists, found), features, gains))
                queries.append(lists.queries[totals > 0])
        self.model.fit_report = fit_reranker(
            stage.reranker, parts, self.seed, np.concatenate(queries), _MOST_DECAY
        )

    def _fit_bonus(self, encoded: EncodedCorpus) -> None:
        """Find the least bonus that gives unlinked articles their share of the positives in the lists' tops.

        An order by likelihood alone gives them less, since less is known of them. They then gain no links.
        """
        if (stage := self.model.second_stage) is None or not self.model.config.fair_share:
            return
        scoring = self.model.scoring_of(encoded)
        is_new = encoded.features.is_new
        query = self.model.scorer_of(scoring, "searched").query
        blocks = []
        for lists in self._searched(scoring, World(self.world.device)):
            blocks.append((lists.articles, query_scores(query, lists, lists.articles)))
        fair = _OPTIMISM * is_new[self.lists.articles.values[self.lists.labels > 0]].mean()
        for bonus in _BONBLENDS:
            tops = [
                best_listed(found, scores + bonus * is_new[found.values], _TOP).items.values
                for found, scores in blocks
            ]
            if is_new[np.concatenate(tops)].mean() >= fair:
                break
        stage.bonus.fill_(bonus)
        self.model.fit_report["unlinked_bonus"] = bonus

    def _fit_clicks(self, mode: Mode, encoded: EncodedCorpus) -> torch.Tensor:
        scoring = self.model.scoring_of(encoded)
        rng = np.random.default_rng([self.seed, MODES.index(mode)])
        sources = [] if mode == "listed" else self._sources(scoring)
        scorer = self.model.scorer_of(scoring, mode)

        def candidates(lists: Lists) -> Ragged:
            if mode == "listed":
                return lists.articles
            if mode == "searched":
                return self._found(scoring, sources, lists)
            eligible = Eligible(Ragged.empty(len(lists)), None, Older.than(None, lists.queries))
            return feed_candidates(sources, scorer, lists, RunOptions.pool, eligible)

        start = self.model.default_clicks(mode)
        dislike = self.model.config.dislike
        return fit_clicks(mode, start, scoring, scorer.query, candidates, self.lists, dislike, rng)


def _comparisons(scoring: Scoring, names: list[str], lists: Lists) -> Judged:
    found = lists.articles
    scores = stacked([scoring.parts[name] for name in names], lists.queries[found.owners], found.values)
    return Judged.of(found, scores, lists.labels)


def recent_articles(graph: Graph, calibration: Calibration, seed: int) -> np.ndarray:
    """Mark the articles to take as new: the latest tenth of those with links, and half of the queries.

    Without dates that tell the latest apart, they are a random tenth. A query without links is like a text.
    """
    rng = np.random.default_rng(seed)
    dates = calibration.dates
    is_linked = graph.links.sum(0) + graph.links.sum(1) > 0
    is_recent = rng.random(len(dates)) < _RECENT_SHARE
    if (is_dated := is_linked & ~np.isnan(dates)).any():
        is_latest = dates >= np.quantile(dates[is_dated], 1 - _RECENT_SHARE, method="higher")
        if is_latest[is_linked].mean() <= _MOST_RECENT_SHARE:
            is_recent = is_latest
    is_recent[calibration.lists.queries[::2]] = True
    return is_recent
