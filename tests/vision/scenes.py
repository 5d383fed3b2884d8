"""Samples whose masks and keypoints can be checked against their pixels."""

import numpy as np
import torch

from shardpipe.vision.overlays import OnImage


def scene(seed=0):
    """A black image in which box n is filled with channel n. The third box is a crowd."""
    rng = np.random.default_rng(seed)
    height, width = rng.integers(70, 100, 2).tolist()
    corners = rng.integers(0, 35, (3, 2))
    boxes = torch.tensor(np.hstack([corners, corners + rng.integers(15, 35, (3, 2))]))
    masks, points = torch.zeros(3, height, width, dtype=torch.uint8), []
    for mask, (x1, y1, x2, y2) in zip(masks, boxes.tolist(), strict=True):
        mask[y1:y2, x1:x2] = 1
        points.append([[x1, y1, 2], [x2 - 1, y2 - 1, 1], [0, 0, 0]])
    keypoints = torch.tensor(points, dtype=torch.float32).as_subclass(OnImage)
    keypoints.swap = ()
    return {
        "image": masks * 255,
        "boxes": boxes.float(),
        "labels": torch.arange(3),
        "iscrowd": torch.arange(3) == 2,
        "masks": masks,
        "mask": masks[0].long() * 1000,
        "keypoints": keypoints,
    }


def only(sample, *names):
    return {name: sample[name] for name in names}
