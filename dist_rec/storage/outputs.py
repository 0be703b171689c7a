"""Recognising what dist_rec wrote, so that it may be replaced and is never read as data."""

import hashlib
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pyarrow.parquet as pq

from dist_rec.core.errors import DistRecError, Interrupted
from dist_rec.storage.manifest import UNFINISHED, output_kind
from dist_rec.storage.storage import REQUESTS_AT_ONCE, Location, storage_root

EXPORT_MARK = {b"dist_rec": b"export"}  # in a Parquet file's footer
_REPORT_MARK = b"dist_rec.report.__main__"
# The ids, the rank and the score, exactly as we write them; then any columns of the catalogue.
_CSV_HEADER = re.compile(rb'("\w+_id",){2,3}"rank","score"(,".*")?$')
_JSON_LINE = re.compile(rb'\{("\w+_id":(null|"([^"\\]|\\.)*"),){2,3}"rank":\d+,"score":')
# How the file of `evaluate` begins: a split, then its first metric with an interval.
_EVALUATION = re.compile(rb'\{\s*"(valid|test|judgments)":\s*\{\s*"[\w@]+":\s*\{\s*"mean":[^,]+,\s*"ci95":')
_CACHES = ("sentences", "tables", "downloads")  # the folders of the storage root that have no manifests
_HEAD_BYTES = 2**14
_END_BYTES = 2**20


def is_export(file: Location) -> bool:
    """Whether `export` wrote this file, and so may replace it.

    CSV and JSON lines have no place for a mark, and other tools write the same columns. So such a file
    counts only if the receipt beside it has its fingerprint.
    """
    if _suffix(file) == "parquet":
        return _holds_lists(file)
    receipt = _receipt(file)
    return receipt.exists() and _fingerprint(file) in receipt.read_bytes().split()


def write_receipt(result: Location, out: Location) -> None:
    """Call this before `result` replaces the export `out`. After a kill, either file is then recognised."""
    if _suffix(out) != "parquet":
        fingerprints = {_fingerprint(file) for file in (result, out) if file.exists()}
        _receipt(out).write_bytes(b"\n".join(sorted(fingerprints)))


def is_evaluation(file: Location) -> bool:
    """Whether `evaluate` wrote this file."""
    with file.reading() as stream:
        return _EVALUATION.match(stream.read(_HEAD_BYTES)) is not None


def _receipt(file: Location) -> Location:
    return file.parent / f".{file.name}.dist_rec"


def _fingerprint(file: Location) -> bytes:
    """Only the size and the ends of a file count, since an export may be many gigabytes on a store."""
    with file.reading() as stream:
        size = stream.size()
        length = min(size, _END_BYTES)
        ends = stream.read_at(length, 0) + stream.read_at(length, size - length)
    return f"{size}:{hashlib.sha256(ends).hexdigest()}".encode()


def _holds_lists(file: Location) -> bool:
    """Whether a Parquet, CSV or JSON lines file looks like an export, wherever it has been moved."""
    suffix = _suffix(file)
    with file.reading() as stream:
        if suffix == "parquet":
            return EXPORT_MARK.items() <= (pq.read_metadata(stream).metadata or {}).items()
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
        if not file.is_stored_alone:
            return False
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
            return _holds_lists(file)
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
