"""`decode` and `require`, and the depth of images."""

import io
import pickle
import random

import cv2
import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

import shardpipe as sp
from tests.helpers import numbered, plain
from tests.tars import array, picture, sound, write_tar

RNG = np.random.default_rng(0)


def saved(image, kind="PNG"):
    out = io.BytesIO()
    image.save(out, kind)
    return out.getvalue()


def shard(folder, **members):
    return sp.open(
        write_tar(folder / "a.tar", [(f"k.{n.replace('_', '.')}", v) for n, v in members.items()])
    )


@pytest.mark.parametrize(("mode", "channels"), [("L", 1), ("LA", 2), ("RGBA", 4), ("P", 1)])
def test_raw_keeps_channels_and_palette_ids(tmp_path, mode, channels):
    pixels = RNG.integers(0, 256, (5, 7, channels), np.uint8)
    image = Image.frombytes(mode, (7, 5), pixels.tobytes())
    if mode == "P":
        image.putpalette(RNG.bytes(768))
    data = shard(tmp_path, png=saved(image), seg_png=saved(image))
    raw = data.decode({"image": "raw", "seg.png": "raw"})[0]
    pil = data.decode({"image": "pil", "seg.png": "pil"})[0]

    assert (
        plain(raw["image"]) == plain(raw["seg.png"]) == plain(torch.tensor(pixels).permute(2, 0, 1))
    )
    assert pil["image"].tobytes() == image.convert("RGB").tobytes()
    assert (pil["seg.png"].mode, pil["seg.png"].tobytes()) == (mode, pixels.tobytes())


@pytest.mark.parametrize(
    ("kind", "channels", "dtype"),
    [
        ("png", 1, "u2"),
        ("png", 3, "u2"),
        ("png", 4, "u2"),
        ("tiff", 1, "u2"),
        ("tiff", 1, "f4"),
        ("pgm", 1, "u2"),
    ],
)
def test_a_deep_member_beside_the_image_keeps_its_depth(tmp_path, kind, channels, dtype):
    pixels = RNG.integers(0, 60000, (5, 7, channels)).astype(dtype)
    file = cv2.imencode(
        f".{kind}", pixels[..., [2, 1, 0, 3][:channels]] if channels > 1 else pixels
    )[1]
    data = shard(tmp_path, jpg=picture("JPEG"), **{f"depth_{kind}": file.tobytes()})
    expected = plain(torch.tensor(pixels).permute(2, 0, 1))

    for view in (data, data.decode({f"depth.{kind}": "raw"})):
        assert plain(view[0][f"depth.{kind}"]) == expected
    assert plain(next(iter(sp.Loader(sp.Stream(data, batch_size=1))))[f"depth.{kind}"]) == [
        expected
    ]


def test_a_deep_image_is_scaled_to_eight_bits_unless_raw(tmp_path):
    data = shard(tmp_path, png=saved(Image.fromarray(np.full((2, 2), 0x8000, np.uint16))))

    assert data[0]["image"].unique().tolist() == [128]
    assert data.decode({"image": "pil"})[0]["image"].getpixel((0, 0)) == (128, 128, 128)
    assert data.decode({"image": "raw"})[0]["image"].tolist() == [[[0x8000] * 2] * 2]


def test_raw_audio_keeps_its_channels(tmp_path):
    out = io.BytesIO()
    soundfile.write(out, RNG.uniform(-1, 1, (100, 2)), 8000, format="FLAC")
    data = shard(tmp_path, flac=out.getvalue(), noise_wav=sound(50, "WAV"))
    sample = data.decode({"audio": "raw", "noise.wav": "raw"})[0]

    assert sample["audio"].T.tolist() == soundfile.read(io.BytesIO(out.getvalue()))[0].tolist()
    assert (sample["sample_rate"], sample["noise.wav.sample_rate"]) == (8000, 16000)
    assert sample["noise.wav"].shape == (1, 50)


