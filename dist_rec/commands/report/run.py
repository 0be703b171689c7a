"""`report`: one page, and its numbers, for a run, a tuning or a comparison."""

from collections.abc import Callable
from dataclasses import is_dataclass
from datetime import datetime
from functools import partial
from typing import Any

import numpy as np

from dist_rec.commands.compare import table as comparison_table
from dist_rec.commands.hardware import run_once
from dist_rec.commands.idle_keys import warn_of_idle_keys
from dist_rec.commands.observers import console_observer
from dist_rec.commands.tune.grid import Ledger, leaderboard, ranked
from dist_rec.config import ReportConfig
from dist_rec.core.errors import DistRecError
from dist_rec.core.observer import Observer
from dist_rec.data.prepare.sources import DEMOS
from dist_rec.models.bundle import Bundle
from dist_rec.parallel.world import World
from dist_rec.recommend.opening import find_run
from dist_rec.report import curves
from dist_rec.report.figures import ANSWER, SECTIONS, ReportPage, Table
from dist_rec.report.model_figures import add_model_figures
from dist_rec.report.pages import render
from dist_rec.storage.manifest import holds
from dist_rec.storage.storage import MANIFEST, Location, note_inputs, resolve_output

_MARK = "dist_rec.report.__main__"
# Figures of the papers that need more than one run, and the command that allows each.
_NEEDS = {
    curves.TAFA_MODELS: {
        "model.fusion_dim": "the fusion dimension, which needs a tuning of tafa.",
        "ablation": "the ablation, which needs a comparison of tafa and its tafa_base models.",
    },
    curves.POLAR_MODELS: {
        "model.alpha": "the alpha and beta curves, which need a tuning of polar.",
        "loc_glo": "LOC against GLO, which needs a comparison of polar_loc and polar_glo.",
    },
}


def report(config: ReportConfig, redraw: Callable[[ReportPage], None] = lambda page: None) -> Location:
    """`redraw` may change the page before it is written."""
    run, page = find_run(config.run), resolve_output(config.out)
    if not page.name.endswith(".html"):
        raise DistRecError(f"out={config.out}: give a .html file")
    numbers = page.parent / f"{page.name.removesuffix('.html')}.json"
    _check_targets(page, numbers)
    if holds(run, "comparison"):
        if not (run / "results.json").exists():
            raise DistRecError(f"run={run} has no results yet; run its command again to finish it")
    elif Bundle.open(run).kind == "articles" and config.data:
        warn_of_idle_keys(["data"], {"data": "it is for the texts of reviews"})
    data = config.data and Location.of(config.data).uri
    # On a cluster only a worker opens these, and the page is written here.
    note_inputs(Location(folder) / MANIFEST for folder in (run.uri, data) if folder)
    with console_observer() as console:
        found = run_once(partial(_gather, run, data, config.sample), config, [run], console)
    redraw(found)
    _say_what_is_missing(found)
    html = render("report", sections=SECTIONS, **vars(found))
    _check_targets(page, numbers)  # a file may have arrived there meanwhile
    numbers.write_json({"format": _MARK, **_plain(found)})
    page.write_bytes(html.replace("\n", f"\n<!-- {_MARK} -->\n", 1).encode())
    return page


def _check_targets(*files: Location) -> None:
    for file in files:
        if file.exists() and _MARK.encode() not in (file.read_bytes()[:100] or _MARK.encode()):
            raise DistRecError(f"{file} exists and is not a report; give another out=")


def _gather(run: Location, data: str | None, sample: int, world: World, observer: Observer) -> ReportPage:
    is_comparison = holds(run, "comparison")
    if is_comparison:
        table = comparison_table.ComparisonTable(**(run / "results.json").read_json())
        runs = {row["model"]: run / row["model"] / "tuned" for row in table.rows}
        header, *rows = table.cells(table.main_metrics, "±")
        page = ReportPage(f"{len(runs)} models compared", "Figures that need a model are of its first seed.")
        notes = " ".join(table.notes())
        page.figures += [Table("comparison", "Test scores", notes, header, list(rows), section=ANSWER)]
        page.figures += curves.compared(table.rows, table.metrics, table.leading)
    else:
        bundle = Bundle.open(run)
        runs, page = {bundle.manifest["name"]: run}, _about(bundle)
    page.models = list(runs)
    _add_records(page, runs, is_comparison)
    add_model_figures(page, runs, data, sample, world.device, observer)
    return page


def _say_what_is_missing(page: ReportPage) -> None:
    keys = [figure.key for figure in page.figures]
    for family, needs in _NEEDS.items():
        if set(page.models) & set(family):
            page.missing += [line for key, line in needs.items() if not any(k.endswith(key) for k in keys)]


def _add_records(page: ReportPage, runs: dict[str, Location], is_comparison: bool) -> None:
    """What the runs wrote down. Of several, only what can stand in one chart."""
    recorded = {
        name: (at / "metrics.json").read_json() for name, at in runs.items() if (at / "metrics.json").exists()
    }
    if not is_comparison:
        [(name, run)] = runs.items()
        # After a rollback past a retraining, metrics.json is that of another model.
        if any(
            recorded.get(name, {}).get(split) != scores for split, scores in Bundle.open(run).metrics.items()
        ):
            recorded.pop(name, None)
        if name in recorded:
            page.figures += curves.metrics_table(recorded[name])
        if (run / "updates.json").exists():
            page.figures += curves.updates_table((run / "updates.json").read_json())
    page.figures += curves.learning_curves(recorded)
    for name, folder in runs.items():
        if trials := [entry for entry in Ledger(folder).entries() if "status" in entry]:
            if not is_comparison:
                header, *rows = leaderboard(trials)
                page.figures.append(
                    Table("trials", "Trials", "Best first, on validation rows.", header, rows)
                )
            page.figures += curves.sweeps(name, ranked(trials), only_the_papers=is_comparison)


def _about(bundle: Bundle) -> ReportPage:
    sizes, name = bundle.sizes, bundle.manifest["name"]
    counts = (
        f"{sizes.all_users:,} users and {sizes.items:,} items"
        if sizes.all_users
        else f"{sizes.items:,} articles"
    )
    source = bundle.manifest["data"]["source"]
    return ReportPage(name, f"Trained on {'generated data' if source in DEMOS else source}: {counts}.")


def _plain(value: Any) -> Any:
    """As JSON can hold it."""
    if is_dataclass(value) or hasattr(value, "_asdict"):
        value = value._asdict() if hasattr(value, "_asdict") else vars(value)
    if isinstance(value, dict):
        return {key: _plain(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_plain(entry) for entry in value]
    if isinstance(value, datetime):
        return value.isoformat()
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
