"""The KV cache. All but `pool`, which holds the tensors, runs without torch."""
