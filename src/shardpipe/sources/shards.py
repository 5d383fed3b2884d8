"""Tar shards and datasets as a source: compressed, from a command, plain, or shardpipe's own."""

import contextlib
import functools
import itertools
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

import pyarrow as pa
import xxhash

from shardpipe.adoption.adopt import KIND, adopt
from shardpipe.adoption.scan import Scan, scan_file
from shardpipe.dataset import opening, shards
from shardpipe.dataset.store import SegmentStore, Store
from shardpipe.errors import DataError, UsageError
from shardpipe.format import index
from shardpipe.format.manifest import ATTACHMENT_NAME, Field, read_attachment
from shardpipe.format.record import Record
from shardpipe.format.tar import BLOCK, MAX_EXTENSION, Placed, packed_size
from shardpipe.format.walk import compression
from shardpipe.sources.scratch import scratch_file
from shardpipe.sources.source import ItemTable, Note, Piece, Progress, Source, Workers
from shardpipe.sources.splits import merged
from shardpipe.sources.unpacking import unpack, unpack_output
from shardpipe.storage import Location, locate

_RUN_BYTES = 4 << 20


class RecordTransform(Protocol):
    """Makes any number of records of a stored one. It is pickled for the workers."""

    options: dict[str, Any]
    stamp: str

    def __call__(self, record: Record, position: int) -> list[Record]: ...


class _File(NamedTuple):
    """Where a shard's plain bytes are."""

    label: str
    location: Location
    start: int = 0
    spooled: bool = False


class _Sample(NamedTuple):
    key: str
    members: Mapping[str, Placed]
    columns: dict[str, Any]


class _Run(NamedTuple):
    """Neighbouring samples of one shard."""

    file: _File
    fields: Mapping[str, Field]
    position: int
    samples: list[_Sample]
    payloads: list[dict[str, bytes]] | None = None  # for a worker that cannot reach the file


