"""One listing of a folder, so that the readers ask a store for each name and size only once."""

import re
from functools import cached_property

from keras_kv_ckpt.checkpoint.storage import Location


class Folder:
    """What is in a folder. A file, or a folder that does not exist, has nothing in it.

    Attributes:
        files: The size of each file, by name.
        folders: The names of the folders.
    """

    def __init__(self, location: Location) -> None:
        self.location = location
        listing = sorted(location.entries().items())
        self.files = {name: size for name, size in listing if size is not None}
        self.folders = [name for name, size in listing if size is None]

    def __str__(self) -> str:
        return self.location.url

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.location / name)

    @cached_property
    def parent(self) -> "Folder":
        return Folder(self.location.parent)

    def matches(self, pattern: re.Pattern[str]) -> list[re.Match[str]]:
        """The files whose whole name fits `pattern`."""
        return list(filter(None, map(pattern.fullmatch, self.files)))

    def folder_matches(self, pattern: re.Pattern[str]) -> list[re.Match[str]]:
        return list(filter(None, map(pattern.fullmatch, self.folders)))
