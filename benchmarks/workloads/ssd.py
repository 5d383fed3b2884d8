"""SSD training batches of 32 from COCO JPEGs: the recipe against the same steps done one by one."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from numpy import random

from benchmarks import ours
from benchmarks.peers import map_style
from benchmarks.workloads import Contender, Epochs, Tally, Workload, detection
from benchmarks.workloads.detection import BATCH_SIZE, SIZE

MEAN = np.array([0.406, 0.456, 0.485], np.float32)  # BGR
STD = np.array([0.255, 0.224, 0.229], np.float32)


def _expand(image: Any, boxes: Any) -> tuple[Any, Any]:
    height, width, _ = image.shape
    ratio = random.uniform(1, 4)
    canvas = np.empty((int(height * ratio), int(width * ratio), 3), np.uint8)
    canvas[:] = np.rint(MEAN * 255).astype(np.uint8)
    top, left = (
        random.randint(len(canvas) - height + 1),
        random.randint(canvas.shape[1] - width + 1),
    )
    canvas[top : top + height, left : left + width] = image
    return canvas, boxes + np.array([left, top, left, top])


def _crop(image: Any, boxes: Any, labels: Any) -> tuple[Any, Any, Any]:
    height, width, _ = image.shape
    while len(boxes) and (least := (None, 0.1, 0.3, 0.7, 0.9, 0)[random.randint(6)]) is not None:
        for _ in range(50):
            wide, high = random.uniform(0.3 * width, width), random.uniform(0.3 * height, height)
            if not 0.5 <= high / wide <= 2:
                continue
            left, top = random.uniform(0, width - wide), random.uniform(0, height - high)
            crop = np.array([left, top, left + wide, top + high]).astype(int)
            cut = np.hstack(
                [np.maximum(boxes[:, :2], crop[:2]), np.minimum(boxes[:, 2:], crop[2:])]
            )
            shared = (cut[:, 2:] - cut[:, :2]).clip(0).prod(1)
            union = (boxes[:, 2:] - boxes[:, :2]).prod(1) + (crop[2:] - crop[:2]).prod() - shared
            centres = (boxes[:, :2] + boxes[:, 2:]) / 2
            kept = ((crop[:2] < centres) & (centres < crop[2:])).all(1)
            if (shared >= least * union)[kept].any():
                return (
                    image[crop[1] : crop[3], crop[0] : crop[2]],
                    cut[kept] - np.tile(crop[:2], 2),
                    labels[kept],
                )
    return image, boxes, labels


def _colour(image: Any) -> Any:
    import cv2

    if random.randint(2):
        image += random.uniform(-32, 32)
    if random.randint(2):
        image *= random.uniform(0.5, 1.5)
    image = cv2.cvtColor(image, cv2.COLOR_BGR2HSV)
    if random.randint(2):
        image[..., 1] *= random.uniform(0.5, 1.5)
    if random.randint(2):
        image[..., 0] = (image[..., 0] + random.uniform(-18, 18)) % 360
    image = cv2.cvtColor(image, cv2.COLOR_HSV2BGR)
    return image[..., random.permutation(3)] if random.randint(2) else image


def step_by_step(path: Path, target: dict[str, Any]) -> tuple[Any, Any]:
    """Expand, crop, mirror, resize, distort and normalise, with OpenCV and NumPy."""
    import cv2
    import torch

    cv2.setNumThreads(0)
    image = cv2.imread(str(path))
    boxes, labels = np.array(target["boxes"]).reshape(-1, 4), np.array(target["labels"])
    if random.randint(2):
        image, boxes = _expand(image, boxes)
    image, boxes, labels = _crop(image, boxes, labels)
    height, width, _ = image.shape
    if random.randint(2):
        image = cv2.flip(image, 1)
        boxes[:, ::2] = width - boxes[:, 2::-2]
    image = _colour(cv2.resize(image, (SIZE, SIZE)).astype(np.float32))
    image = ((image / 255 - MEAN) / STD)[..., ::-1].transpose(2, 0, 1)
    rows = np.column_stack([boxes / ([width, height] * 2), labels]).astype(np.float32)
    return torch.from_numpy(np.ascontiguousarray(image)), torch.from_numpy(rows)


def _collate(samples: list[tuple[Any, Any]]) -> tuple[Any, list[Any]]:
    import torch

    images, targets = zip(*samples, strict=True)
    return torch.utils.data.default_collate(images), list(targets)


def _open_map_style(folder: Path, workers: int) -> Epochs:
    files = map_style.Lazy(detection.items(folder), step_by_step)
    return map_style.shuffled(files, BATCH_SIZE, _collate, workers)


def _stream(folder: Path) -> Any:
    import shardpipe as sp

    return sp.recipes.ssd(sp.open(folder), train=True, batch_size=BATCH_SIZE, size=SIZE)


def tally(batch: tuple[Any, list[Any]]) -> Tally:
    """The draws differ, so compare statistics: the pixels' spread, and the boxes' widths."""
    images, targets = batch
    widths = sum((each[:, 2] - each[:, 0]).mean().item() for each in targets if len(each))
    return Tally(len(images), len(images), images.abs().mean((1, 2, 3)).sum().item() + widths)


WORKLOAD = Workload(
    unit="images",
    source=detection.WORKLOAD.source,
    build=detection.build,
    stores={"shardpipe": detection.write_shardpipe},
    contenders={
        "map-style": Contender(_open_map_style),
        **ours.contenders(_stream),
    },
    count=lambda batch: len(batch[0]),
    tally=tally,
    steady=True,
    tolerance=0.08,
)
