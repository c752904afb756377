"""What the page's timeline is drawn from."""

import math

import numpy as np

from loaderdiag.analysis import stalls, totals
from loaderdiag.analysis.accounting import Mask, Ns, StepBreakdown
from loaderdiag.analysis.attribution import STAGES
from loaderdiag.analysis.job import Job
from loaderdiag.analysis.ranks import peer_wait_share
from loaderdiag.analysis.summary import Analysis
from loaderdiag.render import lanes, windows
from loaderdiag.render.html_packing import Column, Tree
from loaderdiag.render.lanes import Track
from loaderdiag.render.palette import KINDS
from loaderdiag.trace.model import UNKNOWN
from loaderdiag.trace.tables import Table

MAX_RANKS = 64
# These two are shared among the ranks that the report is not about.
_PEER_STEPS = 100_000
_PEER_BUCKETS = 16_000
_OWN_BUCKETS = 2_048
_OVERVIEW_BUCKETS = 360
_FIRST_VIEW_MARGIN = 6


def shown_ranks(job: Job) -> list[int]:
    """Indices into `job.ranks`. Of many, those that lose most."""

    def interest(index: int) -> tuple[bool, float]:
        return job.ranks[index] is job.focus, job.ranks[index].summary.lost_share or 0

    return sorted(sorted(range(len(job.ranks)), key=interest, reverse=True)[:MAX_RANKS])


def peer_steps(job: Job) -> int:
    """How many steps of each other rank are drawn one by one."""
    return _PEER_STEPS // max(min(len(job.ranks), MAX_RANKS) - 1, 1)


def of_job(job: Job, window: range | None) -> Tree:
    """For a job that has steps. `window` is in rows of the step breakdown."""
    breakdown = job.focus.breakdown
    window = window or windows.typical(job.focus, _FIRST_VIEW_MARGIN)
    origin_ns = breakdown.epochs[0].start_ns
    rows = slice(window.start, window.stop)
    steps = lanes.steps_in(breakdown, window)
    start_ns = min(breakdown.ask[rows].min(), breakdown.steps["ask_ns"][rows].min())
    size = math.ceil(job.focus.summary.steps / _OVERVIEW_BUCKETS)
    waits = job.focus_peer_waits
    return {
        "kinds": {key: kind._asdict() | {"ink": kind.ink} for key, kind in KINDS.items()},
        "stages": [stage.value for stage in STAGES],
        "timed": breakdown.trace.setup.is_timed,
        "prefetch": breakdown.trace.setup.prefetch,
        "copyIsEstimate": breakdown.copy_estimated,
        "firstView": _instants(np.array([start_ns, breakdown.done[rows].max()]), origin_ns),
        "overview": _buckets(totals.buckets(breakdown, size), breakdown, waits, origin_ns),
        "thinned": _compacted(breakdown, origin_ns),
        "worst": _worst(stalls.worst(breakdown, job.focus.profile), origin_ns),
        "slowestItems": _slowest_items(job.focus),
        "configChanges": [
            {"at": (at_ns - origin_ns) / 1e9, "step": step, "settings": settings}
            for at_ns, step, settings in lanes.config_markers(job.focus)
        ],
        "epochs": _epochs(job.focus, origin_ns),
        "ranks": [_rank(job, index, steps, origin_ns) for index in shown_ranks(job)],
    }


