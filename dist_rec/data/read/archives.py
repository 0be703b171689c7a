"""Zip files and workbooks, which are read as folders: `shop.zip/orders.csv`, `shop.xlsx/Orders`."""

import csv
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs

from dist_rec.core.errors import DistRecError, first_line
from dist_rec.data.read.found import Found, stored_files
from dist_rec.storage.manifest import digest
from dist_rec.storage.storage import Location
from dist_rec.storage.temporary import temporary_folder

ARCHIVE_SUFFIX = r"(?i:\.(?:zip|xlsx|xlsm|xlsb|xls|ods))"
_BEGINNINGS = b"PK", b"\xd0\xcf"  # many an `.xls` is only text under that name
_DOCUMENT = re.compile(
    r"(.*/)?((readme|licen[cs]e|copying)[^/]*|.*\.(md|pdf|html?|docx|png|jpe?g))", re.IGNORECASE
)
_TABLE_LOG = re.compile(r"(^|/)(_delta_log|\.hoodie)/|\.metadata\.json$")
_EXACT_BELOW = 1e15  # a spreadsheet keeps 15 digits


@dataclass(frozen=True, kw_only=True)
class Member(Found):
    """A file in a zip file, or a sheet of a workbook."""

    archive: Location
    entry: str  # its name there
    size: int
    written_ns: int
    checksum: int | None = None  # a sheet has none

    @property
    def is_sheet(self) -> bool:
        return self.checksum is None

    @property
    def is_stored_alone(self) -> bool:
        return False

    def exists(self) -> bool:
        return self.archive.exists()

    def info(self) -> pafs.FileInfo:
        return pafs.FileInfo(self.uri, pafs.FileType.File, mtime_ns=self.written_ns, size=self.size)

    def stamp(self) -> tuple[str, int, int]:
        return self.uri, self.archive.info().size if self.checksum is None else self.checksum, self.written_ns

    def digest(self) -> str:
        return digest([self.archive.digest(), self.entry] if self.is_sheet else [self.checksum, self.size])

    def stored_in(self) -> list[Location]:
        return stored_files(self.archive)

    @contextmanager
    def on_disk(self) -> Iterator[str]:
        with temporary_folder() as scratch:
            unpack(self.archive, {self: (copy := Path(scratch) / Path(self.entry).name)})
            yield str(copy)

    @contextmanager
    def reading(self) -> Iterator[pa.NativeFile]:
        with self.on_disk() as path, Location(path).reading() as stream:
            yield stream


def is_sheet(file: Location) -> bool:
    return isinstance(file, Member) and file.is_sheet


def is_archive(file: Location) -> bool:
    if not re.search(f"{ARCHIVE_SUFFIX}$", _name(file)) or file.is_folder():
        return False
    with file.reading() as stream:
        return stream.read(2) in _BEGINNINGS


def members(archive: Location, named: str = "") -> list[Member]:
    """Return what an archive holds, in order. Documents and hidden sheets count only if `named`."""
    written_ns = archive.info().mtime_ns
    below = archive.below if isinstance(archive, Found) else ""
    entries: list[tuple[str, int, int | None]]
    with _opened(archive) as opened:
        if isinstance(opened, zipfile.ZipFile):
            if any(map(_TABLE_LOG.search, opened.namelist())):
                raise ValueError("it holds a Delta, Iceberg or Hudi table; unpack it first")
            entries = [
                (one.filename, one.file_size, one.CRC)
                for one in opened.infolist()
                if not one.is_dir() and (one.filename == named or not _DOCUMENT.fullmatch(one.filename))
            ]
        else:
            entries = [(name, 0, None) for name in _sheet_names(opened, named)]
    return [
        Member(
            f"{archive}/{name}",
            f"{below}/{name}",
            archive=archive,
            entry=name,
            size=size,
            written_ns=written_ns,
            checksum=checksum,
        )
        for name, size, checksum in sorted(entries)
    ]


def unpack(archive: Location, targets: Mapping[Member, Path]) -> None:
    """Write each member to its local path. A sheet becomes CSV."""
    with _opened(archive) as opened:
        for member, target in targets.items():
            target.parent.mkdir(exist_ok=True)
            if member.is_sheet:
                _write_sheet(opened, member, target)
            else:
                with opened.open(member.entry) as packed, target.open("wb") as out:
                    shutil.copyfileobj(packed, out)


@contextmanager
def _opened(archive: Location) -> Iterator[Any]:
    from python_calamine import CalamineError, CalamineWorkbook

    is_zip = _name(archive).lower().endswith(".zip")
    try:
        with (
            archive.reading() as stream,
            zipfile.ZipFile(stream) if is_zip else CalamineWorkbook.from_filelike(stream) as opened,
        ):
            yield opened
    except (zipfile.BadZipFile, zlib.error, RuntimeError, CalamineError) as error:  # RuntimeError: encrypted
        kind = "zip file" if is_zip else "workbook"
        raise DistRecError(f"cannot read the {kind} {archive}: {first_line(error)}") from error


def _sheet_names(workbook: Any, named: str) -> list[str]:
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    return [
        sheet.name
        for sheet in workbook.sheets_metadata
        if sheet.typ == SheetTypeEnum.WorkSheet
        and (sheet.visible == SheetVisibleEnum.Visible or sheet.name == named)
    ]


def _write_sheet(workbook: Any, member: Member, target: Path) -> None:
    """A cell that is merged down over several rows, such as an order's customer, belongs to each of them."""
    knows_merges = not _name(member.archive).lower().endswith(".ods")
    sheet = workbook.get_sheet_by_name(member.entry, load_merged_cells=knows_merges)
    rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if knows_merges else []:
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row):
                row[left] = rows[top][left]
    top, left = sheet.start or (0, 0)
    with target.open("w", encoding="utf-8", newline="") as out:
        csv.writer(out, lineterminator="\n").writerows(map(_as_text, row[left:]) for row in rows[top:])


def _name(file: Location) -> str:
    return file.entry if isinstance(file, Member) else file.name


def _as_text(value: Any) -> str:
    """Every number of a sheet is a float. One with more digits than a sheet keeps is written as rounded."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{value:.15g}" if abs(value) < _EXACT_BELOW else f"{value:.14E}"
    if isinstance(value, timedelta):
        return _as_text(value.total_seconds())
    return value.isoformat() if isinstance(value, date) else str(value)
