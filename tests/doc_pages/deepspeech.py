"""A labelled CSV and SDB, a CSV of noise, and the English alphabet."""

import string

from tests.deepspeech_corpora import sdb, sound, write_csv

TEXTS = ["a bird", "doesn't sing", "in the quiet", "winter garden"] * 6


def prepare(folder):
    clips = {f"clips/{number}.wav": sound(16000 + 500 * number) for number in range(len(TEXTS))}
    write_csv(folder / "train.csv", clips, TEXTS)
    more = [sound(9000 + 300 * number, rate=8000) for number in range(8)]
    (folder / "more.sdb").write_bytes(sdb(more, TEXTS))
    write_csv(folder / "noise.csv", {f"noise/{n}.wav": sound(12000 + n) for n in range(4)})
    (folder / "alphabet.txt").write_text("\n".join(f" {string.ascii_lowercase}'") + "\n")
