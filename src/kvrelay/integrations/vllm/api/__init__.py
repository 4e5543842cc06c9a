"""What kvrelay adds to vLLM's API server. It is loaded by `--middleware`."""

from kvrelay.integrations.vllm.api.middleware import Middleware

__all__ = ["Middleware"]
