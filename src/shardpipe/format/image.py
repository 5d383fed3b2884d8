"""Image bytes to pixels, as they are stored: EXIF orientation is ignored.

Bad input raises `ValueError` with a short cause, to which callers add the file and the key.
"""

import functools
import io
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_PIXELS = 1 << 28
"""The most pixels in one image: 16,384 x 16,384."""

_PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
# Pillow knows more formats, and reads some of them by starting other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "PPM", "TIFF", "GIF")


def read_size(data: bytes | memoryview) -> tuple[int, int]:
    """Return the width and height that the header gives."""
    width, height = _plain_size(data) or _any_size(data)
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(
            f"its header gives {width:,} x {height:,} pixels, not 1 to the limit of {MAX_PIXELS:,}"
        )
    return width, height


def decode(data: bytes | memoryview) -> NDArray[np.uint8]:
    """Return uint8 RGB `[H, W, 3]`, whatever the file's colours and depth. Alpha is dropped."""
    width, height = read_size(data)
    cv2 = opencv()
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    try:
        pixels: NDArray[np.uint8] | None = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:
        pixels = None
    if pixels is None or pixels.shape != (height, width, 3):
        raise ValueError("is a cut or damaged image")
    return pixels


@functools.cache
def opencv() -> Any:
    """Import OpenCV, which takes a while, and keep it to one thread."""
    import cv2

    cv2.setNumThreads(0)  # its pool of threads does not survive a fork
    return cv2


def _plain_size(data: bytes | memoryview) -> tuple[int, int] | None:
    """Read a regular PNG or JPEG header, which `decode` does for every sample, without Pillow."""
    if data[:16] == _PNG and len(data) >= 24:
        return struct.unpack_from(">II", data, 16)
    at = 2 if data[:2] == b"\xff\xd8" else len(data)
    while at + 9 <= len(data) and data[at] == 0xFF and 0xC0 <= data[at + 1] < 0xFF:
        length, _, height, width = struct.unpack_from(">HBHH", data, at + 2)
        if data[at + 1] in _JPEG_FRAMES:
            return width, height
        at += 2 + length
    return None


def _any_size(data: bytes | memoryview) -> tuple[int, int]:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            return image.size
    except Image.DecompressionBombError:
        raise ValueError("its header gives more pixels than Pillow's limit") from None
    except (OSError, SyntaxError, ValueError):
        raise ValueError("is no readable image" if len(data) else "is empty") from None
