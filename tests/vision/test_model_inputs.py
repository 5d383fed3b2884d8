"""`ModelInputs` with masks and keypoints."""

import pytest
import torch
from torchvision import tv_tensors
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator

from shardpipe import vision
from tests.vision.scenes import scene


def test_masks_and_keypoints_of_empty_boxes_are_left_out():
    sample = scene()
    sample["boxes"][1, 2:] = sample["boxes"][1, :2]
    places = sample["keypoints"][..., :2].long()
    places[0, 2] = -5
    given = {"masks": sample["masks"].bool(), "keypoints": places}
    (image,), (target,) = vision.ModelInputs()(
        [vision.RandomFlip(0)(sample | given | {"parts": tv_tensors.Mask(sample["masks"])})]
    )

    assert torch.equal(image, sample["image"] / 255) and target["labels"].tolist() == [1, 3]
    assert (target["masks"].dtype, target["keypoints"].dtype) == (torch.uint8, torch.float32)
    assert torch.equal(target["masks"], sample["masks"][[0, 2]])
    assert torch.equal(target["parts"], target["masks"])
    assert torch.equal(target["mask"], sample["mask"])
    assert torch.equal(target["keypoints"][..., :2], places[[0, 2]])
    assert target["keypoints"][..., 2].tolist() == [[1, 1, 0], [1, 1, 1]]


@pytest.mark.parametrize("loss", ["loss_mask", "loss_keypoint"])
@pytest.mark.slow
def test_mask_and_keypoint_rcnn_take_a_training_step(loss):
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 4, 8, 8)
    backbone.out_channels = 4
    options = {
        "num_classes": 4,
        "min_size": 64,
        "max_size": 96,
        "rpn_anchor_generator": AnchorGenerator(((16, 32),), ((1.0,),)),
        "box_batch_size_per_image": 16,
    }
    if loss == "loss_mask":
        model = detection.MaskRCNN(backbone, **options)
    else:
        predictor = torch.nn.Conv2d(4, 3, 1)
        model = detection.KeypointRCNN(
            backbone, keypoint_head=torch.nn.Identity(), keypoint_predictor=predictor, **options
        )
    without_boxes = scene(1) | {"boxes": torch.zeros(3, 4)}
    losses = model(*vision.ModelInputs()([scene(), without_boxes]))
    losses[loss].backward()

    assert all(each.isfinite() for each in losses.values()) and backbone.weight.grad.any()
