"""`prepare`, on the hardware that the command asked for."""

from collections.abc import Sequence
from dataclasses import replace

from dist_rec.commands.hardware import executor_for, on_a_cluster
from dist_rec.config import DeviceOptions
from dist_rec.core.errors import DistRecError
from dist_rec.data.prepare.sources import Source, is_prepared, prepare
from dist_rec.data.prepared import Prepared
from dist_rec.data.read.downloads import DATA_SETS, require_whole_download
from dist_rec.data.text.sentences import sentence_cache
from dist_rec.storage.storage import Location, storage_root


def prepare_on(
    options: DeviceOptions,
    source: Source | Prepared,
    out: Location | None = None,
    later: Sequence[Location] = (),
) -> Prepared:
    """`later` are what the command will write afterwards. They are checked now, before time is spent."""
    outputs = []
    if isinstance(source, Prepared):
        inputs = [source.folder]
    elif is_prepared(source, out or source.cached):
        inputs = [out or source.cached]
    else:
        if source.name in DATA_SETS and on_a_cluster():  # it was downloaded to the driver's own disk
            [file] = source.tables["reviews"]
            file.copy_to(shared := storage_root() / "downloads" / file.name)
            source = replace(source, tables={"reviews": [shared]})
        inputs = [files[0] for files in (*source.tables.values(), source.catalogue, source.profiles) if files]
        inputs += [Location(source.options.vectors)] if source.options.vectors.startswith("/") else []
        outputs = [out or source.cached, *([sentence_cache()] if source.options.encoder else [])]
    with executor_for(options, inputs, [*outputs, *later]) as executor:
        try:
            return prepare(source, out, executor)
        except DistRecError as error:
            if isinstance(source, Source) and source.name in DATA_SETS and "cannot read" in str(error):
                require_whole_download(source.name)
            raise
