"""What a model is scored against, and the words that say so under a table.

`data` is what a manifest says of the prepared data.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dist_rec.data.interactions.targets import Targets
from dist_rec.data.prepared import SPLIT_BY
from dist_rec.evaluation.articles import CORPUS
from dist_rec.evaluation.tally import Metrics
from dist_rec.storage.schemas import DataSummary, VersionManifest

VALID_IS_OPTIMISTIC = "The valid scores are optimistic, as those rows tuned the model. Quote the test scores."
# Lists of only positives are easy whatever negatives are drawn for them. Beyond this share they mislead.
MOST_FLAT_LISTS = 0.1
_HIT_ITEMS = {
    "hide": "of an item that is new to the user",
    "keep": "repeats too",
    "only": "of an item that the user had before",
}


class Scope(NamedTuple):
    """An article model is scored by a search of the corpus, on each list's own candidates, or both ways."""

    searches: bool
    ranks_candidates: bool

    @classmethod
    def of(cls, scope: str, data: DataSummary) -> "Scope":
        """Drawn negatives are scored only if `scope=candidates` asks for that."""
        if scope == "candidates":
            return cls(searches=False, ranks_candidates=True)
        is_drawn = any(_has_drawn_negatives(data, split) for split in ("valid", "test"))
        return cls(searches=is_drawn or scope == "corpus", ranks_candidates=not is_drawn)

    @classmethod
    def of_model(cls, manifest: VersionManifest) -> "Scope":
        """That of `auto` for a saved model, which searches if its training did."""
        return cls.of("corpus" if manifest.get("scope") == "corpus" else "auto", manifest["data"])

    @property
    def name(self) -> str:
        return "corpus" if self.searches else "candidates"

    def note(self, articles: int, drawn: int | None, older_by: str | None) -> str:
        """`drawn` is the number of `drawn_lists`."""
        corpus = whole_corpus(articles, older_by)
        candidates = own_candidates(drawn)
        if self.searches and self.ranks_candidates:
            return f"{CORPUS}* is scored against {corpus}.\nThe rest is scored against {candidates}."
        return f"Scored against {corpus if self.searches else candidates}."


def drawn_lists(data: DataSummary, splits: Sequence[str]) -> int | None:
    """The lists that had only positives, so that `prepare` drew their negatives.

    It is None if the data's report is not recorded.
    """
    if not data["report"]:
        return None
    labels = tuple(f"{split} lists given" for split in splits)
    return sum(count for label, count in data["report"].items() if label.startswith(labels))


def _has_drawn_negatives(data: DataSummary, split: str) -> bool:
    drawn = drawn_lists(data, [split])
    return bool(drawn and drawn > MOST_FLAT_LISTS * data["report"][f"{split} lists"])


def whole_corpus(articles: int, older_by: str | None) -> str:
    older = f", kept to those older than the query by {older_by}" if older_by else ""
    return f"a search of all {articles:,} articles{older}"


def own_candidates(drawn: int | None) -> str:
    if drawn == 0:
        return "each list's own judged articles"
    which = "where a list had only positives" if drawn is None else f"for {drawn:,} lists"
    return (
        f"each list's own articles, with negatives drawn at random {which}, which is far easier than a search"
    )


def split_title(split: str, metrics: Metrics) -> str:
    """The head of a column of metrics."""
    count = next(iter(metrics.values()))["n"]
    return f"{split}{', optimistic' if split == 'valid' else ''} (n={count:,})"


def held_out_rows(data: DataSummary, targets: Targets) -> str:
    """Say which rows an item model is scored on, and which of them are hits."""
    if targets.event_by_event:
        rows = "Scored on each later event of a session, from those before it, with intervals over sessions."
    elif data["test_rows_are_later"]:
        rows = "Scored on each user's later rows."
    elif f"{SPLIT_BY}random" in data["report"]:
        rows = "Scored on rows held out at random, which is easier than predicting later ones."
    else:
        rows = "Scored on the data's own split, which is not known to follow time."
    return f"{rows} {what_is_a_hit(targets)}"


def shortcuts(scoring: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Say which splits were scored on a sample, and which through an approximate search."""
    said = []
    for split, how in scoring.items():
        ways = []
        if "sampled_users" in how:
            ways.append(f"of a random {how['sampled_users']:,} of the {how['users']:,} users")
        if "recall" in how:
            ways.append(f"of an approximate search, whose lists hold {how['recall']:.1%} of the exact ones")
        said.append(f"The {split} scores are {', and '.join(ways)}.")
    return said


def what_is_a_hit(targets: Targets) -> str:
    hit = f"a row of the event {' or '.join(targets.events)}" if targets.events else "a positive"
    return f"A hit is {hit}, {_HIT_ITEMS[targets.seen]}."
