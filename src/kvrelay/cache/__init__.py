"""The KV cache. All but `kvrelay.cache.pool`, which holds the tensors, runs without torch."""

from kvrelay.cache.allocation import Allocation
from kvrelay.cache.manager import BlockCounts, BlockManager
from kvrelay.cache.ops import PoolOp
from kvrelay.cache.quota import PoolSize, Quota

__all__ = ["Allocation", "BlockCounts", "BlockManager", "PoolOp", "PoolSize", "Quota"]
