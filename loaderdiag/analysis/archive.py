"""Putting a run's parts together in bounded memory.

The start and the most recent steps are kept. Those in between are summed up as they age, so totals
stay exact. A recorder and the capture's reader both use this, and get the same report.
"""

import copy
import dataclasses
from typing import Any, NamedTuple

import numpy as np

from loaderdiag.analysis import stalls, totals
from loaderdiag.analysis.accounting import Books, keep_books
from loaderdiag.analysis.inside import STAGES, look_inside
from loaderdiag.trace.model import Epoch, Section, Setup, Step, Trace, Utilization
from loaderdiag.trace.probed import Batch
from loaderdiag.trace.tables import Rows, Table, table
from loaderdiag.trace.thinned import Thinned, Totals


class Limits(NamedTuple):
    steps: int
    epochs: int
    sections: int


START = Limits(steps=2_000, epochs=50, sections=20_000)
RECENT = Limits(steps=50_000, epochs=500, sections=200_000)
# How far the recent ones may exceed their limits before a chunk is thinned.
CHUNK = Limits(steps=4_096, epochs=100, sections=20_000)
_STRETCHES = 2_048


class Archive:
    def __init__(self) -> None:
        self._latest = Trace(Setup(), [], table(Step))
        self._epochs: dict[int, Epoch] = {}
        self._steps, self._sections = Rows(Step), Rows(Section)
        self._batches, self._utilization = Rows(Batch), Rows(Utilization)
        self._thinned: Thinned | None = None
        self._stretch_steps = 16

    def add(self, part: Trace) -> None:
        sections = part.sections.copy()
        sections["step"] += len(self._steps) + (self._thinned.steps if self._thinned else 0)
        self._sections.extend(sections)
        self._steps.extend(part.steps)
        self._utilization.extend(part.utilization)
        if part.probed is not None:
            self._batches.extend(part.probed.batches)
        self._epochs.update((epoch.number, epoch) for epoch in part.epochs)
        self._latest = part
        held = Limits(len(self._steps), len(self._epochs), len(self._sections))
        if any(n > sum(limits) for n, *limits in zip(held, START, RECENT, CHUNK, strict=True)):
            self._thin()

    def trace(self, tail: Trace | None = None) -> Trace:
        """`tail` is a part that may still change, and so is not added."""
        steps, sections = self._steps.read(), self._sections.read()
        if thinned := self._thinned:
            sections["step"][sections["step"] >= thinned.after] -= thinned.steps
        epochs = self._epochs
        if tail is not None:
            sections = np.concatenate([sections, tail.sections])
            sections["step"][len(sections) - len(tail.sections) :] += len(steps)
            steps = np.concatenate([steps, tail.steps])
            epochs = epochs | {epoch.number: epoch for epoch in tail.epochs}
        whole = self._with(steps, self._batches.read(), sorted(epochs.values()))
        return dataclasses.replace(
            whole,
            section_names=(tail or self._latest).section_names,
            sections=sections,
            utilization=self._utilization.read(),
            thinned=copy.deepcopy(thinned),
        )

    def part(self, **rows: Any) -> Trace:
        """A part with these rows, and the facts as they stand."""
        return dataclasses.replace(self._with(table(Step), table(Batch), []), **rows)

    def latest(self, count: int) -> Books:
        """The books of the last `count` steps alone."""
        start = max(len(self._steps) - count, self._thinned.after if self._thinned else 0)
        return keep_books(self._excerpt(self._steps.read(start), table(Batch)), start == 0)

    def _with(self, steps: Table, batches: Table, epochs: list[Epoch]) -> Trace:
        probed = self._latest.probed
        return dataclasses.replace(
            self._latest,
            epochs=epochs,
            steps=steps,
            sections=table(Section),
            utilization=table(Utilization),
            probed=probed and dataclasses.replace(probed, batches=batches),
        )

    def _excerpt(self, steps: Table, batches: Table) -> Trace:
        numbers = np.unique(steps["epoch"]).tolist()
        return self._with(steps, batches, [self._epochs[number] for number in numbers])

    def _thin(self) -> None:
        epoch_of, step_of = self._steps.column("epoch"), self._sections.column("step")
        numbers = sorted(self._epochs)
        if self._thinned is None:
            after = int(np.searchsorted(epoch_of, numbers[: START.epochs][-1], "right"))
            by_sections = step_of[START.sections :][:1].tolist()
            self._thinned = Thinned(after=min(START.steps, after, *by_sections))
        thinned = self._thinned
        stop = max(
            len(epoch_of) - RECENT.steps,
            int(np.searchsorted(epoch_of, numbers[-RECENT.epochs :][0])),
            *(step_of[: -RECENT.sections][-1:] - thinned.steps).tolist(),
        )
        if stop > thinned.after:
            first = thinned.after + thinned.steps
            span = np.searchsorted(step_of, [first, stop + thinned.steps]).tolist()
            self._sum_sections(thinned, self._sections.take(*span))
            self._sum_steps(thinned, self._steps.take(thinned.after, stop))
        in_use = set(np.unique(self._steps.column("epoch")).tolist())
        self._merge(thinned, numbers[START.epochs : -RECENT.epochs], in_use)

    def _sum_sections(self, thinned: Thinned, sections: Table) -> None:
        for name in np.unique(sections["name"]).tolist():
            calls = sections[sections["name"] == name]
            thinned.section_calls[name] += len(calls)
            thinned.section_device_ns[name] += int(calls["device_ns"].sum())
            thinned.section_host_ns[name] += int(calls["host_ns"].sum())

    def _sum_steps(self, thinned: Thinned, steps: Table) -> None:
        before = self._steps.read(max(thinned.after - 1, 0), thinned.after)["give_ns"]
        period = before.max(initial=0), steps["give_ns"].max()
        _take_during(self._utilization, "at_ns", period)
        batches = _take_during(self._batches, "got_ns", period)
        books = keep_books(self._excerpt(steps, batches), from_start=False)
        books = dataclasses.replace(books, numbers=books.numbers + thinned.after + thinned.steps)
        thinned.steps += len(steps)
        for index, sums in enumerate(totals.by_epoch(books)):
            epoch = books.epochs[index]
            overrun = int(books.overrun[books.bounds[index] : books.bounds[index + 1]].sum())
            earlier = thinned.by_epoch.get(epoch.number, Totals())
            sums = sums._replace(outside=overrun, between=overrun)
            thinned.by_epoch[epoch.number] = earlier.plus(sums)
            if epoch.is_open:  # its steps alone say how long it has lasted
                self._epochs[epoch.number] = epoch
        rows = np.concatenate([thinned.stretches, totals.stretches(books, self._stretch_steps)])
        while thinned.steps > _STRETCHES * self._stretch_steps:
            self._stretch_steps *= 2
        thinned.stretches = totals.grouped(rows, self._stretch_steps)
        inside = look_inside(books)
        thinned.worst = stalls.longest(thinned.worst, stalls.of_each_step(books, inside))
        if inside is not None:
            thinned.batches.update(inside.batches_by_worker)
            thinned.charged_ns.update(
                dict(zip(STAGES, map(round, inside.charged.sum(1)), strict=True))
            )

    def _merge(self, thinned: Thinned, old: list[int], in_use: set[int]) -> None:
        """Neighbouring epochs that are over and have no step left become one."""
        first = None
        for number in old:
            epoch = self._epochs[number]
            if epoch.is_open or number in in_use:
                first = None
            elif first is None:
                first = epoch
            else:
                gap = epoch.start_ns - first.end_ns
                edges = first.end_ns - first.closing_ns + epoch.ready_ns - epoch.start_ns
                joint = Totals(startup=edges, outside=gap, between=max(gap, 0), merged=1)
                parts = (thinned.by_epoch.pop(n, Totals()) for n in (first.number, number))
                thinned.by_epoch[first.number] = totals.summed([joint, *parts])
                first = self._epochs[first.number] = first._replace(
                    closing_ns=epoch.closing_ns,
                    end_ns=epoch.end_ns,
                    complete=first.complete and epoch.complete,
                )
                del self._epochs[number]


def _take_during(rows: Rows, column: str, period: tuple[int, int]) -> Table:
    return rows.take(*np.searchsorted(rows.column(column), period, "right").tolist())
