"""Find the files of token records.

A folder's files are read in the order of their names, or as its state.json lists them. The
cache-*.arrow files of Hugging Face `datasets` are not read, nor are zstd, bzip2 and xz files beside
other data. The summary counts the files that were left out. All files go into one dataset, and the
summary says so if their names suggest several splits.
"""

import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from shardpipe.errors import DataError, StorageError
from shardpipe.format.manifest import MANIFEST_NAME
from shardpipe.sources import splits
from shardpipe.storage import Location
from shardpipe.tables import arrow, lines
from shardpipe.tables.files import is_litter

BINARY_SUFFIXES = (".bin", ".idx")
_DESCRIPTIONS = ("state.json", "dataset_info.json", "dataset_infos.json", "README.md")


def token_splits(
    sources: Sequence[Location], notes: Counter[str]
) -> Mapping[str, Sequence[Location]]:
    """Find the splits of a folder that has its files in subfolders. Other sources have one."""
    if len(sources) == 1 and not sources[0].stat():
        names = sources[0].files()
        if "dataset_dict.json" in names or (
            not _data_files(names) and any(map(splits.may_hold_splits, sources[0].folders()))
        ):
            found = splits.table_splits(sources, notes)
            kept = {s: [f for f in files if _data_files([f.name])] for s, files in found.items()}
            return {split: files for split, files in kept.items() if files} or {"": sources}
    return {"": sources}


def files_of(source: Location, notes: Counter[str]) -> list[Location]:
    """Return a file, or the data files of a folder."""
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
            f"{source} is neither a file nor a folder of JSON Lines, Parquet, Arrow or .bin files. "
            "Check the path; only subfolders that are named as splits are searched."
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
    kinds = [(*lines.SUFFIXES, *arrow.SUFFIXES), lines.PACKED_SUFFIXES, (".json",)]
    # A .bin without an index may be anything, such as a model's weights.
    kinds.insert(2 if any(name.lower().endswith(".idx") for name in names) else 3, BINARY_SUFFIXES)
    for suffixes in kinds:
        if found := [name for name in names if name.lower().endswith(suffixes)]:
            return found
    return []
