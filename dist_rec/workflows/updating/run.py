"""`update` from start to end."""

from functools import partial

from dist_rec.config import UpdateConfig
from dist_rec.data.read.files import find_files
from dist_rec.errors import DistRecError
from dist_rec.io.locks import lock_output
from dist_rec.io.manifest import holds
from dist_rec.io.storage import Location
from dist_rec.serving.bundle import Bundle
from dist_rec.serving.opening import find_run
from dist_rec.workflows.hardware import run_once
from dist_rec.workflows.observers import console_observer
from dist_rec.workflows.updating.articles import add_articles


def update(config: UpdateConfig) -> Bundle:
    """Returns the version that the model serves afterwards."""
    folder = Bundle.open(find_run(config.run)).folder
    if folder.parent.name == "versions":
        raise DistRecError(f"run={config.run} is one version, which never changes; give the model's folder")
    with lock_output(folder.parent if holds(folder.parent, "run") else folder):
        bundle = Bundle.open(folder)
        if bundle.kind != "articles" or not config.items:
            raise DistRecError("give a model of articles, and items=FILE with the articles to add")
        files = find_files(Location.of(config.items))
        with console_observer() as console:
            run_once(partial(add_articles, bundle, files, config), config, [folder, files[0]], console)
        return Bundle.open(folder)
