"""A small corpus in LibriSpeech's layout, in which each character is spoken as its own tone."""

import itertools
import random
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.files import audio
from shardpipe.storage import locate

ALPHABET = " 'ABCDEFGHIJKLMNOPQRSTUVWXYZ"

_RATE = 16_000
_SPEAKERS, _CHAPTERS, _UTTERANCES = 8, 2, 16
_WORDS = "THE QUICK BROWN FOX JUMPS OVER A LAZY DOG WHO DOESN'T PACK MY BOX WITH FIVE DOZEN JUGS"


def make_corpus(folder: Path) -> None:
    """Write the subset `train` into the folder; the same one every time."""
    choices, noise = random.Random(0), np.random.default_rng(0)
    for speaker, chapter in itertools.product(range(1, _SPEAKERS + 1), range(1, _CHAPTERS + 1)):
        home = locate(folder) / f"train/{speaker}/{chapter}"
        lines = []
        for number in range(_UTTERANCES):
            key = f"{speaker}-{chapter}-{number:04d}"
            text = " ".join(choices.choices(_WORDS.split(), k=choices.randint(3, 6)))
            sound = _speak(text, seconds_per_letter=0.05 + 0.004 * speaker)
            sound += noise.normal(0, 0.01, len(sound))
            (home / f"{key}.flac").write(audio.encode(sound, _RATE, "flac"))
            lines.append(f"{key} {text}\n")
        (home / f"{speaker}-{chapter}.trans.txt").write("".join(lines).encode())


def _speak(text: str, seconds_per_letter: float) -> NDArray[np.float64]:
    pitches = np.geomspace(400, 6000, len(ALPHABET))[[ALPHABET.index(each) for each in text]]
    time = np.arange(round(seconds_per_letter * _RATE)) / _RATE
    tones: NDArray[np.float64] = np.sin(2 * np.pi * np.outer(pitches, time))
    return (0.3 * np.hanning(len(time)) * tones).reshape(-1)
