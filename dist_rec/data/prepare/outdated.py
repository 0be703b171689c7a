"""Finding data that raw files no longer prepare to, for the runs and models that were trained on it."""

from contextlib import suppress
from dataclasses import asdict, replace
from itertools import chain

from dist_rec.core.errors import DistRecError
from dist_rec.data.prepare.sources import RECIPE, Source
from dist_rec.data.prepared import Prepared
from dist_rec.data.text.encoder_pins import split_pin
from dist_rec.storage.manifest import read_manifest
from dist_rec.storage.storage import MANIFEST, storage_root


def outdated_entry(source: Source, fingerprint: str) -> Prepared | None:
    """Return the cache's data with this fingerprint, if another recipe made it of these same files."""
    for folder in (storage_root() / "prepared").children():
        with suppress(DistRecError, KeyError, TypeError):  # an entry may be unfinished or damaged
            data = Prepared(folder, read_manifest(folder, "prepared"))
            is_outdated = data.fingerprint == fingerprint and data.manifest["recipe"] != RECIPE
            if is_outdated and _has_options_of(data, source) and _has_files_of(data, source):
                return Prepared.open(folder)
    return None


def _has_options_of(data: Prepared, source: Source) -> bool:
    """Data also records the threshold and the format of times that it chose, and the pin of its encoder."""
    options = source.options
    if options.positive_above is None:
        options = replace(options, positive_above=data.options["positive_above"])
    if options.date_format is None:
        options = replace(options, date_format=data.options["date_format"])
    if options.encoder and split_pin(options.encoder)[0] == data.options["encoder"]:
        options = replace(options, encoder=data.options["encoder"])
    return all(data.options.get(key, value) == value for key, value in asdict(options).items())


def _has_files_of(data: Prepared, source: Source) -> bool:
    """Whether the source has the same name, and none of its files has changed since it was prepared."""
    prepared_at = (data.folder / MANIFEST).info().mtime_ns
    files = chain(*source.tables.values(), source.catalogue)
    is_same_source = data.manifest["source"] == source.name and data.kind == source.kind
    return is_same_source and all(file.info().mtime_ns <= prepared_at for file in files)
