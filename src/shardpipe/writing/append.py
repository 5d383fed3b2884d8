"""Add samples after those that a dataset has."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from shardpipe import codecs
from shardpipe.codecs.files import npy
from shardpipe.errors import DataError, StorageError, UsageError
from shardpipe.format import columns, index
from shardpipe.format.adopt import KIND
from shardpipe.format.conform import conform, lift
from shardpipe.format.encode import to_json
from shardpipe.format.manifest import Field, Manifest, read_manifest
from shardpipe.format.parts import StoredTable
from shardpipe.format.record import Record, merge_field
from shardpipe.reading.combining import classes_of, meaning
from shardpipe.storage import Location
from shardpipe.writing.conversion import Summary, convert
from shardpipe.writing.output import Output
from shardpipe.writing.revision import Revision, Staged, commit, digest, latest, named
from shardpipe.writing.settings import Settings
from shardpipe.writing.source import Adapter, Source

_TURN = "first-append"
_LABELS = ("label", "labels")
#: Facts of tokenized text that must agree where both sides have them.
_CONVENTIONS = {
    "end_id": "only one of the two was made with --no-eos, or their end tokens differ",
    "template": "they were made with another chat template",
}


def append(
    source: Source, out: Location, settings: Settings, advance: Callable[[int], object]
) -> Summary:
    """Add a source's samples to the dataset in a folder, or make one there."""
    if settings.overwrite:
        raise UsageError("--append and --overwrite exclude each other. Leave one out.")
    first = read_manifest(out)
    if first is None:
        name, source = named(source, settings)
        with _first_turn(out, name, settings.part[1]) as first:
            if first is None:
                return convert(source, out, settings, advance)
    base = latest(out)
    if base.kind == KIND and not (out / base.shards[0].path).stat():
        raise DataError(
            f"{out} is an index whose shards are in another folder. Add the new shards there, and run "
            "`shardpipe index` again."
        )
    staged = Staged(_fitted(source, out, first, base), out, settings, advance)
    summary, delivery = staged.summary, staged.summary.manifest
    if delivery is None:
        return summary
    names = [delivery.fingerprint]  # these identify samples that were appended before

    def is_there(manifest: Manifest) -> bool:
        known = {first.fingerprint, *(n for change in manifest.history for n in change.id.split())}
        return not known.isdisjoint(names)

    def build(revision: Revision) -> Manifest | None:
        if is_there(revision.base):
            return None
        paths = [
            f"shard-x{names[0][:4]}{each.xxh3[:8]}-{n:06d}.tar"
            for n, each in enumerate(delivery.shards)
        ]
        shards = [
            replace(each, path=path) for each, path in zip(delivery.shards, paths, strict=True)
        ]
        items = staged.tables(delivery.items.parts) if delivery.items else ()
        new = graft(
            revision,
            replace(delivery, shards=shards),
            list(staged.tables(delivery.index)),
            items,
            first.fields,
        )
        staged.move(delivery.shards, [out / path for path in paths])
        return new

    try:
        names.append(_content(staged.folder, delivery))
        if first.samples == delivery.samples and names[1] == _content(out, first):
            names.append(first.fingerprint)
        summary.manifest, changed = commit(out, "append", " ".join(names), build)
    except (DataError, StorageError) as error:
        # Another part, or an identical run, may have committed it and removed the staged files.
        summary.manifest, changed = latest(out), False
        if not is_there(summary.manifest):
            if isinstance(error, DataError):
                staged.remove()
            raise
    staged.remove()
    summary.appended, summary.unchanged = delivery.samples * changed, not changed
    return summary


@contextlib.contextmanager
def _first_turn(out: Location, name: str, parts: int) -> Iterator[Manifest | None]:
    """Keep other sources from starting a dataset here, since their shards would have the same names.

    Yield the manifest, if there is one by now.
    """
    turn = Output(out, overwrite=False).work / _TURN  # which refuses an unfit folder first
    is_own = turn.write_first(name.encode())
    first = read_manifest(out)
    if first is None and not is_own:
        raise StorageError(
            f"Another append is making the first version of {out}. Run again when it has finished "
            f"or, if it has stopped and you do not want it finished, delete {turn}."
        )
    try:
        yield first
    finally:
        if first or parts == 1:  # otherwise other parts still need it
            with contextlib.suppress(StorageError):
                turn.delete()
                turn.parent.delete()


def _content(folder: Location, manifest: Manifest) -> str:
    """Hash the samples alone. Their columns and classes depend on what the dataset has by now."""
    members = sorted(columns.stored_members(manifest.fields))
    wanted = [(manifest.index, ["key", *(index.member_column(m, "xxh3") for m in members)])]
    wanted += [(manifest.items.parts, ["row", "start"])] if manifest.items else []
    return digest(*(pa.concat_tables(StoredTable(folder, p).scan(n)) for p, n in wanted))


