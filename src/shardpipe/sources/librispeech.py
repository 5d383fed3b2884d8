"""LibriSpeech, as a tree or in archives: SUBSET/SPEAKER/CHAPTER/ holds FLACs and a transcript.

Any corpus with that layout and ids like 19-198-0000 works too. Samples are ordered by key, so a
tree and its archive give the same bytes. The words of a text are separated by single spaces.

The transcripts decide which utterances exist; audio without a line is only counted. A missing
FLAC, a header that is unreadable or gives 0 frames, an id without text and a repeated id are bad
samples. `--max-errors` counts them for each subset. A cut or damaged archive ends the conversion.
"""

import functools
import io
import re
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from shardpipe.codecs.files import audio
from shardpipe.errors import DataError
from shardpipe.format.manifest import Field, Length
from shardpipe.format.record import Record
from shardpipe.format.tar import MAX_MEMBER_BYTES, packed_size
from shardpipe.sources.archive import Member, spool
from shardpipe.sources.openslr import MD5
from shardpipe.storage import Location, Stat
from shardpipe.tables.files import broken_links, decode_text, is_litter, read_file, real_name
from shardpipe.writing.source import Facts, Found, Item, Progress, Source, Work, local_use

MAX_TRANSCRIPT_BYTES = 64 << 20  # real ones have some kilobytes

_ROOT = "LibriSpeech"
_ARCHIVE, _FLAC, _TRANSCRIPT = ".tar.gz", ".flac", ".trans.txt"
_CHAPTER = re.compile(r"(.*/|)\d+/\d+/")
_KEY = re.compile(r"\d{1,18}-\d{1,18}-[\w-]+", re.ASCII)
_SUBSET_NAME = re.compile(r"\w[\w .+=@()-]{0,199}")
_FIELDS = {
    container: {
        "audio": Field(container, "audio", layout="pad"),
        "text": Field("txt", "text", layout="list"),
    }
    for container in ("flac", "wav")
}

_Entry = Stat | Member
_Folders = dict[str, dict[str, _Entry]]  # files by name, in folders whose names end in a slash
#: Subsets by name, which stay readable until the next group is asked for.
Groups = Generator[dict[str, Source], None, None]


def find_subsets(
    src: Location, wanted: Sequence[str], container: str, progress: Progress
) -> Groups:
    """Yield the wanted subsets, or all: first those of a tree, then each archive's."""
    if src.stat() is not None:
        yield from archive_subsets([src], wanted, container, progress)
        return
    tree = _subsets(src, _list_tree(src, wanted))
    archives = {
        name.removesuffix(_ARCHIVE): src / name
        for name in src.files()
        if name.endswith(_ARCHIVE) and not is_litter(name)
    }
    # Where there is LibriSpeech proper, other archives are most likely something else.
    if not wanted and (tree or archives.keys() & MD5):
        archives = {name: file for name, file in archives.items() if name in MD5}
    chosen = _choose(src, tree.keys() | archives.keys(), wanted)
    yield {name: _source(src, name, tree[name], container) for name in chosen if name in tree}
    packed = [archives[name] for name in chosen if name not in tree]
    yield from archive_subsets(packed, [], container, progress)


def archive_subsets(
    archives: Iterable[Location], wanted: Sequence[str], container: str, progress: Progress
) -> Groups:
    """Yield the wanted subsets of each archive, with one archive in scratch space at a time."""
    seen: dict[str, Location] = {}
    for archive in archives:
        status = archive.stat()
        bar = progress(f"Unpacking {archive.name}", status.size if status else None)
        with spool(archive, _is_data, bar) as members:
            found = _subsets(archive, members)
            chosen = _choose(archive, found, wanted)
            for name in chosen:
                if seen.setdefault(name, archive) != archive:
                    raise _two_subsets(name, seen[name], archive)
            yield {name: _source(archive, name, found[name], container) for name in chosen}


class _Utterance(NamedTuple):
    key: str
    text: bytes
    place: tuple[str, int]  # its transcript and line
    path: str
    entry: _Entry

    def portable(self) -> Self:
        entry = self.entry
        return self._replace(entry=entry.portable()) if isinstance(entry, Member) else self


