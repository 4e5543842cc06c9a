"""OpenAI's requests: the fields that we honour, their limits, and those that we refuse."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from kvrelay.builtin.openai.chat import ChatMessage, Function, Json, NamedToolChoice, Tool
from kvrelay.core.errors import BadRequest
from kvrelay.core.handoff import DisaggregatedParams
from kvrelay.core.relayed import MAX_CHOICES, Relayed
from kvrelay.core.sampling import MinP, RepetitionPenalty, Temperature, TopK, TopP
from kvrelay.core.ticket import Ticket
from kvrelay.http import json_limits
from kvrelay.http.token_ids import TokenId, decode_ids, decode_prompts

MAX_SALT_BYTES = 1024
MAX_MESSAGES = 10_000
MAX_TOOLS = 512

TokenCount = Annotated[int, Meta(ge=0, lt=2**31)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Stop = Annotated[str, Meta(max_length=1024)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
Prompt = str | list[int]


class StreamOptions(Struct, omit_defaults=True):
    include_usage: bool | None = None


class JsonSchema(Struct, omit_defaults=True):
    schema: Raw = Raw()


class ResponseFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class KVTransferParams(Struct):
    """vLLM's form of a hand-off. Its routers copy ctx's object to gen unread, with the tickets."""

    do_remote_decode: bool | None = False
    do_remote_prefill: bool | None = False
    tickets: list[Ticket] = []  # one for each choice


class BaseRequest(Struct, kw_only=True, omit_defaults=True):
    """Null means absent throughout, as it does to OpenAI.

    Schemas and tools stay undecoded, since their bytes are the key of a compiled grammar.
    """

    model: Annotated[str, Meta(max_length=1024)] | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    min_tokens: TokenCount | None = None
    ignore_eos: bool | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=32)] | None = None
    stop_token_ids: Annotated[list[TokenId], Meta(max_length=1024)] | None = None

    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: TopP | None = None
    min_p: MinP | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    logit_bias: Annotated[dict[TokenId, Bias], Meta(max_length=1024)] | None = None
    response_format: ResponseFormat | None = None

    prompt_logprobs: Alternatives | None = None
    cache_salt: str | None = None
    priority: Any = None  # only an integer counts: other servers' clients send names
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    return_timings: bool | None = None

    # Only a leg has these.
    disaggregated_params: DisaggregatedParams | None = None
    kv_transfer_params: KVTransferParams | None = None
    prompt_token_ids: list[TokenId] | None = None  # stands in for `prompt` or `messages`
    resume: list[TokenId] | None = None  # output that the client already has
    heartbeat_ms: Annotated[int, Meta(ge=10, lt=2**31)] | None = None  # for signs of progress
    tokenize_only: bool | None = None
    relayed: Relayed | None = None

    @property
    def output_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class CompletionRequest(BaseRequest, kw_only=True, omit_defaults=True):
    prompt: str | list[TokenId | str | list[TokenId]] | None = None
    logprobs: Alternatives | None = None
    echo: bool | None = None

    @property
    def alternatives(self) -> int | None:
        """How many to list beside each token of the output. None asks for no log probabilities."""
        return self.logprobs

    @property
    def prompt_alternatives(self) -> int | None:
        """The same for the prompt, which two fields can ask for."""
        asked = self.prompt_logprobs, self.logprobs if self.echo else None
        return max((count for count in asked if count is not None), default=None)

    def prompts(self) -> list[Prompt]:
        prompt: Any = self.prompt
        if isinstance(prompt, str):
            return [prompt]
        kinds = set(map(type, prompt or ()))
        if len(kinds) != 1:
            raise BadRequest("prompt must be a string, token ids, or a list of one or the other")
        return [prompt] if kinds == {int} else list(prompt)


class ChatRequest(BaseRequest, kw_only=True, omit_defaults=True):
    messages: Annotated[list[Json], Meta(max_length=MAX_MESSAGES)] | None = None
    tools: Annotated[list[Raw], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Annotated[str, Meta(max_length=64)] | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json | None = None

    @property
    def alternatives(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None

    @property
    def prompt_alternatives(self) -> int | None:
        return self.prompt_logprobs


Request = CompletionRequest | ChatRequest
PATHS: dict[type[Request], str] = {
    CompletionRequest: "/v1/completions",
    ChatRequest: "/v1/chat/completions",
}

# Fields that would change the answer, and the value, if any, at which each does not. Null, false
# and an empty list or string never do. Those that one route has are refused on the other.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_token_ids": (),
    "bad_words": (),
    "best_of": (1,),
    "chat_template": (),
    "documents": (),
    "ebnf": (),
    "echo": (),
    "function_call": ("none", "auto"),
    "functions": (),
    "grammar": (),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (),
    "json_schema": (),
    "length_penalty": (1,),
    "logits_processors": (),
    "lora_path": (),
    "lora_request": (),
    "modalities": (["text"],),
    "no_repeat_ngram_size": (0,),
    "no_stop_trim": (),
    "num_beams": (1,),
    "prompt_embeds": (),
    "reasoning_effort": ("none",),
    "regex": (),
    "return_hidden_states": (),
    "stop_regex": (),
    "structured_outputs": (),
    "suffix": (),
    "tool_choice": ("none", "auto"),
    "tools": (),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (),
    "verbosity": (),
    "web_search_options": (),
}

_REFUSED = {shape: _UNSUPPORTED.keys() - shape.__struct_fields__ for shape in PATHS}
_ID_FIELDS = {"prompt": decode_prompts, "prompt_token_ids": decode_ids, "resume": decode_ids}
_FIELDS = msgspec.json.Decoder(dict[str, Raw])
_DECODERS = {shape: msgspec.json.Decoder(shape) for shape in PATHS}


class _Chat(Struct):
    """The parts of a chat that `ChatRequest` keeps as they were sent."""

    messages: list[ChatMessage] | None = None
    tools: list[Tool] | None = None


def parse_request(body: bytes, shape: type[Request]) -> Request:
    """Decode and check a body. Fields that we have never heard of are ignored."""
    most = json_limits.MAX_VALUES + json_limits.MAX_TOKEN_IDS
    values = 0 if json_limits.is_surely_small(body) else json_limits.count_values(body, most)
    try:
        fields = _FIELDS.decode(body)
        if is_long := values > json_limits.MAX_VALUES:
            for name in fields.keys() & _ID_FIELDS:
                values -= json_limits.count_values(bytes(fields[name]), most)
            json_limits.check_values(values)
        _refuse_fields(fields, shape)
        request: Request = _decode_long(fields, shape) if is_long else _DECODERS[shape].decode(body)
        if isinstance(request, ChatRequest):
            tools = msgspec.json.decode(body, type=_Chat).tools or []
            _check_chat(request)
            _check_tool_choice(request, [tool.function for tool in tools])
    except msgspec.ValidationError as error:
        raise BadRequest(f"invalid request: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        reason = json_limits.why_invalid(body, error)
        raise BadRequest(f"the body is not valid JSON: {reason}") from None
    if request.cache_salt and len(request.cache_salt.encode()) > MAX_SALT_BYTES:
        raise BadRequest(f"cache_salt is longer than the limit of {MAX_SALT_BYTES} bytes")
    echoes = isinstance(request, CompletionRequest) and request.echo
    if request.output_limit == 0 and not echoes and request.prompt_logprobs is None:
        raise BadRequest("max_tokens may be 0 only with echo or prompt_logprobs")
    return request


def _decode_long(fields: dict[str, Raw], shape: type[Request]) -> Request:
    """Decoding a million token ids in one call would hold the GIL for a tenth of a second."""
    named = fields.keys() & _ID_FIELDS & set(shape.__struct_fields__)
    lists = {name: ids for name in named if (ids := _ID_FIELDS[name](fields[name]))}
    rest: Request = _DECODERS[shape].decode(msgspec.json.encode(fields | dict.fromkeys(lists)))
    return replace(rest, **lists)


def _refuse_fields(fields: dict[str, Raw], shape: type[Request]) -> None:
    for name in fields.keys() & _REFUSED[shape]:
        value = msgspec.json.decode(fields[name])
        if value is not False and value not in (None, [], "", *_UNSUPPORTED[name]):
            raise BadRequest(f"{name} is not supported on {PATHS[shape]}")


def _check_chat(request: ChatRequest) -> None:
    if not request.messages and request.prompt_token_ids is None:
        raise BadRequest("messages must hold at least one message")
    if request.top_logprobs and not request.logprobs:
        raise BadRequest("top_logprobs needs logprobs to be true")
    if request.continue_final_message and request.add_generation_prompt:
        raise BadRequest("continue_final_message and add_generation_prompt exclude each other")


def _check_tool_choice(request: ChatRequest, functions: list[Function]) -> None:
    names, choice = {function.name for function in functions}, request.tool_choice
    if len(names) < len(functions):
        raise BadRequest("tools has two functions of the same name")
    if choice == "required" and not names:
        raise BadRequest("tool_choice is required, but tools is empty")
    if isinstance(choice, NamedToolChoice) and choice.function.name not in names:
        raise BadRequest("tool_choice names a function that is not in tools")
