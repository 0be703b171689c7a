"""Training and scoring a pair scorer on judged lists of articles."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import pyarrow as pa

from dist_rec.config import TrainConfig
from dist_rec.data.lists import Lists
from dist_rec.data.matrices import read_corpus
from dist_rec.data.prepared import vector_column
from dist_rec.data.ragged import Ragged
from dist_rec.data.shards import Shards, Share
from dist_rec.data.triples import NegativeSampler, Triples, draw_triples
from dist_rec.data.views import TrainingData
from dist_rec.evaluation.articles import ARTICLE_METRICS, score_lists, support_source
from dist_rec.evaluation.tally import Tally
from dist_rec.models.base import ArticleModel
from dist_rec.models.layers.pairs import PairNetwork
from dist_rec.training.task import Task
from dist_rec.training.world import World

_COLUMNS = ["query", "articles", "labels", "support", "support_labels", "near"]
_LONG_ENOUGH = 20_000  # triples in an epoch


class ArticleTask(Task):
    """An epoch draws one triple from each list. With few lists it passes over them several times."""

    goal = "ndcg@10"  # the steadiest of the cutoffs
    model: ArticleModel

    def __init__(self, model: ArticleModel, data: TrainingData, config: TrainConfig, world: World) -> None:
        super().__init__(model, data, config, world)
        # Any list may name any article, so each rank holds the catalogue's word ids.
        self.corpus = read_corpus(data.shards("articles"))
        self.sampler = NegativeSampler(data.item_counts())
        parts = [
            (f"{split}/{part.name}", part.rows) for split in data.splits for part in data.shards(split).parts
        ]
        lists, positives = data.shards("train").rows, data.manifest["positives"]["train"]
        passes = max(1, min(_LONG_ENOUGH, positives) // lists)
        self.training = Share(Shards(data.folder, parts * passes), _COLUMNS, world.rank, world.size)

    def batch(self, rows: pa.Table, rng: np.random.Generator) -> Any:
        return cast(PairNetwork, self.model).batch(self.corpus, self.triples(rows, rng), rng)

    def triples(self, rows: pa.Table, rng: np.random.Generator) -> Triples:
        near, share = Ragged.from_arrow(rows["near"]), self.model.config.near_negatives
        return draw_triples(Lists.from_table(rows), near, share, self.sampler, rng)

    def held_out(self, split: str, most: int | None = None) -> Share:
        """Lists are in hash order, so the first `most` are a random sample."""
        return Share(self.data.shards(split), _COLUMNS, self.world.rank, self.world.size, most)

    def tally(self, split: str, quick: bool) -> Tally:
        support = None if quick else support_source(self.data.manifest, split)
        tally, score = Tally(ARTICLE_METRICS), self.model.scorer(self.corpus)
        for table in self.held_out(split, self.config.valid_sample if quick else None).in_order():
            score_lists(tally, score, Lists.from_table(table), support)
        return tally

    def saved_tables(self) -> dict[str, Iterator[pa.Table]]:
        held_out = {split: self.held_out(split).in_order() for split in ("valid", "test")}
        return {"articles": self._articles_with_vectors(), **held_out}

    def _articles_with_vectors(self) -> Iterator[pa.Table]:
        share = Share(self.data.shards("articles"), ["tokens"], self.world.rank, self.world.size)
        vectors = self.model.embedding(self.corpus)
        start = share.start
        for table in share.in_order():
            if vectors is not None:
                table = table.append_column("vector", vector_column(vectors[start : start + len(table)]))
            start += len(table)
            yield table
