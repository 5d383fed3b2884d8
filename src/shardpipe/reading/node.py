"""Let the ranks on one machine hold one copy of large arrays.

The first rank that asks builds them in an anonymous file, which disappears even if the process is
killed, and writes the path of its descriptor to a small lock file. The others map it through /proc.
Where this does not work, each rank builds its own copy.
"""

import contextlib
import fcntl
import mmap
import os
import weakref
from collections.abc import Callable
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


def place(arrays: Arrays, start: int = 0) -> tuple[Placement, int]:
    """Lay arrays out in a file from an offset on, and return where they end."""
    placement = {}
    for name, array in arrays.items():
        placement[name] = start, array.dtype.str, len(array)
        start += array.nbytes + 64 - array.nbytes % 64
    return placement, start


def arrays_in(memory: mmap.mmap, placement: Placement) -> Arrays:
    """Return the arrays of a mapped file."""
    return {
        name: np.frombuffer(memory, dtype, count, offset)
        for name, (offset, dtype, count) in placement.items()
    }


def shared(key: str, make: Callable[[], Arrays]) -> Arrays:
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
    placement, size = place(arrays)
    if size > system.largest_file():
        return arrays
    file = system.SharedFile(size, name=name)
    memory = file.map(0, 0)
    weakref.finalize(memory, _withdraw, file, name, os.getpid())
    for each, target in (moved := arrays_in(memory, placement)).items():
        target[:] = arrays.pop(each)
    with contextlib.suppress(OSError):  # /dev/shm is full
        os.ftruncate(lock, 0)
        os.pwrite(lock, msgspec.json.encode([f"/proc/{os.getpid()}/fd/{file.fd}", placement]), 0)
    return moved


def _withdraw(file: system.SharedFile, name: str, owner: int) -> None:
    if os.getpid() == owner:
        (_LOCKS / name).unlink(missing_ok=True)
    file.close()
