"""Download LibriSpeech's official archives, resuming where a transfer stopped.

An archive that is already there is kept if it has the official MD5. A mirror must have the files
at URL/SUBSET.tar.gz.
"""

import contextlib
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from shardpipe.errors import DataError, StorageError, UsageError
from shardpipe.storage import Location
from shardpipe.storage.address import Address
from shardpipe.storage.location import os_failure
from shardpipe.writing.source import Progress

DEFAULT_MIRROR = "https://www.openslr.org/resources/12"
MD5 = {
    "dev-clean": "42e2234ba48799c1f50f24a7926300a1",
    "dev-other": "c8d0bcc9cca99d4f8b62fcc847357931",
    "test-clean": "32fa31d27d2e1cad72775fee3f4849a9",
    "test-other": "fb5a50374b501bb3bac4815ee91d3135",
    "train-clean-100": "2a93770f6d5c6c964bc36631d331a522",
    "train-clean-360": "c0e676e450a7ff2f54aeade5171606fa",
    "train-other-500": "d1a0fd59409feb2c614ce4d30c387708",
}

_CHUNK = 1 << 20


def download(
    subsets: Sequence[str], folder: Location, mirror: str, progress: Progress
) -> list[Location]:
    """Make sure that the folder holds each subset's archive with the official MD5."""
    unknown = [name for name in subsets if name not in MD5]
    if unknown or not subsets:
        cause = f"cannot fetch {unknown[0]!r}" if unknown else "needs --subsets"
        raise UsageError(f"--download {cause}. Choose from {', '.join(MD5)}.")
    if not re.fullmatch(r"(?i)https?://[\w.:\[\]-]+(/[^\s?#]*)?", mirror) or not mirror.isascii():
        raise UsageError(
            "--mirror must be the http or https URL of a folder, without a password or query, "
            f"such as {DEFAULT_MIRROR}."
        )
    if folder.path is None or folder.stat() is not None:
        raise UsageError(f"{folder} is not a local folder. With --download, give one as SRC.")
    for subset in subsets:
        file = folder.path / f"{subset}.tar.gz"
        try:
            _provide(file, f"{mirror.rstrip('/')}/{file.name}", MD5[subset], progress)
        except OSError as error:
            raise os_failure("download to", file, error) from None
    return [folder / f"{subset}.tar.gz" for subset in subsets]


def _provide(file: Path, url: str, md5: str, progress: Progress) -> None:
    if file.exists():
        if (found := _md5(file, progress)) != md5:
            raise DataError(
                f"{file} has the MD5 {found}, and the official archive has {md5}. Remove the file "
                "to download it again, or leave out --download to convert it as it is."
            )
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    part = file.with_name(f"{file.name}.part")
    # What an earlier run left may be the damaged piece, so that case gets a second try.
    for _ in range(1 + part.exists()):
        _fetch(url, part, progress)
        if (found := _md5(part, progress)) == md5:
            part.replace(file)
            return
        part.unlink()
    raise DataError(
        f"{url} has the MD5 {found}, and the official archive has {md5}. Run again, or choose "
        "another --mirror."
    )


def _fetch(url: str, part: Path, progress: Progress) -> None:
    # Unlike a bucket's client, the web's has no threads, so it may run here before a fork.
    from shardpipe.storage.helper.requests import Requests

    with contextlib.ExitStack() as stack:
        advance, shown = None, 0

        def report(held: int, total: int | None) -> None:
            nonlocal advance, shown
            advance = advance or stack.enter_context(progress(part.stem, total))
            advance(held - shown)
            shown = held

        try:
            Requests().download(Address.parse(url, {}), part, report)
        except StorageError as error:
            if not part.stat().st_size:
                part.unlink()
            raise StorageError(
                f"{error} Run again to resume, or choose another --mirror."
            ) from None


def _md5(file: Path, progress: Progress) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    with (
        file.open("rb") as content,
        progress(f"Checking {file.name}", file.stat().st_size) as advance,
    ):
        while chunk := content.read(_CHUNK):
            digest.update(chunk)
            advance(len(chunk))
    return digest.hexdigest()
