"""Which files a path stands for."""

import glob
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import unquote

from dist_rec.core.errors import DistRecError
from dist_rec.storage.storage import Location, note_inputs, resolve_output

_HIDDEN = re.compile("/[._]")  # _SUCCESS, .crc, .DS_Store and the like
_SPLITS = {"train": "train", "test": "test", **dict.fromkeys(["valid", "val", "validation", "dev"], "valid")}
_HIVE_FOLDER = re.compile(r"/([^/=]+)=([^/]*)(?=/)")
_REQUESTS_AT_ONCE = 16  # to an object store
_GROUP_BYTES = 2**26  # of files, which may be compressed


@dataclass(frozen=True)
class Found(Location):
    below: str = ""  # its path from the folder that the user named; what is above that means nothing


def find_files(source: Location) -> list[Location]:
    """The files that a path, folder or glob stands for, in a fixed order. They count as inputs."""
    files = matching_files(source)
    note_inputs(files)
    return files


def matching_files(source: Location) -> list[Location]:
    """`find_files`, for files whose content is not copied into any output."""
    if source.exists():
        if not source.is_folder():
            return [source]
        root, files = source, source.files()
    elif not glob.has_magic(source.uri):
        raise DistRecError(f"{source}: no such file or folder")
    else:
        root = Location(re.split(r"[*?\[]", source.uri)[0]).parent
        if source.is_local:
            matches = map(Location, glob.glob(source.uri, recursive=True))
            files = [file for match in matches for file in (match.files() if match.is_folder() else [match])]
        else:
            files = [
                f for f in root.files() if any(fnmatchcase(f.uri, f"{source}{end}") for end in ("", "/*"))
            ]
    found = (Found(uri, uri.removeprefix(root.uri)) for uri in sorted({file.uri for file in files}))
    if not (visible := [file for file in found if not _HIDDEN.search(file.below)]):
        raise DistRecError(f"{source}: no files found")
    return list(visible)


def find_inputs(path: str, out: str | None) -> list[Location]:
    """`find_files`, without what an earlier call of the same command wrote to an `out` among them."""
    files = find_files(Location.of(path))
    others = [file for file in files if not (out and f"{file}/".startswith(f"{resolve_output(out)}/"))]
    return others or files


def path_below(file: Location) -> str:
    return file.below if isinstance(file, Found) else f"/{file.name}"


def files_beside(file: Location) -> list[Location]:
    """The files of the folder that the user named, if `file` was found in one."""
    return find_files(Location(file.uri.removesuffix(file.below))) if isinstance(file, Found) else [file]


def file_groups(files: Sequence[Location]) -> list[list[Location]]:
    """The files that are read together. A group ends with the file that makes it large."""
    groups: list[list[Location]] = []
    size = _GROUP_BYTES
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        is_local = all(file.is_local for file in files)
        infos = list(map(Location.info, files) if is_local else threads.map(Location.info, files))
    for file, info in zip(files, infos, strict=True):
        if size >= _GROUP_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(file)
        size += info.size
    return groups


def hive_values(file: Location) -> dict[str, str]:
    """What the `key=value` folders on a file's path say."""
    return {key: unquote(value) for key, value in _HIVE_FOLDER.findall(path_below(file))}


def split_name(file: Location) -> str | None:
    """The split that a file's path names, as `ml.train.inter` and `test/part-0.csv` do."""
    named = {_SPLITS[word] for word in re.findall("[a-z]+", path_below(file).lower()) if word in _SPLITS}
    return named.pop() if len(named) == 1 else None


def table_name(file: Location) -> str:
    """What a file's name says it holds: `validation.csv.gz` is `valid`."""
    stem = file.name.partition(".")[0].lower()
    return _SPLITS.get(stem, stem)


def article_tables(folder: Location, kind: str | None = None) -> dict[str, list[Location]]:
    """The files of each table in an article folder; empty if it is not one.

    `kind` is what the model needs, if there is one. A shop's download may hold an `articles.*` too.
    """
    tables: dict[str, list[Location]] = {}
    for child in folder.children() if folder.is_folder() else []:
        if (name := table_name(child)) in ("articles", "feedback", "train", "valid", "test"):
            tables.setdefault(name, []).extend(find_files(child))
    if "articles" in tables and "train" not in tables and kind != "articles":
        known = {file.uri for files in tables.values() for file in files}
        if others := [file for file in find_files(folder) if file.uri not in known]:
            largest = max(others, key=lambda file: file.info().size)
            raise DistRecError(
                f"{folder} has articles but no train.* file of query_id, article_id and label; "
                f"to recommend items to users, give the file of their rows, such as data={largest}"
            )
    return tables if "articles" in tables else {}
