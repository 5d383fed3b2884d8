"""What each model class learns from, and how that is stored."""

import json
import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardpipe import codecs
from shardpipe.codecs.field import member_for
from shardpipe.codecs.files import npy
from shardpipe.format.manifest import Field
from shardpipe.format.record import Record
from shardpipe.sources.keyphrase.document import Document, DroppedError, Span
from shardpipe.sources.keyphrase.kp20k import stem
from shardpipe.sources.keyphrase.wordpieces import WordPieces
from shardpipe.sources.tokenizer import Tokenizer

OUTSIDE, BEGIN, INSIDE, END, SINGLE = range(5)

#: Lists by field name. `mention_ids` and `chunk_labels` go through the n-grams by width.
Features = dict[str, list[Any]]


@dataclass(frozen=True)
class Options:
    """All that shapes the features, apart from the tokenizer."""

    model_class: str
    dataset: str
    mode: str
    max_token: int
    max_phrase_words: int

    @property
    def ranks_phrases(self) -> bool:
        return self.model_class in ("bert2rank", "bert2joint")


def describe(options: Options, tokenizer: Tokenizer, *, keyphrases: bool) -> dict[str, Field]:
    """Return the fields of every sample. Types follow from the options, so all shards agree."""
    fields: dict[str, Field] = {}

    def add(name: str, bound: int, pad: int = 0, row: tuple[int, ...] = ()) -> None:
        member, stored = member_for(name, "npy"), np.min_scalar_type(bound).name
        fields[name] = Field(member, "array", "pad", "int64", stored, (None, *row), pad)

    add("input_ids", tokenizer.vocab_size - 1, tokenizer.pad_id)
    add("valid_ids", 1)
    texts, train = ["doc_words", *(["keyphrases"] if keyphrases else [])], options.mode == "train"
    if options.ranks_phrases:
        add("mention_ids", options.max_token * options.max_phrase_words, -1)
        texts.append("phrase_list")
        if train:
            add("rank_labels", -1)
        if train and options.model_class == "bert2joint":
            add("chunk_labels", 1, -1)
    elif train and options.model_class == "bert2tag":
        add("tags", SINGLE)
    elif train:
        add("spans", options.max_token, row=(2,))
    return fields | dict.fromkeys(texts, Field("json", "json", "list", optional=True))


def encode(key: str, features: Features, fields: dict[str, Field]) -> Record:
    """Return the record, or raise `DroppedError` if there is nothing to learn from it."""
    if not features.get("spans", True):
        raise DroppedError("without a keyphrase within --max-token and --max-phrase-words")
    for name in ("rank_labels", "chunk_labels"):
        if name in features and len(set(features[name])) < 2:
            amount = "only keyphrases" if features[name][0] == 1 else "no keyphrase"
            raise DroppedError(f"with {amount} among their candidate phrases")
    members = {
        field.member: npy.encode(np.array(features[name], npy.stored_dtype(field)))
        for name, field in fields.items()
        if codecs.of(field).is_array
    }
    texts = {name: features[name] for name, field in fields.items() if codecs.of(field).in_json}
    members["json"] = json.dumps(texts, separators=(",", ":"), ensure_ascii=False).encode()
    key.encode()  # refuses half of a surrogate pair
    columns = {"length": len(features["input_ids"]), "words": len(features["doc_words"])}
    return Record(key, members, fields, columns)


def inputs(document: Document, options: Options, pieces: WordPieces) -> Features:
    """Return what all classes and modes share."""
    ids, begins = pieces.encode(document.doc_words, options.max_token)
    return {
        "input_ids": [pieces.first, *ids, pieces.last],
        "valid_ids": [0, *begins, 0],
        "doc_words": document.doc_words[: sum(begins)],
        "keyphrases": document.keyphrases or [],
    }


def compute(document: Document, options: Options, pieces: WordPieces) -> Features:
    """Tokenize a document, and add the candidates and labels of the model class."""
    features = inputs(document, options, pieces)
    words = len(features["doc_words"])
    if options.ranks_phrases:
        features |= _candidates(features["doc_words"], options)
    if options.mode != "train":
        return features

    spans = document.sorted_spans()
    short = sorted({(s, e) for s, e in spans if e < words and e - s < options.max_phrase_words})
    if options.model_class == "bert2span":
        first_ends = dict(reversed(spans))
        features["spans"] = sorted((s, e) for s, e in first_ends.items() if e < words)
    elif options.model_class == "bert2tag":
        features["tags"] = _tags(spans, words)
    elif options.model_class == "bert2chunk":
        features["spans"] = short
    else:
        mentions = features["mention_ids"]
        features["rank_labels"] = [-1] * len(features["phrase_list"])
        chunks = [0] * len(mentions)
        for start, end in short:
            place = start + sum(words - narrower for narrower in range(end - start))
            chunks[place] = features["rank_labels"][mentions[place]] = 1
        if options.model_class == "bert2joint":
            features["chunk_labels"] = chunks
    return features


def _tags(spans: list[Span], words: int) -> list[int]:
    """Tag sorted spans that do not overlap an earlier one. A phrase that is cut gets no tags."""
    result, last = [OUTSIDE] * words, -1
    for start, end in spans:
        if start > last:
            if end >= words:
                break
            inner = [INSIDE] * (end - start - 1)
            result[start : end + 1] = [SINGLE] if start == end else [BEGIN, *inner, END]
            last = end
    return result


def _candidates(words: list[str], options: Options) -> Features:
    """Return the distinct n-grams, and for every n-gram its number among them."""
    lower = forms = [word.lower() for word in words]
    if options.dataset == "kp20k":
        forms = [stem(unicodedata.normalize("NFD", word)) for word in lower]
    numbers: dict[str, int] = {}
    phrases: list[str] = []
    mentions = []
    for width in range(1, options.max_phrase_words + 1):
        for start in range(len(words) - width + 1):
            number = numbers.setdefault(" ".join(forms[start : start + width]), len(phrases))
            if number == len(phrases):
                phrases.append(" ".join(lower[start : start + width]))
            mentions.append(number)
    return {"phrase_list": phrases, "mention_ids": mentions}
