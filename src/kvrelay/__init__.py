"""Disaggregated LLM serving: prefill and decode on different workers, and KV moved between."""

__version__ = "0.2.0"
__all__ = ["__version__"]
