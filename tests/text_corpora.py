"""Tiny tokenizers, token records and keyphrase pages."""

import itertools
import json

import tokenizers

import shardpipe as sp

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "the", "cat", "sat", "##s"]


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

CLASSES = ["bert2span", "bert2tag", "bert2chunk", "bert2rank", "bert2joint"]
VOCABULARY = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "deep", "net", "##s", "learn", "a", "Deep"]
PAGES = [
    {
        "url": "http://a.example/1",
        "text": "Deep nets learn deep",
        "KeyPhrases": [["deep", "nets"], ["Deep"]],
    },
    {"url": "http://a.example/2", "text": "a net", "KeyPhrases": [["net."]]},
]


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


def word_piece_tokenizer(file, vocabulary=VOCABULARY):
    ids = {token: number for number, token in enumerate(vocabulary)}
    made = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
    made.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=False)
    made.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    made.save(str(file))
    return file


def keyphrase_converter(run_cli, folder, tiny):
    """A function from records or a file to the dataset and the summary, or to the error."""
    numbers = itertools.count()

    def run(records, model_class, *options, name="in.json", tokenizer=tiny, status=0):
        file = jsonl(folder / name, records) if isinstance(records, list) else records
        out = folder / f"out{next(numbers)}"
        chosen = ("--tokenizer", tokenizer, "--model-class", model_class, "--workers", 1)
        said = run_cli("convert", "keyphrase", file, out, *chosen, *options, status=status)
        said = " ".join(said.split())
        return said if status else (sp.open(out), said)

    return run
