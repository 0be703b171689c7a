"""What a path stands for: a file, something inside one, or a folder that is read as one."""

from dataclasses import dataclass

from dist_rec.storage.storage import Location


@dataclass(frozen=True)
class Found(Location):
    below: str = ""  # its path from the folder that the user named; what is above that means nothing

    def stored_in(self) -> list[Location]:
        """Return the files on the disk or the store that hold its content."""
        return [self]


def stored_files(file: Location) -> list[Location]:
    return file.stored_in() if isinstance(file, Found) else [file]
