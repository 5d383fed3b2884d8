"""The record of deleted samples: a hash of each key, under the shard that still holds its bytes.

Each deletion adds an attachment. A folded copy has one with all the hashes, under no shard.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import msgspec
import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from shardpipe.format import versions
from shardpipe.format.manifest import Manifest, read_attachment
from shardpipe.format.parts import StoredTable
from shardpipe.storage import Location

FOLDED_NAME = "attached-deleted.json"

Hashes = NDArray[np.uint64]
#: The hashes of deleted keys, by the path of a shard.
Deleted = dict[str, set[int]]

_NAME = re.compile(rf"{FOLDED_NAME}|{versions.ADDED}/deleted-\w+\.json")


def hashes(keys: Iterable[str]) -> Hashes:
    """Hash keys as the record has them."""
    return np.fromiter((xxhash.xxh3_64_intdigest(key.encode()) for key in keys), np.uint64)


def keys_of(folder: Location, manifest: Manifest) -> pa.ChunkedArray:
    """Return the keys of one version."""
    return pa.concat_tables(StoredTable(folder, manifest.index).scan(["key"]))["key"]


def hashes_of(folder: Location, manifest: Manifest) -> Hashes:
    """Return the hash of each of a version's keys."""
    return hashes(key for chunk in keys_of(folder, manifest).chunks for key in chunk.to_pylist())


def encode(deleted: Mapping[str, Iterable[int]]) -> bytes:
    """Return an attachment's bytes."""
    return msgspec.json.encode(
        {path: [f"{n:016x}" for n in sorted(s)] for path, s in deleted.items()}
    )


def is_recorded(manifest: Manifest) -> bool:
    """Tell whether a version's deletions are all on record, unlike those that release 0.2 made."""
    return any(each.path.startswith(versions.ADDED) for each in manifest.attachments) or not any(
        change.what == "delete" for change in manifest.history
    )


def read(folder: Location, manifest: Manifest) -> Deleted:
    """Return all that was deleted up to a version."""
    deleted: Deleted = defaultdict(set)
    for each in manifest.attachments:
        if _NAME.fullmatch(each.path):
            found = msgspec.json.decode(read_attachment(folder, each), type=dict[str, list[str]])
            for path, texts in found.items():
                deleted[path].update(int(text, 16) for text in texts)
    for number, change in enumerate([] if is_recorded(manifest) else manifest.history, 1):
        if change.what == "delete":
            before, after = (
                versions.read_version(folder, n) or manifest for n in (number, number + 1)
            )
            old = hashes_of(folder, before)
            for path, own in by_shard(before, old, ~np.isin(old, hashes_of(folder, after))).items():
                deleted[path] |= own
    return deleted


def by_shard(manifest: Manifest, keys: Hashes, gone: NDArray[np.bool_]) -> Deleted:
    """Sort the hashes of some of a version's rows by their shards."""
    ends, found = np.cumsum([shard.samples for shard in manifest.shards]), defaultdict(set)
    owners = ends.searchsorted(np.flatnonzero(gone), "right")
    for owner, key in zip(owners.tolist(), keys[gone].tolist(), strict=True):
        found[manifest.shards[owner].path].add(key)
    return found


def all_hashes(deleted: Deleted) -> Hashes:
    """Return the hashes of a record, in order."""
    return np.array(sorted(set().union(*deleted.values())), np.uint64)
