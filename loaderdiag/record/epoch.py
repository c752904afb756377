"""Measuring one pass over a loader. This is the hot path.

Right after a step the CPU's caches are cold, and each Python call costs microseconds. So
`next_batch` only notes instants, and whatever is rare waits behind an `if`.
"""

import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from loaderdiag.feed.config import FeedConfig
from loaderdiag.feed.feeder import BatchFeeder
from loaderdiag.feed.iterator import Request
from loaderdiag.loaders import lengths
from loaderdiag.loaders.adapters import adapter_for
from loaderdiag.record.event_sampling import LONG_WAIT_NS
from loaderdiag.record.loop_observer import LoopObserver
from loaderdiag.record.nesting import ThreadSteps, this_thread
from loaderdiag.record.recorder import Recorder
from loaderdiag.record.samples import SampleCounter, shapes_hash
from loaderdiag.record.steps import PendingEpoch, PendingStep
from loaderdiag.system.device_clock import Interval, Timestamp
from loaderdiag.system.dynamo import not_compiled


class MeasuredEpoch:
    """Gives a feed's batches, and records a step for each. A fault in that leaves the batches."""

    _pid = 0  # for the finaliser, if a signal cuts `__init__` short
    # Where the loop's step runs.
    _thread: ThreadSteps
    _epoch: PendingEpoch
    _observer: LoopObserver
    # Those since the last batch that raised an error.
    _failed_requests: list[Interval]

    def __init__(self, recorder: Recorder, feeder: BatchFeeder, resume: bool = False) -> None:
        self.recorder = recorder
        self.loader = feeder.loader
        self._feeder = feeder
        self._is_measuring = False
        self._step: PendingStep | None = None
        self._pid = os.getpid()
        self._adapter = adapter_for(feeder.loader)
        self._moves = feeder.gpu is not None
        self._offloads = bool(feeder.config.offload)
        start = self._guarded(self._before_iter)
        self._feed = feeder.open(self._adapter, resume)
        loader_pass = self._feed.loader_pass
        # If batches need nothing done to them, they are taken past the feed.
        is_plain = feeder.config == FeedConfig() and loader_pass.take_shutdown_ns is None
        self._plain_pass = loader_pass if is_plain else None
        if start is not None:
            self._guarded(self._after_iter, start)

    @property
    def source(self) -> Iterator[Any]:
        return self._feed.source

    @not_compiled
    def next_batch(self, request: Request | None = None) -> Any:
        ask = None
        if self._is_measuring:
            try:
                ask = self._ask()
            except Exception as error:
                self._give_up(error)
        try:
            if request is None and self._plain_pass is not None:
                batch = next(self._plain_pass.iterator)
            else:
                batch = self._feed.next_batch(request)
        except BaseException as error:
            self._no_batch(ask, is_end=isinstance(error, StopIteration))
            raise
        if ask is not None:
            try:
                self._give(ask, batch)
            except Exception as error:
                self._give_up(error)
        return batch

    def _ask(self) -> Timestamp | None:
        recorder = self.recorder
        ask = Timestamp()
        if recorder.steps >= recorder.next_poll_step or ask.host_ns >= recorder.next_poll_ns:
            if recorder.faults.note is not None:
                self._stop()
                return None
            recorder.poll()
            ask = Timestamp()
        timer = recorder.timer
        if timer.gpu is not None:
            self._has_event = recorder.steps % timer.sampling.every == 0
            if self._moves:
                self._feed.is_timed = self._has_event
            if self._has_event:
                timer.record_event(ask)
                timer.sampling.samples.append(ask)
        step = self._step
        if step is not None:
            thread = self._thread
            is_nested = len(thread.running) > 1 or thread.last_serial > step.give.serial
            if is_nested or step.watch or step.wrapper_watch or step.on_end:
                self._end_step(ask)
            else:
                step.done = ask
                thread.running.pop(step, None)
                self._step = None  # last, so that a Ctrl-C in between leaves nothing behind
        thread = self._thread = this_thread.steps
        self._epoch.waiting = ask, thread.ident
        return ask

    def _give(self, ask: Timestamp, batch: Any) -> None:
        give = Timestamp()
        recorder = self.recorder
        timer = recorder.timer
        thread = self._thread
        epoch = self._epoch
        epoch.waiting = None
        epoch.last_give = give
        step = self._step = PendingStep(timer, epoch.number, ask, give, self._samples.count(batch))
        if timer.gpu is not None:
            if not self._has_event:
                step.host_only = True
            elif self._queues_work or thread.running:
                timer.record_event(give)
                timer.sampling.samples.append(give)
            if give.host_ns - ask.host_ns > LONG_WAIT_NS or self._has_transform:
                timer.sampling.reset(missed_ns=give.host_ns - ask.host_ns if step.host_only else 0)
            if not self._moves and recorder.steps >= recorder.copy_watches.next_step:
                step.watch = recorder.copy_watches.watch(batch, timer.gpu, recorder.steps)
            if timer.tunes_shapes:
                step.shapes = shapes_hash(batch)
        if self._plain_pass is None:
            self._note_feed(step)
        if self._given >= self._observer.next_look and not self._look(step, batch):
            return
        if thread.running:
            thread.log_fetch(timer, ask, give)
        self._given += 1
        recorder.steps += 1
        recorder.pending.append((step, thread))
        thread.running[step] = None

    def _note_feed(self, step: PendingStep) -> None:
        feed = self._feed
        if self._moves:
            step.feed_ns = feed.held_ns, feed.shutdown_ns, feed.staging_ns
            step.copies = feed.delivered.copies
            step.copy_bytes = feed.delivered.nbytes
        elif feed.shutdown_ns:
            step.feed_ns = 0, feed.shutdown_ns, 0
        if self._offloads:
            step.offload_wait = feed.delivered.offload_wait
            step.offload_work = feed.delivered.offload_work
        if self._has_transform:
            step.host_transforms = feed.transform_calls
            step.device_transform = feed.delivered.transform_call if self._moves else None

    # The rest runs once an epoch, or in unusual steps.

    def _look(self, step: PendingStep, batch: Any) -> bool:
        """Whether the step is to be recorded here."""
        step.is_first = not self._given
        step.failed_requests = self._failed_requests
        self._failed_requests = []
        if self._observer.look(step, batch, self._given):
            return True
        self._end_step(None)
        self._given += 1
        return False

    def on_source_closed(self) -> None:
        self._end_early(self._feed.on_source_closed)

    def on_source_rewound(self) -> None:
        """The same iterator goes on, with a new epoch."""
        self._end_early(self._feed.on_source_rewound)
        if (start := self._guarded(self._before_iter)) is not None:
            self._guarded(self._after_iter, start)

    def before_source_iter(self) -> None:
        if not self._is_measuring:
            self.on_source_rewound()

    @not_compiled
    def abandon(
        self, getpid: Callable[[], int] = os.getpid, exiting: Callable[[], bool] = sys.is_finalizing
    ) -> None:
        """End the epoch early. After `break`, the loop's dropping the iterator does this."""
        if not exiting() and getpid() == self._pid and self._is_measuring:
            self._end_early(self._feed.close)

    __del__ = abandon

    def _before_iter(self) -> Timestamp:
        self.recorder.prepare(self._feeder, self._adapter)
        return self.recorder.timer.mark()

    def _after_iter(self, start: Timestamp) -> None:
        recorder = self.recorder
        adapter = self._adapter
        progress = self._feed.loader_pass.progress
        self._samples = SampleCounter(adapter, recorder.count_samples, progress)
        is_planned = adapter.has_fixed_batches()
        self._planned_batches = lengths.planned_batches(self.loader) if is_planned else None
        self._given = 0
        self._has_event = True
        self._has_transform = self._feeder.config.transform is not None
        # Whether the GPU may get work between the request for a batch and its delivery.
        self._queues_work = self._moves or self._has_transform or adapter.may_use_gpu
        self._epoch = recorder.new_epoch(start, recorder.timer.mark(), progress)
        self._failed_requests = []
        is_in_memory = type(self.loader) in (list, tuple)
        self._observer = LoopObserver(recorder, self._epoch, is_in_memory)
        self._is_measuring = True
        recorder.open_epoch(self._epoch)
        this_thread.steps.log(recorder.timer, start, self._epoch.ready)

    def _end_step(self, done: Timestamp | None) -> None:
        if self._step is not None:
            self._thread.end(self._step, done)
            self._step = None

    def _no_batch(self, ask: Timestamp | None, is_end: bool) -> None:
        if is_end:
            self._feed.loader_pass.on_stop_iteration()
        if ask is not None:
            self._epoch.waiting = None
            self._guarded(self._note_end if is_end else self._note_error, ask)

    def _note_error(self, ask: Timestamp) -> None:
        now = self._epoch.closing = self._epoch.end = self.recorder.timer.mark()
        self._thread.log(self.recorder.timer, ask, now)
        self._failed_requests.append((ask, now))
        self._observer.next_look = 0

    def _note_end(self, closing: Timestamp, is_complete: bool = True) -> None:
        timer = self.recorder.timer
        epoch = self._epoch
        epoch.closing = self._failed_requests[0][0] if self._failed_requests else closing
        epoch.end = timer.mark()
        epoch.is_complete = is_complete or epoch.is_complete
        this_thread.steps.log(timer, closing, epoch.end)
        self._stop()
        timer.read()  # nothing else may, until the next epoch

    def _end_early(self, stop_feed: Callable[[], None]) -> None:
        if not self._is_measuring:
            stop_feed()
            return
        self._epoch.is_complete = self._given == self._planned_batches
        closing = self._guarded(self._cut_step_short)
        stop_feed()
        if closing is not None:
            self._guarded(self._note_end, closing, False)
        self._stop()

    def _cut_step_short(self) -> Timestamp | None:
        """When the shutdown begins. None if the epoch was over before now."""
        step = self._step
        if step is None:
            return None
        now = self.recorder.timer.mark()
        done = self._epoch.closing = self._epoch.end = self._epoch.end_of_open_step(step, now)
        step.cut_short = True
        if done is now:
            self._end_step(now)
            return now
        step.nested_ns = self._thread.nested_ns_so_far(step, done)
        step.done = done
        return None

    def _guarded(self, measure: Callable[..., Timestamp | None], *args: Any) -> Timestamp | None:
        try:
            return measure(*args) if self.recorder.faults.note is None else None
        except Exception as error:
            self._give_up(error)
            return None

    def _give_up(self, error: Exception) -> None:
        self.recorder.faults.report(error)
        self._stop()

    def _stop(self) -> None:
        self._end_step(None)
        if self._is_measuring:
            self._feed.is_timed = False  # nothing would read the events
            self._observer.close_epoch()
            self._is_measuring = False  # last, so that the finaliser ends what a signal cut short
