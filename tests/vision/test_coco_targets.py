"""`Masks` and `Keypoints`, against pycocotools and on bad annotations."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

import shardpipe as sp
from shardpipe import vision

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")

IMAGE = torch.zeros(3, 20, 30, dtype=torch.uint8)
TRIANGLE = [2, 2, 25.5, 4, 9, 40]


def masks_of(*segmentations):
    return vision.Masks()({"image": IMAGE, "segmentation": list(segmentations)})["masks"]


@pytest.mark.slow
def test_real_masks_equal_pycocotools(shared, run_cli, tmp_path):
    file = shared / "coco" / "annotations" / "instances_val2017.json"
    run_cli("convert", "coco", file, tmp_path / "val", "--images", shared / "coco" / "val2017")
    truth = COCO(file)
    data = sp.open(tmp_path / "val").select_fields(["image", "segmentation", "annotation_id"])
    for sample in sp.Stream(data, transform=vision.Masks()):
        assert "segmentation" not in sample
        for mask, each in zip(
            sample["masks"], truth.loadAnns(sample["annotation_id"]), strict=True
        ):
            assert np.array_equal(mask, truth.annToMask(each))


@pytest.mark.parametrize("density", [0, 0.01, 0.5, 0.99, 1])
def test_run_lengths_in_every_form_give_their_mask(density):
    mask = (np.random.default_rng(0).random((20, 30)) < density).astype(np.uint8)
    rle = coco_mask.encode(np.asfortranarray(mask))
    edges = np.flatnonzero(np.diff(mask.T.ravel(), prepend=0, append=2))
    forms = [rle["counts"], rle["counts"].decode(), np.diff(edges, prepend=0).tolist()]
    masks = masks_of(*(rle | {"counts": counts} for counts in forms))

    assert masks.dtype == torch.uint8 and np.array_equal(masks, [mask] * 3)


def test_polygons_are_merged_and_those_without_area_add_nothing():
    parts = [TRIANGLE, [20, 10, 28, 10, 28, 18, 20, 18]]
    expected = coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(parts, 20, 30)))

    assert np.array_equal(masks_of(parts, [[1, 1, 9, 9], [3, 3], [], *parts]), [expected] * 2)
    assert masks_of(None, [], {}, [[]], [[1, 1, 9, 9]]).sum(dim=(1, 2)).tolist() == [0] * 5
    assert masks_of().shape == (0, 20, 30)


@pytest.mark.parametrize(
    "segmentation",
    [
        {"size": [30, 20], "counts": [600]},
        {"counts": [600]},
        {"size": [20, 30]},
        *(
            {"size": [20, 30], "counts": counts}
            for counts in (
                [1, 9999],
                [5],
                [700, -100],
                [0.5, 599.5],
                [None],
                "0ooo0",
                "o" * 99,
                "é",
            )
        ),
        TRIANGLE,
        [[0, 0, 1e12, 0, 5, 5]],
        [[0, 0, float("nan"), 0, 5, 5]],
        "text",
        7,
    ],
)
def test_a_bad_segmentation_is_refused_by_its_place(segmentation):
    with pytest.raises(sp.ShardpipeError, match="segmentation of box 1 is invalid"):
        masks_of([TRIANGLE], segmentation)


def test_keypoints_become_a_tensor_that_moves():
    keypoints = vision.Keypoints(2)
    sample = keypoints({"image": IMAGE, "keypoints": [[4, 5, 2, 0, 0, 0], None, []]})
    flipped = vision.RandomFlip(1, swap=())(sample)["keypoints"]

    assert flipped.dtype == torch.float32
    assert flipped.flatten(1).tolist() == [[25, 5, 2, 0, 0, 0], [0] * 6, [0] * 6]
    assert keypoints({"keypoints": []})["keypoints"].shape == (0, 2, 3)
    with pytest.raises(sp.ShardpipeError, match="for each of 2 points"):
        keypoints({"keypoints": [[4, 5, 2]]})


@pytest.mark.parametrize("convert", [vision.Masks(), vision.Keypoints(1)])
def test_raw_values_cannot_be_converted_after_a_resize(convert):
    raw = {"segmentation": [[TRIANGLE]], "keypoints": [[4, 5, 2]], "height": 20, "width": 30}
    sample = {"image": IMAGE, "boxes": torch.tensor([[2.0, 2, 25, 20]]), **raw}
    convert(vision.DropBoxes()(sample))

    with pytest.raises(sp.ShardpipeError, match=r"Put \w+\(\) first"):
        convert(sample | {"image": IMAGE[:, :9]})
    with pytest.raises(sp.ShardpipeError, match="select_fields"):
        convert({"image": IMAGE})


@pytest.mark.parametrize(
    ("names", "order"),
    [
        (["nose", "left_eye", "right_eye"], [0, 2, 1]),
        (["RWrist", "Neck", "LWrist"], [2, 1, 0]),
        (["ear_l", "ear_r", "tail"], [1, 0, 2]),
        (["1", "2", "3"], None),
        (["left_eye", "right_eye", "left_ear"], None),
    ],
)
def test_a_flip_pairs_keypoints_by_the_names_in_the_source(tmp_path, run_cli, names, order):
    Image.new("RGB", (30, 20)).save(tmp_path / "a.jpg")
    box = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 9, 9]}
    content = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [{"id": 1, "name": "dog", "keypoints": names}],
        "annotations": [box | {"keypoints": [5, 0, 2, 5, 1, 2, 5, 2, 2]}],
    }
    (tmp_path / "a.json").write_text(json.dumps(content))
    run_cli("convert", "coco", tmp_path / "a.json", tmp_path / "out", "--images", tmp_path)
    data = sp.open(tmp_path / "out").select_fields(["image", "boxes", "keypoints"])
    steps = [vision.DropBoxes(), vision.Keypoints(3), vision.RandomFlip(1)]
    stream = sp.Stream(data, transform=steps)

    if order:
        assert next(iter(stream))["keypoints"].tolist() == [[[24, y, 2] for y in order]]
    else:
        with pytest.raises(sp.ShardpipeError, match="swap="):
            next(iter(stream))
