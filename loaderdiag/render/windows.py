"""Which steps a timeline shows first, as rows of the step breakdown."""

import numpy as np

from loaderdiag.analysis.summary import Analysis

_STEPS = 8


def typical(analysis: Analysis, margin: int = 0) -> range:
    """A few steps of one epoch, around a loss that is large but not an outlier.

    `margin` adds up to that many steps on each side.
    """
    breakdown = analysis.breakdown
    candidates = np.flatnonzero(breakdown.is_steady & ~breakdown.is_first)
    if not len(candidates):
        return range(min(len(breakdown.steps), _STEPS))
    lost = (breakdown.stall + breakdown.copy)[candidates]
    if analysis.summary.verdict == "loop":
        compute = breakdown.compute[candidates]
        lost = np.maximum(compute - np.median(compute), 0)
    order = np.argsort(lost, kind="stable")
    # Half of all the lost time is in smaller stalls than this one.
    median = np.searchsorted(np.cumsum(lost[order]), lost.sum() / 2)
    centre = int(candidates[order[max(median, len(order) // 2)]])
    epoch = breakdown.steps["epoch"][centre]
    first, stop = breakdown.bounds[epoch : epoch + 2].tolist()
    if compacted := breakdown.trace.compacted:
        if centre < compacted.after:
            stop = min(stop, compacted.after)
        else:
            first = max(first, compacted.after)
    candidates = candidates[(candidates >= first) & (candidates < stop)]
    start = max(candidates[0], min(centre - _STEPS // 2, stop - _STEPS))
    end = min(start + _STEPS, stop)
    widened_end = min(end + margin, candidates[-1] + 1)
    return range(max(start - margin, candidates[0]), max(end, widened_end))
