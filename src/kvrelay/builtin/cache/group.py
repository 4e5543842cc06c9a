"""The blocks of one layout group: who uses each, what it holds, and which to evict next."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from kvrelay.builtin.cache.allocator import RunAllocator
from kvrelay.builtin.cache.log import BlocksMoved, BlocksRemoved, EventLog
from kvrelay.builtin.cache.ops import Offload, Onboard, Poison, PoolOp
from kvrelay.builtin.cache.quota import PoolSize, most_blocks
from kvrelay.core.events import Tier
from kvrelay.core.layout import KVLayout

# If eviction freed only what is asked for, each sequence would inherit the last one's fragments,
# and runs would shrink to single blocks. With a thirty-second of the pool to spare they merge.
HEADROOM_DIVISOR = 32


class BlockGroup:
    """A device block is free, cached (published, with no user) or in use.

    Sequences release their blocks tail first, so a block leaves each tier before its parent does.
    """

    def __init__(
        self,
        index: int,
        layout: KVLayout,
        size: PoolSize,
        *,
        max_chunk: int,
        ops: list[PoolOp],
        log: EventLog,
        poison: bool,
    ) -> None:
        self.index, self.layout = index, layout.groups[index]
        self.tokens_per_block = layout.tokens_per_block
        self.num_blocks, self.num_host_blocks = size.blocks[index], size.host_blocks[index]
        # Under a window a sequence needs only so many blocks at a time, however long it is.
        window = self.layout.window
        self.ring = window and most_blocks(window + max_chunk, self.tokens_per_block)
        self.log, self._ops, self._poison = log, ops, poison
        self.free = RunAllocator(self.num_blocks)
        self.cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.users: dict[int, int] = {}
        # Sequences that compute one prefix at once each publish a copy. Only the last is cached.
        self.on_device: dict[bytes, list[int]] = {}
        self._digest_of: dict[int, bytes] = {}
        self.on_host: OrderedDict[bytes, int] = OrderedDict()
        self._free_on_host = RunAllocator(self.num_host_blocks)

    def __contains__(self, digest: bytes) -> bool:
        return digest in self.on_device or digest in self.on_host

    def can_supply(self, reused: Sequence[bytes], fresh: int) -> bool:
        shared = sum(d in self.on_device and self.on_device[d][0] in self.users for d in reused)
        return len(reused) - shared + fresh <= len(self.free) + len(self.cached)

    def acquire(self, reused: Sequence[bytes], fresh: int, after: int | None = None) -> list[int]:
        """The blocks that hold `reused`, and then `fresh` empty ones."""
        # What is reused must be out of eviction's reach before any room is made.
        returning = {d: self.on_host.pop(d) for d in reused if d in self.on_host}
        for digest in reused:
            if digest not in returning:
                after = self.on_device[digest][0]
                self.cached.pop(after, None)
                self.users[after] = self.users.get(after, 0) + 1
        count = len(returning) + fresh
        if not self.free.has_run(count):
            wanted = count + self.num_blocks // HEADROOM_DIVISOR
            self._evict(min(wanted - len(self.free), len(self.cached)))
        blocks = self.free.take(count, after)
        self.users.update(dict.fromkeys(blocks, 1))
        if returning:
            self._onboard(returning, blocks[: len(returning)])
        return [self.on_device[digest][0] for digest in reused] + blocks[len(returning) :]

    def release(self, blocks: Iterable[int]) -> None:
        """Drop one use of each block. The first that is given will be the first evicted."""
        freed = []
        for block in blocks:
            self.users[block] -= 1
            if self.users[block]:
                continue
            del self.users[block]
            digest = self._digest_of.get(block)
            if digest is not None and len(self.on_device[digest]) == 1:
                self.cached[block] = None
                continue
            if digest is not None:
                self.on_device[self._digest_of.pop(block)].remove(block)
            freed.append(block)
        self._recycle(freed)

    def evict_first(self, chain: Sequence[bytes]) -> None:
        """Put a chain's cached blocks at the head of the eviction order, its tail foremost."""
        for digest in chain:
            if digest in self.on_device and (block := self.on_device[digest][0]) in self.cached:
                self.cached.move_to_end(block, last=False)

    def publish(self, block: int, digest: bytes) -> bool:
        """Offer a computed block for reuse. True if no tier held its contents before."""
        is_new = digest not in self
        copies = self.on_device.setdefault(digest, [])
        if copies and copies[0] in self.cached:
            spare = copies.pop()
            del self.cached[spare], self._digest_of[spare]
            self._recycle([spare])
        copies.append(block)
        self._digest_of[block] = digest
        if digest in self.on_host:
            self._free_on_host.give([self.on_host.pop(digest)])
            self.log.append(BlocksMoved([digest], Tier.DEVICE))
        return is_new

    def clear(self) -> None:
        """Forget all contents. Blocks in use stay with their users, and are free after that."""
        self._recycle(list(self.cached))
        self._free_on_host.give(self.on_host.values())
        for table in (self.cached, self.on_device, self._digest_of, self.on_host):
            table.clear()

    def _evict(self, count: int) -> None:
        if count <= 0:
            return
        blocks = [self.cached.popitem(last=False)[0] for _ in range(count)]
        digests = [self._digest_of.pop(block) for block in blocks]
        for digest in digests:
            del self.on_device[digest]
        lost = count - self._make_room_on_host(count)
        if lost:
            self.log.append(BlocksRemoved(digests[:lost], Tier.DEVICE))
        if lost < count:
            # Reversed, a chain's blocks ascend on both sides, and so move as one run.
            targets = self._free_on_host.take(count - lost)
            self.on_host.update(zip(digests[lost:], reversed(targets), strict=True))
            self._ops.append(Offload(self.index, blocks[lost:][::-1], targets))
            self.log.append(BlocksMoved(digests[lost:], Tier.HOST))
        self._recycle(blocks)

    def _make_room_on_host(self, count: int) -> int:
        """Free up to `count` host blocks, and say how many there is room for."""
        excess = min(count - len(self._free_on_host), len(self.on_host))
        if dropped := dict(self.on_host.popitem(last=False) for _ in range(excess)):
            self._free_on_host.give(dropped.values())
            self.log.append(BlocksRemoved(list(dropped), Tier.HOST))
        return min(count, len(self._free_on_host))

    def _onboard(self, returning: dict[bytes, int], blocks: list[int]) -> None:
        for digest, block in zip(returning, blocks, strict=True):
            self.on_device[digest], self._digest_of[block] = [block], digest
        self._ops.append(Onboard(self.index, list(returning.values()), blocks))
        self._free_on_host.give(returning.values())
        self.log.append(BlocksMoved(list(returning), Tier.DEVICE))

    def _recycle(self, blocks: list[int]) -> None:
        self.free.give(blocks)
        if blocks and self._poison:
            self._ops.append(Poison(self.index, blocks))
