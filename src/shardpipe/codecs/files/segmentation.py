"""Check COCO's polygons and run lengths, and have pycocotools draw them.

Its C code trusts its input: bad values make it read or write out of bounds.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: Drawing takes memory in proportion to a polygon's perimeter.
_MAX_OVERHANG_PIXELS = 1 << 16


def rasterize(segmentation: Any, height: int, width: int) -> NDArray[np.uint8]:
    """Return one object's mask, or raise ValueError or TypeError with what is wrong."""
    from pycocotools import mask as coco

    encoded = []
    for part in [segmentation] if isinstance(segmentation, Mapping) else segmentation or ():
        if isinstance(part, Mapping):
            if part:
                runs = {"size": [height, width], "counts": _runs(part, height, width)}
                encoded.append(coco.frPyObjects(runs, height, width))
            continue
        corners = np.array(part, float)
        if corners.ndim != 1:
            raise ValueError("it is not a list of polygons, each a flat list of numbers")
        if not (abs(corners) < max(height, width) + _MAX_OVERHANG_PIXELS).all():
            raise ValueError("a corner is NaN or far outside the image")
        # Fewer than three corners have no area. pycocotools would take two for a box.
        if len(corners) >= 6:
            encoded += coco.frPyObjects([corners.tolist()], height, width)
    if not encoded:
        return np.zeros((height, width), np.uint8)
    return np.asarray(coco.decode(coco.merge(encoded)))


def _runs(rle: Mapping[str, Any], height: int, width: int) -> list[int]:
    if list(rle.get("size", ())) != [height, width]:
        raise ValueError(f"its size is {rle.get('size')}, but the image is {[height, width]}")
    counts = rle.get("counts", ())
    counts = counts.encode() if isinstance(counts, str) else counts
    runs = _decompress(counts) if isinstance(counts, bytes) else list(counts)
    if any(run < 0 or run % 1 for run in runs) or sum(runs) != height * width:
        raise ValueError(f"its counts are not whole runs that add up to {height * width} pixels")
    return runs


def _decompress(text: bytes) -> list[int]:
    """Read compressed counts, which pycocotools cannot return without drawing them.

    A character holds five bits of a signed number, and a bit that says whether more follow. From
    the fourth on, a number is the difference from the run before last.
    """
    runs: list[int] = []
    number = shift = 0
    for character in text:
        bits = character - 48
        if not 0 <= bits < 64 or shift > 30:
            raise ValueError("its counts are not in COCO's compressed form")
        number, shift = number | (bits & 31) << shift, shift + 5
        if not bits & 32:
            number -= 1 << shift if bits & 16 else 0
            runs.append(number + (runs[-2] if len(runs) > 2 else 0))
            number = shift = 0
    return runs