def graft(
    revision: Revision,
    delivery: Manifest,
    tables: list[pa.Table],
    items: Iterable[pa.Table] = (),
    required: Iterable[str] | None = None,
) -> Manifest:
    """Return the base with another dataset's shards and index rows after its own.

    The samples need the `required` fields, and may have no new ones; with None, they may have any.
    """
    base, old = revision.base, StoredTable(revision.folder, revision.base.index).schema
    try:
        info = _merged_info(base.info, delivery.info)
        _check_alike(base, delivery)
        fields = _merged_fields(base.fields, delivery.fields, required, old, tables[0].schema)
        tables = [_renamed(table, delivery.fields, fields, old) for table in tables]
        schema = pa.unify_schemas([old, tables[0].schema], promote_options="permissive")
        tables = [index.with_schema(table, schema) for table in tables]
        for name, field in fields.items():
            if codecs.of(field).in_index:
                partial = field.partial or any(table[name].null_count for table in tables)
                fields[name] = replace(columns.column_field(name, tables[0][name]), partial=partial)
        parts = list(base.index)
        if schema != old:
            parts = [
                revision.write(index.with_schema(revision.read(part), schema))
                for part in parts[:-1]
            ] + parts[-1:]
        # Joined with the last part, so that many small appends do not slow down opening.
        has_room = parts[-1].rows + tables[0].num_rows <= index.PART_ROWS
        if schema != old or (has_room and parts[-1].bytes < index.PART_PAGE_BYTES):
            tables[0] = pa.concat_tables(
                [index.with_schema(revision.read(parts.pop()), schema), tables[0]]
            )
    except (ValueError, pa.ArrowException) as error:
        raise DataError(
            f"Cannot add {delivery.samples:,} samples, such as {tables[0]['key'][0].as_py()!r}, to "
            f"{revision.folder}: {error}. Nothing was changed; correct them, or make another dataset."
        ) from None
    segments = base.items
    for table in items:
        assert segments is not None
        moved = table.set_column(0, "row", pc.add(table["row"], base.samples))
        segments = replace(segments, parts=[*segments.parts, revision.write(moved, "items")])
    return replace(
        base,
        samples=base.samples + delivery.samples,
        fields=fields,
        info=info,
        items=segments,
        index=[*parts, *map(revision.write, tables)],
        shards=[*base.shards, *delivery.shards],
    )


def _fitted(source: Source, out: Location, first: Manifest, base: Manifest) -> Source:
    """Return a source whose samples have the dataset's extensions, index columns and labels."""
    info = dict(source.info)
    fields = {
        n: each for n, each in base.fields.items() if codecs.of(each).takes_json
    } | first.fields
    fit = functools.partial(conform, known=fields, across_rules=source.across_rules)
    adapters: list[Adapter] = [*source.adapters, fit]
    known, own = classes_of(base.info), classes_of(info)
    if known and own[: len(known)] != known[: len(own)]:
        info["classes"] = classes = [*known, *(name for name in own if name not in known)]
        adapters.append(functools.partial(_relabelled, [classes.index(name) for name in own]))
        if "category_ids" in info:
            ids = dict(zip(own, info["category_ids"], strict=True))
            info["category_ids"] = [ids.get(name) for name in classes]
    try:
        _merged_info(base.info, info)  # fail before converting anything
    except ValueError as error:
        raise DataError(
            f"Cannot add {source.name} to {out}: {error}. Nothing was changed."
        ) from None
    names = StoredTable(out, base.index).schema.names
    adapters.append(functools.partial(lift, [n for n in names if n != "key" and n[0] != "_"]))
    return dataclasses.replace(source, info=info, adapters=adapters)


def _relabelled(numbers: list[int], record: Record) -> Record:
    def new(label: Any) -> Any:
        if isinstance(label, list):
            return list(map(new, label))
        if type(label) is int and label >= len(numbers):
            raise ValueError(f"its label {label} is not among its {len(numbers)} classes")
        return numbers[label] if type(label) is int and label >= 0 else label

    members, values = dict(record.members), dict(record.columns)
    found = {name: record.fields[name] for name in _LABELS if name in record.fields}
    if not found or any(
        not (codecs.of(field).in_json or codecs.of(field).is_array) for field in found.values()
    ):
        raise ValueError(
            "its classes are not in the dataset's order, and it has no `label` to change"
        )
    for name, field in found.items():
        if codecs.of(field).in_json:
            document = json.loads(members[field.member])
            members[field.member] = to_json(document | {name: new(document[name])})
        else:
            labels = npy.decode(members[field.member], field)
            if labels.dtype.kind not in "iu" or max(numbers) > np.iinfo(labels.dtype).max:
                raise ValueError(f"its {name!r} cannot hold the dataset's labels")
            members[field.member] = npy.encode(np.array(new(labels.tolist()), labels.dtype))
        if name in values:
            values[name] = new(values[name])
    return Record(record.key, members, record.fields, values)