def _rank(job: Job, index: int, first_view: range, origin_ns: int) -> Tree:
    analysis = job.ranks[index]
    waits = job.peer_waits[index]
    breakdown = analysis.breakdown
    is_focus = analysis is job.focus
    origin_ns -= job.offsets_ns[index]
    if is_focus:
        tracks = lanes.of_rank(analysis, waits)
        groups = _OWN_BUCKETS
        kept = np.ones(len(breakdown.steps), bool)
    else:
        kept = _around(breakdown, first_view, peer_steps(job))
        tracks = [
            track.only(np.isin(track.numbers, breakdown.numbers[kept]))
            for track in lanes.of_device(analysis, waits)
        ]
        groups = min(_PEER_BUCKETS * peer_steps(job) // _PEER_STEPS, _OWN_BUCKETS)
    return {
        "rank": breakdown.trace.setup.rank,
        "isFocus": is_focus,
        "tracks": [_track(track, origin_ns) for track in tracks if len(track.edges)],
        "steps": _steps(analysis, kept),
        "buckets": _buckets(_left_out(breakdown, kept, groups), breakdown, waits, origin_ns),
    }


def _around(breakdown: StepBreakdown, steps: range, count: int) -> Mask:
    middle = int(np.searchsorted(breakdown.numbers, (steps.start + steps.stop) // 2))
    start = max(min(middle - count // 2, len(breakdown.steps) - count), 0)
    rows = np.arange(len(breakdown.steps))
    kept: Mask = (rows >= start) & (rows < start + count)
    return kept


def _left_out(breakdown: StepBreakdown, kept: Mask, groups: int) -> Table:
    """The steps that are not drawn one by one, in about so many buckets."""
    rows = totals.buckets(breakdown, 1)
    rows = rows[~np.isin(rows["number"], breakdown.numbers[kept])]
    size = math.ceil(rows["steps"].sum() / groups) or 1
    breaks = np.flatnonzero(np.diff(rows["number"]) != rows["steps"][:-1]) + 1
    return np.concatenate([totals.grouped(piece, size) for piece in np.split(rows, breaks)])


def _instants(values: Ns, origin_ns: int) -> Column:
    return Column(values - origin_ns, rises=True, is_time=True)


def _track(track: Track, origin_ns: int) -> Tree:
    return {
        "lane": track.lane,
        "role": track.role,
        "kinds": track.kinds,
        "edges": _instants(track.edges, origin_ns),
        "numbers": Column(track.numbers, rises=True),
    }


def _steps(analysis: Analysis, kept: Mask) -> dict[str, Column]:
    """Of each step, the batch that it waited for. `lead` is how many steps later that was used."""
    breakdown = analysis.breakdown
    profile = analysis.profile
    each = stalls.of_each_step(breakdown, profile)
    awaited = stalls.awaited(breakdown, profile)
    lead = np.zeros_like(awaited)
    if profile is not None:
        lead = lanes.steps_using(analysis, profile)[awaited] - breakdown.numbers
        lead = np.where(awaited < 0, UNKNOWN, lead.clip(UNKNOWN))
    return {
        "numbers": Column(breakdown.numbers[kept], rises=True),
        "lead": Column(lead[kept]),
        "worker": Column(each["worker"][kept]),
        "stage": Column(each["stage"][kept]),
        "index": Column(each["slowest_index"][kept]),
    }


def _peer_waits(buckets: Table, breakdown: StepBreakdown, waits: Ns) -> Ns:
    bounds = [buckets["number"], buckets["number"] + buckets["steps"]]
    first, stop = np.searchsorted(breakdown.numbers, bounds)
    waited = np.concatenate([[0], np.cumsum(waits)])
    computed = np.concatenate([[0], np.cumsum(breakdown.compute)])
    thinned = buckets["compute"] - (computed[stop] - computed[first])
    estimate = np.rint(thinned * peer_wait_share(breakdown, waits)).astype(np.int64)
    total: Ns = waited[stop] - waited[first] + estimate
    return total


def _buckets(rows: Table, breakdown: StepBreakdown, waits: Ns, origin_ns: int) -> Tree:
    peer_wait = _peer_waits(rows, breakdown, waits)
    parts = {
        "data_stall": rows["stall"],
        "copy": rows["copy"],
        "startup": rows["startup"],
        "peer_wait": peer_wait,
        "compute": rows["compute"] - peer_wait,
    }
    if not breakdown.trace.setup.is_timed:
        parts = {"host_wait": rows["host_wait"]}
    return {
        "edges": _instants(np.stack([rows["ask_ns"], rows["done_ns"]], axis=1), origin_ns),
        "numbers": Column(rows["number"], rises=True),
        "steps": Column(rows["steps"]),
        "parts": [{"kind": kind, "time": Column(ns, is_time=True)} for kind, ns in parts.items()],
    }


def _compacted(breakdown: StepBreakdown, origin_ns: int) -> Tree | None:
    compacted = breakdown.trace.compacted
    if not compacted or not compacted.steps:
        return None
    edges = np.array([compacted.buckets["ask_ns"].min(), compacted.buckets["done_ns"].max()])
    return {"steps": compacted.steps, "edges": _instants(edges, origin_ns)}


def _worst(rows: Table, origin_ns: int) -> dict[str, Column]:
    return {
        "at": _instants(rows["at_ns"], origin_ns),
        "length": Column(rows["stall_ns"], is_time=True),
        "numbers": Column(rows["number"]),
        "worker": Column(rows["worker"]),
        "stage": Column(rows["stage"]),
        "index": Column(rows["slowest_index"]),
    }


def _slowest_items(analysis: Analysis) -> dict[str, Column]:
    numbers, index, ns = lanes.slowest_items(analysis).T
    return {
        "numbers": Column(numbers, rises=True),
        "index": Column(index),
        "time": Column(ns, is_time=True),
    }


def _epochs(analysis: Analysis, origin_ns: int) -> dict[str, Column]:
    edges = np.array([(epoch.start_ns, epoch.end_ns) for epoch in analysis.breakdown.epochs])
    counts = np.array([epoch.count for epoch in analysis.summary.epochs])
    return {
        "edges": _instants(edges, origin_ns),
        "firstSteps": Column(lanes.epoch_bounds(analysis)[:-1], rises=True),
        "numbers": Column(np.array([each.epoch for each in analysis.summary.epochs]), rises=True),
        "counts": Column(counts),
    }
