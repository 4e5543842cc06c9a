"""Which cached blocks lead to only one continuation, so that losing them costs no other prompt."""

from collections.abc import Sequence

from kvrelay.builtin.cache.log import BlocksRemoved, BlocksStored, CacheCleared, Change


class Forks:
    """Follows a cache's log. It errs towards forks: one stays so after its branches have gone."""

    def __init__(self) -> None:
        self._ends: set[bytes] = set()  # nothing has been stored after these
        self._forks: set[bytes] = set()

    def follow(self, change: Change) -> None:
        match change:
            case BlocksStored():
                if change.parent in self._ends:
                    self._ends.remove(change.parent)
                elif change.parent:
                    self._forks.add(change.parent)
                self._ends.add(change.digests[-1])
            case BlocksRemoved():
                self._ends.difference_update(change.digests)
                self._forks.difference_update(change.digests)
            case CacheCleared():
                self._ends.clear()
                self._forks.clear()

    def unshared_tail(self, chain: Sequence[bytes]) -> Sequence[bytes]:
        """The blocks at the end of a cached chain that no block outside it builds on."""
        if not chain or chain[-1] not in self._ends:
            return []
        shared = max((i + 1 for i, digest in enumerate(chain) if digest in self._forks), default=0)
        return chain[shared:]
