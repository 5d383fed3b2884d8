"""Image transforms and the SSD recipe: boxes follow pixels, and values match references."""

import contextlib
import io
import json

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.ops import box_iou
from torchvision.transforms import v2

import shardpipe as sp
from shardpipe.vision import colour, draws
from tests.helpers import plain

MEAN, STD = (
    torch.tensor(colour.MEAN)[:, None, None],
    torch.tensor([0.229, 0.224, 0.255])[:, None, None],
)


def png(pixels):
    return cv2.imencode(".png", pixels[..., ::-1])[1].tobytes()


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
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
    return sp.write(samples, tmp_path_factory.mktemp("painted"))


def assert_boxes_frame_their_paint(image, boxes, labels, slack):
    for box, label in zip(boxes.tolist(), labels.tolist(), strict=True):
        ys, xs = np.nonzero(image[int(label)].numpy() > 160)
        assert box == pytest.approx([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], abs=slack)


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


@pytest.mark.parametrize("upstream", [False, True])
def test_ssd_training_boxes_frame_their_objects(painted, monkeypatch, upstream):
    monkeypatch.setattr(
        colour, "distort", lambda pixels, rng: (colour.planar(pixels), colour.Tone())
    )
    stream = sp.recipes.ssd(painted, train=True, batch_size=10, size=200, upstream_defects=upstream)
    batches, greys = list(stream), 0
    for images, targets in batches:
        assert images.dtype == torch.float32 and images.shape[1:] == (3, 200, 200)
        for image, target in zip(images, targets, strict=True):
            assert set(target[:, 4].tolist()) in ({0}, {1}, {0, 1})
            assert_boxes_frame_their_paint(
                (image * STD + MEAN) * 255, target[:, :4] * 200, target[:, 4], 2.5
            )
            greys += bool((image.abs().amax(0) < 0.02).any())

    assert [len(images) for images, _ in batches] == [10, 10, 4] and bool(greys) != upstream


def test_ssd_batches_are_the_same_under_every_executor_and_for_the_init_loader(painted):
    stream = sp.recipes.ssd(painted, train=True, batch_size=8, size=48)
    training, init = sp.Loader(stream, num_workers=2), sp.Loader(stream, num_workers=0)
    first = plain(list(training))

    assert first == plain(list(init)) == plain(list(DataLoader(stream, None, num_workers=1)))
    assert first != plain(list(training))
    images, targets = next(iter(sp.Loader(stream, num_workers=1, device="meta")))
    assert (images.dtype, images.shape, targets[0].is_meta) == (torch.float32, (8, 3, 48, 48), True)


def test_ssd_testing_gives_blocks_filled_with_the_first_sample(painted):
    data = painted.take(range(5))
    ((images, targets, heights, widths),) = sp.recipes.ssd(
        data, train=False, batch_size=9, rank=1, world_size=2
    )

    for place, sample in enumerate(data.take([3, 4, 0])):
        _, height, width = sample["image"].shape
        resized = cv2.resize(sample["image"].permute(1, 2, 0).numpy(), (300, 300))
        torch.testing.assert_close(
            images[place], (torch.from_numpy(resized).permute(2, 0, 1) / 255 - MEAN) / STD
        )
        torch.testing.assert_close(
            targets[place][:, :4], sample["boxes"] / torch.tensor([width, height] * 2)
        )
        assert (heights[place], widths[place], targets[place][:, 4].tolist()) == (
            height,
            width,
            [0, 1, 2],
        )
    assert len(images) == 3 and type(heights[0]) is int


@pytest.mark.parametrize("train", [False, True])
def test_ssd_takes_images_without_boxes_and_tiny_ones(tmp_path, train):
    none = {"boxes": np.empty((0, 4), np.float32), "labels": np.empty(0, np.int64)}
    edge = {"boxes": np.zeros((1, 4), np.float32), "labels": np.zeros(1, np.int64)}
    samples = [
        {"png": png(np.zeros((1, n, 3), np.uint8)), **boxes}
        for n in (1, 9, 99)
        for boxes in (none, edge)
    ]
    (batch,) = sp.recipes.ssd(sp.write(samples, tmp_path), train=train, batch_size=6, size=8)

    assert sorted(target.shape for target in batch[1]) == [(0, 5)] * 3 + [(1, 5)] * 3
    assert batch[0].isfinite().all()


def test_ground_truth_through_the_test_loader_scores_a_perfect_ap(shared, tmp_path, run_cli):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    annotations = shared / "coco" / "annotations" / "instances_val2017.json"
    run_cli(
        "convert", "coco", annotations, tmp_path / "val", "--images", shared / "coco" / "val2017"
    )
    data, results = sp.open(tmp_path / "val"), []
    for rank in range(3):
        stream = sp.recipes.ssd(data, train=False, batch_size=3, rank=rank, world_size=3)
        for step, (_, targets, _, _) in enumerate(sp.Loader(stream, num_workers=1)):
            for target, position, filler in zip(targets, *stream.indices(step), strict=True):
                results += [
                    {
                        "image_id": data[position]["image_id"],
                        "category_id": data.info["category_ids"][int(label)],
                        "bbox": [x1, y1, x2 - x1, y2 - y1],
                        "score": 1.0,
                    }
                    for x1, y1, x2, y2, label in target.tolist() * (not filler)
                ]
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(annotations)
        scores = COCOeval(truth, truth.loadRes(results), "bbox")
        scores.evaluate(), scores.accumulate(), scores.summarize()

    assert len(results) == len(json.loads(annotations.read_text())["annotations"])
    assert scores.stats[0] == pytest.approx(1)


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


@pytest.mark.parametrize(("train", "flag"), [(True, "difficult"), (False, "iscrowd")])
def test_ssd_refuses_a_selection_that_would_change_its_targets(tmp_path, train, flag):
    sample = {"png": png(np.zeros((4, 4, 3), np.uint8)), "boxes": np.ones((1, 4), np.float32)}
    data = sp.write([{**sample, "labels": np.arange(1), flag: np.ones(1, bool)}], tmp_path)

    with pytest.raises(sp.ShardpipeError, match=f"needs the field '{flag}'"):
        sp.recipes.ssd(data.select_fields(["image", "boxes", "labels"]), train=train, batch_size=1)


@pytest.mark.parametrize(
    ("mean", "std", "message"),
    [((123, 117, 104), (1, 1, 1), "by 255"), (0.5, 0.5, "each channel"), ([0.5], [0.5], "blue")],
)
def test_a_mean_of_another_scale_or_shape_is_refused(painted, mean, std, message):
    with pytest.raises(sp.ShardpipeError, match=message):
        sp.recipes.ssd(painted, train=True, batch_size=1, mean=mean, std=std)
