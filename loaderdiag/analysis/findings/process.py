"""Causes in the Python processes themselves."""

from collections import defaultdict

import numpy as np

from loaderdiag.analysis.findings.rule import Cause, Priority, Run
from loaderdiag.analysis.units import duration, size
from loaderdiag.trace.loader_state import GrowingContainer
from loaderdiag.trace.probed import IN_PROCESS, ProcessSample

# Growth counts from this much, in each of these measures.
_GROWTH = {"private_bytes": 100e6, "anonymous_bytes": 100e6, "descriptors": 100}
_MIN_SAMPLES = 5
# Thousands of such steps wait for the background thread at a time, and reach the oldest generation.
_QUICK_STEP_NS = 500_000


def _steady_growth(samples: list[ProcessSample], measure: str) -> tuple[float, float] | None:
    """How much and in how many seconds, if it goes on to the end and is no one-off rise."""
    points = [(s.at_ns, value) for s in samples if (value := getattr(s, measure)) is not None]
    if len(points) < _MIN_SAMPLES:
        return None
    times, values = np.array(points[1:], dtype=float).T  # the first comes before the warm-up
    thirds = np.diff(np.interp(np.linspace(times[0], times[-1], 4), times, values))
    growth = values[-1] - values[0]
    if growth < _GROWTH[measure] or thirds.min() < growth / 8:
        return None
    return growth, (times[-1] - times[0]) / 1e9


def memory_growth(run: Run) -> Cause | None:
    trace = run.breakdown.trace
    by_process = defaultdict(list)
    for sample in [*trace.surroundings.main, *(trace.probed.processes if trace.probed else ())]:
        by_process[sample.worker, sample.pid].append(sample)
    for (worker, _), samples in by_process.items():
        for measure in _GROWTH:
            if found := _steady_growth(samples, measure):
                return _growth(worker, measure, *found, run.loader_state.growing)
    return None


def _growth(
    worker: int, measure: str, growth: float, seconds: float, container: GrowingContainer | None
) -> Cause:
    amount = f"{growth:,.0f} open files" if measure == "descriptors" else size(growth)
    who = "The main process"
    fix = "Look for a list that keeps batches, losses or outputs."
    if worker != IN_PROCESS:
        who = f"Worker {worker}"
        fix = (
            "Bound any cache in the dataset, and hold large lists as NumPy arrays: reading Python "
            "objects makes each worker copy them. If nothing is kept, the heap is fragmenting: "
            "set MALLOC_MMAP_THRESHOLD_=1048576."
        )
    evidence = f"{who} grew steadily, by {amount} in {seconds:,.1f} s."
    if container and worker != IN_PROCESS:
        evidence += f" {container.name} gained {container.entries:,} entries."
    return Cause(
        id="memory-growth", priority=Priority.CODE, evidence=evidence, fix=fix, saves_s=None
    )


def gc_pauses(run: Run) -> Cause | None:
    breakdown = run.breakdown
    start_ns, pause_ns = np.array(breakdown.trace.surroundings.gc_pauses).reshape(-1, 2).T
    order = np.argsort(breakdown.steps["ask_ns"], kind="stable")
    begun = np.searchsorted(breakdown.steps["ask_ns"][order], start_ns)
    hit = order[begun - 1]
    during = (begun > 0) & (start_ns <= breakdown.steps["done_ns"][hit]) & breakdown.is_steady[hit]
    if during.sum() < 3:
        return None
    lengths = breakdown.stall + breakdown.compute
    paused = np.bincount(hit[during], pause_ns[during], len(lengths))
    calm = lengths[breakdown.is_steady & (paused == 0)]
    # A pause behind queued GPU work makes no step longer.
    excess = np.maximum(lengths - (np.median(calm) if len(calm) else 0), 0)
    evidence = (
        f"Python's garbage collector stopped the loop {during.sum()} times, for up to "
        f"{duration(pause_ns[during].max() / 1e9)}."
    )
    if np.median(lengths) < _QUICK_STEP_NS:
        evidence += " With steps this short, loaderdiag's own records may have set it off."
    return Cause(
        id="gc-pauses",
        priority=Priority.CONDITION,
        evidence=evidence,
        fix="Call gc.freeze() once, just before the loop.",
        saves_s=float(np.minimum(paused, excess).sum()) / 1e9 * run.steps_per_kept_step,
    )


def debug_mode(run: Run) -> Cause | None:
    if not (modes := run.breakdown.trace.surroundings.debug_modes):
        return None
    evidence = f"A debugging aid slows every step: {' and '.join(modes)}."
    return Cause(
        id="debug-mode",
        priority=Priority.CONDITION,
        evidence=evidence,
        fix="Switch it off.",
        saves_s=None,
    )


def slow_wrapper(run: Run) -> Cause | None:
    if not (stall_s := run.metrics.wrapper_stall_s):
        return None
    return Cause(
        id="slow-wrapper",
        priority=Priority.CODE,
        evidence=f"A step waits {duration(stall_s / run.totals.steps)} for code between the loader "
        f"and the loop: {run.setup.wrapper}.",
        fix="Make that cheaper, or move it into the dataset or collate_fn, for workers to run.",
        saves_s=stall_s,
    )


RULES = [slow_wrapper, memory_growth, gc_pauses, debug_mode]
