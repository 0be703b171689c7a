"""`update` from start to end."""

from contextlib import suppress
from functools import partial

from dist_rec.config import UpdateConfig
from dist_rec.console import say
from dist_rec.data.read.files import find_files
from dist_rec.errors import DistRecError
from dist_rec.io.locks import lock_output
from dist_rec.io.manifest import read_manifest
from dist_rec.io.storage import Location
from dist_rec.io.versions import current_version_name, go_back, kept_versions, prune_versions
from dist_rec.serving.bundle import Bundle, model_folder, run_of
from dist_rec.serving.opening import find_run
from dist_rec.workflows.hardware import run_once
from dist_rec.workflows.observers import console_observer
from dist_rec.workflows.updating.articles import add_articles
from dist_rec.workflows.updating.rows import prune_data, update_rows

_FILES = ("data", "items", "remove_users", "remove_items")


def update(config: UpdateConfig) -> Bundle:
    """Returns the version that the model serves afterwards."""
    folder, given = model_folder(find_run(config.run)), [key for key in _FILES if getattr(config, key)]
    if folder.parent.name == "versions":
        raise DistRecError(f"run={config.run} is one version, which never changes; give the model's folder")
    if (given and config.version) or not (given or config.version or config.keep):
        raise DistRecError("give data=, items=, remove_users= or remove_items=; or else version= or keep=")
    with lock_output(run_of(folder) or folder):
        if config.version:
            _go_back(folder, config.version)
        elif given and (bundle := Bundle.open(folder)).kind == "reviews":
            update_rows(bundle, config)
        elif given:
            _update_articles(bundle, config, given)
        if config.keep:
            prune_versions(folder, config.keep)
            prune_data(folder)
        return Bundle.open(folder)


def _go_back(model: Location, name: str) -> None:
    go_back(model, name)
    kept = kept_versions(model)
    for later in kept[kept.index(current_version_name(model)) + 1 :]:
        with suppress(DistRecError):  # it may be gone back from because it is damaged
            if read_manifest(model / "versions" / later, "model").get("update", {}).get("removed_rows"):
                say(f"warning: the rows that version {later} removed are back; remove them again")


def _update_articles(bundle: Bundle, config: UpdateConfig, given: list[str]) -> None:
    if given != ["items"]:
        key = next(key for key in given if key != "items")
        raise DistRecError(
            f"{key}= is for models of reviews; a model of articles takes new ones as items=FILE"
        )
    if config.epochs or config.lr:
        say("warning: epochs= and lr= have no effect: articles are added without training")
    assert config.items
    files = find_files(Location.of(config.items))
    with console_observer() as console:
        run_once(partial(add_articles, bundle, files, config), config, [bundle.folder, files[0]], console)
