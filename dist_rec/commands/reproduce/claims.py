"""A paper's claims, each judged by a paired test of a comparison's scores."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dist_rec.commands.compare.table import Result, shown_p
from dist_rec.commands.reproduce.papers import Claim
from dist_rec.evaluation.comparison import holm, paired_p
from dist_rec.evaluation.tally import ci95
from dist_rec.report.figures import ANSWER, Table

_LEVEL = 0.05
_HEADER = ["claim", "better", "than", "metric", "difference", "p", "verdict"]
_NOTE = (
    "Paired t-tests over the test lists, each scored by its mean over the seeds, with Holm's correction for "
    f"all these claims. A claim is open where p is above {_LEVEL}, and untested where a model is missing."
)


def judged(claims: Sequence[Claim], results: Mapping[str, Result]) -> Table:
    rows: list[list[Any]] = [[*claim[:4], "", "", "untested"] for claim in claims]
    tested = []
    for row, claim in zip(rows, claims, strict=True):
        if pair := _scores(claim, results):
            sessions = results[claim.better].sessions
            differences = pair[0] - pair[1]
            row[4] = f"{differences.mean():+.4f} +/- {ci95(differences, sessions):.4f}"
            tested.append((row, differences.mean(), paired_p(*pair, sessions)))
    for (row, difference, _), p in zip(tested, holm([p for *_, p in tested]), strict=True):
        row[5:] = shown_p(p), "open" if p > _LEVEL else "holds" if difference > 0 else "does not hold"
    return Table("claims", "The paper's claims", _NOTE, _HEADER, rows, section=ANSWER)


def _scores(claim: Claim, results: Mapping[str, Result]) -> tuple[np.ndarray, np.ndarray] | None:
    """Return both sides' scores of each list, or None if the comparison lacks one."""
    if not {claim.better, claim.worse} <= results.keys():
        return None
    better = results[claim.better].values
    worse = results[claim.worse].values
    if claim.metric not in better:
        return None
    other = next(metric for metric in (*claim.worse_metrics, claim.metric) if metric in worse)
    return better[claim.metric].mean(0), worse[other].mean(0)
