"""Alphabets and their files."""

import pytest

import shardpipe as sp
from shardpipe import speech


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_alphabet_files(tmp_path, ending):
    file = tmp_path / "alphabet.txt"
    file.write_text(ending.join(["\ufeff# comment", " ", "", "я", "\\#"]), newline="")
    alphabet = speech.Alphabet.from_file(file)
    assert (alphabet.encode("# я"), len(alphabet), alphabet.decode([1, 3, 0])) == (
        [2, 0, 1],
        3,
        "я ",
    )

    for lines, message in (
        (["a", "b "], "line 2: 'b ' is 2 char"),
        (["a", "", "a"], "line 3.*line 1"),
        (["#"], "no symbols"),
    ):
        file.write_text(ending.join(lines), newline="")
        with pytest.raises(sp.ShardpipeError, match=message):
            speech.Alphabet.from_file(file)


def test_the_stock_alphabet_and_bytes_mode(shared):
    assert speech.Alphabet.from_file(shared / "deepspeech/data/alphabet.txt") == speech.Alphabet()
    raw = speech.Alphabet(utf8=True)
    assert (len(raw), raw.encode("aя"), raw.decode([96, 208, 142, 255])) == (
        255,
        [96, 208, 142],
        "aя",
    )


def test_a_path_is_no_alphabet(tmp_path):
    with pytest.raises(sp.ShardpipeError, match="from_file"):
        speech.Alphabet(tmp_path / "alphabet.txt")


def test_spaces_around_a_symbol_are_named_as_the_cause(tmp_path):
    (tmp_path / "alphabet.txt").write_text("a\nb \n")

    with pytest.raises(sp.ShardpipeError, match=r"line 2: .* no spaces around it"):
        speech.Alphabet.from_file(tmp_path / "alphabet.txt")
