import json
import shutil

import pytest
from transformers import AutoTokenizer, GPT2Config

from kvrelay.builtin.openai.requests import ChatRequest, CompletionRequest, parse_request
from kvrelay.builtin.text.tokenizer import Tokenizer
from kvrelay.core.config import ProcessConfig
from kvrelay.core.errors import BadRequest, ConfigError
from kvrelay.core.sampling import SampledToken
from kvrelay.testing import default_model

START, END = 257, 256


def chat(role="user", content="x", **fields):
    return ChatRequest(messages=[{"role": role, "content": content}], **fields)


def with_template(template):
    return Tokenizer.load(ProcessConfig(model=str(default_model()), chat_template=str(template)))


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.load(ProcessConfig(model=str(default_model())))


async def test_text_parts_go_through_the_chat_template(tokenizer):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    tokens = await tokenizer.encode(chat(content=parts), 100)
    assert tokens == [START, *b"user\na\nb", END, START, *b"assistant\n"]


async def test_a_final_message_can_be_continued(tokenizer):
    request = chat("assistant", "So", continue_final_message=True)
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


def test_a_config_without_a_tokenizers_files_is_refused(tmp_path):
    GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="skip_tokenizer_init"):
        Tokenizer.load(ProcessConfig(model=str(tmp_path)))


async def test_a_folder_with_only_a_vocabulary_and_merges_has_autotokenizers_ids(tmp_path):
    GPT2Config().save_pretrained(tmp_path)
    pieces = ["a", "b", "Ġ", "ab", "Ġab", "<|endoftext|>"]
    (tmp_path / "vocab.json").write_text(json.dumps({piece: i for i, piece in enumerate(pieces)}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\nĠ ab\n")
    tokenizer = Tokenizer.load(ProcessConfig(model=str(tmp_path)))
    assert await tokenizer.encode(CompletionRequest(prompt="ab ab b"), 100) == [3, 4, 2, 1]


@pytest.mark.hub
async def test_a_tokenizers_class_overrides_its_file_as_in_transformers():
    model, text = "HuggingFaceTB/SmolLM2-135M-Instruct", "Steps:\n\n1. go"
    tokens = await Tokenizer.load(ProcessConfig(model=model)).encode(
        CompletionRequest(prompt=text), 99
    )
    assert tokens == AutoTokenizer.from_pretrained(model).encode(text)


async def test_a_template_reads_the_tools_and_every_key_of_a_message():
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}|{{ m.content }}|"
        "{{ m.reasoning_content }}|{{ m.tool_call_id }}|{{ m.mood }}|{{ 'tool_calls' in m }}"
        "{% for call in m.tool_calls %}{{ call.id }}{{ call.function.arguments | tojson }}"
        "{% endfor %}{% endfor %}{{ reasoning_effort }}"
    )

    def history(arguments, **absent):
        call = {"id": "c1", "function": {"name": "f", "arguments": arguments}}
        cut_short = {"id": "c2", "function": {"name": "f", "arguments": '{"a'}}
        return [
            {"role": "user", "content": "Hi", "mood": "glad", **absent},
            {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call, cut_short]},
            {"role": "tool", "content": "4", "tool_call_id": "c1"},
        ]

    fields = {"tools": [{"function": {"z": 1, "name": "f"}}], "reasoning_effort": "low"}
    body = {"messages": history('{"b": "é", "a": 1}', tool_calls=[], tool_call_id=None), **fields}
    request = parse_request(json.dumps(body).encode(), ChatRequest)
    expected = AutoTokenizer.from_pretrained(default_model()).apply_chat_template(
        history({"b": "é", "a": 1}), chat_template=template, tokenize=False, **fields
    )
    assert bytes(await with_template(template).encode(request, 999)).decode() == expected


async def test_control_tokens_in_messages_stay_text_if_the_tokenizer_asks(tmp_path):
    library = AutoTokenizer.from_pretrained(default_model(), sanitize_control_tokens=True)
    library.save_pretrained(tmp_path)
    tokens = await Tokenizer.load(ProcessConfig(model=str(tmp_path))).encode(
        chat(content="<|end|>"), 99
    )
    assert tokens == [START, *b"user\n<|end|>", END, START, *b"assistant\n"]


@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
        {"chat_template_kwargs": {"tokenize": True}},
        {"reasoning_effort": "high"},
    ],
)
async def test_what_a_template_cannot_honour_is_refused_by_name(tokenizer, fields):
    with pytest.raises(BadRequest, match=next(iter(fields))):
        await tokenizer.encode(chat(**fields), 100)


async def test_the_chat_template_setting_reads_a_file_as_windows_saves_it(tmp_path):
    (path := tmp_path / "chat.jinja").write_bytes(b"\xef\xbb\xbfQ:\r\n{{ messages[0].content }}")
    assert await with_template(path).encode(chat(), 100) == list(b"Q:\nx")


@pytest.mark.parametrize(("setting", "why"), [("no.jinja", "no.jinja"), ("\n{% if %}", "line 2")])
def test_a_bad_chat_template_stops_the_start(setting, why):
    with pytest.raises(ConfigError, match=why):
        with_template(setting)


async def test_a_template_may_be_in_chat_template_json_alone(tmp_path):
    shutil.copytree(default_model(), tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").unlink()
    config = ProcessConfig(model=str(tmp_path))
    with pytest.raises(BadRequest, match="no chat template"):
        await Tokenizer.load(config).encode(chat(), 100)
    file = tmp_path / "chat_template.json"
    file.write_text(json.dumps({"chat_template": "Q: {{ messages[0].content }}"}))
    assert await Tokenizer.load(config).encode(chat(), 100) == list(b"Q: x")
    file.write_text("{")
    with pytest.raises(ConfigError, match=r"chat_template\.json"):
        Tokenizer.load(config)


async def test_the_tokenizer_may_be_another_folders():
    config = ProcessConfig(model="/no/such/model", tokenizer=str(default_model()))
    assert await Tokenizer.load(config).encode(CompletionRequest(prompt="ab"), 9) == list(b"ab")
