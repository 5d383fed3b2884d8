"""Tokenize a chat by its tokenizer's template, with labels on the assistant's turns only."""

import datetime
import functools
import itertools
import json
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.errors import DataError
from shardpipe.extras import require
from shardpipe.format.manifest import IDS
from shardpipe.reading.sample import IGNORED_LABEL
from shardpipe.sources.tokenizer import Tokenizer
from shardpipe.sources.tokens.turns import Chat, TurnSpan, find_turns

#: Placeholder for a special token in a message. It is all digits, which template filters keep.
_TYPED = "7319046528{:07d}8256409137"
_ANY_TYPED = re.compile(_TYPED.replace("{:07d}", r"(\d{7})"))
#: For templates that print today's date, which would make a conversion differ from day to day.
_TODAY = datetime.datetime(2024, 7, 26)

Arrays = dict[str, NDArray[np.int64]]


def template(tokenizer: Tokenizer) -> str:
    """Return the chat template, having checked that it can be used here."""
    if not (found := tokenizer.named.get("chat_template")):
        raise DataError(
            f"The tokenizer {tokenizer.name} has no chat template. Give one of an instruction-tuned "
            "model, by its name or as the folder that `save_pretrained` writes."
        )
    for name in ("bos_token", "eos_token"):
        if name in found and name not in tokenizer.named:
            raise DataError(
                f"The chat template of {tokenizer.name} uses {name}, which no tokenizer_config.json "
                "beside it names. Add that file."
            )
    _renderer()
    return found


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(each, dict)
        and isinstance(each.get("role"), str)
        and ("content" in each or "tool_calls" in each)
        for each in value
    )


def tokenized(tokenizer: Tokenizer, chat: Chat, tools: Any) -> tuple[Arrays, list[str]]:
    """Return `input_ids` and `labels`, and what to count. Raises ValueError with what is wrong."""
    if not chat:
        return dict.fromkeys((IDS, "labels"), np.empty(0, np.int64)), []
    # Parquet gives each message the keys of all, and templates ask which keys there are.
    chat = [{k: v for k, v in m.items() if v not in (None, []) or k == "content"} for m in chat]
    tools = json.loads(tools) if tools and isinstance(tools, str) else tools
    chat, tools = _hidden(tokenizer, [chat, tools or None])
    text, turns, changed = find_turns(functools.partial(_render, tokenizer, tools), chat)
    text, turns, typed = _revealed(tokenizer, text, turns)
    text.encode()  # raises for half of a surrogate pair, which JSON allows
    ids, spans = _encoded(tokenizer, text, typed)
    starts, stops = np.array(spans, np.int64).reshape(-1, 2).T
    labels = np.full(len(ids), IGNORED_LABEL)
    for start, stop, limit in turns:
        first, end = stops.searchsorted(start, "right"), int(starts.searchsorted(stop))
        if not (end and stops[end - 1] > stop and ids[end - 1] in tokenizer.special_ids):
            following = range(end, stops.searchsorted(limit, "right"))
            visible = next((n for n in following if text[starts[n] : stops[n]].strip()), None)
            # The next token ends the turn, or a special one that follows after spaces.
            is_special = visible is not None and ids[visible] in tokenizer.special_ids
            end = (visible or 0) + 1 if is_special else end + bool(following)
        labels[first:end] = ids[first:end]
    notes = ["chats of which the template changes or leaves out some words"] if changed else []
    if labels[1:].max(initial=-1) < 0:
        notes.append("chats with nothing to train on")
    return {IDS: np.array(ids, np.int64), "labels": labels}, notes


@functools.cache
def _renderer() -> Any:
    import tokenizers

    transformers = require("transformers", "A chat template")
    empty = tokenizers.Tokenizer(tokenizers.models.BPE())  # it only has to render text
    return transformers.PreTrainedTokenizerFast(tokenizer_object=empty)


def _render(tokenizer: Tokenizer, tools: Any, chat: Chat) -> str:
    options = {name: token for name, token in tokenizer.named.items() if name.endswith("_token")}
    options["chat_template"] = _undated(tokenizer.named["chat_template"])
    try:
        return str(_renderer().apply_chat_template(chat, tools=tools, tokenize=False, **options))
    except Exception as error:  # a template can raise anything
        raise ValueError(f"the chat template fails on it ({error})") from None


@functools.lru_cache(maxsize=2)
def _undated(text: str) -> str:
    call = r"""strftime_now\(\s*(['"])(.*?)\1\s*\)"""
    return re.sub(call, lambda found: repr(_TODAY.strftime(found[2])), text)


@functools.lru_cache(maxsize=2)
def _special_tokens(tokenizer: Tokenizer) -> re.Pattern[str]:
    tokens = (tokenizer.engine.id_to_token(each) or "" for each in tokenizer.special_ids)
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _hidden(tokenizer: Tokenizer, value: Any) -> Any:
    """Replace the special tokens in all strings, so that any others are the template's own."""
    if isinstance(value, str):
        return _special_tokens(tokenizer).sub(
            lambda found: _TYPED.format(tokenizer.engine.token_to_id(found[0])), value
        )
    if isinstance(value, dict):
        return {_hidden(tokenizer, key): _hidden(tokenizer, each) for key, each in value.items()}
    return [_hidden(tokenizer, each) for each in value] if isinstance(value, list) else value


def _revealed(
    tokenizer: Tokenizer, text: str, turns: list[TurnSpan]
) -> tuple[str, list[TurnSpan], list[int]]:
    """Put the typed tokens back. Return the text, the turns in it, and where those tokens end."""
    parts = _ANY_TYPED.split(text)
    if len(parts) == 1:
        return text, turns, []
    old = np.cumsum([len(_TYPED.format(0) if n % 2 else each) for n, each in enumerate(parts)])
    parts[1::2] = (tokenizer.engine.id_to_token(int(each)) or "" for each in parts[1::2])
    new = np.cumsum(list(map(len, parts)))
    moved = np.interp(np.array(turns).reshape(-1, 3), [0, *old], [0, *new]).round().astype(int)
    return "".join(parts), list(map(TurnSpan._make, moved.tolist())), new[1::2].tolist()


def _encoded(
    tokenizer: Tokenizer, text: str, typed: list[int]
) -> tuple[list[int], list[tuple[int, int]]]:
    """Return ids and their characters. Special tokens that end at `typed` stay text."""
    encoding = tokenizer.engine.encode(text, add_special_tokens=False)
    if not typed:
        return encoding.ids, encoding.offsets
    ends = set(typed)

    def is_typed(token: tuple[int, tuple[int, int]]) -> bool:
        number, (start, stop) = token  # some take the spaces around them
        return number in tokenizer.special_ids and start + len(text[start:stop].rstrip()) in ends

    def is_own(token: tuple[int, tuple[int, int]]) -> bool:
        return token[0] in tokenizer.special_ids and not is_typed(token)

    found: list[tuple[int, tuple[int, int]]] = []
    for _, group in itertools.groupby(zip(encoding.ids, encoding.offsets, strict=True), is_own):
        if any(map(is_typed, run := list(group))):  # all of it, as a tokenizer may add spaces
            at, stop = found[-1][1][1] if found else 0, run[-1][1][1]
            plain = tokenizer.literal_engine.encode(text[at:stop], add_special_tokens=False)
            run = list(zip(plain.ids, ((at + a, at + b) for a, b in plain.offsets), strict=True))
        found += run
    return [number for number, _ in found], [span for _, span in found]
