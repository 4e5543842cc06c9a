"""Works out, from a request and the model's format, what its output may be and how it is read."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from kvrelay.builtin.openai.chat import Json, NamedToolChoice
from kvrelay.builtin.openai.requests import ChatRequest, Request
from kvrelay.builtin.text.constraints import GrammarCompiler, GrammarConstraint
from kvrelay.builtin.text.formats import HERMES_SPELLING, OutputFormat, find_format
from kvrelay.builtin.text.grammar import GrammarWriter, Rules, Thinking
from kvrelay.builtin.text.parsing import MessageParser
from kvrelay.builtin.text.tokenizer import Tokenizer
from kvrelay.core.errors import BadRequest

MAX_REFERENCE_DEPTH = 2000
_CACHED_PLANS = 32
_PROMPT_END_TOKENS = 64  # hold all of a generation prompt
_CONTINUED_TOKENS = 8192
_ANY_OBJECT: Json = {"type": "object"}
_COMPOSITIONS = ("$ref", "allOf", "anyOf", "oneOf")  # may bring properties of their own
_MARKER = re.compile(r"<.+>|\[.+\]")
_NO_ANCHOR = {"start_anchor_pattern": r"\A"}


@dataclass
class Output:
    """For one choice."""

    hidden: frozenset[int]  # tokens that have no text
    parser: MessageParser | None = None
    constraint: GrammarConstraint | None = None
    end_tokens: frozenset[int] = frozenset()  # beyond the model's own


class _Demands(NamedTuple):
    """All that a plan depends on. A request's choices, and an agent's turns, have the same."""

    is_chat: bool
    schema: bytes | None = None
    tools: tuple[bytes, ...] = ()
    must_call: bool = False
    only_function: str | None = None
    parallel: bool = True
    thinking: Thinking = "over"


@dataclass
class _OutputPlan:
    template: Json | None  # a response template, unless all of the text is content
    constraint: GrammarConstraint | None = None
    tools: list[Json] = field(default_factory=list)
    opened_by: str | None = None  # the marker, or "", of the part that the prompt leaves open
    markers: frozenset[int] = frozenset()  # special tokens that the template must see

    def prefix(self, prompt_end: str) -> str:
        """The start of the message. A model's own template finds it by itself."""
        if self.opened_by is None:
            return prompt_end
        return self.opened_by and prompt_end[prompt_end.rindex(self.opened_by) :]


class Outputs:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._format = find_format(tokenizer)
        self._markers = self._tokens_in(repr(self._format) + repr(HERMES_SPELLING))
        end_of_call = self._markers.get(self._format.end_of_call or "")
        self._chat_ends = frozenset([] if end_of_call is None else [end_of_call])
        self._plan = lru_cache(_CACHED_PLANS)(self._make_plan)
        # Made now, since it holds the GIL for a second: in a request, that would stall all others.
        self._compiler = None
        if tokenizer.has_text and (eos := [token for token in eos if token < vocab_size]):
            self._compiler = GrammarCompiler(tokenizer, vocab_size, self._markers.values(), eos)

    @staticmethod
    def may_be_slow(request: Request) -> bool:
        """If so, `of` must be called off the event loop, and always on the same thread."""
        return bool(request.response_format) or (
            isinstance(request, ChatRequest)
            and bool(request.tools or request.continue_final_message)
        )

    def of(self, request: Request, prompt: list[int]) -> Output:
        special = frozenset[int]()
        if request.skip_special_tokens is not False:
            special = self._tokenizer.special_ids
        if not isinstance(request, ChatRequest):
            plan = self._plan(_Demands(False, _schema_of(request)))
            return Output(special, constraint=plan.constraint and plan.constraint.fresh())

        continuing = bool(request.continue_final_message)
        length = _CONTINUED_TOKENS if continuing else _PROMPT_END_TOKENS
        prompt_end = self._tokenizer.spell(prompt[-length:])
        demands = _chat_demands(request, self._thinking(prompt_end, continuing))
        plan = self._plan(demands)
        if plan.constraint and continuing:
            raise BadRequest(
                "continue_final_message excludes response_format, and strict or required tools"
            )
        parser = None
        if plan.template:
            parser = MessageParser(
                plan.template, plan.prefix(prompt_end), plan.tools, demands.parallel
            )
        return Output(
            special - plan.markers if plan.markers else special,
            parser,
            plan.constraint and plan.constraint.fresh(),
            self._chat_ends,
        )

    def _thinking(self, prompt_end: str, continuing: bool) -> Thinking:
        if not (marks := self._format.reasoning):
            return "over"
        if continuing:
            is_open = prompt_end.rfind(marks.open) > prompt_end.rfind(marks.close)
            return "begun" if is_open else "over"
        if prompt_end.rstrip().endswith(marks.open):
            return "begun"
        return "over" if prompt_end.rstrip().endswith(marks.close) else "possible"

    def _make_plan(self, demands: _Demands) -> _OutputPlan:
        output = self._format if demands.is_chat else OutputFormat()
        tools: list[Json] = [_decode(tool, "tools") for tool in demands.tools]
        rules = _rules(demands, [tool["function"] for tool in tools])
        shipped = self._tokenizer.response_template if demands.is_chat and not rules else None
        knows_calls = "tool_calls" in shipped["fields"] if shipped else output.calls
        if tools and not demands.must_call and not knows_calls:
            raise BadRequest(
                "tools cannot be offered to this model, since the format of its tool calls is "
                "unknown: set tool_choice to required, to a function, or to none"
            )
        plan = (
            _OutputPlan(shipped, tools=tools)
            if shipped
            else _own_plan(output, demands, tools, rules)
        )
        if plan.template:
            plan.markers = frozenset(self._tokens_in(json.dumps(plan.template["fields"])).values())
        if rules:
            if not self._compiler:
                raise BadRequest(
                    "response_format and tool_choice need a tokenizer and an end-of-sequence token"
                )
            grammar = GrammarWriter(output, self._markers).write(rules, demands.thinking)
            names = ["response_format"] * isinstance(rules.content, dict) + ["tools"] * bool(tools)
            plan.constraint = self._compiler.compile(grammar, " or ".join(names))
        return plan

    def _tokens_in(self, patterns: str) -> dict[str, int]:
        """The added tokens that some patterns name, such as `<think>` or `[ARGS]`."""
        text = patterns.replace("\\", "")
        return {
            name: token
            for name, token in self._tokenizer.added_tokens.items()
            if name in text and _MARKER.fullmatch(name) and token < self._vocab_size
        }


