"""Remote operations that outlast passing faults, and say plainly what a lasting one is."""

import math
import os
import random
import re
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from shardpipe.errors import StorageError
from shardpipe.storage.address import WEB_SCHEMES, Address
from shardpipe.storage.helper import backends
from shardpipe.storage.helper.backends import Backend, Span, Version
from shardpipe.storage.location import Stat

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 4.0
_RANGES_IGNORED = re.compile(r"non-partial response|NotPartial|Range request not supported", re.I)
#: obstore says only "error sending request", and leaves these to the lines below.
_ROOT_CAUSE = re.compile(r"Connection re\w+|dns error|InvalidCertificate|TimedOut")


class _NotFoundError(StorageError):
    def __reduce__(self) -> tuple[Any, ...]:
        return StorageError, self.args


class Requests:
    """The operations that `RemoteLocation` asks for."""

    def __init__(self) -> None:
        self._retry_seconds = float(os.environ.get("SHARDPIPE_RETRY_SECONDS", 180))
        self._stall_seconds = float(os.environ.get("SHARDPIPE_STALL_SECONDS", 15))
        self._backends: dict[str, Backend] = {}
        self._lock = threading.Lock()
        self._troubles: dict[int, str] = {}

    def trouble(self) -> str | None:
        """Return the failure of some request that is being retried."""
        return next(iter(self._troubles.copy().values()), None)

    def version(self, address: Address) -> Version | None:
        """Describe an object; None if there is none."""
        return self._unless_missing(address, "read", lambda store: store.stat(address.path))

    def stat(self, address: Address) -> Stat | None:
        """As `Location.stat`."""
        version = self.version(address)
        return version.stat if version else None

    def files(self, address: Address, recursive: bool) -> dict[str, Stat]:
        """As `Location.files`."""
        if address.scheme in WEB_SCHEMES:
            raise StorageError(
                f"Cannot list {address}: HTTP has no listing. Name the files, as in "
                "shard-{000..099}.tar, or use a bucket's own URL, such as s3://."
            )
        return (
            self._unless_missing(address, "list", lambda s: s.files(address.path, recursive)) or {}
        )

    def folders(self, address: Address) -> list[str]:
        """As `Location.folders`. The web has none that could be listed."""
        if address.scheme in WEB_SCHEMES:
            return []
        paths = self._unless_missing(address, "list", lambda store: store.folders(address.path))
        return [path.rstrip("/").rpartition("/")[2] for path in paths or ()]

    def read(self, address: Address, span: Span | None = None, was: Stat | None = None) -> bytes:
        """Read an object or a range of it, which must still be as it `was`."""
        data, version = self.read_version(address, span)
        if was is not None and version.stat != was:
            raise replaced(address)
        return bytes(data)

    def read_version(self, address: Address, span: Span | None) -> tuple[Any, Version]:
        """Read an object or a range of it. Only the object's end makes the result short."""

        def attempt(store: Backend) -> tuple[Any, Version]:
            try:
                data, version = store.read(address.path, span)
            except Exception as error:
                past_end = backends.status_of(error) == 416 and store.stat(address.path)
                if span and past_end and past_end.stat.size <= span[0]:
                    return b"", past_end
                raise
            start, stop = span or (0, version.stat.size)
            expected = max(0, min(stop, version.stat.size) - start)
            if len(data) > expected and span:
                raise ValueError("Range request not supported")
            if len(data) < expected:
                raise EOFError(f"{len(data):,} of {expected:,} bytes arrived")
            return data, version

        return self._retry(address, "read", attempt)

    def upload(self, address: Address, file: str) -> None:
        """Store a local file, whole or not at all."""
        self._retry(address, "write", lambda store: store.upload(address.path, file))

    def write_new(self, address: Address, data: bytes) -> bool:
        """As `Location.write_new`."""
        if self._retry(address, "write", lambda store: store.write_new(address.path, data)):
            return True
        # An attempt whose answer was lost may have written it.
        return self.stat(address) is not None and self.read(address) == data

    def move(self, address: Address, target: Address) -> None:
        """As `Location.move`."""
        self._retry(address, "move", lambda store: store.move(address.path, target.path))

    def delete(self, address: Address) -> None:
        """As `Location.delete`."""
        self._unless_missing(address, "delete", lambda store: store.delete(address.path))

    def _unless_missing(
        self, address: Address, action: str, attempt: Callable[[Backend], T]
    ) -> T | None:
        try:
            return self._retry(address, action, attempt)
        except _NotFoundError:
            return None

    def _retry(self, address: Address, action: str, attempt: Callable[[Backend], T]) -> T:
        deadline, pause, me = math.inf, _FIRST_PAUSE, threading.get_ident()
        try:
            while True:
                try:
                    return attempt(self._backend(address, action in ("write", "move")))
                except Exception as error:
                    cause = _passing_cause(address, action, error)
                # From the first failure, so that a long upload gets its retries too.
                deadline = min(deadline, time.monotonic() + self._retry_seconds)
                if time.monotonic() >= deadline:
                    raise StorageError(
                        f"Cannot {action} {address}: {cause}, still after retrying for "
                        f"{self._retry_seconds:g} s. Check the endpoint and the network; "
                        "SHARDPIPE_RETRY_SECONDS sets how long to try."
                    )
                self._troubles[me] = f"{cause} ({address})"
                time.sleep(pause * random.uniform(0.5, 1.5))
                pause = min(2 * pause, _LONGEST_PAUSE)
        finally:
            self._troubles.pop(me, None)

    def _backend(self, address: Address, writing: bool) -> Backend:
        key = repr((address.url(""), address.options, writing))
        with self._lock:
            if key not in self._backends:
                self._backends[key] = backends.connect(address, self._stall_seconds, writing)
            return self._backends[key]


