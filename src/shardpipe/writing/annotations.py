"""Move an image's annotations with its pixels."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from shardpipe.codecs.field import Pairs
from shardpipe.codecs.files.image import TURNS
from shardpipe.codecs.files.segmentation import rasterize

_SIDES = ("left", "right"), ("^l", "r"), ("l$", "r")


def named_pairs(names: Any) -> Pairs | None:
    """Pair keypoints with names like `left_eye`, `LShoulder` or `wrist_r`; None if that fails."""
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        return None
    places, pairs = {name.lower(): place for place, name in enumerate(names)}, []
    for name, place in places.items():
        twins = (re.sub(left, right, name) for left, right in _SIDES)
        if twin := next((each for each in twins if each != name and each in places), None):
            pairs.append((place, places[twin]))
    paired = {place for pair in pairs for place in pair}
    lacks_twin = any(re.search("left|right", n) and at not in paired for n, at in places.items())
    return tuple(pairs) if pairs and not lacks_twin else None


def moved(
    values: Mapping[str, Any], old: tuple[int, int], new: tuple[int, int], orientation: int = 1
) -> dict[str, Any]:
    """Map annotations from an image of size `old` to that image turned upright, of size `new`.

    Sizes are width and height. Other values pass through unchanged.
    """
    transposed, across, down = TURNS[orientation]

    def point(x: float, y: float) -> tuple[float, float]:
        x, y = (y / old[1], x / old[0]) if transposed else (x / old[0], y / old[1])
        x, y = 1 - x if across else x, 1 - y if down else y
        return round(x * new[0], 6), round(y * new[1], 6)

    def box(corners: list[float]) -> list[float]:
        x1, y1, x2, y2 = corners
        (x1, y1), (x2, y2) = point(x1, y1), point(x2, y2)
        if orientation > 1:
            (x1, x2), (y1, y2) = sorted((x1, x2)), sorted((y1, y2))
        return [x1, y1, x2, y2]

    def outline(parts: Any) -> Any:
        if isinstance(parts, Mapping):
            return parts and _moved_runs(parts, old, new, orientation)
        if not isinstance(parts[0] if parts else [], int | float):
            return list(map(outline, parts))
        return [c for x, y in zip(parts[::2], parts[1::2], strict=True) for c in point(x, y)]

    def keypoints(flat: list[float]) -> list[float]:
        triples = zip(flat[::3], flat[1::3], flat[2::3], strict=True)
        return [c for x, y, seen in triples for c in (*(point(x, y) if x or y else (0, 0)), seen)]

    movers: dict[str, Callable[[Any], Any]] = {
        "boxes": box,
        "segmentation": outline,
        "keypoints": keypoints,
        "area": lambda area: area * new[0] * new[1] / (old[0] * old[1]),
    }
    result = dict(values)
    for name, move in movers.items():
        if isinstance(values.get(name), list):
            try:
                result[name] = [each and move(each) for each in values[name]]
            except (ValueError, TypeError) as error:
                raise ValueError(f"its {name!r} cannot follow the image ({error})") from None
    return result


def _moved_runs(
    runs: Mapping[str, Any], old: tuple[int, int], new: tuple[int, int], orientation: int
) -> Any:
    from pycocotools import mask as coco

    mask = rasterize(runs, old[1], old[0])
    transposed, across, down = TURNS[orientation]
    mask = (mask.T if transposed else mask)[:: -1 if down else 1, :: -1 if across else 1]
    sides = zip(mask.shape, new[::-1], strict=True)
    rows, columns = ((2 * np.arange(now) + 1) * was // (2 * now) for was, now in sides)
    counts = coco.encode(np.asfortranarray(mask[rows][:, columns]))["counts"]
    return {"size": [new[1], new[0]], "counts": counts.decode()}
