"""How families of models mark their reasoning and tool calls, and which one a model belongs to.

A `Field` is one field of a transformers response template, which its `ResponseParser` reads.
"""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from kvrelay.builtin.text.tokenizer import Tokenizer

Field = dict[str, Any]

_NAME = r'(?P<name>[^\s"<>\[\]]{1,256})'


def _call(name: str, arguments: str) -> Field:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


@dataclass(frozen=True)
class CallSpelling:
    """The text around a tool call's name and its JSON arguments, for a grammar to enforce."""

    before_name: str
    before_arguments: str
    after: str = ""
    separator: str | None = None  # None if a message has one call at most

    def as_field(self) -> Field:
        """Reads calls that a grammar has enforced, and leaves their arguments as written."""
        next_call = re.escape((self.separator or "") + self.before_name)
        return {
            "open_pattern": re.escape(self.before_name) + _NAME + re.escape(self.before_arguments),
            "close_pattern": rf"{re.escape(self.after)}(?={next_call}|\Z)",
            "transform": _call("{name}", "{content}"),
        }


HERMES_SPELLING = CallSpelling(
    '<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", "\n"
)


@dataclass(frozen=True)
class Reasoning:
    """It can only begin a message."""

    open: str
    close: str
    then: str = ""  # comes between it and the rest of the message

    def as_field(self) -> Field:
        return {"open_pattern": rf"\A\s{{0,8}}{re.escape(self.open)}", "close": self.close}


@dataclass(frozen=True)
class OutputFormat:
    """By default a message is all content, and how the model calls tools is unknown."""

    reasoning: Reasoning | None = None
    calls: Field | None = None  # reads calls as the model writes them by itself
    spelling: CallSpelling | None = None
    content: Field = field(default_factory=dict)
    before_content: str = ""
    end_of_call: str | None = None  # a token that ends the message


_HERMES = OutputFormat(
    calls={
        "open": "<tool_call>",
        "close": "</tool_call>",
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    },
    spelling=HERMES_SPELLING,
)

_QWEN_XML = OutputFormat(
    calls={
        "open_pattern": rf"<tool_call>\s{{0,8}}<function={_NAME}>",
        "close_pattern": r"</function>\s{0,8}</tool_call>",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?(?:</parameter>|\Z)"
        },
        "transform": _call("{name}", "{content}"),
    },
    spelling=HERMES_SPELLING,  # a JSON schema cannot be enforced on XML
)

_LLAMA_3 = OutputFormat(
    calls={
        "open_pattern": r'\A\s{0,8}(?=\{\s{0,8}"(?:name|type)")',
        "content": "json",
        "transform": _call("{content.name}", "{content.parameters}"),
    },
    spelling=CallSpelling('{"name": "', '", "parameters": ', "}"),
)

_MISTRAL = OutputFormat(
    calls={
        "open_pattern": rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w{{0,64}})?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
        "content": "json",
        "transform": _call("{name}", "{content}"),
    },
    spelling=CallSpelling("[TOOL_CALLS]", "[ARGS]", separator=""),
)

_MISTRAL_LIST = OutputFormat(
    calls={
        "open": "[TOOL_CALLS]",
        "content": "json",
        "transform": _call("{name}", "{arguments}"),
        "transform_each": True,
    },
    spelling=CallSpelling('[TOOL_CALLS][{"name": "', '", "arguments": ', "}]"),
)

_TYPE = r"(?: ?(?:<\|constrain\|>)?\w{1,16})?<\|message\|>"
_HARMONY = OutputFormat(
    reasoning=Reasoning("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant"),
    calls={
        # The recipient may stand after the channel or before it.
        "open_pattern": (
            rf"(?:<\|channel\|>\w{{1,16}} to=functions\.{_NAME}"
            rf"|(?<=\A|assistant) to=functions\.{_NAME}<\|channel\|>\w{{1,16}}){_TYPE}"
        ),
        "close": "<|end|>",
        "content": "json",
        "transform": _call("{name}", "{content}"),
    },
    spelling=CallSpelling("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>"),
    content={
        # Headers are dropped, also one that `max_tokens` cut short.
        "close_pattern": (
            rf"<\|end\|>|<\|start\|>assistant|<\|channel\|>(?:final|commentary){_TYPE}"
            r"|<\|(?:start|channel)\|>[^<]{0,300}\Z"
        )
    },
    before_content="<|channel|>final<|message|>",
    end_of_call="<|call|>",
)

# What a chat template holds if its model calls tools in each format. The first match counts.
_SIGNS = [
    (("<tool_call>", "<function=", "<parameter="), _QWEN_XML),
    (("<tool_call>", "<arg_key>"), OutputFormat()),  # GLM's, which only looks like the next
    (("<tool_call>", "arguments"), _HERMES),
    (("[TOOL_CALLS]", "[ARGS]"), _MISTRAL),
    (("[TOOL_CALLS]",), _MISTRAL_LIST),
    (("<|start_header_id|>", '"parameters": '), _LLAMA_3),
]
_REASONINGS = [Reasoning("<think>", "</think>"), Reasoning("[THINK]", "[/THINK]")]


def find_format(tokenizer: Tokenizer) -> OutputFormat:
    """By its template and tokens, as a fine-tune may change its format and keep its model type."""
    template = tokenizer.template_source

    def has(marker: str) -> bool:
        return marker in template or marker in tokenizer.added_tokens

    if has("<|channel|>") and has("<|message|>"):
        return _HARMONY
    found = next((f for signs, f in _SIGNS if all(s in template for s in signs)), OutputFormat())
    return replace(found, reasoning=next((r for r in _REASONINGS if has(r.close)), None))
