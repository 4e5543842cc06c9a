"""Decides which blocks each sequence gets. It is synchronous, and touches no tensor or clock."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import TypeVar

from msgspec import Struct

from kvrelay.builtin.cache.allocation import Allocation, Span
from kvrelay.builtin.cache.allocator import runs
from kvrelay.builtin.cache.demand import (
    BlockDemand,
    cached_prefix,
    to_borrow,
    to_compute,
    to_lend,
    to_receive,
)
from kvrelay.builtin.cache.forks import Forks
from kvrelay.builtin.cache.group import BlockGroup
from kvrelay.builtin.cache.log import BlocksStored, CacheCleared, EventLog, PartStored
from kvrelay.builtin.cache.ops import Copy, PoolOp
from kvrelay.builtin.cache.partial import PartialIndex, tail_digest
from kvrelay.builtin.cache.quota import PoolSize, widest_group
from kvrelay.core.config import KVCacheConfig
from kvrelay.core.events import Snapshot
from kvrelay.core.hashing import block_digests, key_of, root_digest
from kvrelay.core.layout import BlockTable, KVLayout, blocks_for

T = TypeVar("T")


class BlockCounts(Struct, frozen=True):
    total: int
    free: int
    cached: int
    active: int
    held: int


class BlockManager:
    def __init__(
        self, layout: KVLayout, size: PoolSize, config: KVCacheConfig, *, max_chunk: int
    ) -> None:
        """`max_chunk` is the most tokens that a sequence computes in one step."""
        self.layout, self.log = layout, EventLog()
        self._block_size = layout.tokens_per_block
        self.reuse = config.enable_block_reuse
        self._generation = 0
        self._ops: list[PoolOp] = []
        self._ops_taken = self._ops_done = 0
        self._held: dict[int, list[Span]] = {}  # by id, so as to keep no allocation alive
        self._orphans: deque[list[Span]] = deque()
        self._last_prompt: tuple[Sequence[int], str | None] = (), None
        self._last_digests: list[bytes] = []
        widest = widest_group(layout)
        self._groups = [
            BlockGroup(
                index,
                layout,
                size,
                max_chunk=max_chunk,
                ops=self._ops,
                log=self.log if index == widest else EventLog(),
                poison=config.poison_freed_blocks,
            )
            for index in range(len(layout.groups))
        ]
        self.logged_group = self._groups[widest]  # the others hold parts of the same prefixes
        self._forks = Forks()
        self.log.listeners.append(self._forks.follow)
        self.partial: PartialIndex | None = None
        if config.enable_partial_reuse and self.reuse:
            self.partial = PartialIndex(self._block_size)
            self.log.listeners.append(self.partial.follow)
        limits = [g.num_blocks for g in self._groups if not g.ring or g.num_blocks < g.ring]
        # The longest sequence that could run if it had the pool to itself.
        self.max_tokens = min(limits) * self._block_size if limits else 2**31

    def reserve(
        self, tokens: Sequence[int], salt: str | None, *, reuse: bool = True
    ) -> Allocation | None:
        """Blocks for all of a prompt that is computed here, or None if they are not to be had now.

        Without `reuse` the sequence neither looks up blocks nor stores any.
        """
        reuse, length = reuse and self.reuse, len(tokens)
        digests = self._digests(tokens, salt) if reuse else []
        for cached, chain in self._hits(tokens, salt, digests) if reuse else [(0, [])]:
            demands = [to_compute(group, chain, cached, length) for group in self._groups]
            # Reuse can take a few blocks more than computing does, and a small pool may lack them.
            if all(len(d.reused) + d.fresh <= g.num_blocks for g, d in self._by_group(demands)):
                break
        if (spans := self._acquire(demands)) is None:
            return None
        if cached % self._block_size:
            for group, span in self._by_group(spans):
                # The last block of the hit is shared, so the rest is written to a copy of it.
                span.published -= 1
                place = span.published - span.first
                shared = span.blocks.pop(place)
                self._ops.append(Copy(group.index, [shared], [span.blocks[place]]))
                group.release([shared])
        return self._allocation(spans, cached, length, salt, digests if reuse else None)

    def reserve_incoming(
        self, tokens: Sequence[int], salt: str | None, *, room: int = 1, resample: bool = False
    ) -> Allocation | None:
        """Held blocks for a prompt that a transfer brings, and for `room` tokens more.

        With `resample` the last token will be computed again, so its block is never a shared one.
        """
        size, length = self._block_size, len(tokens)
        digests = self._digests(tokens, salt) if self.reuse else []
        reusable = digests[: (length - resample) // size]
        demands = [to_receive(group, reusable, length, room) for group in self._groups]
        return self._hold_for_transfer(demands, length, salt, digests)

    def reserve_to_lend(
        self, tokens: Sequence[int], salt: str | None, their_size: int | None = None
    ) -> Allocation | None:
        """Held blocks with the longest cached prefix of a prompt, short of its last token.

        It fills whole blocks of the borrower, which have `their_size` tokens if they differ from
        ours. None if there is no such prefix, or no room to bring it back from the host tier.
        """
        digests, their_size = self._digests(tokens, salt), their_size or self._block_size
        length = cached_prefix(self._groups, digests, len(tokens), their_size)
        demands = [to_lend(group, digests, length, their_size) for group in self._groups]
        if not length or (spans := self._acquire(demands)) is None:
            return None
        self.hold(allocation := self._allocation(spans, length, length, salt, None))
        return allocation

    def demote(self, prefix: Sequence[int], salt: str | None) -> None:
        """Another worker has taken this prefix over, so evict the copy here before all else.

        The part that other cached prompts share keeps its place.
        """
        unshared = self._forks.unshared_tail(self._digests(prefix, salt))
        for group in self._groups:
            group.evict_first(unshared)

    def reserve_to_borrow(self, prefix: Sequence[int], salt: str | None) -> Allocation | None:
        """Held blocks for a prefix that a transfer brings, from which a prefill can then go on."""
        digests = self._digests(prefix, salt)
        demands = [to_borrow(group, digests, len(prefix)) for group in self._groups]
        return self._hold_for_transfer(demands, len(prefix), salt, digests)

    def grow(self, allocation: Allocation, num_tokens: int) -> bool:
        """Make room for the sequence to reach `num_tokens`. If False, nothing has changed."""
        if num_tokens <= allocation.num_reserved:
            return True
        self._adopt_orphans()
        stop = blocks_for(num_tokens, self._block_size)
        short = [(g, span) for g, span in self._by_group(allocation.spans) if span.stop < stop]
        if not all(group.can_supply((), stop - span.stop) for group, span in short):
            return False
        for group, span in short:
            _extend(group, span, stop)
        return True

    def advance(self, allocation: Allocation, tokens: Sequence[int], num_computed: int) -> None:
        """Record that `tokens[:num_computed]` have their KV: computed here, or committed."""
        size = self._block_size
        full, reserved = num_computed // size, blocks_for(allocation.num_reserved, size)
        if allocation.generation == self._generation and len(digests := allocation.digests) < full:
            parent = digests[-1] if digests else root_digest(allocation.salt)
            digests += block_digests(parent, tokens[len(digests) * size : full * size], size)
        if self.partial is not None:
            allocation.tail = full, tokens[full * size : num_computed]
        for group, span in self._by_group(allocation.spans):
            # A window keeps enough to compute the last token again, which a gen may have to do.
            first = max(span.first, group.layout.first_needed(num_computed - 1) // size)
            # A ring that has yet to reach the prompt's end shares no block that it still uses,
            # so each one that it releases makes room for the next.
            self._publish(allocation, group, span, tokens, first if span.stop < reserved else full)
            if group.ring and first > span.first:
                group.release(span.blocks[: first - span.first])
                del span.blocks[: first - span.first]
                span.first = first
                _extend(group, span, min(reserved, first + group.ring))

    def hold(self, allocation: Allocation) -> None:
        """Count the blocks as a transfer's."""
        if allocation.spans:
            self._held[id(allocation.spans)] = allocation.spans

    def unhold(self, allocation: Allocation) -> None:
        self._held.pop(id(allocation.spans), None)

    def free(self, allocation: Allocation) -> None:
        """Return the blocks. Those that were published stay cached. Repeatable."""
        if allocation.spans and allocation.generation == self._generation:
            self._publish_tail(allocation)
        self._release(allocation.spans)

    def reset(self) -> None:
        """Empty the prefix cache. Sequences under way keep their blocks, and publish no more."""
        self._generation += 1
        for group in self._groups:
            group.clear()
        self.log.append(CacheCleared())

    @property
    def has_ops(self) -> bool:
        return bool(self._ops)

    def take_ops(self) -> list[PoolOp]:
        """What the next step must do to the pool before its forward pass."""
        ops = self._ops.copy()
        self._ops.clear()
        self._ops_taken += len(ops)
        return ops

    def ops_done(self) -> None:
        self._ops_done = self._ops_taken

    def is_ready(self, allocation: Allocation) -> bool:
        """Whether a transfer, which keeps no step order, may write to the blocks yet."""
        return self._ops_done >= allocation.ready_after

    def counts(self) -> BlockCounts:
        self._adopt_orphans()
        held = sum(
            len(set().union(*(spans[group.index].blocks for spans in self._held.values())))
            for group in self._groups
        )
        return BlockCounts(
            total=sum(group.num_blocks for group in self._groups),
            free=sum(len(group.free) for group in self._groups),
            cached=sum(len(group.cached) for group in self._groups),
            active=sum(len(group.users) for group in self._groups) - held,
            held=held,
        )

    def snapshot(self) -> Snapshot:
        """The cache as routers know it."""
        group = self.logged_group
        return Snapshot(
            tokens_per_block=group.tokens_per_block,
            reuse=self.reuse,
            window=group.layout.window,
            device=list(map(key_of, group.on_device)),
            host=list(map(key_of, group.on_host)),
        )

    def _by_group(self, items: list[T]) -> Iterator[tuple[BlockGroup, T]]:
        return zip(self._groups, items, strict=False)  # a freed allocation has no spans

    def _digests(self, tokens: Sequence[int], salt: str | None) -> list[bytes]:
        # The head of a blocked queue asks again at every step.
        if (tokens, salt) != self._last_prompt:
            self._last_digests = block_digests(root_digest(salt), tokens, self._block_size)
            self._last_prompt = tokens[:], salt
        return self._last_digests.copy()

    def _hits(
        self, tokens: Sequence[int], salt: str | None, digests: list[bytes]
    ) -> Iterator[tuple[int, list[bytes]]]:
        """Where a prefill could start, and the blocks that lead there: the furthest first."""
        cached = cached_prefix(self._groups, digests, len(tokens))
        whole, part = divmod(cached, self._block_size)
        if self.partial is not None and not part:
            parent = digests[whole - 1] if whole else root_digest(salt)
            end = min(cached + self._block_size, len(tokens)) - 1  # the last token is computed
            matched, digest = self.partial.best_match(parent, tokens[cached:end])
            if matched and all(digest in group for group in self._groups):
                yield cached + matched, [*digests[:whole], digest]
        yield cached, digests
        yield 0, digests

    def _acquire(self, demands: list[BlockDemand]) -> list[Span] | None:
        self._adopt_orphans()
        if not all(g.can_supply(d.reused, d.fresh) for g, d in self._by_group(demands)):
            return None
        spans = []
        for group, (start, reused, fresh, head) in self._by_group(demands):
            first = start // self._block_size
            spans.append(Span(group.acquire(reused, fresh), first, first + len(reused), head))
        return spans

    def _hold_for_transfer(
        self, demands: list[BlockDemand], length: int, salt: str | None, digests: list[bytes]
    ) -> Allocation | None:
        if (spans := self._acquire(demands)) is None:
            return None
        size, missing = self._block_size, []
        for demand, span in zip(demands, spans, strict=True):
            start = max(demand.start, span.published * size)
            lacking = span.blocks[len(demand.reused) : blocks_for(length, size) - span.first]
            missing.append(BlockTable(lacking, start))
            span.published = blocks_for(start, size)
        widest = self.logged_group.index
        cached = missing[widest].start if demands[widest].reused else 0
        allocation = self._allocation(spans, cached, length, salt, digests if self.reuse else None)
        allocation.missing = missing
        self.hold(allocation)
        return allocation

    def _allocation(
        self,
        spans: list[Span],
        cached: int,
        length: int,
        salt: str | None,
        digests: list[bytes] | None,
    ) -> Allocation:
        return Allocation(
            num_cached=cached,
            spans=spans,
            tokens_per_block=self._block_size,
            num_reserved=length,
            salt=salt,
            digests=digests or [],
            generation=None if digests is None else self._generation,
            ready_after=self._ops_taken + len(self._ops),
            orphanage=self._orphans,
        )

    def _publish(
        self, owner: Allocation, group: BlockGroup, span: Span, tokens: Sequence[int], stop: int
    ) -> None:
        if owner.generation != self._generation:
            return
        if span.head and group.publish(span.blocks[0], span.head):
            group.log.append(PartStored(span.head))
        span.head = None
        if span.published >= stop:
            return
        size, digests = self._block_size, owner.digests
        indices, span.published = range(span.published, stop), stop
        new = [i for i in indices if group.publish(span.blocks[i - span.first], digests[i])]
        for run in runs(new):
            before = digests[run.start - 1] if run.start else None
            chain = digests[run.start : run.stop]
            group.log.append(BlocksStored(chain, before, owner.salt, tokens, run.start * size))

    def _publish_tail(self, owner: Allocation) -> None:
        """Offer a sequence's partly filled last block for reuse, now that nothing adds to it."""
        index, tokens = owner.tail
        if self.partial is None or not tokens or any(s.published != index for s in owner.spans):
            return
        parent = owner.digests[index - 1] if index else root_digest(owner.salt)
        digest = tail_digest(parent, tokens)
        for group, span in self._by_group(owner.spans):
            is_new = group.publish(span.blocks[index - span.first], digest)
            if is_new and group is self.logged_group:
                self.log.append(PartStored(digest))
                self.partial.add(parent, tokens, digest)

    def _release(self, spans: list[Span]) -> None:
        self._held.pop(id(spans), None)
        for group, span in self._by_group(spans):
            group.release(reversed(span.blocks))
        spans.clear()

    def _adopt_orphans(self) -> None:
        while self._orphans:
            self._release(self._orphans.popleft())


def _extend(group: BlockGroup, span: Span, stop: int) -> None:
    if stop > span.stop:
        span.blocks += group.acquire((), stop - span.stop, after=span.blocks[-1])
