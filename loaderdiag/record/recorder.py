"""Turning the marks of one wrapped loader into a trace."""

from __future__ import annotations

import threading
from array import array
from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import Any

from loaderdiag.device import host
from loaderdiag.device.marks import Mark
from loaderdiag.feed.feeder import Feeder
from loaderdiag.loaders import facts
from loaderdiag.record.faults import Faults
from loaderdiag.record.open_steps import PendingStep
from loaderdiag.record.own_copies import Watcher
from loaderdiag.record.probes.instrument import Probes
from loaderdiag.record.surroundings import Sampler
from loaderdiag.record.timer import Timer
from loaderdiag.trace.model import Epoch, Section, Setup, Step, Trace, Utilization
from loaderdiag.trace.probed import Surroundings
from loaderdiag.trace.tables import table

# Finished steps are written down in groups, which spreads the fixed cost of doing so.
_COLLECT_EVERY_NS = 200_000_000
_COLLECT_EVERY_STEPS = 64
# The first steps are where a program that has no model on a GPU yet is likely to put one there.
_EAGER_STEPS = 4


class EpochMarks:
    """Until the epoch ends, `closing` and `end` are the latest mark seen."""

    def __init__(self, start: Mark) -> None:
        self.start = self.ready = self.closing = self.end = start
        self.complete = False


class Recorder:
    def __init__(
        self,
        feeder: Feeder,
        name: str | None,
        count_samples: Callable[[Any], int] | None,
        probes: Probes | None,
    ) -> None:
        self.feeder, self.name, self.count_samples = feeder, name, count_samples
        self._probes = probes
        self.epochs: list[EpochMarks] = []
        self.pending: deque[PendingStep] = deque()
        self.faults = Faults()
        self.watcher = Watcher(self.faults.report)
        self._next_collect_ns = self._asks = 0
        self._steps, self._sections = array("q"), array("q")
        self._section_ids: dict[str, int] = {}
        self._writing = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Recorder, (self.feeder, self.name, self.count_samples, self._probes)

    @cached_property
    def timer(self) -> Timer:
        return Timer(self.feeder.device, self.feeder.gpu, self.faults)

    @cached_property
    def surroundings(self) -> Sampler | None:
        return Sampler() if self._probes else None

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
            for _ in range(len(self.pending)):
                step = self.pending.popleft()
                if step.done is not None and step.is_resolved():
                    self._write(step, step.done, self._steps, self._sections)
                else:  # not a `break`: an abandoned iterator's step can stay open for good
                    self.pending.append(step)

    def _write(
        self, step: PendingStep, done: Mark, steps: array[int], sections: array[int]
    ) -> None:
        index, ids = len(steps) // len(Step._fields), self._section_ids
        steps.extend(step.row(done, cut_short=step.cut_short or step.done is None))
        for name, start, end in step.sections:
            host_ns, device_ns = end.host_ns - start.host_ns, end.device_ns - start.device_ns
            sections.extend((index, ids.setdefault(name, len(ids)), host_ns, max(device_ns, 0)))

    def end_of_open_step(self, step: PendingStep, now: Mark) -> Mark:
        """A step that was left open is over at the latest when the next epoch starts."""
        later = (epoch.start for epoch in self.epochs[step.epoch + 1 :])
        return next((start for start in later if start.serial > step.give.serial), now)

    def trace(self) -> Trace:
        """Everything so far. Waits for the device to finish what is queued."""
        now, trusted = Mark(), False
        try:
            now = self.timer.mark()
            self.timer.read(wait=True)
            trusted = self.faults.note is None
        except Exception as error:
            self.faults.report(error)
        with self._writing:
            steps, sections = array("q", self._steps), array("q", self._sections)
            ends = [(e.closing, e.end) for e in self.epochs]
            for step in list(self.pending):
                done = step.done or self.end_of_open_step(step, now)
                if step.is_resolved() or (trusted and step.give.event is done.event is None):
                    self._write(step, done, steps, sections)
                    if step.done is None:
                        ends[step.epoch] = done, done
        epochs = [
            Epoch(
                e.start.device_ns, e.ready.device_ns, closing.device_ns, end.device_ns, e.complete
            )
            for e, (closing, end) in zip(self.epochs, ends, strict=False)
        ]
        return Trace(
            setup=self._setup(),
            epochs=epochs,
            steps=table(Step, steps),
            sections=table(Section, sections),
            section_names=list(self._section_ids),
            utilization=table(Utilization, self.timer.utilization),
            paths=dict(self.feeder.paths) if self.feeder.prefetch else {},
            probed=self._probes.snapshot() if self._probes else None,
            surroundings=self.surroundings.snapshot() if self.surroundings else Surroundings(),
            notes=self._notes(),
        )

    def _setup(self) -> Setup:
        feeder, timer = self.feeder, self.timer
        return Setup(
            name=self.name,
            device=timer.device,
            device_name=timer.gpu.name if timer.gpu else None,
            timing=timer.timing,
            moves_batches=feeder.gpu is not None,
            prefetch=feeder.prefetch,
            num_workers=facts.setting(feeder.loader, "num_workers"),
            persistent_workers=facts.setting(feeder.loader, "persistent_workers"),
            cores=host.cores(),
        )

    def _notes(self) -> list[str]:
        notes = [part.faults.note for part in (self, self._probes) if part and part.faults.note]
        if reason := self.feeder.why_no_lookahead:
            notes.append(f"The prefetcher does not look ahead of this loader: {reason}.")
        return notes
