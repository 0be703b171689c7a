"""Files on a local disk or an object store, through pyarrow's filesystems."""

import hashlib
import json
import os
import re
import socket
import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq

from dist_rec.core.credentials import take_secrets
from dist_rec.core.errors import DistRecError, Interrupted, first_line
from dist_rec.storage import readers
from dist_rec.storage.filesystems import bucket_filesystem, is_gcs
from dist_rec.storage.migrate.secrets import without_stored_keys
from dist_rec.storage.temporary import temporary_folder

# The leading underscore makes Parquet readers pass it over in a folder of shards.
MANIFEST = "_manifest.json"
_WORD_ID_COLUMNS = "tokens.list.element", "tokens.list.element.list.element"
REQUESTS_AT_ONCE = 16
_DAMAGE = re.compile("CRC checksum|thrift|decompression failed|Corrupt", re.IGNORECASE)
_DRAFT = re.compile(r"(.*/)?\.([^/]*\.)?[0-9a-f]{8}\.partial")
_MOST_COPIED_BYTES = 5 * 10**9  # S3 copies no more by itself; a larger file passes through this process


@dataclass(frozen=True)
class Location:
    """An absolute local path or an object-store URL, without a secret. Another process can use it."""

    uri: str

    @classmethod
    def of(cls, text: "str | os.PathLike[str]") -> "Location":
        [text] = take_secrets(os.fspath(text).removeprefix("file://"))
        return cls(text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text)))

    def __getstate__(self) -> tuple[dict[str, Any], readers.Limits]:
        """A worker that is told where to write learns with it who may read what it writes."""
        return vars(self), readers.current_limits()

    def __setstate__(self, state: tuple[dict[str, Any], readers.Limits]) -> None:
        vars(self).update(state[0])
        readers.narrow(state[1])

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.uri}/{name}")

    def __str__(self) -> str:
        return self.uri

    @property
    def is_local(self) -> bool:
        return "://" not in self.uri

    @property
    def is_stored_alone(self) -> bool:
        """Whether it is a file or folder of its own, as a member of an archive is not."""
        return True

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(self.uri.rpartition("/")[0] or "/")

    def resolve(self) -> tuple[pafs.FileSystem, str]:
        """The filesystem, and the path in it."""
        if self.is_local:
            return pafs.LocalFileSystem(), self.uri
        scheme, _, rest = self.uri.partition("://")
        bucket, _, key = rest.partition("/")
        filesystem, root = bucket_filesystem(f"{scheme}://{bucket}")
        return filesystem, f"{root}/{key}".rstrip("/")

    def info(self) -> pafs.FileInfo:
        filesystem, path = self.resolve()
        return filesystem.get_file_info(path)

    def exists(self) -> bool:
        return self.info().type != pafs.FileType.NotFound

    def is_folder(self) -> bool:
        return self.info().type == pafs.FileType.Directory

    def children(self) -> list["Location"]:
        filesystem, path = self.resolve()
        # On GCS, a shallow listing omits every folder that has no marker object.
        selector = pafs.FileSelector(path, allow_not_found=True, recursive=is_gcs(self.uri))
        below = (info.path[len(path) :].strip("/") for info in filesystem.get_file_info(selector))
        return [self / name for name in sorted({rest.partition("/")[0] for rest in below if rest})]

    def listing(self) -> dict[str, pafs.FileInfo]:
        """Every file below this folder, by its path from here, in order."""
        filesystem, path = self.resolve()
        found = filesystem.get_file_info(pafs.FileSelector(path, allow_not_found=True, recursive=True))
        named = {info.path[len(path) :].lstrip("/"): info for info in found if info.is_file}
        return {name: named[name] for name in sorted(named)}

    def files(self) -> list["Location"]:
        """Every file below this folder."""
        return [self / name for name in self.listing()]

    def sizes(self) -> dict[str, int]:
        return {name: info.size for name, info in self.listing().items()}

    def delete_drafts(self) -> None:
        """Remove the half-written files of killed commands. Hidden folders belong to other commands."""
        for name in self.listing():
            if is_draft(name) and "/." not in f"/{os.path.dirname(name)}":
                (self / name).delete()

    def delete(self) -> None:
        """Remove a file or a whole folder, if it is there."""
        filesystem, path = self.resolve()
        kind = self.info().type
        # Another command may get there first. And GCS, having emptied a folder, fails to find its marker.
        try:
            if kind == pafs.FileType.Directory:
                (self / MANIFEST).delete()  # first, so that a half-deleted folder never counts as written
                filesystem.delete_dir(path)
            elif kind != pafs.FileType.NotFound:
                filesystem.delete_file(path)
        except FileNotFoundError:
            pass
        except OSError:  # which is all that GCS says of a folder that has gone
            if self.exists():
                raise

    @contextmanager
    def reading(self) -> Iterator[pa.NativeFile]:
        """Open the file. A failure to read or parse it inside the block is reported with its name."""
        filesystem, path = self.resolve()
        try:
            with filesystem.open_input_file(path) as stream:
                yield stream
        except FileNotFoundError as error:
            raise DistRecError(f"{self}: no such file") from error
        except MemoryError:  # Arrow's is an ArrowException too, and no fault of the file
            raise
        except (OSError, EOFError, ValueError, pa.ArrowException) as error:
            # pyarrow raises OSError for a failed request, and for a Parquet page that is damaged.
            store_failed = isinstance(error, OSError) and not (self.is_local or _DAMAGE.search(str(error)))
            kind = Interrupted if store_failed else DistRecError
            raise kind(f"cannot read {self}: {first_line(error)}") from error

    @contextmanager
    def on_disk(self) -> Iterator[str]:
        """A local path of the file, for a library that takes nothing else."""
        if self.is_local:
            yield self.uri
            return
        with temporary_folder() as scratch:
            self.copy_to(copy := Location(scratch) / self.name)
            yield copy.uri

    @contextmanager
    def writing(self) -> Iterator[pa.NativeFile]:
        """Write the file. It appears whole when the block ends, or not at all."""
        with self._replacing() as draft:
            filesystem, path = draft.resolve()
            with filesystem.open_output_stream(path, compression=None) as stream:
                yield stream

    @contextmanager
    def writing_on_disk(self) -> Iterator[str]:
        """`writing`, for a library that takes only a local path."""
        if self.is_local:
            with self._replacing() as draft:
                yield draft.uri
            return
        with temporary_folder() as scratch:
            local = Location(scratch) / self.name
            yield local.uri
            local.copy_to(self)

    def _draft(self) -> "Location":
        return self.parent / f".{self.name}.{uuid.uuid4().hex[:8]}.partial"

    @contextmanager
    def _replacing(self) -> Iterator["Location"]:
        # An upload shows only once it is complete, and a rename copies. So a new object needs no draft.
        direct = not self.is_local and not self.exists()
        draft = self if direct else self._draft()
        try:
            try:
                if self.is_local:
                    os.makedirs(self.parent.uri, exist_ok=True)
                with readers.new_file(draft.uri) if self.is_local else nullcontext():
                    yield draft
                if not direct:
                    draft.move_to(self)
            except BaseException:
                draft.delete()
                raise
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else first_line(error)
            raise Interrupted(f"cannot write {self}: {cause}") from error

    def move_to(self, target: "Location") -> None:
        """Move a file within one filesystem."""
        if self.is_local:
            os.replace(self.uri, target.uri)
        else:
            self._copy_in_store(target)
            self.delete()

    def _copy_in_store(self, target: "Location") -> None:
        (filesystem, path), to = self.resolve(), target.resolve()[1]
        try:
            if (info := self.info()).type == pafs.FileType.NotFound:
                raise DistRecError(f"{self}: no such file")
            if info.size <= _MOST_COPIED_BYTES:
                filesystem.copy_file(path, to)
            else:
                pafs.copy_files(path, to, filesystem, filesystem, chunk_size=2**24)
        except OSError as error:
            raise Interrupted(f"cannot write {target}: {first_line(error)}") from error

    def read_bytes(self) -> bytes:
        with self.reading() as stream:
            return stream.read()

    def write_bytes(self, content: bytes) -> None:
        with self.writing() as stream:
            stream.write(content)

    def read_json(self) -> Any:
        with self.reading() as stream:
            return json.loads(without_stored_keys(stream.read()))

    def write_json(self, content: Any, indent: int | None = 2) -> None:
        self.write_bytes(json.dumps(content, indent=indent, allow_nan=False).encode() + b"\n")

    def read_table(self, columns: list[str] | None = None) -> pa.Table:
        with self.reading() as stream:
            return parquet_with(stream, columns).read(columns)

    def read_cached_table(self, columns: list[str] | None = None) -> pa.Table | None:
        """For a table that can be made again: None if it is missing or damaged."""
        with suppress(DistRecError):
            return self.read_table(columns)
        return None

    def write_table(self, table: pa.Table, row_group_size: int | None = None) -> None:
        # Nothing here filters by statistics, and dictionaries of texts or vectors only cost time.
        plain = {"use_dictionary": False, "write_statistics": False}
        codec = "none" if "vector" in table.column_names else "zstd"
        # Word ids have mostly zero high bytes, which pack faster and smaller side by side.
        split = dict.fromkeys(_WORD_ID_COLUMNS, "BYTE_STREAM_SPLIT")
        with self.writing() as stream:
            pq.write_table(
                table,
                stream,
                row_group_size,
                compression=codec,
                column_encoding=split,
                write_page_checksum=True,
                **plain,
            )

    def copy_to(self, target: "Location") -> None:
        if not self.is_local and self.resolve()[0] is target.resolve()[0]:
            self._copy_in_store(target)
            return
        with self.reading() as source, target.writing() as sink:
            while block := source.read_buffer(2**24):
                sink.write(block)

    def share_to(self, target: "Location") -> None:
        """Make the file appear as `target` too, by a hard link or by a copy inside the object store.

        It is copied across file systems, and if a new file would have other readers than it has.
        """
        if self.is_local and target.is_local:
            draft = target._draft()
            with suppress(OSError), ExitStack() as afterwards:
                os.makedirs(target.parent.uri, exist_ok=True)
                afterwards.callback(draft.delete)
                if readers.link_if_alike(self.uri, draft.uri):
                    draft.move_to(target)
                    return
        self.copy_to(target)

    def unshare_files(self) -> None:
        """Replace each hard link below this folder with a copy, which nothing outside can change."""
        for file in self.files() if self.is_local else ():
            if os.stat(file.uri).st_nlink > 1:
                file.copy_to(file)

    def copy_folder_to(self, target: "Location", share: bool = False) -> None:
        """Copy or share a folder's files, manifests last."""

        def copy(file: Location) -> None:
            transfer = file.share_to if share else file.copy_to
            transfer(Location(target.uri + file.uri.removeprefix(self.uri)))

        files = [file for file in self.files() if not is_draft(file.name)]
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
            for last in False, True:
                list(threads.map(copy, [file for file in files if (file.name == MANIFEST) == last]))

    def staging(self) -> "Location":
        """A hidden sibling in which to build this file or folder."""
        if self.parent.uri.endswith(":/"):
            raise DistRecError(f"{self} is a whole bucket; give a folder in it")
        return self.parent / f".{self.name}.partial"

    def digest(self) -> str:
        content = hashlib.sha256()
        with self.reading() as stream:
            while block := stream.read_buffer(2**24):
                content.update(block)
        return content.hexdigest()[:16]

    def stamp(self) -> tuple[str, int, int]:
        """Something that changes when the file does."""
        info = self.info()
        return self.uri, info.size, info.mtime_ns


