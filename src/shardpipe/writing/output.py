"""The folder that a conversion writes: its unfinished work, and the commit that publishes it.

Each finished group of shards leaves a receipt in a work folder, named after a digest of its input. A
dataset that is being replaced stays whole until every new shard is ready. Object stores have no
locks, so every step here has to be safe while other parts take any of theirs. Of two different
conversions into one folder, the slower normally stops with an error; if not, checksums fail on reading.
"""

import contextlib
import re
from collections import defaultdict
from pathlib import Path

import xxhash

from shardpipe.errors import DataError, StorageError
from shardpipe.format import versions
from shardpipe.format.manifest import (
    ATTACHMENT_NAME,
    MANIFEST_NAME,
    WORK_FOLDER,
    Manifest,
    Shard,
    file_names,
    readable_manifest,
)
from shardpipe.storage import Location, Stat
from shardpipe.storage.local import TEMPORARY_SUFFIX
from shardpipe.writing.sharding import Destination, Receipt, group_of

_STAGED = ".new"
_MARKER = "README"
_MARKER_TEXT = b"An unfinished shardpipe conversion. Run the same command again to finish it.\n"
_OWN_FILE = r"(shard-\d{6,}(_\d{4,})?\.tar|(index|items)-\d{5,}\.(parquet|pieces)"
_OWN_FILE += rf"|{ATTACHMENT_NAME}|{versions.APPENDED_SHARD})"
_RECEIPT = re.compile(r"(\d+)-\w+\.parquet")
_STAGED_SHARD = re.compile(rf"shard-\d+(_\d+)?\.tar\{_STAGED}")
_LEFTOVER = re.compile(
    rf"{_OWN_FILE}|\.({_OWN_FILE}|{re.escape(MANIFEST_NAME)})\.\w+{re.escape(TEMPORARY_SUFFIX)}"
)


class Listing:
    """What a dataset's folder and its work folder held at one moment."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        # Shards move from the work folder to the other, so in this order none is missed.
        self.work_files = (folder / WORK_FOLDER).files()
        self.files = folder.files()
        self.receipts: defaultdict[int, list[str]] = defaultdict(list)  # names, by group
        for name in self.work_files:
            if match := _RECEIPT.fullmatch(name):
                self.receipts[int(match[1])].append(name)
        self.staged = {group_of(name) for name in self.work_files if _STAGED_SHARD.fullmatch(name)}

    def has_shards(self, number: int, receipt: Receipt) -> bool:
        """Tell whether the files that a commit would publish are those of this receipt."""
        alone = len(self.receipts[number]) == 1
        return all(
            not shard.samples or self._has(shard, written if alone else None)
            for shard, written in zip(receipt.shards, receipt.written, strict=True)
        )

    def _has(self, shard: Shard, written: Stat | None) -> bool:
        final, staged = self._folder / shard.path, self.work_files.get(shard.path + _STAGED)
        if written and written == (staged or self.files.get(shard.path)):
            return True
        # Something else has written it too, and shards of other content often have equal sizes.
        if staged:
            with contextlib.suppress(StorageError):  # another part's commit has just moved it
                return file_hash(self._folder / WORK_FOLDER / (shard.path + _STAGED)) == shard.xxh3
        return final.stat() is not None and file_hash(final) == shard.xxh3


class Output:
    """One dataset's folder while it is written."""

    def __init__(self, folder: Location, *, overwrite: bool) -> None:
        if folder.stat() is not None:
            raise DataError(f"{folder} is a file. Give a folder for the dataset.")
        self.folder = folder
        self.work = folder / WORK_FOLDER
        self._manifest = folder / MANIFEST_NAME
        self.found = Listing(folder)
        # In this order, another part's shards are explained either by its work or by its manifest.
        self._begun = (self.work / _MARKER).stat() is not None
        self._replacing = self._manifest.stat()
        self.holds_dataset = self._replacing is not None
        shards = [name for name in self.found.files if name.endswith(".tar")]
        if shards and not (overwrite or self.holds_dataset or self._begun or self.found.work_files):
            raise DataError(
                f"{folder} already holds tar files, such as {shards[0]}, that would mix with the "
                "new shards. Choose another folder, or pass --overwrite."
            )

    def receipt(self, number: int, digest: str) -> Location:
        """Where the receipt for this input of this group is kept."""
        return self.work / f"{number:06d}-{digest}.parquet"

    def claim(self, number: int, receipt: Location) -> Destination:
        """Forget earlier work on a group, and return where to write it."""
        if not self._begun:
            (self.work / _MARKER).write(_MARKER_TEXT)
            self._begun = True
        for name in self.found.receipts[number]:
            (self.work / name).delete()
        # A staged shard is replaced, never removed: a commit under way may be counting on it.
        staged = self.holds_dataset or number in self.found.staged
        folder, suffix = (self.work, _STAGED) if staged else (self.folder, "")
        return Destination(folder, suffix, receipt, self._manifest, self._replacing)

    def committed_meanwhile(self) -> Manifest | None:
        """Return the manifest, if it was written since this run began."""
        # An object's version may be a hash, which writing the same manifest again does not change.
        cleared = self._begun and (self.work / _MARKER).stat() is None
        if cleared or self._manifest.stat() != self._replacing:
            return readable_manifest(self.folder)
        return None

    def commit(self, manifest: Manifest, scratch: Path) -> bool:
        """Publish the shards, the files in `scratch` and, last, the manifest.

        Two parts may do this at once, since they write the same bytes. Return False if another run's
        manifest stands in place of this one.
        """
        status = self._manifest.stat()
        if status not in (None, self._replacing):
            return False
        if status is not None:
            self._manifest.delete()
        staged = self.work.files()
        for shard in manifest.shards:
            if (name := shard.path + _STAGED) in staged:
                try:
                    (self.work / name).move(self.folder / shard.path)
                except StorageError:
                    if (self.work / name).stat() is not None:
                        raise
        for file in sorted(scratch.iterdir()):
            (self.folder / file.name).write(file.read_bytes())
        leftovers = versions.later_files(self.folder) + self._leftovers(manifest, temporary=False)
        # Look for a manifest after listing: if another run has committed, these may be an append's.
        if self._manifest.stat() is None:
            for leftover in leftovers:  # so that `*.tar` is the dataset
                leftover.delete()
        if not self._manifest.write_first(manifest.encode()):
            return False
        self.clear_up(manifest)
        return True

    def clear_up(self, manifest: Manifest) -> None:
        """Remove the work folder and whatever killed runs left."""
        with contextlib.suppress(StorageError):  # the dataset is whole without this
            (self.work / _MARKER).delete()
            for name in self.work.files():
                (self.work / name).delete()
            self.work.delete()
            for file in self._leftovers(manifest, temporary=True):
                file.delete()

    def _leftovers(self, manifest: Manifest, *, temporary: bool) -> list[Location]:
        keep = set(file_names(manifest))
        return [
            self.folder / name
            for name in self.folder.files()
            if name not in keep and name.startswith(".") == temporary and _LEFTOVER.fullmatch(name)
        ]


def file_hash(file: Location) -> str:
    """Read a file, and return its checksum as a manifest has those of shards."""
    digest = xxhash.xxh3_64()
    with file.open() as content:
        while chunk := content.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
