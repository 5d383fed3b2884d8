"""Masks and keypoints move with the image, and are removed with their boxes."""

import random
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import shardpipe as sp
from shardpipe import vision
from shardpipe.vision.overlays import OnImage
from tests.vision.scenes import only, scene

SANITIZE = v2.SanitizeBoundingBoxes()


def wrapped(*steps, **options):
    return vision.Torchvision(v2.Compose(steps), **options)


def typed(sample):
    """The sample with its masks and keypoints also as `tv_tensors` under other names."""
    size = tuple(sample["image"].shape[1:])
    return sample | {
        "parts": tv_tensors.Mask(sample["masks"]),
        "segmentation": tv_tensors.Mask(sample["mask"]),
        "joints": tv_tensors.KeyPoints(sample["keypoints"][..., :2], canvas_size=size),
    }


@pytest.mark.parametrize(
    "steps",
    [
        [vision.DropBoxes(), vision.RandomFlip(swap=())],
        [vision.RandomExpand(max_ratio=2), vision.RandomFlip(swap=()), vision.RandomCrop()],
        [
            wrapped(
                v2.RandomZoomOut(0, (1, 2)),
                v2.RandomIoUCrop(),
                SANITIZE,
                v2.RandomVerticalFlip(),
                swap=(),
            )
        ],
    ],
    ids=["drop and flip", "expand and crop", "torchvision"],
)
def test_masks_and_keypoints_stay_on_their_objects(steps):
    random.seed(0), torch.manual_seed(0)
    counts = set()
    for seed in range(12):
        sample = typed(scene(seed))
        for step in steps:
            sample = step(sample)
        paint = sample["image"] == 255
        counts.add(len(sample["boxes"]))

        assert torch.equal(sample["masks"].bool(), paint[sample["labels"]])
        assert torch.equal(sample["mask"], paint[0] * 1000)
        assert torch.equal(sample["parts"], sample["masks"])
        assert torch.equal(sample["segmentation"], sample["mask"])
        assert type(sample["parts"]) is type(sample["segmentation"]) is tv_tensors.Mask
        assert sample["joints"].canvas_size == paint.shape[1:]
        for mask, points, joints in zip(
            *map(sample.get, ("masks", "keypoints", "joints")), strict=True
        ):
            assert points[2].tolist() == [0, 0, 0]
            for point, (x, y), visibility in zip(
                points, joints.long().tolist(), (2, 1), strict=False
            ):
                is_inside = 0 <= x < mask.shape[1] and 0 <= y < mask.shape[0]
                assert point.tolist() == ([x, y, visibility] if is_inside else [0, 0, 0])
                assert not is_inside or mask[y, x]
    assert min(counts) < 3


@pytest.mark.parametrize("size", [None, (33, 47), (300, 300), (190, 1), (61, 178)])
def test_flip_and_resize_equal_torchvisions(size):
    for seed in range(8):
        sample = typed(scene(seed))
        sample["parts"].random_(256), sample["segmentation"].random_(5000)
        ours = (vision.Resize(size) if size else vision.RandomFlip(1, swap=()))(sample)
        for name in ("parts", "segmentation", "joints"):
            theirs = F.resize(sample[name], size) if size else F.horizontal_flip(sample[name])
            assert torch.equal(ours[name], theirs) and vars(ours[name]) == vars(theirs)


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
)
@pytest.mark.parametrize(
    "steps",
    [
        [vision.RandomFlip(1), vision.RandomExpand(1), vision.DropBoxes(), vision.Resize((50, 60))],
        [wrapped(v2.RandomHorizontalFlip(1), v2.RandomRotation(20), v2.Resize((50, 60)), SANITIZE)],
    ],
    ids=["built-in", "torchvision"],
)
def test_masks_keep_their_dtype_and_exact_values(steps, dtype):
    dtype, sample = getattr(torch, dtype), scene()
    value = 1 if dtype is torch.bool else min(torch.iinfo(dtype).max, 2**40 + 1)
    sample["masks"] = tv_tensors.Mask((sample["masks"].long() * value).to(dtype))
    sample["mask"] = tv_tensors.Mask(sample["masks"][:1])
    for step in steps:
        sample = step(sample)

    assert sample["mask"].shape == (1, 50, 60)
    for name in ("mask", "masks"):
        assert sample[name].dtype == dtype and sample[name].long().unique().tolist() == [0, value]


@pytest.mark.parametrize("step", [vision.DropBoxes(), wrapped(SANITIZE)])
@pytest.mark.parametrize(
    ("count", "shape"), [(1, (1, 6, 9)), (6, (6, 9)), (6, (1, 6, 9)), (40, (6, 9))]
)
def test_a_semantic_mask_is_not_taken_for_one_per_box(step, count, shape):
    mask = tv_tensors.Mask(torch.randint(9, shape))
    sample = {"image": torch.zeros(3, 6, 9), "boxes": torch.zeros(count, 4), "mask": mask}
    result = step(sample)

    assert len(result["boxes"]) == 0 and torch.equal(result["mask"], mask)


