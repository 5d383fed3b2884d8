"""The folder that a conversion writes: its unfinished work, and the commit that publishes it.

Each finished shard leaves a receipt in a work folder, named after a digest of its input. A
dataset that is being replaced stays whole until every new shard is ready. Object stores have no
locks, so every step here has to be safe while other parts take any of theirs.
"""

import contextlib
import re
from collections import defaultdict
from pathlib import Path

import xxhash

from shardpipe.convert.packing import Destination, Receipt
from shardpipe.errors import DataError, StorageError
from shardpipe.format.manifest import (
    ATTACHMENT_NAME,
    MANIFEST_NAME,
    WORK_FOLDER,
    Manifest,
    file_names,
    readable_manifest,
)
from shardpipe.storage import Location
from shardpipe.storage.local import TEMPORARY_SUFFIX

_MARKER = "README"
_MARKER_TEXT = b"An unfinished shardpipe conversion. Run the same command again to finish it.\n"
_OWN_FILE = rf"(shard-\d{{6,}}\.tar|(index|items)-\d{{5,}}\.parquet|{ATTACHMENT_NAME})"
_RECEIPT = re.compile(r"(\d+)-\w+\.parquet")
_LEFTOVER = re.compile(
    rf"{_OWN_FILE}|\.({_OWN_FILE}|{re.escape(MANIFEST_NAME)})\.\w+{re.escape(TEMPORARY_SUFFIX)}"
)


def shard_name(number: int) -> str:
    """Name a shard so that brace patterns and sorting both work."""
    return f"shard-{number:06d}.tar"


class Listing:
    """What a dataset's folder and its work folder held at one moment."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        # Shards move from the work folder to the other, so in this order none is missed.
        self.work_files = (folder / WORK_FOLDER).files()
        self.files = folder.files()
        self.receipts: defaultdict[int, list[str]] = defaultdict(list)  # names, by shard
        for name in self.work_files:
            if match := _RECEIPT.fullmatch(name):
                self.receipts[int(match[1])].append(name)

    def has_shard(self, number: int, receipt: Receipt) -> bool:
        """Tell whether the file that a commit would publish is the one of this receipt."""
        if not receipt.shard.samples:
            return True
        final = self._folder / shard_name(number)
        staged = self.work_files.get(_staged(number))
        status = staged or self.files.get(final.name)
        if status == receipt.written and len(self.receipts[number]) == 1:
            return status is not None
        # Something else has written it too, and shards of other content often have equal sizes.
        if staged:
            with contextlib.suppress(StorageError):  # another part's commit has just moved it
                return _hash(self._folder / WORK_FOLDER / _staged(number)) == receipt.shard.xxh3
        return final.stat() is not None and _hash(final) == receipt.shard.xxh3


class Output:
    """One dataset's folder while it is written."""

    def __init__(self, folder: Location, *, overwrite: bool) -> None:
        if folder.stat() is not None:
            raise DataError(f"{folder} is a file. Give a folder for the dataset.")
        self.folder = folder
        self._work = folder / WORK_FOLDER
        self._manifest = folder / MANIFEST_NAME
        self.found = Listing(folder)
        # In this order, another part's shards are explained either by its work or by its manifest.
        self._begun = (self._work / _MARKER).stat() is not None
        self._replacing = self._manifest.stat()
        self.holds_dataset = self._replacing is not None
        shards = [name for name in self.found.files if name.endswith(".tar")]
        if shards and not (overwrite or self.holds_dataset or self._begun or self.found.work_files):
            raise DataError(
                f"{folder} already holds tar files, such as {shards[0]}, that would mix with the "
                "new shards. Choose another folder, or pass --overwrite."
            )

    def receipt(self, number: int, digest: str) -> Location:
        """Where the receipt for this input of this shard is kept."""
        return self._work / f"{number:06d}-{digest}.parquet"

    def claim(self, number: int, receipt: Location) -> Destination:
        """Forget earlier work on a shard, and return where to write it."""
        if not self._begun:
            (self._work / _MARKER).write(_MARKER_TEXT)
            self._begun = True
        for name in self.found.receipts[number]:
            (self._work / name).delete()
        # A staged shard is replaced, never removed: a commit under way may be counting on it.
        staged = self.holds_dataset or _staged(number) in self.found.work_files
        shard = self._work / _staged(number) if staged else self.folder / shard_name(number)
        return Destination(shard, receipt, self._manifest, self._replacing)

    def committed_meanwhile(self) -> Manifest | None:
        """Return the manifest, if it was written since this run began."""
        # An object's version may be a hash, which writing the same manifest again does not change.
        cleared = self._begun and (self._work / _MARKER).stat() is None
        if cleared or self._manifest.stat() != self._replacing:
            return readable_manifest(self.folder)
        return None

    def commit(self, manifest: Manifest, scratch: Path) -> bool:
        """Publish the shards, the files in `scratch` and, last, the manifest.

        Two parts may do this at once: they write the same bytes. False if one has done it all.
        """
        status = self._manifest.stat()
        if status not in (None, self._replacing):
            return False
        if status is not None:
            self._manifest.delete()
        staged = self._work.files()
        for shard in manifest.shards:
            if (name := f"{shard.path}.new") in staged:
                try:
                    (self._work / name).move(self.folder / shard.path)
                except StorageError:
                    if (self._work / name).stat() is not None:
                        raise
        for file in sorted(scratch.iterdir()):
            (self.folder / file.name).write(file.read_bytes())
        self._sweep(set(file_names(manifest)), temporary=False)  # so `*.tar` is the dataset
        self._manifest.write(manifest.encode())
        self.clear_up(manifest)
        return True

    def clear_up(self, manifest: Manifest) -> None:
        """Remove the work folder and whatever killed runs left."""
        with contextlib.suppress(StorageError):  # the dataset is whole without this
            (self._work / _MARKER).delete()
            for name in self._work.files():
                (self._work / name).delete()
            self._work.delete()
            self._sweep(set(file_names(manifest)), temporary=True)

    def _sweep(self, keep: set[str], *, temporary: bool) -> None:
        for name in self.folder.files():
            if name not in keep and name.startswith(".") == temporary and _LEFTOVER.fullmatch(name):
                (self.folder / name).delete()


def _hash(file: Location) -> str:
    digest = xxhash.xxh3_64()
    with file.open() as content:
        while chunk := content.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def _staged(number: int) -> str:
    return f"{shard_name(number)}.new"
