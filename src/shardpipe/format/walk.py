"""Read anyone's tar archive from start to end. Unlike `tarfile`, it notices every cut.

Bad input raises `ValueError` with a short cause, to which callers add the file.
"""

import re
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import xxhash

from shardpipe.format.tar import BLOCK, MAX_MEMBER_BYTES

MAX_HEADER_BYTES = 1 << 20

_HEADER = struct.Struct("100s24x12s12x8sc100s6s82x155s12x")
_ZEROS = bytes(BLOCK)
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh[1-9]1AY&SY)|(?P<xz>\xfd7zXZ\0)|(?P<zstd>\x28\xb5\x2f\xfd)"
    rb'|(?P<lz4>\x04"M\x18)|(?P<zip>PK\x03\x04)|(?P<p7zip>7z\xbc\xaf\x27\x1c)'
)
Kind = Literal["file", "hard link", "folder", "other"]
_KINDS: dict[bytes, Kind] = {
    **dict.fromkeys((b"0", b"\0", b"7"), "file"),
    b"1": "hard link",
    b"5": "folder",
    b"D": "folder",
}


class TarEntry(NamedTuple):
    """One member of an archive."""

    name: str
    kind: Kind
    offset: int
    data: bytes
    target: str  # of a link


def compression(start: bytes) -> str | None:
    """Name the compression of a file that starts with these bytes."""
    match = _MAGIC.match(start)
    return match.lastgroup if match else None


class Walk:
    """The entries of an archive. `read` returns fewer bytes than asked for only at the end."""

    def __init__(self, read: Callable[[int], bytes], digest: xxhash.xxh3_64 | None = None) -> None:
        self.size = 0  # read so far, all of which has gone into `digest`
        self.end = 0  # where the end marker starts, once it is reached
        self._read, self._digest = read, digest

    def __iter__(self) -> Iterator[TarEntry]:
        extended: dict[bytes, bytes] = {}
        while (header := self._take(BLOCK)) != _ZEROS:
            start = self.size - BLOCK
            name, digits, checksum, flag, target, magic, prefix = _HEADER.unpack(header)
            try:
                _check(header, checksum)
                size = _number(digits)
                describes = flag in b"LKxXg"
                if not describes and b"size" in extended:
                    size = int(extended[b"size"])
            except ValueError:
                raise ValueError(
                    f"its header at byte {start:,} is damaged" if start else "it is not a tar file"
                ) from None
            if flag in b"123456":
                size = 0
            limit = MAX_HEADER_BYTES if describes else MAX_MEMBER_BYTES
            if not 0 <= size <= limit:
                raise ValueError(
                    f"its header at byte {start:,} gives {size:,} bytes, and the limit is {limit:,}"
                )
            data = self._take(size)
            self._take(-size % BLOCK)
            if describes:
                if flag in b"LK":
                    extended[b"path" if flag == b"L" else b"linkpath"] = data
                elif flag != b"g":
                    extended |= _pax(data, start)
                continue
            if flag in b"SM" or any(key.startswith(b"GNU.sparse.") for key in extended):
                raise ValueError(f"its member at byte {start:,} is sparse or split over volumes")
            if magic == b"ustar\0" and prefix[0]:
                name = prefix.partition(b"\0")[0] + b"/" + name
            path = _text(extended.get(b"path") or name)
            kind = "folder" if path.endswith("/") else _KINDS.get(flag, "other")
            link = "" if kind == "file" else _text(extended.get(b"linkpath") or target)
            yield TarEntry(path, kind, start + BLOCK, data, link)
            extended = {}
        self.end = self.size - BLOCK
        rest = self._take(BLOCK)
        while rest:  # reading it all also makes a decompressor check its checksum
            if extended or rest.strip(b"\0"):
                raise ValueError(
                    f"it goes on after an end marker at byte {self.end:,}, as damaged or "
                    "concatenated archives do"
                )
            rest = self._take(1 << 20, or_fewer=True)

    def _take(self, size: int, *, or_fewer: bool = False) -> bytes:
        data = self._read(size)
        self.size += len(data)
        if self._digest:
            self._digest.update(data)
        if len(data) < size and not or_fewer:
            raise ValueError(f"it is cut short at byte {self.size:,}, before its end marker")
        return data


def _check(header: bytes, checksum: bytes) -> None:
    # Adler-32 sums bytes far faster than `sum`, and half a header cannot reach its modulus.
    total = (zlib.adler32(header[:256], 0) & 0xFFFF) + (zlib.adler32(header[256:], 0) & 0xFFFF)
    total += 8 * ord(" ") - sum(checksum)
    stated = _number(checksum)
    if stated != total and stated != total - 256 * sum(byte >> 7 for byte in header):  # signed
        raise ValueError


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _text(name: bytes) -> str:
    return name.partition(b"\0")[0].decode(errors="backslashreplace")


def _pax(data: bytes, start: int) -> dict[bytes, bytes]:
    records, at = {}, 0
    while at < len(data) and data[at]:
        digits = data[at : at + 12].partition(b" ")[0]
        end = at + int(digits) if digits.isdigit() else at
        record = data[at + len(digits) + 1 : end]
        if end > len(data) or not record.endswith(b"\n"):
            raise ValueError(f"its extended header at byte {start:,} is damaged")
        key, _, value = record[:-1].partition(b"=")
        if key in (b"path", b"linkpath", b"size") or key.startswith(b"GNU.sparse."):
            records[key] = value
        at = end
    return records
