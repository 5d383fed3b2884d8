"""Batches for torchvision's detection models."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from shardpipe.errors import UsageError
from shardpipe.stream.collate import Collate
from shardpipe.vision.overlays import inside, overlays_of
from shardpipe.vision.pixels import image_of

_NEEDED = ("image", "boxes", "labels")
_PASSED = ("image_id", "height", "width", "__filler__")


class ModelInputs(Collate):
    """Collate to `(images, targets)` for torchvision's detection models.

    Images become floats from 0 to 1. Labels count from 1, since those models keep 0 for the
    background. Boxes without area, which they refuse, are left out with their masks and keypoints.
    Each target also has the sample's `image_id`, `height`, `width` and `__filler__`.

    `masks` are uint8 `[n, H, W]`, and `keypoints` are float32 `[n, K, 3]`. A keypoint without a
    visibility counts as visible if it is inside the image. COCO's raw `segmentation` and
    `keypoints` lists are left out, so convert them with `Masks` and `Keypoints`.

    Raises:
        UsageError: If `image`, `boxes` or `labels` is missing, or masks or keypoints do not fit.

    Example:
        >>> stream = sp.Stream(data, batch_size=2, collate_fn=sp.vision.ModelInputs())
    """

    def __init__(self) -> None:
        super().__init__(lists=[*_NEEDED, *_PASSED, "mask", "masks", "keypoints"])

    def __call__(self, samples: Any) -> tuple[list[Any], list[Any]]:
        batch = super().__call__(samples)
        if missing := [name for name in _NEEDED if name not in batch]:
            raise UsageError(f"ModelInputs needs {missing}, but the batch has {list(batch)}.")
        images, targets = [], []
        for place in range(len(batch["image"])):
            sample = {name: values[place] for name, values in batch.items()}
            image = image_of(sample, self)
            images.append(image if image.is_floating_point() else image / 255)
            targets.append(_target(sample, image.shape[1:]))
        return images, targets


def _target(sample: Mapping[str, Any], size: Sequence[int]) -> dict[str, Any]:
    boxes = sample["boxes"]
    kept = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
    target = {"boxes": boxes[kept], "labels": sample["labels"][kept] + 1}
    for name, overlay in overlays_of(sample, size).items():
        array = overlay.value.numpy()[kept.numpy() if overlay.per_box else ...]
        if name == "masks":
            target[name] = torch.from_numpy((array != 0).view(np.uint8))
        elif name == "keypoints":
            if array.shape[-1] == 2:
                array = np.concatenate([array, inside(array, size)[..., None]], axis=-1)
            target[name] = torch.from_numpy(array.astype(np.float32))
        else:
            target[name] = overlay.like(array)
    return target | {name: sample[name] for name in _PASSED if name in sample}
