"""Text, ids, a tokenizer and a very small language model."""

import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import transformers

from tests.text_corpora import WORDS, tiny_tokenizer


def prepare(folder):
    tiny_tokenizer(folder / "tokenizer.json")
    (folder / "train.jsonl.gz").write_bytes(
        gzip.compress(b'{"text": "the cat"}\n{"text": "sat"}\n')
    )
    pq.write_table(pa.table({"input_ids": [[4, 5], [6]]}), folder / "ids.parquet")
    config = transformers.GPT2Config(vocab_size=len(WORDS), n_embd=8, n_layer=1, n_head=1)
    return {"model": transformers.GPT2LMHeadModel(config)}
