"""Formats that are not read, known by how they begin, so that none is mistaken for delimited text."""

import re
from pathlib import Path

HEAD_BYTES = 300
_BEGINNINGS = {
    "HTML": rb"\s*(?i:<!doctype html|<html|<table[ >]|<meta )",
    "XML": rb"\s*<(\?xml|!DOCTYPE|!--|rss[ >]|[\w:]+ xmlns|[\w:]+>\s*<)",
    "BibTeX": rb"(\s*%.*\n)*\s*@[A-Za-z]+\s*\{",
    "RIS": rb"\s*TY  - ",
    "MEDLINE": rb"\s*PMID- ",
    "an SQL dump": rb"\s*(-- (MySQL|MariaDB|phpMyAdmin)|--\s+-- PostgreSQL|CREATE TABLE |INSERT INTO |PGDMP)",
    "an SQLite database": rb"SQLite format \d\0",
    "a DuckDB database": rb"(?s:.{8})DUCK[^ -~]",
    "Avro": rb"Obj\x01",
    "ORC": rb"ORC[^ -~\t\r]",
    "Arrow or Feather": rb"ARROW1\0|\xff\xff\xff\xff",
    "HDF5": rb"\x89HDF",
    "a NumPy array": rb"\x93NUMPY",
    "a Python pickle": rb"\x80[\x02-\x05]",
    "a PDF document": rb"%PDF-",
    "a Git LFS pointer, not the file itself": rb"version https://git-lfs",
    "a zip file or a workbook under another name": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "gzip under a name that does not end in .gz": rb"\x1f\x8b",
    "a tar archive": rb"(?s:.{257})ustar[\0 ]",
    "a 7z archive": rb"7z\xbc\xaf",
    "a RAR archive": rb"Rar!\x1a",
    "compressed by bzip2": rb"BZh\d1AY",
    "compressed by xz": rb"\xfd7zXZ",
}
_ANY = re.compile(b"|".join(b"(?:%s)" % pattern for pattern in _BEGINNINGS.values()))
_SUFFIXES = {".xml": "XML", ".bib": "BibTeX", ".ris": "RIS", ".sql": "an SQL dump", ".tgz": "a tar archive"}
_SUFFIXES |= dict.fromkeys([".yaml", ".yml"], "YAML")


def refuse_other_format(name: str, head: bytes) -> None:
    head = head.removeprefix(b"\xef\xbb\xbf")
    found = _SUFFIXES.get(Path(name).suffix)
    if not found and _ANY.match(head):
        found = next(kind for kind, pattern in _BEGINNINGS.items() if re.match(pattern, head))
    if found:
        raise ValueError(
            f"it is {found}, which is not read; give CSV, JSON, Parquet, a workbook or a Delta table, "
            "plain or as .gz, .zst or .zip"
        )
