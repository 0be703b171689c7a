"""Score a saved model, or another system's lists, on held-out rows, with 95% intervals.

usage: dist-rec evaluate run=RUN [split=test] [key=value ...]

  dist-rec evaluate run=runs/tafa
  dist-rec evaluate run=runs/tafa split=valid hide=train_positives out=valid.json
  dist-rec evaluate run=runs/shop target=purchase seen=hide
  dist-rec evaluate run=runs/tafa lists=what_we_serve_today.csv
  dist-rec evaluate run=runs/polar scope=corpus judgments=all_citations.csv
"""

from typing import Any

from dist_rec.commands.command import Command, metrics_table
from dist_rec.config import EvaluateConfig

_MAIN_KEYS = "run split target seen lists out judgments scope older_by device"
_SHOWN_OF_A_GROUP = ("ndcg", "ndcg@10", "recall@10")  # `out` has the other metrics too


def _run(words: list[str]) -> None:
    from dist_rec.config.composition import compose_config, given_keys

    config = compose_config(EvaluateConfig, words)
    from dist_rec.commands.evaluate.run import evaluate

    results, note = evaluate(config, given_keys(words))
    print(_table(results, config.scored))
    if note:
        print(note)


def _table(results: dict[str, Any], scored: str) -> str:
    from dist_rec.commands.evaluate.results import BASELINE, OVER_BASELINE
    from dist_rec.core.console import aligned
    from dist_rec.evaluation.scope import split_title

    metrics = results[scored]
    if not metrics:
        return metrics_table({})
    count = next(iter(metrics.values()))["n"]
    title = split_title(scored, metrics)
    columns = {f"lists on {title}" if "run" in results else title: metrics}
    columns |= {name: results[name] for name in ("run", BASELINE) if name in results}
    heading = "lists - run" if "run" in results else f"run - {BASELINE}"
    differences = results.get("difference" if "run" in results else OVER_BASELINE)
    rows = [["", *columns, *([heading, "p"] if differences else []), ""]]
    for name in _shown(metrics):
        cells = [_cell(name, column.get(name)) for column in columns.values()]
        if differences:
            difference = differences.get(name)
            cells += [_cell(name, difference, "+"), f"{difference['p']:.2g}" if difference else ""]
        rows.append([name, *cells, "" if metrics[name]["n"] == count else f"(n={metrics[name]['n']:,})"])
    return aligned(rows)


def _shown(metrics: dict[str, Any]) -> list[str]:
    """Known users, or known items, are shown apart only if some are new."""
    from dist_rec.evaluation.breakdown import GROUPS

    names = [name for name in metrics if not name.startswith(GROUPS)]
    for group in GROUPS:
        if f"{group.replace('known', 'new')}_ndcg" in metrics:
            names += [f"{group}_{name}" for name in _SHOWN_OF_A_GROUP]
    return [name for name in names if name in metrics]


def _cell(name: str, estimate: dict[str, float] | None, sign: str = "") -> str:
    if not estimate:
        return ""
    return f"{estimate['mean']:{sign}.4f}" + ("" if name == "coverage" else f" +/- {estimate['ci95']:.4f}")


COMMAND = Command(__doc__, EvaluateConfig, _run, _MAIN_KEYS)
