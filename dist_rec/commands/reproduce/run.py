"""`reproduce`: a comparison under a paper's protocol, the paper's sweeps, and one page of it all."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from dist_rec.commands.compare.entries import Entry, split_words
from dist_rec.commands.compare.run import Comparison, compare
from dist_rec.commands.report.run import report
from dist_rec.commands.reproduce.claims import judged
from dist_rec.commands.reproduce.papers import Paper
from dist_rec.commands.tune.grid import Grid, Ledger, ranked
from dist_rec.commands.tune.run import tune
from dist_rec.commands.tune.trial_hardware import ray_if_needed
from dist_rec.config import CompareConfig, DeviceOptions, ReportConfig, subset
from dist_rec.config.composition import compose_config, given_keys, with_values
from dist_rec.core.console import aligned
from dist_rec.data.prepared import Prepared
from dist_rec.report import curves
from dist_rec.report.figures import ANSWER, PAPERS, Figure, ReportPage, Table
from dist_rec.storage.manifest import digest
from dist_rec.storage.storage import Location

_TRIALS = 12
_NOT_IN_THE_PAPERS = "coverage", "novelty", "popularity", "train s"


def reproduce(paper: Paper, words: Sequence[str]) -> tuple[Comparison, str, Location]:
    """Return the comparison, the verdicts as text, and the page."""
    words, own_words = split_words(words)
    usual = [*paper.protocol, f"trials={_TRIALS}", f"models=[{','.join(paper.models)}]"]
    config = compose_config(CompareConfig, [*usual, *words])
    # No model of a table is served, so none is refitted.
    own_words = [*(f"{label}.refit=false" for label in config.models), *own_words]

    def suits(label: str, data: Prepared) -> bool:
        return bool(data.sizes.words) or label not in paper.with_text

    with ray_if_needed(config, [Entry.of(label).name for label in config.models], config.workers):
        comparison = compare(config, given_keys(words), own_words, suits)
        sweeps = [figure for label, key in paper.sweeps.items() for figure in _sweep(comparison, label, key)]
    claims = judged(paper.claims, comparison.results)
    own = [claims, _scores(paper, comparison), *sweeps]

    def redraw(page: ReportPage) -> None:
        """Keep only the paper's figures, and the learning curves."""
        verdicts = Counter(row[-1] for row in claims.rows)
        page.title = f"{paper.title}, reproduced"
        page.answer = ["; ".join(f"{verdict}: {count}" for verdict, count in verdicts.most_common())]
        page.method = f"Those are the verdicts on {len(claims.rows)} claims that one model beats another."
        kept = [figure for figure in page.figures if figure.section == PAPERS or figure.key == "validation"]
        page.figures = list({figure.key: figure for figure in (*kept, *own)}.values())

    of_page = ReportConfig(
        run=comparison.out.uri, out=f"{comparison.out.uri}/paper.html", **subset(config, DeviceOptions)
    )
    return comparison, aligned([claims.header, *claims.rows]), report(of_page, redraw)


def _scores(paper: Paper, comparison: Comparison) -> Table:
    table = comparison.table
    cells = table.cells([metric for metric in paper.columns if metric in table.metrics], "±")
    places = [place for place, name in enumerate(cells[0]) if name not in _NOT_IN_THE_PAPERS]
    header, *rows = ([row[place] for place in places] for row in cells)
    return Table("comparison", "Test scores", " ".join(table.notes()), header, list(rows), section=ANSWER)


def _sweep(comparison: Comparison, label: str, key: str) -> list[Figure]:
    """Train the model's best settings with each value of one key, and none cut short."""
    if label not in comparison.results:
        return []
    search = comparison.searches[label]
    best = comparison.results[label].settings
    grid = Grid(search, comparison.data.sizes)
    if key not in grid.axes:  # the user has fixed it, or it has no effect on this data
        return []
    run = comparison.out / label / "tuned"
    trials = ranked([trial for trial in Ledger(run).entries() if "status" in trial])
    is_swept = len(trials) == grid.size == len(grid.axes[key])
    if not (is_swept and all(trial["status"] == "complete" for trial in trials)):
        others = {name: value for name, value in best.items() if name != key}
        run = comparison.out / label / f"sweep-{digest(others)[:8]}"
        whole = replace(search, out=run.uri, trials=None, minutes=None, scheduler="none")
        tune(replace(with_values(whole, others), search={key: grid.axes[key]}))
        trials = ranked(Ledger(run).entries())
    return curves.sweeps(label, trials, only_the_papers=True)
