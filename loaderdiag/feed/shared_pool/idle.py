"""Pools that wait for their loader's next epoch. Many loaders must not each keep one."""

import itertools
import os
import weakref

from loaderdiag.feed.shared_pool.pool import SharedMemoryPool
from loaderdiag.system import host, ranks

# The latest so many are kept whatever their size, as for training and validation.
_ALWAYS_KEPT = 2
_SHARE_OF_MEMORY = 0.02

_serials = itertools.count()
_holders: weakref.WeakValueDictionary[int, "IdlePool"] = weakref.WeakValueDictionary()


class IdlePool:
    """Holds one loader's. A finaliser may call `put`, so there is no lock."""

    def __init__(self) -> None:
        # By process, since a forked child must not reuse what its parent or a sibling may.
        self._pools: dict[int, SharedMemoryPool] = {}
        self.serial = next(_serials)
        _holders[self.serial] = self

    @property
    def spare_bytes(self) -> int:
        """0 while a batch has yet to be taken out, since a loader may hold its last one back."""
        pool = self._pools.get(os.getpid())
        return 0 if pool is None or pool.unopened else pool.nbytes

    def put(self, pool: SharedMemoryPool) -> None:
        self._pools[os.getpid()] = pool
        self.serial = next(_serials)

    def take(self) -> SharedMemoryPool | None:
        return self._pools.pop(os.getpid(), None)

    def clear(self) -> None:
        self._pools.clear()


def close_surplus() -> None:
    """Those that have waited longest. Call it before a new pool is made."""
    alive = filter(None, (reference() for reference in _holders.valuerefs()))
    holders = sorted((each for each in alive if each.spare_bytes), key=lambda each: each.serial)
    limit = host.available_bytes() * _SHARE_OF_MEMORY / ranks.current().on_node
    surplus = sum(each.spare_bytes for each in holders) - limit
    for holder in holders[:-_ALWAYS_KEPT]:
        if surplus > 0 and (pool := holder.take()):
            surplus -= pool.nbytes
            pool.close()
