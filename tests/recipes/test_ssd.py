"""`recipes.ssd`: boxes follow pixels, and values match references."""

import contextlib
import io
import json

import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import shardpipe as sp
from shardpipe.vision import colour
from tests.helpers import plain
from tests.painted import assert_boxes_frame_their_paint, png, write_painted
from tests.vision.photos import photo

MEAN, STD = (
    torch.tensor(colour.MEAN)[:, None, None],
    torch.tensor([0.229, 0.224, 0.255])[:, None, None],
)


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    return write_painted(tmp_path_factory.mktemp("painted"))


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


@pytest.mark.slow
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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("workers", [0, 2])
def test_ssd_batches_that_are_finished_on_a_gpu_equal_the_others(painted, workers):
    stream = sp.recipes.ssd(painted, train=True, batch_size=8, size=48)
    expected, loader = list(stream), sp.Loader(stream, num_workers=workers, device="cuda")
    for ours, theirs in zip(loader, expected, strict=True):
        assert ours[0].is_cuda
        torch.testing.assert_close(ours, theirs, check_device=False)


@pytest.mark.parametrize("train", [True, False])
def test_ssd_reduces_on_request_and_keeps_its_targets(tmp_path, train):
    boxes = {"boxes": np.array([[40, 30, 200, 180]], np.float32), "labels": np.array([1])}
    files = [photo(301 + 9 * n, 263 - n, grain=60, seed=n) for n in range(16)]
    sp.write(({"__key__": str(n), "jpg": file, **boxes} for n, file in enumerate(files)), tmp_path)
    full, reduced = (
        next(
            iter(sp.recipes.ssd(sp.open(tmp_path), train=train, batch_size=16, size=50, **options))
        )
        for options in ({}, {"reduce": True})
    )

    assert plain(full[1:]) == plain(reduced[1:])
    assert 0 < ((full[0] - reduced[0]) * STD * 255).abs().mean((1, 2, 3)).max() < 3
