"""A comparison's table, for the terminal, Markdown and CSV."""

import textwrap
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from dist_rec.commands.tune.grid import write_csv
from dist_rec.config import CompareConfig, shown
from dist_rec.core.console import aligned
from dist_rec.core.errors import DistRecError
from dist_rec.evaluation.comparison import TOP, holm, paired_p
from dist_rec.evaluation.tally import ci95
from dist_rec.storage.storage import Location

_LEADING = ("ndcg", "corpus_ndcg@10", "ndcg@3")  # the first of these that the models have orders them
_OF_REPEATS = ("repeat_ndcg@10", "explore_ndcg@10", "listed_repeats")
_ON_A_TERMINAL = (*_LEADING, "recall@20", "one_shot_ndcg@3", *_OF_REPEATS)


@dataclass(frozen=True)
class Result:
    values: dict[str, np.ndarray]  # metric -> seeds x users
    described: dict[str, float]
    seconds: float
    trials: int
    settings: dict[str, Any]
    sessions: np.ndarray | None = None  # of each user's values, where several may be of one session


@dataclass(frozen=True)
class ComparisonTable:
    metrics: list[str]
    rows: list[dict[str, Any]]  # best first
    failures: dict[str, str]
    method: str

    @classmethod
    def of(
        cls,
        results: dict[str, Result],
        failures: dict[str, str],
        config: CompareConfig,
        scored_against: str = "",
    ) -> "ComparisonTable":
        first = next(iter(results.values()))
        metrics = [name for name in first.values if name != "wanted_repeats"]  # it is no model's doing
        leading = next(name for name in _LEADING if name in metrics)
        per_user = {name: result.values[leading].mean(0) for name, result in results.items()}
        best, *others = sorted(results, key=lambda name: -per_user[name].mean())
        tests = [paired_p(per_user[best], per_user[other], results[best].sessions) for other in others]
        p_values = dict(zip(others, holm(tests), strict=True))
        rows = [_row(name, results[name], metrics, leading, p_values.get(name)) for name in (best, *others)]
        limits = [f"{config.trials} trials"] if config.trials else []
        limits += [f"{config.minutes:g} minutes"] if config.minutes else []
        protocol = "" if config.hide == "seen" else f", hide={config.hide}"
        method = (
            f"Test rows{protocol}; {len(per_user[best]):,} lists. "
            "Each model was tuned on the "
            f"validation rows {'for at most ' + ' and '.join(limits) if limits else 'over its whole grid'}. "
            "A user's score is the mean over seeds, and intervals are 95% over users. "
            f"p is a paired t-test of {leading} against the best model, with Holm's correction. "
            f"Coverage, novelty (bits) and popularity (training positives) describe each list's top {TOP}."
        )
        if "wanted_repeats" in first.values:
            method += (
                f" On average, {first.values['wanted_repeats'].mean():.0%} of a user's hits are repeats. "
                "repeat_ counts only those, and explore_ only the others."
            )
        return cls(metrics, rows, failures, " ".join([method, *scored_against.splitlines()]))

    @property
    def leading(self) -> str:
        return next(name for name in _LEADING if name in self.metrics)

    @property
    def main_metrics(self) -> list[str]:
        return [name for name in self.metrics if name in _ON_A_TERMINAL]

    def cells(self, metrics: list[str], plus_minus: str) -> list[list[str]]:
        header = ["model", *metrics, "p", "coverage", "novelty", "popularity", "train s", "trials", "seeds"]
        return [header] + [
            [
                row["model"],
                *(f"{row[name]:.4f} {plus_minus} {row[f'{name}_ci95']:.4f}" for name in metrics),
                "best" if row["p"] is None else shown_p(row["p"]),
                f"{row['coverage']:.3f}",
                *(f"{row[key]:.1f}" for key in ("novelty", "popularity", "train_seconds")),
                *(str(row[key]) for key in ("trials", "seeds")),
            ]
            for row in self.rows
        ]

    def notes(self) -> list[str]:
        return [
            textwrap.fill(self.method, 110),
            *(f"{name} failed: {why}" for name, why in self.failures.items()),
        ]

    def require_no_failure(self) -> None:
        if self.failures:
            raise DistRecError(f"{', '.join(self.failures)} failed; the table has the other models")

    def for_terminal(self) -> str:
        cells = self.cells(self.main_metrics, "+/-")
        return "\n\n".join([aligned(cells), *self.notes()])

    def markdown(self) -> str:
        header, *body = self.cells(self.metrics, "±")
        lines = [f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *body)]
        return "\n\n".join(["\n".join(lines), *self.notes()]) + "\n"


def shown_p(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def _row(name: str, result: Result, metrics: list[str], leading: str, p: float | None) -> dict[str, Any]:
    row: dict[str, Any] = {"model": name}
    for metric in metrics:
        users = result.values[metric].mean(0)
        row |= {metric: float(np.nanmean(users)), f"{metric}_ci95": ci95(users, result.sessions)}
    by_seed = result.values[leading].mean(1)
    return row | {
        "p": p,
        **result.described,
        "train_seconds": result.seconds,
        "trials": result.trials,
        "seeds": len(by_seed),
        "seed_sd": float(by_seed.std(ddof=1)) if len(by_seed) > 1 else None,
        "settings": " ".join(f"{key}={shown(value)}" for key, value in result.settings.items()),
    }


def write_tables(out: Location, table: ComparisonTable) -> None:
    (out / "results.json").write_json(asdict(table))
    (out / "results.md").write_bytes(table.markdown().encode())
    write_csv(out / "results.csv", [list(table.rows[0]), *(list(row.values()) for row in table.rows)])
