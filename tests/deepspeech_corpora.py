"""Small CSV and SDB collections for tests."""

import io
import json
import struct

import numpy as np
import soundfile

BARE_OPUS = "application/vnd.mozilla.opus"


def sound(frames, container="wav", subtype=None, rate=16000, channels=1, **options):
    """An audio file of a tone in noise."""
    noise = np.random.default_rng(frames).uniform(-0.05, 0.05, (frames, channels))
    tone = 0.4 * np.sin(np.arange(frames) * 2 * np.pi * 440 / rate)[:, None]
    out = io.BytesIO()
    soundfile.write(out, tone + noise, rate, subtype, format=container, **options)
    return out.getvalue()


def write_csv(path, files, texts=None):
    """Write audio files, given by name, and a CSV that lists them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = ["wav_filename,wav_filesize" + ",transcript" * bool(texts)]
    for number, (name, data) in enumerate(files.items()):
        (path.parent / name).parent.mkdir(parents=True, exist_ok=True)
        (path.parent / name).write_bytes(data)
        lines.append(f"{name},0" + (f",{texts[number]}" if texts else ""))
    path.write_text("\n".join(lines) + "\n")
    return path


def sdb(sounds, texts=None, kind="audio/wav"):
    """The bytes of an SDB."""
    schema = [{"content": "speech", "mime-type": kind}]
    schema += [{"content": "transcript", "mime-type": "text/plain"}] * bool(texts)
    metadata = json.dumps({"schema": schema}).encode()
    body, offsets = b"", []
    for number, data in enumerate(sounds):
        offsets.append(32 + len(metadata) + len(body))
        body += _sized(_sized(data) + (_sized(texts[number].encode()) if texts else b""))
    count = len(sounds)
    start = b"SAMPLEDB" + len(metadata).to_bytes(8) + metadata
    index = struct.pack(f">{count + 2}Q", 8 + 8 * count, count, *offsets)
    return start + struct.pack(">QQ", 8 + len(body), count) + body + index


def ogg_packets(ogg):
    """The packets of an Ogg file, its two headers included."""
    stream, packets = io.BytesIO(ogg), [b""]
    while header := stream.read(27):
        for size in stream.read(header[26]):
            packets[-1] += stream.read(size)
            packets += [b""] * (size < 255)
    return packets[:-1]


def bare_opus(packets, frames, rate=16000, channels=1):
    """An SDB's own form of Opus."""
    header = struct.pack(">IIBB", frames * channels * 2, rate, channels, 2)
    return header + b"".join(_sized(packet, 2) for packet in packets)


def _sized(data, width=4):
    return len(data).to_bytes(width) + data
