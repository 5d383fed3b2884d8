"""Small corpora of recordings and images, in the layouts of other projects."""

import csv
import io
import json

import numpy as np
import soundfile
from PIL import Image

import shardpipe as sp

SENTENCES = ['"Stop, she said.', "nan", 'Then he left."', "007", "Zoë's “turn”", 'A 5" disk']
COMMON_VOICE = "client_id path sentence_id sentence up_votes down_votes age locale segment".split()  # noqa: SIM905


def recording(file, seconds=0.2, rate=16000, channels=1, seed=0, **options):
    """Write noise in the format of the file's name."""
    file.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(seed).uniform(-0.5, 0.5, (round(seconds * rate), channels))
    soundfile.write(file, noise, rate, **options)
    return file


def picture(file, size=(24, 16), seed=0, **options):
    """Write noise in the format of the file's name."""
    file.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    Image.fromarray(pixels).save(file, **options)
    return file


def write_table(file, rows, **options):
    """Write dicts as CSV or, by the file's name, as JSON Lines."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", newline="", encoding="utf-8") as out:
        if ".json" in file.name:
            out.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(out, list(rows[0]), **options)
            writer.writeheader()
            writer.writerows(rows)
    return file


def common_voice(folder):
    """One language of a release: unquoted TSV files, and MP3 clips."""
    lines = []
    for n, sentence in enumerate(SENTENCES):
        name = recording(folder / f"clips/common_voice_en_{n}.mp3", rate=32000, seed=n).name
        lines.append(f"{n:x}e{n}\t{name}\t00{n}\t{sentence}\t{n}\t0\t{'teens' * (n % 2)}\ten\t\n")
    splits = {"train": lines[:4], "dev": lines[4:], "validated": lines, "other": []}
    for name, rows in splits.items():
        (folder / f"{name}.tsv").write_text("\t".join(COMMON_VOICE) + "\n" + "".join(rows))
    (folder / "clip_durations.tsv").write_text("clip\tduration[ms]\ncommon_voice_en_0.mp3\t200\n")
    (folder / "validated_sentences.tsv").write_text("sentence_id\tsentence\n000\tHello\n")
    (folder / "reported.tsv").write_text("sentence_id\tsentence\tlocale\treason\n")
    return folder


def class_folders(folder, classes=("dog", "Cat", "ant"), count=4):
    for label, name in enumerate(classes):
        for n in range(count):
            picture(folder / name / f"{n}.{'png' if n == 1 else 'JPG'}", seed=10 * label + n)
    return folder


def kaldi_folder(folder, extension="wav"):
    """Two calls of two channels, with interleaved segments."""
    for n in range(2):
        recording(folder / f"audio/call{n}.{extension}", 2, 8000, 2, seed=n)
    data = folder / "data/train"
    data.mkdir(parents=True)
    cuts = {f"s{n // 4}-u{n}": (f"call{n % 2}", 0.2 * n + 0.013, 0.2 * n + 0.31) for n in range(8)}
    (data / "wav.scp").write_text("".join(f"call{n} audio/call{n}.{extension}\n" for n in (0, 1)))
    lines = {
        "segments": [
            f"{id} {call} {start:.3f} {end:.3f}" for id, (call, start, end) in cuts.items()
        ],
        "text": [f"{id} words of  {id}" for id in cuts],
        "utt2spk": [f"{id} 00{id[1]}" for id in cuts],
    }
    for name, rows in lines.items():
        (data / name).write_text("\n".join(rows) + "\n")
    return data, cuts


def yolo_set(folder, count=6):
    """Ultralytics' layout. Image 0 of each split has no label file."""
    for split in ("train", "val"):
        (folder / "labels" / split).mkdir(parents=True)
        for n in range(count):
            picture(folder / f"images/{split}/im{n}.jpg", (40, 20), n)
            if n:
                (folder / f"labels/{split}/im{n}.txt").write_text(f"{n % 3} 0.5 0.25 0.2 0.3\n" * n)
    file = folder / "data.yaml"
    names = "names:\n  0: no\n  1: 007\n  2: cat\n"
    file.write_text(f"path: ../datasets/gone\ntrain: images/train\nval: images/val\ntest:\n{names}")
    return file


def stored(folder, field):
    """The bytes of a field, by key."""
    return {each["__key__"]: each[field] for each in sp.open(folder).decode({field: "bytes"})}


def decoded(data):
    """A file's samples as `[N, channels]`, by soundfile."""
    file = io.BytesIO(data) if isinstance(data, bytes) else data
    return soundfile.read(file, dtype="float32", always_2d=True)[0]
