"""Finding the prepared data of a saved model, which holds no review text itself."""

from dataclasses import replace

from dist_rec.config import PrepareConfig
from dist_rec.core.errors import DistRecError
from dist_rec.data.prepare.outdated import outdated_entry
from dist_rec.data.prepare.sources import Source, locate, prepare
from dist_rec.data.prepared import Prepared
from dist_rec.models.bundle import Bundle
from dist_rec.storage.manifest import holds
from dist_rec.storage.migrate.manifests import is_current_fingerprint
from dist_rec.storage.storage import Location

_COMPARED_COLUMNS = {
    "items": ["item_id", "train_positives", "all_positives"],
    "vocabulary": ["word", "documents"],
}


def training_data(bundle: Bundle, path: str | None) -> Prepared:
    """Return the model's own data, or that at `path`.

    If `prepare` cannot give that fingerprint any more, the raw files or data that is alike will do.
    """
    folder = Location.of(path) if path else bundle.prepared
    fingerprint = bundle.data["fingerprint"]
    is_outdated = not is_current_fingerprint(fingerprint)
    if holds(folder, "prepared"):
        data = Prepared.open(folder)
    elif path and is_outdated:
        data = _from_raw_files(bundle, path)
    else:
        raise DistRecError(
            f"the reviews are read from the prepared data, and {folder} is not that; give data="
        )
    if data.fingerprint == fingerprint or (is_outdated and _is_alike(data, bundle)):
        return data
    advice = "; give data= its raw files, or what they were prepared to then" if is_outdated else ""
    raise DistRecError(f"{folder} is not the data that this model was trained on{advice}")


def _from_raw_files(bundle: Bundle, path: str) -> Prepared:
    config = PrepareConfig(data=path, **bundle.options)
    source = locate(config, bundle.kind)
    if isinstance(source, Source) and (entry := outdated_entry(source, bundle.data["fingerprint"])):
        return entry
    if config.split_by == "auto" and not bundle.data["test_rows_are_later"]:
        source = locate(replace(config, split_by="paper"), bundle.kind)
    return prepare(source)


def _is_alike(data: Prepared, bundle: Bundle) -> bool:
    """Whether newer data has the model's settings, sizes, numbering and counts. Those show the split."""
    if not is_current_fingerprint(data.fingerprint) or data.kind != bundle.kind or data.sizes != bundle.sizes:
        return False
    if any(data.options[key] != value for key, value in bundle.options.items() if key != "split_by"):
        return False
    return all(
        data.table(name, columns).equals(bundle.table(name, columns))
        for name, columns in _COMPARED_COLUMNS.items()
    )
