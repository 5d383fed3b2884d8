"""Tokenized text: records with `input_ids`, or with text or token strings for a tokenizer.

The input is read twice. A first pass finds the narrowest type for each list of numbers, since
Hugging Face `datasets` needs one type per field in all shards.
"""

import contextlib
import functools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.errors import DataError, StorageError
from shardpipe.format import npy
from shardpipe.format.encode import BOOKKEEPING, array_member, encode_sample
from shardpipe.format.manifest import MANIFEST_NAME, Field, Length
from shardpipe.format.record import Record
from shardpipe.format.tar import MEMBER_OVERHEAD
from shardpipe.inputs import arrow, lines
from shardpipe.inputs.files import changed_meanwhile, is_litter, watch
from shardpipe.inputs.lines import Lines, chunk_bytes, read_lines
from shardpipe.sources import splits
from shardpipe.sources.source import Piece, Source, Workers
from shardpipe.sources.tokenizer import Tokenizer
from shardpipe.storage import Location

IDS = "input_ids"
_DESCRIPTIONS = ("state.json", "dataset_info.json", "dataset_infos.json", "README.md")
#: A model needs these as tensors, so one odd record must not turn the field into JSON.
_MODEL_LISTS = ("labels", "attention_mask", "token_type_ids", "position_ids")
_SURVEY_BYTES = 1 << 20
_INTEGERS: tuple[Any, ...] = (np.uint8, np.int8, np.uint16, np.int16, np.int32, np.int64)

Chunk = Lines | arrow.Rows


@dataclass(frozen=True)
class _Schema:
    """What every record must be like, and what to do with it."""

    names: tuple[str, ...]  # the first record's
    first_place: str
    origin: str  # the field that gives the ids
    tokenizer: Tokenizer | None
    vocab_size: int | None
    labels: dict[str, Any]  # the first record's single labels
    arrays: dict[str, Field] = field(default_factory=dict)


@dataclass
class _Range:
    """The values that one field's lists hold; `kinds` has NumPy's letters, and "O" for the rest."""

    kinds: set[str] = field(default_factory=set)
    low: float = 0
    high: float = 0
    fits_float32: bool = True

    def merge(self, other: "_Range") -> None:
        self.kinds |= other.kinds
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.fits_float32 &= other.fits_float32


@dataclass
class _Count:
    """What one chunk holds."""

    stamp: str
    records: int = 0
    values: dict[str, int] = field(default_factory=dict)  # in lists of numbers
    other_bytes: int = 0


def token_splits(
    sources: Sequence[Location], notes: Counter[str]
) -> Mapping[str, Sequence[Location]]:
    """Find the splits of a folder that has its files in subfolders. Other sources have one."""
    if len(sources) == 1 and not sources[0].stat():
        names = sources[0].files()
        is_parent = "dataset_dict.json" in names or not _data_files(names)
        if is_parent and (
            "dataset_dict.json" in names or any(map(splits.may_hold_splits, sources[0].folders()))
        ):
            found = splits.table_splits(sources, notes)
            kept = {s: [f for f in files if _data_files([f.name])] for s, files in found.items()}
            return {split: files for split, files in kept.items() if files} or {"": sources}
    return {"": sources}


def tokens_source(
    sources: Sequence[Location],
    tokenizer: Tokenizer | None,
    *,
    text_field: str | None,
    pad_id: int | None,
    shard_bytes: int,
    workers: Workers,
) -> Source:
    """Survey the files, and return their records in order."""
    notes: Counter[str] = Counter()
    files = [file for source in sources for file in _files(source, notes)]
    watched = watch(files)
    name, size = ", ".join(map(str, sources)), chunk_bytes(shard_bytes)
    schema = _schema(name, files, tokenizer, text_field)
    counts: list[_Count] = []
    ranges: dict[str, _Range] = {}
    light = replace(schema, tokenizer=None)
    for some, found in workers.map(
        functools.partial(_survey, light), _grouped(_chunks(files, size))
    ):
        counts += some
        for each, values in found.items():
            ranges.setdefault(each, _Range()).merge(values)

    if pad_id is None:
        pad_id = tokenizer.pad_id if tokenizer else 0
    highest = tokenizer.vocab_size - 1 if tokenizer else ranges.get(IDS, _Range()).high
    schema.arrays[IDS] = _array_field(IDS, _Range({"i"}, 0, highest), pad_id)
    for each, values in ranges.items():
        if each == IDS or each in BOOKKEEPING or values.kinds == {"O"}:
            continue
        if "O" not in values.kinds or each in _MODEL_LISTS:
            schema.arrays[each] = _array_field(each, values, 0)
        else:
            notes[f"fields kept as JSON, being lists of numbers only at times ({each!r})"] = 1
    sizes = [_packed_size(count, schema) for count in counts]
    return Source(
        name=name,
        kind="tokens",
        pieces=_pieces(name, _chunks(files, size), counts, sizes, repr(schema.arrays)),
        read=functools.partial(_read, schema),
        options={"ids_from": schema.origin},
        info={"pad_id": pad_id, **({"tokenizer": tokenizer.describe()} if tokenizer else {})},
        length=Length("length", "tokens"),
        attachments=tokenizer.attachments() if tokenizer else {},
        total_size=sum(sizes),
        watched=watched,
        notes=notes + splits.merged(files),
    )


