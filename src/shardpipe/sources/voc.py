"""Pascal VOC's layout: Annotations/ID.xml, JPEGImages/ID.jpg and ImageSets/Main/SPLIT.txt.

The source is VOCdevkit, its parent, one year's folder, or a third-party set: Annotations/ beside
JPEGImages/ or images/, XML files and images in one folder, or one such folder for each split. Lists
of single classes and empty lists are ignored, and a set without lists becomes FOLDER-all. A wanted
split is named like `trainval`, for every year that has it, or like `VOC2007-test`.

XML is read in the encoding that it declares, and the letter case of class names is ignored. An
image is found by its id, not by <filename>. Ids are only ever looked up in a listing, so none can
name a file outside its folder.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from shardpipe.errors import DataError
from shardpipe.sources.classes import Classes
from shardpipe.sources.detection import (
    IMAGE_EXTENSIONS,
    Box,
    Frame,
    Labelled,
    check_box,
    detection_source,
)
from shardpipe.sources.splits import is_split_name, merged
from shardpipe.sources.surveying import surveyed
from shardpipe.storage import Location, Stat
from shardpipe.tables.files import blaming, broken_links, is_litter, read_file, read_list, real_name
from shardpipe.writing.source import Source, Workers

MAX_XML_BYTES = 16 << 20  # real ones have some kilobytes

_CLASSES = [
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
]
_UNSPLIT = "all"  # the one split of a set without lists
_ANNOTATION = re.compile(r"(.*?/|)annotations/.+\.xml", re.IGNORECASE)
_BESIDE = re.compile(r"([^/]+/)[^/]+\.xml", re.IGNORECASE)
_DECLARED = re.compile(rb"""<\?xml[^>]{0,100}encoding\s*=\s*["']([\w.-]+)""")
_CLASS_LINE = re.compile(r".*\S\s+(-1|0|1)")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_DIFFICULT = dict.fromkeys(("", "0", "0.0", "false", "unspecified"), False)
_DIFFICULT |= dict.fromkeys(("1", "1.0", "true"), True)


class _Objects(NamedTuple):
    """What one XML file says."""

    size: tuple[float | None, float | None]
    boxes: list[Box]
    names: list[str]
    difficult: list[bool]


class _Split(NamedTuple):
    origin: Location  # its list, or the folder of a set without lists
    ids: list[tuple[int, str]]  # with their line numbers


class _Root:
    """One year, or one third-party set. Files are named by their paths in `folder`."""

    def __init__(self, folder: Location, files: dict[str, Stat], is_split: bool = False) -> None:
        self.folder, self.files, self.is_split = folder, files, is_split
        self.name = real_name(folder)
        self.annotations = self._by_stem(["annotations/", ""], ["xml"])
        self.images = self._by_stem(["jpegimages/", "pngimages/", "images/", ""], IMAGE_EXTENSIONS)
        self.lists = self._by_stem(["imagesets/main/", "imagesets/"], ["txt"], nested=False)

    def _by_stem(
        self, folders: list[str], extensions: Iterable[str], nested: bool = True
    ) -> dict[str, str]:
        """Map stems to paths, in the first folder that has any. Earlier extensions win."""
        for folder in folders:
            found: dict[str, str] = {}
            paths = [path for path in self.files if path.lower().startswith(folder)]
            for suffix in (f".{extension}" for extension in extensions):
                for path in paths:
                    stem = path[len(folder) : -len(suffix)]
                    if path.lower().endswith(suffix) and ((nested and folder) or "/" not in stem):
                        found.setdefault(stem, path)
            if found:
                return found
        return {}


