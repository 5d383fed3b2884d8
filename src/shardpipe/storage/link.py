"""Start the helper process that makes all remote requests, and talk to it.

Network clients hang or crash in forked children, so the trainer and its workers never hold one.
"""

import logging
import os
import subprocess
import sys
import threading
import time
import weakref
from multiprocessing.connection import Client, Connection
from typing import Any

from shardpipe import system
from shardpipe.errors import ShardpipeError, StorageError

_FIRST_NOTICE_SECONDS, _NOTICE_SECONDS = 5.0, 20.0
_RELEVANT = ("AWS", "GOOGLE", "AZURE", "FSSPEC", "SHARDPIPE", "HF_", "HOME", "TMPDIR", "SSL")

log = logging.getLogger("shardpipe")


class Link:
    """One helper, shared by this process's threads and workers. It starts on the first call."""

    def __init__(self, socket: str | None = None) -> None:
        self._socket = socket
        self._connections: dict[tuple[int, int], Connection] = {}
        self._starting: dict[int, threading.Lock] = {}  # by process: fork may copy a held lock

    def __reduce__(self) -> tuple[Any, ...]:
        return (Link, (self._socket,)) if system.is_spawning() else (current_link, ())

    def call(self, waiting_for: object, operation: str, *arguments: Any) -> Any:
        """Have the helper do something, and return its result."""
        for _ in range(2):  # a helper keeps no state that matters, so a dead one is replaced
            key = os.getpid(), threading.get_ident()
            try:
                # Taken out while in use: after an interrupt, its next answer would be the old one.
                connection = self._connections.pop(key, None) or self._connect()
                connection.send((operation, arguments))
                self._wait(connection, waiting_for)
                result = connection.recv()
            except (EOFError, OSError):
                continue
            self._connections[key] = connection
            if isinstance(result, ShardpipeError):
                raise result
            return result
        raise StorageError(
            f"The process that fetches {waiting_for} keeps dying. See what it printed above, and "
            "check the memory that is free."
        )

    def _wait(self, connection: Connection, waiting_for: object) -> None:
        started, patience = time.monotonic(), _FIRST_NOTICE_SECONDS
        while not connection.poll(patience):
            with self._connect() as other:
                other.send(("trouble", ()))
                trouble = other.recv()
            seconds, patience = time.monotonic() - started, _NOTICE_SECONDS
            if trouble or seconds > _NOTICE_SECONDS:
                why = f" Retrying after: {trouble}" if trouble else ""
                log.warning("Waiting for %s since %.0f s.%s", waiting_for, seconds, why)

    def _connect(self) -> Connection:
        with self._starting.setdefault(os.getpid(), threading.Lock()):
            if self._socket is not None:
                try:
                    return Client(self._socket)
                except OSError:
                    pass
            self._socket = self._start()
            return Client(self._socket)

    def _start(self) -> str:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "shardpipe.storage.helper", str(os.getpid())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env={
                **os.environ,
                "OPENBLAS_NUM_THREADS": "1",
                "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            },
            start_new_session=True,  # so that it outlives a signal to the group, and clears up
        )
        weakref.finalize(self, _stop, process, os.getpid())
        assert process.stdout is not None
        with process.stdout:
            return os.fsdecode(process.stdout.readline().rstrip(b"\n")) or os.devnull


def _stop(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:
        process.terminate()
        process.wait()


_latest: tuple[dict[str, str], Link] | None = None


def current_link() -> Link:
    """Return the link to a helper that has today's credentials in its environment."""
    global _latest
    environment = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_RELEVANT) or name.upper().endswith("_PROXY")
    }
    if _latest is None or _latest[0] != environment:
        _latest = environment, Link()
    return _latest[1]
