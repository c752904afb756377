"""When the measurements of one wrapped loader are read, and where they go."""

import dataclasses
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from loaderdiag.analysis import archive, recent
from loaderdiag.analysis.accounting import StepBreakdown
from loaderdiag.errors import Faults
from loaderdiag.feed.autotune.settings import Settings
from loaderdiag.feed.autotune.tuner import Autotuner
from loaderdiag.feed.feeder import BatchFeeder
from loaderdiag.loaders import facts, stages
from loaderdiag.loaders.adapters import LoaderAdapter
from loaderdiag.record import background, capturing, optimizer_steps
from loaderdiag.record.loop_body.own_copies import CopyWatchSchedule
from loaderdiag.record.nesting import this_thread
from loaderdiag.record.real_loop.state import LoopState
from loaderdiag.record.setup import SettingsLog
from loaderdiag.record.step_buffer import StepBuffer
from loaderdiag.record.steps import PendingEpoch
from loaderdiag.record.system_monitor import SystemMonitor
from loaderdiag.record.timer import Timer
from loaderdiag.record.worker import own_code, watchdog
from loaderdiag.record.worker.collector import ProbeCollector
from loaderdiag.record.worker.stages import probe_stages
from loaderdiag.system import host
from loaderdiag.system.device_clock import Timestamp
from loaderdiag.trace.model import Setup, Trace, Utilization
from loaderdiag.trace.offload import OffloadCounts
from loaderdiag.trace.probed import SystemStats
from loaderdiag.trace.tables import drain

# Events are read in groups, which spreads the fixed cost of doing so.
_POLL_EVERY_NS = 200_000_000
_POLL_EVERY_STEPS = 64
# The first steps are where a program that has no model on a GPU yet is likely to put one there.
_EAGER_STEPS = 4
_ARCHIVE_BYTES = 160_000
# Beyond these the background thread is not keeping up, or is missing, and the loop helps out.
_MAX_PENDING_STEPS = 32_768
_MAX_PENDING_EPOCHS = 1_000
_LAST_EVENTS_S = 2
_MAX_WATCHES = 8

_recorders: weakref.WeakSet["Recorder"] = weakref.WeakSet()


