"""The audio codec against soundfile and `wave`."""

import io
import wave

import numpy as np
import pytest
import soundfile

from shardpipe.codecs.files.audio import decode, encode, read_header
from tests.sounds import noise


def written(samples, container="flac", subtype="PCM_16", rate=16000):
    out = io.BytesIO()
    soundfile.write(out, samples, rate, subtype, format=container)
    return out.getvalue()


def claiming(flac, frames):
    bits = int.from_bytes(flac[18:26], "big") >> 36 << 36 | frames
    return flac[:18] + bits.to_bytes(8, "big") + flac[26:]


@pytest.mark.parametrize("channels", [1, 2, 6])
@pytest.mark.parametrize(
    ("container", "subtype"),
    [
        ("flac", "PCM_S8"),
        ("flac", "PCM_16"),
        ("flac", "PCM_24"),
        ("wav", "PCM_16"),
        ("wav", "PCM_24"),
        ("wav", "FLOAT"),
        ("ogg", "VORBIS"),
    ],
)
def test_decoding_is_bit_identical_to_soundfile(container, subtype, channels):
    # Channels that resemble each other make FLAC use its mid and side codings.
    samples = 0.9 * np.sin(np.arange(9001) / 20)[:, None] + 0.01 * noise(9001, channels)
    data = written(samples, container, subtype, 44100)
    audio, rate = decode(memoryview(data))
    assert (rate, audio.dtype, audio.flags.c_contiguous) == (44100, np.float32, True)
    assert np.array_equal(audio, soundfile.read(io.BytesIO(data), dtype="float32")[0].T)
    assert read_header(memoryview(data)) == (9001, 44100, channels)
    assert read_header(data).duration == 9001 / 44100


@pytest.mark.parametrize("container", ["wav", "flac"])
@pytest.mark.parametrize("shape", [(-1,), (2, -1)])
def test_every_16_bit_value_survives_encoding(container, shape):
    pcm = np.arange(-32768, 32768).astype(np.int16).reshape(shape)
    data = encode(pcm / np.float32(32768), 8000, container)
    assert data == encode(pcm, 8000, container)
    assert np.array_equal(soundfile.read(io.BytesIO(data), dtype="int16")[0].T, pcm)
    assert np.array_equal(decode(data)[0] * 32768, pcm)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_encoding_clips_and_never_wraps(dtype):
    data = encode(np.array([1, 7, np.inf, -1, -7, 0.5], dtype), 8000, "wav")
    with wave.open(io.BytesIO(data)) as file:
        pcm = np.frombuffer(file.readframes(9), "<i2")
    assert pcm.tolist() == [32767, 32767, 32767, -32768, -32768, 16384]


@pytest.mark.parametrize(
    ("samples", "rate", "cause"),
    [
        (np.array([np.nan]), 8000, "NaN"),
        (np.array([5]), 8000, "not int64"),
        (np.zeros((1, 1, 5)), 8000, r"not \[1, 1, 5\]"),
        (np.zeros((100, 2)), 8000, "100 channels"),
        (np.zeros(0), 8000, "empty"),
        (np.zeros(5), 0, "0 Hz"),
    ],
)
def test_what_cannot_be_encoded_is_refused(samples, rate, cause):
    with pytest.raises(ValueError, match=cause):
        encode(samples, rate, "flac")


@pytest.mark.parametrize("read", [read_header, decode])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not readable audio"),
        (b"fLaC" + bytes(100), "header is cut or damaged"),
        (written(noise(100))[:30], "header is cut or damaged"),
        (claiming(written(noise(100)), 2**36 - 1), "over the limit"),
        (written(noise(1000), "wav")[:-500], "1,500 bytes of audio, but its header gives 2,000"),
        (written(noise(90_000), "ogg", "VORBIS")[:-1], "is cut"),
    ],
    ids=["empty", "html", "zeros", "cut header", "huge", "cut wav", "cut ogg"],
)
def test_unreadable_audio_names_its_cause(read, data, cause):
    with pytest.raises(ValueError, match=cause):
        read(data)


@pytest.mark.parametrize("claimed", [4096, 9999, 10_001, 10**8])
def test_a_flac_of_another_length_than_its_header_is_refused(claimed):
    with pytest.raises(ValueError, match=f"10,000 frames, but its header gives {claimed:,}"):
        decode(claiming(written(noise(10_000)), claimed))


def test_a_cut_or_changed_flac_never_gives_other_audio():
    data = written(noise(10_000))
    for place in range(200, len(data), 97):
        changed = bytearray(data)
        changed[place] ^= 0x10
        for damaged in (data[:place], bytes(changed)):
            with pytest.raises(ValueError, match="but its header gives 10,000"):
                decode(damaged)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("container", ["flac", "wav", "aiff"])
def test_a_damaged_header_raises_only_value_errors(container):
    data, refused = written(noise(1000), container), 0
    for place in range(60):
        changed = bytearray(data)
        changed[place] ^= 0x80
        try:
            decode(bytes(changed))
        except ValueError:
            refused += 1
    assert refused


def test_files_written_to_a_pipe_have_their_true_length():
    flac, wav = written(noise(10_000)), written(noise(10_000), "wav")
    for whole, piped in [(flac, claiming(flac, 0)), (wav, wav[:40] + b"\xff" * 4 + wav[44:])]:
        assert read_header(piped).frames == 10_000
        assert np.array_equal(decode(piped)[0], decode(whole)[0])
