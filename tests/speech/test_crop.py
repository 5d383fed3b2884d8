"""Cropping audio while it is decoded."""

import io

import numpy as np
import pytest
import soundfile
import torch
import webdataset

import shardpipe as sp
from shardpipe.codecs.files import audio
from tests.helpers import plain, real_keys
from tests.sounds import clips, noise

CROP = sp.speech.RandomCrop(3000, "audio")


def convert(folder, run_cli, files, extension):
    (folder / "in").mkdir()
    for number, data in enumerate(files):
        (folder / "in" / f"{number}.{extension}").write_bytes(data)
    run_cli("convert", "folder", folder / "in", folder / "out", "--workers", 1)
    return sp.open(folder / "out")


def encoded(frames, channels, extension, subtype=None):
    file = io.BytesIO()
    soundfile.write(file, noise(frames, channels) / 2, 16000, subtype, format=extension)
    return file.getvalue()


def crops(data, *before):
    stream = sp.Stream(data, batch_size=3, transform=[*before, CROP])
    return plain([batch for epoch in range(4) for batch in stream.set_epoch(epoch) or stream])


@pytest.mark.parametrize(
    ("form", "channels"),
    [
        (("flac", "PCM_16"), 1),
        (("flac", "PCM_16"), 2),
        (("flac", "PCM_24"), 1),
        (("wav", "PCM_16"), 2),
        (("wav", "FLOAT"), 1),
        (("mp3",), 2),
        (("ogg",), 1),
    ],
    ids=str,
)
def test_a_crop_is_that_of_the_whole_recording(form, channels, tmp_path, run_cli, monkeypatch):
    files = [encoded(frames, channels, *form) for frames in (3000, 9000, 60_000)]
    data = convert(tmp_path, run_cli, files, form[0])
    assert crops(data) == crops(data, sp.speech.Downmix())
    if form[0] in ("flac", "wav"):
        monkeypatch.setattr(audio, "decode", None)
        assert crops(data.take([2]))


@pytest.mark.parametrize("kind", ["raw", "raw mono", "array", "array with time first"])
def test_audio_with_channels_is_cut_in_time(tmp_path, kind):
    ramps = torch.arange(18_000.0).view(2, 9000)[: 1 if "mono" in kind else 2] / 32768
    if "raw" in kind:
        data = sp.write([{"wav": audio.encode(ramps, 16000, "wav")}], tmp_path)
        data = data.decode({"audio": "raw"})
    else:
        data = clips(tmp_path, ramps.T if "first" in kind else ramps)
    (batch,) = sp.Stream(data, batch_size=1, transform=CROP)
    found = batch["audio"][0].T if "first" in kind else batch["audio"][0]
    start = round(float(found[0, 0]) * 32768)
    assert found.shape[1] == 3000 and torch.equal(found, ramps[:, start : start + 3000])


def test_a_header_that_understates_the_length_is_damage(tmp_path):
    sound = encoded(9000, 1, "flac")
    with webdataset.TarWriter(str(tmp_path / "a.tar"), encoder=False) as tar:
        tar.write({"__key__": "short", "flac": sound[:24] + (1000).to_bytes(2) + sound[26:]})
        tar.write({"__key__": "sound", "flac": sound})
    data = sp.open(tmp_path / "a.tar")
    stream = sp.Stream(data, batch_size=2, transform=CROP, max_errors=1)
    assert real_keys(stream) == ["sound"]


@pytest.mark.parametrize("harm", ["a flipped bit", "a repeated frame"])
def test_damage_within_the_stretch_is_an_error(harm):
    data = bytearray(encoded(100_000, 1, "flac"))
    sound = audio.decode(data)[0]
    start, stop = (data.index(b"\xff\xf8\xc5\x08" + bytes([number])) for number in (9, 10))
    if harm == "a flipped bit":
        data[start + 99] ^= 1
    else:
        data[stop:stop] = data[start:stop]
    outcomes = set()
    for start in range(0, 97_000, 1000):
        try:
            found = audio.decode_stretch(bytes(data), slice(start, start + 3000))[0]
        except ValueError:
            outcomes.add("refused")
        else:
            np.testing.assert_array_equal(found, sound[start : start + 3000])
            outcomes.add("exact")
    assert outcomes == {"refused", "exact"}
