"""OpenAI's requests: the fields that we honour, their limits, and those that we refuse."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from kvrelay.api.handoff import DisaggregatedParams, KVTransferParams
from kvrelay.core.errors import BadRequest

MAX_CHOICES = 128  # prompts times n
MAX_SALT_BYTES = 1024

TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
TokenCount = Annotated[int, Meta(ge=1, lt=2**31)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Stop = Annotated[str, Meta(max_length=1024)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
Prompt = str | list[int]


class StreamOptions(Struct, omit_defaults=True):
    include_usage: bool | None = None


class BaseRequest(Struct, kw_only=True, omit_defaults=True):
    """Null means absent throughout, as it does to OpenAI."""

    model: Annotated[str, Meta(max_length=1024)] | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    min_tokens: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    ignore_eos: bool | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=32)] | None = None
    stop_token_ids: Annotated[list[TokenId], Meta(max_length=1024)] | None = None

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[dict[TokenId, Bias], Meta(max_length=1024)] | None = None

    cache_salt: str | None = None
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


class CompletionRequest(BaseRequest, kw_only=True, omit_defaults=True):
    prompt: str | list[TokenId | str | list[TokenId]] | None = None
    logprobs: Alternatives | None = None

    def prompts(self) -> list[Prompt]:
        prompt: Any = self.prompt
        if isinstance(prompt, str):
            return [prompt]
        kinds = set(map(type, prompt or ()))
        if len(kinds) != 1:
            raise BadRequest("prompt must be a string, token ids, or a list of one or the other")
        return [prompt] if kinds == {int} else list(prompt)


class TextPart(Struct):
    type: Literal["text"]
    text: str


class Message(Struct, omit_defaults=True):
    role: str
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: Annotated[list[Any], Meta(max_length=0)] | None = None


class ChatRequest(BaseRequest, kw_only=True, omit_defaults=True):
    messages: list[Message] | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None


Request = CompletionRequest | ChatRequest
PATHS: dict[type[Request], str] = {
    CompletionRequest: "/v1/completions",
    ChatRequest: "/v1/chat/completions",
}

_LEG_FIELDS = frozenset(
    ["disaggregated_params", "kv_transfer_params", "prompt_token_ids", "resume", "heartbeat_ms"]
)

# Fields that would change the answer, and the value, if any, at which each does not. Null, false
# and an empty list or string never do.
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
    "prompt_logprobs": (),
    "reasoning_effort": ("none",),
    "regex": (),
    "response_format": ({"type": "text"},),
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

_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_DECODERS = {shape: msgspec.json.Decoder(shape) for shape in PATHS}


def parse_request(body: bytes, shape: type[Request], *, accept_legs: bool) -> Request:
    """Decode and check a body. Fields that we have never heard of are ignored."""
    try:
        fields = _FIELDS.decode(body)
        if not accept_legs:
            for name in _LEG_FIELDS.intersection(fields):
                if msgspec.json.decode(fields[name]) is not None:
                    raise BadRequest(f"{name} is for the coordinator to set, not for clients")
        for name in _UNSUPPORTED.keys() & fields:
            value = msgspec.json.decode(fields[name])
            if value is not False and value not in (None, [], "", *_UNSUPPORTED[name]):
                raise BadRequest(f"{name} is not supported")
        request: Request = _DECODERS[shape].decode(body)
    except msgspec.ValidationError as error:
        raise BadRequest(f"invalid request: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadRequest(f"the body is not valid JSON: {error}") from None
    if request.skip_special_tokens is False:
        raise BadRequest("skip_special_tokens: false is not supported")
    if request.cache_salt and len(request.cache_salt.encode()) > MAX_SALT_BYTES:
        raise BadRequest(f"cache_salt is longer than the limit of {MAX_SALT_BYTES} bytes")
    if isinstance(request, ChatRequest):
        _check_chat(request)
    return request


def _check_chat(request: ChatRequest) -> None:
    if not request.messages and request.prompt_token_ids is None:
        raise BadRequest("messages must hold at least one message")
    if request.top_logprobs and not request.logprobs:
        raise BadRequest("top_logprobs needs logprobs to be true")
    if request.continue_final_message and request.add_generation_prompt:
        raise BadRequest("continue_final_message and add_generation_prompt exclude each other")
