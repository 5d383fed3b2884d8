"""Raw KP20k records: titles and abstracts whose phrases match by Porter stems."""

import functools
import re
from typing import Any

import msgspec

from shardpipe.extras import require
from shardpipe.sources.keyphrase.document import Document, DroppedError, find, require_phrases

_FEWEST_WORDS, _MOST_WORDS, _LONGEST_PHRASE = 20, 300, 6
_LONGEST_STEMMED = 100  # no English word is longer, and the stemmer's time grows with the square
_TOKEN = re.compile(r"[_<>,().'%]|[A-Za-z0-9#&+*]+")
_FORBIDDEN = re.compile(r"""[,_"<>(){}\[\]?~`!@$%^=]""")
_SUBJECT_CODE = re.compile(r"\d\d[a-z]\d\d")


class _Raw(msgspec.Struct):
    title: str
    abstract: str
    keyword: str | list[str] | None = None
    keywords: str | list[str] | None = None


def parse(record: dict[str, Any]) -> Document:
    """Split a paper into words, and find its phrases if it has any."""
    raw = msgspec.convert(record, _Raw)
    words = _tokens(f"{raw.title}.{raw.abstract}")
    if not _FEWEST_WORDS <= len(words) <= _MOST_WORDS:
        raise DroppedError(f"of fewer than {_FEWEST_WORDS} or more than {_MOST_WORDS} words")
    listed = raw.keywords if raw.keyword is None else raw.keyword
    if listed is None:
        return Document(None, words)
    lower = [word.lower() for word in words]
    texts = (lower, list(map(stem, lower)))
    phrases, found = [], []
    written = listed.split(";") if isinstance(listed, str) else listed
    for phrase in dict.fromkeys(filter(None, map(_phrase, written))):
        forms = (list(phrase), list(map(stem, phrase)))
        if spans := {span for form in forms for text in texts for span in find(form, text)}:
            phrases.append(list(phrase))
            found.append(sorted(spans))
    return require_phrases(Document(None, words, phrases, found))


@functools.lru_cache(maxsize=1 << 17)
def stem(word: str) -> str:
    """Return a lower-case word's Porter stem."""
    return word if len(word) > _LONGEST_STEMMED else str(stemmer().stem(word))


@functools.cache
def stemmer() -> Any:
    """Return the stemmer, or say how to install it."""
    return require("nltk.stem.porter", "KP20k").PorterStemmer()


def _tokens(text: str) -> list[str]:
    return ["DIGIT" if token.isdigit() else token for token in _TOKEN.findall(text)]


def _phrase(text: str) -> tuple[str, ...]:
    """Return a keyword's words; none if it is to be left out."""
    text = text.lower()
    for opening, closing in ("()", "[]", "{}"):
        # Not a pattern: that would search to the end anew from every bracket that never closes.
        *closed, rest = text.split(closing)
        text = "".join(p.split(opening)[0] if opening in p else p + closing for p in closed) + rest
    words = tuple(token.lower() for token in _tokens(text))
    unusable = (
        _FORBIDDEN.search(text)
        or len(words) > _LONGEST_PHRASE
        or (len(words) == _LONGEST_PHRASE and len(set(words)) < 3)
        or any(map(_SUBJECT_CODE.match, words[:2]))
    )
    return () if unusable else words
