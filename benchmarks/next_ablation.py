"""What each part of `tafa_next` is worth: the test scores with one switch changed.

usage: python -m benchmarks.next_ablation data=SOURCE items=CATALOGUE [key=value ...]

The re-ranker is fitted on the validation rows, so those cannot judge it.
"""

import sys
import tempfile

from benchmarks.timing import Silent, fresh_task
from dist_rec.commands.train.worker import fit
from dist_rec.storage.storage import Location

# Switches of the second stage alone follow the defaults, and take over their trained vectors.
SECOND_STAGE = ["", "rerank=false", "transitions=false", "cooccurrence=false"]
BOTH_STAGES = ["sequence_dim=0", "times=false", "catalogue=false", "ratings=false", "neighbour_dim=0"]


def main(words: list[str]) -> None:
    vectors = {}
    for switch in SECOND_STAGE + BOTH_STAGES:
        task = fresh_task("tafa_next", words + [f"model.{switch}"] * bool(switch))
        if switch == "ratings=false" and not task.data.sizes.disliked:
            continue
        if vectors and switch in SECOND_STAGE:
            task.model.load_state_dict(vectors, strict=False)
        else:
            with tempfile.TemporaryDirectory() as folder:
                fit(task, Location.of(folder), Silent(), task.config.epochs)
            vectors = {name: value for name, value in task.model.state_dict().items() if "rerank" not in name}
        task.model.eval()
        task.finish()
        found = task.evaluate("test")
        scores = (f"{name} {found[name]['mean']:.4f}" for name in ("ndcg", "ndcg@10"))
        print(f"{switch or 'defaults':24}", *scores, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
