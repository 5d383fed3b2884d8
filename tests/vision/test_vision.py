"""Image transforms: boxes follow pixels, and values match references."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou
from torchvision.transforms import v2

import shardpipe as sp
from shardpipe.vision import colour, draws
from tests.helpers import plain
from tests.painted import assert_boxes_frame_their_paint, write_painted


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    return write_painted(tmp_path_factory.mktemp("painted"))


@pytest.mark.parametrize(
    ("steps", "slack"),
    [
        ([sp.vision.RandomFlip(1)], 0),
        ([sp.vision.RandomExpand(1), sp.vision.RandomCrop(), sp.vision.RandomFlip()], 0),
        ([sp.vision.DropBoxes(), sp.vision.RandomCrop(), sp.vision.Resize((90, 140))], 1),
        (
            [
                sp.vision.Torchvision(
                    v2.Compose(
                        [
                            v2.RandomZoomOut(),
                            v2.RandomIoUCrop(),
                            v2.RandomHorizontalFlip(),
                            v2.SanitizeBoundingBoxes(),
                        ]
                    )
                )
            ],
            0,
        ),
    ],
    ids=["flip", "expand and crop", "resize", "torchvision"],
)
def test_boxes_and_their_flags_move_with_the_pixels(painted, steps, slack):
    samples = list(sp.Stream(painted, transform=steps))
    for sample in samples:
        assert_boxes_frame_their_paint(sample["image"], sample["boxes"], sample["labels"], slack)
        assert sample["difficult"].tolist() == (sample["labels"] == 2).tolist()
    assert len(steps) == 1 or any(len(sample["boxes"]) < 3 for sample in samples)
    assert plain(samples[:4]) == plain(list(sp.Stream(painted.take(range(4)), transform=steps)))


@pytest.mark.parametrize("size", [(300, 300), (40, 700)])
def test_resize_is_torchvisions_and_within_a_grey_level_of_pillows(size):
    pixels = np.random.default_rng(0).integers(0, 256, (427, 640, 3), np.uint8)
    image = torch.from_numpy(pixels).permute(2, 0, 1)
    ours = sp.vision.Resize(size)({"image": image})["image"]
    pillow = np.array(Image.fromarray(pixels).resize(size[::-1], Image.BILINEAR))

    assert np.abs(ours.permute(1, 2, 0).numpy().astype(int) - pillow).mean() < 0.5
    for each, antialias in ((image, True), (image, False), (image[:1] / 255, True)):
        resized = sp.vision.Resize(size, antialias)({"image": each})["image"]
        torch.testing.assert_close(
            resized, v2.Resize(size, antialias=antialias)(each), atol=1e-6, rtol=0
        )


def test_normalize_is_torchvisions_per_sample_and_on_the_device(painted):
    resize, normalize = sp.vision.Resize((20, 30)), sp.vision.Normalize()
    (raw,) = stream = sp.Stream(painted, batch_size=24, transform=resize)
    (early,) = sp.Stream(painted, batch_size=24, transform=[resize, normalize])
    (late,) = sp.Loader(stream, num_workers=0, device_transform=normalize)

    assert torch.equal(early["image"], late["image"])
    torch.testing.assert_close(
        late["image"], v2.Normalize(colour.MEAN, colour.STD)(raw["image"] / 255)
    )


def test_crops_have_the_overlap_of_their_mode_unless_upstream():
    box = np.array([[20, 20, 80, 80]], np.float32)

    def overlaps(upstream):
        crops = [
            draws.draw_crop(np.random.default_rng(n), 100, 100, box, upstream=upstream)[0]
            for n in range(600)
        ]
        corners = torch.tensor([[c.left, c.top, c.left + c.width, c.top + c.height] for c in crops])
        assert corners.min() >= 0 and corners.max() <= 100 and min(c.width for c in crops) >= 29
        return box_iou(corners, torch.from_numpy(box))

    assert (overlaps(False) >= 0.7).float().mean() > 2 * (overlaps(True) >= 0.7).float().mean() > 0


@pytest.mark.parametrize("seed", range(12))
def test_colour_equals_the_steps_done_one_by_one_in_hsv(seed):
    pixels = np.random.default_rng(0).integers(33, 256, (9, 9, 3), np.uint8)
    image, tone = colour.distort(pixels, np.random.default_rng(seed))
    ours = colour.shade(image[None], [tone], (0, 0, 0), (1 / 255,) * 3, torch.empty(1, 3, 9, 9))

    rng = np.random.default_rng(seed)
    chosen, amounts = rng.random(5) < 0.5, rng.uniform(-1, 1, 4)
    add, contrast, saturation, hue = (amounts * chosen[:4] * (32, 0.5, 0.5, 18)).tolist()
    hsv = cv2.cvtColor((pixels.astype(np.float32) + add) * (1 + contrast), cv2.COLOR_RGB2HSV)
    hsv[..., 0], hsv[..., 1] = (hsv[..., 0] + hue) % 360, hsv[..., 1] * (1 + saturation)
    expected = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)[
        ..., rng.permutation(3) if chosen[4] else [0, 1, 2]
    ]
    np.testing.assert_allclose(ours[0].permute(1, 2, 0), expected, atol=1.2)  # hue rounds once


@pytest.mark.slow
def test_a_torchvision_detector_learns_from_the_batches(painted):
    from torchvision.models import detection

    torch.manual_seed(0)
    model = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=4)
    stream = sp.Stream(painted.take(range(2)), batch_size=2, collate_fn=sp.vision.ModelInputs())
    optimizer, losses = torch.optim.SGD(model.parameters(), 1e-3), []
    for _, (images, targets) in zip(
        range(4), sp.Loader(stream, num_workers=1).forever(), strict=False
    ):
        assert images[0].max() == 1 and targets[0]["labels"].tolist() == [1, 2, 3]
        loss = sum(model(images, targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
