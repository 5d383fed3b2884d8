"""Draw the windows of geometric augmentation. Nothing here needs the pixels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.vision.boxes import Boxes

Bounds = Sequence[float]  # the least and the most

_TRIES = 50
_ROUNDS = 100
#: The minimum IoU of each of SSD's crop modes. A sixth mode leaves the image whole.
_LEAST_IOU = (0.1, 0.3, 0.7, 0.9, 0.0)


class Window(NamedTuple):
    """A rectangle of whole pixels, which may reach beyond the image."""

    left: int
    top: int
    width: int
    height: int

    def shift(self, boxes: Boxes) -> Boxes:
        return boxes - np.array([self.left, self.top] * 2, np.float32)

    def of(self, image: Any) -> Any:
        """Return a view of `[C, H, W]` through this window, which must lie within it."""
        return image[:, self.top : self.top + self.height, self.left : self.left + self.width]

    def cut(self, masks: NDArray[Any]) -> NDArray[Any]:
        """Return `[..., H, W]` as seen from this window, with zeros beyond the image."""
        result = np.zeros((*masks.shape[:-2], self.height, self.width), masks.dtype)
        rows = slice(max(self.top, 0), self.top + self.height)
        seen = masks[..., rows, max(self.left, 0) : self.left + self.width]
        corner = result[..., max(-self.top, 0) :, max(-self.left, 0) :]
        corner[..., : seen.shape[-2], : seen.shape[-1]] = seen
        return result


def draw_canvas(rng: np.random.Generator, width: int, height: int, most: float) -> Window:
    """Return a window up to `most` times the image's size, with the whole image in it."""
    ratio = rng.uniform(1, most)
    wide, high = int(ratio * width), int(ratio * height)
    left, top = rng.integers([wide - width + 1, high - height + 1]).tolist()
    return Window(-left, -top, wide, high)


def draw_crop(
    rng: np.random.Generator, width: int, height: int, boxes: Boxes, *, upstream: bool = False
) -> tuple[Window, Boxes, NDArray[np.intp] | None]:
    """Return a window within the image, the boxes as cut to it, and which of them those are.

    With `upstream`, overlap is not tested and offsets are drawn from 1, as NNCF does.
    """
    size = np.array([width, height])
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    for _ in range(_ROUNDS if len(boxes) else 0):
        mode = rng.integers(len(_LEAST_IOU) + 1)
        if mode == len(_LEAST_IOU):
            break
        shares, places = rng.random((2, _TRIES, 2))
        sides = (0.3 + 0.7 * shares) * size
        corners = upstream + places * (size - sides - upstream)
        low, high = np.trunc(corners)[:, None], np.minimum(np.trunc(corners + sides), size)[:, None]
        inside = ((low < centres) & (centres < high)).all(axis=2)
        good = inside.any(axis=1) & (sides <= 2 * sides[:, ::-1]).all(axis=1)
        if _LEAST_IOU[mode] and not upstream:
            overlaps = np.minimum(high, boxes[:, 2:]) - np.maximum(low, boxes[:, :2])
            shared = overlaps.clip(0).prod(axis=2)
            union = (high - low).prod(axis=2) + (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) - shared
            good &= (inside & (shared >= _LEAST_IOU[mode] * union)).any(axis=1)
        if good.any():
            first = good.argmax()
            window = Window(*map(int, (*low[first, 0], *(high - low)[first, 0])))
            kept = np.flatnonzero(inside[first])
            return window, window.shift(boxes[kept]).clip(0, window[2:] * 2), kept
    return Window(0, 0, width, height), boxes, None


def draw_patch(
    rng: np.random.Generator, width: int, height: int, scale: Bounds, ratio: Bounds
) -> Window:
    """Return the window of torchvision's `RandomResizedCrop`."""
    for _ in range(10):
        share, shape, across, down = rng.random(4).tolist()
        area = width * height * (scale[0] + share * (scale[1] - scale[0]))
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** shape
        wide, high = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < wide <= width and 0 < high <= height:
            left, top = int(across * (width - wide + 1)), int(down * (height - high + 1))
            return Window(left, top, wide, high)
    wide = max(1, min(width, round(height * ratio[1])))
    high = max(1, min(height, round(width / ratio[0])))
    return Window((width - wide) // 2, (height - high) // 2, wide, high)


def mirrored(boxes: Boxes, width: float) -> Boxes:
    """Return the boxes of an image that is flipped left to right."""
    result = boxes.copy()
    result[:, ::2] = width - boxes[:, 2::-2]
    return result
