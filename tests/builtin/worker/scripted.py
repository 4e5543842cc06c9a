"""A real model that behaves as a chat model with tools does: each token decides the next."""

from itertools import pairwise

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.builtin.worker.vocabularies import byte_level, save

TEMPLATE = (
    "{% if tools %}Call these as <tool_call>{name, arguments}</tool_call>: {{ tools | tojson }}"
    "{% endif %}{% for m in messages %}<s>{{ m.role }} {{ m.tool_call_id }} {{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}</s>{% endfor %}"
    "<s>assistant{{ ':' if tools and messages[-1].role == 'user' else '=' }}"
)
ARGUMENTS = {"city": "Oslo", "days": 2}
_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# Each begins with the last token of a prompt. No token stands twice, but for the end.
_SCRIPTS = [
    [
        *(":", "<think>", "Ask", " first.", "</think>", "\n\nOne moment.\n", "<tool_call>"),
        *('\n{"name": "', 'Weather", "arguments": ', '{"city": "Oslo", ', '"days": 2}'),
        *("}\n", "</tool_call>", "</s>"),
    ],
    ["=", "It is", " sunny.", "</s>"],
]


def scripted_model(folder):
    """Its config names another end-of-sequence token than the tokenizer's, which it emits."""
    words = [w for script in _SCRIPTS for w in script[1:-1] if w not in _MARKERS]
    library = save(folder, byte_level(words), added=_MARKERS, chat_template=TEMPLATE)
    ids = {library.decode([token]): token for token in range(len(library))}
    shape = {"hidden_size": 64, "intermediate_size": 16, "num_attention_heads": 4}
    config = LlamaConfig(
        vocab_size=len(library), num_hidden_layers=1, eos_token_id=ids["<s>"], **shape
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(config).requires_grad_(False)
    steps = [step for script in _SCRIPTS for step in pairwise(script)]
    for place, (token, following) in enumerate(steps):
        model.model.embed_tokens.weight[ids[token], place] = 10
        model.lm_head.weight[ids[following], place] = 10
    model.save_pretrained(folder)
    return folder
