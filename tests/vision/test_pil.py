"""`Torchvision` with transforms that want PIL images."""

import random

import numpy as np
import pytest
import timm.data
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms.functional import to_pil_image

import shardpipe as sp
from shardpipe.vision import Torchvision
from tests.vision.scenes import only, scene

FINISH = [v1.ToTensor(), v1.Normalize([0.5] * 3, [0.2] * 3)]
IMAGE_ONLY = {
    "timm": timm.data.create_transform(32),
    "timm training": timm.data.create_transform(
        32, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.5
    ),
    "v1": v1.Compose([v1.RandomResizedCrop(32), *FINISH]),
    "clip": v1.Compose([v1.Resize(32), lambda image: image.convert("RGB"), *FINISH]),
}


def seeded(seed, function, *arguments):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    return function(*arguments), random.random(), np.random.rand(), torch.rand(1).item()


@pytest.mark.parametrize("name", IMAGE_ONLY)
def test_results_and_draws_are_those_of_one_call_on_a_pil_image(name):
    transform, image = IMAGE_ONLY[name], scene()["image"]
    for seed in range(12):
        expected, *draws = seeded(seed, transform, to_pil_image(image))
        for given in (image, to_pil_image(image)):
            result, *own = seeded(seed, Torchvision(transform), {"image": given})
            assert torch.equal(result["image"], expected) and own == draws


def test_a_transform_that_takes_tensors_gets_the_tensor():
    transform, image = v1.Compose([v1.RandomResizedCrop(32), v1.ColorJitter(0.5)]), scene()["image"]
    result, *draws = seeded(0, Torchvision(transform), {"image": image})
    expected, *own = seeded(0, transform, image)
    assert torch.equal(result["image"], expected) and own == draws


def test_the_failed_call_leaves_no_trace(tmp_path):
    draws = []

    def spoil(image):
        draws.append(sp.context().rng.random())
        if isinstance(image, torch.Tensor):
            image.zero_()
        return image.convert("RGB")

    steps = [lambda _: only(scene(), "image"), Torchvision(spoil)]
    (sample,) = sp.Stream(sp.write([{"n": 0}], tmp_path), transform=steps)

    assert draws == [draws[0]] * 2
    assert sample["image"].dtype == torch.uint8 and torch.equal(sample["image"], scene()["image"])


def test_targets_move_with_a_pil_image():
    sample, flip = scene(), Torchvision(v2.RandomHorizontalFlip(1))
    result = flip(sample | {"image": to_pil_image(sample["image"])})
    assert all(torch.equal(value, result[name]) for name, value in flip(sample).items())


def test_an_error_shows_both_causes_and_floats_are_not_rounded_to_retry():
    transform, image = Torchvision(lambda image: image.nothing), scene()["image"]
    with pytest.raises(sp.ShardpipeError, match=r"(?s)tensor.*nothing.*PIL image.*nothing"):
        transform({"image": image})
    with pytest.raises(AttributeError, match="convert"):
        Torchvision(lambda image: image.convert("RGB"))({"image": image / 255})


@pytest.mark.parametrize("field", ["boxes", "mask", "masks", "keypoints"])
@pytest.mark.parametrize(
    "transform",
    [
        *IMAGE_ONLY.values(),
        v1.RandomHorizontalFlip(),
        v2.Compose([v1.ToTensor()]),
        v2.RandomApply([v1.RandomHorizontalFlip()], p=1),
        lambda x: x,
    ],
)
def test_a_transform_of_images_alone_refuses_targets(transform, field):
    with pytest.raises(sp.ShardpipeError, match=rf"cannot move \['{field}'\].*select_fields"):
        Torchvision(transform)(only(scene(), "image", field))


@pytest.mark.parametrize("on", [torch.Tensor, Image.Image])
def test_a_wrapped_transform_can_skip(on):
    def picky(image):
        raise sp.Skip if isinstance(image, on) else TypeError

    with pytest.raises(sp.Skip):
        sp.vision.Torchvision(picky)({"image": torch.zeros(3, 4, 4, dtype=torch.uint8)})
