import subprocess
import sys

import pytest

from kvrelay.api import Tokenizer
from kvrelay.api.requests import ChatRequest, CompletionRequest, Message, TextPart
from kvrelay.core.config import ProcessConfig
from kvrelay.core.errors import BadRequest, ConfigError
from kvrelay.core.sampling import SampledToken
from kvrelay.testing import default_model

START, END = 257, 256


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.load(ProcessConfig(model=str(default_model())))


async def test_text_parts_go_through_the_chat_template(tokenizer):
    parts = [TextPart("text", "a"), TextPart("text", "b")]
    tokens = await tokenizer.encode(ChatRequest(messages=[Message("user", parts)]), 100)
    assert tokens == [START, *b"user\na\nb", END, START, *b"assistant\n"]


async def test_a_final_message_can_be_continued(tokenizer):
    request = ChatRequest(messages=[Message("assistant", "So")], continue_final_message=True)
    assert await tokenizer.encode(request, 100) == [START, *b"assistant\nSo"]


@pytest.mark.parametrize(("prompt", "why"), [("", "empty"), ("x" * 10_000, "10000 characters")])
async def test_hopeless_text_is_refused(tokenizer, prompt, why):
    with pytest.raises(BadRequest, match=why):
        await tokenizer.encode(CompletionRequest(prompt=prompt), 100)


def test_logprobs_keep_the_bytes_of_half_a_character(tokenizer):
    entry = tokenizer.logprob(SampledToken(0xC3, -1.0, ((0x20, -0.5), (0xA9, float("-inf")))))
    assert (entry.token, entry.bytes) == ("bytes:\\xc3", [0xC3])
    others = [(other.token, other.logprob) for other in entry.top_logprobs]
    assert others == [(" ", -0.5), ("bytes:\\xa9", -9999)]


async def test_without_a_tokenizer_text_is_refused():
    ids_only = Tokenizer.load(ProcessConfig(model="unused", skip_tokenizer_init=True))
    with pytest.raises(BadRequest, match="skip_tokenizer_init"):
        await ids_only.encode(CompletionRequest(prompt="x"), 100)


def test_a_folder_without_a_tokenizer_is_named(tmp_path):
    with pytest.raises(ConfigError, match=tmp_path.name):
        Tokenizer.load(ProcessConfig(model=str(tmp_path)))


def test_a_coordinator_tokenizes_without_torch():
    program = f"""
import asyncio, sys
import kvrelay.coordinator
from kvrelay.api import Tokenizer
from kvrelay.api.requests import ChatRequest, Message
from kvrelay.core.config import ProcessConfig
tokenizer = Tokenizer.load(ProcessConfig(model={str(default_model())!r}))
assert asyncio.run(tokenizer.encode(ChatRequest(messages=[Message("user", "x")]), 100))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
