"""Where the steps of `prepare` keep their files."""

from dataclasses import dataclass

from dist_rec.config import DataOptions
from dist_rec.data.prepared import Prepared
from dist_rec.storage.storage import Location


@dataclass(frozen=True)
class Staging:
    folder: Location
    options: DataOptions
    sentence_cache: Location
    earlier: Prepared | None = None  # the data that rows are being added to

    @property
    def result(self) -> Location:
        """The prepared folder to be."""
        return self.folder / "result"

    def file(self, kind: str, number: int) -> Location:
        return self.folder / kind / f"{number:05d}.arrow"
