"""One epoch's batches on their way to the loop, fetched when asked for or ahead of that."""

import math
import os
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any

from loaderdiag.errors import raise_if_from_signal
from loaderdiag.feed.iterator import Request
from loaderdiag.feed.mover import CapturingError, Mover, PendingBatch
from loaderdiag.feed.sampler_end import SamplerEnd
from loaderdiag.loaders import generators
from loaderdiag.loaders.stages import LoaderPass, Path
from loaderdiag.system import host
from loaderdiag.system.device_clock import Interval
from loaderdiag.system.dynamo import not_compiled

# Batches that are under way, or the error that stands in one's place.
LookaheadQueue = deque[PendingBatch | Exception]


class Feed:
    """Fetches a batch when it is asked for one."""

    _pid = 0  # for the finaliser, if a signal cuts `__init__` short

    def __init__(self, loader_pass: LoaderPass, mover: Mover, paths: Counter[Path] | None) -> None:
        self.loader_pass = loader_pass
        # Whether to time copies and the transform on the device.
        self.is_timed = False
        # What the last `next_batch` gave, and what it did besides waiting for the loader:
        self.delivered = PendingBatch()
        self.held_ns = self.shutdown_ns = self.staging_ns = 0
        self.transform_calls: tuple[Interval, ...] = ()
        self._mover = mover
        self._paths = paths
        self._pid = os.getpid()

    @property
    def source(self) -> Iterator[Any]:
        return self.loader_pass.source

    @not_compiled
    def next_batch(self, request: Request | None = None) -> Any:
        self.held_ns = self.shutdown_ns = self.staging_ns = 0
        self.transform_calls = ()
        return self._deliver(self._fetch(request))

    def on_source_closed(self) -> None:
        """Nothing has been fetched that the loop has not got."""

    on_source_rewound = before_source_iter = on_source_closed

    def close(
        self, getpid: Callable[[], int] = os.getpid, exiting: Callable[[], bool] = sys.is_finalizing
    ) -> None:
        if exiting() or getpid() != self._pid:  # bound early, since modules vanish at exit
            return
        self._drop_lookahead()
        loader_pass = self.loader_pass
        loader_pass.finish()
        # Dropping the loader's iterator is what stops the workers inside a generator.
        loader_pass.source = loader_pass.iterator = _no_batches()

    __del__ = close

    def _drop_lookahead(self) -> None:
        pass

    def _fetch(self, request: Request | None) -> PendingBatch:
        loader_pass = self.loader_pass
        start_ns = host.now_ns()
        self._mover.make_room()
        ask_ns = host.now_ns()
        self.held_ns += ask_ns - start_ns
        try:
            item = next(loader_pass.iterator) if request is None else request(loader_pass.source)
        except StopIteration:
            loader_pass.on_stop_iteration()
            self.shutdown_ns = host.now_ns() - ask_ns
            raise
        got_ns = host.now_ns()
        if loader_pass.take_shutdown_ns is not None:
            self.shutdown_ns += loader_pass.take_shutdown_ns()
        loader_pass.progress.staging_until_ns = math.inf
        try:
            pending = self._mover.send(item, loader_pass.is_stable, self.is_timed)
        finally:
            loader_pass.progress.staging_until_ns = host.now_ns()
        if pending.transform_call is not None:
            self.transform_calls += (pending.transform_call,)
        del item  # freeing a large host batch takes time, which belongs to the staging
        self.staging_ns += host.now_ns() - got_ns
        return pending

    def _deliver(self, pending: PendingBatch) -> Any:
        start_ns = host.now_ns()
        batch = pending.deliver()
        self.staging_ns += host.now_ns() - start_ns
        if pending.offload_wait is not None:  # a wait for the batch, like that for the loader
            self.staging_ns -= pending.offload_wait[1] - pending.offload_wait[0]
        self.delivered = pending
        if self._paths is not None:
            latest_path = self.loader_pass.latest_path
            if path := self.loader_pass.path if latest_path is None else latest_path():
                fallback = pending.fallback_reason
                self._paths[("ordinary", fallback) if fallback else path] += 1
        return batch


class LookaheadFeed(Feed):
    """Keeps `depth` more batches under way than the loop has asked for."""

    def __init__(
        self,
        loader_pass: LoaderPass,
        mover: Mover,
        paths: Counter[Path] | None,
        queue: LookaheadQueue,
        depth: int,
        sampler_end: SamplerEnd | None,
    ) -> None:
        self.queue = queue
        self._sampler_end = sampler_end
        # A source whose `__iter__` may rewind it would lose or repeat what was fetched early.
        self._depth = depth if generators.ignores_iter(loader_pass.source) else 0
        self._may_be_sent_to = hasattr(type(loader_pass.source), "send")
        super().__init__(loader_pass, mover, paths)

    @not_compiled
    def next_batch(self, request: Request | None = None) -> Any:
        self.held_ns = self.shutdown_ns = self.staging_ns = 0
        self.transform_calls = ()
        queue = self.queue
        if request is not None:
            self._fetch_by(request)
        if not queue:
            queue.append(self._fetch(None))
        while self._may_look_further():
            self._fetch_early()
        if isinstance(queue[0], Exception):
            if self._sampler_end is not None:
                self._sampler_end.show()
            raise queue.popleft()  # type: ignore[misc]  # a local name for it would make a cycle
        return self._deliver(queue.popleft())  # type: ignore[arg-type]

    def on_source_closed(self) -> None:
        self.queue.clear()

    on_source_rewound = on_source_closed

    def _drop_lookahead(self) -> None:
        self.queue = deque()  # not `clear`: a one-shot iterator's batches are for the next loop

    def _may_look_further(self) -> bool:
        newest = self.queue[-1]
        return (
            len(self.queue) <= self._depth
            and not isinstance(newest, Exception)
            and not newest.blocks_lookahead
            and not (self._may_be_sent_to and generators.expects_send(self.source))
        )

    def _fetch_by(self, request: Request) -> None:
        try:
            self.queue.append(self._fetch(request))
        except BaseException:
            self.queue.clear()  # the generator has ended
            raise

    def _fetch_early(self) -> None:
        """An error waits its turn, since the batches before it are good."""
        if self._sampler_end is not None:
            self._sampler_end.before_early_fetch()
        try:
            self.queue.append(self._fetch(None))
        except StopIteration as end:
            if self._sampler_end is not None:
                self._sampler_end.hide()
            self.queue.append(end.with_traceback(None))  # which would hold this feed in a cycle
        except CapturingError:
            raise
        except Exception as error:
            raise_if_from_signal(error)
            self.queue.append(error)


def _no_batches() -> Iterator[Any]:
    yield from ()