def _load(origin: Location, path: str, entry: _Entry, limit: int) -> bytes:
    """Read a file of a tree or of an archive, or raise ValueError."""
    if entry.size > limit:
        raise ValueError(f"it is larger than the limit of {limit >> 20:,} MiB")
    return entry.read() if isinstance(entry, Member) else read_file(origin / path, entry, limit)


def _describe(origin: Location, path: str, entry: _Entry) -> str:
    return f"{path} in {origin}" if isinstance(entry, Member) else str(origin / path)


def _is_data(path: str) -> bool:
    return path.lower().endswith((_FLAC, _TRANSCRIPT)) and not is_litter(path)


def _list_tree(src: Location, wanted: Sequence[str]) -> dict[str, Stat]:
    """List as little as will do: SRC may also hold large subsets and other corpora."""
    guesses = [[f"{root}{name}/" for name in wanted] for root in (f"{_ROOT}/", "")]
    if not all(map(_SUBSET_NAME.fullmatch, wanted)):
        guesses = []
    for folders in (*guesses, [f"{_ROOT}/"], [""]):
        parts = [(src / folder.rstrip("/") if folder else src) for folder in folders]
        listings = [part.files(recursive=True) for part in parts]
        if listings and all(any(map(_is_data, listing)) for listing in listings):
            for part, listing in zip(parts, listings, strict=True):
                broken_links(part, listing, r"(.*/)?(\d+|(train|dev|test)-[\w-]+)")
            return {
                folder + name: status
                for folder, listing in zip(folders, listings, strict=True)
                for name, status in listing.items()
                if _is_data(name)
            }
    return {}


def _subsets(origin: Location, entries: Mapping[str, _Entry]) -> dict[str, _Folders]:
    """Sort files into subsets. A subset is any folder with SPEAKER/CHAPTER/ below it."""
    folders: _Folders = defaultdict(dict)
    for path, entry in entries.items():
        folder, slash, name = path.rpartition("/")
        folders[folder + slash][name] = entry
    roots = {match[1] for folder in folders if (match := _CHAPTER.fullmatch(folder))}
    subsets: dict[str, _Folders] = {}
    homes: dict[str, str] = {}
    for root in sorted(roots):
        name = root[:-1].rpartition("/")[2] if root else real_name(origin).removesuffix(_ARCHIVE)
        if not _SUBSET_NAME.fullmatch(name):
            raise DataError(
                f"{origin / root}: {name[:80]!r} cannot name a dataset's folder. Give the "
                "subset a plain name, such as train-clean-100."
            )
        if homes.setdefault(name, root) != root:
            raise _two_subsets(name, origin / homes[name], origin / root)
        subsets[name] = {}
    names = {root: name for name, root in homes.items()}
    for folder, content in folders.items():
        above = folder
        while above and above not in names:
            above = above[: above.rfind("/", 0, -1) + 1]
        if above in names:
            subsets[names[above]][folder] = content
    return subsets


def _two_subsets(name: str, first: object, second: object) -> DataError:
    return DataError(f"Both {first} and {second} hold a subset {name!r}. Give one of them as SRC.")


def _choose(src: Location, found: Iterable[str], wanted: Sequence[str]) -> Sequence[str]:
    names = sorted(found)
    if not names:
        if src.path and not src.path.exists():
            raise DataError(f"{src} does not exist. Check the path, or pass --download.")
        raise DataError(
            f"{src} holds no files like SUBSET/19/198/19-198.trans.txt. Give the LibriSpeech "
            "folder, its parent, one subset's folder, or the official .tar.gz files."
        )
    if unknown := [name for name in wanted if name not in names]:
        raise DataError(f"{src} has no subset {unknown[0]!r}. Choose from {', '.join(names)}.")
    return wanted or names


