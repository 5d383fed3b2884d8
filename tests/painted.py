"""Images whose pixels show where their boxes are."""

import cv2
import numpy as np
import pytest

import shardpipe as sp


def png(pixels):
    return cv2.imencode(".png", pixels[..., ::-1])[1].tobytes()


def write_painted(folder):
    """Black images in which box n is filled with channel n. The third box is difficult."""
    rng, samples = np.random.default_rng(0), []
    for _ in range(24):
        height, width = rng.integers(120, 200, 2)
        corners = rng.integers(0, 60, (3, 2))
        boxes = np.hstack([corners, corners + rng.integers(30, 60, (3, 2))])
        pixels = np.zeros((height, width, 3), np.uint8)
        for channel, (x1, y1, x2, y2) in enumerate(boxes):
            pixels[y1:y2, x1:x2, channel] = 255
        flags = {"labels": np.arange(3), "difficult": np.arange(3) == 2}
        samples.append({"png": png(pixels), "boxes": boxes.astype(np.float32), **flags})
    return sp.write(samples, folder)


def assert_boxes_frame_their_paint(image, boxes, labels, slack):
    for box, label in zip(boxes.tolist(), labels.tolist(), strict=True):
        ys, xs = np.nonzero(image[int(label)].numpy() > 160)
        assert box == pytest.approx([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], abs=slack)
