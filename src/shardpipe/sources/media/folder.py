"""Images or recordings in a folder for each class, or beside captions of the same name.

A caption loses the white space at its ends. Where there are captions, numbered subfolders are not
classes. Subfolders are splits if all of them, or at least two, have a split's name.
"""

import functools
import json
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shardpipe.codecs.files import media
from shardpipe.errors import DataError
from shardpipe.format.tar import packed_size
from shardpipe.sources import splits
from shardpipe.sources.classes import Classes
from shardpipe.sources.media.entries import Entry, File, media_facts, read_entries
from shardpipe.storage import Location, Stat
from shardpipe.tables.files import broken_links, decode_text, is_litter, read_file, such_as
from shardpipe.writing.source import Found, Item, Source, Work, local_use

MAX_CAPTION_BYTES = 64 << 20

_BESIDE = {"txt": "text", "json": "json"}  # the field of each extension
_PLURAL = {"audio": "recordings", "image": "images"}


class _Split(NamedTuple):
    """A listing, sorted into media and the files beside them."""

    folder: Location
    files: dict[str, Stat]
    media: list[str]
    beside: dict[str, dict[str, str]]  # by extension, the file of each stem
    classes: list[str]  # none if the folders are no classes


def folder_sources(
    folder: Location, *, wanted: Sequence[str], kind: media.Kind | None, classes: Classes | None
) -> dict[str, Source]:
    """Return the source of a folder, or one for each of its splits, with one numbering."""
    inner = [name for name in folder.folders() if not _is_hidden(name)]
    homes = {"": folder}
    # One split name among other folders may be a class, such as "train" among vehicles.
    if inner and sum(map(splits.is_split_name, inner)) >= min(2, len(inner)):
        homes = {name: folder / name for name in inner}
    chosen = splits.chosen(homes, wanted, folder)
    listings = {name: _list(home) for name, home in chosen.items()}
    kind = kind or _only_kind(folder, listings)
    found = {name: _sort(chosen[name], files, kind, classes) for name, files in listings.items()}
    if not any(each.media for each in found.values()):
        raise DataError(f"{folder} holds no {_PLURAL[kind]}. Check the path and the options.")
    names = {name for each in found.values() for name in each.classes}
    if classes and not names:
        raise DataError(f"{folder} has no folder for each class. Leave out --classes.")
    if names and not classes:
        # The splits that were not asked for count too, so that choosing cannot move a label.
        others = (homes[name].folders() for name in homes if name not in chosen)
        names |= {n for each in others for n in each if not _is_hidden(n) and n != "images"}
        classes = Classes(sorted(names))
    return {name: _source(each, kind, classes) for name, each in found.items() if each.media}


def _is_hidden(path: str) -> bool:
    return path.startswith(".") or "/." in path or is_litter(path)


def _list(folder: Location) -> dict[str, Stat]:
    broken_links(folder, listing := folder.files(recursive=True), r"[^.]*")
    return {name: each for name, each in listing.items() if not _is_hidden(name)}


def _extension(name: str) -> str:
    return name.rpartition(".")[2].lower()


def _only_kind(folder: Location, listings: Mapping[str, Mapping[str, Stat]]) -> media.Kind:
    examples = {media.KINDS.get(_extension(n)): n for files in listings.values() for n in files}
    kinds = [kind for kind in examples if kind]
    if len(kinds) > 1:
        raise DataError(
            f"{folder} holds both images, such as {examples['image']}, and recordings, such as "
            f"{examples['audio']}. Choose with --media image or --media audio."
        )
    if not kinds:
        other = f", only files such as {examples[None]}" if examples else ""
        raise DataError(
            f"{folder} is not a folder with images or recordings{other}. Check the path."
        )
    return kinds[0]


def _sort(folder: Location, files: dict[str, Stat], kind: str, fixed: Classes | None) -> _Split:
    own = [name for name in files if media.KINDS.get(_extension(name)) == kind]
    stems = {name.rpartition(".")[0] for name in own}
    beside: dict[str, dict[str, str]] = {}
    for name in files:
        stem, extension = name.rpartition(".")[0], _extension(name)
        if extension in _BESIDE and stem in stems:
            beside.setdefault(extension, {})[stem] = name
    nested = [name for name in own if "/" in name]
    classes = [name for name in folder.folders() if not _is_hidden(name)] if nested else []
    numbered = all(map(str.isdigit, classes)) and not fixed  # as img2dataset's folders are
    if classes == ["images"] or (beside and (numbered or len(nested) < len(own))):
        classes = []
    # As torchvision's ImageFolder has them.
    order = sorted(
        nested if classes else own,
        key=lambda n: (n.split("/")[0] if "/" in n else "", posixpath.split(n)),
    )
    return _Split(folder, files, order, dict(sorted(beside.items(), reverse=True)), classes)


def _source(split: _Split, kind: media.Kind, classes: Classes | None) -> Source:
    classes = classes if split.classes else None
    items: list[Item | DataError] = []
    used: set[str] = set()
    for name in split.media:
        stem, label = name.rpartition(".")[0], None
        names = [name, *(each.get(stem, f"{stem}.{end}") for end, each in split.beside.items())]
        used.update(names)
        try:
            if lacking := [each for each in names if each not in split.files]:
                raise ValueError(f"{lacking[0]} is missing, while others have such a file. Add it")
            label = classes.label(name.partition("/")[0]) if classes else None
        except ValueError as error:
            items.append(DataError(f"{split.folder / name}: {error}, or remove the file."))
            continue
        payload = label, {each: split.files[each] for each in names}
        size = packed_size(*(each.size for each in payload[1].values()), *([16] if classes else []))
        items.append(Item(size, repr(payload), payload))
    left = [name for name in split.files if name not in used]
    return Source(
        name=str(split.folder),
        items=items,
        read=functools.partial(_read, split.folder, kind),
        facts=media_facts([kind], info={"classes": classes.names} if classes else {}),
        work=Work(sizes="rough", single=True),
        notes=such_as("files that were not read", left),
    )


def _read(
    folder: Location, kind: media.Kind, payload: tuple[int | None, dict[str, Stat]]
) -> Iterator[Found]:
    label, files = payload
    name, *beside = files
    yield from (use for each in beside for use in local_use(folder / each))
    values = {_BESIDE[_extension(each)]: _caption(folder / each, files[each]) for each in beside}
    values |= {} if label is None else {"label": label}
    origins = {kind: File(folder / name, files[name])}
    yield from read_entries(
        [Entry(str(folder), name.rpartition(".")[0], origins, None, values)], []
    )


def _caption(file: Location, status: Stat) -> Any:
    try:
        text = decode_text(read_file(file, status, MAX_CAPTION_BYTES), file)
        is_json = _extension(file.name) == "json"
        return json.loads(text) if is_json else text.replace("\r\n", "\n").strip()
    except (ValueError, RecursionError) as error:
        raise DataError(f"Cannot use {file}: {error}. Correct it, or remove the sample.") from None
