"""Let processes hold one copy of large arrays, in a file that has no name and so outlasts no kill.

A spawned worker inherits the file's descriptor. Another rank on the machine opens it through /proc,
by the path that it finds in a small lock file. Where that does not work, it builds its own copy.
"""

import contextlib
import fcntl
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardpipe import system

Arrays = dict[str, NDArray[Any]]
#: Each array's offset, type and length.
Placement = dict[str, tuple[int, str, int]]

_LOCKS = Path("/dev/shm")


class Memory:
    """A shared file that each process maps once."""

    def __init__(self, file: system.SharedFile) -> None:
        self.file, self.mapping = file, file.map(0, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return Memory, (self.file,)


def arrays_in(mapping: mmap.mmap, placement: Placement) -> Arrays:
    return {
        name: np.frombuffer(mapping, dtype, count, offset)
        for name, (offset, dtype, count) in placement.items()
    }


def move(groups: Sequence[Arrays], name: str = "shardpipe") -> list[tuple[Memory, Placement]]:
    """Replace the arrays of all groups by copies in one file, unless `ulimit -f` forbids it."""
    placements: list[Placement] = [{} for _ in groups]
    size = 0
    for arrays, placement in zip(groups, placements, strict=True):
        for column, array in arrays.items():
            placement[column] = size, array.dtype.str, len(array)
            size += array.nbytes + 64 - array.nbytes % 64
    if not 0 < size <= system.largest_file():
        return []
    memory = Memory(system.SharedFile(size, name=name))
    for arrays, placement in zip(groups, placements, strict=True):
        for column, target in arrays_in(memory.mapping, placement).items():
            target[:] = arrays[column]
            arrays[column] = target
    return [(memory, placement) for placement in placements]


def once_on_node(key: str, make: Callable[[], Arrays]) -> Arrays:
    """Return the result of `make`, or that of another process that gave the same key."""
    name = f"shardpipe-{os.getuid()}-{key}"
    try:
        lock = os.open(_LOCKS / name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError:
        return make()
    try:
        if os.fstat(lock).st_uid != os.getuid():
            return make()
        fcntl.lockf(lock, fcntl.LOCK_EX)
        return _found(name, lock) or _published(name, lock, make())
    finally:
        os.close(lock)


def _found(name: str, lock: int) -> Arrays | None:
    with contextlib.suppress(OSError, ValueError):  # nobody has made them, or that process is gone
        path, placement = msgspec.json.decode(os.read(lock, 1 << 20), type=tuple[str, Placement])
        if os.readlink(path) == f"/memfd:{name} (deleted)":
            with open(path, "rb") as file:
                return arrays_in(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), placement)
    return None


def _published(name: str, lock: int, arrays: Arrays) -> Arrays:
    for memory, placement in move([arrays], name):
        weakref.finalize(memory.mapping, _withdraw, memory.file, name, os.getpid())
        path = f"/proc/{os.getpid()}/fd/{memory.file.fd}"
        with contextlib.suppress(OSError):  # /dev/shm is full
            os.ftruncate(lock, 0)
            os.pwrite(lock, msgspec.json.encode([path, placement]), 0)
    return arrays


def _withdraw(file: system.SharedFile, name: str, owner: int) -> None:
    if os.getpid() == owner:
        (_LOCKS / name).unlink(missing_ok=True)
    file.close()
