"""Check token records, tokenize their text, and encode them."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shardpipe.codecs.files import npy
from shardpipe.errors import DataError
from shardpipe.format.encode import BOOKKEEPING, encode_sample
from shardpipe.format.manifest import IDS, Field
from shardpipe.format.record import Record
from shardpipe.sources.tokenizer import Tokenizer
from shardpipe.sources.tokens import chats
from shardpipe.sources.tokens.lists import RemediedError, array_field, numbers, outside, range_of
from shardpipe.tables.contract import Chunk, sound
from shardpipe.tables.files import changed_meanwhile
from shardpipe.writing.source import Note

EMPTY = "empty documents"
WIDER = "documents with larger ids than the first showed, which take less room with --tokenizer"
#: The fields that can give the ids, in order of preference.
ORIGINS = (IDS, "tokens", "text", "messages")
LABELS = ("label", "labels")


@dataclass(frozen=True)
class Choices:
    """The options of `convert tokens`."""

    tokenizer: Tokenizer | None
    text_field: str | None
    pad_id: int | None
    dense: bool
    eos: bool
    fields: Collection[str] | None
    dtype: str | None


@dataclass(frozen=True)
class Schema:
    """What every record must be like, and what to do with it."""

    names: tuple[str, ...]  # those of the first record's fields that are used
    dropped: tuple[str, ...]  # the first record's fields that are not stored
    first_place: str
    origin: str  # the field that gives the ids
    form: str  # of that field in the first record: "ids", "text", "tokens" or "chat"
    labels: dict[str, Any]  # the first record's single labels
    chosen: bool  # the user named the fields, so records may differ in the others
    dense: bool
    vocab_size: int | None
    tokenizer: Tokenizer | None
    end_id: int | None = None  # for the end of each text
    arrays: dict[str, Field] = field(default_factory=dict)
    per_token: set[str] = field(default_factory=set)  # arrays that must be as long as the ids


def first_schema(
    place: str, record: dict[str, Any], origins: Sequence[str], choices: Choices
) -> Schema:
    """Take the fields from the first record. The first of `origins` that it has gives the ids."""
    tokenizer, fields, dense = choices.tokenizer, choices.fields, choices.dense
    origin = next((each for each in origins if each in record), None)
    if origin is None:
        raise DataError(
            f"{place} has no field {' or '.join(map(repr, origins))}, only {list(record)}. Name "
            "the one with the text in --text-field."
        )
    value = record[origin]
    if origin != IDS and (ids := numbers(value)) is not None and ids.size:
        raise DataError(f"{place} has numbers in {origin!r}. If they are ids, call it {IDS!r}.")
    if any(re.search("[\ud800-\udfff]", each) for each in record):
        raise DataError(f"{place}: a field's name is not valid Unicode. Rename the field.")
    if origin != IDS and tokenizer is None:
        raise DataError(f"{place} has {origin!r} but no {IDS!r}. Pass --tokenizer.")
    form = "ids" if origin == IDS else "tokens" if isinstance(value, list) else "text"
    if form == "tokens" and (isinstance(value[0], dict) if value else origin == "messages"):
        form = "chat"
    made = [IDS, "labels"] if form == "chat" else [IDS]
    if unknown := [each for each in fields or () if each not in (*record, *made)]:
        raise DataError(f"--fields names {unknown[0]!r}, but {place} has only {list(record)}.")
    if fields is None:
        dropped = [origin] if dense and origin != IDS else []
    else:
        dropped = [each for each in record if each not in (*fields, IDS)]
    if form == "chat" and "tools" not in (*dropped, *(fields or ())):
        dropped.append("tools")  # which only some chats may have
    if form == "chat" and "labels" in record and "labels" not in dropped:
        raise DataError(
            f"{place} has 'labels', but a chat's labels come from its turns. Leave the field out "
            "with --fields, or rename it."
        )
    names = tuple(each for each in record if each == origin or each not in dropped)
    labels = _single_labels({each: record[each] for each in names})
    size = tokenizer.vocab_size if tokenizer else None
    chosen, left = fields is not None, tuple(dropped)
    return Schema(names, left, place, origin, form, labels, chosen, dense, size, tokenizer)


def checked(schema: Schema, place: str, found: dict[str, Any]) -> dict[str, Any]:
    """Return a record's used fields, with any ids as an array; or raise what is wrong."""
    if schema.chosen:
        record = {name: found[name] for name in schema.names if name in found}
    else:
        record = {n: v for n, v in found.items() if n == schema.origin or n not in schema.dropped}
    if odd := record.keys() ^ set(schema.names):
        name = min(odd)
        has, other = ("has", "lacks") if name in record else ("lacks", "has")
        raise DataError(
            f"{place} {has} the field {name!r}, which {schema.first_place} {other}. Give all "
            "records the same fields, or name those to keep with --fields."
        )
    for name, label in _single_labels(record).items():
        first = schema.labels.get(name, label)
        if isinstance(label, int | float) != isinstance(first, int | float):
            raise DataError(
                f"{place}: {name!r} is {label!r:.40}, but {first!r:.40} in {schema.first_place}. "
                "Make it a number in all records or in none."
            )
    value = record[schema.origin]
    if schema.form == "ids":
        ids = numbers(value)
        if ids is None or (ids.size and ids.dtype.kind not in "iu"):
            raise DataError(f"{place}: {IDS!r} is not a list of whole numbers. Correct the record.")
        if wrong := outside(ids, schema.vocab_size):
            raise DataError(
                f"{place}: {wrong[1]}. Correct the record, or give the --tokenizer that made it."
            )
        return {**record, IDS: ids}
    if schema.form == "chat" and not chats.is_chat(value):
        raise DataError(
            f"{place}: {schema.origin!r} is not a list of messages, each with a 'role' and a "
            "'content'. Correct it."
        )
    is_strings = isinstance(value, list) and all(isinstance(each, str) for each in value)
    if schema.form != "chat" and not (isinstance(value, str) or is_strings):
        raise DataError(f"{place}: {schema.origin!r} is not a string or list of them. Correct it.")
    return record


