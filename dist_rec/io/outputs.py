"""Recognising what dist_rec wrote, so that it may be replaced and is never read as data."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pyarrow.parquet as pq

from dist_rec.errors import DistRecError, Interrupted
from dist_rec.io.manifest import UNFINISHED, output_kind
from dist_rec.io.storage import REQUESTS_AT_ONCE, Location, storage_root

EXPORT_MARK = {b"dist_rec": b"export"}  # in a Parquet file's metadata
_REPORT_MARK = b"dist_rec.report"
# The ids, the rank and the score, exactly as we write them; then any columns of the catalogue.
_CSV_HEADER = re.compile(rb'("\w+_id",){2,3}"rank","score"(,".*")?$')
_JSON_LINE = re.compile(rb'\{("\w+_id":(null|"([^"\\]|\\.)*"),){2,3}"rank":\d+,"score":')
# How the file of `evaluate` begins: a split, then its first metric with an interval.
_EVALUATION = re.compile(rb'\{\s*"(valid|test|judgments)":\s*\{\s*"[\w@]+":\s*\{\s*"mean":[^,]+,\s*"ci95":')
_CACHES = ("sentences", "tables", "downloads")  # the folders of the storage root that have no manifests
_HEAD_BYTES = 2**14


def is_export(file: Location) -> bool:
    """Whether a Parquet, CSV or JSON lines file holds the lists of `export`."""
    suffix = _suffix(file)
    with file.reading() as stream:
        if suffix == "parquet":
            return EXPORT_MARK.items() <= (pq.read_schema(stream).metadata or {}).items()
        line = stream.read(_HEAD_BYTES).partition(b"\n")[0]
        return (_CSV_HEADER if suffix == "csv" else _JSON_LINE).match(line) is not None


def outputs_among(files: Sequence[Location], source: Location) -> set[Location]:
    """Those of the files found under `source`, a folder or glob, that dist_rec wrote."""
    caches = {(storage_root() / name).uri for name in _CACHES}

    @cache
    def in_output_folder(folder: Location) -> bool:
        if f"{source}/".startswith(f"{folder.uri.rstrip('/')}/"):
            return False  # the user named this folder, or a path in it
        return folder.uri in caches or _is_output_folder(folder) or in_output_folder(folder.parent)

    def is_output(file: Location) -> bool:
        return file.uri != source.uri and (in_output_folder(file.parent) or _is_output_file(file))

    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        return {file for file, ours in zip(files, threads.map(is_output, files), strict=True) if ours}


def _is_output_folder(folder: Location) -> bool:
    try:
        return output_kind(folder) is not None or (folder / UNFINISHED).exists()
    except Interrupted:
        raise
    except DistRecError:  # another tool's manifest need not be JSON
        return False


def _is_output_file(file: Location) -> bool:
    suffix = _suffix(file)
    try:
        if suffix in ("parquet", "csv", "jsonl"):
            return is_export(file)
        if suffix not in ("json", "html"):
            return False
        with file.reading() as stream:
            head = stream.read(_HEAD_BYTES)
        return _REPORT_MARK in head[:100] or _EVALUATION.match(head) is not None
    except Interrupted:
        raise
    except DistRecError:  # the reader of the data says what is wrong with it
        return False


def _suffix(file: Location) -> str:
    return file.name.rpartition(".")[2].lower()
