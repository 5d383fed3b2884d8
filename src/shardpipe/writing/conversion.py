"""Convert one source: choose shard boundaries, have the shards staged, and commit."""

import functools
import itertools
import tempfile
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import msgspec
import xxhash

import shardpipe
from shardpipe.errors import DataError, StorageError
from shardpipe.format import pictures
from shardpipe.format.conform import conform, lift
from shardpipe.format.manifest import (
    MANIFEST_NAME,
    WORK_FOLDER,
    Manifest,
    Shard,
    list_attachments,
    read_attachment,
    readable_manifest,
)
from shardpipe.format.parts import StoredTable, lacks_pieces
from shardpipe.options import spelled
from shardpipe.storage import Location
from shardpipe.tables.files import changed_meanwhile
from shardpipe.writing.ahead import portable, read_ahead
from shardpipe.writing.delivery import Delivery
from shardpipe.writing.engines import LocalWorkers, drain
from shardpipe.writing.grouping import Grouping
from shardpipe.writing.probing import probed
from shardpipe.writing.settings import Settings
from shardpipe.writing.sharding import (
    Destination,
    GroupTask,
    Receipt,
    group_of,
    pack,
    read_receipt,
    read_whole,
)
from shardpipe.writing.source import Adapter, Item, Source, read_item
from shardpipe.writing.transaction import RECEIPT, UPLOADING, Transaction, foreign_uploads

_FEW_GROUPS = 8  # with this few, one group per worker would leave workers idle for long

#: What staged shards are for: the folder's only dataset, a change beside others, or a comparison.
Purpose = Literal["dataset", "change", "comparison"]


@dataclass
class Summary:
    """How a conversion ended."""

    manifest: Manifest | None = None  # None while other parts have shards to write
    unchanged: bool = False  # the folder held this very dataset already
    appended: int | None = None  # how many samples were added to those that the folder held
    kept_shards: int = 0
    redone_shards: int = 0  # finished earlier, but perhaps from other input
    missing_shards: int = 0
    foreign_shards: int = 0  # of the missing: finished, but from another source or other options
    skipped: list[str] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)


def convert(
    source: Source, out: Location, settings: Settings, advance: Callable[[int], object] = int
) -> Summary:
    """Write a source as a dataset, reporting progress in the sizes of its items."""
    transaction = Transaction(out)
    staging = Staging(source, transaction, settings, advance, "dataset")
    if MANIFEST_NAME in (found := staging.found) and not settings.overwrite:
        return _compare(Staging(source, transaction, settings, advance, "comparison"))
    if not settings.overwrite:
        check_no_other_shards(out, found)
    elif uploads := foreign_uploads(found, ()):
        transaction.discard(uploads)
    try:
        if (delivery := staging.run()) and (manifest := staging.create(delivery)):
            staging.summary.manifest = manifest
            transaction.discard(transaction.listing())
            return staging.summary
    except StorageError:
        # Whoever commits removes the receipts and temporary files that other runs are using.
        if not staging.was_overtaken():
            raise
    if staging.was_overtaken():
        if not staging.fits(theirs := readable_manifest(out)):
            staging.discard()
            raise DataError(
                f"Another run has just written to {out}. Give all parts the same source and options, "
                "and each conversion a folder of its own. Run again to check what it holds."
            )
        staging.summary.manifest = theirs
    return staging.finish()


def check_no_other_shards(out: Location, found: Mapping[str, object]) -> None:
    """Refuse to start a dataset among tar files that no conversion has left."""
    shards = [name for name in found if name.endswith(".tar")]
    if shards and not any(name.startswith((WORK_FOLDER, MANIFEST_NAME)) for name in found):
        raise DataError(
            f"{out} already holds tar files, such as {shards[0]}, that would mix with the new "
            f"shards. Choose another folder, or pass {spelled('overwrite', True)}."
        )


