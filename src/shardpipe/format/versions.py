"""A dataset's chain of manifests. Each refers to files that never change.

Version 1 is `shardpipe.json`. Whoever creates the next numbered manifest has made the next version.
A large manifest is stored as a `Delta` from an earlier one, so that a change costs its own size.
"""

import bisect
import contextlib
import re

import msgspec
import xxhash
from msgspec.structs import replace

from shardpipe.errors import DataError, StorageError
from shardpipe.format.manifest import (
    FORMAT_VERSION,
    MANIFEST_NAME,
    Delta,
    Manifest,
    checked,
    read_manifest,
    read_manifest_file,
)
from shardpipe.storage import Location

FEATURE = "versions"
ERASE = "erase"  # the change that removes the files of all versions before it
MANIFESTS, ADDED = "versions", "added"  # subfolders
APPENDED_SHARD = r"shard-x[0-9a-f]{12}-\d{6,}\.tar"

_NAME = re.compile(r"(\w{16})-(\d{6,})\.json")
_OWN = {
    MANIFESTS: _NAME.pattern,
    ADDED: r"(fields|index|items|deleted)-\w{16}\.(tar|parquet|pieces|json)|incoming-\w{16}/.*",
}
_WHOLE_BYTES = 8 << 10
_BLANK = {"kind": "", "fingerprint": "", "samples": 0, "fields": {}, "index": [], "shards": []}


def read_version(folder: Location, number: int | None = None) -> Manifest | None:
    """Read one version's manifest, by default the latest; None if the folder holds no dataset."""
    first = read_manifest(folder)
    if first is None:
        return None
    count = _latest(folder, first)
    latest = _read(folder, first, count)
    if number in (None, count):
        return latest
    if not 0 < number < count:
        known = "only version 1" if count == 1 else f"versions 1 to {count}"
        raise DataError(f"{folder} has no version {number}. It has {known}.")
    if number <= (erased := erased_up_to(latest)):
        raise DataError(
            f"Version {number} of {folder} no longer opens, since version {erased + 1} erased some of "
            "its samples from the files. Open that version or a later one."
        )
    return _read(folder, first, number)


def erased_up_to(manifest: Manifest) -> int:
    """Return the last version whose files an erasure has removed, or 0."""
    return max((n for n, each in enumerate(manifest.history, 1) if each.what == ERASE), default=0)


def publish(folder: Location, base: Manifest, new: Manifest) -> Manifest | None:
    """Commit the version after `base`. Return it, or None if another writer was first."""
    parent = xxhash.xxh3_64_hexdigest(file_of(folder, base).read())
    new = replace(new, requires=[*new.requires, FEATURE], parent=parent)
    if len(data := new.encode()) > _WHOLE_BYTES and (first := read_manifest(folder)):
        # As in a Fenwick tree: reading a version takes a file for each bit of its number.
        number = ((new.version - 1) & (new.version - 2)) + 1
        data = msgspec.json.encode(_delta(number, _read(folder, first, number), new))
    return new if file_of(folder, new).write_new(data) else None


def continues(first: Manifest, folder: Location, version: Manifest) -> bool:
    """Tell whether the versions before this one are still there, as no overwriting would leave them."""
    return FEATURE in first.requires and bool(_file(folder, first, version.version - 1).stat())


def file_of(folder: Location, manifest: Manifest) -> Location:
    return _file(folder, manifest, manifest.version)


def later_files(folder: Location) -> list[str]:
    """List all that versions after the first have put in the subfolders."""
    found = ((name, each) for name in _OWN for each in (folder / name).files(recursive=True))
    return [
        f"{name}/{each}" for name, each in found if re.fullmatch(with_temporary(_OWN[name]), each)
    ]


def with_temporary(pattern: str) -> str:
    """Extend a pattern of file names to those that the files have while they are written."""
    return rf"{pattern}|\.({pattern})\.\w+\.tmp"


def _read(folder: Location, first: Manifest, number: int) -> Manifest:
    file = _file(folder, first, number)
    found = first if number == 1 else read_manifest_file(file)
    if isinstance(found, Delta) and found.base < number:
        base = _read(folder, first, found.base)
        with contextlib.suppress(msgspec.ValidationError, AttributeError, KeyError, TypeError):
            own = msgspec.convert(_BLANK | found.changed, Manifest)
            values = {name: getattr(own, name) for name in found.changed}
            values |= {n: getattr(base, n)[:count] + values[n] for n, count in found.kept.items()}
            found = replace(base, **values)
    if found is None or (whole := checked(file, found)).version != number:
        raise DataError(f"{file} is missing, or is not version {number}. Restore the file.")
    return whole


def _delta(number: int, base: Manifest, new: Manifest) -> Delta:
    changed, kept = {}, {}
    for name, value in msgspec.structs.asdict(new).items():
        if value == (old := getattr(base, name)):
            continue
        if isinstance(value, list):
            same = (a == b for a, b in zip(old, value, strict=False))
            kept[name] = [*same, False].index(False)
        changed[name] = value[kept[name] :] if name in kept else value
    return Delta(FORMAT_VERSION, [*new.requires, "deltas"], number, changed, kept)


def _file(folder: Location, any_version: Manifest, number: int) -> Location:
    # With the fingerprint in its name, no version can outlive the dataset that it belongs to.
    name = f"{MANIFESTS}/{any_version.lineage[:16]}-{number:06d}.json"
    return folder / (name if number > 1 else MANIFEST_NAME)


def _latest(folder: Location, first: Manifest) -> int:
    if FEATURE not in first.requires:
        return 1
    try:
        names = map(_NAME.fullmatch, (folder / MANIFESTS).files())
        return max([1, *(int(m[2]) for m in names if m and first.fingerprint.startswith(m[1]))])
    except StorageError:  # a web server cannot list
        beyond = 2
        while _file(folder, first, beyond).stat():
            beyond *= 2
        numbers = range(beyond // 2 + 1, beyond)
        gone = bisect.bisect(numbers, False, key=lambda n: not _file(folder, first, n).stat())
        return beyond // 2 + gone
