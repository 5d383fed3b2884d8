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

from shardpipe.errors import DataError
from shardpipe.format import versions
from shardpipe.format.manifest import Attachment, Manifest, read_attachment
from shardpipe.format.parts import StoredTable
from shardpipe.storage import Location
from shardpipe.writing.revision import Revision

FOLDED_NAME = "attached-deleted.json"

Hashes = NDArray[np.uint64]
#: The hashes of deleted keys, by the path of a shard.
Deleted = dict[str, set[int]]

_NAME = re.compile(rf"{FOLDED_NAME}|{versions.ADDED}/deleted-\w+\.json")


def hashes(keys: Iterable[str]) -> Hashes:
    return np.fromiter((xxhash.xxh3_64_intdigest(key.encode()) for key in keys), np.uint64)


def keys_of(folder: Location, manifest: Manifest) -> pa.ChunkedArray:
    return StoredTable(folder, manifest.index).read(["key"])["key"]


def refuse(keys: pa.ChunkedArray, wrong: NDArray[np.bool_], cause: str) -> None:
    if wrong.any():
        raise DataError(
            f"{np.count_nonzero(wrong):,} of {len(keys):,} keys {cause}, such as "
            f"{keys[int(wrong.argmax())].as_py()!r}. Nothing was changed; correct or remove their rows."
        )


def hashes_of(folder: Location, manifest: Manifest) -> Hashes:
    return hashes(key for chunk in keys_of(folder, manifest).chunks for key in chunk.to_pylist())


def encode(deleted: Mapping[str, Iterable[int]]) -> bytes:
    texts = {path: [f"{n:016x}" for n in sorted(each)] for path, each in deleted.items()}
    return msgspec.json.encode(texts)


def record(revision: Revision, now: Deleted) -> list[Attachment]:
    """Return the next version's attachments, with one for these keys."""
    before = {} if _is_recorded(revision.base) else read(revision.folder, revision.base)
    both = {path: before.get(path, set()) | now.get(path, set()) for path in before | now}
    return [*revision.base.attachments, revision.attach("deleted", encode(both))]


def _is_recorded(manifest: Manifest) -> bool:
    """Tell whether a version's deletions are all on record, unlike those that release 0.2 made."""
    has_record = any(each.path.startswith(versions.ADDED) for each in manifest.attachments)
    return has_record or all(change.what != "delete" for change in manifest.history)


def read(folder: Location, manifest: Manifest) -> Deleted:
    """Return all that was deleted up to a version."""
    deleted: Deleted = defaultdict(set)
    for each in manifest.attachments:
        if _NAME.fullmatch(each.path):
            found = msgspec.json.decode(read_attachment(folder, each), type=dict[str, list[str]])
            for path, texts in found.items():
                deleted[path].update(int(text, 16) for text in texts)
    for number, change in enumerate([] if _is_recorded(manifest) else manifest.history, 1):
        if change.what == "delete":
            before = versions.read_version(folder, number) or manifest
            after = versions.read_version(folder, number + 1) or manifest
            old = hashes_of(folder, before)
            for path, own in by_shard(before, old, ~np.isin(old, hashes_of(folder, after))).items():
                deleted[path] |= own
    return deleted


def by_shard(manifest: Manifest, keys: Hashes, gone: NDArray[np.bool_]) -> Deleted:
    """Sort the hashes of some of a version's rows by their shards."""
    owners, found = manifest.shard_numbers(np.flatnonzero(gone)), defaultdict(set)
    for owner, key in zip(owners.tolist(), keys[gone].tolist(), strict=True):
        found[manifest.shards[owner].path].add(key)
    return found


def all_hashes(deleted: Deleted) -> Hashes:
    """Return the hashes of a record, in order."""
    return np.array(sorted(set().union(*deleted.values())), np.uint64)