class Staging:
    """Stages one part's shards. Each group leaves a receipt, named after a digest of its recipe."""

    def __init__(
        self,
        source: Source,
        transaction: Transaction,
        settings: Settings,
        advance: Callable[[int], object],
        purpose: Purpose,
    ) -> None:
        if source.work.opaque and settings.part[1] > 1 and purpose != "comparison":
            source = probed(source, settings)
        self.source, self.transaction, self.settings = source, transaction, settings
        self.summary = Summary()
        self._folder, self._advance, self._purpose = transaction.folder, advance, purpose
        self.found = {} if purpose == "comparison" else transaction.listing()
        self._by_group = _by_group(self.found)
        self._paths: list[str] = []  # of all parts' receipts
        self._own: dict[int, Receipt] = {}  # this part's, kept or written
        self._unlisted: list[str] = []  # bad samples that never became items
        self._in_flight: deque[tuple[int, list[int]]] = deque()  # each task's group and item sizes
        self.is_packed = False

    def run(self) -> Delivery | None:
        """Stage this part's shards. Return those of all parts, unless some are still missing."""
        self._pack()
        for file, status in self.source.watched.items():
            if file.stat() != status:
                raise changed_meanwhile(str(file))
        if self._purpose == "comparison" and self.settings.part[1] > 1:
            return None
        if (receipts := self._receipts()) is None:
            return None
        summary = self.summary
        summary.skipped, summary.notes = list(self._unlisted), self.source.notes.copy()
        for receipt in receipts:
            self._count_errors(receipt)
            summary.notes.update(receipt.notes)
        delivery = Delivery(
            self.source, self._folder, dict(zip(self._paths, receipts, strict=True))
        )
        absent = [name for name in self.settings.columns if name not in delivery.schema.names]
        if absent and delivery.shards:
            raise DataError(
                f"No sample of {self.source.name} has a number or string {absent[0]!r} for the index."
            )
        return delivery

    def create(self, delivery: Delivery) -> Manifest | None:
        """Commit a delivery as the first version. Return None if another writer has prevented that."""
        if not delivery.shards:
            raise self.empty()
        if foreign := foreign_uploads(self.transaction.listing(), delivery.needs):
            raise StorageError(
                f"Another conversion is writing to {self._folder}, as {foreign[0]} shows. If it has "
                f"stopped, pass {spelled('overwrite', True)}."
            )
        with tempfile.TemporaryDirectory(prefix="shardpipe-") as scratch:
            manifest = delivery.describe(Path(scratch))
            arguments = Path(scratch), delivery.staged, delivery.needs
            won = self.transaction.create(manifest, *arguments, overwrite=self.settings.overwrite)
        return manifest if won else None

    def discard(self) -> None:
        """Remove the staged files of all parts."""
        found, own = self.transaction.listing(), tuple(self._paths)
        self.transaction.discard(path for path in found if path.startswith(own))

    def was_cleared(self) -> bool:
        """Tell whether this part's receipts are gone, as they are once another part has committed."""
        found = self.transaction.listing()
        return MANIFEST_NAME in found and any(self._paths[n] not in found for n in self._own)

    def was_overtaken(self) -> bool:
        """Tell whether another run has committed a first version since this one began."""
        status = (self._folder / MANIFEST_NAME).stat()
        return status not in (None, self.found.get(MANIFEST_NAME)) or self.was_cleared()

    def holder(self, manifest: Manifest) -> Manifest | None:
        """Return a manifest if it has all of this part's shards, under any names."""
        own = {shard.xxh3 for receipt in self._own.values() for shard in receipt.shards}
        return manifest if own <= {shard.xxh3 for shard in manifest.shards} else None

    def fits(self, manifest: Manifest | None) -> bool:
        """Tell whether a manifest is of this source, as far as this part's shards can show."""
        if manifest is None or not self.is_packed:
            return False
        source, listed = self.source, defaultdict[int, list[Shard]](list)
        for shard in manifest.shards:
            listed[group_of(shard.path)].append(shard)
        facts = msgspec.json.decode(
            msgspec.json.encode([source.facts.kind, source.facts.options, source.facts.info])
        )
        return (
            [manifest.kind, manifest.options, manifest.info] == facts
            and manifest.attachments == list_attachments(source.facts.attachments)
            and set(listed) <= set(range(len(self._paths)))
            and all(listed[number] == each.shards for number, each in self._own.items())
        )

    def finish(self) -> Summary:
        """Clear up after a commit. Raise if there was none, and there are no parts to wait for."""
        if self.summary.manifest is not None:
            self.discard()
        elif self.settings.part[1] == 1:
            raise StorageError(
                f"Shards that were just written to {self._folder} are gone. Check that no other run "
                "writes there and that all workers share the folder, and run again."
            )
        return self.summary

    def empty(self) -> DataError:
        """Return the error for a source that gave no sample."""
        skipped = self.summary.skipped
        why = f" All {len(skipped):,} were bad; the first: {skipped[0]}" if skipped else ""
        why += "".join(f" {what}: {count:,}." for what, count in self.summary.notes.items())
        return DataError(f"{self.source.name} holds no samples. Check the source and options.{why}")

    def _pack(self) -> None:
        source, workers = self.source, self.settings.workers
        grouping = Grouping(source, self.settings)
        tasks = self._tasks(grouping)
        together: Iterator[GroupTask] = iter(())
        shares_groups = source.work.computes and workers.count > 1
        if shares_groups and source.work.holds_input and isinstance(workers, LocalWorkers):
            together = tasks
        elif shares_groups:
            few = max(_FEW_GROUPS, workers.count)
            first = list(itertools.islice(tasks, few + 1))
            if len(first) <= few and grouping.items_are_small:
                together = drain(first)
            tasks = itertools.chain(drain(first), tasks)
        for task in together:
            self._pack_together(task)
        for receipt in workers.map(functools.partial(pack, source.read), tasks):
            number, sizes = self._in_flight.popleft()
            self._advance(sum(sizes))
            self._take(number, receipt)
        self.is_packed = True

    def _pack_together(self, task: GroupTask) -> None:
        """Have all workers read one group, and write its shards in this process.

        This keeps the workers busy in a small job that computes, and changes no byte of the result.
        """

        def payloads() -> Iterator[object]:
            _, sizes = self._in_flight.popleft()
            readings = read_ahead(self.source, self.settings, list(task.payloads))
            for reading, size in zip(readings, sizes, strict=True):
                yield reading.payload
                self._advance(size)

        self._take(task.number, pack(self.source.read, replace(task, payloads=payloads())))

    def _tasks(self, grouping: Grouping) -> Iterator[GroupTask]:
        source, settings = self.source, self.settings
        part, parts = settings.part
        cut_at = None if source.work.sizes == "exact" else settings.shard_bytes
        recipe = [
            shardpipe.__version__,
            source.facts.kind,
            source.facts.options,
            source.facts.info,
            source.facts.length,
        ]
        common = xxhash.xxh3_128_hexdigest(msgspec.json.encode([recipe, cut_at, grouping.known]))
        # Where the files are is no part of the recipe, since each part may have a copy of its own.
        places = repr([source.name, *map(str, [*source.work.roots, *source.watched])])
        origin = xxhash.xxh3_64_hexdigest(places.encode(errors="replace"))
        current = self._current(origin)
        fit = functools.partial(
            conform, known=grouping.known, across_rules=source.facts.across_rules
        )
        adapters: list[Adapter] = [fit, *source.adapters, pictures.marked]
        if settings.columns:
            adapters.append(functools.partial(lift, settings.columns))
        for number, items in enumerate(grouping.groups(self._skip_unlisted)):
            what = msgspec.msgpack.encode([common, [item.stamp for item in items]])
            path = f"{WORK_FOLDER}/{number:06d}-{xxhash.xxh3_128_hexdigest(what)}{RECEIPT}"
            self._paths.append(path)
            sizes = [item.size for item in items]
            if number % parts != part or (path in current and self._keep(number, items)):
                self._advance(sum(sizes))
                continue
            self._in_flight.append((number, sizes))
            yield GroupTask(
                source=source.name,
                origin=origin,
                number=number,
                payloads=[portable(settings, item.payload) for item in items],
                cut_at=cut_at,
                adapters=adapters,
                length=source.facts.length,
                errors=settings.error_limit,
                destination=None if self._purpose == "comparison" else self._destination(number),
            )

    def _destination(self, number: int) -> Destination:
        """Discard earlier work on a group, and return where to write it."""
        path, is_alone = self._paths[number], self._purpose == "dataset"
        earlier = [each for each in self._by_group[number] if is_alone or each.startswith(path)]
        self.summary.redone_shards += any(each.endswith(RECEIPT) for each in earlier)
        if stale := [n for n in earlier if not n.endswith(UPLOADING)]:
            self.transaction.discard(stale)
        # In a bucket, giving a staged shard its name would copy it.
        is_direct = is_alone and self._folder.path is None and MANIFEST_NAME not in self.found
        return Destination(self._folder, path, is_direct)

    def _current(self, origin: str) -> set[str]:
        """Name this part's receipts for which nothing that was read can have changed since."""
        part, parts = self.settings.part
        groups = {} if self.source.work.opaque else self._by_group
        own = (each for number, paths in groups.items() if number % parts == part for each in paths)
        paths = [path for path in own if path.endswith(RECEIPT)]
        files = [self._folder / path for path in paths]
        verdicts = self.settings.workers.map(functools.partial(_is_current, origin), files)
        return set(itertools.compress(paths, list(verdicts)))

    def _keep(self, number: int, items: list[Item]) -> bool:
        """Tell whether an earlier run finished this group from the same input."""
        receipt = read_receipt(self._folder / self._paths[number])
        if receipt is None or not receipt.is_intact(self.found):
            return False
        # A skipped sample may have been repaired, or its failure may have been temporary.
        still_bad = sum(
            isinstance(each, DataError)
            for place in dict(receipt.skipped)
            for each in read_item(self.source.read, items[place].payload)
        )
        if still_bad != len(receipt.skipped):
            return False
        self.summary.kept_shards += len(receipt.shards)
        self._take(number, receipt)
        return True

    def _receipts(self) -> list[Receipt] | None:
        """Return all parts' receipts, or count those that are missing."""
        if self._purpose == "comparison":
            return [self._own[number] for number in range(len(self._paths))]
        found = self.transaction.listing()
        missing = [n for n, path in enumerate(self._paths) if path not in found]
        receipts = [] if missing else [read_receipt(self._folder / path) for path in self._paths]
        for number, each in enumerate(receipts):
            # Another run with the same recipe may have read other content.
            if not (
                each and each.is_intact(found) and self._own.get(number, each).shards == each.shards
            ):
                missing.append(number)
        groups = _by_group(found)
        self.summary.missing_shards = len(missing)
        self.summary.foreign_shards = sum(
            any(p.endswith(RECEIPT) for p in groups[n]) for n in missing
        )
        return None if missing else [each for each in receipts if each]

    def _take(self, number: int, receipt: Receipt) -> None:
        self._own[number] = receipt
        self._count_errors(receipt)

    def _skip(self, error: DataError) -> None:
        skipped = self.summary.skipped
        skipped.append(self.settings.error_limit.admit(error, len(skipped)))

    def _skip_unlisted(self, error: DataError) -> None:
        self._skip(error)
        self._unlisted.append(str(error))

    def _count_errors(self, receipt: Receipt) -> None:
        for _, message in receipt.skipped:
            self._skip(DataError(message))