def voc_sources(
    src: Location, wanted: Sequence[str], workers: Workers, fixed: Classes | None, frame: Frame
) -> dict[str, Source]:
    """Return the wanted splits, or all, by names like VOC2007-trainval."""
    left: Counter[str] = Counter()
    roots = _roots(src, left)
    splits = _choose(src, roots, wanted)
    # All XML files count, listed or not, so that the choice of splits cannot move a label.
    parsed = {root.name: _parse_all(root, workers) for root in roots}
    every = (each for files in parsed.values() for each in files.values())
    classes = _classes(name for each in every if isinstance(each, _Objects) for name in each.names)
    labels = {name.lower(): label for label, name in enumerate(classes)}
    sources = {
        name: detection_source(
            str(split.origin),
            root.folder,
            list(_labelled(root, split, parsed[root.name], labels)),
            flag="difficult",
            info={"classes": classes},
            fixed=fixed,
            frame=frame,
        )
        for name, (root, split) in splits.items()
    }
    for root in roots:  # the notes on a folder go with its first split
        for name in [name for name, (own, _) in splits.items() if own is root][:1]:
            sources[name].notes += left + _left_out(root)
            if len(roots) == 1 and is_split_name(root.name) and not (fixed or classes is _CLASSES):
                what = "classes numbered for this split alone; convert its parent instead"
                sources[name].notes[what] = len(classes)
    return sources


def _left_out(root: _Root) -> Counter[str]:
    found = _splits(root)
    ids = [id for split in found.values() for _, id in split.ids]
    unlisted = root.annotations.keys() - {*ids, *(id.rpartition(".")[0] for id in ids)}
    notes = Counter({f"XML files of {root.name} that no list names": len(unlisted)})
    return notes + merged(id.rpartition("/")[0] for id in ids if _UNSPLIT in found)


def _roots(src: Location, notes: Counter[str]) -> list[_Root]:
    # SRC may hold other large corpora beside VOCdevkit, so that is tried first.
    for top in (src / "VOCdevkit", src):
        files = {n: status for n, status in top.files(recursive=True).items() if not is_litter(n)}
        notes += broken_links(top, files)
        homes = sorted({match[1] for name in files if (match := _ANNOTATION.fullmatch(name))})
        flat = not homes and any("/" not in n and n.lower().endswith(".xml") for n in files)
        if flat or "" in homes:
            return [_Root(top, files)]
        # Otherwise each split may be a folder of XML files and images, as Roboflow exports them.
        beside = not homes and top is src
        homes = homes or sorted({m[1] for n in files if beside and (m := _BESIDE.fullmatch(n))})
        for name in sorted({n.partition("/")[0] for n in files if beside and "/" in n}):
            notes[f"folders without XML files ({name})"] = int(f"{name}/" not in homes)
        roots: dict[str, _Root] = {}
        for home in homes:
            own = {
                n.removeprefix(home): status for n, status in files.items() if n.startswith(home)
            }
            root = _Root(top / home[:-1], own, beside)
            if (first := roots.setdefault(root.name, root)) is not root:
                raise DataError(
                    f"{first.folder} and {root.folder} have the same name. Give one of them as SRC."
                )
        if roots:
            return list(roots.values())
    raise DataError(
        f"{src} holds no files like Annotations/000005.xml. Give VOCdevkit, its parent, one "
        "year's folder, or a folder in that layout."
    )


def _choose(
    src: Location, roots: list[_Root], wanted: Sequence[str]
) -> dict[str, tuple[_Root, _Split]]:
    chosen: dict[str, tuple[_Root, _Split]] = {}
    known: defaultdict[str, list[str]] = defaultdict(list)
    for root in roots:
        for short, split in _splits(root).items():
            name = root.name if root.is_split else f"{root.name}-{short}"
            if chosen.setdefault(name, (root, split))[1] is not split:
                raise DataError(
                    f"{chosen[name][1].origin} and {split.origin} would both become {name}. "
                    "Rename one of them."
                )
            known[short.lower()].append(name)
            known[name.lower()].append(name)
    if unknown := [name for name in wanted if name.lower() not in known]:
        raise DataError(f"{src} has no split {unknown[0]!r}. Choose from {', '.join(chosen)}.")
    return {name: chosen[name] for each in wanted for name in known[each.lower()]} or chosen


def _splits(root: _Root) -> dict[str, _Split]:
    """Read the lists that name any image, leaving out those of single classes."""
    splits = {}
    for name, path in root.lists.items():
        lines = read_list(root.folder / path)
        if not all(_CLASS_LINE.fullmatch(id) and id not in root.annotations for _, id in lines):
            splits[name] = _Split(root.folder / path, lines)
    every = [(0, id) for id in sorted(root.annotations.keys() | root.images.keys())]
    return splits or {_UNSPLIT: _Split(root.folder, every)}


