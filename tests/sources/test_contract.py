"""What every built-in source does alike. A new source needs one more function here."""

import json
import os
import pickle
import re
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardpipe as sp
from shardpipe.format.encode import encode_sample
from shardpipe.storage import locate
from shardpipe.writing import source
from shardpipe.writing.settings import Settings
from shardpipe.writing.stages import write_source
from tests.commands import run
from tests.corpora import contents, librispeech_archive, librispeech_tree, noise_samples
from tests.deepspeech_corpora import sdb, sound, write_csv
from tests.detection_corpora import coco_set, voc_set
from tests.helpers import plain
from tests.media_corpora import class_folders, common_voice, kaldi_folder, recording, yolo_set
from tests.project import ROOT
from tests.text_corpora import PAGES, RECORDS, jsonl, word_piece_tokenizer

pytestmark = pytest.mark.usefixtures("no_waiting_for_the_disk")


class Corpus(NamedTuple):
    """A source that fills several small shards."""

    command: list  # what follows `convert`, without OUT
    edit: Callable[[], object]  # changes its first shard, but no file's size or modification time
    spoil: Callable[[], object]  # makes one sample bad


def rewriting(files, change):
    def rewrite():
        for file in files:
            status = file.stat()
            file.write_bytes(change(file.read_bytes()))
            os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))

    return rewrite


def flipped(data, back=40):
    return data[:-back] + bytes([data[-back] ^ 1]) + data[1 - back :]


def other_vendor(flac):
    return flac.replace(b"libFLAC", b"oneFLAC")


def of_files(command, folder, pattern, change=flipped):
    files = sorted(folder.rglob(pattern))
    return Corpus(command, rewriting(files, change), rewriting(files[-1:], lambda _: b"damaged"))


def of_lines(command, file, old, new):
    edit = rewriting([file], lambda data: data.replace(old, new))
    return Corpus(command, edit, rewriting([file], lambda data: data + b"{broken\n"))


def tokens(folder):
    file = jsonl(folder / "in.jsonl", RECORDS)
    return of_lines(["tokens", file], file, b"1,", b"2,")


def dense_tokens(folder):
    file = jsonl(folder / "in.jsonl", [{"input_ids": [1, n] * 40} for n in range(200)])
    return of_lines(["tokens", file, "--dense"], file, b"1,", b"2,")


def binary_tokens(folder):
    files = [folder / f"{n}.bin" for n in range(6)]
    for file in files:
        np.arange(3000, dtype="<u2").tofile(file)
    return Corpus(["tokens", *files, "--dtype", "uint16"], rewriting(files, flipped), None)


def keyphrase(folder):
    pages = [{**PAGES[n % len(PAGES)], "url": f"page{n}"} for n in range(40)]
    word_piece_tokenizer(tokenizer := folder / "tokenizer.json")
    options = ["--tokenizer", tokenizer, "--model-class", "bert2joint"]
    file = jsonl(folder / "in.jsonl", pages)
    return of_lines(["keyphrase", file, *options], file, b"page", b"leaf")


def pickled(folder):
    def write(value=0, **more):
        arrays = {f"{n}.wav": np.full((100 + n, 16), n + value, np.float32) for n in range(12)}
        return pickle.dumps(arrays | more)

    (file := folder / "in.pkl").write_bytes(write())
    edit = rewriting([file], lambda _: write(1))
    return Corpus(["pickle", file], edit, rewriting([file], lambda _: write(bad=None)))


def segments(folder):
    corpus = pickled(folder)
    (folder / "pairs.json").write_text(json.dumps([[f"{n}.wav", 3] for n in range(12)][::-1]))
    options = ["--index", folder / "pairs.json", "--segment-size", 8]
    return corpus._replace(command=corpus.command + options)


def coco(folder):
    file, images, _ = coco_set(folder, count=16)
    return of_files(["coco", file, "--images", images], images, "*.jpg")


def voc(folder):
    voc_set(folder)
    return of_files(
        ["voc", folder / "VOCdevkit", "--splits", "trainval"], folder, "*.jpg"
    )._replace(spoil=rewriting(sorted(folder.rglob("*.jpg"))[:1], lambda _: b"damaged"))


def yolo(folder):
    return of_files(["yolo", yolo_set(folder, 12), "--splits", "val"], folder, "*.jpg")


def classes(folder):
    return of_files(["folder", class_folders(folder)], folder, "*.JPG")


def table(folder):
    return of_files(["table", common_voice(folder) / "validated.tsv"], folder, "*.mp3")


