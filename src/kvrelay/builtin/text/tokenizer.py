"""Prompts into tokens and tokens into text, as transformers does it."""

import asyncio
import logging
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from inspect import signature
from pathlib import Path
from types import MappingProxyType
from typing import Any

import msgspec

from kvrelay.builtin.openai.chat import Json, for_template
from kvrelay.builtin.openai.replies import Alternative, TokenLogprob
from kvrelay.builtin.openai.requests import ChatRequest, Request
from kvrelay.core.config import ProcessConfig
from kvrelay.core.errors import BadRequest, ConfigError
from kvrelay.core.sampling import SampledToken

log = logging.getLogger(__name__)

_HELLO = {"role": "user", "content": "Hello"}
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_BROKEN = "\N{REPLACEMENT CHARACTER}"

# Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + at): byte for at, byte in enumerate(b for b in range(256) if b not in _PRINTABLE)
}


class Tokenizer:
    """Stands in under `skip_tokenizer_init`: prompts are token ids, and tokens have no text."""

    has_text = False
    has_byte_fallback = False
    eos_token_id: int | None = None
    special_ids: frozenset[int] = frozenset()
    added_tokens: Mapping[str, int] = MappingProxyType({})
    template_source = ""  # of all its chat templates
    response_template: Json | None = None  # how its model's messages are read, if it says

    @staticmethod
    def load(config: ProcessConfig) -> "Tokenizer":
        """Blocking."""
        return Tokenizer() if config.skip_tokenizer_init else _TextTokenizer(config)

    async def encode(self, request: Request, max_seq_len: int) -> list[int]:
        """The tokens of a request that has one prompt, computed off the event loop."""
        raise BadRequest("with skip_tokenizer_init, the prompt must be token ids")

    def spell(self, tokens: list[int]) -> str:
        """With the special tokens."""
        return ""

    def knows(self, token: int) -> bool:
        """A model may have more rows of embeddings than its tokenizer has tokens."""
        return False

    def bytes_of(self, token: int) -> bytes:
        """As it is in the middle of a text."""
        return b"token_id:%d" % token

    def bytes_after(self, previous: int | None, token: int) -> bytes:
        """What it adds to a text. Whether that begins with a space can depend on `previous`."""
        head = [] if previous is None else [previous]
        before, text = self.spell(head), self.spell([*head, token])
        if _BROKEN in before or _BROKEN in text:
            return self.bytes_of(token)
        return text[len(before) :].encode()

    def name_of(self, token: int) -> str:
        return _name(self.bytes_of(token))

    def logprob(self, sampled: SampledToken, alternatives: int | None = None) -> TokenLogprob:
        picked = self._alternative(sampled.token_id, sampled.logprob or 0.0)
        others = [self._alternative(*pair) for pair in sampled.top_logprobs[:alternatives]]
        return TokenLogprob(picked.token, picked.logprob, picked.bytes, others)

    def _alternative(self, token: int, logprob: float) -> Alternative:
        raw = self.bytes_of(token)
        return Alternative(_name(raw), max(_LOWEST_LOGPROB, logprob), list(raw))