def _files(source: Location, notes: Counter[str]) -> list[Location]:
    if source.stat() is not None:
        return [source]
    names = [name for name in source.files() if not is_litter(name)]
    if MANIFEST_NAME in names:
        raise DataError(
            f"{source} is a shardpipe dataset already. Name the source files first and OUT last; "
            "to rewrite a dataset, use `shardpipe convert shards`."
        )
    if "dataset_dict.json" in names:
        raise DataError(f"{source} holds several splits. Give it alone, or one subfolder.")
    if not (found := _data_files(names)):
        raise DataError(
            f"{source} is no file, and no folder of JSON Lines, Parquet or Arrow files. Check the "
            "path; only subfolders that are named as splits are searched."
        )
    left = sorted(set(names).difference(found, _DESCRIPTIONS))
    if left := [name for name in left if name[0] != "."]:
        notes[f"files in {source} that were not read, such as {left[0]}"] = len(left)
    with contextlib.suppress(StorageError):
        if below := list(filter(splits.may_hold_splits, source.folders())):
            notes[f"subfolders that were not read ({', '.join(below)})"] = len(below)
    return [source / name for name in arrow.owned(source, found, notes)]


def _data_files(names: Iterable[str]) -> list[str]:
    names = [
        n for n in names if not (n in _DESCRIPTIONS or is_litter(n) or arrow.CACHE.fullmatch(n))
    ]
    # Beside other data files, a .json describes them, and a .zst may be what they came from.
    for suffixes in ((*lines.SUFFIXES, *arrow.SUFFIXES), lines.PACKED_SUFFIXES, (".json",)):
        if found := [name for name in names if name.lower().endswith(suffixes)]:
            return found
    return []


def _chunks(files: list[Location], size: int) -> Iterator[Chunk]:
    for file in files:
        is_table = file.name.lower().endswith(arrow.SUFFIXES)
        yield from arrow.read_rows(file, size) if is_table else read_lines(file, size)


def _grouped(chunks: Iterator[Chunk]) -> Iterator[list[Chunk]]:
    group, size = [], 0
    for chunk in chunks:
        group.append(chunk)
        size += len(chunk.data)
        if size >= _SURVEY_BYTES:
            yield group
            group, size = [], 0
    yield group


def _schema(
    name: str, files: list[Location], tokenizer: Tokenizer | None, text_field: str | None
) -> _Schema:
    """Take the fields from the first record that parses."""
    problem = DataError(f"{name} holds no records. Check the source.")
    records = (each for chunk in _chunks(files, 1 << 16) for each in chunk.records())
    for number, (place, record) in enumerate(records):
        if isinstance(record, DataError):
            problem = problem if number else record
            if number < 1000:
                continue
            break
        choices = [text_field] if text_field else [IDS, "tokens", "text"]
        origin = next((each for each in choices if each in record), None)
        if origin is None:
            raise DataError(
                f"{place} has no field {' or '.join(map(repr, choices))}, only {list(record)}. Name "
                "the one with the text in --text-field."
            )
        if origin != IDS and (ids := _numbers(record[origin])) is not None and ids.size:
            raise DataError(f"{place} has numbers in {origin!r}. If they are ids, call it {IDS!r}.")
        if any(re.search("[\ud800-\udfff]", each) for each in record):
            raise DataError(f"{place}: a field's name is not valid Unicode. Rename the field.")
        if origin != IDS and tokenizer is None:
            raise DataError(f"{place} has {origin!r} but no {IDS!r}. Pass --tokenizer.")
        size = tokenizer.vocab_size if tokenizer else None
        return _Schema(tuple(record), place, origin, tokenizer, size, _single_labels(record))
    raise problem


