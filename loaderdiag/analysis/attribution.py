"""Which stage of the loader each stall is owed to."""

from enum import Enum

import numpy as np
from numpy.typing import NDArray

from loaderdiag.analysis.accounting import Mask, Ns, StepBreakdown
from loaderdiag.analysis.simulator.pipeline import Pipeline, Work, cycle_length, epoch_s
from loaderdiag.trace.tables import Table

Floats = NDArray[np.float64]

# A long run is replayed in this many stretches, so that its analysis stays cheap.
_REPLAYS = 6
# A batch that takes this many times the usual to load has paused, as for a garbage collection.
_PAUSED = 3


class Stage(str, Enum):
    """A part of a batch's way through the loader. The values are the report's names."""

    SAMPLER = "sampler"
    GETITEM = "items"
    COLLATE = "collate"
    TRANSFER = "handover"  # from the worker to the main process


STAGES = tuple(Stage)
LOADING = (Stage.GETITEM, Stage.COLLATE)


def steady(batches: Table) -> Table:
    """Without each process's first batch, which pays for opening files and importing."""
    is_steady = batches["ordinal"] > 0
    return batches.compress(is_steady) if is_steady.any() else batches


def mean_s(batches: Table, start: str, end: str) -> float:
    return float(np.mean(batches[end] - batches[start])) / 1e9


def delivered_ns(batches: Table) -> Ns:
    """When the loader gave each batch. Without workers, one is pinned after its `got_ns`."""
    instants: Ns = np.maximum(batches["got_ns"], batches["pin_end_ns"])
    return instants


def charge(
    breakdown: StepBreakdown, steps: Mask, batches: Table, step_of: Ns, workers: int, ahead: int
) -> Floats:
    """Nanoseconds of stall for each stage and batch, of `steps` that ran with the same settings.

    A stall is the tail of the host's wait. It goes to whatever the batch was doing meanwhile.
    """
    items_s = mean_s(steady(batches), "start_ns", "items_end_ns")
    loading_s = items_s + mean_s(steady(batches), "collate_start_ns", "collate_end_ns")
    items_share = items_s / loading_s if loading_s else 1
    got_ns = delivered_ns(batches)
    waits = np.maximum(got_ns - batches["ask_ns"], 1)
    # Divide first: the product of two times in nanoseconds overflows int64 from 3 s on.
    owed = breakdown.loader_stall[step_of] * (waits / np.bincount(step_of, waits)[step_of])
    if breakdown.trace.own_code is not None:  # the rest of the stall is in that code
        owed = np.minimum(owed, waits)
    # In the main process the sampler runs first; with workers, after the batch has come.
    sampler = np.minimum(owed, batches["sampler_ns"] * np.minimum(owed / waits, 1))
    end = got_ns - np.where(batches["send_end_ns"] > 0, batches["sampler_ns"], 0)
    start = end - (owed - sampler)

    def overlap(first: Ns | float, last: Ns) -> Floats:
        length: Floats = np.minimum(last, end) - np.maximum(first, start)
        return length.clip(0)

    # Before the batch was begun, its worker was loading an earlier one.
    queued = overlap(-np.inf, batches["start_ns"])
    items = overlap(batches["start_ns"], batches["items_end_ns"]) + queued * items_share
    collate = overlap(batches["collate_start_ns"], batches["collate_end_ns"])
    collate += queued * (1 - items_share)
    transfer = np.maximum(owed - sampler - items - collate, 0)
    if workers:
        loading_ns = batches["collate_end_ns"] - batches["start_ns"]
        has_paused = loading_ns > _PAUSED * np.median(loading_ns)
        held = np.minimum(transfer, received_while_loading(batches, has_paused))
        items += held * items_share
        collate += held * (1 - items_share)
        transfer -= held
    if workers and transfer.any():
        # A busy worker also slows its own transfer, which shares its GIL. The stall that would
        # remain with an instant transfer is owed to loading: to its mean pace, or to its bursts.
        busy_ns = breakdown.done - breakdown.give + breakdown.later_stall
        later = steps & ~breakdown.is_first
        by_pace_ns = loading_s * 1e9 / workers * later.sum() - busy_ns[later].sum()
        for_pace = (by_pace_ns - items.sum() - collate.sum()) / transfer.sum()
        step_ns = busy_ns[step_of] / np.bincount(step_of)[step_of]
        for_bursts = _share_for_bursts(batches, step_ns, items + collate, transfer, workers * ahead)
        moved = transfer * np.clip(max(for_pace, for_bursts), 0, 1)
        items += moved * items_share
        collate += moved * (1 - items_share)
        transfer -= moved
    return np.stack([sampler, items, collate, transfer])


def received_while_loading(batches: Table, counted: Mask) -> Floats:
    """For each batch, how long it was being received while its worker loaded one of `counted`.

    The worker has to hand over each storage's file descriptor, which it cannot without its GIL.
    """
    overlaps = np.zeros(len(batches))
    for worker in np.unique(batches["worker"][counted]):
        own = batches["worker"] == worker
        starts = np.sort(batches["start_ns"][own & counted])
        ends = np.sort(batches["collate_end_ns"][own & counted])
        totals = np.cumsum(ends - starts)
        instants = np.column_stack([starts, ends]).ravel()
        loaded_so_far = np.column_stack([totals - (ends - starts), totals]).ravel()
        before = np.interp(batches["receive_start_ns"][own], instants, loaded_so_far)
        after = np.interp(batches["receive_end_ns"][own], instants, loaded_so_far)
        overlaps[own] = (after - before).clip(0)
    return overlaps


def _share_for_bursts(
    batches: Table, step_ns: Floats, loading: Floats, transfer: Floats, queue: int
) -> float:
    """The share of the stall in `transfer` that a replay with instant transfers still has."""
    counts = np.unique(batches["worker"], return_counts=True)[1]
    workers = round(counts.sum() / counts.max())  # a stream may leave some idle
    ahead = max(queue // workers, 1)
    length = cycle_length(workers, ahead)
    stretches = [slice(None)]
    if len(batches) > _REPLAYS * length:  # each stands for an equal part of the stall
        marks = (np.arange(_REPLAYS) + 0.5) / _REPLAYS * transfer.sum()
        starts = (np.searchsorted(np.cumsum(transfer), marks) - length // 2).clip(0)
        stretches = [slice(start, start + length) for start in starts.tolist()]
    shares = []
    for rows in stretches:
        stall_ns = _replayed_stall_ns(batches[rows], step_ns[rows], workers, ahead)
        shares.append((stall_ns - loading[rows].sum()) / transfer[rows].sum())
    return float(np.clip(shares, 0, 1).mean())


def _replayed_stall_ns(batches: Table, step_ns: Floats, workers: int, ahead: int) -> int:
    loading_s = (batches["collate_end_ns"] - batches["start_ns"]) / 1e9
    # The wait for a worker's first batch is start-up, and no stall.
    loading_s[batches["ordinal"] == 0] = 0
    loading_s[:workers] = 0
    pipeline = Pipeline(
        cores=1,  # none is used: the recorded times already hold any wait for one
        workers=workers,
        ahead=ahead,
        in_order=True,
        loading=[Work(wait_s=seconds) for seconds in loading_s.tolist()],
        step_on_host=[Work(wait_s=seconds) for seconds in (step_ns / 1e9).tolist()],
        step_on_device_s=[0] * len(batches),
    )
    return round(epoch_s(pipeline, len(batches)) * 1e9 - float(step_ns.sum()))
