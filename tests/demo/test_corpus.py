"""The corpus that `shardpipe demo` makes up."""

import pytest

import shardpipe as sp
from shardpipe.demo.made_up import ALPHABET, make_tones


@pytest.mark.slow
def test_the_corpus_converts_whole_and_uses_every_letter_of_the_alphabet(tmp_path, run_cli):
    make_tones(tmp_path / "tones")
    run_cli("convert", "librispeech", tmp_path / "tones", tmp_path / "shards", "--workers", 1)
    texts = [each["text"] for each in sp.open(tmp_path / "shards/train").select_fields(["text"])]

    assert len(texts) == len(list(tmp_path.rglob("*.flac"))) > 0
    assert set("".join(texts)) == set(ALPHABET)
