"""Text, token ids and keyphrase documents, as the preview shows them."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.display.html import Content, cut_note, note, short, tag

MAX_CHARACTERS = 2000
MAX_TOKENS = 512
MAX_DOCUMENTS = 32
MAX_WORDS = 512
MAX_PHRASES = 50


def text(value: str) -> list[Content]:
    """Show a string as it is, spaces and line breaks included."""
    return [
        tag("p.text", value[:MAX_CHARACTERS]) if value else note("Empty"),
        cut_note(MAX_CHARACTERS, len(value), "characters"),
    ]


def tokens(ids: NDArray[Any], tokenizer: Any, *, decode: bool) -> list[Content]:
    """Show ids, with their tokens if there is a tokenizer, and with their text on request."""
    kept, cut = ids[:MAX_TOKENS].tolist(), cut_note(MAX_TOKENS, len(ids), "tokens")
    if tokenizer is None or not kept:
        return [tag("p.ids", " ".join(map(str, kept))) if kept else note("Empty"), cut]
    names = {each: _token(each, tokenizer) for each in kept}
    chips = (tag("span.token", short(names[n] or "", 40), tag("small", str(n))) for n in kept)
    return [
        *(text(_decoded(kept, tokenizer)) if decode else ()),
        tag("details", tag("summary", "Tokens and their ids"), tag("div.tokens", *chips)),
        cut,
    ]


def documents(
    ids: NDArray[Any], starts: NDArray[Any], ignored: NDArray[Any], tokenizer: Any
) -> list[Content]:
    """Show each document of a row apart, with the tokens that no loss is taken on struck out."""
    shown: list[Content] = []
    for start, stop in itertools.pairwise([*starts.tolist(), len(ids)][: MAX_DOCUMENTS + 1]):
        places = range(start, min(stop, start + MAX_TOKENS))
        runs: list[Content] = []
        for is_ignored, run in itertools.groupby(places, ignored.__getitem__):
            some = ids[list(run)].tolist()
            words = _decoded(some, tokenizer) if tokenizer else " ".join(map(str, some)) + " "
            runs.append(tag("del", words) if is_ignored else words)
        shown += [tag("p.text.document", *runs), cut_note(MAX_TOKENS, stop - start, "tokens")]
    return [*shown, cut_note(MAX_DOCUMENTS, len(starts), "documents")]


def _token(number: int, tokenizer: Any) -> str | None:
    return tokenizer.id_to_token(number) if 0 <= number < 1 << 32 else None


def _decoded(ids: list[int], tokenizer: Any) -> str:
    # The library would pass over an unknown id in silence.
    return " ".join(
        " ".join(f"[unknown id {each}]" for each in run)
        if unknown
        else tokenizer.decode(list(run), skip_special_tokens=False)
        for unknown, run in itertools.groupby(ids, lambda each: _token(each, tokenizer) is None)
    )


def keyphrase_document(
    words: Sequence[Any], phrases: Sequence[Any], arrays: Mapping[str, NDArray[Any]]
) -> list[Content]:
    """Show a document's phrases, and mark the words that its labels teach."""
    kept = [short(str(word), 100) for word in words[:MAX_WORDS]]
    marked = np.zeros(len(kept), bool)
    for first, last in _labelled(len(words), arrays):
        marked[first : last + 1] = True
    runs: list[Content] = []
    for is_marked, run in itertools.groupby(range(len(kept)), marked.__getitem__):
        joined = " ".join(kept[place] for place in run)
        runs += [tag("mark", joined) if is_marked else joined, " "]
    listed = (" ".join(map(str, p)) if isinstance(p, list) else str(p) for p in phrases)
    shown = itertools.islice(listed, MAX_PHRASES)
    return [
        tag("p.text", *runs[:-1]),
        cut_note(MAX_WORDS, len(words), "words"),
        tag("div.chips", *(tag("span", short(phrase, 100)) for phrase in shown)),
        cut_note(MAX_PHRASES, len(phrases), "keyphrases"),
    ]


def _labelled(words: int, arrays: Mapping[str, NDArray[Any]]) -> Iterator[tuple[int, int]]:
    """Yield the first and last word of each span, from the labels of any model class."""
    if "spans" in arrays and arrays["spans"].shape[1:] == (2,):
        yield from arrays["spans"].astype(int).tolist()
    elif "tags" in arrays:
        yield from ((word, word) for word in np.flatnonzero(arrays["tags"]).tolist())
    elif "rank_labels" in arrays and "mention_ids" in arrays:
        chosen = np.isin(arrays["mention_ids"], np.flatnonzero(arrays["rank_labels"] == 1))
        grams = ((start, start + more) for more in range(words) for start in range(words - more))
        yield from itertools.compress(grams, chosen.ravel().tolist())