def replaced(address: Address) -> StorageError:
    """Word the error for an object that changed while it was in use."""
    return StorageError(
        f"{address} was replaced during the run. Write new data to another folder, or open the "
        "dataset again."
    )


def _passing_cause(address: Address, action: str, error: Exception) -> str:
    """Describe a failure that may pass; raise for one that will not."""
    status, start = backends.status_of(error), f"Cannot {action} {address}"
    if status == 404:
        raise _NotFoundError(f"{start}: it was not found (404). Check the URL and the bucket.")
    if status in (401, 403):
        raise StorageError(
            f"{start}: access was denied (403). Check the credentials and what they permit; some "
            "stores also answer so for a file that does not exist."
        )
    if _RANGES_IGNORED.search(str(error)):
        raise StorageError(
            f"{start}: the server ignores range requests. Serve the files from one that honours "
            "them, or copy them to a disk."
        )
    # A server's own text may quote the request's signature, so only its error code is shown.
    code = re.search(r"<Code>(\w+)</Code>", str(error))
    cause = address.redact(str(error).partition("\n")[0].partition("<")[0])[:300].rstrip(". ")
    cause = re.sub(r"^Generic .*? - HTTP error: ", "", cause)
    if deepest := _ROOT_CAUSE.search(str(error)):
        cause += f" ({deepest[0]})"
    if status is not None:
        cause = f"the server answered {status}" + (f" {code[1]}" if code else "")
    words = re.sub(r"\S*/\S*", "", cause)  # a folder may be called "certificates"
    lasting = re.search(r"redirect|certificate|builder error|Invalid|Missing", words)
    if status is None and backends.is_transport(error) and not lasting:
        return cause or type(error).__name__
    if code and code[1] == "RequestTimeout":  # which S3 sends as a 400
        return cause
    if status is not None and (status in (408, 429) or (status >= 500 and status != 501)):
        return cause
    raise StorageError(f"{start}: {cause}. Check the URL, the region and storage_options.")
