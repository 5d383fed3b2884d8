"""A document as words and phrase positions, which is also what a pre-tokenization file holds."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

Position = Annotated[int, msgspec.Meta(ge=0)]
Span = tuple[Position, Position]  # the first word and the last


class DroppedError(Exception):
    """A valid document that BERT-KPE's rules leave out.

    The message completes the summary's "dropped documents ...".
    """


class Document(msgspec.Struct):
    """Words, and for each phrase found in them all its spans."""

    url: str | int | None  # None until the document is given its running number
    doc_words: list[str]
    keyphrases: list[list[str]] | None = None
    start_end_pos: list[list[Span]] | None = None

    def sorted_spans(self) -> list[Span]:
        """Return all spans by their start; those that share one stay in the order of phrases."""
        spans = (span for phrase in self.start_end_pos or () for span in phrase)
        return sorted(spans, key=lambda span: span[0])


def parse(record: dict[str, Any]) -> Document:
    """Read a record of a pre-tokenization file, or the same fields of cached features."""
    document = msgspec.convert(record, Document)
    if document.url is None:
        raise ValueError("'url' is null")
    check_spans(document.sorted_spans(), len(document.doc_words))
    return document


def check_spans(spans: Sequence[Span], words: int) -> None:
    """Raise ValueError unless all spans lie in a document of so many words."""
    for start, end in spans:
        if not start <= end < words:
            raise ValueError(f"the span [{start}, {end}] does not lie within its {words} words")


def find(phrase: list[str], words: list[str]) -> list[Span]:
    """Return every place where the phrase stands, overlapping ones included."""
    first, size = phrase[0], len(phrase)
    return [
        (start, start + size - 1)
        for start, word in enumerate(words)
        if word == first and words[start : start + size] == phrase
    ]


def require_phrases(document: Document) -> Document:
    if not document.start_end_pos:
        raise DroppedError("that contain none of their keyphrases")
    return document
