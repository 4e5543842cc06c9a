"""A chat's messages and tools: their shapes, and the form in which a chat template reads them."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from kvrelay.http.json_limits import MAX_VALUES, count_values

Json = dict[str, Any]
# Without the characters that end a name in the models' output formats.
ToolName = Annotated[str, Meta(pattern=r'^[^\s\x00-\x1f"\\<>\[\]]{1,256}\Z')]


class Function(Struct):
    name: ToolName
    parameters: Raw = Raw()  # a JSON schema
    strict: bool | None = None


class Tool(Struct):
    function: Function
    type: Literal["function"] = "function"


class FunctionName(Struct):
    name: str


class NamedToolChoice(Struct):
    type: Literal["function"]
    function: FunctionName


class TextPart(Struct):
    type: Literal["text"]
    text: str


class PastFunctionCall(Struct):
    name: str
    arguments: str | Json | None = None


class PastToolCall(Struct):
    function: PastFunctionCall


class ChatMessage(Struct):
    """What is checked of a message. Its other keys reach the template too."""

    role: str
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[PastToolCall] | None = None


def for_template(messages: list[Json]) -> list[Json]:
    """Templates expect text where OpenAI allows parts, and objects where it has JSON in strings."""
    values = 0

    def with_decoded_arguments(call: Json) -> Json:
        nonlocal values
        arguments = call["function"].get("arguments") or {}
        if isinstance(arguments, str):
            values += count_values(arguments.encode(), MAX_VALUES - values)
            arguments = _decoded_if_valid(arguments)
        return call | {"function": call["function"] | {"arguments": arguments}}

    prepared = []
    for given in messages:
        message = {key: value for key, value in given.items() if value is not None}
        if message["role"] == "developer":
            message["role"] = "system"
        if not isinstance(content := message.setdefault("content", ""), str):
            message["content"] = "\n".join(part["text"] for part in content)
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = list(map(with_decoded_arguments, calls))
        prepared.append(message)
    return prepared


def _decoded_if_valid(arguments: str) -> Any:
    """Agents send back whatever the model wrote, even a call that `max_tokens` cut short."""
    try:
        return msgspec.json.decode(arguments)
    except msgspec.DecodeError:
        return arguments
