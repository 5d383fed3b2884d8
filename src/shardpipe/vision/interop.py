"""Use torchvision's transforms on samples, and its detection models on batches."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from shardpipe.dataset.reading import Allocate
from shardpipe.dataset.sample import LIST, STACK, updated
from shardpipe.errors import UsageError
from shardpipe.stream.collate import Collate
from shardpipe.vision.boxes import box_fields, boxes_of
from shardpipe.vision.pixels import image_of


@dataclass(frozen=True)
class Torchvision:
    """Run a `torchvision.transforms.v2` transform on the image, with the boxes as `tv_tensors`.

    If it removes boxes, their labels and flags go too. Say `same_size=True` if it gives all images
    one size, and they are stacked.
    """

    transform: Callable[..., Any]
    same_size: bool = False

    _runs_users_code = True

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        from torchvision import tv_tensors

        image = image_of(sample, self)
        fields: dict[str, Any] = {}
        if "boxes" in sample:
            before = torch.tensor(boxes_of(sample))
            boxes = tv_tensors.BoundingBoxes(before, format="XYXY", canvas_size=image.shape[1:])
            # The "labels" are the boxes' places, so that they tell which ones are left.
            target = {"boxes": boxes, "labels": torch.arange(len(before))}
            image, target = self.transform(tv_tensors.Image(image), target)
            fields = box_fields(sample, target["boxes"].numpy(), target["labels"].numpy())
        else:
            image = self.transform(tv_tensors.Image(image))
        if not isinstance(image, torch.Tensor):
            raise UsageError(
                f"The transform gave a {type(image).__name__}. End it with v2.ToImage()."
            )
        fields["image"] = image.as_subclass(torch.Tensor)
        return updated(sample, fields, {"image": STACK if self.same_size else LIST})


class ModelInputs(Collate):
    """Collate to `(images, targets)`, as torchvision's detection models take them.

    Images become floats from 0 to 1. Labels count from 1, since those models keep 0 for the
    background, and boxes without area, which they refuse, are left out. Each target also has the
    sample's `image_id`, `height` and `width`, and `__filler__`.
    """

    def __init__(self) -> None:
        super().__init__(lists=["image", "boxes", "labels", *_PASSED])

    def _finish(self, batch: dict[str, Any], allocate: Allocate) -> tuple[list[Any], list[Any]]:
        if missing := [name for name in ("image", "boxes", "labels") if name not in batch]:
            raise UsageError(f"ModelInputs needs {missing}, but the batch has {list(batch)}.")
        targets = []
        for place, boxes in enumerate(batch["boxes"]):
            kept = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
            target = {"boxes": boxes[kept], "labels": batch["labels"][place][kept] + 1}
            targets.append(target | {name: batch[name][place] for name in _PASSED if name in batch})
        return batch["image"], targets

    def _on_device(self, batch: Any, allocate: Allocate) -> Any:
        images, targets = batch
        return [each if each.is_floating_point() else each / 255 for each in images], targets


_PASSED = ("image_id", "height", "width", "__filler__")
