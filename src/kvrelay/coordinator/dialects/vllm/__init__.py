"""vLLM servers. Both legs get the client's own request, joined by `kv_transfer_params`."""
