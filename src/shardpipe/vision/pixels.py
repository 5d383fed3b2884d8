"""Between a sample's `[C, H, W]` tensor and the `[H, W, C]` array that fast kernels take."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from shardpipe.errors import UsageError
from shardpipe.format.image import opencv

Pixels = NDArray[Any]


def image_of(sample: Mapping[str, Any], user: object, *, uint8: bool = False) -> torch.Tensor:
    """Return the image that a transform needs."""
    image, name = sample.get("image"), type(user).__name__
    if isinstance(image, Image.Image):
        raise UsageError(f"{name} needs a tensor, not a PIL image. Put it after Torchvision.")
    if not isinstance(image, torch.Tensor) or image.ndim != 3:
        raise UsageError(f"{name} needs an 'image' tensor of shape [C, H, W]; got {list(sample)}.")
    if uint8 and (image.dtype != torch.uint8 or len(image) != 3):
        raise UsageError(f"{name} needs uint8 RGB, not {image.dtype}. Put it before Normalize.")
    return image


def size_of(sample: Mapping[str, Any], user: object) -> tuple[int, int]:
    """Return the height and width of the image, which may also be a PIL image."""
    if isinstance(image := sample.get("image"), Image.Image):
        return image.height, image.width
    _, height, width = image_of(sample, user).shape
    return height, width


def interleaved(image: torch.Tensor) -> Pixels:
    """Return `[H, W, C]`. A decoded image already lies so in memory."""
    return image.permute(1, 2, 0).numpy()


def planar(pixels: Pixels) -> torch.Tensor:
    """Return contiguous `[C, H, W]`, eight times faster than torch would."""
    out = np.empty((pixels.shape[2], *pixels.shape[:2]), pixels.dtype)
    opencv().split(pixels, list(out))
    return torch.from_numpy(out)