def _own_plan(
    output: OutputFormat, demands: _Demands, tools: list[Json], rules: Rules | None
) -> _OutputPlan:
    fields, opened_by = {"content": output.content}, ""
    if output.reasoning and demands.thinking != "over":
        fields["reasoning"] = output.reasoning.as_field()
        opened_by = output.reasoning.open if demands.thinking == "begun" else ""
    if tools:
        enforced = (output.spelling or HERMES_SPELLING).as_field()
        fields["tool_calls"] = output.calls if output.calls and not rules else enforced
    template = _NO_ANCHOR | {"fields": fields} if any(fields.values()) else None
    return _OutputPlan(template, tools=tools, opened_by=opened_by)


def _chat_demands(request: ChatRequest, thinking: Thinking) -> _Demands:
    choice = request.tool_choice
    named = choice.function.name if isinstance(choice, NamedToolChoice) else None
    return _Demands(
        is_chat=True,
        schema=_schema_of(request),
        tools=() if choice == "none" else tuple(map(bytes, request.tools or ())),
        must_call=choice == "required" or named is not None,
        only_function=named,
        parallel=request.parallel_tool_calls is not False and named is None,
        thinking=thinking,
    )


def _schema_of(request: Request) -> bytes | None:
    wanted = request.response_format
    if not wanted or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return msgspec.json.encode(_ANY_OBJECT)
    if not (wanted.json_schema and wanted.json_schema.schema):
        raise BadRequest("response_format of type json_schema needs json_schema.schema")
    return bytes(wanted.json_schema.schema)


def _rules(demands: _Demands, functions: list[Json]) -> Rules | None:
    """None if the model may write what it likes."""
    is_strict = any(function.get("strict") for function in functions)
    if not (demands.must_call or demands.schema or is_strict):
        return None
    arguments = {
        function["name"]: _arguments(function, demands.must_call)
        for function in functions
        if demands.only_function in (None, function["name"])
    }
    if demands.must_call:
        return Rules(None, arguments, demands.parallel)
    if not demands.schema:
        return Rules("any", arguments, demands.parallel)
    schema = _as_schema(_decode(demands.schema, "response_format"), "response_format's schema")
    return Rules(schema, arguments, demands.parallel)


def _arguments(function: Json, must_call: bool) -> Json:
    if not (must_call or function.get("strict")):
        return _ANY_OBJECT
    name = f"in tools, {function['name']}'s parameters"
    schema = _as_schema(function.get("parameters") or {"properties": {}}, name)
    # Most clients leave further properties allowed, though a function takes only its parameters.
    is_closed = "properties" in schema and schema.keys().isdisjoint(_COMPOSITIONS)
    return _ANY_OBJECT | ({"additionalProperties": False} if is_closed else {}) | schema


def _as_schema(schema: object, name: str) -> Json:
    if not isinstance(schema, dict):
        raise BadRequest(f"{name} must be a JSON schema, which is an object")
    if _reference_depth(schema) > MAX_REFERENCE_DEPTH:
        raise BadRequest(
            f"{name} has too many $ref: the levels at which they are nested may add up to "
            f"{MAX_REFERENCE_DEPTH}"
        )
    return schema


def _reference_depth(value: object, level: int = 1) -> int:
    """Bounds how deep llguidance recurses when it follows references. Its stack has no guard."""
    if isinstance(value, dict):
        return level * ("$ref" in value) + _reference_depth(list(value.values()), level)
    if isinstance(value, list):
        return sum(_reference_depth(item, level + 1) for item in value)
    return 0


def _decode(text: bytes, name: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadRequest(f"{name} is not valid JSON: {error}") from None
