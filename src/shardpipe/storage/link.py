"""Start the helper process that makes all remote requests, and talk to it.

Network clients hang or crash in forked children, so the trainer and its workers never hold one.
A helper that dies, or does not answer for 15 s, is replaced. While a call waits, the logger warns
after 5 s if a request is being retried, and every 20 s in any case.
"""

import contextlib
import functools
import logging
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from shardpipe import system
from shardpipe.errors import StorageError, raising_errors

_FIRST_NOTICE_SECONDS, _NOTICE_SECONDS = 5.0, 20.0
_ANSWER_SECONDS = 15  # a helper that is silent for longer is stopped or stuck
_RELEVANT = ("AWS", "GOOGLE", "AZURE", "FSSPEC", "SHARDPIPE", "HF_", "HOME", "TMPDIR", "SSL")

log = logging.getLogger("shardpipe")


class _Helper(NamedTuple):
    path: str
    pid: int

    def connect(self) -> Connection:
        """Open a connection that raises `BlockingIOError` rather than wait for ever."""
        with socket.socket(socket.AF_UNIX) as own:
            own.setblocking(True)
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                own.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", _ANSWER_SECONDS, 0))
            own.connect(self.path)
            return Connection(own.detach())


class Link:
    """One helper, shared by this process's threads and workers. It starts on the first call."""

    def __init__(self, helper: _Helper | None = None) -> None:
        self._helper = helper
        self._connections: dict[tuple[int, int], tuple[Connection, _Helper]] = {}
        self._starting: dict[int, threading.Lock] = {}  # by process: fork may copy a held lock

    def __reduce__(self) -> tuple[Any, ...]:
        return (Link, (self._helper,)) if system.is_spawning() else (current_link, ())

    def call(self, waiting_for: object, operation: str, *arguments: Any) -> Any:
        """Have the helper do something, and return its result."""
        # A helper keeps no state that matters, so a dead one is replaced. As it dies, its socket may
        # take one more connection, so it can be the third try that starts another.
        for _ in range(3):
            key = os.getpid(), threading.get_ident()
            try:
                # Removed while in use. If kept after an interrupt, it would give a stale answer.
                kept = self._connections.pop(key, None)
                connection, helper = kept or self._connect()
                result = self._ask(connection, helper, (operation, arguments), waiting_for)
            except (EOFError, OSError):
                continue
            self._connections[key] = connection, helper
            return raising_errors(result)
        raise StorageError(
            f"The process that fetches {waiting_for} keeps dying. See what it printed above, and "
            "check the memory that is free."
        )

    def _ask(self, connection: Connection, helper: _Helper, what: Any, waiting_for: object) -> Any:
        started, patience = time.monotonic(), _FIRST_NOTICE_SECONDS
        try:
            connection.send(what)
            while not connection.poll(patience):
                with helper.connect() as other:
                    other.send(("trouble", ()))
                    trouble = other.recv()
                seconds, patience = time.monotonic() - started, _NOTICE_SECONDS
                if trouble or seconds > _NOTICE_SECONDS:
                    why = f" Retrying after: {trouble}" if trouble else ""
                    log.warning("Waiting for %s (%.0f s so far).%s", waiting_for, seconds, why)
            return connection.recv()
        except BlockingIOError:
            log.warning("The process that fetches %s does not answer. Replacing it.", waiting_for)
            if self._helper == helper:
                self._helper = None
            os.kill(helper.pid, signal.SIGKILL)  # it may hold the cache's lock
            raise

    def _connect(self) -> tuple[Connection, _Helper]:
        with self._starting.setdefault(os.getpid(), threading.Lock()):
            if (helper := self._helper) is not None:
                with contextlib.suppress(OSError):
                    return helper.connect(), helper
            helper = self._helper = self._start()
            return helper.connect(), helper

    def _start(self) -> _Helper:
        module_path = os.pathsep.join(filter(None, sys.path))
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "shardpipe.storage.helper", str(os.getpid())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": module_path},
            start_new_session=True,  # so that it survives a signal to the group and cleans up
        )
        system.finalize_here(self, _stop, process)
        assert process.stdout is not None
        with process.stdout:
            path = os.fsdecode(process.stdout.readline().rstrip(b"\n"))
        return _Helper(path or os.devnull, process.pid)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    process.send_signal(signal.SIGCONT)  # a stopped process would never end
    process.wait()


def current_link() -> Link:
    """Return the link to a helper whose environment has the current credentials."""
    names = (n for n in os.environ if n.startswith(_RELEVANT) or n.upper().endswith("_PROXY"))
    return _link_for(frozenset((name, os.environ.get(name)) for name in names))


@functools.lru_cache(maxsize=1)
def _link_for(environment: object) -> Link:
    return Link()