def _compare(staging: Staging) -> Summary:
    """Succeed if the folder's first version is exactly what this conversion would write."""
    folder, delivery = staging.transaction.folder, staging.run()
    stored = readable_manifest(folder)
    is_same = staging.fits(stored)
    if stored and is_same and delivery:
        with tempfile.TemporaryDirectory(prefix="shardpipe-") as scratch:
            own = delivery.describe(Path(scratch))
        is_same = (own.fingerprint, own.length) == (stored.fingerprint, stored.length)
    if not is_same:
        raise DataError(
            f"{folder} already holds another dataset. Choose another folder, or pass "
            f"{spelled('overwrite', True)} to replace it with all its versions. (The same source can "
            "also give other samples than it did in an older release of shardpipe.)"
        )
    check_files(folder, latest := staging.transaction.latest(), latest.shards)
    staging.summary.manifest, staging.summary.unchanged = stored, True
    return staging.finish()


def check_files(folder: Location, manifest: Manifest, shards: list[Shard]) -> None:
    """Raise unless a dataset's index is sound, and its other files have the right sizes."""
    found = folder.files()
    for shard in shards:
        status = found.get(shard.path) or (folder / shard.path).stat()
        if status is None or status.size != shard.bytes:
            raise _broken(folder / shard.path)
    for attachment in manifest.attachments:
        read_attachment(folder, attachment)
    for part in (*manifest.index, *(manifest.items.parts if manifest.items else ())):
        try:
            next(StoredTable(folder, [part]).scan([]))
        except (DataError, StorageError):
            raise _broken(folder / part.path) from None
        if lacks_pieces(folder, part):
            raise _broken(folder / part.paths[-1])


def _broken(file: Location) -> DataError:
    return DataError(
        f"{file} is missing or damaged. Pass {spelled('overwrite', True)} to write the dataset again."
    )


def _by_group(found: Mapping[str, object]) -> defaultdict[int, list[str]]:
    groups = defaultdict[int, list[str]](list)
    for path in found:
        if path.rpartition("/")[0] == WORK_FOLDER and RECEIPT in path:
            groups[group_of(path)].append(path)
    return groups


def _is_current(origin: str, file: Location) -> bool:
    try:
        receipt = read_whole(file)
        return receipt.origin == origin and not any(each.has_changed() for each in receipt.used)
    except (StorageError, msgspec.DecodeError):  # cleared up by a commit, or not that of a group
        return False