def note_inputs(files: Iterable[Location]) -> None:
    """What this command writes from now on is no more readable than these files."""
    paths = [file.uri for file in files if file.is_local]
    readers.note_files(paths)
    # Public data is cached in a closed storage root too, so there only the files' own modes count.
    root = f"{storage_root()}/"
    readers.note_folders_above([path for path in paths if not path.startswith(root)])


def match_inputs(place: Location) -> None:
    """Make a local file, or a folder's files, as readable as if this command had written them now."""
    if not place.is_local:
        return
    for file in place.files() if place.is_folder() else [place]:
        with suppress(FileNotFoundError):
            readers.set_readers(file.uri)


def is_draft(path: str) -> bool:
    """Whether this names a file that is being written, or was when its process was killed."""
    return bool(_DRAFT.fullmatch(path))


def parquet_with(stream: pa.NativeFile, columns: Sequence[str] | None) -> pq.ParquetFile:
    """Left to itself, pyarrow passes over a column that the file lacks."""
    file = pq.ParquetFile(stream, page_checksum_verification=True)
    if missing := sorted(set(columns or ()).difference(file.schema_arrow.names)):
        raise ValueError(f"it has no column {missing[0]}")
    return file


def require_visible(place: Location) -> None:
    """For a worker, of something that the driver has. A node that joined late was not checked beforehand."""
    if not place.exists():
        raise not_shared(place, socket.gethostname())


def not_shared(place: Location, node: str) -> DistRecError:
    return DistRecError(
        f"the node {node} does not see {place}; on several nodes, data=, out= and DIST_REC_STORAGE "
        "must be on an object store or in a folder that every node mounts"
    )


def storage_root() -> Location:
    """Where caches go, and results that were given no `out=`."""
    data_home = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share"
    return Location.of(os.environ.get("DIST_REC_STORAGE") or Path(data_home) / "dist_rec")


def in_a_job() -> bool:
    """Whether `ray job submit` started this command."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def resolve_output(text: str) -> Location:
    """Resolve an `out=` or `run=`.

    In a Ray job a relative path counts from the storage root. The job's own folder is either a copy that
    Ray deletes, or on the head node's disk, which ends with the cluster and which no worker sees.
    """
    here = Location.of(text)
    if "://" in text or text.startswith(("/", "~")):
        return here
    in_a_copy = "working_dir_files" in Path.cwd().parts
    # An output that is already in the head's folder is the one that `run=` finds, so it is not forked.
    if in_a_copy or (in_a_job() and not (here / MANIFEST).exists()):
        return storage_root() / os.path.normpath(text)
    return here
