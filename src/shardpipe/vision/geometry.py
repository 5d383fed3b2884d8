"""Transforms that move pixels, and `boxes` with them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardpipe.dataset.sample import LIST, STACK, context, updated
from shardpipe.errors import UsageError
from shardpipe.stream.options import chance, whole_number
from shardpipe.vision import draws
from shardpipe.vision.boxes import box_fields, boxes_of
from shardpipe.vision.colour import MEAN
from shardpipe.vision.pixels import image_of, interleaved, planar


@dataclass(frozen=True)
class Resize:
    """Resize to `(height, width)`, bilinearly, as torchvision does. Images are then stacked."""

    size: Sequence[int]
    antialias: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.size, Sequence) or len(self.size) != 2:
            raise UsageError(
                f"Resize takes (height, width), such as (300, 300), not {self.size!r}."
            )
        object.__setattr__(self, "size", tuple(whole_number("size", n, 1) for n in self.size))

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        image = image_of(sample, self)
        is_rgb = image.dtype == torch.uint8 and len(image) == 3
        # Only with these strides does torch take its vectorised kernel.
        batch = (
            image.permute(1, 2, 0).contiguous()[None].permute(0, 3, 1, 2) if is_rgb else image[None]
        )
        resized = torch.nn.functional.interpolate(
            batch, self.size, mode="bilinear", antialias=self.antialias
        )[0]
        scale = np.array([self.size[1] / image.shape[2], self.size[0] / image.shape[1]] * 2)
        fields = box_fields(sample, boxes_of(sample) * scale)
        fields["image"] = planar(interleaved(resized)) if is_rgb else resized
        return updated(sample, fields, {"image": STACK})


@dataclass(frozen=True)
class RandomFlip:
    """Mirror left to right, with the chance `p`."""

    p: float = 0.5

    def __post_init__(self) -> None:
        chance(self.p)

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        image = image_of(sample, self)
        if context().rng.random() >= self.p:
            return updated(sample, {})
        boxes = draws.mirrored(boxes_of(sample), image.shape[2])
        return updated(sample, {"image": image.flip(2), **box_fields(sample, boxes)})


@dataclass(frozen=True)
class RandomExpand:
    """With the chance `p`, place the image on a canvas up to `max_ratio` times as wide and high.

    `fill` is the canvas's RGB colour from 0 to 1.
    """

    p: float = 0.5
    max_ratio: float = 4.0
    fill: Sequence[float] = MEAN

    def __post_init__(self) -> None:
        chance(self.p)
        if (
            not self.max_ratio >= 1
            or len(self.fill) != 3
            or not all(0 <= n <= 1 for n in self.fill)
        ):
            raise UsageError(
                "RandomExpand needs a max_ratio of 1 or more, and a fill of three from 0 to 1."
            )

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        pixels, rng = interleaved(image_of(sample, self, uint8=True)), context().rng
        fields = {}
        if rng.random() < self.p:
            height, width, _ = pixels.shape
            window = draws.draw_canvas(rng, width, height, self.max_ratio)
            row = np.tile(np.rint(np.multiply(self.fill, 255)).astype(np.uint8), (window.width, 1))
            canvas = row[None].repeat(window.height, axis=0)
            canvas[-window.top :, -window.left :][:height, :width] = pixels
            fields = box_fields(sample, window.shift(boxes_of(sample)))
            fields["image"] = torch.from_numpy(canvas).permute(2, 0, 1)
        return updated(sample, fields, {"image": LIST})


@dataclass(frozen=True)
class RandomCrop:
    """SSD's crop: none, any, or one that overlaps some box by an IoU of 0.1, 0.3, 0.7 or 0.9.

    It keeps the boxes whose centres are inside, at least one, and cuts them to the crop.
    """

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        image = image_of(sample, self)
        _, height, width = image.shape
        window, boxes, kept = draws.draw_crop(context().rng, width, height, boxes_of(sample))
        image = image[:, window.top :, window.left :][:, : window.height, : window.width]
        return updated(sample, {"image": image, **box_fields(sample, boxes, kept)}, {"image": LIST})