def parquet(folder):
    sounds = [recording(folder / "a.wav", seed=n).read_bytes() for n in range(6)]

    def write(sounds):
        rows = pa.table({"audio": [{"bytes": each, "path": None} for each in sounds]})
        options = {"compression": None, "use_dictionary": False, "write_statistics": False}
        pq.write_table(rows, written := pa.BufferOutputStream(), row_group_size=1, **options)
        return written.getvalue().to_pybytes()

    (file := folder / "in.parquet").write_bytes(write(sounds))
    edit = rewriting([file], lambda _: write(map(flipped, sounds)))
    return Corpus(["table", file], edit, rewriting([file], lambda _: write([*sounds, b"damaged"])))


def kaldi(folder):
    data, _ = kaldi_folder(folder)
    edit = rewriting(list(folder.rglob("*.wav")), lambda wav: wav[:44] + wav[:43:-1])
    return Corpus(
        ["kaldi", data], edit, rewriting([data / "text"], lambda text: text + b"no one\n")
    )


def kaldi_commands(folder):
    corpus = kaldi(folder)
    lines = [f"call{n} cat audio/call{n}.wav |\n" for n in range(2)]
    (folder / "data/train/wav.scp").write_text("".join(lines))
    return corpus._replace(command=[*corpus.command, "--trust-commands"])


def librispeech(folder):
    librispeech_tree(folder)
    return of_files(["librispeech", folder], folder, "*.flac", other_vendor)


def archive(folder):
    tree, file = librispeech(folder / "tree"), folder / "dev-clean.tar.gz"

    def packed(change):
        return lambda: (change(), librispeech_archive(folder / "tree", "dev-clean", file))

    packed(int)()
    return Corpus(["librispeech", file], packed(tree.edit), packed(tree.spoil))


def deepspeech(folder):
    write_csv(folder / "in.csv", {f"{n}.wav": sound(3000 - 90 * n) for n in range(6)}, ["a"] * 6)
    return of_files(["deepspeech", folder / "in.csv"], folder, "*.wav")


def sample_database(folder):
    sounds = [sound(2500 + 70 * n) for n in range(6)]
    (file := folder / "in.sdb").write_bytes(sdb(sounds, ["b"] * 6))
    edit = rewriting([file], lambda _: sdb(list(map(flipped, sounds)), ["b"] * 6))
    spoil = rewriting([file], lambda _: sdb([*sounds, b"damaged"], ["b"] * 7))
    return Corpus(["deepspeech", file], edit, spoil)


def shards(folder):
    def write(seed):
        sp.write(noise_samples(8, seed, 3000), folder / "data", overwrite=True)

    write(0)
    spoil = rewriting(list(folder.rglob("*.tar")), lambda data: flipped(data, len(data) - 2000))
    return Corpus(["shards", folder / "data"], lambda: write(1), spoil)


def add_setting(sample):
    return sample | {"setting": Path("setting").read_text()}


def transform(folder):
    corpus, setting = shards(folder), Path("setting")
    setting.write_text("old")
    command = [*corpus.command, "--transform", f"{__name__}:add_setting"]
    return Corpus(command, lambda: setting.write_text("new"), corpus.spoil)


SOURCES = [
    *(tokens, dense_tokens, binary_tokens, keyphrase, pickled, segments, coco, voc, yolo, classes),
    *(table, parquet, kaldi, kaldi_commands, librispeech, archive, deepspeech, sample_database),
    *(shards, transform),
]


def sources(*, but=()):
    return pytest.mark.parametrize("corpus", [s for s in SOURCES if s not in but], indirect=True)