@contextlib.contextmanager
def open_source(
    src: str,
    out: Location,
    workers: Workers,
    progress: Progress,
    *,
    shard_bytes: int,
    fields: Collection[str] = (),
    transform: RecordTransform | None = None,
) -> Iterator[Source]:
    """Survey what the user typed as SRC. Its scratch files last until the block ends."""
    with contextlib.ExitStack() as stack:
        inputs: list[tuple[Store, list[_File]]] = []
        notes: Counter[str] = Counter()
        for found in _find(src, out):
            if isinstance(found, Store):
                opening.check_codecs(found)
                places = [found.shard_folder / shard.path for shard in found.manifest.shards]
                inputs.append((found, [_File(str(place), place) for place in places]))
            else:
                with progress("Reading", None) as advance:
                    inputs.append(_survey(found, stack, workers, advance, notes))
        stores = [store for store, _ in inputs]
        notes += merged(file.label for _, files in inputs for file in files)
        first = opening.view_of_stores(stores).manifest  # which refuses what cannot be joined
        items = first.items
        if items and (transform or (fields and items.field not in fields)):
            raise UsageError(
                f"{stores[0].folder} is a dataset of segments, which cannot be transformed or lose "
                f"{items.field!r}. Write its samples anew with shardpipe.write()."
            )
        chosen = [_chosen(store, fields, copied=transform is None) for store in stores]
        manifests = [store.manifest for store in stores]
        runs = _runs(inputs, chosen, min(_RUN_BYTES, shard_bytes // 32))
        stays = first.length and (transform is None or first.length.unit == "seconds")
        yield Source(
            name="The output of pipe:" if src.startswith("pipe:") else inputs[0][1][0].label,
            kind="samples" if transform or first.kind == KIND else first.kind,
            pieces=(_piece(run, transform) for run in runs),
            embed_bytes=_embed_bytes,
            read=functools.partial(_read, transform=transform),
            options=_agreed([each.options for each in manifests])
            | ({"fields": sorted(fields)} if fields else {})
            | (transform.options if transform else {}),
            info=_agreed([each.info for each in manifests]),
            length=first.length if stays else None,
            items=ItemTable(items.field, items.length, lambda: _items(stores)) if items else None,
            attachments=_attachments(stores),
            total_size=sum(shard.bytes for each in manifests for shard in each.shards),
            notes=notes,
        )


def _find(src: str, out: Location) -> Iterator[Store | Sequence[Location | str]]:
    """Yield datasets, and runs of tar files or of commands."""
    if src.startswith("pipe:"):
        yield [each.removeprefix("pipe:") for each in opening.expand(src)]
        return
    found = list(opening.datasets_and_shards(opening.places(src)))
    for each in found:
        folders = [each.folder] if isinstance(each, Store) else {file.parent for file in each}
        if any(_same(folder, out) for folder in folders):
            raise UsageError(f"{out} holds the source, which is never changed. Choose another OUT.")
    for each in found:
        if isinstance(each, list) and (stores := shards.indexed_shards(each)):
            yield from stores
        else:
            yield each


def _same(one: Location, other: Location) -> bool:
    if one.path is not None and other.path is not None:
        return one.path.resolve() == other.path.resolve()
    return str(one) == str(other)


def _survey(
    given: Sequence[Location | str],
    stack: contextlib.ExitStack,
    workers: Workers,
    advance: Callable[[int], object],
    notes: Counter[str],
) -> tuple[Store, list[_File]]:
    """Index shards that have no index, unpacking those that cannot be read in place."""
    stored = [each for each in given if isinstance(each, Location)]
    shards.check_finished(stored)
    shards.total_size(stored)  # names a missing one before any is read
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shardpipe-")))
    scratch, spool = stack.enter_context(scratch_file())
    plain = [isinstance(each, Location) and not _is_compressed(each) for each in given]
    in_place = [each for each in itertools.compress(given, plain) if isinstance(each, Location)]
    scanned = workers.map(scan_file, in_place)
    files: list[_File] = []

    def scans() -> Iterator[tuple[str, Scan]]:
        for number, each in enumerate(given):
            if isinstance(each, str):
                label = "the pipe: command"
                if len(given) > 1:
                    label += f" for shard {number + 1}"
                files.append(_File(f"The output of {label}", spool, scratch.tell(), True))
                scan = unpack_output(each, label, scratch)
            elif plain[number]:
                files.append(_File(str(each), each))
                scan = next(scanned)
            else:
                files.append(_File(str(each), spool, scratch.tell(), True))
                with each.open() as stream:
                    scan = unpack(stream, str(each), scratch)
            advance(scan.size)
            yield str(number), scan
        next(scanned, None)  # lets the workers go

    label = "The output of pipe:" if isinstance(given[0], str) else str(given[0])
    manifest, found = adopt(scans(), folder, label)
    notes += found
    return Store(locate(folder), manifest), files


def _is_compressed(file: Location) -> bool:
    with file.open() as stream:
        return compression(stream.read(BLOCK)) is not None


def _chosen(store: Store, names: Collection[str], *, copied: bool) -> dict[str, Field]:
    fields = store.manifest.fields
    if unknown := sorted(set(names) - set(fields)):
        raise UsageError(f"--fields names {unknown[0]!r}, but the fields are {list(fields)}.")
    fields = {name: field for name, field in fields.items() if name in names or not names}
    for name, field in fields.items():
        if copied and (len(field.member.encode()) > MAX_EXTENSION or "/" in field.member):
            raise DataError(
                f"The extension of the field {name!r} is longer than the limit of {MAX_EXTENSION} "
                "bytes, or has a slash. Leave it out with --fields, or use a --transform."
            )
    return fields


def _agreed(dicts: list[dict[str, Any]]) -> dict[str, Any]:
    return {k: value for k, value in dicts[0].items() if all(d.get(k) == value for d in dicts)}


def _attachments(stores: list[Store]) -> dict[str, bytes]:
    """Read those that all have. Under any other name, one could replace a shard or a user's file."""
    return {
        each.path: read_attachment(stores[0].folder, each)
        for each in stores[0].manifest.attachments
        if re.fullmatch(ATTACHMENT_NAME, each.path)
        and all(each in store.manifest.attachments for store in stores)
    }


def _runs(
    inputs: list[tuple[Store, list[_File]]], chosen: list[dict[str, Field]], run_bytes: int
) -> Iterator[_Run]:
    position = 0
    for (store, files), fields in zip(inputs, chosen, strict=True):
        samples = _samples(store, fields)
        for file, shard in zip(files, store.manifest.shards, strict=True):
            run: list[_Sample] = []
            filled = 0
            for number, sample in enumerate(itertools.islice(samples, shard.samples), 1):
                run.append(sample)
                filled += _size(sample)
                if filled >= run_bytes or number == shard.samples:
                    yield _Run(file, fields, position, run)
                    position, run, filled = position + len(run), [], 0


def _samples(store: Store, fields: Mapping[str, Field]) -> Iterator[_Sample]:
    table = store.columns.table
    public = [name for name in table.schema.names if name != "key" and not name.startswith("_")]
    members = {
        member: [index.member_column(member, what) for what in index.MEMBER_COLUMNS]
        for member in sorted({field.member for field in fields.values()})
    }
    for part in table.scan(["key", *public, *itertools.chain(*members.values())]):
        for batch in part.to_batches(4096):
            for row in batch.to_pylist():
                placed = {
                    member: Placed(*map(row.get, names))
                    for member, names in members.items()
                    if row[names[0]] is not None
                }
                yield _Sample(row["key"], placed, {name: row[name] for name in public})


def _size(sample: _Sample) -> int:
    return packed_size(*(each.size for each in sample.members.values()))


def _piece(run: _Run, transform: RecordTransform | None) -> Piece:
    content = [
        (sample.key, sample.columns, [(name, each.xxh3) for name, each in sample.members.items()])
        for sample in run.samples
    ]
    what = repr((content, run.fields, transform and (transform.stamp, run.position)))
    return Piece(sum(map(_size, run.samples)), xxhash.xxh3_128_hexdigest(what.encode()), run)


def _embed_bytes(run: _Run) -> _Run:
    return run._replace(payloads=list(_payloads(run))) if run.file.spooled else run


def _payloads(run: _Run) -> Iterator[dict[str, bytes]]:
    def read(stream: IO[bytes], placed: Placed) -> bytes:
        stream.seek(run.file.start + placed.offset)
        return stream.read(placed.size)

    with run.file.location.open() as stream:
        for sample in run.samples:
            # A remote file is slow to read backwards.
            in_order = sorted(sample.members.items(), key=lambda item: item[1].offset)
            yield dict(sorted((member, read(stream, placed)) for member, placed in in_order))


def _read(run: _Run, transform: RecordTransform | None) -> Iterator[Record | Note | DataError]:
    for number, members in enumerate(run.payloads or _payloads(run)):
        sample = run.samples[number]
        records = [Record(sample.key, members, run.fields, sample.columns)]
        try:
            for member, payload in members.items():
                if xxhash.xxh3_64_intdigest(payload) != sample.members[member].xxh3:
                    raise ValueError(
                        f"the checksum of its {member!r} is not the one in the index. Copy the "
                        "shard again"
                    )
            if transform:
                records = transform(records[0], run.position + number)
            elif lacking := [n for n, field in run.fields.items() if field.member not in members]:
                raise ValueError(
                    f"it lacks {lacking[0]!r}, and all samples of a dataset need the same fields. "
                    "Keep the common ones with --fields, or fill the gap in a --transform"
                )
        except ValueError as error:
            yield DataError(f"{run.file.label}, sample {sample.key!r}: {str(error).rstrip('.')}.")
        else:
            yield from records
            if not records:
                yield Note("samples that the transform skipped")


def _items(stores: list[Store]) -> Iterator[pa.Table]:
    first = 0
    for store in stores:
        assert isinstance(store, SegmentStore)
        for part in store.segments.table.scan(["row", "start"]):
            yield part.set_column(
                0, "row", pa.array(index.to_numpy(part["row"], missing=0) + first)
            )
        first += store.manifest.samples
