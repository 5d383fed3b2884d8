"""`Masks` and `Keypoints`, against pycocotools and on bad annotations."""

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from torchvision.transforms import v2

import shardpipe as sp
from shardpipe import vision

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")

IMAGE = torch.zeros(3, 20, 30, dtype=torch.uint8)
TRIANGLE = [2, 2, 25.5, 4, 9, 40]


def masks_of(*segmentations):
    return vision.Masks()({"image": IMAGE, "segmentation": list(segmentations)})["masks"]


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
    flipped = vision.RandomFlip(1)(sample)["keypoints"]

    assert flipped.dtype == torch.float32
    assert flipped.flatten(1).tolist() == [[25, 5, 2, 0, 0, 0], [0] * 6, [0] * 6]
    assert keypoints({"keypoints": []})["keypoints"].shape == (0, 2, 3)
    with pytest.raises(sp.ShardpipeError, match="for each of 2 points"):
        keypoints({"keypoints": [[4, 5, 2]]})


@pytest.mark.parametrize("convert", [vision.Masks(), vision.Keypoints(1)])
@pytest.mark.parametrize(
    "earlier",
    [
        vision.RandomFlip(0),
        vision.RandomFlip(1),
        vision.Torchvision(v2.RandomVerticalFlip()),
        lambda sample: sample | {"image": IMAGE[:, :9]},
    ],
)
def test_raw_values_stay_as_stored_and_cannot_be_converted_after_a_move(earlier, convert):
    raw = {"segmentation": [[TRIANGLE]], "keypoints": [[4, 5, 2]], "height": 20, "width": 30}
    sample = {"image": IMAGE, "boxes": torch.tensor([[2.0, 2, 25, 20]]), **raw}
    convert(vision.DropBoxes()(sample))
    moved = vision.DropBoxes()(earlier(sample))

    assert {name: moved[name] for name in raw} == raw
    with pytest.raises(sp.ShardpipeError, match=r"Put \w+\(\) first"):
        convert(moved)
    with pytest.raises(sp.ShardpipeError, match="select_fields"):
        convert({"image": IMAGE})
