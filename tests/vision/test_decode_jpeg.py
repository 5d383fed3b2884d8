"""`DecodeJpeg` gives what the workers' transforms give, on any device."""

import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional as F

import shardpipe as sp
from shardpipe.codecs.files.image import is_plain_jpeg
from shardpipe.errors import DamagedSampleError, UsageError
from shardpipe.vision import CenterCrop, DecodeJpeg, crops, device, draws
from tests.helpers import plain
from tests.vision.photos import KINDS, distance, encoded, photo, seeded, without_the_rule

pytestmark = pytest.mark.filterwarnings(
    "ignore:The image decoding and encoding:DeprecationWarning", "error:DecodeJpeg"
)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
FILES = [photo(90 + n, 120 - 7 * n, kind, seed=n) for n, kind in enumerate(KINDS)]
#: nvJPEG interpolates colour in another way than libjpeg.
TOLERANCE = {"cpu": 0.5, "cuda": 4}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    sp.write(({"__key__": f"k{n}", "jpg": each} for n, each in enumerate(FILES)), folder)
    return sp.open(folder).decode({"image": "bytes"})


def batch_of(files, where="cpu"):
    keys = [f"k{n}" for n in range(len(files))]
    return {"__key__": keys, "image": files, "label": torch.zeros(len(files), device=where)}


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("flip", [True, False])
def test_training_crops_and_mirrors_each_image_by_the_contexts_draws(where, flip):
    images = seeded(DecodeJpeg((32, 40), flip=flip), batch_of(FILES, where))["image"]

    assert (images.dtype, images.device.type, images.is_contiguous()) == (torch.uint8, where, True)
    rng = np.random.default_rng(0)
    for found, file in zip(images.cpu(), FILES, strict=True):
        full = encoded(file).decode()
        window = draws.draw_patch(rng, *full.shape[:0:-1], crops.SCALE, crops.RATIO)
        expected = F.resize(window.of(full), [32, 40])
        expected = expected.flip(2) if rng.random() < 0.5 and flip else expected
        assert distance(found, expected) < TOLERANCE[where]


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("resize", [None, 50])
def test_evaluation_takes_the_centre(data, where, resize):
    decode = DecodeJpeg(28, train=False, resize=resize)
    stream = sp.Stream(data, batch_size=len(FILES))
    (batch,) = sp.Loader(stream, num_workers=0, device=where, device_transform=decode)

    for found, file in zip(batch["image"].cpu(), FILES, strict=True):
        expected = CenterCrop(28, resize=resize or 32)({"image": encoded(file).decode()})["image"]
        assert distance(found, expected) < TOLERANCE[where]


@pytest.mark.parametrize("where", DEVICES)
def test_batches_depend_on_the_epoch_and_not_on_the_workers(data, where):
    steps = [DecodeJpeg(16), sp.vision.Normalize()]
    here, there = (
        sp.Loader(
            sp.Stream(data, batch_size=4), num_workers=n, device=where, device_transform=steps
        )
        for n in (0, 1)
    )
    first = plain(list(here))

    assert first == plain(list(there)) != plain(list(here))


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("library", ["torchcodec.decoders", "torchvision.io"])
def test_each_library_turns_each_photo_as_its_dataset_does(tmp_path, monkeypatch, where, library):
    monkeypatch.setattr(device, "_library", lambda: decode_jpeg)
    decode_jpeg = pytest.importorskip(library).decode_jpeg
    files = [photo(60, 44, kind, orientation=n) for n in range(1, 9) for kind in ("420", "png")]
    for name in ("old", "new"):
        sp.write([{"jpg": each} for each in files], tmp_path / name)
    without_the_rule(tmp_path / "old")
    both, decode = sp.open([tmp_path / "old", tmp_path / "new"]), DecodeJpeg(28, train=False)
    stream = sp.Stream(both.decode({"image": "bytes"}), batch_size=len(both))
    (batch,) = sp.Loader(stream, num_workers=1, device=where, device_transform=decode)

    for found, sample in zip(batch["image"].cpu(), both, strict=True):
        assert distance(found, CenterCrop(28, resize=32)(sample)["image"]) < TOLERANCE[where]


@needs_cuda
def test_decoding_overwrites_nothing_that_a_busy_trainer_still_reads():
    decode, batch = DecodeJpeg(64, train=False), batch_of(FILES[:1] * 32, "cuda")
    expected, weights, sums = decode(batch)["image"].sum(), torch.rand(4096, 4096).cuda(), []
    for _ in range(30):
        images, freed = decode(batch)["image"], torch.ones(3, 120, 90, dtype=torch.uint8).cuda()
        for _ in range(5):
            weights @ weights
        sums.append(images.sum() + freed.sum() - freed.numel())
        del images, freed

    assert (torch.stack(sums) == expected).all()


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(
    "bad", [b"", FILES[0][:-200], FILES[-1][:-200]], ids=["empty", "jpg", "png"]
)
def test_a_cut_file_is_an_error_that_names_its_key(where, bad):
    with pytest.raises(DamagedSampleError, match="sample 'k1' does not decode"):
        DecodeJpeg(8)(batch_of([FILES[0], bad, FILES[1]], where))


def test_a_batch_that_the_library_refuses_is_decoded_on_the_cpu_with_a_warning(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("not supported")

    expected = seeded(DecodeJpeg(8), batch_of(FILES))["image"]
    monkeypatch.setattr(device, "_library", lambda: refuse)
    with pytest.warns(UserWarning, match="on the CPU.*not supported"):
        assert distance(seeded(DecodeJpeg(8), batch_of(FILES))["image"], expected) < 0.5


def test_only_grey_and_ycbcr_jpegs_go_to_the_library():
    others = [kind for kind, file in zip(KINDS, FILES, strict=True) if not is_plain_jpeg(file)]
    rgb = photo(16, 16, "rgb")  # which says so twice

    assert others == ["rgb", "cmyk", "png"]
    assert not is_plain_jpeg(rgb.replace(b"Adobe", b"other"))
    assert not is_plain_jpeg(rgb.replace(b"R\x11", b"\1\x11"))


def test_a_missing_library_is_named_at_once(monkeypatch):
    monkeypatch.setattr(device, "_LIBRARIES", ["not_installed"])
    device._library.cache_clear()
    with pytest.raises(UsageError, match="pip install torchcodec"):
        DecodeJpeg(8)


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        ({"image": [torch.zeros(3, 9, 9)]}, "list of bytes"),
        ({"image": FILES[0]}, "as a device_transform"),
        ({"image": FILES}, "takes its device"),
        (batch_of(FILES) | {"boxes": []}, r"cannot move \['boxes'\]"),
        (
            batch_of(FILES[:1]) | {"seg.png": [torch.zeros(3, 120, 90)]},
            r"cannot move \['seg.png'\]",
        ),
    ],
)
def test_mistakes_are_named(batch, words):
    with pytest.raises(UsageError, match=words):
        DecodeJpeg(8)(batch)
