"""Published files that go by a name. Each is downloaded once, from its publisher."""

import gzip
import hashlib
import os
import random
import re
import shutil
import zipfile
import zlib
from dataclasses import dataclass
from time import sleep
from urllib.parse import urlsplit

from dist_rec.core.console import Advance, progress, say
from dist_rec.core.credentials import split_login
from dist_rec.core.errors import DistRecError, first_line
from dist_rec.storage.readers import set_mode, usual_mode
from dist_rec.storage.storage import Location
from dist_rec.storage.temporary import temporary_folder

_AMAZON = "https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/reviews_{}_5.json.gz"
_GLOVE = "https://nlp.stanford.edu/data/glove.{}.zip"

# The 5-core files of 2014 (He and McAuley), as in the TAFA paper.
DATA_SETS = {
    "amazon_digital_music": _AMAZON.format("Digital_Music"),
    "amazon_grocery": _AMAZON.format("Grocery_and_Gourmet_Food"),
    "amazon_video_games": _AMAZON.format("Video_Games"),
    "amazon_cds": _AMAZON.format("CDs_and_Vinyl"),
}

VECTORS = {
    **{f"glove.6B.{dim}d": _GLOVE.format("6B") for dim in (50, 100, 200, 300)},
    **{f"glove.{size}.300d": _GLOVE.format(f"{size}.300d") for size in ("42B", "840B")},
}
# Stanford publishes none. These are the digests that several unrelated projects pin for its archives.
SHA256 = {
    "glove.6B.zip": "617afb2fe6cbd085c235baf7a465b96f4112bd7f7ccb2b2cbd649fed9cbcf2fb",
    "glove.42B.300d.zip": "03d5d7fa28e58762ace4b85fb71fe86a345ef0b5ff39f5390c14869da0fc1970",
    "glove.840B.300d.zip": "c06db255e65095393609f19a4cfca20bf3a71e20cc53e892aafa490347e3849f",
}

_ATTEMPTS = 6  # the pauses between them double from about a second
_LONGEST_PAUSE_SECONDS = 60
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


def data_file(name: str) -> Location:
    """The file that a name stands for; anything else is a path."""
    return _download(DATA_SETS[name]) if name in DATA_SETS else Location.of(name)


def vector_file(name: str) -> Location:
    if name not in VECTORS:
        return Location.of(name)
    text = _cache() / f"{name}.txt"
    if not text.exists():
        archive = _download(VECTORS[name])
        _require_pinned_content(archive)
        try:
            with temporary_folder(text.parent.uri) as scratch, zipfile.ZipFile(archive.uri) as files:
                shutil.move(files.extract(text.name, scratch), text.uri)
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError) as error:
            archive.delete()
            raise DistRecError(f"cannot unpack {archive}, so it was removed: {first_line(error)}") from error
    return text


def _require_pinned_content(archive: Location) -> None:
    with open(archive.uri, "rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if found != SHA256[archive.name]:
        archive.delete()
        raise DistRecError(
            f"{archive} is not the published file (its SHA-256 is {found}), so it was removed; run the "
            "command again, check DIST_REC_MIRROR, or give your own file as vectors=FILE"
        )


def require_whole_download(name: str) -> None:
    """For a data set that could not be read: a damaged download would otherwise stay in the cache."""
    file = data_file(name)
    try:
        with gzip.open(file.uri) as stream:
            while stream.read(2**24):
                pass
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        file.delete()
        raise DistRecError(f"{file} was damaged, so it was removed; run the command again") from error


def _cache() -> Location:
    import pooch

    return Location.of(os.environ.get("DIST_REC_DOWNLOADS") or pooch.os_cache("dist_rec"))


@dataclass
class _Bar:
    """What pooch expects of a progress bar."""

    advance: Advance
    total: int = 0
    done: int = 0

    def update(self, count: int) -> None:
        self.done += count
        self.advance("downloading (kB)", self.done // 1000, self.total // 1000)

    def reset(self) -> None:
        self.done = 0

    def close(self) -> None: ...


def _download(url: str) -> Location:
    """A file is kept only if it arrives whole."""
    import pooch

    file = _cache() / url.rpartition("/")[2]
    login = None
    query = ""
    if mirror := os.environ.get("DIST_REC_MIRROR"):
        mirror, login = split_login(mirror)
        query = urlsplit(mirror).query  # it may be a signature, under any name
        url = f"{mirror.partition('?')[0].rstrip('/')}/{file.name}"
    if not file.exists():
        say(f"downloading {url} to {file.parent}")
        pooch.get_logger().setLevel("WARNING")
        for attempt in range(_ATTEMPTS):
            try:
                _fetch(url, file, login, query)
                break
            except OSError as error:
                cause = re.sub(r"\?\S+", "", first_line(error))[:200]
                if attempt == _ATTEMPTS - 1 or (pause := _pause_after(error, attempt)) is None:
                    raise DistRecError(f"cannot download {url}: {cause}") from None
                say(f"trying again in {pause:.0f} s after: {cause}")
                sleep(pause)
    # pooch makes its files private, which would make all that is trained on this public data private.
    set_mode(file.uri, usual_mode())
    return file


def _fetch(url: str, file: Location, login: tuple[str, str] | None, query: str) -> None:
    import pooch

    os.makedirs(file.parent.uri, exist_ok=True)
    with temporary_folder(file.parent.uri) as scratch, progress() as advance:
        fetch = pooch.HTTPDownloader(progressbar=_Bar(advance), chunk_size=2**16, auth=login, params=query)
        os.replace(pooch.retrieve(url, None, file.name, scratch, downloader=fetch), file.uri)


def _pause_after(error: OSError, attempt: int) -> float | None:
    """The seconds to wait before the next attempt, or None if that would fail in the same way."""
    from requests import exceptions

    pause = 2**attempt * random.uniform(1, 1.5)
    if isinstance(error, exceptions.HTTPError) and error.response is not None:
        if error.response.status_code not in _PASSING_STATUSES:
            return None
        asked = error.response.headers.get("Retry-After", "")
        return min(max(pause, int(asked) if asked.isdecimal() else 0), _LONGEST_PAUSE_SECONDS)
    passing = exceptions.ConnectionError, exceptions.Timeout, exceptions.ChunkedEncodingError
    return pause if isinstance(error, passing) and not isinstance(error, exceptions.SSLError) else None
