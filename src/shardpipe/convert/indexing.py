"""Adopt other writers' shards: write an index for them, and leave them as they are."""

import contextlib
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec
import xxhash

from shardpipe.adoption.adopt import KIND, adopt
from shardpipe.adoption.scan import Scan, scan_file
from shardpipe.dataset import shards
from shardpipe.dataset.opening import is_shard
from shardpipe.errors import DataError, ShardpipeError
from shardpipe.format.manifest import MANIFEST_NAME, Manifest, is_inside, readable_manifest
from shardpipe.sources.source import Workers
from shardpipe.sources.splits import merged
from shardpipe.storage import Location


def find_shards(given: Sequence[Location]) -> list[Location]:
    """List the tar files among some files and folders, each once."""
    files: list[Location] = []
    for place in given:
        found = [place] if is_shard(place) else shards.shards_in(place)
        if not found:
            raise DataError(
                f"There are no tar files in {place}. Check the path; for shards in subfolders, "
                "give a pattern such as 'FOLDER/*/*.tar'."
            )
        files += found
    shards.check_uncompressed(files)
    return list(dict.fromkeys(files))


def write_index(
    files: Sequence[Location],
    out: Location | None,
    workers: Workers,
    advance: Callable[[int], object],
    *,
    overwrite: bool,
) -> tuple[Location, Manifest, Counter[str]]:
    """Index the shards into `out`, or their own folder. Return it, the manifest and notes."""
    folder, paths = shards.require_common_folder(files)
    if odd := next((path for path in paths if not is_inside(path)), None):
        raise DataError(f"An index cannot hold the path {odd!r}. Rename the shard.")
    out = out or folder
    if out.stat() is not None:
        raise DataError(f"{out} is a file. Give --out a folder for the index.")
    old = readable_manifest(out)
    if (old and old.kind != KIND) or shards.is_unfinished(out):
        raise DataError(
            f"{out} holds a dataset that shardpipe wrote, or is writing, with an index of its own. "
            "Open it as it is, or give --out another folder."
        )

    def scans() -> Iterator[tuple[str, Scan]]:
        for path, scan in zip(paths, workers.map(scan_file, files), strict=True):
            advance(scan.size)
            yield path, scan

    with tempfile.TemporaryDirectory(prefix="shardpipe-") as scratch:
        manifest, notes = adopt(scans(), Path(scratch), str(folder))
        notes += merged(paths)
        if old and not overwrite and _is_intact_twin(old, manifest, out):
            return out, old, notes
        Path(scratch, MANIFEST_NAME).write_bytes(manifest.encode())
        names = [*(part.path for part in manifest.index), MANIFEST_NAME]
        present = [name for name in names if (out / name).stat() is not None]
        same = [name for name in present if (out / name).read() == Path(scratch, name).read_bytes()]
        if same != present:
            if not overwrite:
                raise DataError(
                    f"{out} already holds another index. Give --out another folder, or pass "
                    "--overwrite to replace it."
                )
            (out / MANIFEST_NAME).delete()  # so that no manifest refers to another's parts
            same = [name for name in same if name != MANIFEST_NAME]
        for name in names:
            if name not in same:
                (out / name).write(Path(scratch, name).read_bytes())
    return out, manifest, notes


def _is_intact_twin(old: Manifest, new: Manifest, folder: Location) -> bool:
    """Tell whether a stored index says the same, though perhaps without newer derived columns."""
    if msgspec.structs.replace(old, index=new.index) != new:
        return False
    with contextlib.suppress(ShardpipeError):
        return all(xxhash.xxh3_64_hexdigest((folder / p.path).read()) == p.xxh3 for p in old.index)
    return False
