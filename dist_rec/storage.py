"""Files on a local disk or an object store, through pyarrow's filesystems."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq

from dist_rec.errors import DistRecError, first_line

# The leading underscore makes Parquet readers pass it over in a folder of shards.
MANIFEST = "_manifest.json"


@cache
def _filesystem(root: str) -> tuple[pafs.FileSystem, str]:
    try:
        return pafs.FileSystem.from_uri(root)
    except (pa.ArrowException, OSError) as error:
        raise DistRecError(f"cannot open {root}: {first_line(error)}") from error


@dataclass(frozen=True)
class Location:
    """An absolute local path or an object-store URL. It is safe to send to another process."""

    uri: str

    @classmethod
    def of(cls, text: "str | os.PathLike[str]") -> "Location":
        text = os.fspath(text).removeprefix("file://")
        return cls(text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text)))

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.uri}/{name}")

    def __str__(self) -> str:
        return self.uri

    @property
    def is_local(self) -> bool:
        return "://" not in self.uri

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(self.uri.rpartition("/")[0] or "/")

    def _resolve(self) -> tuple[pafs.FileSystem, str]:
        if self.is_local:
            return pafs.LocalFileSystem(), self.uri
        scheme, _, rest = self.uri.partition("://")
        bucket, _, key = rest.partition("/")
        filesystem, root = _filesystem(f"{scheme}://{bucket}")
        return filesystem, f"{root}/{key}".rstrip("/")

    def info(self) -> pafs.FileInfo:
        filesystem, path = self._resolve()
        return filesystem.get_file_info(path)

    def exists(self) -> bool:
        return self.info().type != pafs.FileType.NotFound

    def is_folder(self) -> bool:
        return self.info().type == pafs.FileType.Directory

    def children(self) -> list["Location"]:
        filesystem, path = self._resolve()
        found = filesystem.get_file_info(pafs.FileSelector(path, allow_not_found=True))
        return [self / name for name in sorted(info.base_name for info in found)]

    def files(self) -> list["Location"]:
        """Every file below this folder."""
        filesystem, path = self._resolve()
        found = filesystem.get_file_info(pafs.FileSelector(path, allow_not_found=True, recursive=True))
        return [self / name for name in sorted(i.path[len(path) :].lstrip("/") for i in found if i.is_file)]

    def delete(self) -> None:
        filesystem, path = self._resolve()
        if self.is_folder():
            (self / MANIFEST).delete()  # first, so that a half-deleted folder never counts as written
            filesystem.delete_dir(path)
        elif self.exists():
            filesystem.delete_file(path)

    @contextmanager
    def reading(self) -> Iterator[pa.NativeFile]:
        """Open the file. A failure to read or parse it inside the block is reported with its name."""
        filesystem, path = self._resolve()
        try:
            with filesystem.open_input_file(path) as stream:
                yield stream
        except FileNotFoundError as error:
            raise DistRecError(f"{self}: no such file") from error
        except (OSError, EOFError, ValueError, pa.ArrowException) as error:
            raise DistRecError(f"cannot read {self}: {first_line(error)}") from error

    @contextmanager
    def writing(self) -> Iterator[pa.NativeFile]:
        """Write the file. It appears whole when the block ends, or not at all."""
        filesystem, path = self._resolve()
        partial = self.parent / f".{self.name}.{uuid.uuid4().hex[:8]}.partial"
        try:
            if self.is_local:
                os.makedirs(self.parent.uri, exist_ok=True)
            try:
                with filesystem.open_output_stream(partial._resolve()[1], compression=None) as stream:
                    yield stream
                filesystem.move(partial._resolve()[1], path)
            finally:
                partial.delete()
        except OSError as error:
            raise DistRecError(f"cannot write {self}: {error.strerror or first_line(error)}") from error

    def read_bytes(self) -> bytes:
        with self.reading() as stream:
            return stream.read()

    def write_bytes(self, content: bytes) -> None:
        with self.writing() as stream:
            stream.write(content)

    def read_json(self) -> Any:
        with self.reading() as stream:
            return json.loads(stream.read())

    def write_json(self, content: Any) -> None:
        self.write_bytes(json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")

    def read_table(self, columns: list[str] | None = None) -> pa.Table:
        with self.reading() as stream:
            return pq.ParquetFile(stream, page_checksum_verification=True).read(columns)

    def write_table(self, table: pa.Table, row_group_size: int | None = None) -> None:
        with self.writing() as stream:
            pq.write_table(table, stream, row_group_size, compression="zstd", write_page_checksum=True)

    def copy_to(self, target: "Location") -> None:
        with self.reading() as source, target.writing() as sink:
            sink.upload(source)

    def copy_folder_to(self, target: "Location") -> None:
        """Copy a folder's files, manifests last."""
        for file in sorted(self.files(), key=lambda file: file.name == MANIFEST):
            file.copy_to(Location(target.uri + file.uri.removeprefix(self.uri)))

    def staging(self, tag: str = "") -> "Location":
        """A hidden sibling in which to build this folder before `replace_with`."""
        return self.parent / f".{self.name}{tag}.partial"

    def replace_with(self, staged: "Location") -> None:
        """Put a finished folder in this one's place."""
        if self.is_local:
            old = staged.parent / f"{staged.name}.old"
            old.delete()
            if self.exists():
                os.rename(os.path.realpath(self.uri), old.uri)
            os.rename(staged.uri, os.path.realpath(self.uri))
            old.delete()
        else:
            self.delete()
            staged.copy_folder_to(self)
            staged.delete()

    @contextmanager
    def building(self) -> Iterator["Location"]:
        """Yield an empty folder that replaces this one if the block succeeds."""
        staged = self.staging(f".{uuid.uuid4().hex[:8]}")
        try:
            yield staged
            self.replace_with(staged)
        finally:
            staged.delete()


def storage_root() -> Location:
    """Where caches go, and results that were given no `out=`."""
    data_home = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share"
    return Location.of(os.environ.get("DIST_REC_STORAGE") or Path(data_home) / "dist_rec")


def lasting(text: str) -> Location:
    """Resolve an `out=` or `run=`.

    A `--working-dir` job runs in a copy that Ray deletes, so there a relative path counts from the
    storage root.
    """
    if "working_dir_files" in Path.cwd().parts and "://" not in text and not text.startswith(("/", "~")):
        return storage_root() / os.path.normpath(text)
    return Location.of(text)
