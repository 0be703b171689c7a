"""Published files that go by a name. Each is downloaded once, from its publisher."""

import os
import zipfile
from dataclasses import dataclass

from dist_rec.console import Advance, progress, say
from dist_rec.errors import DistRecError, first_line
from dist_rec.io.storage import Location

_AMAZON = "https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/reviews_{}_5.json.gz"
_GLOVE = "https://nlp.stanford.edu/data/glove.{}.zip"

# The 5-core files of 2014 (He and McAuley), as in the TAFA paper.
DATA_SETS = {
    "amazon_digital_music": _AMAZON.format("Digital_Music"),
    "amazon_grocery": _AMAZON.format("Grocery_and_Gourmet_Food"),
    "amazon_video_games": _AMAZON.format("Video_Games"),
    "amazon_cds": _AMAZON.format("CDs_and_Vinyl"),
}
YELP_YEARS = {"yelp_2013": 2013, "yelp_2014": 2014}  # Yelp's terms forbid passing its data on
VECTORS = {
    **{f"glove.6B.{dim}d": _GLOVE.format("6B") for dim in (50, 100, 200, 300)},
    **{f"glove.{size}.300d": _GLOVE.format(f"{size}.300d") for size in ("42B", "840B")},
}


def data_file(name: str) -> Location:
    """The file that a name stands for; anything else is a path."""
    return _download(DATA_SETS[name]) if name in DATA_SETS else Location.of(name)


def vector_file(name: str) -> Location:
    if name not in VECTORS:
        return Location.of(name)
    text = _cache() / f"{name}.txt"
    if not text.exists():
        archive = _download(VECTORS[name])
        try:
            with (
                zipfile.ZipFile(archive.uri) as files,
                files.open(text.name) as packed,
                text.writing() as out,
            ):
                out.upload(packed)
        except (zipfile.BadZipFile, KeyError) as error:
            archive.delete()
            raise DistRecError(f"cannot unpack {archive}, so it was removed: {first_line(error)}") from error
    return text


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
    """The publishers give no checksums, so none is pinned. A file is kept only if it arrives whole."""
    import pooch

    file = _cache() / url.rpartition("/")[2]
    if mirror := os.environ.get("DIST_REC_MIRROR"):
        url = f"{mirror.rstrip('/')}/{file.name}"
    if not file.exists():
        say(f"downloading {url} to {file.parent}")
        pooch.get_logger().setLevel("WARNING")
        try:
            with progress() as advance:
                fetch = pooch.HTTPDownloader(progressbar=_Bar(advance), chunk_size=2**16)
                pooch.retrieve(url, None, file.name, file.parent.uri, downloader=fetch)
        except OSError as error:
            raise DistRecError(f"cannot download {url}: {first_line(error)[:200]}") from error
    return file