def _single_labels(record: dict[str, Any]) -> dict[str, Any]:
    return {
        name: record[name]
        for name in ("label", "labels")
        if isinstance(record.get(name, []), int | float | str | None)
    }


def _checked(schema: _Schema, place: str, record: dict[str, Any] | DataError) -> dict[str, Any]:
    """Return a record whose ids, if it brings them, are an array; or raise what is wrong."""
    if isinstance(record, DataError):
        raise record
    if odd := record.keys() ^ set(schema.names):
        name = min(odd)
        has, other = ("has", "lacks") if name in record else ("lacks", "has")
        raise DataError(
            f"{place} {has} the field {name!r}, which {schema.first_place} {other}. Give all "
            "records the same fields."
        )
    for name, label in _single_labels(record).items():
        first = schema.labels.get(name, label)
        if isinstance(label, int | float) != isinstance(first, int | float):
            raise DataError(
                f"{place}: {name!r} is {label!r:.40}, but {first!r:.40} in {schema.first_place}. "
                "Make it a number in all records or in none."
            )
    value = record[schema.origin]
    if schema.origin != IDS:
        if not (
            isinstance(value, str)
            or (isinstance(value, list) and all(isinstance(v, str) for v in value))
        ):
            raise DataError(f"{place}: {schema.origin!r} is no string or list of them. Correct it.")
        return record
    ids = _numbers(value)
    if ids is None or (ids.size and ids.dtype.kind not in "iu"):
        raise DataError(f"{place}: {IDS!r} is no list of whole numbers. Correct the record.")
    limit = schema.vocab_size or 1 << 63
    if ids.size and not 0 <= ids.min() <= int(ids.max()) < limit:
        wrong = ids.min() if ids.min() < 0 else ids.max()
        known = f", which has ids from 0 to {limit - 1}" if schema.vocab_size else ""
        raise DataError(
            f"{place}: the id {wrong} is outside the vocabulary{known}. Correct the record, or "
            "give the --tokenizer that made it."
        )
    return {**record, IDS: ids}


def _numbers(value: Any) -> NDArray[Any] | None:
    """Return a flat list of numbers as an array, and None for anything else."""
    if isinstance(value, np.ndarray):
        return value
    if not isinstance(value, list) or not set(map(type, value)) <= {int, float, bool}:
        return None
    array = np.array(value)
    # NumPy also makes floats of whole numbers that no one integer type holds.
    lossy = (
        array.dtype.kind == "f"
        and array.size
        and not np.abs(array).max() < 2**53
        and any(type(each) is int and abs(each) > 2**53 for each in value)
    )
    return array if array.dtype.kind in "biuf" and not lossy else None


def _survey(schema: _Schema, chunks: list[Chunk]) -> tuple[list[_Count], dict[str, _Range]]:
    counts: list[_Count] = []
    lists: dict[str, list[NDArray[Any] | None]] = {name: [] for name in schema.names}
    for chunk in chunks:
        counts.append(count := _Count(chunk.stamp()))
        for place, found in chunk.records():
            count.records += 1
            try:
                record = _checked(schema, place, found)
            except DataError:
                continue  # the second pass reports it
            for name, value in record.items():
                lists[name].append(array := _numbers(value))
                if array is not None:
                    count.values[name] = count.values.get(name, 0) + len(array)
                else:
                    count.other_bytes += len(value if isinstance(value, str) else repr(value))
    return counts, {name: _range(arrays) for name, arrays in lists.items()}


