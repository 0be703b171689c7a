"""`compare`: tune each model under one budget, retrain it with several seeds, and table the test scores."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dist_rec.commands.compare.entries import Entry, require_named
from dist_rec.commands.compare.table import ComparisonTable, Result, write_tables
from dist_rec.commands.evaluate.results import BASELINE
from dist_rec.commands.evaluate.run import record_scores
from dist_rec.commands.idle_keys import idle_in_comparison, warn_of_idle_keys
from dist_rec.commands.train.resuming import data_for
from dist_rec.commands.train.run import train
from dist_rec.commands.train.runs import check_scope
from dist_rec.commands.train.tracking import Experiment
from dist_rec.commands.tune.grid import Ledger, ranked
from dist_rec.commands.tune.run import tune
from dist_rec.commands.tune.trial_hardware import hardware_for, ray_if_needed
from dist_rec.config import (
    CompareConfig,
    DeviceOptions,
    EvaluateConfig,
    ProtocolOptions,
    TrainConfig,
    TuneConfig,
    subset,
)
from dist_rec.config.composition import with_values
from dist_rec.core.console import say
from dist_rec.core.errors import DistRecError, NoWorkers, actionable, first_line
from dist_rec.data.interactions.targets import ALL_EVENTS, Targets
from dist_rec.data.prepare.sources import locate
from dist_rec.data.prepared import Prepared
from dist_rec.evaluation.baselines import simple_baselines
from dist_rec.evaluation.items import ITEM_METRICS
from dist_rec.evaluation.scope import Scope, drawn_lists, held_out_rows
from dist_rec.models import model_class
from dist_rec.models.bundle import Bundle
from dist_rec.recommend.opening import held_out_model
from dist_rec.storage.locks import lock_output
from dist_rec.storage.manifest import claim, digest, holds, read_manifest, write_manifest
from dist_rec.storage.storage import Location, resolve_output, storage_root

# The item models follow the simple baselines that suit the data.
_DEFAULT_MODELS = {"reviews": ["wrmf", "tafa_next"], "articles": ["tfidf", "bm25", "polar_hybrid"]}
_SESSIONS = "sessions"  # among a run's scores: the number of each value's user or session


class Comparison(NamedTuple):
    out: Location
    table: ComparisonTable  # a model that failed has its cause there
    data: Prepared
    searches: dict[str, TuneConfig]
    results: dict[str, Result]


def compare(
    config: CompareConfig,
    given: Collection[str] = (),
    own_words: Sequence[str] = (),
    suits: Callable[[str, Prepared], bool] = lambda label, data: True,
) -> Comparison:
    """`own_words` are single models' `NAME.key=value`. Only the models that `suits` the data are run."""
    labels = list(dict.fromkeys(config.models))
    kinds = {Entry.of(label).kind.kind for label in labels}
    if len(kinds) > 1 or not (labels or config.data):
        raise DistRecError("give models=[a,b], all of them for reviews or all for articles, or just data=")
    if config.out:
        claim(resolve_output(config.out), "comparison")
    Experiment(config.mlflow)  # or every model would fail in turn
    kind = kinds.pop() if kinds else locate(config).kind
    labels = labels or _DEFAULT_MODELS[kind]
    entries = [Entry.of(label, own_words) for label in labels]
    reads_vectors = [entry.kind.reads_word_vectors(entry.alone().model) for entry in entries]
    source = locate(config, kind, any(reads_vectors))
    with ray_if_needed(config, [entry.name for entry in entries], config.workers):
        data = data_for("compare", config, source, later=[resolve_output(config.out or storage_root().uri)])
        if not (data.scorable("valid") and data.scorable("test")):
            raise DistRecError("a comparison needs positives among both the validation and the test rows")
        check_scope(config, data)
        config = replace(config, scope=_scope(config, data))
        targets = _targets(config, data)
        if data.kind == "reviews":
            labels = _with_baselines(labels, targets, is_chosen=bool(config.models))
        require_named(own_words, labels)
        entries = [Entry.of(label, own_words) for label in labels if suits(label, data)]
        config = replace(config, models=[entry.name for entry in entries])
        warn_of_idle_keys(given, idle_in_comparison(config, source, data))
        notes = _notes(entries, config, data)
        config = replace(config, target=",".join(targets.events) or ALL_EVENTS)
        out = _open(config, data, targets)
        searches = {
            entry.label: entry.search(config, data, f"{out}/{entry.label}/tuned") for entry in entries
        }
        results, failures = {}, {}
        for label, search in searches.items():
            try:
                results[label] = _result(search, config, data, f"{out}/{label}")
            except NoWorkers:  # or each later model would wait as long again
                raise
            except Exception as error:  # whatever became of one model, the others' hours are not lost
                failures[label] = first_line(actionable(error) or error)
                say(f"{label} failed: {failures[label]}")
    if not entries:
        raise DistRecError("no model suits this data")
    if not results:
        raise DistRecError(f"every model failed; {entries[0].label}: {failures[entries[0].label]}")
    said = held_out_rows(data.manifest, targets)
    if data.kind == "articles":
        drawn = drawn_lists(data.manifest, ["test"])
        said = Scope.of(config.scope, data.manifest).note(data.sizes.items, drawn, config.older_by)
    table = ComparisonTable.of(results, failures, config, "\n".join([said, *notes]))
    write_tables(out, table)
    return Comparison(out, table, data, searches, results)


