"""Run conversion tasks in order, with few in flight, on a Ray cluster that is already running.

Bad data is reported at once, without a retry. An archive is unpacked on the machine that runs the
command, and each task carries its bytes, which takes one shard's size in Ray's object store.
"""

import logging
import os
import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import urlsplit

from shardpipe.errors import WorkerError, raising_errors, returning_errors
from shardpipe.extras import require
from shardpipe.options import spelled
from shardpipe.writing.source import R, T

ray = require("ray", "The Ray engine, on every node,")


_RETRIES = 3  # after a lost worker or node; Ray does not retry a task that raised
_CONNECT_SECONDS = 10
# Even when Ray knows that a node is dead, it retries that node's tasks only once their connections
# fail, and by default it pings those every five minutes. Its servers refuse frequent pings.
_KEEPALIVE = {
    "RAY_grpc_client_keepalive_time_ms": "70000",
    "RAY_grpc_client_keepalive_timeout_ms": "60000",
}


class RayWorkers:
    """The cluster in RAY_ADDRESS, or else the one that runs on this machine."""

    def __init__(self, count: int | None = None) -> None:
        self._count = count
        if not ray.is_initialized():
            _connect()
        self.count = count or self._limit() // 2

    def map(self, function: Callable[[T], R], tasks: Iterable[T]) -> Iterator[R]:
        """Yield `function(task)` for each task, in order."""
        remote: Any = ray.remote(max_retries=_RETRIES)(returning_errors)
        shared = ray.put(function)
        running: deque[Any] = deque()
        try:
            for task in tasks:
                running.append(remote.remote(shared, task))
                while len(running) >= self._limit():
                    yield _first_result(running)
            while running:
                yield _first_result(running)
        finally:
            for each in running:
                ray.cancel(each)

    def _limit(self) -> int:
        # Two tasks per core, since results are taken in order and a queue triggers autoscaling.
        return self._count or 2 * max(1, int(ray.cluster_resources().get("CPU", 0)))


def _connect() -> None:
    address = os.environ.get("RAY_ADDRESS") or "auto"
    for name, value in _KEEPALIVE.items():
        os.environ.setdefault(name, value)
    try:
        # Ray itself would try an address that nobody listens on for many minutes.
        where = urlsplit(address if "://" in address else f"//{address}")
        if where.port:
            socket.create_connection((where.hostname, where.port), _CONNECT_SECONDS).close()
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError) as error:
        place = "on this machine" if address == "auto" else f"at RAY_ADDRESS={address} ({error})"
        raise WorkerError(
            f"Found no Ray cluster {place}. Start one with `ray start --head`, set RAY_ADDRESS "
            f"to its HOST:PORT, or leave out {spelled('engine')}."
        ) from None
    except (RuntimeError, ray.exceptions.RayError) as error:  # another version, or a wrong token
        raise WorkerError(f"Cannot join the Ray cluster: {error}") from None


def _first_result(running: deque[Any]) -> Any:
    try:
        result = ray.get(running[0])
    except ray.exceptions.RayTaskError as error:
        last_line = str(error.cause).strip().rpartition("\n")[2]
        raise WorkerError(
            f"A Ray task failed with {type(error.cause).__name__}: {last_line}. Check that every "
            "node has the same shardpipe and libraries as this one."
        ) from None
    except ray.exceptions.RayError as error:
        raise WorkerError(
            f"Ray lost a task and gave up on it ({type(error).__name__}), most likely for lack "
            f"of memory. Run again with fewer {spelled('workers')} or a smaller {spelled('shard_size')}."
        ) from None
    running.popleft()
    return raising_errors(result)
