"""A stream's position, in memory that it shares with its DataLoader workers.

This is how `set_epoch` reaches persistent workers, and how workers that start at different
moments agree on where their iteration begins. Ranks that were forked or spawned with one stream
share the memory too, so each trainer process has an entry of its own.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import msgspec

from shardpipe import system
from shardpipe.plan.state import Position
from shardpipe.stream import ranks

_ITERATIONS_KEPT = 8


class _Iteration(msgspec.Struct):
    token: str
    start: Position
    workers: list[int]


class _Shared(msgspec.Struct):
    position: Position
    pending: bool = True  # no iteration has started from `position` yet
    in_workers: bool = False  # the latest iteration runs in workers
    iterations: list[_Iteration] = []


class Cursor:
    """Where the next iteration starts."""

    def __init__(self, position: Position, pending: bool = True) -> None:
        self._file = system.SharedFile()
        self._trainer = ranks.trainer_id()
        self._store({self._trainer: _Shared(position, pending)})

    def __reduce__(self) -> tuple[Any, ...]:
        if system.is_spawning():
            return object.__new__, (Cursor,), self.__dict__
        with self._edit() as shared:
            return Cursor, (shared.position, shared.pending)

    @property
    def upcoming(self) -> Position:
        """Where an iteration would start now."""
        with self._edit() as shared:
            return _upcoming(shared)

    @property
    def start(self) -> Position:
        """Where the latest iteration started or, if it was set since, where the next one will."""
        with self._edit() as shared:
            return shared.position

    @property
    def in_workers(self) -> bool:
        """Whether workers have iterated since the position was set."""
        with self._edit() as shared:
            return shared.in_workers

    def move(self, position: Position) -> None:
        """Have the next iteration start here."""
        with self._edit() as shared:
            shared.position, shared.pending, shared.in_workers = position, True, False

    def begin(self, token: str | None, worker: int) -> tuple[Position, bool]:
        """Join the iteration with this token, or start it.

        Returns its start, and whether this call started an epoch that was started before.
        """
        with self._edit() as shared:
            for iteration in shared.iterations[-1::-1]:
                if iteration.token == token:
                    if worker in iteration.workers:
                        break
                    iteration.workers.append(worker)
                    return iteration.start, False
            start, repeated = _upcoming(shared), not shared.pending
            shared.position, shared.pending, shared.in_workers = start, False, token is not None
            if token is not None:
                latest = _Iteration(token, start, [worker])
                shared.iterations = [*shared.iterations, latest][-_ITERATIONS_KEPT:]
            return start, repeated

    @contextlib.contextmanager
    def _edit(self) -> Iterator[_Shared]:
        with self._file.locked():
            data = os.pread(self._file.fd, os.fstat(self._file.fd).st_size, 0)
            entries = msgspec.json.decode(data, type=dict[int, _Shared])
            inherited, self._trainer = entries[self._trainer], ranks.trainer_id()
            yield entries.setdefault(self._trainer, _Shared(inherited.position, inherited.pending))
            self._store(entries, len(data))

    def _store(self, entries: dict[int, _Shared], width: int = 0) -> None:
        os.pwrite(self._file.fd, msgspec.json.encode(entries).ljust(width), 0)


def _upcoming(shared: _Shared) -> Position:
    return shared.position if shared.pending else Position(shared.position.epoch)
