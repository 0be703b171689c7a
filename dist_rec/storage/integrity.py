"""Whether a folder of Parquet files is still what was written."""

from dist_rec.core.errors import DistRecError, Interrupted
from dist_rec.storage.schemas import PreparedManifest
from dist_rec.storage.storage import MANIFEST, Location, parquet_with

_ALWAYS_READ_BYTES = 2**24


def find_damage(folder: Location, manifest: PreparedManifest) -> str | None:
    """What is wrong with the files that the manifest lists, or None.

    One listing shows their sizes. Checksums are verified only in a small folder, and in the files that
    were modified after the manifest, since reading a large folder would cost much of what its cache saves.
    """
    found = folder.listing()
    listed = manifest["files"]
    if MANIFEST not in found:
        return "its manifest is missing"
    for name, size in listed.items():
        if name not in found:
            return f"{name} is missing"
        if found[name].size != size:
            return f"{name} has {found[name].size:,} bytes, not {size:,}"
    is_small = sum(listed.values()) <= _ALWAYS_READ_BYTES
    for name in listed:
        suspect = is_small or found[name].mtime_ns > found[MANIFEST].mtime_ns
        if suspect and name.endswith(".parquet") and not _is_readable(folder / name):
            return f"{name} cannot be read"
    return None


def _is_readable(file: Location) -> bool:
    try:
        with file.reading() as stream:
            parquet = parquet_with(stream, None)
            for group in range(parquet.num_row_groups):
                parquet.read_row_group(group)
    except Interrupted:  # the store failed, which says nothing of the file
        raise
    except DistRecError:
        return False
    return True
