"""Training and scoring a pair scorer on judged lists of articles."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, cast

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_rec.config import TrainConfig
from dist_rec.core.device_ragged import DeviceRagged, with_spare
from dist_rec.core.devices import seeded
from dist_rec.core.ragged import Ragged
from dist_rec.data.articles.dates import dates_by
from dist_rec.data.articles.lists import Lists
from dist_rec.data.matrices import read_corpus
from dist_rec.data.views import TrainingData
from dist_rec.evaluation.articles import BOTH_METRICS, CORPUS, support_source
from dist_rec.evaluation.loop import score_articles
from dist_rec.evaluation.scope import Scope, drawn_lists
from dist_rec.evaluation.tally import Tally
from dist_rec.models.article_scoring import ArticleModel
from dist_rec.models.first_stage import FirstStage
from dist_rec.models.pair_network import PairNetwork
from dist_rec.parallel.row_blocks import rows_in, shared_blocks
from dist_rec.parallel.world import World
from dist_rec.recommend.articles import ArticleEngine
from dist_rec.recommend.rules import ListRules
from dist_rec.search.shortlist_index import ShortlistIndex
from dist_rec.storage.shards import Shards, Share, regrouped
from dist_rec.storage.spilling import joined
from dist_rec.storage.storage import Location
from dist_rec.training.corpus_files import write_corpus
from dist_rec.training.resident import ResidentShare
from dist_rec.training.task import Task
from dist_rec.training.triples import PopularitySampler, TrainingLists, Triples

_COLUMNS = ["query", "articles", "labels", "support", "support_labels", "near"]
_LONG_ENOUGH = 20_000  # triples in an epoch
_GROWTH_ON_DEVICE = 6  # a list's bytes there, with its sorted keys, over its bytes in Arrow
_DRAWN_BYTES = 400  # for each list, while an epoch's examples are drawn
_MOST_EXACT_LISTS = 2**13  # in an epoch's validation; more repay coding the vectors
_SCORED_LISTS = {"cpu": 1, "cuda": 2**13}  # at a time, at least; each block costs a GPU a copy and a sync


class ArticleTask(Task):
    """An epoch draws one triple from each list. With few lists it passes over them several times."""

    goal = "ndcg@10"  # the steadiest of the cutoffs
    lists_class = TrainingLists
    model: ArticleModel

    def __init__(self, model: ArticleModel, data: TrainingData, config: TrainConfig, world: World) -> None:
        super().__init__(model, data, config, world)
        # Any list may name any article, so each rank holds the catalogue's word ids.
        self.corpus = read_corpus(data.shards("articles"))
        self.recalls: dict[str, float] = {}  # of each search that is approximate, on a sample
        self._read_words: DeviceRagged | None = None
        self._finished: FirstStage | None = None
        self.scope = Scope.of(config.scope, data.manifest)
        self.dates = dates_by(data.catalogue(), config.older_by) if config.older_by else None
        if self.scope.searches:
            self.goal = CORPUS + self.goal
        parts = [
            (f"{split}/{part.name}", part.rows) for split in data.splits for part in data.shards(split).parts
        ]
        lists, positives = data.shards("train").rows, data.manifest["positives"]["train"]
        passes = max(1, min(_LONG_ENOUGH, positives) // lists)
        self.training = Share(Shards(data.folder, parts * passes), _COLUMNS, world.rank, world.size)

    def batches(self, epoch: int, start: int = 0) -> Iterator[tuple[Any, float]]:
        seed = self.config.seed
        ranks = self.world.size
        width = math.ceil(self.training.total / (self.steps * ranks))
        generator = torch.Generator(self.world.device)
        for lists, steps in self._resident.epoch(np.random.default_rng([seed, epoch]), start):
            counters = seed, self.world.rank, epoch, steps.start
            rows = lists.deal(len(steps), width, seeded(generator, *counters, 0))
            triples = lists.triples(rows, self.model.config.near_negatives, self.sampler, generator)
            batch_of = self.plan(lists, rows, triples, generator)
            for step in range(max(0, start - steps.start), len(steps)):
                yield batch_of(step, seeded(generator, *counters, step + 1)), width * ranks

    def plan(
        self, lists: Any, rows: Tensor, triples: Triples, generator: torch.Generator
    ) -> Callable[[int, torch.Generator], Any]:
        """Return what makes the batch of each of a block's steps. `rows` is [steps, width]."""
        model = cast(PairNetwork, self.model)
        return lambda step, generator: self.pair_batch(
            model, triples.articles[:, step], triples.worse_labels[step], generator
        )

    def pair_batch(
        self, network: PairNetwork, articles: Tensor, worse_labels: Tensor, generator: torch.Generator
    ) -> Any:
        if self._read_words is None:
            self._read_words = self._first_words(network.terms)
        words = self._read_words.padded(articles.flatten(), network.terms)
        return network.batch(words.unflatten(0, articles.shape), worse_labels, generator)

    def _first_words(self, terms: int) -> DeviceRagged:
        def block(rows: slice) -> list[np.ndarray]:
            words = rows_in(self.corpus, rows).first(terms)
            return [
                with_spare(words.values) if rows.stop == len(self.corpus) else words.values,
                words.lengths,
            ]

        arrays = joined(shared_blocks(len(self.corpus), block))
        return DeviceRagged.from_lengths(*(torch.from_numpy(array).to(self.world.device) for array in arrays))

    @cached_property
    def sampler(self) -> PopularitySampler:
        sizes = self.data.sizes
        counts = self.data.item_counts() if sizes.grades else np.ones(sizes.items, np.int64)
        return PopularitySampler(counts, self.world.device)

    @cached_property
    def _resident(self) -> ResidentShare[TrainingLists]:
        """The lists are in hash order, so the first tell the size of all."""
        sample = next(self.data.shards("train").read(_COLUMNS))
        per_list = _GROWTH_ON_DEVICE * sample.nbytes // len(sample) + _DRAWN_BYTES
        return ResidentShare(
            self.training, self.steps, per_list * self.training.total, self._load, self.world
        )

    def _load(self, tables: Iterable[pa.Table], steps: int) -> TrainingLists:
        table = pa.concat_tables(list(tables) or [self.training.no_rows()])
        return self.lists_class(Lists.from_table(table), Ragged.from_arrow(table["near"]), self.world.device)

    def held_out(self, split: str, most: int | None = None) -> Share:
        """Lists are in hash order, so the first `most` are a random sample."""
        return Share(self.data.shards(split), _COLUMNS, self.world.rank, self.world.size, most)

    def held_out_lists(self, split: str, most: int | None) -> Iterator[Lists]:
        tables = regrouped(self.held_out(split, most).in_order(), _SCORED_LISTS[self.world.device.type])
        return map(Lists.from_table, tables)

    def tally(self, split: str, quick: bool) -> Tally:
        support = None if quick else support_source(self.data.manifest, split)
        scope = Scope(searches=True, ranks_candidates=False) if quick and self.scope.searches else self.scope
        tally = Tally(BOTH_METRICS)
        most = self.config.valid_sample if quick else None
        is_coded = self.held_out(split, most).total > _MOST_EXACT_LISTS
        stage = self._first_stage(is_coded) if scope.searches else None
        engine = ArticleEngine.of_model(self.model, self.corpus, self.world.device, stage=stage)
        rules = ListRules(dates=self.dates)
        for lists in self.held_out_lists(split, most):
            tally.add(score_articles(engine, lists, scope, support, rules).values)
        return tally

    def _first_stage(self, is_coded: bool) -> FirstStage:
        return self._finished or self.model.first_stage(self.corpus, self.world, is_coded)

    def release_examples(self) -> None:
        """Free what only the steps read. A further epoch would load it again."""
        self._read_words = None
        vars(self).pop("_resident", None)

    @torch.no_grad()
    def finish(self) -> None:
        """The first stage that is saved is also the one that is tested."""
        self.release_examples()
        self._finished = stage = self.model.eval().first_stage(self.corpus, self.world, is_coded=True)
        if stage.codes and stage.vectors is not None and self.world.device.type == "cpu":
            self.recalls["vectors"] = ShortlistIndex(stage.codes, stage.vectors).facts.get("recall", 1)
        if stage.lexicon:
            self.recalls["words"] = stage.lexicon.effort.recall

    def described(self) -> dict[str, Any]:
        older_by = self.config.older_by
        said = self.scope.note(
            self.data.sizes.items, drawn_lists(self.data.manifest, ["valid", "test"]), older_by
        )
        if recalls := [f"{recall:.3f} for {name}" for name, recall in self.recalls.items() if recall < 1]:
            said += f" Its searches are approximate. On a sample, their recall is {', '.join(recalls)}."
        return {"scope": self.scope.name, "older_by": older_by, "scored_against": said}

    def saved_tables(self) -> dict[str, Iterator[pa.Table]]:
        return {split: self.held_out(split).in_order() for split in ("valid", "test")}

    def save_arrays(self, draft: Location) -> None:
        super().save_arrays(draft)
        write_corpus(draft, self.model, self.corpus, self._first_stage(is_coded=True), self.world)
