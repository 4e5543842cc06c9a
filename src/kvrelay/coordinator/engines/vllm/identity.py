"""What sets a vLLM block apart besides its tokens, folded into the router's salt and tokens."""

from zlib import crc32


def routing_salt(salt: str | None, adapter: str | None) -> str | None:
    return f"{adapter}\0{salt or ''}" if adapter else salt  # vLLM refuses a salt with a NUL


def media_token(identifier: str) -> int:
    """Takes the place of an image's first token, as all images have the same tokens."""
    return crc32(identifier.rpartition(":")[2].encode())  # an adapter's name may come first