def test_bytes_and_functions_get_the_member_as_stored_in_every_view(tmp_path):
    data = numbered(tmp_path, 6).decode({"input_ids": "bytes"}).decode({"number": len})
    view = pickle.loads(pickle.dumps(data.select_fields(["input_ids", "number"]).take([3, 4])))
    (batch,) = sp.Stream(view, batch_size=2)

    assert [np.load(io.BytesIO(each))[0] for each in batch["input_ids"]] == [3, 4]
    assert batch["number"].tolist() == [len(b'{"number":3}')] * 2
    assert plain(list(data.decode({"input_ids": "raw"}).select_fields("input_ids"))) == plain(
        list(sp.open(tmp_path).select_fields("input_ids"))
    )


def test_each_source_of_a_mixture_keeps_its_decoders(tmp_path):
    data = numbered(tmp_path, 2)
    mixture = sp.mix([(data, 1), (data.decode({"number": lambda _: -1}), 1)])
    (batch,) = sp.Stream(mixture, batch_size=4)

    assert (batch["number"] < 0).tolist() == (batch["__source__"] == 1).tolist()


def test_tensors_made_of_pil_images_are_stacked(tmp_path):
    data = sp.write([{"png": picture("PNG")}] * 2, tmp_path).decode({"image": "pil"})
    (listed,) = sp.Loader(sp.Stream(data, batch_size=2), num_workers=1)
    (stacked,) = sp.Stream(data, batch_size=2, transform=lambda s: {"image": np.array(s["image"])})

    assert [image.size for image in listed["image"]] == [(8, 6)] * 2
    assert stacked["image"].shape == (2, 6, 8, 3)


def test_a_decoder_is_seeded_as_a_transform_is(tmp_path):
    data = numbered(tmp_path, 6).decode({"number": lambda _: random.random()})
    stream = sp.Stream(data, batch_size=3)
    batches = list(stream)

    assert plain(batches) == plain(list(sp.Loader(stream, num_workers=2)))
    assert len(torch.cat([batch["number"] for batch in batches]).unique()) == 6


def test_map_style_access_reports_what_a_decoder_raises(tmp_path):
    def odd(data):
        if b"0" in data:
            raise sp.Skip
        return 1 / (b"3" not in data)

    data = numbered(tmp_path, 4).decode({"number": odd})
    assert [sample["__key__"] for sample in data.take(range(3))] == ["s1", "s2"]
    with pytest.raises(sp.Skip, match="'s0'"):
        data[0]
    for read in (lambda: data[3], lambda: list(sp.Stream(data))):
        with pytest.raises(sp.ShardpipeError, match=r"\.tar.*'s3'.*ZeroDivisionError") as caught:
            read()
        assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_require_reads_only_the_index(tmp_path, run_cli):
    members = [
        ("a.jpg", b"?"),
        ("a.txt", b""),
        ("b.txt", b"B"),
        ("c.jpg", b"?"),
        ("d.jpg", b"?"),
        ("d.txt", b"D"),
    ]
    first = write_tar(tmp_path / "one/0.tar", members)
    write_tar(tmp_path / "two/0.tar", [("e.jpg", b"?")])
    for name in ("one", "two"):
        run_cli("index", tmp_path / name)
    data = sp.open([tmp_path / "one", tmp_path / "two"])
    first.unlink()

    def keys(view):
        return "".join(view.index["key"].to_pylist())

    assert (keys(data.require("image", "txt")), keys(data.require("image"))) == ("ad", "acde")
    assert keys(data.take([4, 3, 1, 3]).require("txt")) == "dbd"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda d: d.require("caption"), r"no field 'caption'.*\['image', 'txt', 'npy'\]"),
        (lambda d: d.decode({"jpg": "pil"}), r"no field 'jpg'.*\['image', 'txt', 'npy'\]"),
        (lambda d: d.decode({"image": "rgb8"}), r"'rgb8'.*\['bytes', 'raw', 'pil'\]"),
        (lambda d: d.decode({"image": None}), "or a function"),
        (lambda d: d.decode({"txt": "pil"}), "'pil' cannot decode"),
        (lambda d: d.decode({"npy": "pil"}), "'pil' cannot decode"),
        (lambda d: d.decode("pil"), "maps fields to decoders"),
    ],
)
def test_mistakes_are_refused_when_the_view_is_made(tmp_path, mistake, message):
    data = shard(tmp_path, jpg=picture("JPEG"), txt=b"a", npy=array([1]))
    with pytest.raises(sp.ShardpipeError, match=message):
        mistake(data)
