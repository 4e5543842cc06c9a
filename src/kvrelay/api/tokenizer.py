"""Prompts into tokens and tokens into text: one implementation, so router and workers agree."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kvrelay.api.logs import adopt_hugging_face_logs
from kvrelay.api.replies import Alternative, TokenLogprob
from kvrelay.api.requests import ChatRequest, Message, Request
from kvrelay.core.config import ProcessConfig
from kvrelay.core.errors import BadRequest, ConfigError
from kvrelay.core.sampling import SampledToken

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_BROKEN = "\N{REPLACEMENT CHARACTER}"

# Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + at): byte for at, byte in enumerate(b for b in range(256) if b not in _PRINTABLE)
}


class Tokenizer:
    """Stands in under `skip_tokenizer_init`: prompts are token ids, and tokens have no text."""

    @staticmethod
    def load(config: ProcessConfig) -> "Tokenizer":
        """Blocking."""
        return Tokenizer() if config.skip_tokenizer_init else _TextTokenizer(config)

    async def encode(self, request: Request, max_seq_len: int) -> list[int]:
        """The tokens of a request that has one prompt, computed off the event loop."""
        raise BadRequest("with skip_tokenizer_init, the prompt must be token ids")

    def decode(self, tokens: list[int]) -> str:
        return ""

    def logprob(self, sampled: SampledToken) -> TokenLogprob:
        picked = self._alternative(sampled.token_id, sampled.logprob or 0.0)
        others = [self._alternative(*pair) for pair in sampled.top_logprobs]
        return TokenLogprob(picked.token, picked.logprob, picked.bytes, others)

    def _alternative(self, token: int, logprob: float) -> Alternative:
        raw = self._bytes(token)
        try:
            text = raw.decode()
        except UnicodeDecodeError:  # part of a character, in OpenAI's spelling
            text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
        return Alternative(text, max(_LOWEST_LOGPROB, logprob), list(raw))

    def _bytes(self, token: int) -> bytes:
        return b"token_id:%d" % token


class _TextTokenizer(Tokenizer):
    def __init__(self, config: ProcessConfig) -> None:
        model = config.model
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        adopt_hugging_face_logs(config)
        # AutoTokenizer would import torch.
        from transformers import PreTrainedTokenizerFast

        try:
            self._templates: Any = PreTrainedTokenizerFast.from_pretrained(model)
        except Exception as error:
            raise ConfigError(
                f"cannot load the tokenizer of {model!r} (without one, set skip_tokenizer_init): "
                + " ".join(str(error).split())
            ) from None
        self._backend = self._templates.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._longest_token = max(map(len, self._backend.get_vocab()))
        self._anchor: list[int] = self._backend.encode("a", add_special_tokens=False).ids
        self._threads = ThreadPoolExecutor(4, "tokenizer")

    async def encode(self, request: Request, max_seq_len: int) -> list[int]:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self._encode, request, max_seq_len)

    def decode(self, tokens: list[int]) -> str:
        text: str = self._backend.decode(tokens, skip_special_tokens=True)
        return text

    def _encode(self, request: Request, max_seq_len: int) -> list[int]:
        chat = isinstance(request, ChatRequest)
        text = self._render(request) if isinstance(request, ChatRequest) else str(request.prompt)
        if len(text) > max_seq_len * self._longest_token:  # spares seconds of tokenizing
            raise BadRequest(
                f"the prompt is too long: its {len(text)} characters cannot fit "
                f"the maximum context length of {max_seq_len} tokens"
            )
        special = not chat if request.add_special_tokens is None else request.add_special_tokens
        # Only the batch calls let go of the GIL.
        tokens: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=special)[
            0
        ].ids
        if not tokens:
            raise BadRequest("the prompt is empty")
        return tokens

    def _render(self, request: ChatRequest) -> str:
        from jinja2 import TemplateError
        from transformers.utils.chat_template_utils import render_jinja_template

        if not self._templates.chat_template:
            raise BadRequest("this model has no chat template: use /v1/completions")
        continuing = bool(request.continue_final_message)
        variables = self._templates.special_tokens_map | (request.chat_template_kwargs or {})
        if reserved := variables.keys() & {"tools", "documents", "return_assistant_tokens_mask"}:
            raise BadRequest(f"chat_template_kwargs may not set {min(reserved)}")
        render: Callable[..., Any] = render_jinja_template
        try:
            (text,), _ = render(
                conversations=[[_plain(message) for message in request.messages or ()]],
                chat_template=self._templates.get_chat_template(),
                add_generation_prompt=not continuing and request.add_generation_prompt is not False,
                continue_final_message=continuing,
                **variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            # Only the template's own complaints are passed on: others quote the prompt.
            cause = error if isinstance(error, TemplateError) else type(error).__name__
            raise BadRequest(f"the model's chat template refused the messages: {cause}") from None
        return str(text)

    def _bytes(self, token: int) -> bytes:
        # Behind an anchor, since a leading space is dropped at the start of a text.
        decode = self._backend.decode
        skipped = len(decode(self._anchor))
        text: str = decode([*self._anchor, token], skip_special_tokens=False)[skipped:]
        if _BROKEN not in text:
            return text.encode()
        spelling: str = self._backend.id_to_token(token)
        if spelling.startswith("<0x"):
            return bytes.fromhex(spelling[3:-1])
        if _BYTES.keys() >= set(spelling):
            return bytes(_BYTES[character] for character in spelling)
        return text.encode()


def _plain(message: Message) -> dict[str, str]:
    content = message.content or ""
    text = content if isinstance(content, str) else "\n".join(part.text for part in content)
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": text} | ({"name": message.name} if message.name else {})
