"""What `evaluate` writes. docs/evaluating.md describes it."""

from collections.abc import Mapping
from typing import Any

from dist_rec.core.observer import Observer
from dist_rec.evaluation.comparison import paired_tests
from dist_rec.evaluation.tally import Metrics, Tally

Results = dict[str, Any]
BASELINE = "personal_top"  # where repeats count, these two keys come last
OVER_BASELINE = f"run_less_{BASELINE}"
BESIDE_LISTS = ("run", "difference", "counts")  # the keys that follow the metrics of `lists=`


def compared_results(
    scored: str,
    given: Metrics,
    run: Metrics,
    differences: Tally,
    counts: Mapping[str, int],
    observer: Observer,
) -> Results:
    """The metrics of the given lists stand where the run's otherwise do. The counts are also said."""
    for label, count in counts.items():
        if count:
            observer.on_message(f"lists: {count:,} {label}")
    beside = run, paired_tests(differences.metrics()), dict(counts)
    return {scored: given, **dict(zip(BESIDE_LISTS, beside, strict=True))}
