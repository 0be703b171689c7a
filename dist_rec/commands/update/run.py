"""`update` from start to end."""

from contextlib import suppress

from dist_rec.commands.update.article_versions import carry_articles, update_articles
from dist_rec.commands.update.erasing import (
    finish_erasures,
    minding_erasures,
    readmit,
    request_erasure,
)
from dist_rec.commands.update.held_data import changes_of, data_of, prune_data
from dist_rec.commands.update.rows import update_rows
from dist_rec.commands.update.turns import log_update, take_turn
from dist_rec.config import UpdateConfig
from dist_rec.core.console import say
from dist_rec.core.errors import DistRecError
from dist_rec.data.interactions.erasures import Erasures
from dist_rec.models.bundle import Bundle, model_folder
from dist_rec.recommend.opening import find_run
from dist_rec.storage.locks import lock_output
from dist_rec.storage.migrate.folders import note_waiting, require_recorded_erasures
from dist_rec.storage.run_folder import run_of
from dist_rec.storage.storage import Location
from dist_rec.storage.versions import kept_version_named, prune_versions, read_state, replace_state

_FILES = ("data", "items", "profiles", "remove_users", "remove_items", "readmit_users", "readmit_items")


def update(config: UpdateConfig) -> Bundle:
    """Returns the version that the model serves afterwards."""
    model = model_folder(find_run(config.run))
    _check_keys(model, config)
    with lock_output(run_of(model) or model):
        _update(model, config)
        return Bundle.open(model)


def _check_keys(model: Location, config: UpdateConfig) -> None:
    if model.parent.name == "versions":
        raise DistRecError(f"run={config.run} is one version, which never changes; give the model's folder")
    has_files = any(getattr(config, key) for key in _FILES)
    erased = Erasures.of(model)
    has_work = has_files or config.version or config.keep or config.discard_rows
    if (has_files and config.version) or not (has_work or erased.finished < erased.requests):
        raise DistRecError(
            "give data=, items=, profiles=, remove_users= or remove_items=; or else version= or keep="
        )
    if has_files and Bundle.open(model).kind == "articles":
        if config.data:
            raise DistRecError(
                "data= is for models of reviews; a model of articles takes new ones as items=FILE"
            )
        if config.profiles:
            raise DistRecError("profiles= is for models of interactions; a model of articles knows no users")
        if config.epochs or config.lr:
            raise DistRecError(
                "epochs= and lr= are for models of reviews; articles are added without training"
            )


def _update(model: Location, config: UpdateConfig) -> None:
    note_waiting(model, changes_of)
    if config.version:  # this comes first, as the current version may be damaged
        _go_back(model, config.version)
    if config.discard_rows and (state := read_state(model)).get("waiting"):
        replace_state(model, state, state | {"waiting": []})
    _settle(Bundle.open(model))
    if config.readmit_users or config.readmit_items:
        finish_erasures(model, config)
        readmit(model, config)
    # An erasure is a version of its own, so that no fault of the new rows can hold it up.
    unless_dropped = request_erasure(model, config)
    with minding_erasures(model):
        finish_erasures(model, config)
        dropped_rows = _add(model, config) if config.data or config.items or config.profiles else 0
        finish_erasures(model, config)  # another command may have recorded one meanwhile
    if config.keep:
        prune_versions(model, config.keep)
    prune_data(model)
    if config.version and read_state(model).get("waiting"):
        say(
            "the next update takes up the rows of the later versions again, unless you give discard_rows=true"
        )
    if unless_dropped and not dropped_rows:
        raise unless_dropped


def _settle(bundle: Bundle) -> None:
    """Give the RUN its own copy of the data, and log an update that was killed before it could."""
    if run_of(bundle.folder):
        with suppress(DistRecError):  # only a command that needs the data must miss it
            data_of(bundle)
    if "time" in (record := bundle.manifest.get("update", {})):
        log_update(bundle.folder, record)


def _go_back(model: Location, name: str) -> None:
    """The rows of the versions that are left behind wait for the next update."""
    state = read_state(model)
    wanted = kept_version_named(model, state, name)
    kept = state["versions"]
    left = kept[kept.index(wanted) + 1 : kept.index(state["current"]) + 1]
    if not Erasures.of(model).requests:
        require_recorded_erasures(model, f"version={name}", among=left)
    waiting = {*state.get("waiting", []), *(name for version in left for name in changes_of(model, version))}
    waiting -= {name for version in kept[: kept.index(wanted) + 1] for name in changes_of(model, version)}
    replace_state(model, state, state | {"current": wanted, "waiting": sorted(waiting)})


def _add(model: Location, config: UpdateConfig) -> int:
    """Return the number of new rows that were dropped as those of erased users or items."""
    if Bundle.open(model).kind == "reviews":
        return take_turn(model, config, update_rows)
    take_turn(model, config, lambda turn: carry_articles(turn, turn.waiting))
    take_turn(model, config, update_articles)
    return 0
