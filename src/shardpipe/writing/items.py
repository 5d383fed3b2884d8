"""The source of `write`: samples as they are, or items and a function that reads them."""

import contextlib
import io
import itertools
import os
import pickle
import reprlib
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

import xxhash

from shardpipe.errors import DataError, ReadError, Skip, UsageError
from shardpipe.format.encode import encode_sample
from shardpipe.format.record import Record
from shardpipe.plan.draws import derive
from shardpipe.reading import calls
from shardpipe.reading.sample import Context
from shardpipe.writing.engines import LocalWorkers
from shardpipe.writing.source import Found, Item, Note, encoded_item, read_item

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 200


def encoded(samples: Iterable[Any], columns: list[str]) -> Iterator[Item | DataError]:
    for position, sample in enumerate(samples):
        if not isinstance(sample, Mapping):
            raise DataError(
                f"Sample {position} is a {type(sample).__name__}. Give write() dicts, or a `read` "
                "function that makes them."
            )
        found = _encoded(sample, f"Sample {position}", str(position), columns)
        yield encoded_item(found) if isinstance(found, Record) else found


def listed(items: Iterable[Any]) -> Iterator[Item]:
    for position, item in enumerate(items):
        try:
            # Pickled now, since a generator may yield one dict again and again.
            payload, stamp = pickle.dumps(item), _stamp(item)
        except Exception as error:  # pickling fails in many ways
            raise UsageError(
                f"Item {position} cannot be pickled for the workers: {error}. Give items such as "
                "paths or rows, and open files within `read`."
            ) from None
        yield Item(1, f"{position} {stamp}", (position, payload))


class _Stamper(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        # The order of a set of strings differs from process to process.
        return sorted(map(_stamp, value)) if isinstance(value, set | frozenset) else None


def _stamp(item: object) -> str:
    _Stamper(file := io.BytesIO(), 5).dump(item)
    return xxhash.xxh3_128_hexdigest(file.getvalue())


class ItemReader:
    """Runs the user's `read`, seeded by the item's position."""

    def __init__(self, read: Callable[[Any], Any], columns: list[str]) -> None:
        self._read = read
        self._columns = columns
        self._owner, self._in_background = os.getpid(), calls.is_in_background()

    def __call__(self, payload: tuple[int, bytes]) -> Iterator[Found]:
        if self._in_background:
            if os.getpid() == self._owner:
                (found,) = LocalWorkers(1, apart=True).map(self._whole, [payload])
                yield from found
                return
            calls.free_generators(os.getpid())
        had_torch, given = "torch" in sys.modules, 0
        with contextlib.closing(self._seeded(payload)) as reading:
            for each in reading:
                if had_torch != ("torch" in sys.modules):
                    break
                yield each
                given += 1
        if had_torch != ("torch" in sys.modules):  # `read` imported it, too late to have it seeded
            yield from itertools.islice(self._seeded(payload), given, None)

    def _whole(self, payload: tuple[int, bytes]) -> list[Found]:
        return list(read_item(self, payload))

    def _seeded(self, payload: tuple[int, bytes]) -> Generator[Found, None, None]:
        position, item = payload[0], pickle.loads(payload[1])
        context, made = Context(derive(2, position), 0, 0.0, {}), 0
        kept = calls.generators_kept() if os.getpid() == self._owner else contextlib.nullcontext()
        with kept, calls.one_thread(), calls.entered(context):
            try:
                for key, sample in _samples(self._read(item), position):
                    yield _encoded(sample, f"The sample of item {position}", key, self._columns)
                    made += 1
            except Skip:
                yield Note("items that `read` skipped")
            except (MemoryError, ImportError):  # no fault of this item's
                raise
            except (Exception, SystemExit) as error:
                after = f", after {made:,} samples that are kept" if made else ""
                raise ReadError(
                    f"`read` failed on item {position}, {_BRIEF.repr(pickle.loads(payload[1]))}{after}: "
                    f"{type(error).__name__}: {str(error).rstrip('.')}."
                ) from error


def _samples(returned: Any, position: int) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield what `read` returned, with the key that each sample has if it brings none."""
    several = isinstance(returned, Iterable) and not isinstance(returned, Mapping | str | bytes)
    for number, sample in enumerate(returned if several else [returned]):
        if not isinstance(sample, Mapping):
            raise TypeError(
                f"it gave a {type(sample).__name__}. Return a dict or an iterable of dicts, or raise "
                "shardpipe.Skip"
            )
        yield f"{position}-{number}" if several else str(position), sample


def _encoded(
    sample: Mapping[str, Any], what: str, key: str, columns: list[str]
) -> Record | DataError:
    key = str(sample.get("__key__", key))
    try:
        key.encode()  # refuses half of a surrogate pair
        return encode_sample(key, sample, columns)
    except ValueError as error:
        return DataError(f"{what} ({key!r}): {error}. Change the sample.")
