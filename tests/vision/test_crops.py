"""`RandomResizedCrop`, `CenterCrop` and `Resize(reduce=True)`: torchvision's results, for less."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms as v1
from torchvision.transforms.v2 import functional as F

import shardpipe as sp
from shardpipe.errors import DamagedSampleError, UsageError
from shardpipe.vision import CenterCrop, RandomFlip, RandomResizedCrop, Resize, crops, draws
from tests.helpers import plain
from tests.vision.photos import KINDS, distance, encoded, photo, seeded
from tests.vision.scenes import scene

REDUCING = [RandomResizedCrop((24, 32)), CenterCrop(28, resize=32), Resize((30, 40), reduce=True)]


def dataset(folder, files):
    sp.write(({"__key__": f"k{n}", "jpg": data} for n, data in enumerate(files)), folder)
    return sp.open(folder)


def gap(transform, data, seed=0):
    """How far a lazy decode's result is from a full one's."""
    lazy, full = ({"image": each} for each in (encoded(data), encoded(data).decode()))
    return distance(seeded(transform, lazy, seed)["image"], seeded(transform, full, seed)["image"])


@pytest.mark.parametrize("size", [(500, 375), (60, 400), (9, 7)])
def test_windows_have_torchvisions_distribution(size):
    torch.manual_seed(0)
    rng, blank = np.random.default_rng(0), torch.empty(3, *size[::-1])
    ours = [draws.draw_patch(rng, *size, crops.SCALE, crops.RATIO) for _ in range(1500)]
    theirs = [v1.RandomResizedCrop.get_params(blank, crops.SCALE, crops.RATIO) for _ in range(1500)]

    def measures(left, top, width, height):
        return left, top, width, height, width * height, width / height, left + width, top + height

    ours, theirs = measures(*np.transpose(ours)), measures(*np.transpose(theirs)[[1, 0, 3, 2]])
    assert all(
        ks_2samp(a, b, method="asymp").pvalue > 0.001 for a, b in zip(ours, theirs, strict=True)
    )


def test_a_crop_that_is_not_reduced_is_torchvisions_exactly():
    data = photo(120, 90, grain=3)
    for seed in range(20):
        rng = np.random.default_rng(seed)
        left, top, width, height = draws.draw_patch(rng, 120, 90, crops.SCALE, crops.RATIO)
        expected = F.resized_crop(encoded(data).decode(), top, left, height, width, [50, 60])
        found = seeded(RandomResizedCrop((50, 60)), {"image": encoded(data)}, seed)["image"]
        assert torch.equal(found, expected)


@pytest.mark.parametrize("resize", [None, 33, 64])
@pytest.mark.parametrize("size", [(37, 101), (100, 39), (31, 28), (63, 200), (65, 127), (1, 3)])
def test_the_centre_is_torchvisions(size, resize):
    source = encoded(photo(*size, grain=3))
    full = source.decode()
    expected = F.center_crop(F.resize(full, [resize]) if resize else full, [32, 35])

    for each in (full, source):
        assert torch.equal(CenterCrop((32, 35), resize=resize)({"image": each})["image"], expected)


@pytest.mark.parametrize("kind", KINDS)
def test_reducing_shifts_nothing_and_prints_nothing(kind, capfd):
    for size in (97, 75), (205, 301), (521, 419):
        data = photo(*size, kind, grain=size[0] // 6)
        gaps = [gap(each, data, seed) for each in REDUCING for seed in range(2)]
        assert max(gaps) == 0 if kind == "png" else 0 < max(gaps) < 3.5
    assert capfd.readouterr().err == ""


@pytest.mark.slow
def test_reduced_photos_are_close_to_a_full_decode(shared):
    files = [file.read_bytes() for file in sorted((shared / "coco/val2017").glob("*.jpg"))[:12]]
    for transform in (
        RandomResizedCrop(56),
        CenterCrop(56, resize=64),
        Resize((75, 75), reduce=True),
    ):
        gaps = [gap(transform, data, seed) for seed, data in enumerate(files)]
        assert 0 < np.mean(gaps) < 2.5 and max(gaps) < 5


def test_reduction_is_the_most_that_keeps_the_outputs_size(monkeypatch):
    seen, resized = [], crops.resized
    monkeypatch.setattr(crops, "resized", lambda x, size: seen.append(x.shape) or resized(x, size))
    source = encoded(photo(403, 301))
    for seed in range(100):
        seeded(RandomResizedCrop((24, 32)), {"image": source}, seed)

    assert all(1 <= min(height / 24, width / 32) < 2 for _, height, width in seen)


@pytest.mark.parametrize(
    "transform", [RandomResizedCrop((90, 120)), CenterCrop((50, 40)), CenterCrop(110, resize=150)]
)
def test_boxes_masks_and_keypoints_follow_the_pixels(transform):
    counts = set()
    for seed in range(30):
        result = seeded(transform, scene(seed), seed)
        counts.add(len(result["boxes"]))
        assert result["mask"].shape == result["image"].shape[1:]
        fields = (result[name] for name in ("boxes", "labels", "masks", "keypoints"))
        for box, label, mask, points in zip(*fields, strict=True):
            paint = result["image"][label] > 127
            assert (paint != mask.bool()).float().mean() < 0.03
            if paint.any():
                ys, xs = paint.nonzero().T
                frame = torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
                assert (box - frame).abs().max() <= 1.01
            assert points[0, 2] == 0 or (points[0, :2] - box[:2]).abs().max() < 1
    assert 3 in counts and (len(counts) > 1 or isinstance(transform, CenterCrop))


@pytest.mark.parametrize("transform", REDUCING)
def test_annotations_are_the_same_whether_or_not_the_image_is_reduced(transform):
    sample, source = scene(), encoded(photo(*scene()["image"].shape[:0:-1]))
    lazy, full = (seeded(transform, sample | {"image": x}, 4) for x in (source, source.decode()))

    assert all(torch.equal(lazy[name], full[name]) for name in sample if name != "image")


@pytest.mark.parametrize("transform", REDUCING[:2])
def test_any_tensor_is_cropped(transform):
    for each in torch.rand(1, 50, 70), torch.zeros(4, 1, 1, dtype=torch.uint8):
        found = transform({"image": each})["image"]
        assert (found.shape, found.dtype) == ((len(each), *transform.size), each.dtype)


def test_streams_decode_lazily_and_alike_under_any_executor(tmp_path):
    data = dataset(tmp_path, [photo(150 + n, 130, kind) for n, kind in enumerate(KINDS)])

    def batches(*steps, workers=0):
        stream = sp.Stream(data, batch_size=4, shuffle=True, transform=[*steps, RandomFlip()])
        return plain(list(sp.Loader(stream, num_workers=workers)))

    assert batches(REDUCING[0]) == batches(REDUCING[0], workers=2)
    for reducing in REDUCING:
        assert batches(reducing) != batches(dict, reducing)
    for exact in Resize((30, 40)), CenterCrop(28, resize=32, reduce=False), CenterCrop(28):
        assert batches(exact) == batches(dict, exact)


def test_a_tiff_is_cropped_too(tmp_path):
    Image.open(io.BytesIO(photo(90, 70))).save(file := io.BytesIO(), "TIFF")
    sp.write([{"__key__": "a", "jpg": file.getvalue()}], tmp_path)
    (sample,) = sp.Stream(sp.open(tmp_path), transform=CenterCrop(8, resize=8))

    assert sample["image"].shape == (3, 8, 8)


@pytest.mark.parametrize("transform", [*REDUCING, CenterCrop(8)])
@pytest.mark.parametrize("end", [30, -300])
def test_a_cut_file_is_an_error_wherever_the_crop_lies(transform, end):
    for seed in range(5):
        with pytest.raises(sp.errors.UndecodableError, match="'jpg' does not decode"):
            seeded(transform, {"image": encoded(photo(200, 200, grain=4)[:end])}, seed)


def test_a_damaged_image_is_named_and_can_be_skipped(tmp_path):
    sound = photo(200, 200)
    data = dataset(
        tmp_path, [sound, sound.replace(b"\xff\xc4", b"\xff\xfe").replace(b"\xff\xdb", b"\xff\xfe")]
    )
    options = {"batch_size": 2, "transform": RandomResizedCrop(16)}

    with pytest.raises(DamagedSampleError, match="'k1'"):
        list(sp.Stream(data, **options))
    assert next(iter(sp.Stream(data, max_errors=1, **options)))["__key__"] == ["k0"]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: RandomResizedCrop(0), "size is 0"),
        (lambda: CenterCrop((1, 2, 3)), "size is"),
        (lambda: CenterCrop(8, resize=2.5), "resize is 2.5"),
        (lambda: RandomResizedCrop(8, scale=(1, 0.5)), "scale is"),
        (lambda: RandomResizedCrop(8, ratio=1), "ratio is 1"),
        (lambda: RandomResizedCrop(8)({"image": b""}), "needs an 'image' tensor"),
    ],
)
def test_mistakes_are_named(make, words):
    with pytest.raises(UsageError, match=words):
        make()
