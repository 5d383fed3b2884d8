"""BERT-KPE's cached features, taken only if they fit the class, mode, options and tokenizer.

Each record's words are tokenized again and compared with its tokens. Labels and candidates are
taken as they are. Two losses cannot be noticed: text after a shorter `--max-token` that ended
between two words, and spans that bert2chunk left out.
"""

import re
from typing import Any, Literal

import msgspec

from shardpipe.sources.keyphrase import features
from shardpipe.sources.keyphrase.document import Document, Position, check_spans
from shardpipe.sources.keyphrase.features import BEGIN, END, INSIDE, OUTSIDE, SINGLE, Options
from shardpipe.sources.keyphrase.wordpieces import WordPieces

FILE_NAME = re.compile(
    r"cached\.(?P<model_class>bert2[a-z]+)\.\w+\.(?P<dataset>openkp|kp20k)\.(?P<mode>train|dev|eval)\."
)
_CANDIDATES = {"phrase_list", "mention_lists"}
_LABELS = {
    "bert2span": {"s_label", "e_label"},
    "bert2tag": {"label"},
    "bert2chunk": {"s_label", "e_label"},
    "bert2rank": {"ngram_label"},
    "bert2joint": {"ngram_label", "chunk_label"},
}
_TAGGED = re.compile(f"(?:{OUTSIDE}|{SINGLE}|{BEGIN}{INSIDE}*{END})*+({BEGIN}{INSIDE}*|)")


class StaleError(ValueError):
    """The cached features were made with other options than those given."""


class _Cached(msgspec.Struct):
    doc_words: list[str]
    tokens: list[str]
    valid_mask: list[Literal[0, 1]]
    s_label: list[Position] = []
    e_label: list[Position] = []
    label: list[Literal[0, 1, 2, 3, 4]] = []
    phrase_list: list[str] = []
    mention_lists: list[list[Position]] = []
    ngram_label: list[Literal[-1, 1]] = []
    chunk_label: list[Literal[0, 1]] = []


def adopt(
    record: dict[str, Any], document: Document, options: Options, pieces: WordPieces
) -> features.Features:
    """Return a cached record's features, or raise ValueError with what does not fit."""
    train, name = options.mode == "train", options.model_class
    needed = (_CANDIDATES if options.ranks_phrases else set()) | (_LABELS[name] if train else set())
    if (found := record.keys() & _CANDIDATES.union(*_LABELS.values())) != needed:
        raise StaleError(
            f"beside its tokens it has {sorted(found)}, but --model-class {name} with --mode "
            f"{options.mode} has {sorted(needed)}"
        )
    cached = msgspec.convert(record, _Cached)
    result = features.inputs(document, options, pieces)
    _check_tokens(cached, result, options.max_token, pieces)
    words = len(document.doc_words)
    if options.ranks_phrases:
        result["phrase_list"] = cached.phrase_list
        result["mention_ids"] = _mentions(cached, words, options.max_phrase_words)
    if not train:
        return result

    if name == "bert2tag":
        result["tags"] = _tags(_sized("label", cached.label, words))
    elif options.ranks_phrases:
        result["rank_labels"] = _sized("ngram_label", cached.ngram_label, len(cached.phrase_list))
        if name == "bert2joint":
            grams = len(result["mention_ids"])
            result["chunk_labels"] = _sized("chunk_label", cached.chunk_label, grams)
    else:
        result["spans"] = _spans(cached, words, options)
    return result


def _check_tokens(cached: _Cached, fresh: dict[str, Any], limit: int, pieces: WordPieces) -> None:
    """Tokenize the words again and compare.

    Looking the tokens up would not do, since different vocabularies share most of them.
    """
    if (count := len(cached.tokens)) > limit:
        raise StaleError(f"it has {count} tokens, more than --max-token {limit}")
    expected = fresh["input_ids"][1:-1]
    for number, token in enumerate(cached.tokens):
        if (found := pieces.look_up(token)) is None:
            raise StaleError(f"its token {token!r} is outside the vocabulary of --tokenizer")
        if [found] != expected[number : number + 1]:
            raise StaleError(
                f"its token {number}, {token!r}, is not what --tokenizer makes of its 'doc_words'"
            )
    if count < len(expected):
        raise StaleError(f"it is cut after {count} tokens, not at --max-token {limit}")
    if cached.valid_mask != fresh["valid_ids"][1:-1] or fresh["doc_words"] != cached.doc_words:
        raise ValueError("'valid_mask' does not mark the first token of each of its 'doc_words'")


def _mentions(cached: _Cached, words: int, widest: int) -> list[int]:
    if len(cached.mention_lists) != min(widest, words):
        raise StaleError(
            f"it has phrases of up to {len(cached.mention_lists)} words, but --max-phrase-words "
            f"is {widest}"
        )
    rows = (_sized("mention_lists", row, words - n) for n, row in enumerate(cached.mention_lists))
    mentions = [number for row in rows for number in row]
    if set(mentions) != set(range(len(cached.phrase_list))):
        raise ValueError("'mention_lists' does not number the entries of 'phrase_list'")
    return mentions


def _tags(label: list[Any]) -> list[int]:
    match = _TAGGED.fullmatch("".join(map(str, label)))
    if not match:
        raise ValueError("'label' has a phrase that lacks its beginning or its end")
    return label[: match.start(1)] + [OUTSIDE] * len(match[1])  # a phrase that crosses the cut


def _spans(cached: _Cached, words: int, options: Options) -> list[tuple[int, int]]:
    starts, ends = cached.s_label, cached.e_label
    per_word = len(starts) == words and max(starts) <= 1 and sum(starts) == len(ends)
    if options.model_class == "bert2span":
        if not per_word:
            raise StaleError("its 's_label' is not a 0 or 1 per word with a 1 for each 'e_label'")
        starts = [start for start, marked in enumerate(starts) if marked]
    elif per_word and len(starts) != len(ends):
        raise StaleError("its 's_label' is that of --model-class bert2span")
    spans = sorted(set(zip(starts, _sized("e_label", ends, len(starts)), strict=True)))
    check_spans(spans, words)
    widest = max((end - start + 1 for start, end in spans), default=0)
    if options.model_class == "bert2chunk" and widest > options.max_phrase_words:
        raise StaleError(
            f"it has a phrase of {widest} words, but --max-phrase-words is {options.max_phrase_words}"
        )
    return spans


def _sized(name: str, values: list[Any], size: int) -> list[Any]:
    if len(values) != size:
        raise ValueError(f"{name!r} has {len(values)} entries where {size} belong")
    return values
