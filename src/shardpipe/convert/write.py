"""`write`: any iterable of dicts to a dataset."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from shardpipe.convert.conversion import DEFAULT_SHARD_BYTES, Settings, convert
from shardpipe.convert.engines import LocalWorkers
from shardpipe.dataset.dataset import Dataset
from shardpipe.dataset.opening import open as open_dataset
from shardpipe.errors import DataError, UsageError
from shardpipe.format.encode import encode_sample
from shardpipe.sources.source import Piece, Source, encoded_piece, read_encoded
from shardpipe.storage import locate
from shardpipe.storage.sizes import parse_size


def write(
    samples: Iterable[Mapping[str, Any]],
    url: str | os.PathLike[str],
    *,
    shard_size: int | str = DEFAULT_SHARD_BYTES,
    columns: Collection[str] = (),
    info: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Write samples as a dataset, which appears whole or not at all, and open it.

    All samples need the same fields. `__key__` defaults to the sample's position. Numbers become
    index columns, for `Dataset.where`; so do the string fields named in `columns`. `info` is kept
    in the manifest and comes back as `Dataset.info`.
    """
    if isinstance(samples, str | os.PathLike | Mapping):
        raise UsageError("write() takes an iterable of dicts first, and then the folder.")
    columns = [columns] if isinstance(columns, str) else list(columns)
    if reserved := [name for name in columns if name == "key" or name.startswith("_")]:
        raise UsageError(f"The column name {reserved[0]!r} is reserved. Rename the field.")
    source = Source(
        name="The iterable given to write()",
        kind="samples",
        pieces=_pieces(samples, columns),
        read=read_encoded,
        options={"columns": columns} if columns else {},
        info=dict(info or {}),
    )
    settings = Settings(parse_size(shard_size, "shard_size"), LocalWorkers(1), overwrite=overwrite)
    convert(source, locate(url, storage_options=storage_options), settings)
    return open_dataset(url, storage_options=storage_options)


def _pieces(samples: Iterable[Mapping[str, Any]], columns: list[str]) -> Iterator[Piece]:
    for position, sample in enumerate(samples):
        if not isinstance(sample, Mapping):
            raise DataError(f"Sample {position} is a {type(sample).__name__}. Give write() dicts.")
        key = str(sample.get("__key__", position))
        try:
            key.encode()  # refuses half of a surrogate pair
            record = encode_sample(key, sample, columns)
        except ValueError as error:
            raise DataError(f"Sample {position} ({key!r}): {error}. Change the sample.") from None
        yield encoded_piece(record)
