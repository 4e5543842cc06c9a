"""One request of a trace: when it comes, how long its prompt is, and what that shares."""

from array import array
from typing import Literal, NamedTuple

TimeUnit = Literal["ms", "s"]

BLOCK_TOKENS = 512  # Mooncake's, which the synthetic workloads use too


class TraceRequest(NamedTuple):
    timestamp: float  # milliseconds
    input_length: int
    hash_ids: list[int]  # one for each block: equal ids mean equal tokens
    block_tokens: int = BLOCK_TOKENS
    output_length: int = 0  # 0 if the trace does not say

    def tokens(self) -> "array[int]":
        """A prompt of the right length, which shares what the ids say that it shares."""
        blocks = (i.to_bytes(4, "little") * self.block_tokens for i in self.hash_ids)
        size = 4 * self.input_length
        return array("I", b"".join(blocks)[:size].ljust(size, b"\0"))