def _merged_info(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Return the dataset's facts after an append, or raise ValueError with what differs."""
    known, own = classes_of(old), classes_of(new)
    if own[: len(known)] != known[: len(own)]:
        raise ValueError("another writer has given new classes the same numbers. Run again")
    if "tokenizer" in new and meaning(old.get("tokenizer")) != meaning(new["tokenizer"]):
        raise ValueError("they were made with another tokenizer")
    for name, cause in _CONVENTIONS.items():
        if name in old and name in new and old[name] != new[name]:
            raise ValueError(cause)
    for name in ("keyphrase", "mean", "std"):
        if name in new and old.get(name) != new[name]:
            raise ValueError(f"their {name!r} is not the dataset's")
    merged = {**new, **old}
    if len(own) > len(known):
        merged["classes"] = own
        if ids := old.get("category_ids"):
            merged["category_ids"] = ids + new.get("category_ids", [None] * len(own))[len(ids) :]
    return merged


def _check_alike(base: Manifest, delivery: Manifest) -> None:
    old, new = (each.items and (each.items.field, each.items.length) for each in (base, delivery))
    if old != new:
        raise ValueError(f"their segments are {new}, and the dataset's are {old}")
    if (
        base.items
        and len({npy.row_shape(each.fields[base.items.field]) for each in (base, delivery)}) > 1
    ):
        raise ValueError("their arrays have rows of another shape")
    if base.length and base.kind != KIND and base.length != delivery.length:
        raise ValueError(f"the dataset's lengths are in {base.length.unit}, and theirs are not")


def _merged_fields(
    old: Mapping[str, Field],
    new: Mapping[str, Field],
    required: Iterable[str] | None,
    *schemas: pa.Schema,
) -> dict[str, Field]:
    if required is not None:
        if extra := [name for name in new if name not in old and not new[name].optional]:
            raise ValueError(f"they have the field {extra[0]!r}, which the dataset lacks")
        if lacking := [
            n for n in required if n not in new and not (old[n].optional or old[n].partial)
        ]:
            raise ValueError(f"they lack the field {lacking[0]!r}")
    fields = {}
    for name, field in {**new, **old}.items():
        if codecs.of(field).in_index:
            if name in new and name not in schemas[1].names:
                raise ValueError(f"their {name!r} is not a single value")
            fields[name] = field
        elif name not in old or name not in new:
            fields[name] = replace(field, partial=True)
        else:
            # Only a column can show that a field without a type holds numbers and None.
            numeric = [
                bool(each.dtype)
                or (name in schema.names and schema.field(name).type != pa.string())
                for each, schema in zip((field, new[name]), schemas, strict=True)
            ]
            if (
                codecs.of(field).in_json
                and numeric[0] != numeric[1]
                and (0,) not in (field.shape, new[name].shape)
            ):
                raise ValueError(
                    f"their {name!r} is {'' if numeric[1] else 'not '}made of numbers, unlike the "
                    "dataset's"
                )
            try:
                fields[name] = merge_field(
                    name, field, replace(new[name], member=field.member, optional=field.optional)
                )
            except ValueError as error:
                raise ValueError(
                    str(error)
                    .replace("its field", "their field")
                    .replace("earlier it", "the dataset's")
                ) from None
    return {name: fields[name] for name in {**old, **new}}


def _renamed(
    table: pa.Table, own: Mapping[str, Field], fields: Mapping[str, Field], schema: pa.Schema
) -> pa.Table:
    """Return a delivery's index rows with the members named as the dataset has them."""
    result = {name: table[name] for name in table.column_names if name[0] != "_"}
    for name, field in own.items():
        for what in (*index.MEMBER_COLUMNS, *index.DOCUMENT_COLUMNS):
            column = index.member_column(field.member, what)
            if not codecs.of(fields[name]).in_index and column in table.column_names:
                result[index.member_column(fields[name].member, what)] = table[column]
    if index.FIRST_BYTES in schema.names:
        result[index.FIRST_BYTES] = first_bytes(table, own)
    return pa.table(result)


def first_bytes(table: pa.Table, fields: Mapping[str, Field]) -> pa.Array:
    """Return the bytes that shuffling counts for each row, as `Store.sample_bytes` has them."""
    sizes = (
        table[index.member_column(member, "size")] for member in columns.stored_members(fields)
    )
    total = np.full(table.num_rows, columns.header_bytes(fields))
    for each in sizes:
        total += index.to_numpy(each, missing=-1)
    return index.from_numpy(total)
