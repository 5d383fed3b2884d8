"""Check every file of some datasets, and list all the damage."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
from msgspec import Struct

from shardpipe.convert.engines import LocalWorkers
from shardpipe.dataset import opening, shards
from shardpipe.dataset.dataset import view_of
from shardpipe.dataset.store import Store, open_store
from shardpipe.errors import DataError
from shardpipe.format.index import MEMBER_COLUMNS, StoredTable, encode_table, member_column
from shardpipe.format.manifest import Manifest, TableFile, read_attachment, read_manifest
from shardpipe.inspection.shard_check import DamagedFile, ShardTask, check_shard
from shardpipe.sources.source import Progress
from shardpipe.storage import Location, locate

log = logging.getLogger("shardpipe")


class Verdict(Struct):
    """What `shardpipe verify --json` prints."""

    ok: bool
    samples: int
    shards: int
    bytes: int
    decoded: bool
    damaged: list[DamagedFile]


class _Target(NamedTuple):
    store: Store
    paths: set[str]  # of the shards that were named


def verify(
    urls: Sequence[str], index: str | None, *, decode: bool, workers: int | None, progress: Progress
) -> Verdict:
    """Check the index parts here, and the shards in worker processes."""
    targets = _targets(urls, index)
    named = [s for store, paths in targets for s in store.manifest.shards if s.path in paths]
    if decode:
        import shardpipe.dataset.codecs  # noqa: F401  # once, for all forked workers

        for target in targets:
            opening.check_codecs(target.store)
    size, damaged = sum(shard.bytes for shard in named), list[DamagedFile]()
    tasks = (task for target in targets for task in _tasks(target, damaged, decode=decode))
    with progress("Verifying", size) as advance:
        for shard, found in zip(named, LocalWorkers(workers).map(check_shard, tasks), strict=True):
            damaged += [found] if found else []
            advance(shard.bytes)
    damaged.sort(key=lambda each: each.file)
    samples = sum(shard.samples for shard in named)
    return Verdict(not damaged, samples, len(named), size, decode, damaged)


def _targets(urls: Sequence[str], index: str | None) -> list[_Target]:
    """Find the manifests as `open` does, which would stop at the first changed adopted shard."""
    apart = None if index is None else opening.folder_of(locate(index))
    given = None if apart is None else shards.require_index(apart)

    @functools.cache
    def manifest_for(folder: Location) -> tuple[Manifest | None, set[str]]:
        manifest = given or read_manifest(folder)
        return manifest, {shard.path for shard in manifest.shards} if manifest else set()

    found: dict[Location, _Target] = {}
    for place in opening.places(urls):
        for folder, path in _homes(place):
            manifest, paths = manifest_for(folder)
            if manifest and (path is None or path in paths):
                break
        else:
            return _opened(urls, index)
        if folder not in found:
            found[folder] = _Target(open_store(apart or folder, manifest, folder), set())
        found[folder].paths.update(paths if path is None else [path])
        if path is None:
            with contextlib.suppress(DataError):  # only its warning of unlisted shards is wanted
                shards.check_fresh(folder, manifest.shards, whole=True)
    return list(found.values())


def _homes(place: Location) -> Iterator[tuple[Location, str | None]]:
    """Yield the folders that a place may belong to and, for a shard, its path from each."""
    if not opening.is_shard(place):
        yield opening.folder_of(place), None
        return
    path = place.name
    while place.parent != place:
        place = place.parent
        yield place, path
        path = f"{place.name}/{path}"


def _opened(urls: Sequence[str], index: str | None) -> list[_Target]:
    """Have `open` say what is wrong, or index small local shards on the spot."""
    stores = [part.store for part in view_of(opening.open(urls, index=index)).parts]
    log.warning(
        "Shards without an index have no checksums to compare, so changed contents go unnoticed. "
        "Run `shardpipe index` on a sound copy."
    )
    return [_Target(store, {shard.path for shard in store.manifest.shards}) for store in stores]


def _tasks(target: _Target, damaged: list[DamagedFile], *, decode: bool) -> Iterator[ShardTask]:
    """Yield a task for each named shard, holding one part of the index at a time."""
    store, manifest = target.store, target.store.manifest
    members = sorted({field.member for field in manifest.fields.values()})
    columns = ["key", *(member_column(each, what) for each in members for what in MEMBER_COLUMNS)]
    for part in manifest.items.parts if manifest.items else ():
        _read_part(store.folder, part, ["row", "start"], damaged)
    for attachment in manifest.attachments:
        try:
            read_attachment(store.folder, attachment)
        except DataError:
            file = str(store.folder / attachment.path)
            damaged.append(DamagedFile(file, "it is missing, or its checksum is wrong", []))

    table = store.columns.table
    parts: Iterator[tuple[int, pa.Table | None]]
    if isinstance(table, StoredTable):
        parts = ((p.rows, _read_part(store.folder, p, columns, damaged)) for p in manifest.index)
    else:
        parts = iter([(table.rows, pa.concat_tables(table.scan(columns)))])
    start = count = 0
    rows = None
    for shard in manifest.shards:
        while shard.samples and start >= count:
            start, (count, rows) = start - count, next(parts)
        if shard.path in target.paths:
            own = None if rows is None else encode_table(rows.slice(start, shard.samples))
            yield ShardTask(store.shard_folder / shard.path, shard, manifest.fields, own, decode)
        start += shard.samples


def _read_part(
    folder: Location, part: TableFile, columns: list[str], damaged: list[DamagedFile]
) -> pa.Table | None:
    file = folder / part.path
    if (status := file.stat()) is None:
        cause = "it is missing"
    elif status.size != part.bytes:
        cause = f"it has {status.size:,} bytes, not {part.bytes:,}"
    else:
        with contextlib.suppress(DataError):
            return next(StoredTable(folder, [part]).scan(columns))
        cause = "its checksum, rows or columns are not the manifest's"
    damaged.append(DamagedFile(str(file), cause, []))
    return None
