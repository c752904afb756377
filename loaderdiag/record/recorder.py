"""Turning the marks of one wrapped loader into a trace."""

from __future__ import annotations

import dataclasses
import os
import threading
import time
import weakref
from array import array
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from loaderdiag.analysis import archive
from loaderdiag.analysis.accounting import Books
from loaderdiag.device import host
from loaderdiag.device.marks import Mark
from loaderdiag.feed.feeder import Feeder
from loaderdiag.record import capturing
from loaderdiag.record.faults import Faults
from loaderdiag.record.open_steps import EpochMarks, PendingStep
from loaderdiag.record.own_copies import Watcher
from loaderdiag.record.probes.instrument import Probes
from loaderdiag.record.setup import describe
from loaderdiag.record.surroundings import Sampler
from loaderdiag.record.timer import Timer
from loaderdiag.trace.model import Section, Step, Trace, Utilization
from loaderdiag.trace.probed import Surroundings
from loaderdiag.trace.tables import drain, table

# Finished steps are written down in groups, which spreads the fixed cost of doing so.
_COLLECT_EVERY_NS = 200_000_000
_COLLECT_EVERY_STEPS = 64
# The first steps are where a program that has no model on a GPU yet is likely to put one there.
_EAGER_STEPS = 4
_HAND_OVER_VALUES = 1024 * len(Step._fields)
_STUCK_NS = 5_000_000_000
_LAST_MARKS_S = 2

_recorders: weakref.WeakSet[Recorder] = weakref.WeakSet()


