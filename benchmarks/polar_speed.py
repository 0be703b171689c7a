"""POLAR's scoring and training beside the plain one's, at 96 terms. Takes the keys of `train`.

python -m benchmarks.polar_speed data=article_folder
"""

import sys
from functools import partial

import torch

from benchmarks.apart import plain_twin_apart
from benchmarks.plain_polar import PlainPolar, padded
from benchmarks.timing import compare, fresh_loop
from dist_rec.core.ragged import Ragged
from dist_rec.data.articles.lists import Lists
from dist_rec.training.triples import TrainingLists

PAIRS, PLAIN_BATCH, STEPS = 1024, 128, 6


class Work:
    """Some pairs to score and some steps to train, which are the same in any process."""

    def __init__(self, words: list[str]) -> None:
        self.loop = fresh_loop("polar", ["model.terms=96", *words])
        self.task = task = self.loop.task
        self.model = self.loop.model
        self.device = self.loop.world.device
        lists = Lists.from_table(next(task.held_out("valid").in_order()))
        self.left = lists.queries[lists.articles.owners][:PAIRS]
        self.right = lists.articles.values[:PAIRS]

        self.generator = torch.Generator(self.device).manual_seed(0)
        table = next(task.training.in_order())
        training = TrainingLists(Lists.from_table(table), Ragged.from_arrow(table["near"]), self.device)
        size = self.loop.config.batch_size
        rows = training.deal(STEPS, size, self.generator)[:, :size]
        triples = training.triples(rows, 0.15, task.sampler, self.generator)
        self.steps = list(zip(triples.articles.unbind(1), triples.worse_labels, strict=True))
        self.trained_pairs = 2 * rows.numel()

    def scoring(self) -> None:
        self.model.eval().score_pairs(self.task.corpus, self.left, self.right)

    def training(self) -> None:
        self.model.train()
        for articles, labels in self.steps:
            batch = self.task.pair_batch(self.model, articles, labels, self.generator)
            self.loop.backward(batch, len(labels))
            self.loop.optimizer.step(self.loop.config.lr)


class PlainWork(Work):
    def __init__(self, words: list[str]) -> None:
        super().__init__(words)
        self.plain = PlainPolar(self.model).to(self.device)
        self.optimizer = torch.optim.Adam(self.plain.parameters(), lr=self.loop.config.lr)

    def scoring(self) -> None:
        for start in range(0, len(self.left), PLAIN_BATCH):
            pairs = slice(start, start + PLAIN_BATCH)
            self.plain.eval().score_pairs(self.task.corpus, self.left[pairs], self.right[pairs])

    def training(self) -> None:
        for articles, _ in self.steps:
            self.optimizer.zero_grad()
            tokens = padded(self.task.corpus, articles.flatten().cpu().numpy(), self.model.terms)
            self.plain.train().loss(tokens.to(self.device), hinge=False).backward()
            self.optimizer.step()


def main(words: list[str]) -> None:
    work = Work(words)
    title = f"polar at {work.model.terms} terms"
    with plain_twin_apart() as twin:
        twin(f"from benchmarks.polar_speed import PlainWork; work = PlainWork({words})")
        ways = {"plain POLAR": partial(twin, "work.scoring()"), "polar": work.scoring}
        compare(f"{title}, scoring {len(work.left)} pairs", ways)
        ways = {"plain POLAR": partial(twin, "work.training()"), "polar": work.training}
        compare(f"{title}, training on {work.trained_pairs} pairs", ways)


if __name__ == "__main__":
    main(sys.argv[1:])
