"""`kvrelay bench latency`: what a client sees from plain vLLM, from kvrelay and from NIXL."""