def test_samples_without_any_box_pass_every_transform():
    sample = typed(scene())
    sample = vision.DropBoxes()(sample | {"iscrowd": torch.ones(3, dtype=torch.bool)})
    theirs = wrapped(v2.RandomRotation(30), v2.Pad(2), v2.RandomCrop(60), SANITIZE)
    for step in (
        vision.RandomExpand(1),
        vision.RandomCrop(),
        vision.RandomFlip(1, swap=()),
        theirs,
    ):
        sample = step(sample)
    sample = vision.Resize((8, 9))(sample)

    assert (sample["masks"].shape, sample["keypoints"].shape) == ((0, 8, 9), (0, 3, 3))


@pytest.mark.parametrize("step", [vision.RandomFlip(1), wrapped(v2.RandomHorizontalFlip(1))])
def test_masks_move_without_boxes_and_a_mask_of_tokens_does_not(step):
    sample = only(scene(), "image", "mask", "masks")
    result = step(sample)
    assert all(torch.equal(result[name], sample[name].flip(-1)) for name in sample)
    assert step({"image": sample["image"], "mask": torch.arange(3)})["mask"].tolist() == [0, 1, 2]


FLIPS = [vision.RandomFlip(1), wrapped(v2.RandomHorizontalFlip(1))]
IDS = np.arange(48, dtype=np.uint8).reshape(6, 8)


@pytest.mark.parametrize("step", FLIPS)
@pytest.mark.parametrize(
    ("name", "mask", "axis"),
    [
        ("mask", torch.from_numpy(IDS), 1),
        ("gt_seg_map", IDS.astype(np.uint16), 1),
        ("seg.png", torch.from_numpy(np.stack([IDS] * 3)), 2),
        ("label", np.dstack([IDS] * 3), 1),
        ("annotation", Image.fromarray(IDS).convert("P"), 1),
        ("depth", Image.fromarray(np.dstack([IDS] * 3)), 1),
    ],
)
def test_a_mask_moves_under_any_usual_name_and_keeps_its_type(step, name, mask, axis):
    others = {"attention_mask": torch.eye(4), "has_mask": True, "labels": torch.arange(3)}
    sample = {"image": torch.zeros(3, 6, 8), "boxes": torch.zeros(3, 4), name: mask, **others}
    result = step(sample)

    assert np.array_equal(result[name], np.flip(np.asarray(mask), axis))
    assert type(result[name]) is type(mask) and torch.equal(result["attention_mask"], torch.eye(4))
    assert not isinstance(mask, Image.Image) or result[name].mode == mask.mode
    assert np.array_equal(vision.DropBoxes()(sample)[name], mask)  # it has no layer for each box


@pytest.mark.parametrize("step", [vision.RandomFlip(0), wrapped(v2.Identity())])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"segmentation": [None]}, r"Put vision.Masks\(\) first"),
        ({"keypoints": []}, r"Put vision.Keypoints\(\) first"),
        ({"mask.png": b"a file"}, "Make it one array"),
        ({"masks": [IDS]}, "Make it one array"),
        ({"flow": torch.zeros(2, 6, 8)}, "'flow' has the image's size.*select_fields"),
        ({"target": Image.new("RGB", (8, 6))}, "'target' has the image's size"),
        ({"target": {"masks": IDS}}, "'target' holds boxes, masks or points"),
        ({"objects": {"bbox": [[0, 0, 2, 2]]}}, "'objects' holds boxes"),
        ({"landmarks": torch.zeros(5, 2)}, "'landmarks' holds boxes"),
        ({"mask": IDS[:3]}, r"for an image of \[3, 8\]"),
    ],
)
def test_what_would_be_left_behind_is_refused(step, fields, message):
    with pytest.raises(sp.ShardpipeError, match=message):
        step({"image": torch.zeros(3, 6, 8), **fields})


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (None, [[3, 1, 2], [5, 2, 1], [2, 3, 2]]),
        ([v2.RandomHorizontalFlip(1)], [[3, 1, 2], [5, 2, 1], [2, 3, 2]]),
        ([v2.RandomVerticalFlip(1)], [[4, 4, 2], [2, 3, 1], [5, 2, 2]]),
        ([v2.RandomVerticalFlip(1), v2.RandomHorizontalFlip(1)], [[3, 4, 2], [2, 2, 2], [5, 3, 1]]),
        ([v2.CenterCrop((6, 2)), v2.Pad((3, 0))], [[4, 1, 2], [0, 0, 0], [0, 0, 0]]),
    ],
    ids=["built-in", "horizontal", "vertical", "half a turn", "cropped, then padded"],
)
def test_left_and_right_change_places_in_a_mirror_image(steps, expected):
    face = torch.tensor([[[4.0, 1, 2], [5, 3, 2], [2, 2, 1]]])
    pairs = [(1, 2)]
    step = wrapped(*steps, swap=pairs) if steps else vision.RandomFlip(1, swap=pairs)
    assert step({"image": torch.zeros(3, 6, 8), "keypoints": face})["keypoints"].tolist() == [
        expected
    ]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (vision.RandomFlip(1e-9), "does not name them"),
        (FLIPS[1], "does not name them"),
        (vision.RandomFlip(swap="coco"), "the pairs are"),
    ],
)
def test_keypoints_with_unknown_sides_are_not_flipped(step, message):
    with pytest.raises(sp.ShardpipeError, match=message):
        step({"image": torch.zeros(3, 6, 8), "keypoints": torch.ones(1, 3, 3)})
    with pytest.raises(sp.ShardpipeError, match="separate pairs"):
        vision.RandomFlip(swap=[0, 2, 1])


