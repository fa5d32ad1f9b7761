"""Telling a model's reasoning from its answer, with transformers' response parser."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from qmoe._runtime.aliases import Json
from qmoe.text._tokenizer import Messages, Tokenizer

ANSWER = "content"
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_DELIMITERS = ("open", "open_pattern", "close", "close_pattern")
_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|channel>thought", "<channel|>"),
)

# gpt-oss writes messages, each with a header that names its channel. Only "final" is the answer.
# A header merely closes the answer's region, so text that has none is not lost.
_START, _CHANNEL, _MESSAGE = map(re.escape, ("<|start|>", "<|channel|>", "<|message|>"))
_HARMONY: dict[str, Json] = {
    "thinking": {
        "open_pattern": rf"(?:{_START}[^<]*)?{_CHANNEL}\s*(?:analysis|commentary)[^<]*{_MESSAGE}",
        "close": ["<|end|>", "<|call|>"],
    },
    ANSWER: {
        "close_pattern": rf"(?:(?:{_START}|{_CHANNEL})[^<]*)+(?:{_MESSAGE}|\Z)"
        rf"|{_MESSAGE}|<\|end\|>"
    },
}


class Piece(NamedTuple):
    """Some of a reply's text, and the field of the assistant's message that it belongs to."""

    field: str
    text: str


class Marks(NamedTuple):
    """How a model marks its reasoning in one reply.

    Attributes:
        fields: those of a response template: one for the reasoning, and `ANSWER`.
        prefix: what the chat template has already written of the reply.
    """

    fields: dict[str, Json]
    prefix: str


def find_marks(tokenizer: Tokenizer, messages: Messages) -> Marks | None:
    """For the reply to these messages; None for a model that marks no reasoning."""
    opening = tokenizer.reply_opening(messages)
    own = tokenizer.response_template
    fields = own.get("fields", {})
    if ANSWER in fields and (name := next(filter(fields.get, _REASONING_FIELDS), None)):
        # No tools are offered, and their fields would raise on a call that is cut off.
        kept = {n: {k: v for k, v in fields[n].items() if k in _DELIMITERS} for n in (name, ANSWER)}
        return Marks(kept, _after_anchor(own, opening))
    if tokenizer.knows("<|channel|>") and tokenizer.knows("<|message|>"):
        _, channel, rest = opening.rpartition("<|channel|>")
        return Marks(_HARMONY, channel and channel + rest)
    for start, end in _TAGS:
        if tokenizer.knows(start) or tokenizer.knows(end):
            # Only at the start: further on, the model is writing about the tag.
            block = {"open_pattern": rf"\A\s*{re.escape(start)}", "close": end}
            is_open = opening.rfind(start) > opening.rfind(end)
            return Marks({"reasoning_content": block, ANSWER: {}}, start if is_open else "")
    return None


def _after_anchor(template: Json, opening: str) -> str:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    return load_response_template(template).truncate_past_last_anchor(opening)


def split_reply(
    tokenizer: Tokenizer, marks: Marks | None, tokens: Iterable[int]
) -> Iterator[Piece]:
    """A reply's text as the tokens arrive, without the marks and the blank space around them."""
    if marks is None:
        yield from (Piece(ANSWER, text) for text in tokenizer.stream(tokens))
        return
    written: set[str] = set()
    region_is_new, has_reasoned, held = True, False, ""
    for event in _events(tokenizer, marks, tokens):
        field = event["field"]
        has_reasoned |= field != ANSWER
        if event["type"] != "region_chunk":
            region_is_new, held = True, ""
            continue
        text = held + event["text"]
        if region_is_new and has_reasoned:
            text = text.lstrip()
        if field != ANSWER:
            text, held = text.rstrip(), text[len(text.rstrip()) :]
        if text:
            yield Piece(field, "\n\n" + text if region_is_new and field in written else text)
            written.add(field)
            region_is_new = False


def _events(tokenizer: Tokenizer, marks: Marks, tokens: Iterable[int]) -> Iterator[dict[str, Any]]:
    # The prefix is already cut to the reply, so the anchor only has to match its start.
    template = {"start_anchor_pattern": r"\A", "fields": marks.fields}
    parser = tokenizer.response_parser(template, marks.prefix)
    # The parser would pass other special tokens on as text, and decoding leaves them out.
    delimiters = str(marks.fields).replace("\\", "")
    unshown = {i for text, i in tokenizer.special_tokens.items() if text not in delimiters}
    for token in tokens:
        if token not in unshown:
            yield from parser.feed([token])
    yield from parser.finalize()[1]