def read(schema: Schema, payload: tuple[int, Chunk]) -> Iterator[Record | Note | DataError]:
    """Yield the records of a chunk, which comes with the position of its first."""
    first, chunk = payload
    for position, (place, row) in enumerate(chunk.records(), first):
        try:
            record = checked(schema, place, found := sound(row))
            own = found.get("__key__", found.get("id"))
            key = str(own if isinstance(own, str | int) else position)
            made, notes = _tokenized(schema, record[schema.origin], found)
            kept = {name: value for name, value in record.items() if name not in schema.dropped}
            yield (result := _record(schema, place, key, kept | made))
        except DataError as error:
            yield error
        except ValueError as error:
            remedy = "" if isinstance(error, RemediedError) else ". Correct the record."
            yield DataError(f"{place}: {error}{remedy}")
        else:
            notes += [] if len(record[schema.origin]) else [EMPTY]
            notes += [WIDER] if result.fields[IDS] != schema.arrays[IDS] else []
            yield from map(Note, notes)


def _single_labels(record: dict[str, Any]) -> dict[str, Any]:
    single = int | float | str | None
    return {name: record[name] for name in LABELS if isinstance(record.get(name, []), single)}


def _tokenized(
    schema: Schema, value: Any, record: dict[str, Any]
) -> tuple[dict[str, NDArray[Any]], list[str]]:
    """Return the arrays that a record's text, tokens or chat become, and what to count."""
    tokenizer = schema.tokenizer
    if tokenizer is None or schema.form == "ids":
        return {}, []
    if schema.form == "chat":
        return chats.tokenized(tokenizer, value, record.get("tools"))
    "".join(value).encode()  # raises for half of a surrogate pair, which JSON allows
    if isinstance(value, str):
        engine = tokenizer.literal_engine if schema.dense else tokenizer.engine
        ids: list[Any] = engine.encode_batch_fast([value])[0].ids  # faster: computes no offsets
        if schema.end_id is not None and ids[-1:] != [schema.end_id]:  # some add it themselves
            ids.append(schema.end_id)
    elif None in (ids := list(map(tokenizer.engine.token_to_id, value))):
        raise ValueError(
            f"the token {value[ids.index(None)]!r} is outside the vocabulary of {tokenizer.name}"
        )
    return {IDS: np.array(ids, np.int64)}, []


def _record(schema: Schema, place: str, key: str, record: dict[str, Any]) -> Record:
    members, fields, length = {}, schema.arrays, len(record[IDS])
    for name, described in schema.arrays.items():
        array = numbers(record.pop(name))
        if array is None:
            raise ValueError(f"{name!r} is not a list of numbers, as it is in other records")
        if name in schema.per_token and len(array) != length:
            raise RemediedError(
                f"{name!r} has {len(array):,} values for {length:,} tokens. Correct the "
                "record or, if the field is not per token, leave it out with --fields or convert "
                "without --dense."
            )
        with np.errstate(all="ignore"):
            stored = array.astype(npy.stored_dtype(described))
        if not np.array_equal(array, stored, equal_nan=stored.dtype.kind == "f"):
            if not schema.dense:  # the types were chosen for all records
                raise changed_meanwhile(place)
            fields = fields | {name: _widened(name, described, array)}
            stored = array.astype(npy.stored_dtype(fields[name]))
        members[described.member] = npy.encode(stored)
    key.encode()  # raises for half of a surrogate pair
    if not record.keys() - BOOKKEEPING:
        return Record(key, members, fields, {"length": length})
    plain = {n: v.tolist() if isinstance(v, np.ndarray) else v for n, v in record.items()}
    rest = encode_sample(key, plain)
    fields = {**fields, **rest.fields}
    return Record(key, members | dict(rest.members), fields, {**rest.columns, "length": length})


def _widened(name: str, known: Field, array: NDArray[Any]) -> Field:
    """Describe a field for a list that the type chosen from the first records does not hold."""
    values = range_of([array])
    if "float" in str(known.dtype):
        values.kinds.add("f")
    own = array_field(name, values, 0)
    fits = own.dtype == known.dtype or (own.dtype, known.dtype) == ("float32", "float64")
    if "O" in values.kinds or not fits:
        raise RemediedError(
            f"{name!r} holds {known.dtype} in the first records, but {own.dtype} later. Put such a "
            "record first, or convert without --dense."
        )
    return replace(known, stored=np.promote_types(str(known.stored), str(own.stored)).name)