def test_further_boxes_and_images_move_in_torchvision_and_are_refused_elsewhere():
    sample = scene()
    size = sample["image"].shape[1:]
    extras = {
        "heads": tv_tensors.BoundingBoxes(sample["boxes"], format="XYXY", canvas_size=size),
        "depth": tv_tensors.Image(sample["image"][:1]),
    }
    result = wrapped(v2.RandomHorizontalFlip(1), v2.Resize((40, 50)))(sample | extras)

    assert torch.equal(result["heads"], result["boxes"]) and result["heads"].canvas_size == (40, 50)
    assert torch.equal(result["depth"], result["image"][:1])
    assert len(vision.DropBoxes()(sample | extras)["heads"]) == 2
    for name, value in extras.items():
        with pytest.raises(sp.ShardpipeError, match=f"cannot move '{name}'"):
            vision.RandomFlip(0)(sample | {name: value})


@pytest.mark.parametrize("step", [vision.RandomFlip(0), wrapped(v2.Identity())])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mask": tv_tensors.Mask(torch.zeros(5, 5))}, r"for an image of \[5, 5\]"),
        ({"keypoints": torch.zeros(2, 3, 3).as_subclass(OnImage)}, "2 entries for 3 boxes"),
        ({"keypoints": torch.zeros(3, 51).as_subclass(OnImage)}, "Reshape"),
        ({"tips": tv_tensors.KeyPoints([[1, 1]], canvas_size=(5, 5))}, "for an image of"),
    ],
)
def test_fields_that_do_not_fit_are_refused(step, fields, message):
    with pytest.raises(sp.ShardpipeError, match=message):
        step(scene() | fields)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (v2.SanitizeBoundingBoxes(60, labels_getter=None), "0 boxes and 3 labels"),
        (v2.Compose([v2.CenterCrop(4), v2.SanitizeKeyPoints()]), "made 'keypoints'"),
        (lambda image, target: (image[:, :9], target), "made 'masks'"),
        (lambda image, target: (image, only(target, "boxes", "labels")), "did not return"),
    ],
)
def test_a_transform_that_would_misalign_targets_is_refused(transform, message):
    with pytest.raises(sp.ShardpipeError, match=message):
        vision.Torchvision(transform)(scene())


def make_scene(sample):
    return typed(scene(int(sample["seed"])))


@pytest.mark.parametrize(
    "last", [vision.Resize((80, 90)), wrapped(v2.Resize((80, 90)), same_size=True)]
)
def test_batches_list_instances_stack_semantic_masks_and_cross_workers(tmp_path, last):
    data = sp.write([{"seed": seed} for seed in range(4)], tmp_path)
    collate = sp.Collate(lists=["boxes", "labels", "iscrowd"])
    steps = [make_scene, vision.RandomCrop(), last]
    stream = sp.Stream(data, batch_size=4, transform=steps, collate_fn=collate)
    (batch,) = stream

    assert batch["mask"].shape == batch["segmentation"].shape == (4, 80, 90)
    for loader in (sp.Loader(stream, num_workers=1), DataLoader(stream, None, num_workers=1)):
        stream.set_epoch(0)
        (other,) = loader
        for name in ("masks", "keypoints", "parts", "joints"):
            assert type(other[name]) is list
            for ours, theirs in zip(batch[name], other[name], strict=True):
                assert torch.equal(ours, theirs)
                assert (type(ours), vars(ours)) == (type(theirs), vars(theirs))


def test_built_in_transforms_work_without_torchvision(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("torchvision")]:
        monkeypatch.setitem(sys.modules, name, None)
    sample = vision.Resize((2, 2))(vision.RandomFlip(1)(vision.DropBoxes()(scene())))
    assert sample["masks"].shape == (2, 2, 2)
