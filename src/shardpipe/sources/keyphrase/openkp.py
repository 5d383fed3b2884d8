"""Raw OpenKP records: web pages whose phrases must match word for word."""

import unicodedata
from typing import Any

import msgspec

from shardpipe.sources.keyphrase.document import Document, find, require_phrases


class _Raw(msgspec.Struct):
    url: str
    text: str
    phrases: list[list[str]] | str | None = msgspec.field(default=None, name="KeyPhrases")


def parse(record: dict[str, Any]) -> Document:
    """Split a page into words, and find its phrases if it has any."""
    raw = msgspec.convert(record, _Raw)
    words = [word for word in raw.text.split() if word.isascii() or not _only_marks(word)]
    listed = raw.phrases
    if listed is None:
        return Document(raw.url, words)
    if isinstance(listed, str):
        try:
            listed = msgspec.json.decode(listed, type=list[list[str]])
        except msgspec.DecodeError as error:
            raise ValueError(f"'KeyPhrases' holds no JSON list of word lists ({error})") from None
    trimmed = (" ".join(each).strip(".").strip(",").strip("?").lower() for each in listed)
    phrases = [list(each) for each in dict.fromkeys(tuple(t.split()) for t in trimmed) if each]
    lower = [word.lower() for word in words]
    found = [spans for phrase in phrases if (spans := find(phrase, lower))]
    return require_phrases(Document(raw.url, words, phrases, found))


def _only_marks(word: str) -> bool:
    return all(unicodedata.category(letter).startswith("M") for letter in word)
