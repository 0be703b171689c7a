"""The figures that come from what runs recorded: metrics, learning curves, sweeps and comparisons."""

from collections.abc import Sequence
from typing import Any

from dist_rec.evaluation.scope import VALID_IS_OPTIMISTIC, split_title
from dist_rec.report.figures import ANSWER, DETAILS, PAPERS, Chart, Figure, Point, Table

TAFA_MODELS = ("tafa_base", "tafa_base_nce", "tafa_base_review", "tafa_base_nce_review", "tafa")
POLAR_MODELS = ("polar_loc", "polar_glo", "polar")
# Other models have keys of these names too, with other meanings.
_PAPER_SWEEPS = {
    "model.fusion_dim": (TAFA_MODELS, "TAFA's figure 2. "),
    "model.alpha": (POLAR_MODELS, "POLAR's alpha curve. "),
    "model.beta": (POLAR_MODELS, "POLAR's beta curve. "),
}
_LATEST_UPDATES = 14
_INTERVALS = "With 95% intervals over users or queries."


def metrics_table(results: dict[str, Any]) -> list[Figure]:
    splits = {split: results[split] for split in ("test", "valid") if results[split]}
    names = dict.fromkeys(name for metrics in splits.values() for name in metrics)
    header = ["", *(split_title(split, metrics) for split, metrics in splits.items())]
    rows = [[name, *(metrics.get(name) for metrics in splits.values())] for name in names]
    note = f"{_INTERVALS} They are from before the refit." if results["refitted"] else _INTERVALS
    if results.get("hide") == "train_positives":
        note += " They hide only the training positives, where the other figures hide all seen items."
    note = f"{note} {results.get('scored_against', '')}".strip()
    if "valid" in splits:
        note += f" {VALID_IS_OPTIMISTIC}"
    return [Table("metrics", "Metrics", note, header, rows)] if splits else []


def updates_table(updates: Sequence[dict[str, Any]]) -> list[Figure]:
    """From updates.json, latest first."""
    header = ["time", "new rows", "users scored", "NDCG@10 on the new rows", "version published"]
    rows = []
    for update in reversed(updates[-_LATEST_UPDATES:]):
        score = update["served"].get("ndcg@10")
        rows.append(
            [update["time"], update["new_rows"], score and score["n"], score, update["version"] or "none"]
        )
    note = "Each update first scores the version that was being served, on rows that it has not seen."
    return [Table("updates", "Since training", note, header, rows, section=ANSWER)]


def learning_curves(runs: dict[str, dict[str, Any]]) -> list[Figure]:
    """Losses differ in kind between models, so only a single run shows its own."""
    epochs = [
        (name, record) for name, results in runs.items() for record in results["history"] if "loss" in record
    ]
    figures: list[Figure] = []
    if scored := [(name, record) for name, record in epochs if "score" in record]:
        goal = scored[0][1]["goal"]
        points = [Point(name, r["epoch"], r["score"], r["valid"][goal]["ci95"]) for name, r in scored]
        figures.append(
            Chart(
                "validation",
                "Validation by epoch",
                "The best epoch is the one saved.",
                "curves",
                "epoch",
                goal,
                points,
            )
        )
    if epochs and len(runs) == 1:
        points = [Point(name, record["epoch"], record["loss"]) for name, record in epochs]
        figures.append(
            Chart(
                "loss", "Training loss", "The mean of each epoch's steps.", "curves", "epoch", "loss", points
            )
        )
    return figures


def sweeps(model: str, trials: Sequence[dict[str, Any]], only_the_papers: bool = False) -> list[Figure]:
    """For each searched key, the best trial at each of its values. `trials` are best first."""
    trials, figures = [trial for trial in trials if "score" in trial], list[Figure]()
    for key in trials[0]["values"] if trials else ():
        best = {trial["values"][key]: trial for trial in reversed(trials)}
        owners, caption = _PAPER_SWEEPS.get(key, ((), ""))
        note = caption if model in owners else ""
        if len(best) < 2 or (only_the_papers and not note):
            continue
        names = ["recall@5", "recall@20", "recall@50"] if key == "model.fusion_dim" else [trials[0]["goal"]]
        points = [
            Point(
                name,
                "null" if value is None else value,
                *(best[value]["valid"][name][part] for part in ("mean", "ci95")),
            )
            for name in names
            for value in sorted(best, key=lambda value: (value is not None, value))
        ]
        section = PAPERS if note else DETAILS
        others = {repr(trial["values"] | {key: None}) for trial in best.values()}
        note += "The best trial at each value, on validation rows"
        note += "; other keys differ between them." if len(others) > 1 else "."
        figures.append(
            Chart(
                f"{model}.{key}",
                f"{model}: {key}",
                note,
                "lines",
                key,
                " / ".join(names),
                points,
                section=section,
            )
        )
    return figures


def compared(rows: Sequence[dict[str, Any]], metrics: Sequence[str], leading: str) -> list[Figure]:
    """From a comparison's rows, best first."""
    by_name = {row["model"]: row for row in rows}

    def bars(key: str, title: str, note: str, models: Sequence[str], section: str) -> Chart:
        points = [
            Point(leading, m, by_name[m][leading], by_name[m][f"{leading}_ci95"])
            for m in models
            if m in by_name
        ]
        return Chart(
            key, title, f"{note}{_INTERVALS}", "bars", "", f"test {leading}", points, section=section
        )

    figures: list[Figure] = [bars("models", "The models", "", list(by_name), DETAILS)]
    if len(by_name.keys() & TAFA_MODELS) > 1:
        figures.append(bars("ablation", "Ablation", "TAFA's figure 3. ", TAFA_MODELS, PAPERS))
    if len(by_name.keys() & POLAR_MODELS) > 1:
        points = [
            Point(model, name, by_name[model][name], by_name[model][f"{name}_ci95"])
            for model in POLAR_MODELS
            for name in metrics
            if model in by_name and name.startswith("ndcg@")
        ]
        note = f"POLAR's LOC and GLO. {_INTERVALS}"
        figures.append(
            Chart(
                "loc_glo", "Local and global weights", note, "bars", "", "test score", points, section=PAPERS
            )
        )
    return figures