def _source(origin: Location, name: str, folders: _Folders, container: str) -> Source:
    items: dict[str, Item] = {}
    bad: list[DataError] = []
    places: dict[str, tuple[str, int]] = {}
    unlisted = 0
    for folder, content in sorted(folders.items()):
        flacs = {each[: -len(_FLAC)]: each for each in content if each.lower().endswith(_FLAC)}
        for transcript in sorted(each for each in content if each.lower().endswith(_TRANSCRIPT)):
            listed = origin, folder + transcript, content[transcript]
            for line, key, text in _lines(*listed, described := _describe(*listed)):
                place, flac = (described, line), flacs.pop(key, None)
                if not _KEY.fullmatch(key):
                    cause = (
                        f"{key[:60]!r} is not an id like 19-198-0000. Correct or remove the line."
                    )
                elif places.setdefault(key, place) is not place:
                    cause = f"{key} is also in {_at(places[key])}. Remove one of the two."
                elif not text:
                    cause = f"{key} has no text. Add it, or remove the line."
                elif "\0" in text:
                    cause = f"the text of {key} holds a NUL byte. Correct or remove the line."
                elif flac is None:
                    cause = f"{key}{_FLAC} is missing. Restore the file, or remove the line."
                else:
                    entry, stored = content[flac], text.encode()
                    # LibriSpeech's FLACs have about 4/7 of the size of their samples.
                    size = entry.size if container == "flac" else entry.size * 7 // 4
                    items[key] = Item(
                        packed_size(size, len(stored)),
                        f"{key} {entry.size} {entry.version} {text}",
                        _Utterance(key, stored, place, folder + flac, entry),
                    )
                    continue
                bad.append(DataError(f"{_at(place)}: {cause}"))
        unlisted += len(flacs)
    subset = f"The subset {name} of {origin}"
    if not items and not bad:
        raise DataError(
            f"{subset} has no transcript lines. Restore its *{_TRANSCRIPT} files, or leave it "
            "out with --subsets."
        )
    return Source(
        name=subset,
        items=[*bad, *(items[key] for key in sorted(items))],
        read=functools.partial(_read, origin, container),
        facts=Facts(
            kind="speech", options={"audio": container}, length=Length("duration", "seconds")
        ),
        work=Work(single=True),
        notes=+Counter({"audio files without a transcript line": unlisted}),
    )


def _lines(
    origin: Location, path: str, entry: _Entry, described: str
) -> Iterator[tuple[int, str, str]]:
    """Yield the number, id and single-spaced text of each line that is not blank."""
    try:
        content = decode_text(_load(origin, path, entry, MAX_TRANSCRIPT_BYTES), described)
    except ValueError as error:
        raise DataError(f"Cannot use {described}: {error}. Correct the file.") from None
    for number, line in enumerate(io.StringIO(content, newline=None), 1):
        if words := line.split():
            yield number, words[0], " ".join(words[1:])


def _at(place: tuple[str, int]) -> str:
    return f"{place[0]}, line {place[1]}"


def _read(origin: Location, container: str, utterance: _Utterance) -> Iterator[Found]:
    key, text, place, path, entry = utterance
    if isinstance(entry, Stat):
        yield from local_use(origin / path)
    try:
        sound = _load(origin, path, entry, MAX_MEMBER_BYTES)
        header = _header(sound, container)
        if container == "wav":
            sound = audio.encode(*audio.decode(sound), "wav")
    except ValueError as error:
        raise DataError(
            f"{_at(place)}: cannot use {path.rpartition('/')[2]}: {error}. Replace the file, or "
            "remove the line."
        ) from None
    speaker, chapter, _ = key.split("-", 2)
    columns = {**header.columns(), "speaker": int(speaker), "chapter": int(chapter)}
    yield Record(key, {container: sound, "txt": text}, _FIELDS[container], columns)


def _header(flac: bytes, container: str) -> audio.AudioHeader:
    if not flac.startswith(b"fLaC"):
        raise ValueError("it has no FLAC header" if flac else "it is empty")
    header = audio.read_header(flac)
    depth, frames = divmod(int.from_bytes(flac[18:26]) % (1 << 41), 1 << 36)
    if not frames:  # without a stated length, nothing would show that the file was cut
        raise ValueError("its header gives 0 frames")
    if container == "wav" and depth + 1 > 16:
        raise ValueError(f"it has {depth + 1}-bit samples, and --audio wav holds 16 bits")
    audio.check_whole(flac)
    return header
