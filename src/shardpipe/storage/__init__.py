"""Files and folders, wherever they are."""

import os
from pathlib import Path

from shardpipe.storage.local import LocalLocation
from shardpipe.storage.location import Location, RangeReader, Stat

__all__ = ["Location", "RangeReader", "Stat", "locate"]


def locate(url: str | os.PathLike[str]) -> Location:
    """Turn a path or URL from the user into a location. Nothing is read."""
    return LocalLocation(Path(os.fspath(url).removeprefix("file://")).expanduser().absolute())
