"""`convert tokens`, and batches for Hugging Face models."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import torch

import shardpipe as sp
from tests.corpora import contents
from tests.helpers import plain

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "the", "cat", "sat", "##s"]


def tiny_tokenizer(file, words=WORDS):
    vocabulary = {word: number for number, word in enumerate(words)}
    made = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    made.enable_truncation(3)  # as some saved tokenizers have; it must not cost any token
    made.save(str(file))
    return file


def jsonl(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


RECORDS = [
    {
        "id": f"doc.{n}",
        "input_ids": [70_000 if n == 39 else n] * (n % 5),  # only the last shard needs 32 bits
        "labels": [-100, n][: n % 3],
        "weights": [0.5, 1][: n % 3],
        "topic": "é",
        "year": 1990 + n,
        "spans": [[0, n]],
    }
    for n in range(40)
]


def write_as(kind, folder):
    table, file = pa.Table.from_pylist(RECORDS), folder / f"in.{kind}"
    text = jsonl(folder / "clean.txt", RECORDS).read_text()
    if kind == "jsonl.gz":
        file.write_bytes(gzip.compress(text.encode()))
    elif kind == "parquet":
        pq.write_table(table, file, row_group_size=7)
    elif kind in ("arrow", "feather"):
        with (pa.ipc.new_stream if kind == "arrow" else pa.ipc.new_file)(
            file, table.schema
        ) as writer:
            writer.write_table(table, 9)
    else:
        ending = {"jsonl": "\n", "JSONL": "\r\n \r\n", "json": "\r"}[kind]
        file.write_text("\ufeff" + text.replace("\n", ending).rstrip(), newline="")
    return file


@pytest.mark.parametrize(
    "kind", ["jsonl", "JSONL", "json", "jsonl.gz", "parquet", "arrow", "feather"]
)
def test_every_container_gives_the_records(tmp_path, run_cli, kind):
    run_cli(
        "convert",
        "tokens",
        write_as(kind, tmp_path),
        tmp_path / "out",
        "--shard-size",
        "40kB",
        "--workers",
        1,
    )
    data = sp.open(tmp_path / "out")

    types = {"input_ids": torch.int64, "labels": torch.int64, "weights": torch.float32}
    expected = [
        {
            "__key__": r["id"],
            "__index__": n,
            **r,
            **{f: torch.tensor(r[f], dtype=t) for f, t in types.items()},
        }
        for n, r in enumerate(RECORDS)
    ]
    assert plain(list(data)) == plain(expected)
    assert data.index["length"].to_pylist() == [len(record["input_ids"]) for record in RECORDS]


def test_types_are_compact_and_the_same_in_all_shards_for_any_workers(tmp_path, run_cli):
    import datasets

    source = jsonl(tmp_path / "in.jsonl", RECORDS)
    for workers in (1, 3):
        run_cli(
            "convert",
            "tokens",
            source,
            tmp_path / str(workers),
            "--shard-size",
            "30kB",
            "--workers",
            workers,
        )
    fields = json.loads((tmp_path / "1" / "shardpipe.json").read_text())["fields"]
    shards = sorted(map(str, (tmp_path / "1").glob("*.tar")))

    assert contents(tmp_path / "1") == contents(tmp_path / "3") and len(shards) > 3
    assert [fields[name]["stored"] for name in ("input_ids", "labels")] == ["int32", "int8"]
    rows = datasets.load_dataset(
        "webdataset",
        data_files=shards,
        split="train",
        streaming=True,
        cache_dir=str(tmp_path / "hf"),
    )
    assert [list(row["input_ids.npy"]) for row in rows] == [r["input_ids"] for r in RECORDS]


@pytest.mark.parametrize(
    ("records", "options", "expected"),
    [
        ([{"text": "the cats sat"}, {"text": "dog"}], [], [[1, 4, 5, 7, 6, 2], [1, 0, 2, 3, 3, 3]]),
        ([{"body": "cat"}, {"body": ""}], ["--text-field", "body"], [[1, 5, 2], [1, 2, 3]]),
        ([{"tokens": ["cat", "##s"]}, {"tokens": []}], [], [[5, 7], [3, 3]]),
        ([{"input_ids": [4, 5]}, {"input_ids": [6]}], ["--pad-id", 300], [[4, 5], [6, 300]]),
    ],
)
def test_a_tokenizer_gives_ids_and_the_padding(tmp_path, run_cli, records, options, expected):
    tiny_tokenizer(tmp_path / "tokenizer.json")
    source = jsonl(tmp_path / "in.jsonl", records)
    run_cli("convert", "tokens", source, tmp_path / "out", "--tokenizer", tmp_path, *options)
    data = sp.open(tmp_path / "out")
    (batch,) = sp.Stream(data, batch_size=2)

    assert batch["input_ids"].tolist() == expected and batch["__key__"] == ["0", "1"]
    assert data.info["tokenizer"]["pad_id"] == 3 and str(tmp_path) not in json.dumps(data.info)


def test_only_datasets_with_one_vocabulary_are_read_together(tmp_path, run_cli):
    source = jsonl(tmp_path / "in.jsonl", [{"text": "cat"}])
    for name, words in (("a", WORDS), ("b", WORDS), ("c", WORDS[::-1])):
        tokenizer = tiny_tokenizer(tmp_path / f"{name}.json", words)
        run_cli("convert", "tokens", source, tmp_path / name, "--tokenizer", tokenizer)

    assert len(sp.open(f"{tmp_path}/{{a,b}}")) == 2
    with pytest.raises(sp.ShardpipeError, match="different tokenizers"):
        sp.open(f"{tmp_path}/{{a,c}}")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"input_ids": [1,', "not JSON"),
        (b"[1, 2]", "holds a list"),
        (b'{"input_ids": [1], "tag": "\xe9"}', "not UTF-8"),
        (b'{"input_ids": [1]}', "lacks the field 'tag'"),
        (b'{"input_ids": [1], "tag": "a", "more": 1}', "has the field 'more'"),
        (b'{"input_ids": [1.5], "tag": "a"}', "no list of whole numbers"),
        (b'{"input_ids": [1, [2]], "tag": "a"}', "no list of whole numbers"),
        (b'{"input_ids": null, "tag": "a"}', "no list of whole numbers"),
        (b'{"input_ids": [8], "tag": "a"}', "id 8 is outside the vocabulary"),
        (b'{"input_ids": [-1], "tag": "a"}', "id -1 is outside the vocabulary"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_or_skipped(tmp_path, run_cli, line, cause):
    good, source = b'{"input_ids": [4], "tag": "a"}\n', tmp_path / "in.jsonl"
    source.write_bytes(good + b"\n" + line + b"\n" + good)
    command = [
        "convert",
        "tokens",
        source,
        tmp_path / "out",
        "--tokenizer",
        tiny_tokenizer(tmp_path / "t.json"),
    ]

    message = run_cli(*command, status=1)
    assert f"{source}, line 3" in message and cause in message
    assert not (tmp_path / "out" / "shardpipe.json").exists()
    assert cause in run_cli(*command, "--max-errors", 1)
    assert sp.open(tmp_path / "out").index["key"].to_pylist() == ["0", "2"]


@pytest.mark.parametrize("kind", ["jsonl.gz", "parquet", "arrow", "feather"])
def test_a_cut_file_is_an_error(tmp_path, run_cli, kind):
    file = write_as(kind, tmp_path)
    file.write_bytes(file.read_bytes()[:-41])

    assert f"{file} is cut" in run_cli("convert", "tokens", file, tmp_path / "out", status=1)


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        ([], [], "holds no records"),
        ([{"text": "cat"}], [], "Pass --tokenizer"),
        ([{"content": "cat"}], [], "--text-field"),
        ([{"tokens": ["dog"]}], ["--tokenizer", "t.json"], "line 1: the token 'dog' is outside"),
        ([{"text": "cat"}], ["--tokenizer", "in.jsonl"], "Cannot load the tokenizer"),
    ],
)
def test_a_source_that_cannot_give_ids_says_why(
    tmp_path, monkeypatch, run_cli, records, options, message
):
    monkeypatch.chdir(tmp_path)
    tiny_tokenizer(tmp_path / "t.json")
    source = jsonl(tmp_path / "in.jsonl", records)

    assert message in run_cli("convert", "tokens", source, "out", *options, status=1)


@pytest.mark.parametrize(
    ("extra", "labels"),
    [
        ([{}, {}], [[5, 0], [7, -100]]),
        ([{"labels": [1, 2]}, {"labels": [3]}], [[1, 2], [3, -100]]),
        ([{"label": 1}, {"label": 0}], [1, 0]),
    ],
)
def test_model_inputs_are_what_models_take(tmp_path, run_cli, extra, labels):
    records = [
        {"input_ids": ids, "note": "x", **more}
        for ids, more in zip([[5, 0], [7]], extra, strict=True)
    ]
    run_cli("convert", "tokens", jsonl(tmp_path / "in.jsonl", records), tmp_path / "out")
    (batch,) = sp.Stream(sp.open(tmp_path / "out"), batch_size=2, collate_fn=sp.text.ModelInputs())

    expected = {"input_ids": [[5, 0], [7, 0]], "attention_mask": [[1, 1], [1, 0]], "labels": labels}
    assert plain(batch) == plain({name: torch.tensor(value) for name, value in expected.items()})


def test_a_real_model_learns_from_the_batches(tmp_path, run_cli):
    import transformers

    name = "distilbert/distilgpt2"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        reference = transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    texts = [f"Shard {n} holds {'many ' * n}samples." for n in range(4)]
    source = jsonl(tmp_path / "in.jsonl", [{"text": text} for text in texts])
    run_cli("convert", "tokens", source, tmp_path / "out", "--tokenizer", name)
    data = sp.open(tmp_path / "out")
    assert [sample["input_ids"].tolist() for sample in data] == reference(texts)["input_ids"]
    assert data.info["pad_id"] == reference.eos_token_id

    stream = sp.Stream(data, batch_size=4, shuffle=True, collate_fn=sp.text.ModelInputs())
    optimizer, losses = torch.optim.SGD(model.parameters(), 2e-4), []
    for _, batch in zip(range(4), sp.Loader(stream, num_workers=1).forever(), strict=False):
        loss = model(**batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert np.all(np.diff(losses) < 0)
