"""What every kind of source must do alike on the command line."""

import json
import pickle

import numpy as np
import pytest

import shardpipe as sp
from tests.corpora import contents
from tests.deepspeech_corpora import sdb, sound, write_csv
from tests.detection_corpora import coco_set, voc_set
from tests.helpers import plain
from tests.media_corpora import class_folders, common_voice, kaldi_folder, yolo_set
from tests.text_corpora import PAGES, RECORDS, jsonl, word_piece_tokenizer

KINDS = [
    "tokens",
    "pickle",
    "keyphrase",
    "coco",
    "voc",
    "deepspeech",
    "table",
    "kaldi",
    "folder",
    "yolo",
]


def arguments_for(kind, folder):
    """Write a source that fills several small shards; return its paths and its options."""
    if kind == "tokens":
        return [jsonl(folder / "in.jsonl", RECORDS)], []
    if kind == "pickle":
        arrays = {f"{n}.wav": np.full((100 + n, 16), n, np.float32) for n in range(12)}
        (folder / "in.pkl").write_bytes(pickle.dumps(arrays))
        (folder / "pairs.json").write_text(json.dumps([[name, 3] for name in arrays][::-1]))
        return [folder / "in.pkl"], ["--index", folder / "pairs.json", "--segment-size", 8]
    if kind == "keyphrase":
        pages = [{**PAGES[n % len(PAGES)], "url": f"page{n}"} for n in range(40)]
        word_piece_tokenizer(folder / "tokenizer.json")
        options = ["--tokenizer", folder / "tokenizer.json", "--model-class", "bert2joint"]
        return [jsonl(folder / "in.jsonl", pages)], options
    if kind == "coco":
        file, images, _ = coco_set(folder, count=16)
        return [file], ["--images", images]
    if kind == "voc":
        voc_set(folder)
        return [folder / "VOCdevkit"], []
    if kind == "table":
        return [common_voice(folder / "en") / "validated.tsv"], []
    if kind == "kaldi":
        return [kaldi_folder(folder)[0]], []
    if kind == "folder":
        return [class_folders(folder / "in")], []
    if kind == "yolo":
        return [yolo_set(folder / "in", 12)], []
    write_csv(folder / "in.csv", {f"{n}.wav": sound(3000 - 90 * n) for n in range(6)}, ["a"] * 6)
    (folder / "in.sdb").write_bytes(sdb([sound(2500 + 70 * n) for n in range(6)], ["b"] * 6))
    return [folder / "in.csv", folder / "in.sdb"], []


def tree(folder):
    return {
        each.parent.relative_to(folder): contents(each.parent) for each in folder.rglob("*.tar")
    }


@pytest.mark.parametrize("kind", KINDS)
def test_parts_in_any_order_give_the_bytes_of_one_run(tmp_path, run_cli, kind):
    paths, options = arguments_for(kind, tmp_path)
    command, options = ["convert", kind, *paths], [*options, "--shard-size", "8kB", "--workers", 1]
    run_cli(*command, tmp_path / "whole", *options)
    for part in (2, 0):
        assert "this part is done" in run_cli(
            *command, tmp_path / "parts", *options, "--part", f"{part}/3"
        )
    run_cli(*command, tmp_path / "parts", *options, "--part", "1/3")

    assert list((tmp_path / "whole").rglob("shard-000002.tar"))
    assert tree(tmp_path / "parts") == tree(tmp_path / "whole")


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("voc", "kaldi", "folder")])
def test_swapped_source_and_out_are_pointed_out(tmp_path, run_cli, kind):
    paths, options = arguments_for(kind, tmp_path)

    message = run_cli("convert", kind, tmp_path / "out", paths[0], *options, status=1)
    assert f"{paths[0]} is a file" in message and "OUT last" in message


@pytest.mark.parametrize("kind", KINDS)
def test_shuffle_stores_the_same_samples_in_the_order_of_its_seed(tmp_path, run_cli, kind):
    paths, options = arguments_for(kind, tmp_path)
    command = ["convert", kind, *paths]
    if kind == "pickle":
        assert "Leave out --shuffle" in run_cli(
            *command, tmp_path / "no", *options, "--shuffle", 0, status=2
        )
        options = []

    def samples(name, *more):
        run_cli(*command, tmp_path / name, *options, "--workers", 1, *more)
        found = sorted((tmp_path / name).rglob("shardpipe.json"))
        return [repr(plain(s | {"__index__": 0})) for each in found for s in sp.open(each.parent)]

    ordered, first = samples("ordered"), samples("first", "--shuffle", 0)
    assert sorted(first) == sorted(ordered) and ordered != first != samples("other", "--shuffle", 1)
    assert first == samples("small", "--shuffle", 0, "--shard-size", "8kB", "--workers", 2)


def test_a_transform_for_another_kind_of_data_is_named(tmp_path, run_cli):
    run_cli("convert", "tokens", jsonl(tmp_path / "in.jsonl", RECORDS), tmp_path / "ids")
    command = ["convert", "shards", tmp_path / "ids", tmp_path / "out", "--workers", 1]

    message = run_cli(*command, "--transform", "shardpipe.speech:MFCC", status=1)
    assert "MFCC needs an 'audio'" in message and "]. To skip" in message
