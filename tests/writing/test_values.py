"""New values arrive as they were given, and the index follows them."""

import numpy as np
import pyarrow as pa
import pytest

import shardpipe as sp
from tests.detection_corpora import coco_set
from tests.growth_corpora import clips
from tests.text_corpora import jsonl


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([{"new": 1}, {"new": [1, 2]}], "some of the new 'new' are single values"),
        ([{"new": 1}, {"new": "a"}], "'new'"),
        ([{"short": [70_000]}], "70000 is beyond the field's int16"),
        ([{"half": [1e6]}], "is beyond the field's float16"),
        ([{"tag": ["a", "b"]}], "'tag' is an index column"),
        ([{"n": "1"}, {"n": "many"}], "such as 'many'"),
    ],
)
def test_values_that_would_be_altered_are_refused(tmp_path, values, cause):
    sample = {"short": np.ones(1, np.int16), "half": np.ones(1, np.float16), "tag": "a", "n": 1}
    sp.write([sample] * 2, tmp_path, columns="tag")
    with pytest.raises(sp.ShardpipeError, match=cause):
        sp.update(tmp_path, [{"__key__": n, **each} for n, each in enumerate(values)])
    assert sp.open(tmp_path).version == 1


def test_the_index_follows_new_boxes(tmp_path, run_cli):
    corpus = coco_set(tmp_path / "coco")
    run_cli("convert", "coco", corpus.annotations, tmp_path / "out", "--images", corpus.images)
    key = sp.open(tmp_path / "out")[0]["__key__"]
    new = {"boxes": np.ones((77, 4), np.float32), "width": 5}
    data = sp.update(tmp_path / "out", [{"__key__": key, **new}])
    assert data.index["num_boxes"][0].as_py() == len(data[0]["boxes"]) == 77
    assert data.index["width"][0].as_py() == data[0]["width"] == 5


def test_objects_in_json_lines_keep_their_own_keys(tmp_path):
    clips(tmp_path / "data", range(2))
    rows = [{"Key": "k0", "facts": {"a": 1}}, {"Key": "k1", "facts": {"b": None}}]
    data = sp.update(tmp_path / "data", jsonl(tmp_path / "a.jsonl", rows))
    assert [each["facts"] for each in data] == [{"a": 1}, {"b": None}]


def test_a_csv_takes_the_names_and_types_of_the_fields(tmp_path):
    data = clips(tmp_path / "data", range(2), columns="score")
    (file := tmp_path / "a.csv").write_text(",key,Text\n0,k0,1.50\n1,k1,2\n")
    for new in (data.join(file), sp.update(tmp_path / "data", file)):
        assert [each["text"] for each in new] == ["1.50", "2"] and new[0].keys() == data[0].keys()
    file.write_text("score,word\n0.0,none\n0.50,half\n")
    assert [each["word"] for each in data.join(file, on="score")] == ["none", "half"]


def test_a_join_may_replace_every_field(tmp_path):
    data = sp.write([{"text": "a"}], tmp_path).join(pa.table({"key": ["0"], "text": ["b"]}))
    assert [b["text"] for b in sp.Stream(data, batch_size=1, shuffle=True)] == [["b"]]


def test_an_append_may_bring_a_long_text_that_an_update_added(tmp_path):
    sp.write([{"n": 0}], tmp_path)
    sp.update(tmp_path, [{"__key__": "0", "story": "a" * 2000}])
    data = sp.write([{"n": 1, "story": "b"}], tmp_path, append=True)
    assert [each["story"][0] for each in data] == ["a", "b"]
