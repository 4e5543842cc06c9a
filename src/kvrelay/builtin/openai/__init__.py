"""OpenAI's requests and replies, as the built-in worker reads and writes them."""
