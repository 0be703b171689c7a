"""What each score of a trained `polar_hybrid` is worth: test NDCG@3 alone, and in a blend without it.

usage: python -m benchmarks.hybrid_ablation RUN
"""

import sys

import numpy as np
import pyarrow as pa

from dist_rec.data.articles.lists import Lists
from dist_rec.evaluation.articles import CUTOFFS, ndcgs
from dist_rec.models.bundle import Bundle
from dist_rec.models.first_stage import stored_corpus
from dist_rec.models.polar_hybrid.model import PRIORS, PolarHybrid
from dist_rec.recommend.related import query_scores
from dist_rec.search.selection import best_listed
from dist_rec.storage.storage import Location
from dist_rec.training.blending import Judged, fit_blend

GROUPS = {
    "both embeddings": {"embedding", "own_embedding"},
    "all that uses links": {"embedding", "borrowed_words", "together"},
}


def main(run: str) -> None:
    bundle = Bundle.open(Location.of(run))
    model = bundle.model()
    assert isinstance(model, PolarHybrid)
    by_name = model.scoring_of(model.encoded(stored_corpus(bundle.stored("articles")))).parts
    scorers = [by_name[part] for part in model.parts]
    valid, test = (
        Lists.from_table(pa.concat_tables(bundle.shards(name).read())) for name in ("valid", "test")
    )
    on_valid, on_test = (
        np.column_stack([query_scores(score, lists, lists.articles) for score in scorers])
        for lists in (valid, test)
    )
    parts = [part for part in model.parts if part not in PRIORS]

    def ndcg(names: set[str]) -> float:
        used = [number for number, part in enumerate(model.parts) if part in names]
        judged = Judged.of(valid.articles, on_valid[:, used], valid.labels)
        weights = fit_blend([judged], model.usual_blend()[0, used].numpy(), np.zeros(len(used), bool))
        ranking = best_listed(test.articles, on_test[:, used] @ weights, max(CUTOFFS))
        return ndcgs(ranking, test)[:, CUTOFFS.index(3)].mean()

    print(f"{'':20} alone  without\n{'all':20} {ndcg(set(parts)):.3f}")
    for name, group in ({part: {part} for part in parts} | GROUPS).items():
        print(f"{name:20} {ndcg(group):.3f}  {ndcg(set(parts) - group):.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
