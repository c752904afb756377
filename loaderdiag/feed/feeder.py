"""Feeding a loop: the state that lasts across epochs."""

import weakref
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import repeat
from typing import Any

import torch

from loaderdiag.feed import sampler_end
from loaderdiag.feed.autotune.stages import StageCache
from loaderdiag.feed.autotune.tuner import Autotuner
from loaderdiag.feed.config import FeedConfig
from loaderdiag.feed.feeds import Feed, LookaheadFeed, LookaheadQueue
from loaderdiag.feed.mover import Mover
from loaderdiag.feed.options import Feeder as Feeder  # pickles of the first release name it here
from loaderdiag.feed.stages import ProbeStages, worker_stages
from loaderdiag.feed.stream_mover import StreamMover
from loaderdiag.loaders import facts
from loaderdiag.loaders.adapters import LoaderAdapter, adapter_for
from loaderdiag.loaders.stages import LoaderPass, Path, WorkerStage
from loaderdiag.system import devices
from loaderdiag.system.cuda import Gpu
from loaderdiag.trace.offload import OffloadCounts


class BatchFeeder:
    """Opens a `Feed` for each epoch of one loader."""

    def __init__(self, loader: Any, config: FeedConfig, probes: ProbeStages | None = None) -> None:
        self.loader = loader
        self.config = config
        self.probes = probes
        # How many batches were delivered by each path.
        self.paths: Counter[Path] = Counter()
        self.offload_counts = OffloadCounts() if config.offload else None
        self.stages: Sequence[WorkerStage] | None = None
        # The recorder sets it.
        self.autotuner: Autotuner | None = None
        self._feeds: weakref.WeakSet[Feed] = weakref.WeakSet()
        # What was fetched early from a one-shot iterator, which the next loop must still get.
        self._carried: LookaheadQueue = deque()

    @cached_property
    def _resolved(self) -> tuple[torch.device | None, Gpu | None]:
        # Not before the first iteration: trainers set the current device late, and a copy that is
        # pickled into a worker must not touch CUDA.
        requested = self.config.device
        return (None, None) if requested is None else devices.resolve(requested)

    @property
    def device(self) -> torch.device | None:
        return self._resolved[0]

    @property
    def gpu(self) -> Gpu | None:
        return self._resolved[1]

    @cached_property
    def why_no_lookahead(self) -> str | None:
        if not self.config.prefetch or self.gpu is None:
            return None
        return adapter_for(self.loader).why_no_lookahead()

    @property
    def _looks_ahead(self) -> bool:
        """Without a copy to overlap, fetching early would gain nothing."""
        return self.config.prefetch and self.gpu is not None and not self.why_no_lookahead

    @cached_property
    def _mover(self) -> Mover:
        return self._mover_for(self.config) if self._offload is None else self._offload[1]

    def _mover_for(self, config: FeedConfig) -> Mover:
        if self.gpu is None:
            return Mover(self.device, config, facts.pins(self.loader))
        return StreamMover(self.gpu, config, self._looks_ahead)

    @cached_property
    def _offload(self) -> tuple[WorkerStage, Mover] | None:
        if self.offload_counts is None:
            return None
        # Only now, since it brings in Pillow.
        from loaderdiag.feed.offload import setup

        mover = self._mover_for(replace(self.config, transform=None))
        adapter = adapter_for(self.loader)
        return setup.start(adapter, self.config, self.gpu, mover, self.offload_counts)

    @cached_property
    def _tuned_stages(self) -> StageCache:
        offload = None if self._offload is None else self._offload[0]
        config = self.config
        rest = self.gpu, self.probes, offload
        return StageCache(lambda prefetch: worker_stages(config.with_prefetch(prefetch), *rest))

    def open(self, adapter: LoaderAdapter, resume: bool = False) -> Feed:
        """With `resume` the loader is an iterator, and `iter()` is not called."""
        self._mover.make_room()
        if self.stages is None:
            self.stages = self._make_stages(adapter)
        loader_pass = None
        if self.autotuner is not None:
            loader_pass = self.autotuner.open(adapter, self.config.prefetch, self._tuned_stages)
        if loader_pass is None:
            loader_pass = adapter.resume(self.stages) if resume else adapter.open(self.stages)
        feed = self._feed_for(adapter, loader_pass)
        self._feeds.add(feed)
        return feed

    def close(self) -> None:
        for feed in list(self._feeds):
            feed.close()
        if self.stages is None:
            return
        self._mover.settle()
        if self.autotuner is not None:
            self.autotuner.close(self.loader)
            self._tuned_stages.close()
        adapter = adapter_for(self.loader)
        if adapter.keeps_workers:  # they may go on using the pool, which is freed with them
            self.stages = None
            return
        if self.config.prefetch:
            adapter.stop_persistent_workers(self.stages)
        for stage in self.stages:
            stage.close()

    def _make_stages(self, adapter: LoaderAdapter) -> list[WorkerStage]:
        config = self.config
        offload = None if self._offload is None else self._offload[0]
        # A gathered batch needs no dataset, whose state the loader's own code may ask for.
        gathers = not adapter.keeps_workers
        offloads_to = None if offload is None else self.device
        if not (config.prefetch and adapter.handles_batches(offloads_to)):
            return worker_stages(config, self.gpu, self.probes, offload, gathers)
        stages = worker_stages(config, None, self.probes, None, gathers)
        if adapter.keeps_workers:
            return stages
        return [
            _ToHostStage(Mover(None, FeedConfig(), facts.pins(self.loader)), self.paths),
            *stages,
        ]

    def _feed_for(self, adapter: LoaderAdapter, loader_pass: LoaderPass) -> Feed:
        paths = self.paths if self.config.prefetch else None
        if not self._looks_ahead:
            return Feed(loader_pass, self._mover, paths)
        queue = self._carried if adapter.is_one_shot() else deque()
        if adapter.has_one_iterator():  # it has just been rewound for the earlier feeds too
            for earlier in self._feeds:
                if isinstance(earlier, LookaheadFeed):
                    earlier.queue = queue
        depth = self.config.batches_ahead
        return LookaheadFeed(loader_pass, self._mover, paths, queue, depth, sampler_end.of(adapter))


class _ToHostStage(WorkerStage):
    """Takes batches out of the pool, for a loader whose own code handles them next."""

    def __init__(self, mover: Mover, paths: Counter[Path]) -> None:
        self._mover = mover
        self._paths = paths

    def start_pass(self, loader: Any, state: None, loader_pass: LoaderPass) -> None:
        inner = LoaderPass(loader_pass.source, loader_pass.iterator, loader_pass.path, True)
        feed = Feed(inner, self._mover, self._paths)
        # Not a generator, which an exception would end.
        loader_pass.iterator = map(feed.next_batch, repeat(None))
        loader_pass.path = None