@pytest.fixture
def corpus(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    return request.param(tmp_path / "in")


@pytest.fixture
def convert(corpus):
    def convert(out, *options, status=0):
        shared = "--shard-size", "8kB", "--workers", 1
        return run("convert", *corpus.command, out, *shared, *options, status=status)[1]

    return convert


def samples(out):
    (manifest,) = Path(out).rglob("shardpipe.json")
    data = sp.open(manifest.parent)
    data = data.decode({"audio": "bytes"}) if "audio" in data[0] else data
    return [repr(plain(sample | {"__index__": 0})) for sample in data]


@pytest.mark.slow
@sources()
def test_any_workers_and_parts_give_the_same_bytes_even_from_a_copy(corpus, convert, tmp_path):
    convert("whole")
    convert("two", "--workers", 2)
    assert "this part is done" in convert("parts", "--part", "1/2")
    if corpus.command[0] != "kaldi":  # whose lists may name files anywhere
        shutil.copytree("in", "copy")
        corpus.command[:] = [str(each).replace(f"{tmp_path}/in", "copy") for each in corpus.command]
    assert "written in" in convert("parts", "--part", "0/2")

    assert contents("parts") == contents("two") == contents("whole")


@pytest.mark.slow
@sources()
def test_a_rerun_adds_nothing_and_other_samples_need_overwrite_or_append(corpus, convert):
    convert("out")
    before, old = contents("out"), samples("out")
    assert "already there" in convert("out")
    convert("grown", "--append")

    corpus.edit()
    assert "--overwrite" in convert("out", status=1)
    assert contents("out") == before
    convert("out", "--overwrite")
    assert (new := samples("out")) != old

    assert "samples appended" in convert("grown", "--append")
    assert "already there" in convert("grown", "--append")
    assert samples("grown") == old + new


@sources()
def test_a_rerun_keeps_a_shard_only_if_it_would_write_the_same(corpus, convert):
    convert("out", "--part", "0/2")
    is_traceable = not {"--transform", "--trust-commands"} & set(corpus.command)
    assert ("shards kept" in convert("out", "--part", "0/2")) == is_traceable

    corpus.edit()
    assert "written again" in convert("out")
    convert("fresh")
    assert contents("out") == contents("fresh")


@sources(but=[binary_tokens])  # which has no faults of single samples
def test_a_bad_sample_is_an_error_unless_max_errors_allows_it(corpus, convert):
    corpus.spoil()
    assert "pass --max-errors N" in convert("out", status=1)
    assert not list(Path("out").rglob("shardpipe.json"))

    messages = convert("out", "--max-errors", 1)
    assert messages.count("Skipped: ") == 1 and "bad samples skipped: 1" in messages


@pytest.mark.slow
@sources(but=[segments])
def test_shuffle_stores_the_same_samples_in_the_order_of_its_seed(convert):
    convert("ordered")
    convert("first", "--shuffle", 0)
    convert("other", "--shuffle", 1)
    convert("large", "--shuffle", 0, "--shard-size", "1MB", "--workers", 2)

    ordered, first = samples("ordered"), samples("first")
    assert sorted(first) == sorted(ordered) and ordered != first != samples("other")
    assert first == samples("large")


@pytest.mark.parametrize("corpus", [segments], indirect=True)
def test_segments_cannot_be_shuffled(convert):
    assert "Leave out --shuffle" in convert("out", "--shuffle", 0, status=2)


@pytest.mark.parametrize(
    ("corpus", "option"), [(coco, "--images"), (table, "--root")], indirect=["corpus"]
)
def test_a_rerun_notices_another_folder_of_files_that_look_alike(corpus, convert, option):
    shutil.copytree("in", "old")
    corpus.edit()
    convert("out", "--part", "0/2", option, "old/val2017" if option == "--images" else "old/clips")
    convert("out")
    convert("fresh")
    assert contents("out") == contents("fresh")


@pytest.mark.parametrize("corpus", [tokens, deepspeech], indirect=True)
def test_swapped_source_and_out_are_pointed_out(corpus):
    kind, file = corpus.command
    message = run("convert", kind, "out", file, status=1)[1]
    assert f"{file} is a file" in message and "OUT last" in message


@pytest.mark.parametrize("corpus", [shards], indirect=True)
def test_a_transform_for_another_kind_of_data_is_named(convert):
    message = convert("out", "--transform", "shardpipe.speech:MFCC", status=1)
    assert "MFCC needs an 'audio'" in message and "]. To skip" in message


@pytest.mark.parametrize("corpus", [transform], indirect=True)
def test_parts_between_which_a_transform_s_file_changed_do_not_join(corpus, convert):
    convert("out", "--part", "0/2")
    corpus.edit()
    assert "from another source or other options" in convert("out", "--part", "1/2")
    assert "written in" in convert("out", "--part", "0/2")


@pytest.mark.parametrize("corpus", [transform], indirect=True)
def test_a_transform_is_refused_in_a_background_thread(convert):
    with ThreadPoolExecutor() as pool:
        assert "main thread" in pool.submit(convert, "out", status=2).result()


def test_the_manual_s_source_converts(tmp_path):
    names = {**vars(source), "encode_sample": encode_sample}
    exec(
        re.search(r"def notes_source.*?(?=```)", (ROOT / "docs/architecture.md").read_text(), re.S)[
            0
        ],
        names,
    )
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a").write_text("é")
    write_source(
        names["notes_source"](locate(tmp_path / "in")), locate(tmp_path / "out"), Settings()
    )
    assert [each["text"] for each in sp.open(tmp_path / "out")] == ["é"]