def _notes(entries: list[Entry], config: CompareConfig, data: Prepared) -> list[str]:
    """Return what the table must say of the models that were not treated as their names suggest."""
    notes = []
    for entry in entries:
        if overruled := entry.overruled(config, data):
            notes.append(f"{entry.label} has the comparison's data and protocol, not {' '.join(overruled)}.")
            say(notes[-1])
        if own := [word for word in entry.words if word not in (f"preset={entry.label}", "refit=false")]:
            notes.append(f"{entry.label} has {' '.join(own)}.")
    return notes


def _with_baselines(names: list[str], targets: Targets, is_chosen: bool) -> list[str]:
    """Where repeats count, even a chosen set of models is no comparison without `personal_top`."""
    if not is_chosen:
        return [*simple_baselines(targets), *names]
    return names if targets.seen == "hide" or BASELINE in names else [*names, BASELINE]


def _identity(config: CompareConfig, data: Prepared, scope: str, targets: Targets) -> dict[str, Any]:
    identity: dict[str, Any] = {"data": data.fingerprint, "hide": config.hide, "epochs": config.epochs}
    if targets.record() != Targets().record():
        identity["targets"] = targets.record()
    return identity | {"scope": scope, "older_by": config.older_by} if scope == "corpus" else identity


def _folder(config: CompareConfig, identity: dict[str, Any]) -> Location:
    if config.out:
        return resolve_output(config.out)
    return storage_root() / "runs" / f"compare-{digest(identity)[:8]}"


def _identity_of(folder: Location) -> dict[str, Any] | None:
    return read_manifest(folder, "comparison")["identity"] if holds(folder, "comparison") else None


def _scope(config: CompareConfig, data: Prepared) -> str:
    """That of all the models. Under `auto`, a comparison that has begun keeps its own."""
    if data.kind != "articles":
        return "candidates"
    for scope in ("corpus", "candidates") if config.scope == "auto" else ():
        identity = _identity(config, data, scope, Targets())
        if _identity_of(_folder(config, identity)) == identity:
            return scope
    return Scope.of(config.scope, data.manifest).name


def _targets(config: CompareConfig, data: Prepared) -> Targets:
    """Without the key `target`, a comparison that began with every event as a hit keeps to that."""
    if config.target is None:
        every_event = Targets.of(data, replace(config, target=ALL_EVENTS))
        identity = _identity(config, data, config.scope, every_event)
        if _identity_of(_folder(config, identity)) == identity:
            return every_event
    return Targets.of(data, config)


def _open(config: CompareConfig, data: Prepared, targets: Targets) -> Location:
    identity = _identity(config, data, config.scope, targets)
    with lock_output(out := _folder(config, identity)):
        claim(out, "comparison")  # another command may have taken it while the data was prepared
        if _identity_of(out) not in (None, identity):
            raise DistRecError(
                f"out={out} holds a comparison with other data, target=, seen=, hide=, epochs= or scope=; "
                "give another out="
            )
        write_manifest(out, "comparison", {"identity": identity})
    return out


def _result(search: TuneConfig, config: CompareConfig, data: Prepared, folder: str) -> Result:
    name = search.name
    shared = subset(config, DeviceOptions) | subset(config, ProtocolOptions)
    run, first, leaderboard = tune(search)
    best = ranked([entry for entry in Ledger(run).entries() if "status" in entry])[0]

    runs = [(run, first)]
    # The tuned run may go on to serve. The further seeds are only scored, so they need no refit.
    retrain = replace(TrainConfig(**subset(search, TrainConfig)), refit=False)
    retrain = hardware_for(retrain, name, data.sizes, config.workers)
    slow = config.slow_minutes is not None and first["train_seconds"] > 60 * config.slow_minutes
    for seed in range(1, config.seeds if model_class(name).seeded and not slow else 1):
        # A winner that the time budget cut short gets no longer under another seed.
        epochs = best["epochs"] if best["status"] == "cut short" else search.epochs
        again = {"seed": seed, "epochs": epochs, "out": f"{folder}/trial-{best['trial']}-seed-{seed}"}
        runs.append(train(with_values(retrain, best["values"] | again)))

    scope = (
        "candidates" if config.scope == "candidates" else "auto"
    )  # which names the metrics as training does
    evaluate = hardware_for(EvaluateConfig(scope=scope, **shared), name, data.sizes, 1)
    scored = [_scores(run, results, evaluate) for run, results in runs]
    sessions = scored[0][0].pop(_SESSIONS, None)
    return Result(
        values={metric: np.stack([values[metric] for values, _ in scored]) for metric in scored[0][0]},
        described={key: float(np.mean([described[key] for _, described in scored])) for key in scored[0][1]},
        seconds=float(np.mean([results["train_seconds"] for _, results in runs])),
        trials=len(leaderboard) - 1,
        settings=best["values"],
        sessions=sessions,
    )


def _scores(
    run: Location, results: dict[str, Any], config: EvaluateConfig
) -> tuple[dict[str, np.ndarray], dict[str, float]]:
    """Each test user's metrics and a description of their lists, kept beside the run that they came from."""
    file = run / "scores" / f"{digest([results, ITEM_METRICS])}.parquet"
    if file.read_cached_table() is None:
        bundle = held_out_model(Bundle.open(run), config.split)
        record = record_scores(bundle, config)
        popularity = bundle.table("items", ["train_positives"])["train_positives"].to_numpy()
        popularity = np.pad(popularity, (0, bundle.sizes.items_without_rows))
        columns = {name: [record.values(name)] for name in record.metrics()}
        if record.sessions:
            columns[_SESSIONS] = [np.concatenate(record.sessions)]
        file.write_table(pa.table(columns | {"described": [record.described(popularity)]}))
    table = file.read_table()
    values = {name: table[name][0].values.to_numpy() for name in table.column_names if name != "described"}
    return values, table["described"][0].as_py()
