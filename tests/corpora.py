"""Small corpora for tests, in the layouts that `shardpipe convert` reads."""

import itertools
import random
import tarfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

WORDS = ["A", "BIRD", "DOESN'T", "SING", "IN", "THE", "QUIET", "WINTER", "GARDEN"]


class Utterance(NamedTuple):
    key: str
    subset: str
    text: str
    frames: int
    flac: Path
    transcript: Path


def librispeech_tree(
    folder,
    subsets=("dev-clean",),
    *,
    speakers=2,
    chapters=2,
    utterances=3,
    seconds=(0.1, 0.4),
    seed=0,
):
    """Write noise and transcripts to `folder`/LibriSpeech; return the utterances by sorted key.

    Speakers count from 9, so that their order as text differs from their order as numbers.
    """
    choices, noise, made = random.Random(seed), np.random.default_rng(seed), {}
    speaker_ids = itertools.count(9)
    for subset, _ in itertools.product(subsets, range(speakers)):
        speaker = next(speaker_ids)
        for chapter in range(100, 100 + chapters):
            home = Path(folder, "LibriSpeech", subset, str(speaker), str(chapter))
            home.mkdir(parents=True)
            transcript, lines = home / f"{speaker}-{chapter}.trans.txt", []
            for number in range(utterances):
                key = f"{speaker}-{chapter}-{number:04d}"
                text = " ".join(choices.choices(WORDS, k=choices.randint(1, 4)))
                frames, flac = round(choices.uniform(*seconds) * 16000), home / f"{key}.flac"
                soundfile.write(flac, noise.integers(-3000, 3000, frames, np.int16), 16000)
                lines.append(f"{key} {text}\n")
                made[key] = Utterance(key, subset, text, frames, flac, transcript)
            transcript.write_text("".join(lines))
    return dict(sorted(made.items()))


def librispeech_archive(folder, subset, target):
    """Pack one subset of `folder`/LibriSpeech like an official archive, in a scrambled order."""
    paths = sorted(Path(folder, "LibriSpeech", subset).rglob("*"))
    random.Random(0).shuffle(paths)
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(target, "w:gz", compresslevel=1) as tar:
        for path in paths:
            tar.add(path, path.relative_to(folder), recursive=False)
    return Path(target)


def contents(folder):
    """Every file below a folder, by relative name, for comparing datasets byte by byte."""
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def noise_samples(count, seed=0, size=20_000):
    """Samples that share no bytes: a large `noise`, a small `tag` and a `number`."""
    generator = np.random.default_rng(seed)
    for number in range(count):
        noise, tag = (generator.integers(0, 256, each, np.uint8) for each in (size, 8))
        yield {"__key__": f"s{number}", "noise": noise, "tag": tag, "number": number}
