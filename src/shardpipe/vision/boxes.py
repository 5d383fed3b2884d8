"""Keep the fields that have one entry per box in step with the boxes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipe.dataset.sample import updated

Boxes = NDArray[np.float32]

_PER_BOX = ("labels", "iscrowd", "difficult", "area", "annotation_id", "segmentation", "keypoints")


def boxes_of(sample: Mapping[str, Any]) -> Boxes:
    """Return a sample's boxes as `[n, 4]`; none if it has no such field."""
    return np.asarray(sample.get("boxes", ()), np.float32).reshape(-1, 4)


def box_fields(
    sample: Mapping[str, Any], boxes: NDArray[Any], kept: NDArray[Any] | None = None
) -> dict[str, Any]:
    """Return the fields that change when `boxes` replace the boxes at the places `kept`."""
    if "boxes" not in sample:
        return {}
    fields: dict[str, Any] = {"boxes": torch.from_numpy(boxes.astype(np.float32))}
    if kept is not None:
        for name in _PER_BOX:
            if isinstance(values := sample.get(name), torch.Tensor):
                fields[name] = values[torch.from_numpy(kept)]
            elif values is not None:
                fields[name] = [values[place] for place in kept.tolist()]
    return fields


@dataclass(frozen=True, kw_only=True)
class DropBoxes:
    """Leave out the boxes of crowds, of difficult objects, and those without area."""

    crowds: bool = True
    difficult: bool = True
    empty: bool = True

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        boxes = boxes_of(sample)
        dropped = (boxes[:, 2:] <= boxes[:, :2]).any(axis=1) & self.empty
        for name, unwanted in (("iscrowd", self.crowds), ("difficult", self.difficult)):
            if unwanted and name in sample:
                dropped |= np.asarray(sample[name], bool)
        kept = np.flatnonzero(~dropped)
        return updated(sample, box_fields(sample, boxes[kept], kept))