def _range(arrays: list[NDArray[Any] | None]) -> _Range:
    filled = [array for array in arrays if array is not None and array.size]
    result = _Range({"O"} if any(array is None for array in arrays) else set())
    for kind in {array.dtype.kind for array in filled}:
        values = np.concatenate([array for array in filled if array.dtype.kind == kind])
        with np.errstate(over="ignore"):
            exact = np.array_equal(values, values.astype(np.float32), equal_nan=True)
        values = values[np.isfinite(values)]
        low, high = int(values.min(initial=0)), int(values.max(initial=0))
        too_wide = kind == "u" and high >> 63
        result.merge(_Range({"O"}) if too_wide else _Range({kind}, low, high, exact))
    return result


def _array_field(name: str, values: _Range, pad: int) -> Field:
    if "f" in values.kinds:
        stored = "float32" if values.fits_float32 else "float64"
        # Beyond this, float32 is off by whole units, as for times in seconds.
        dtype = stored if max(-values.low, values.high) > 1 << 24 else "float32"
    elif values.kinds - {"O"} == {"b"}:
        dtype = stored = "bool"
    else:
        kinds = [np.iinfo(each) for each in _INTEGERS]
        dtype, stored = (
            "int64",
            next(k.dtype.name for k in kinds if k.min <= values.low and values.high <= k.max),
        )
    return Field(array_member(name), "array", "pad", dtype, stored, (None,), pad)


def _packed_size(count: _Count, schema: _Schema) -> int:
    values = count.values if schema.origin == IDS else {**count.values, IDS: count.other_bytes // 4}
    arrays = sum(values.get(n, 0) * npy.stored_dtype(f).itemsize for n, f in schema.arrays.items())
    members = len(schema.arrays) + bool(count.other_bytes)
    per_record = members * MEMBER_OVERHEAD + len(schema.arrays) * npy.HEADER_BYTES
    return math.ceil(arrays + count.other_bytes + count.records * per_record)


def _pieces(
    name: str, chunks: Iterator[Chunk], counts: list[_Count], sizes: list[int], types: str
) -> Iterator[Piece]:
    first = 0
    try:
        for chunk, count, size in zip(chunks, counts, sizes, strict=True):
            if chunk.stamp() != count.stamp:
                raise changed_meanwhile(chunk.file)
            yield Piece(size, f"{first} {count.stamp} {types}", (first, chunk))
            first += count.records
    except ValueError:
        raise changed_meanwhile(name) from None


def _read(schema: _Schema, payload: tuple[int, Chunk]) -> Iterator[Record | DataError]:
    first, chunk = payload
    for position, (place, found) in enumerate(chunk.records(), first):
        try:
            yield _record(schema, place, position, _checked(schema, place, found))
        except DataError as error:
            yield error
        except ValueError as error:
            yield DataError(f"{place}: {error}. Correct the record.")


def _record(schema: _Schema, place: str, position: int, record: dict[str, Any]) -> Record:
    if schema.tokenizer and schema.origin != IDS:
        record[IDS] = _tokenize(schema.tokenizer, record[schema.origin])
    own = record.get("__key__", record.get("id"))
    key = str(own if isinstance(own, str | int) else position)
    members = {}
    for name, described in schema.arrays.items():
        array = _numbers(record.pop(name))
        if array is None:
            raise ValueError(f"{name!r} is no list of numbers, as it is in other records")
        stored = array.astype(npy.stored_dtype(described))
        if array.ndim != 1 or not np.array_equal(array, stored, equal_nan=stored.dtype.kind == "f"):
            raise changed_meanwhile(place)
        members[described.member] = npy.encode(stored)
        if name == IDS:
            length = len(array)
    key.encode()  # JSON can hold half of a surrogate pair, which nothing else can
    if not record.keys() - BOOKKEEPING:
        return Record(key, members, schema.arrays, {"length": length})
    rest = encode_sample(
        key, {n: v.tolist() if isinstance(v, np.ndarray) else v for n, v in record.items()}
    )
    fields = {**schema.arrays, **rest.fields}
    return Record(key, members | dict(rest.members), fields, {**rest.columns, "length": length})


def _tokenize(tokenizer: Tokenizer, value: str | list[str]) -> list[int]:
    engine = tokenizer.engine
    "".join(value).encode()  # as for keys
    if isinstance(value, str):
        return list(engine.encode(value).ids)
    ids = [engine.token_to_id(token) for token in value]
    if None in ids:
        raise ValueError(
            f"the token {value[ids.index(None)]!r} is outside the vocabulary of {tokenizer.name}"
        )
    return [each for each in ids if each is not None]
