"""Transformers' own answers, to compare ours with."""


def reference_tokens(model, prompts, max_tokens):
    """Each prompt's greedy float32 continuation from `generate()`, as with `ignore_eos`."""
    import torch
    from transformers import AutoModelForCausalLM, GenerationConfig

    # Only eager attention honours every model's soft cap and sinks.
    reference = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )
    reference.generation_config = GenerationConfig(do_sample=False, max_new_tokens=max_tokens)
    outputs = []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        output = reference.generate(ids, attention_mask=torch.ones_like(ids))
        outputs.append(output[0, len(prompt) :].tolist())
    return outputs
