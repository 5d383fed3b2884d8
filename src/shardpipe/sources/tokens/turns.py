"""Find the assistant's turns in the text that a chat template renders.

The chat is rendered twice more, with placeholders. First they replace everyone else's messages,
which splits the text into "gaps" that hold the assistant's turns. Then they replace the assistant's
messages too, which gives each gap's "frame": the text that the template itself adds.
"""

# ruff: noqa: RUF071 (`commonprefix` is wanted for text here, not for paths)
import re
from collections.abc import Callable, Iterator
from os.path import commonprefix
from typing import Any, NamedTuple

from shardpipe.sources.tokens.lists import RemediedError

#: Placeholders for the assistant's messages and for others. Template filters keep digits.
_OWN, _OTHER = "5061928374{:07d}4738291605", "9182736450{:07d}0546372819"
_ANY_OWN, _ANY_OTHER = (re.compile(each.replace("{:07d}", r"(\d{7})")) for each in (_OWN, _OTHER))

Chat = list[dict[str, Any]]


class TurnSpan(NamedTuple):
    """The characters of one turn, and the end of the template's own text after it."""

    start: int
    stop: int
    limit: int


def find_turns(render: Callable[[Chat], str], chat: Chat) -> tuple[str, list[TurnSpan], bool]:
    """Return the text, the turns to train on, and whether the template changed any message."""
    text = render(chat)
    if any(isinstance(m.get("content"), list) and repr(m["content"]) in text for m in chat):
        raise ValueError("a 'content' is a list, and the chat template takes only strings")
    own = {n for n, message in enumerate(chat) if message["role"] == "assistant"}
    others = {n for n, message in enumerate(chat) if n not in own and _words(message)}
    marked = [m | _marked(m, _OTHER.format(n)) if n in others else m for n, m in enumerate(chat)]
    bare = [
        {"role": "assistant"} | _marked(m, _OWN.format(n)) if n in own else m
        for n, m in enumerate(marked)
    ]
    gaps, frames = (_ANY_OTHER.split(render(each)) for each in (marked, bare))
    if gaps[1::2] != frames[1::2] or not text.startswith(gaps[0]):
        raise _lost(min(own, default=0))
    changed = bool(others.difference(map(int, gaps[1::2])))
    turns, at, missing = [], 0, set(own)
    for place in range(0, len(gaps), 2):
        if place:
            before = chat[int(gaps[place - 1]) % len(chat)]
            last = place + 1 == len(gaps)
            at = len(text) - len(gaps[place]) if last else _after(text, at, before, gaps[place])
            if at < 0 or not text.startswith(gaps[place], at):
                raise _lost(min(missing, default=0))
        for number, (start, stop, limit) in _in_gap(gaps[place], frames[place], chat):
            missing.discard(number)
            said, message = gaps[place][start:stop], chat[number]
            if not all(name in said for name in _called(message)):
                raise RemediedError(
                    f"the chat template leaves out the tool calls of message {number}. Use a template "
                    "that has tools."
                )
            changed |= _words(message) not in gaps[place][:stop]
            if message.get("weight", 1) != 0:
                turns.append(TurnSpan(at + start, at + stop, at + limit))
        at += len(gaps[place])
    if missing:
        raise _lost(min(missing))
    return text, turns, changed


def _in_gap(gap: str, frame: str, chat: Chat) -> Iterator[tuple[int, TurnSpan]]:
    """Yield a gap's turns. All text that is not in its frame, such as tool calls, is theirs."""
    head, *rest = _ANY_OWN.split(frame)
    at = len(commonprefix([gap, head]))
    for place in range(0, len(rest), 2):
        number, following = int(rest[place]) % len(chat), rest[place + 1]
        if place + 2 == len(rest):
            stop = len(gap) - len(commonprefix([gap[at:][::-1], following[::-1]]))
            limit = len(gap)
        elif (stop := _after(gap, at, chat[number], following)) >= 0:
            limit = stop + len(following)
        else:
            raise _lost(number)
        yield number, TurnSpan(at, stop, limit)
        at = limit


def _after(text: str, at: int, message: dict[str, Any], following: str) -> int:
    """Return where `following` starts after the message that begins at `at`, or -1."""
    content = message.get("content")
    for form in (content, content.strip()) if isinstance(content, str) else ():
        if text.startswith(form + following, at):
            return at + len(form)
    return text.find(following, at)


def _marked(message: dict[str, Any], mark: str) -> dict[str, Any]:
    is_parts = isinstance(message.get("content"), list)
    return {"content": [{"type": "text", "text": mark}] if is_parts else mark}


def _words(message: dict[str, Any]) -> str:
    """Return a message's text or, if it is in parts, that of its last."""
    content = message.get("content")
    if isinstance(content, list):
        texts = (part.get("text") for part in reversed(content) if isinstance(part, dict))
        content = next(filter(None, texts), "")
    return content.strip() if isinstance(content, str) else ""


def _called(message: dict[str, Any]) -> Iterator[str]:
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list) else ():
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            yield function["name"]


def _lost(number: int) -> RemediedError:
    return RemediedError(
        f"the assistant's words of message {number} cannot be found in what the chat template makes "
        "of the chat. Use a template that keeps every turn, or give input_ids and labels."
    )
