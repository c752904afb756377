"""Each step's stall, with the batch that it waited for, and the slowest whole steps."""

import numpy as np

from loaderdiag.analysis.accounting import Mask, Ns, StepBreakdown
from loaderdiag.analysis.attribution import delivered_ns
from loaderdiag.analysis.loader_profile import LoaderProfile
from loaderdiag.trace.compacted import CompactedSteps, SlowStep, Stall
from loaderdiag.trace.model import UNKNOWN
from loaderdiag.trace.tables import Table, from_columns

KEPT = 100


def awaited(breakdown: StepBreakdown, profile: LoaderProfile | None) -> Ns:
    """For each step, the row in `profile.batches` that it waited for longest, or -1."""
    rows = np.full(len(breakdown.steps), UNKNOWN)
    if profile is not None:
        order = np.argsort(profile.batches["got_ns"] - profile.batches["ask_ns"], kind="stable")
        rows[profile.step_of[order]] = order
    return rows


def of_each_step(breakdown: StepBreakdown, profile: LoaderProfile | None) -> Table:
    rows = awaited(breakdown, profile)
    rows[_is_not_the_batch(breakdown, profile)] = UNKNOWN
    worker = stage = index = rows
    if profile is not None:
        worker = np.where(rows < 0, UNKNOWN, profile.batches["worker"][rows])
        stage = np.where(rows < 0, UNKNOWN, profile.charged.argmax(0)[rows])
        index = np.where(rows < 0, UNKNOWN, profile.batches["slowest_index"][rows])
    return from_columns(
        Stall,
        stall_ns=breakdown.stall,
        number=breakdown.numbers,
        at_ns=breakdown.ask,
        worker=worker,
        stage=np.where(breakdown.stall > 0, stage, UNKNOWN),
        slowest_index=index,
    )


def _is_not_the_batch(breakdown: StepBreakdown, profile: LoaderProfile | None) -> Mask:
    """Most of the stall was after the loader, outside it, or in Python's garbage collector."""
    steps = breakdown.steps
    is_later: Mask = breakdown.later_stall > breakdown.loader_stall
    if profile is None:
        return is_later
    waits_ns = delivered_ns(profile.batches) - profile.batches["ask_ns"]
    in_loader_ns = np.bincount(profile.step_of, waits_ns, len(steps))
    for start_ns, pause_ns in breakdown.trace.surroundings.gc_pauses:
        in_loader_ns[(steps["ask_ns"] <= start_ns) & (start_ns < steps["give_ns"])] -= pause_ns
    return is_later | (in_loader_ns < breakdown.loader_stall / 2)


def worst(breakdown: StepBreakdown, profile: LoaderProfile | None) -> Table:
    """The longest first, thinned steps included."""
    compacted = breakdown.trace.compacted or CompactedSteps(after=0)
    return longest(of_each_step(breakdown, profile), compacted.worst)


def longest(*tables: Table) -> Table:
    stalls = np.concatenate(tables)
    stalls = stalls[np.argsort(-stalls["stall_ns"], kind="stable")[:KEPT]]
    return stalls[stalls["stall_ns"] > 0]


def slowest_steps(breakdown: StepBreakdown, earlier: Table) -> Table:
    """The slowest first, of these steady steps and of `earlier` ones."""
    steps = from_columns(
        SlowStep,
        length_ns=breakdown.stall + breakdown.copy + breakdown.compute,
        number=breakdown.numbers,
        stall_ns=breakdown.stall,
        copy_ns=breakdown.copy,
    )
    steps = np.concatenate([steps[breakdown.is_steady], earlier])
    return steps[np.lexsort((steps["number"], -steps["length_ns"]))[:KEPT]]
