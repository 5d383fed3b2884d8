"""Cropping a JPEG before it is decoded changes no pixel."""

import cv2
import numpy as np
import pytest

from shardpipe import kernels
from shardpipe.codecs.files import image
from tests.vision.photos import KINDS, photo

pytestmark = pytest.mark.skipif(kernels.native is None, reason=kernels.status)


def random_area(rng, width, height):
    left, right = sorted(rng.choice(width + 1, 2, replace=False).tolist())
    top, bottom = sorted(rng.choice(height + 1, 2, replace=False).tolist())
    return left, top, right, bottom


def count_exact_crops(data, tries):
    """Compare areas with those of a whole decode, and count those that the kernel took."""
    rng, taken = np.random.default_rng(len(data)), 0
    for reduction in (1, 2, 4, 8) if image.possible_reduction(data, 8) > 1 else (1,):
        whole = image.decode(data, reduction=reduction)
        for _ in range(tries):
            left, top, right, bottom = area = random_area(rng, *image.read_size(data))
            rows = whole[top // reduction : -(-bottom // reduction)]
            expected = rows[:, left // reduction : -(-right // reduction)]
            assert np.array_equal(image.decode(data, reduction=reduction, area=area), expected)
            taken += kernels.crop_jpeg(data, area, reduction) is not None
    return taken


@pytest.mark.parametrize("kind", KINDS)
def test_an_area_has_the_pixels_of_a_whole_decode(kind, capfd):
    taken = count_exact_crops(photo(171, 133, kind, grain=2), 20)

    assert taken == 0 if kind in ("progressive", "png") else taken > 40
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("sampling", [0x411111, 0x221111, 0x211111, 0x121111, 0x111111])
@pytest.mark.parametrize("quality", [3, 100])
def test_so_it_has_at_any_sampling_and_with_empty_or_full_blocks(sampling, quality):
    noise = np.random.default_rng(0).integers(0, 256, (99, 165, 3), np.uint8)
    for optimize, restarts in (0, 1), (1, 0), (1, 7):
        options = [cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling]
        options += [cv2.IMWRITE_JPEG_OPTIMIZE, optimize, cv2.IMWRITE_JPEG_RST_INTERVAL, restarts]
        assert count_exact_crops(cv2.imencode(".jpg", noise, options)[1].tobytes(), 5)


def test_so_it_has_in_real_photos(shared):
    files = sorted((shared / "coco/val2017").glob("*.jpg"))[:8]

    assert sum(count_exact_crops(file.read_bytes(), 2) for file in files) > 30


@pytest.mark.parametrize("kind", ["420", "422", "restarts", "grey"])
def test_cut_files_are_declined_and_damaged_ones_do_no_harm(kind):
    rng, sound = np.random.default_rng(0), photo(96, 64, kind, grain=4)
    assert not any(kernels.crop_jpeg(sound[:end], (0, 0, 9, 9), 1) for end in range(len(sound)))
    for _ in range(1000):
        data = np.frombuffer(sound, np.uint8).copy()
        data[rng.integers(rng.choice([650, len(data)]), size=2)] = rng.integers(256, size=2)
        if cropped := kernels.crop_jpeg(data.tobytes(), random_area(rng, 96, 64), 1):
            left, top, right, bottom = cropped[1]
            assert image.read_size(cropped[0]) == (right - left, bottom - top)


@pytest.mark.parametrize("kind", ["420", "restarts"])
def test_a_stray_restart_marker_is_not_read_as_codes(kind):
    sound = photo(96, 64, kind, grain=4)
    for at in range(700, len(sound) - 2, 7):
        if 0xFF not in sound[at - 1 : at + 2]:
            data = sound[:at] + b"\xff\xd0" + sound[at + 2 :]
            assert kernels.crop_jpeg(data, (0, 40, 20, 60), 1) is None


def test_a_size_that_libjpeg_refuses_is_an_error_in_a_crop_too():
    data = photo(96, 64).replace(b"\x08\0\x40\0\x60", b"\x08\xff\xff\0\x60")

    with pytest.raises(ValueError, match="damaged"):
        image.decode(data, area=(0, 0, 9, 9))