class Recorder:
    """It holds no loader, so it can outlive one, or serve one that is built anew each epoch.

    Pickles of the first release call this constructor.
    """

    timer: Timer
    _monitor: SystemMonitor | None = None
    # For passes over the same loader that begin inside its own step.
    nested: "Recorder | None" = None

    def __init__(
        self,
        name: str | None = None,
        count_samples: Callable[[Any], int] | None = None,
        probes: ProbeCollector | None = None,
        folders: list[Path] | None = None,
    ) -> None:
        self.name = name
        self.count_samples = count_samples
        self.probes = probes
        self.probe_stages = None if probes is None else probe_stages(probes)
        self.folders = folders or []
        self.faults = Faults()
        self.copy_watches = CopyWatchSchedule(self.faults.report)
        self.loop = LoopState()
        # Whatever may open another epoch.
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        self.has_begun = False
        self.steps = 0
        self.next_poll_step = 0
        self.next_poll_ns = 0
        self._last_poll = 0, 0
        self._buffer = StepBuffer()
        self.pending = self._buffer.pending
        self.body = self._buffer.body
        self._open_epochs: set[PendingEpoch] = set()
        self._settings = SettingsLog(name)
        self._channels: list[capturing.LoaderChannel] = []
        self._archive = archive.Archive()
        self._paths: Counter[stages.Path] = Counter()
        self._offload: OffloadCounts | None = None
        self._autotuner: Autotuner | None = None
        self._was_interrupted = False
        self._lock = threading.RLock()
        _recorders.add(self)

    @property
    def setup(self) -> Setup:
        setup = self.loop.describe(self._settings.setup)
        kept = self._autotuner and self._autotuner.kept()
        return dataclasses.replace(setup, autotuned=kept.items()) if kept else setup

    # On the loop's thread.

    def is_in_training_step(self) -> bool:
        if not (self._open_epochs and self.loop.has_gradients):
            return False
        return any(step.timer is self.timer for step in this_thread.steps.latest(_MAX_WATCHES))

    def prepare(self, feeder: BatchFeeder, adapter: LoaderAdapter) -> None:
        """Before each epoch."""
        self.loop.end_late_step()
        for step in this_thread.steps.latest(_MAX_WATCHES):
            if step.wrapper_watch is not None:  # a whole validation must not run traced
                step.wrapper_watch.cancel()
        if self.has_begun:
            self.timer.read()  # after a long pause, the clocks have drifted apart
        else:
            self.timer = Timer(feeder.device, feeder.gpu, self.faults)
            self.timer.samples_stacks = self.probes is not None
            self.faults.attempt(optimizer_steps.install)
            self._monitor = self.faults.attempt(SystemMonitor) if self.probes else None
        if self.timer.searching:
            self.faults.attempt(self.timer.search)
        self.timer.sampling.reset()
        if len(self._buffer.epochs) > _MAX_PENDING_EPOCHS:
            self.archive_finished()
        if feeder.config.autotune and self.probes is not None:
            note = partial(Recorder._note_tuned, weakref.proxy(self))
            if self._autotuner is None:
                self._autotuner = Autotuner(self.probes, note, pins_pool=feeder.gpu is not None)
            feeder.autotuner = self._autotuner
        self._settings.note(feeder, adapter, self.steps, self._buffer.epoch_count)
        self.loop.is_shuffled = facts.is_shuffled(adapter.sampler())
        feeder.paths = self._paths
        if feeder.offload_counts is not None:  # under a command, each epoch has a new feeder
            self._offload = self._offload or feeder.offload_counts
            feeder.offload_counts = self._offload
        self.has_begun = True

    def _note_tuned(self, settings: Settings) -> None:
        self._settings.note_tuned(settings, self.steps, self._buffer.epoch_count - 1)

    def new_epoch(
        self, start: Timestamp, ready: Timestamp, progress: stages.PassProgress
    ) -> PendingEpoch:
        with self._lock:
            if self.folders and not self._channels and not host.is_loader_worker():
                captures = map(capturing.capture_in, self.folders)
                self._channels = [capture.join(self, self.setup) for capture in captures]
            return self._buffer.open_epoch(start, ready, progress)

    def open_epoch(self, epoch: PendingEpoch) -> None:
        """A signal may cut this short, so call it once a finaliser would call `close_epoch`."""
        self._open_epochs.add(epoch)
        self._last_poll = epoch.ready.host_ns, self.steps
        if self._monitor is not None:
            self.faults.attempt(self._monitor.begin_epoch, epoch, self.timer.gpu is not None)
        background.add(self)

    def close_epoch(self, epoch: PendingEpoch) -> None:
        """A finaliser may call this, so it takes no lock."""
        epoch.is_over = True
        self._open_epochs.discard(epoch)
        if self._monitor is not None:
            self._monitor.end_epoch(epoch)
        if self.probes is not None and self.faults.note is not None:
            # Nothing would take their rows, which would pile up.
            self.probes.faults.note = self.probes.faults.note or self.faults.note

    def poll(self) -> None:
        """What only this thread may do between steps. It never waits for the device."""
        now_ns = host.now_ns()
        self.next_poll_ns = now_ns + _POLL_EVERY_NS
        self.next_poll_step = self.steps + (1 if self.steps < _EAGER_STEPS else _POLL_EVERY_STEPS)
        if self.timer.searching:
            self.timer.search()
        self.timer.read()
        then_ns, steps_then = self._last_poll
        self._last_poll = now_ns, self.steps
        self.timer.sampling.update(now_ns - then_ns, self.steps - steps_then)
        if len(self.pending) > _MAX_PENDING_STEPS:
            self.archive_finished()

    # On the background thread.

    def has_open_epoch(self) -> bool:
        return bool(self._open_epochs)

    def keep_up(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self.faults.attempt(self._keep_up)
            finally:
                self._lock.release()

    def _keep_up(self) -> None:
        self._buffer.collect()
        nbytes = self._buffer.nbytes + len(self.timer.utilization) * self.timer.utilization.itemsize
        if nbytes >= _ARCHIVE_BYTES or len(self._buffer.epochs) > archive.CHUNK.epochs:
            self.archive_finished()
        if self._open_epochs:
            self.timer.read_utilization()
            if self._monitor is not None:
                self._monitor.sample(self.timer.gpu)
            self._sample_loader_threads()

    def _sample_loader_threads(self) -> None:
        seen = self.probes.own_code if self.probes else None
        for epoch in self._open_epochs.copy():
            earlier = epoch.progress.earlier_threads
            if seen and earlier and (waiting := epoch.waiting):
                own_code.sample_threads(seen, waiting[1], earlier)

    def check_for_late_batch(self) -> None:
        probes = self.probes
        if probes is None or probes.late_s is None or probes.has_warned_of_lateness:
            return
        for epoch in self._open_epochs.copy():
            if (waiting := epoch.waiting) and not probes.has_warned_of_lateness:
                ask, thread = waiting
                since_ns = max(ask.host_ns, epoch.progress.staging_until_ns)
                waited_s = (host.now_ns() - since_ns) / 1e9
                if waited_s > probes.late_s and epoch.progress.describe_workers:
                    probes.has_warned_of_lateness = True
                    watchdog.report_late_batch(waited_s, epoch.progress.describe_workers, thread)

    # On any thread.

    def archive_finished(self, in_full: bool = False) -> None:
        """Pass what is final to the archive and the capture.

        `in_full` includes the facts that a capture otherwise gets only now and then.
        """
        with self._moving_rows():
            part = Trace(
                setup=self.timer.describe(self.setup),
                **self._buffer.take(),
                span_sites=self._settings.span_sites,
                configs=self._settings.take_configs(),
                utilization=drain(Utilization, self.timer.utilization),
                paths=dict(self._paths) if self.setup.prefetch else {},
                offload=self._offload and self._offload.snapshot(),
                probed=self.probes.drain() if self.probes else None,
                own_code=self.probes.own_code_so_far() if self.probes else None,
                loop_body=self.body.snapshot(),
                surroundings=self._monitor.snapshot() if self._monitor else SystemStats(),
                notes=self._notes(),
            )
            self._archive.add(part)
            for channel in self._channels:
                notes = part.notes + self._buffer.stuck(host.now_ns())
                channel.put(dataclasses.replace(part, notes=notes), in_full)

    def trace(self) -> Trace:
        """Everything so far. Waits for the device to finish what is queued, and for the capture."""
        now = self._read_events(lambda: self.timer.read(wait=True))
        self.flush()
        with self._lock:
            self.archive_finished()
            return self._archive.trace(self._archive.part(**self._buffer.tail(now)))

    def flush(self) -> None:
        for channel in self._channels:
            channel.owner.flush()

    def latest(self, steps: int) -> StepBreakdown:
        """Of the last steps that the device has finished. It never waits for it."""
        self.faults.attempt(self.timer.read)
        with self._moving_rows():
            self._buffer.collect()
            newest = Trace(self.timer.describe(self.setup), [], **self._buffer.waiting())
            return self._archive.latest(steps, newest)

    def recent(self, steps: int) -> dict[str, float]:
        return recent.metrics(self.latest(steps)) if self.has_begun else {}

    def finish(self, capture: capturing.Capture) -> None:
        """Give the capture the steps that are still open, as it ends."""
        now = self._read_events(self._read_last_events)
        with self._lock:
            self.archive_finished()
            for channel in self._channels:
                if channel.owner is capture:
                    channel.put(self._archive.part(**self._buffer.tail(now)), in_full=True)
            self._channels = [each for each in self._channels if each.owner is not capture]
            self.folders = [folder for folder in self.folders if folder != capture.folder]

    def is_over(self) -> bool:
        return not (self.users or self._buffer.epochs)

    @contextmanager
    def _moving_rows(self) -> Iterator[None]:
        """Ctrl-C can strike when steps have left one place and not yet reached the next."""
        with self._lock:
            try:
                yield
            except BaseException:
                self._was_interrupted = True
                raise

    def _read_last_events(self) -> None:
        """A GPU that hangs must not hang the exit."""
        last = self.timer.mark()
        deadline_s = time.monotonic() + _LAST_EVENTS_S
        self.timer.read()
        while last.event is not None and time.monotonic() < deadline_s:
            time.sleep(0.005)
            self.timer.read()

    def _read_events(self, read: Callable[[], None]) -> Timestamp | None:
        """The present moment, if the timestamps can be trusted."""
        try:
            now = self.timer.mark()
            read()
        except Exception as error:
            self.faults.report(error)
            return None
        return now if self.faults.note is None else None

    def _notes(self) -> list[str]:
        faults = [self.faults.note, self.probes.faults.note if self.probes else None]
        notes = [note for note in dict.fromkeys(faults) if note]
        if self._was_interrupted and self.faults.note is None:
            notes.append("An exception interrupted the bookkeeping, so some steps may be missing.")
        if reason := self._settings.why_no_lookahead:
            notes.append(f"The prefetcher does not look ahead of this loader: {reason}.")
        notes += self._autotuner.notes() if self._autotuner else []
        return notes + [each.owner.failure for each in self._channels if each.owner.failure]


def of_running_step() -> Recorder | None:
    """Of the loader whose batch this thread was given last, and still works on."""
    timers = [step.timer for step in this_thread.steps.latest(1)]
    begun = (recorder for recorder in list(_recorders) if recorder.has_begun)
    return next((recorder for recorder in begun if recorder.timer in timers), None)


def _after_fork() -> None:
    """The capture's thread may have held the lock, and the file is the parent's."""
    for recorder in _recorders:
        recorder._lock = threading.RLock()
        recorder._channels = []
        for epoch in recorder._buffer.epochs:  # a file of the child's own will need them
            epoch.last_row = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
