"""POLAR's scoring and training beside the plain one's, at 96 terms. Takes the keys of `train`.

python -m benchmarks.polar_speed data=article_folder
"""

import sys

import torch

from benchmarks.plain_polar import PlainPolar, padded
from benchmarks.timing import compare, fresh_loop
from dist_rec.core.ragged import Ragged
from dist_rec.data.articles.lists import Lists
from dist_rec.training.triples import TrainingLists

PAIRS, PLAIN_BATCH, STEPS = 1024, 128, 6


def main(words: list[str]) -> None:
    loop = fresh_loop("polar", ["model.terms=96", *words])
    task, model, device = loop.task, loop.model, loop.world.device
    plain = PlainPolar(model).to(device)

    lists = Lists.from_table(next(task.held_out("valid").in_order()))
    left, right = lists.queries[lists.articles.owners][:PAIRS], lists.articles.values[:PAIRS]

    def plain_scoring() -> None:
        for start in range(0, len(left), PLAIN_BATCH):
            plain.eval().score_pairs(
                task.corpus, left[start : start + PLAIN_BATCH], right[start : start + PLAIN_BATCH]
            )

    title = f"polar at {model.terms} terms"
    # The matching matrix, the three convolutions and the hidden layer, for one pair.
    each = (
        2 * model.terms**2 * (model.sizes.vector_dim + 9 * (32 + 32 * 32 / 4 + 32 * 16 / 16) + 16 * 256 / 64)
    )
    ways = {"plain POLAR": plain_scoring, "polar": lambda: model.eval().score_pairs(task.corpus, left, right)}
    compare(f"{title}, scoring {len(left)} pairs", ways, operations=each * len(left))

    generator = torch.Generator(device).manual_seed(0)
    table = next(task.training.in_order())
    training = TrainingLists(Lists.from_table(table), Ragged.from_arrow(table["near"]), device)
    rows = training.deal(STEPS, loop.config.batch_size, generator)[:, : loop.config.batch_size]
    triples = training.triples(rows, 0.15, task.sampler, generator)
    steps = list(zip(triples.articles.unbind(1), triples.worse_labels, strict=True))
    optimizer = torch.optim.Adam(plain.parameters(), lr=loop.config.lr)

    def plain_training() -> None:
        for articles, _ in steps:
            optimizer.zero_grad()
            tokens = padded(task.corpus, articles.flatten().cpu().numpy(), model.terms).to(device)
            plain.train().loss(tokens, hinge=False).backward()
            optimizer.step()

    def tuned_training() -> None:
        model.train()
        for articles, labels in steps:
            loop.backward(task.pair_batch(model, articles, labels, generator), len(labels))
            loop.optimizer.step(loop.config.lr)

    pairs = 2 * rows.numel()
    ways = {"plain POLAR": plain_training, "polar": tuned_training}
    compare(f"{title}, training on {pairs} pairs", ways, operations=3 * each * pairs)


if __name__ == "__main__":
    main(sys.argv[1:])
