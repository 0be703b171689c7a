"""Which files a path stands for."""

import glob
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fnmatch import fnmatchcase
from urllib.parse import unquote

from dist_rec.core.errors import DistRecError
from dist_rec.data.read.archives import ARCHIVE_SUFFIX, Member, is_archive, members
from dist_rec.data.read.found import Found, stored_files
from dist_rec.data.read.lake_tables import with_tables
from dist_rec.data.read.row_groups import whole_file
from dist_rec.storage.storage import Location, note_inputs, resolve_output

# _SUCCESS, .crc, .DS_Store, __MACOSX, the lock of an open workbook, and what Windows leaves in a folder.
_HIDDEN = re.compile(r"/([._]|~\$|Thumbs\.db$|desktop\.ini$)")
_MOST_MEMBERS_LISTED = 20
_SPLITS = {"train": "train", "test": "test", **dict.fromkeys(["valid", "val", "validation", "dev"], "valid")}
_HIVE_FOLDER = re.compile(r"/([^/=]+)=([^/]*)(?=/)")
_REQUESTS_AT_ONCE = 16  # to an object store
_GROUP_BYTES = 2**23  # of files, which may be compressed


def find_files(source: Location) -> list[Location]:
    """The files that a path, folder or glob stands for, in a fixed order. They count as inputs."""
    files = matching_files(source)
    note_inputs({stored for file in files for stored in stored_files(file)})
    return files


def matching_files(source: Location) -> list[Location]:
    """`find_files`, for files whose content is not copied into any output."""
    if not source.exists():
        files = _named_members(source) or _globbed(source)
    elif source.is_folder():
        listed = source.files()
        files = _found(with_tables(listed, source, listed), source)
    else:
        files = with_tables([source], source.parent, [])
    if not (visible := _unpacked(files)):
        raise DistRecError(f"{source}: no files found")
    return visible


def _globbed(source: Location) -> list[Location]:
    if not glob.has_magic(source.uri):
        raise DistRecError(f"{source}: no such file or folder")
    root = Location(re.split(r"[*?\[]", source.uri)[0]).parent
    if source.is_local:
        listed = []
        matches = map(Location, glob.glob(source.uri, recursive=True))
        files = [file for match in matches for file in (match.files() if match.is_folder() else [match])]
    else:
        listed = root.files()
        files = [file for file in listed if _matches(file, source)]
    return _found(with_tables(list(dict.fromkeys(files)), root, listed), root)


def _matches(file: Location, pattern: Location) -> bool:
    return any(fnmatchcase(file.uri, f"{pattern}{end}") for end in ("", "/*"))


def _found(files: Sequence[Location], root: Location) -> list[Location]:
    found = (f if isinstance(f, Found) else Found(f.uri, f.uri.removeprefix(root.uri)) for f in files)
    return sorted((file for file in found if not _HIDDEN.search(file.below)), key=str)


def _named_members(source: Location) -> list[Location]:
    """What a path into an archive stands for, as `shop.xlsx/Orders` and `shop.zip/*.csv` are."""
    inside = re.fullmatch(f"(.*{ARCHIVE_SUFFIX})/(.+)", source.uri)
    if not inside or glob.has_magic(inside[1]):
        return []
    outer = Location(inside[1])
    archive = outer if outer.exists() else next(iter(_named_members(outer)), None)
    if archive is None or not is_archive(archive):
        return []
    held = _visible(members(archive, inside[2]), keeping=source)
    named = [one for one in held if one.uri == source.uri] or [one for one in held if _matches(one, source)]
    if not named:
        names = ", ".join(one.entry for one in held[:_MOST_MEMBERS_LISTED])
        raise DistRecError(f"{archive} has no {inside[2]}; it holds {names}")
    return list(named)


def _visible(held: Sequence[Member], keeping: Location | None = None) -> list[Member]:
    return [one for one in held if one.uri == str(keeping) or not _HIDDEN.search(f"/{one.entry}")]


def _unpacked(files: Sequence[Location]) -> list[Location]:
    """Put its members in place of each archive. An only member goes by the archive's name."""
    found: list[Location] = []
    for file in files:
        if not is_archive(file):
            found.append(file)
            continue
        held = _visible(members(file))
        if len(held) == 1 and "/" not in held[0].entry:
            held = [replace(held[0], uri=file.uri, below=file.below if isinstance(file, Found) else "")]
        found += _unpacked(held)
    return found


def find_inputs(path: str, out: str | None) -> list[Location]:
    """`find_files`, without what an earlier call of the same command wrote to an `out` among them."""
    files = find_files(Location.of(path))
    others = [file for file in files if not (out and f"{file}/".startswith(f"{resolve_output(out)}/"))]
    return others or files


def path_below(file: Location) -> str:
    file = whole_file(file)
    return file.below if isinstance(file, Found) else f"/{file.name}"


def files_beside(file: Location) -> list[Location]:
    """The files of the folder that the user named, if `file` was found in one."""
    file = whole_file(file)
    return find_files(Location(file.uri.removesuffix(file.below))) if isinstance(file, Found) else [file]


def file_groups(files: Sequence[Location]) -> list[list[Location]]:
    """The files that are read together. A group ends with the file that makes it large."""
    groups: list[list[Location]] = []
    size = _GROUP_BYTES
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        is_local = all(file.is_local for file in files)
        infos = list((map if is_local else threads.map)(lambda file: file.info(), files))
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
