"""A tiny random model with all that a serving team turns on: images, tools, reasoning, adapters."""

from contextlib import contextmanager

from kvrelay.testing.models import tiny_model
from tests.vllm.servers import vllm_cluster, with_plain_server
from tests.vllm.updates import write_adapter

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
    for seed, name in enumerate(ADAPTERS):
        layers = [f"model.text_model.layers.{layer}" for layer in range(_LAYERS)]
        write_adapter(folder / name, layers, _HIDDEN, _HEADS // 2 * _HEAD_DIM, seed)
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


@contextmanager
def serving(folder):
    """A cluster with two ctx and a gen, and a plain server that has the same flags otherwise."""
    cluster = vllm_cluster(
        {"VLLM_ENABLE_RESPONSES_API_STORE": "1", "KVRELAY_API_KEY": KEY},
        ctx=2,
        engine_args=write_model(folder),
        model=str(folder / "model"),
        served_model_name=NAME,
        max_seq_len=2048,
    )
    with with_plain_server(cluster) as plain:
        yield cluster, plain
