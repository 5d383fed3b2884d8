"""Open what a command was pointed at, or say which datasets lie just below it."""

import contextlib
from collections.abc import Sequence

from shardpipe.dataset import opening
from shardpipe.dataset.dataset import Dataset
from shardpipe.errors import DataError, StorageError
from shardpipe.format.manifest import MANIFEST_NAME
from shardpipe.storage import Location


def open_named(urls: Sequence[str], index: str | None) -> Dataset:
    """As `open`, which looks into a parent folder only where that needs no remote listing."""
    try:
        return opening.open(urls, index=index)
    except DataError:
        for place in opening.places(urls) if index is None else ():
            if place.path is None and (inside := _datasets_in(place)):
                names = inside[0] if len(inside) == 1 else f"{{{','.join(inside)}}}"
                raise DataError(
                    f"There is no dataset at {place}: its subfolders hold datasets. Open "
                    f"{place}/{names} instead."
                ) from None
        raise


def _datasets_in(folder: Location) -> list[str]:
    with contextlib.suppress(StorageError):  # not every store can list
        if not opening.is_shard(folder) and (folder / MANIFEST_NAME).stat() is None:
            paths = (name.partition("/") for name in folder.files(recursive=True))
            return [first for first, _, rest in paths if rest == MANIFEST_NAME]
    return []
