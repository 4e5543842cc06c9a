"""Workers that are vLLM servers. The coordinator passes their requests and replies through."""
