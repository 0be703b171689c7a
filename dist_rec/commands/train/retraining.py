"""What a training owes to the RUN that it trains in: its erasures hold, and its updates are kept.

The model is trained and measured on the given data less the erased rows. If the RUN serves a model already,
the new one is saved aside, given the rows of the updates that its data lacks, and only then published.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from dist_rec.commands.update.article_versions import added_articles, carry_articles, without_lists
from dist_rec.commands.update.copies import delete_cached, delete_checkpoints
from dist_rec.commands.update.erasing import finish_erasures, minding_erasures
from dist_rec.commands.update.held_data import (
    changes_of,
    erasures_applied_to,
    held_copy,
    prune_data,
)
from dist_rec.commands.update.rows import carry_rows, without_erased
from dist_rec.commands.update.turns import Turn, take_turn
from dist_rec.config import DeviceOptions, TrainConfig, UpdateConfig, subset
from dist_rec.core.console import say
from dist_rec.core.errors import DistRecError, Interrupted
from dist_rec.data.interactions.erasures import Erasures
from dist_rec.data.interactions.prepare.removal import REMOVED_ROWS
from dist_rec.data.prepared import Prepared
from dist_rec.models.bundle import Bundle
from dist_rec.storage.manifest import holds, read_manifest, write_manifest
from dist_rec.storage.migrate.folders import note_waiting, require_recorded_erasures
from dist_rec.storage.run_folder import RETRAINED, data_store, training_data_name
from dist_rec.storage.storage import Location
from dist_rec.storage.versions import Overtaken, copy_version, read_state


@contextmanager
def training_in(run: Location, config: TrainConfig, given: Prepared) -> Iterator[Prepared]:
    """Yield the RUN's own copy of the data to train on."""
    model = run / "model"
    (run / RETRAINED).delete()
    note_waiting(model, changes_of)
    _require_known_past(run, config)
    with minding_erasures(model):
        if (erased := Erasures.of(model)).requests:
            yield _without_erased(run, config, given, erased)
        else:
            comparison = run.parent.parent  # whose many runs share one copy
            is_compared = comparison.uri.count("/") > 1 and holds(comparison, "comparison")
            yield held_copy(given, (comparison if is_compared else run) / "data")


def _require_known_past(run: Location, config: TrainConfig) -> None:
    """Refuse now, and not after hours of training, if the RUN's updates or erasures cannot be kept."""
    model = run / "model"
    if not Erasures.of(model).requests:
        require_recorded_erasures(model, "training")
    for folder in [] if config.replace else _update_folders(model):
        if not folder.exists():
            raise DistRecError(
                f"{folder} had the rows of this run's updates; restore it, or give replace=true to do without"
            )


def _update_folders(model: Location) -> list[Location]:
    state = read_state(model)
    of_current = changes_of(model, state["current"]) if "current" in state else []
    return [data_store(model) / name for name in (*of_current, *state.get("waiting", []))]


def _without_erased(run: Location, config: TrainConfig, given: Prepared, erased: Erasures) -> Prepared:
    content = given.fingerprint, {of: sorted(hashes) for of, hashes in erased.hashes.items()}
    folder = run / "data" / f"{training_data_name(content)}-{erased.requests}"
    if not holds(folder, "prepared"):
        folder.delete()
        if given.kind == "reviews":
            report = without_erased(given, folder, erased, config).manifest["report"]
            folder.unshare_files()  # with the cache, or with a folder of the user's
            say(f"leaving out {report.get(REMOVED_ROWS, 0):,} rows of users and items that were erased")
        else:
            without_lists(given, folder, erased)
    delete_cached(erased, run / "model")
    try:
        finish_erasures(run / "model", _update_config(config))
    except Interrupted:
        raise
    except DistRecError as error:
        say(f"warning: an erasure is unfinished until the new model is published: {error}")
    if (manifest := read_manifest(run, "run")).get("trains_on") != folder.name:
        delete_checkpoints(run)
        write_manifest(run, "run", manifest | {"trains_on": folder.name})
    if config.replace and Bundle.open(run).manifest.get("erasures_at_training") != erased.requests:
        (run / "metrics.json").delete()  # the finished model has learned from rows that are erased since
    return Prepared.open(folder)


def serve_retrained(run: Location, config: TrainConfig, data: Prepared) -> None:
    """Publish the model that the training saved aside, if it did."""
    model = run / "model"
    if holds(run / RETRAINED, "model"):
        retrained = replace(Bundle.open(run / RETRAINED), folder=model)
        take_turn(model, _update_config(config), partial(_publish, retrained, data))
        (run / RETRAINED).delete()
        finish_erasures(model, _update_config(config))
    prune_data(model, is_wanted=lambda name: name == data.folder.name)


def _publish(retrained: Bundle, data: Prepared, turn: Turn) -> None:
    if erasures_applied_to(data.folder.name) < turn.erased.requests:
        raise Overtaken("an erasure was requested during the training; run the command again")
    sources = [folder for folder in _update_folders(turn.model) if folder.exists()]
    if retrained.kind == "articles":
        sources = added_articles(turn.start, turn.data_folder("served")) + turn.waiting
    manifest = retrained.manifest | {"erasures_at_training": turn.erased.requests}
    version = retrained.version._replace(manifest=manifest)
    turn = replace(turn, start=replace(retrained, version=version))
    carry = carry_rows if retrained.kind == "reviews" else carry_articles
    if not carry(turn, sources):
        copy_version(version, turn.draft)
        turn.publish(version.manifest | turn.lineage(retrained.catalogue.ids))


def _update_config(config: TrainConfig) -> UpdateConfig:
    return UpdateConfig(**subset(config, DeviceOptions))
