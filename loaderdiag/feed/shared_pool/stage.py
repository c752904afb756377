"""The worker stage that sends batches through the pool, and keeps it between epochs."""

import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from loaderdiag.errors import ignoring
from loaderdiag.feed.config import FeedConfig
from loaderdiag.feed.shared_pool import idle, memory, writer
from loaderdiag.feed.shared_pool.pool import FallbackBatch, SharedMemoryPool, SlotLease
from loaderdiag.feed.shared_pool.slot_table import PoolGeometry
from loaderdiag.loaders import collation, internals
from loaderdiag.loaders.internals import LoaderParts
from loaderdiag.loaders.stages import LoaderPass, WorkerStage
from loaderdiag.system import host, ranks
from loaderdiag.system.cuda import Gpu

_DEFAULT_SHARE_OF_MEMORY = 0.25
_MAX_SHARE_BYTES = 1 << 40

# The pool, or the reason that there is none.
_State = SharedMemoryPool | str


class SharedPoolStage(WorkerStage):
    """Has each worker leave its batches in shared memory, and send only a handle."""

    def __init__(self, config: FeedConfig, gpu: Gpu | None) -> None:
        self.key = gpu, config.keep_on_host, config.memory_limit
        self.pools: weakref.WeakSet[SharedMemoryPool] = weakref.WeakSet()
        self._config = config
        self._gpu = gpu
        self.unpack = _to_host
        self._idle = idle.IdlePool()

    def install(self, loader: DataLoader[Any], parts: LoaderParts) -> tuple[LoaderParts, _State]:
        if not loader.num_workers:
            return parts, "the loader has no workers"
        if not memory.is_supported():
            return parts, "this platform has no memfd_create"
        with ignoring(OSError) as failure:
            pool = self._take_pool(loader.num_workers, loader.prefetch_factor or 2)
        if failure.reason:
            return parts, f"the pool could not be made: {failure.reason}"
        slot_writer = writer.SlotWriter(
            pool,
            parts.collate_fn,
            direct=collation.is_stock(loader),
            keep_on_host=None if self._gpu is None else self._config.keep_on_host,
        )
        worker_init = writer.WorkerStart(parts.worker_init_fn)
        return parts._replace(collate_fn=slot_writer, worker_init_fn=worker_init), pool

    def start_pass(self, loader: DataLoader[Any], state: _State, loader_pass: LoaderPass) -> None:
        if isinstance(state, str):
            loader_pass.path = "ordinary", state
            return
        loader_pass.path = "ring", None
        if not loader.persistent_workers:
            loader_pass.on_finish.append(partial(self._retire, state, loader_pass.source))

    def close(self) -> None:
        for pool in list(self.pools):
            pool.close()
        self._idle.clear()

    def _retire(self, pool: SharedMemoryPool, source: Iterator[Any]) -> None:
        pool.slot_table.stopping = True
        if internals.stop_workers(source):  # a worker that may still write bars its reuse
            self._idle.put(pool)

    def _take_pool(self, workers: int, prefetch_factor: int) -> SharedMemoryPool:
        # An iterable dataset can put every outstanding batch on its last live worker.
        slots = workers * prefetch_factor + self._config.batches_ahead + 3
        pool = self._idle.take()
        if pool and (pool.geometry.workers, pool.geometry.slots_per_worker) == (workers, slots):
            pool.reset()
            return pool
        idle.close_surplus()
        limit = self._config.memory_limit
        if limit is None:
            limit = default_limit()
        share = min(limit // workers, _MAX_SHARE_BYTES)
        geometry = PoolGeometry(workers, prefetch_factor, slots, share - share % memory.PAGE)
        pool = SharedMemoryPool(geometry, self._gpu)
        self.pools.add(pool)
        return pool


def _to_host(item: Any) -> Any:
    if isinstance(item, SlotLease):
        item.open()
        return item.to_host_as_torch_pins() if item.loader_pins else item.to_host(pinned=False)
    return item.batch if isinstance(item, FallbackBatch) else item


def default_limit() -> int:
    return int(host.available_bytes() * _DEFAULT_SHARE_OF_MEMORY / ranks.current().on_node)