def _labelled(
    root: _Root, split: _Split, parsed: dict[str, _Objects | DataError], labels: dict[str, int]
) -> Iterator[Labelled | DataError]:
    seen: dict[str, int] = {}
    for line, id in split.ids:
        stem, _, suffix = id.rpartition(".")
        if id not in parsed and stem in parsed and suffix.lower() in {"xml", *IMAGE_EXTENSIONS}:
            id = stem
        place = f"{split.origin}{f', line {line}' if line else ''}, image {id!r:.200}"
        remove = "remove the line" if line else "remove the image's other file"
        objects, path = parsed.get(id), root.images.get(id)
        if seen.setdefault(id, line) != line:
            yield DataError(f"{place}: it is also on line {seen[id]}. Remove one of the two.")
        elif objects is None:
            yield DataError(f"{place}: its XML file is missing. Restore it, or {remove}.")
        elif isinstance(objects, DataError):
            yield objects
        elif path is None:
            yield DataError(f"{place}: its image file is missing. Restore it, or {remove}.")
        else:
            numbers = [labels[name.lower()] for name in objects.names]
            size, boxes, _, difficult = objects
            yield Labelled(id, place, path, root.files[path], size, boxes, numbers, difficult, {})


def _classes(names: Iterable[str]) -> list[str]:
    """Number the names, whatever their letter case: as VOC does if they are all its own."""
    spellings = {name.lower(): name for name in sorted(set(names))}
    if spellings.keys() <= set(_CLASSES):
        return _CLASSES
    return [spellings[name] for name in sorted(spellings)]


def _parse_all(root: _Root, workers: Workers) -> dict[str, _Objects | DataError]:
    files = [(root.folder / path, root.files[path]) for path in root.annotations.values()]
    return dict(zip(root.annotations, surveyed(workers, _parse, files), strict=True))


def _parse(listed: tuple[Location, Stat]) -> _Objects | DataError:
    file, status = listed
    try:
        data = read_file(file, status, MAX_XML_BYTES)
        # The parser itself knows no encoding with several bytes to a letter, other than UTF's.
        declared = _DECLARED.match(data)
        top: Element = ElementTree.fromstring(
            data.decode(declared[1].decode()) if declared else data
        )
    except DefusedXmlException:
        return DataError(f"{file} declares XML entities, which are refused. Remove its DOCTYPE.")
    except (ParseError, ValueError, LookupError) as error:
        return DataError(f"{file} is not readable XML: {error}. Repair it, and save it as UTF-8.")
    for element in top.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if top.tag != "annotation":
        return DataError(f"{file} has the root <{top.tag:.60}>, not <annotation>. Replace it.")
    objects = _Objects((_stated(top, "size/width"), _stated(top, "size/height")), [], [], [])
    for number, element in enumerate(top.findall("object"), 1):
        name, flag = _text(element, "name"), _text(element, "difficult")
        with blaming(f"{file}, object {number}", "Correct or remove the object."):
            if not name:
                raise ValueError("it has no <name>")
            if flag.lower() not in _DIFFICULT:
                raise ValueError(f"its <difficult> is {flag!r:.60}, not 0 or 1")
            objects.boxes.append(_box(element))
        objects.names.append(name)
        objects.difficult.append(_DIFFICULT[flag.lower()])
    return objects


def _box(element: Element) -> Box:
    corners = []
    for tag in _CORNERS:
        text = _text(element, f"bndbox/{tag}")
        try:
            corners.append(float(text))
        except ValueError:
            cause = f"{text!r:.60}, not a number like 45.7" if text else "missing or empty"
            raise ValueError(f"the <{tag}> of its <bndbox> is {cause}") from None
    x1, y1, x2, y2 = corners
    return check_box((x1 - 1, y1 - 1, x2 - 1, y2 - 1), "box", corners)


def _stated(top: Element, path: str) -> float | None:
    try:
        return float(_text(top, path))
    except ValueError:
        return None


def _text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()
