"""Two web pages, a tokenizer, and a model that ranks every phrase alike."""

import torch

from tests.text_corpora import PAGES, jsonl, word_piece_tokenizer


def prepare(folder):
    word_piece_tokenizer(folder / "tokenizer.json")
    jsonl(folder / "OpenKPTrain.jsonl", PAGES)
    jsonl(folder / "OpenKPDev.jsonl", PAGES)
    return {
        "train_step": lambda *_: None,
        "score": lambda *inputs: torch.zeros(inputs[3].shape[:2]),
    }