class _TextTokenizer(Tokenizer):
    has_text = True

    def __init__(self, config: ProcessConfig) -> None:
        self._library = library = _open(config)
        self._backend = backend = library.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        vocabulary, added = backend.get_vocab(), backend.get_added_tokens_decoder()
        if len(vocabulary) <= len(added):  # what AutoTokenizer makes of a folder without its files
            raise ConfigError(_cannot_load(config, "it has no vocabulary"))
        self._longest_token = max(map(len, vocabulary))
        self._anchor = self.encode_text("a")
        self._anchor_length = len(self.spell(self._anchor))
        self._threads = ThreadPoolExecutor(4, "tokenizer")
        self.has_byte_fallback = "<0x80>" in vocabulary
        self.eos_token_id = library.eos_token_id
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        self.added_tokens = {token.content: i for i, token in added.items()}
        self.response_template = library.response_template
        setting = config.chat_template
        self._own_template = _read_template(setting, library) if setting else None
        source = self._own_template or library.chat_template or ""
        self.template_source = source if isinstance(source, str) else "\n".join(source.values())

    async def encode(self, request: Request, max_seq_len: int) -> list[int]:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self._encode, request, max_seq_len)

    def encode_text(self, text: str) -> list[int]:
        """Blocking, and with no special tokens added."""
        tokens: list[int] = self._backend.encode(text, add_special_tokens=False).ids
        return tokens

    def spell(self, tokens: list[int]) -> str:
        # Some decoders panic when they are given nothing.
        known = list(filter(self.knows, tokens))
        return self._backend.decode(known, skip_special_tokens=False) if known else ""

    def knows(self, token: int) -> bool:
        return self._backend.id_to_token(token) is not None

    def bytes_of(self, token: int) -> bytes:
        # Behind an anchor, since a leading space is dropped at the start of a text.
        both: str = self._backend.decode([*self._anchor, token], skip_special_tokens=False)
        if _BROKEN not in both:
            return both[self._anchor_length :].encode()
        spelling: str = self._backend.id_to_token(token)
        if spelling.startswith("<0x"):
            return bytes.fromhex(spelling[3:-1])
        if _BYTES.keys() >= set(spelling):
            return bytes(_BYTES[character] for character in spelling)
        return both[self._anchor_length :].encode()

    def _encode(self, request: Request, max_seq_len: int) -> list[int]:
        chat = isinstance(request, ChatRequest)
        text = self._render(request) if isinstance(request, ChatRequest) else str(request.prompt)
        if len(text) > max_seq_len * self._longest_token:  # spares seconds of tokenizing
            raise _too_long(f"{len(text)} characters", max_seq_len)
        special = not chat if request.add_special_tokens is None else request.add_special_tokens
        # Only the batch calls let go of the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=special)
        if len(encoding) > max_seq_len:
            raise _too_long(f"{len(encoding)} tokens", max_seq_len)
        if not len(encoding):
            raise BadRequest("the prompt is empty")
        # A tokenizer may ask that control tokens in messages be plain text.
        escapes = self._library.init_kwargs.get("sanitize_control_tokens")
        if escapes and isinstance(request, ChatRequest):
            return list(self._render(request, tokenize=True, return_dict=False))
        return list(encoding.ids)

    def _render(self, request: ChatRequest, tokenize: bool = False, **options: Any) -> Any:
        from jinja2 import TemplateError

        if not self.template_source:
            raise BadRequest("this model has no chat template: set chat_template, or use a prompt")
        continuing = bool(request.continue_final_message)
        messages, variables = for_template(request.messages or []), self._variables(request)
        try:
            return self._library.apply_chat_template(
                messages,
                tools=list(map(msgspec.json.decode, request.tools or ())) or None,
                chat_template=self._own_template,
                add_generation_prompt=not continuing and request.add_generation_prompt is not False,
                continue_final_message=continuing,
                tokenize=tokenize,
                **options,
                **variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            # Only the template's own complaints are passed on: others quote the prompt.
            cause = error if isinstance(error, TemplateError) else type(error).__name__
            raise BadRequest(f"the model's chat template refused the messages: {cause}") from None

    def _variables(self, request: ChatRequest) -> Json:
        variables = request.chat_template_kwargs or {}
        arguments = signature(self._library.apply_chat_template).parameters.keys()
        if reserved := variables.keys() & arguments:
            raise BadRequest(f"chat_template_kwargs may not set {min(reserved)}")
        if effort := request.reasoning_effort:
            if "reasoning_effort" in self.template_source:
                return {"reasoning_effort": effort} | variables
            if "enable_thinking" in self.template_source:
                return {"enable_thinking": effort != "none"} | variables
            if effort != "none":
                raise BadRequest("reasoning_effort is not supported by this model's chat template")
        return variables


def _open(config: ProcessConfig) -> Any:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    import transformers

    name = config.tokenizer or config.model
    revision = config.tokenizer_revision or (config.revision if name == config.model else None)
    try:
        library = transformers.AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=False
        )
    except Exception as error:
        raise ConfigError(_cannot_load(config, " ".join(str(error).split()))) from None
    if not isinstance(library, transformers.PreTrainedTokenizerFast):
        reason = f"{type(library).__name__} is not built on the tokenizers library"
        raise ConfigError(_cannot_load(config, reason))
    if not (config.chat_template or library.chat_template):
        library.chat_template = _processors_template(name, revision)
    return library


def _processors_template(name: str, revision: str | None) -> Any:
    """A model that also takes images may have it only where AutoTokenizer does not look."""
    from transformers import ProcessorMixin

    try:
        processor, _ = ProcessorMixin.get_processor_dict(name, revision=revision)
    except Exception as error:  # the hub and JSON have their own kinds
        raise ConfigError(
            f"cannot read the chat_template.json or processor_config.json of {name!r} "
            f"(to do without, set chat_template): {error!r}"
        ) from None
    return processor.get("chat_template")


def _cannot_load(config: ProcessConfig, reason: str) -> str:
    return (
        f"cannot load the tokenizer of {config.tokenizer or config.model!r} "
        f"(without one, set skip_tokenizer_init): {reason}"
    )


def _read_template(setting: str, library: Any) -> str:
    """The setting is a template, or the path of one."""
    from jinja2 import TemplateSyntaxError

    try:
        is_inline = "{{" in setting or "{%" in setting
        source = setting if is_inline else Path(setting).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot read chat_template: {error}") from None
    if not source.strip():
        raise ConfigError(f"chat_template: {setting} is empty")
    try:
        library.apply_chat_template([_HELLO], chat_template=source, tokenize=False)
    except TemplateSyntaxError as error:
        raise ConfigError(f"chat_template, line {error.lineno}: {error.message}") from None
    except Exception as error:  # it may want other messages than these
        log.warning("chat_template refuses a chat of one user's message: %s", error)
    return source


def _too_long(size: str, max_seq_len: int) -> BadRequest:
    return BadRequest(
        f"the prompt is too long: its {size} cannot fit "
        f"the maximum context length of {max_seq_len} tokens"
    )


def _name(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:  # part of a character, in OpenAI's spelling
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
