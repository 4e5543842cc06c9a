"""New weights and adapters, and how an operator gives them to a server."""

import json

# On a CPU, vLLM gives a request without an adapter the one in its last slot, so that stays empty.
WITH_ADAPTERS = "--enable-lora", "--max-loras=6"
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}
WITH_YARN = f"--hf-overrides={json.dumps({'rope_parameters': YARN | {'rope_theta': 10000}})}"


def write_adapter(folder, layers, hidden, kv_width, seed, deviation=0.3, rank=8):
    """It changes the keys and values, so that blocks computed without it give another answer."""
    import torch
    from safetensors.torch import save_file

    weights, targets = {}, ["k_proj", "v_proj"]
    generator = torch.Generator().manual_seed(seed)
    for layer in layers:
        for target in targets:
            for name, shape in ("A", (rank, hidden)), ("B", (kv_width, rank)):
                key = f"base_model.model.{layer}.self_attn.{target}.lora_{name}.weight"
                weights[key] = deviation * torch.randn(shape, generator=generator)
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def reload_weights(server, folder):
    body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
    server.post("/collective_rpc", body, timeout=600).ok()


def update(server, folder, pause="mode=wait"):
    server.post(f"/pause?{pause}", timeout=600).ok()
    reload_weights(server, folder)
    server.post("/resume").ok()


def load_adapter(server, name, folder):
    server.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)}).ok()


def unload_adapter(server, name):
    server.post("/v1/unload_lora_adapter", {"lora_name": name}).ok()