class Recorder:
    """It holds no loader, so it can outlive one, or serve one that is built anew each epoch."""

    timer: Timer
    surroundings: Sampler | None = None

    def __init__(
        self,
        name: str | None,
        count_samples: Callable[[Any], int] | None,
        probes: Probes | None,
        folders: list[Path],
    ) -> None:
        self.name, self.count_samples, self.probes = name, count_samples, probes
        self.pending: deque[PendingStep] = deque()
        self.faults = Faults()
        self.watcher = Watcher(self.faults.report)
        # Whatever may open another epoch.
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        self.has_begun, self.steps = False, 0
        self._folders = folders
        self._channels: list[capturing.Channel] = []
        self._archive = archive.Archive()
        self._epochs: list[EpochMarks] = []
        self._paths: Counter[tuple[str, str | None]] = Counter()
        self._next_collect_ns = self._asks = self._epoch_count = 0
        self._steps, self._sections = array("q"), array("q")
        self._section_ids: dict[str, int] = {}
        self._writing = threading.RLock()
        _recorders.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recorder, (self.name, self.count_samples, self.probes, self._folders)

    def adopt(self, feeder: Feeder) -> None:
        """Before each epoch."""
        if not self.has_begun:
            self.timer = Timer(feeder.device, feeder.gpu, self.faults)
            self.surroundings = Sampler() if self.probes else None
        if self.timer.searching:
            self.timer.search()
        self._setup, self._no_lookahead = describe(feeder, self.name), feeder.why_no_lookahead
        feeder.paths, self.has_begun = self._paths, True

    def open_epoch(self, start: Mark, ready: Mark) -> EpochMarks:
        with self._writing:
            if self._folders and not self._channels and not host.is_loader_worker():
                captures = map(capturing.capture_in, self._folders)
                self._channels = [capture.join(self, self._setup.rank) for capture in captures]
            for earlier in self._epochs:
                if earlier.next_start is None or earlier.next_start.serial < earlier.end.serial:
                    earlier.next_start = start
            self._epochs.append(marks := EpochMarks(self._epoch_count, start, ready))
            self._epoch_count += 1
        return marks

    def tend(self) -> None:
        """Housekeeping between steps. It never waits for the device."""
        now_ns = host.now_ns()
        self._asks += 1
        due = self._asks <= _EAGER_STEPS or self._asks % _COLLECT_EVERY_STEPS == 0
        if not due and now_ns < self._next_collect_ns:
            return
        self._next_collect_ns = now_ns + _COLLECT_EVERY_NS
        if self.timer.searching:
            self.timer.search()
        self.timer.read()
        if self.surroundings is not None:
            self.surroundings.sample(uses_gpu=self.timer.gpu is not None)
        with self._writing:
            self._collect()
            held = len(self._steps) + len(self._sections)
            if held >= _HAND_OVER_VALUES or len(self._epochs) >= archive.CHUNK.epochs:
                self.hand_over()

    def hand_over(self) -> None:
        """Pass what is final to the archive and the capture. Any thread may call this."""
        with self._writing:
            self._collect()
            epochs = [marks.row(self.pending) for marks in self._epochs]
            news = [
                row for row, marks in zip(epochs, self._epochs, strict=True) if marks.is_news(row)
            ]
            self._epochs = [m for row, m in zip(epochs, self._epochs, strict=True) if row.is_open]
            part = Trace(
                setup=self.timer.describe(self._setup),
                epochs=news,
                steps=drain(Step, self._steps),
                sections=drain(Section, self._sections),
                section_names=list(self._section_ids),
                utilization=drain(Utilization, self.timer.utilization),
                paths=dict(self._paths) if self._setup.prefetch else {},
                probed=self.probes.drain() if self.probes else None,
                surroundings=self.surroundings.snapshot() if self.surroundings else Surroundings(),
                notes=self._notes(),
            )
            self._archive.add(part)
            for channel in self._channels:
                channel.put(dataclasses.replace(part, notes=part.notes + self._stuck()))

    def trace(self) -> Trace:
        """Everything so far. Waits for the device to finish what is queued."""
        now = self._read_marks(lambda: self.timer.read(wait=True))
        with self._writing:
            self.hand_over()
            return self._archive.trace(self._tail(now))

    def latest(self, steps: int) -> Books:
        """Of the last steps that the device has finished. It never waits."""
        self._read_marks(self.timer.read)
        with self._writing:
            self.hand_over()
            return self._archive.latest(steps)

    def finish(self) -> None:
        """Give the capture the steps that are still open, as the process ends."""
        now = self._read_marks(self._poll)
        with self._writing:
            self.hand_over()
            channels, self._channels, self._folders = self._channels, [], []
            for channel in channels:
                channel.put(self._tail(now))

    def is_over(self) -> bool:
        return not (self.users or self._epochs)

    def _poll(self) -> None:
        """A GPU that hangs must not hang the exit."""
        last, deadline = self.timer.mark(), time.monotonic() + _LAST_MARKS_S
        self.timer.read()
        while last.event is not None and time.monotonic() < deadline:
            time.sleep(0.005)
            self.timer.read()

    def _read_marks(self, read: Callable[[], None]) -> Mark | None:
        """The present moment, if the marks can be trusted."""
        try:
            now = self.timer.mark()
            read()
        except Exception as error:
            self.faults.report(error)
            return None
        return now if self.faults.note is None else None

    def _collect(self) -> None:
        held = []
        for _ in range(len(self.pending)):
            step = self.pending.popleft()
            if step.done is not None and step.is_resolved():
                self._write(step, step.done, self._steps, self._sections)
            else:  # not a `break`: an abandoned iterator's step can stay open for good
                held.append(step)
        self.pending.extendleft(reversed(held))

    def _write(
        self, step: PendingStep, done: Mark, steps: array[int], sections: array[int]
    ) -> None:
        index, ids = len(steps) // len(Step._fields), self._section_ids
        steps.extend(step.row(done, cut_short=step.cut_short or step.done is None))
        for name, start, end in step.sections:
            host_ns, device_ns = end.host_ns - start.host_ns, end.device_ns - start.device_ns
            sections.extend((index, ids.setdefault(name, len(ids)), host_ns, max(device_ns, 0)))

    def _tail(self, now: Mark | None) -> Trace:
        """The open steps and epochs, as if they ended now."""
        steps, sections = array("q"), array("q")
        ends = {marks: (marks.closing, marks.end) for marks in self._epochs}
        for step in list(self.pending):
            marks = next((marks for marks in self._epochs if marks.number == step.epoch), None)
            if now is None or marks is None:
                continue
            done = step.done or marks.end_of_open_step(step, now)
            if step.give.event is done.event is None:
                self._write(step, done, steps, sections)
                if step.done is None:
                    ends[marks] = done, done
        return self._archive.part(
            epochs=[marks.as_if(*ends[marks]) for marks in self._epochs],
            steps=table(Step, steps),
            sections=table(Section, sections),
            section_names=list(self._section_ids),
        )

    def _notes(self) -> list[str]:
        notes = [part.faults.note for part in (self, self.probes) if part and part.faults.note]
        if self._no_lookahead:
            notes.append(
                f"The prefetcher does not look ahead of this loader: {self._no_lookahead}."
            )
        return notes + [each.owner.failure for each in self._channels if each.owner.failure]

    def _stuck(self) -> list[str]:
        """What a reader of the capture could not tell from the steps that are finished."""
        if not self._epochs or self._epochs[-1].is_over:
            return []
        marks = self._epochs[-1]
        steps = [s for s in list(self.pending) if s.epoch == marks.number and s.done is None]
        since_ns = host.now_ns() - (steps[-1].give if steps else marks.end).host_ns
        doing = "inside one step" if steps else "waiting for a batch"
        text = f"The capture ends with the loop {doing} for {since_ns / 1e9:,.0f} s, in no figure."
        return [text] * (since_ns > _STUCK_NS)


def _after_fork() -> None:
    """The capture's thread may have held the lock, and the file is the parent's."""
    for recorder in _recorders:
        recorder._writing, recorder._channels = threading.RLock(), []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
