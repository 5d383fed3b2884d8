"""The folder that a conversion writes: its unfinished work, and the commit that publishes it.

Each finished shard leaves a receipt in a work folder, named after a digest of its input. A
dataset that is being replaced stays whole until every new shard is ready.
"""

import contextlib
import re
from pathlib import Path

from shardpipe.errors import DataError, StorageError
from shardpipe.format.manifest import (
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
_OWN_FILE = r"(shard-\d{6,}\.tar|(index|items)-\d{5,}\.parquet)"
_LEFTOVER = re.compile(
    rf"{_OWN_FILE}|\.({_OWN_FILE}|{re.escape(MANIFEST_NAME)})\.\w+{re.escape(TEMPORARY_SUFFIX)}"
)


def shard_name(number: int) -> str:
    """Name a shard so that brace patterns and sorting both work."""
    return f"shard-{number:06d}.tar"


class Output:
    """One dataset's folder while it is written."""

    def __init__(self, folder: Location, *, overwrite: bool) -> None:
        if folder.stat() is not None:
            raise DataError(f"{folder} is a file. Give a folder for the dataset.")
        self.folder = folder
        self._work = folder / WORK_FOLDER
        # In this order, a part that commits meanwhile is seen either as work or as a manifest.
        self._files = folder.files()
        self._work_files = self._work.files()
        self.holds_dataset = (folder / MANIFEST_NAME).stat() is not None
        shards = [name for name in self._files if name.endswith(".tar")]
        if shards and not (overwrite or self.holds_dataset or self._work_files):
            raise DataError(
                f"{folder} already holds tar files, such as {shards[0]}, that would mix with the "
                "new shards. Choose another folder, or pass --overwrite."
            )
        self._receipts: dict[str, list[str]] = {}
        for name in self._work_files:
            if name.endswith(".parquet"):
                self._receipts.setdefault(name.partition("-")[0], []).append(name)
        self._begun = _MARKER in self._work_files

    def receipt(self, number: int, digest: str) -> Location:
        """Where the receipt for this input of this shard is kept."""
        return self._work / f"{number:06d}-{digest}.parquet"

    def size_on_disk(self, number: int) -> int | None:
        """The size of what an earlier run left as this shard."""
        status = self._work_files.get(_staged(number)) or self._files.get(shard_name(number))
        return status.size if status else None

    def receipts_found(self, number: int) -> list[str]:
        """The names of the receipts that earlier runs left for this shard."""
        return self._receipts.get(f"{number:06d}", [])

    def claim(self, number: int) -> Location:
        """Forget earlier work on a shard, and return where to write it."""
        if not self._begun:
            (self._work / _MARKER).write(_MARKER_TEXT)
            self._begun = True
        for name in (*self.receipts_found(number), _staged(number)):
            if name in self._work_files:
                (self._work / name).delete()
        return (
            self._work / _staged(number) if self.holds_dataset else self.folder / shard_name(number)
        )

    def count_missing(self, receipts: list[Location]) -> int:
        """Count the shards that no part has finished yet."""
        present = self._work.files()
        return sum(receipt.name not in present for receipt in receipts)

    def committed_by_another(self) -> bool:
        """Tell whether another part has committed and begun to clear up."""
        return (self._work / _MARKER).stat() is None and readable_manifest(self.folder) is not None

    def commit(self, manifest: Manifest, scratch: Path) -> None:
        """Publish the shards, the tables in `scratch` and, last, the manifest.

        Two parts may do this at once: they write the same bytes.
        """
        if self.holds_dataset:
            (self.folder / MANIFEST_NAME).delete()
        staged = self._work.files()
        for shard in manifest.shards:
            if (name := f"{shard.path}.new") in staged:
                try:
                    (self._work / name).move(self.folder / shard.path)
                except StorageError:
                    if (self._work / name).stat() is not None:
                        raise
        for table in sorted(scratch.iterdir()):
            (self.folder / table.name).write(table.read_bytes())
        self._sweep(set(file_names(manifest)), temporary=False)  # so `*.tar` is the dataset
        (self.folder / MANIFEST_NAME).write(manifest.encode())
        self.clear_up(manifest)

    def clear_up(self, manifest: Manifest) -> None:
        """Remove the work folder and whatever killed runs left."""
        with contextlib.suppress(StorageError):  # the dataset is whole without this
            (self._work / _MARKER).delete()
            for name in self._work.files():
                (self._work / name).delete()
            self._work.delete()
            self._sweep(set(file_names(manifest)), temporary=True)

    def _sweep(self, keep: set[str], *, temporary: bool) -> None:
        # Only temporary files older than this run: newer ones may be another part's commit.
        for name in self._files if temporary else self.folder.files():
            if name not in keep and name.startswith(".") == temporary and _LEFTOVER.fullmatch(name):
                (self.folder / name).delete()


def _staged(number: int) -> str:
    return f"{shard_name(number)}.new"
