"""Find a corpus's splits by the names of its files and folders."""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from shardpipe.errors import DataError
from shardpipe.format.manifest import MANIFEST_NAME, is_inside
from shardpipe.storage import Location
from shardpipe.tables import arrow
from shardpipe.tables.files import exists, is_litter, such_as
from shardpipe.tables.table import SUFFIXES

T = TypeVar("T")

METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "metadata.tsv")

_WORD = "train(ing)?|valid(ation)?|val|dev|test(ing)?|eval(uation)?"
_SPLIT = re.compile(rf"(?<![a-z])({_WORD})(?![a-z])", re.IGNORECASE)
_ONLY_SPLIT = re.compile(rf"({_WORD})(20\d\d)?", re.IGNORECASE)
_NUMBERED = re.compile(rf"(.+)-\d+-of-\d+.*|({_WORD})[-_.]\d+", re.IGNORECASE)
_COMMON_VOICE = ("validated.tsv", "invalidated.tsv", "other.tsv")
#: Tables beside a corpus's own, which list no samples.
_ASIDE = re.compile(r"(reported|clip_durations|(un)?validated_sentences)\.tsv")
_DEPTH = 3


def is_split_name(name: str) -> bool:
    """Tell whether a folder's whole name is that of a split, such as `train` or `val2017`."""
    return _ONLY_SPLIT.fullmatch(name) is not None


def may_hold_splits(folder: str) -> bool:
    """Tell whether a folder's name is that of a split, or of where Hugging Face keeps them."""
    return folder == "data" or _SPLIT.search(folder) is not None


def chosen(found: Mapping[str, T], wanted: Sequence[str], source: object) -> dict[str, T]:
    """Return the wanted splits, or all. A source without splits has one, whose name is empty."""
    names = {name.lower(): name for name in found} | {name: name for name in found}
    if unknown := [name for name in wanted if name not in names and name.lower() not in names]:
        choice = f"Choose from {', '.join(found)}" if any(found) else "Leave out --splits"
        raise DataError(f"{source} has no split {unknown[0]!r}. {choice}.")
    picked = [names.get(name) or names[name.lower()] for name in wanted]
    return {name: found[name] for name in picked or found}


def merged(files: Iterable[object]) -> Counter[str]:
    """Return a note for the summary if files of several splits go into one dataset."""
    ends = (str(file).lower().split("/")[:-3:-1] for file in files)
    found = {next((m[1] for m in map(_SPLIT.search, parts) if m), "") for parts in ends} - {""}
    what = f"splits merged into one dataset, going by the files' names ({', '.join(sorted(found))})"
    return Counter({what: len(found)} if len(found) > 1 else {})


def table_splits(places: Sequence[Location], notes: Counter[str]) -> dict[str, list[Location]]:
    """Sort tables, and the tables in folders, into splits."""
    splits: dict[str, list[Location]] = {}
    named = [place.stat() is not None for place in places]
    for place, is_file in zip(places, named, strict=True):
        if is_file:
            splits.setdefault(_split_of([place.parent.name, place.name])[0], []).append(place)
            continue
        for name, files in _in_folder(place, notes).items():
            splits.setdefault(name, []).extend(files)
    if all(named) and len(splits) == 1:
        return {"": list(places)}
    if "" in splits and len(splits) > 1:
        other = next(name for name in splits if name)
        raise DataError(
            f"By its name, {splits[other][0]} is the split {other!r}, but {splits[''][0]} belongs to "
            "none. Convert them one by one."
        )
    return splits


def _in_folder(folder: Location, notes: Counter[str]) -> dict[str, list[Location]]:
    if (listing := folder / "dataset_dict.json").stat():
        try:
            names = [name for name in json.loads(listing.read())["splits"] if is_inside(name)]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise DataError(f"{listing} does not list the splits. Correct or remove it.") from None
        return {name: _in_folder(folder / name, notes).popitem()[1] for name in names}
    paths = list(_tables(folder, "", notes))
    if not paths:
        raise DataError(
            f"{folder} is neither a file nor a folder with CSV, TSV, JSON Lines, Parquet or Arrow "
            "files. Check the path."
        )
    found = {path: _split_of(path.split("/")) for path in paths}
    if any(name for name, _ in found.values()):
        left = [path for path in paths if not found[path][0]]
        notes += such_as("tables that belong to no split and were not read", left)
        found = {path: each for path, each in found.items() if each[0]}
        shared = len(posixpath.commonpath([home for _, home in found.values()]))
        # Such as the languages of Common Voice, or the configurations of a Hugging Face dataset.
        found = {p: (f"{home[shared:]}/{name}".strip("/"), "") for p, (name, home) in found.items()}
    splits: dict[str, list[Location]] = {}
    stems: dict[str, str] = {}
    for path, (name, _) in found.items():
        if (twin := stems.setdefault(_without_suffix(path), path)) != path:
            raise DataError(f"{folder} has both {twin} and {path}. Name the files to convert.")
        splits.setdefault(name.replace("/", "-"), []).append(folder / path)
    return splits


def _without_suffix(name: str) -> str:
    suffix = max((each for each in SUFFIXES if name.lower().endswith(each)), key=len, default="")
    return name[: len(name) - len(suffix)]


def _split_of(parts: list[str]) -> tuple[str, str]:
    """Return the split that a table's path names, and the folders above what names it."""
    *folders, name = parts
    stem = _without_suffix(name)
    if match := _NUMBERED.fullmatch(stem):
        stem = match[1] or match[2]
    stem = re.sub("[-_.]?(manifest|metadata)[-_.]?", "", stem, flags=re.IGNORECASE)
    is_part = match and match[1] and stem != "data"  # as in Hugging Face's SPLIT-00000-of-00002
    if _SPLIT.search(stem) or name in _COMMON_VOICE or (is_part and stem.strip(".")):
        return stem, "/".join(folders)
    for depth in reversed(range(len(folders))):
        if _SPLIT.search(folders[depth]):
            return folders[depth], "/".join(folders[:depth])
    return "", ""


def _tables(folder: Location, prefix: str, notes: Counter[str]) -> Iterator[str]:
    """List tables without listing the media beside them, where that can be helped."""
    if (folder / MANIFEST_NAME).stat():
        if prefix:
            return
        raise DataError(
            f"{folder} is a shardpipe dataset already. Name the source first, and OUT last."
        )
    names = [name for name in METADATA if exists(folder / name)][:1]
    names = names or arrow.owned(folder, [n for n in folder.files() if _is_table(n)], notes)
    yield from (prefix + name for name in names)
    if prefix.count("/") < _DEPTH:
        for name in folder.folders():
            hidden = name.startswith(".") or is_litter(name) or name == "clips"
            if not hidden and (not names or may_hold_splits(name)):
                yield from _tables(folder / name, f"{prefix}{name}/", notes)


def _is_table(name: str) -> bool:
    if name.lower().endswith(".json"):  # NeMo's name for JSON Lines; most others describe the data
        return not name.startswith(".") and bool(re.search("manifest", name) or _SPLIT.search(name))
    aside = name.startswith(".") or _ASIDE.fullmatch(name) or arrow.CACHE.fullmatch(name)
    return name.lower().endswith(SUFFIXES) and not aside
