"""What datasets must have in common to be read together, and how their indexes are joined."""

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from shardpipe.errors import UsageError
from shardpipe.reading.samples import Samples


def concatenated(tables: list[pa.Table]) -> pa.Table:
    """Lay the tables of several datasets end to end."""
    keyed = [table for table in tables if "key" in table.column_names]
    if sum(table["key"].nbytes for table in keyed) >> 30:  # beyond what one `take` can join
        tables = [
            t.set_column(0, "key", t["key"].cast(pa.large_string()))
            if t.column_names[0] == "key"
            else t
            for t in tables
        ]
    return pa.concat_tables(_reconciled(tables), promote_options="permissive")


def _reconciled(tables: list[pa.Table]) -> list[pa.Table]:
    """Convert to text each column whose types in the tables cannot be unified."""
    for name in dict.fromkeys(name for table in tables for name in table.column_names):
        own = [table.select([name]) for table in tables if name in table.column_names]
        try:
            pa.concat_tables(own, promote_options="permissive")
        except pa.ArrowException:
            tables = [_as_text(t, name) if name in t.column_names else t for t in tables]
    return tables


def _as_text(table: pa.Table, name: str) -> pa.Table:
    values = [None if each is None else str(each) for each in table[name].to_pylist()]
    return table.set_column(table.column_names.index(name), name, pa.array(values, pa.string()))


def check_compatible(first: Samples, other: Samples) -> None:
    """Refuse two datasets that differ in their classes, tokenizers, segments or row lengths."""
    if first.row_length != other.row_length:
        ours, theirs = (
            f"rows of {s.row_length:,}" if s.row_length else "documents" for s in (first, other)
        )
        raise UsageError(
            f"{first.store.folder} gives {ours} and {other.store.folder} gives {theirs}, so they "
            "cannot be read together. Pack both to the same length."
        )
    for what, (ours, theirs) in _meanings(first, other):
        if ours != theirs:
            raise UsageError(
                f"{first.store.folder} and {other.store.folder} cannot be read together: they "
                f"have different {what} ({_brief(ours)} and {_brief(theirs)}). Convert them with "
                f"the same {what}, or stream them apart."
            )


def _meanings(*both: Samples) -> Iterator[tuple[str, list[Any]]]:
    manifests = [each.manifest for each in both]
    classes = [each.info.get("classes") for each in manifests]
    shared = min(len(classes_of(each.info)) for each in manifests)  # appending adds classes
    yield "classes", [each[:shared] for each in classes] if shared else classes  # type: ignore[index]
    yield "tokenizers", [meaning(each.info.get("tokenizer")) for each in manifests]
    yield "segments", [each.segment_form for each in both]


def classes_of(info: Mapping[str, Any]) -> list[Any]:
    """Return the classes among a dataset's facts, if there are any."""
    classes = info.get("classes")
    return classes if isinstance(classes, list) else []


def meaning(value: Any) -> Any:
    """Return what identifies a tokenizer: its vocabulary, and not its name."""
    return value.get("vocabulary", value) if isinstance(value, dict) else value


def _brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 160 else f"{text[:100]} ... {text[-50:]}"
