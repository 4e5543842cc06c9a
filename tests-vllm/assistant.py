"""A tiny random model with all that a serving team turns on: images, tools, reasoning, adapters."""

import json
import os
import sys
from contextlib import contextmanager

from servers import ENVIRONMENT, vllm_cluster

from kvrelay.integrations.vllm import launch
from kvrelay.testing import Server, launcher, wait_until
from kvrelay.testing.host import reserve_port
from kvrelay.testing.models import tiny_model

NAME = "assistant"
KEY = "the clients' key"
ADAPTERS = "sql", "late"  # the servers start with the first
_IMAGE_TOKENS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
_PARSED_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_VOCABULARY = 258 + len(_IMAGE_TOKENS) + len(_PARSED_TOKENS)
_HIDDEN, _LAYERS, _HEADS, _HEAD_DIM = 64, 2, 4, 64

# Unlike the template in the model's folder, so that a prompt rendered from that one would show.
_TEMPLATE = """\
{%- if tools %}<|start|>tools {{ tools | tojson }}<|end|>{% endif %}
{%- for message in messages %}<|start|>[{{ message.role }}{{ message.tool_call_id }}]
{%- for part in message.content or [] %}
{%- if part.type == "image" %}<image>{% else %}{{ part.text }}{% endif %}
{%- endfor %}
{%- if message.reasoning %}<think>{{ message.reasoning }}</think>{% endif %}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>
{%- endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|start|>[assistant{{ mood }}]<think>
{%- if not enable_thinking %}</think>{% endif %}
{%- endif %}"""


def write_model(folder):
    """Returns the arguments that `vllm serve` needs beside the model, which is folder/model."""
    import torch
    import transformers as hf

    text = tiny_model(folder / "text", head_dim=_HEAD_DIM, vocab_size=_VOCABULARY)
    tokenizer = hf.AutoTokenizer.from_pretrained(text)
    tokenizer.add_special_tokens({"extra_special_tokens": _IMAGE_TOKENS})
    tokenizer.add_tokens(_PARSED_TOKENS)
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 32, "patch_size": 2}
    config = hf.Idefics3Config(
        vision_config=vision | {"initializer_range": 0.2},
        text_config=hf.AutoConfig.from_pretrained(text).to_dict(),
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=None,
        scale_factor=2,
    )
    torch.manual_seed(0)
    _shun_whitespace(model := hf.Idefics3ForConditionalGeneration(config))
    model.save_pretrained(folder / "model")
    edge = {"longest_edge": 32}
    hf.Idefics3Processor(
        hf.Idefics3ImageProcessorPil(size=edge, max_image_size=edge),
        tokenizer,
        image_seq_len=64,
        chat_template=tokenizer.chat_template,
    ).save_pretrained(folder / "model")
    for name in ADAPTERS:
        _write_adapter(folder / name)
    (folder / "template.jinja").write_text(_TEMPLATE)
    return [
        f"--chat-template={folder / 'template.jinja'}",
        "--chat-template-content-format=openai",
        '--default-chat-template-kwargs={"enable_thinking": false}',
        "--enable-auto-tool-choice",
        "--tool-call-parser=hermes",
        "--reasoning-parser=qwen3",
        '--structured-outputs-config={"backend": "xgrammar", "disable_any_whitespace": true}',
        "--enable-lora",
        "--max-loras=2",
        '--limit-mm-per-prompt={"image": 2}',
        f"--lora-modules=sql={folder / 'sql'}",
        "--enable-request-id-headers",
    ]


def _shun_whitespace(model):
    """A tool call's grammar allows any amount. One dimension is kept positive, to act as a bias."""
    text = model.model.text_model
    text.embed_tokens.weight.data[:, 0] = 0.2
    for layer in text.layers:
        layer.self_attn.o_proj.weight.data[0] = layer.mlp.down_proj.weight.data[0] = 0
    model.lm_head.weight.data[list(b" \t\r\n"), 0] = -2000


def _write_adapter(folder, rank=8):
    """It changes the keys and values, so that blocks computed without it give another answer."""
    import torch
    from safetensors.torch import save_file

    weights, targets = {}, ["k_proj", "v_proj"]
    for layer in range(_LAYERS):
        for target in targets:
            stem = f"base_model.model.model.text_model.layers.{layer}.self_attn.{target}"
            weights[f"{stem}.lora_A.weight"] = 0.3 * torch.randn(rank, _HIDDEN)
            weights[f"{stem}.lora_B.weight"] = 0.3 * torch.randn(_HEADS // 2 * _HEAD_DIM, rank)
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))


@contextmanager
def serving(folder):
    """A cluster with two ctx and a gen, and a plain server that has the same flags otherwise."""
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    cluster = vllm_cluster(
        env | {"KVRELAY_API_KEY": KEY},
        ctx=2,
        engine_args=write_model(folder),
        model=str(folder / "model"),
        served_model_name=NAME,
        max_seq_len=2048,
    )
    with _plain_server(cluster.config.generation_servers, env, folder) as plain, cluster:
        wait_until(lambda: plain.is_healthy() or not plain.process.running, "vLLM", timeout=1800)
        assert plain.is_healthy(), (folder / "plain.log").read_text()
        yield cluster, plain


@contextmanager
def _plain_server(section, env, folder):
    arguments = launch.arguments(section, "gen", int(section.urls[0].rpartition(":")[2]))
    kept = [flag for flag in arguments if not flag.startswith(("--kv-", "--port"))]
    env = launch.environment(section) | os.environ | ENVIRONMENT | env | {"TMPDIR": str(folder)}
    with reserve_port() as holder, (folder / "plain.log").open("w") as log:
        url = f"http://127.0.0.1:{(port := holder.getsockname()[1])}"
        argv = [sys.executable, "-m", "vllm.entrypoints.cli.main", *kept, f"--port={port}"]
        server = Server("gen", "plain", url, url)
        server.process = launcher.execute(argv, env=env, output=log.fileno())
        try:
            yield server
        finally:
            server.kill()
