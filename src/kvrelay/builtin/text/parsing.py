"""Splits an assistant's text, as it comes, into content, reasoning and tool calls."""

import json
import random
import re
import string
from collections import defaultdict
from typing import Any

from transformers.utils.chat_parsing import ResponseParser, parse_response

from kvrelay.builtin.openai.chat import Json
from kvrelay.builtin.openai.replies import Delta, FunctionCall, ToolCall
from kvrelay.builtin.text.formats import Field

# The names that response templates give their fields, and ours for them.
_TEXTS = {"content": "text"} | dict.fromkeys(
    ["reasoning_content", "reasoning", "thinking"], "reasoning"
)


class MessageParser:
    """Whitespace between the parts is dropped. A call that cannot be read is sent as content."""

    def __init__(self, template: Json, prefix: str, tools: list[Json], parallel: bool) -> None:
        """`template` is a response template, and `prefix` is the end of the prompt.

        Without `parallel`, calls after the first are dropped.
        """
        fields = {name: spec | {"optional": True} for name, spec in template["fields"].items()}
        if calls := fields.get("tool_calls"):
            self._call_template = template | {"fields": {"tool_calls": calls | {"repeats": True}}}
            fields["tool_calls"] = _verbatim(calls)
        self._parser = ResponseParser(template | {"fields": fields}, prefix=prefix)
        self._tools: list[Any] = tools
        self._parallel = parallel
        self._has_parts = False  # whether there is anything but content
        self._begun = {  # a message that is continued has parts in the prompt
            _TEXTS.get(event["field"])
            for event in self._parser.initial_events
            if event.get("text", "").strip()
        }
        self._spaces: defaultdict[str, list[str]] = defaultdict(list)  # held until more follows
        self.num_calls = 0

    def push(self, text: str, last: bool) -> Delta:
        events = self._parser.feed(text)
        if last:
            events += self._parser.finalize()[1]
        delta = Delta()
        for event in events:
            kind, field = event["type"], event["field"]
            self._has_parts |= field != "content"
            if kind == "region_chunk" and field in _TEXTS:
                self._add_text(delta, _TEXTS[field], event["text"])
            elif kind == "region_close" and field == "tool_calls":
                self._add_calls(delta, "".join(event["value"]))
        if last and not self._has_parts:
            delta.text += "".join(self._spaces["text"])
        return delta

    def _add_text(self, delta: Delta, part: str, text: str) -> None:
        spaces, visible = self._spaces[part], text.rstrip()
        if visible:
            ready = "".join(spaces) + visible
            if self._has_parts and part not in self._begun:
                ready = ready.lstrip()
            setattr(delta, part, getattr(delta, part) + ready)
            self._begun.add(part)
            spaces.clear()
        spaces.append(text[len(visible) :])

    def _add_calls(self, delta: Delta, written: str) -> None:
        try:
            message = parse_response(written, self._call_template, prefix="", tools=self._tools)
            (found,) = message["tool_calls"]
            functions = list(map(_function, found if isinstance(found, list) else [found]))
        except (ValueError, KeyError, TypeError, RecursionError):
            self._add_text(delta, "text", written)
            return
        for function in functions if self._parallel else functions[: 1 - self.num_calls]:
            delta.tool_calls.append(ToolCall(_call_id(), "function", function, self.num_calls))
            self.num_calls += 1


def _verbatim(field: Field) -> Field:
    """Finds what `field` finds, and yields it as written: a parser that raises cannot go on."""
    plain: Field = {"content_args": {"strip": False}, "transform": ["{content}"]}
    if opening := _pattern(field, "open"):
        # The text may end before the closing pattern has matched.
        plain["open_pattern"] = f"(?P<opening>{opening})(?P<closing>)"
        plain["transform"] = ["{opening}", "{content}", "{closing}"]
    if closing := _pattern(field, "close"):
        plain["close_pattern"] = f"(?P<closing>{closing})"
    return plain


def _pattern(field: Field, edge: str) -> str:
    literals = field.get(edge, [])
    escaped = map(re.escape, [literals] if isinstance(literals, str) else literals)
    return field.get(f"{edge}_pattern") or "|".join(sorted(escaped, key=len, reverse=True))


def _function(call: Json) -> FunctionCall:
    function = call["function"]
    name = function["name"]
    if not (isinstance(name, str) and name.isprintable()):
        raise TypeError("a function's name is text")
    if not isinstance(arguments := function.get("arguments", {}), str):
        arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    # A lone surrogate that the model wrote as an escape becomes that escape again.
    return FunctionCall(name, arguments.encode(errors="backslashreplace").decode())


def _call_id() -> str:
    """Mistral's templates take no other kind of id in a history."""
    return "".join(random.choices(string.ascii_letters + string.digits, k=9))
