"""Put a contender's files into the page cache, or take them out."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO


def fill(folders: Iterable[Path]) -> None:
    """Read every file. Some hosts take back pages that have lain unused for a minute or two."""
    buffer = bytearray(1 << 20)
    for file in _files(folders):
        while file.readinto(buffer):
            pass


def empty(folders: Iterable[Path]) -> None:
    """Drop every file's pages."""
    for file in _files(folders):
        os.fdatasync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _files(folders: Iterable[Path]) -> Iterator[BinaryIO]:
    for path in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        with path.open("rb", buffering=0) as file:
            yield file
