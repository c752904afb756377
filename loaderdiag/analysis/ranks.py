"""Ranks that train in step: who waits for whom, and how their clocks line up."""

import math
from functools import reduce

import numpy as np

from loaderdiag.analysis.accounting import Ns, StepBreakdown
from loaderdiag.analysis.metrics import lost_s
from loaderdiag.analysis.schema import Finding, RankSummary
from loaderdiag.analysis.summary import Analysis
from loaderdiag.analysis.verdict import CERTAIN_FINDINGS, NOTABLE_LOSS
from loaderdiag.trace.model import NEGLIGIBLE_SHARE


def shared_rows(breakdowns: list[StepBreakdown]) -> list[Ns]:
    """For each rank, the rows of the steps that every rank has."""
    numbers = reduce(np.intersect1d, (breakdown.numbers for breakdown in breakdowns))
    return [np.searchsorted(breakdown.numbers, numbers) for breakdown in breakdowns]


def peer_waits(breakdowns: list[StepBreakdown]) -> list[Ns]:
    """For each step, the part of compute that was a wait in the all-reduce for another's data.

    That takes both another rank that lost more to data, and a step that was longer than its.
    """
    rows = shared_rows(breakdowns)
    pairs = list(zip(breakdowns, rows, strict=True))
    lost = np.array(
        [(breakdown.startup + breakdown.stall + breakdown.copy)[at] for breakdown, at in pairs]
    )
    compute = np.array([breakdown.compute[at] for breakdown, at in pairs])
    excess = np.where(compute.all(0), compute - compute.min(0), 0)
    by_step = np.minimum(lost.max(0) - lost, excess)
    waits = [np.zeros_like(breakdown.compute) for breakdown in breakdowns]
    for rank, at in enumerate(rows):
        # With gradient accumulation, several steps' waits fall into the one that synchronises.
        behind = lost.sum(1).max() - lost[rank].sum()
        longer = excess[rank].sum() - excess[lost.sum(1).argmax()].sum()
        spread = excess[rank] * (min(behind, longer) / (excess[rank].sum() or 1))
        waits[rank][at] = by_step[rank] if by_step[rank].sum() >= spread.sum() else spread
    return waits


def peer_wait_share(breakdown: StepBreakdown, waits: Ns) -> float:
    """Of compute, in the steps that were kept. Thinned steps are taken to have the same."""
    return int(waits.sum()) / (int(breakdown.compute.sum()) or 1)


def peer_wait_by_epoch_s(analysis: Analysis, waits: Ns) -> list[float]:
    breakdown = analysis.breakdown
    share = peer_wait_share(breakdown, waits)
    seconds = []
    for index, epoch in enumerate(analysis.summary.epochs):
        rows = breakdown.rows_of_epoch(index)
        thinned_s = (epoch.breakdown_s.compute or 0) - int(breakdown.compute[rows].sum()) / 1e9
        seconds.append(int(waits[rows].sum()) / 1e9 + share * thinned_s)
    return seconds


def clock_offsets(breakdowns: list[StepBreakdown], base: StepBreakdown) -> list[int]:
    """What to add to each rank's instants to put them on `base`'s clock.

    Ranks on one host share a clock. Others are lined up by the ends of their steps.
    """
    by_host = {base.trace.setup.host: 0}
    for breakdown in breakdowns:
        if breakdown.trace.setup.host not in by_host:
            ours, theirs = shared_rows([base, breakdown])
            gaps = base.done[ours] - breakdown.done[theirs]
            starts = [each.epochs[0].start_ns if each.epochs else 0 for each in (base, breakdown)]
            offset = int(np.median(gaps)) if len(gaps) else starts[0] - starts[1]
            by_host[breakdown.trace.setup.host] = offset
    return [by_host[breakdown.trace.setup.host] for breakdown in breakdowns]


def summarise(analysis: Analysis, waits: Ns) -> RankSummary:
    summary = analysis.summary
    setup = analysis.breakdown.trace.setup
    compute_s = summary.breakdown_s.compute or 0
    peer_wait_s = compute_s * peer_wait_share(analysis.breakdown, waits)
    verdict = summary.verdict
    if verdict in ("compute", "launch", "loop") and peer_wait_s >= NOTABLE_LOSS * compute_s > 0:
        verdict = "input"
    return RankSummary(
        rank=setup.rank,
        host=setup.host,
        steps=summary.steps,
        samples=summary.samples,
        wall_s=summary.wall_s,
        samples_per_s=summary.samples_per_s,
        breakdown_s=summary.breakdown_s,
        lost_share=summary.lost_share,
        verdict=verdict,
        peer_wait_s=None if setup.timing == "none" else peer_wait_s,
        findings=[finding.id for finding in summary.findings],
    )


def shares_of_the_time(ranks: list[RankSummary]) -> list[float]:
    """For each rank, its own time as a share of what the job took for as many steps.

    Ranks go at the slowest one's pace, though one may start late or its file end early.
    """
    step_s = max(rank.wall_s / max(rank.steps, 1) for rank in ranks)
    longest_s = max(rank.wall_s for rank in ranks)
    shares = (rank.wall_s / (min(rank.steps * step_s, longest_s) or math.inf) for rank in ranks)
    return [1 if 1 - share < NEGLIGIBLE_SHARE else share for share in shares]


def loads_nothing(analysis: Analysis) -> bool:
    """Its probes saw no DataLoader make a batch, as when another rank loads for all."""
    trace = analysis.breakdown.trace
    has_probes = trace.probed is not None or trace.own_code is not None
    return has_probes and analysis.summary.steps > 0 and analysis.profile is None


def straggler(ranks: list[RankSummary], slowest: Analysis) -> Finding | None:
    notable_s = NOTABLE_LOSS * slowest.summary.wall_s
    least_s = min(map(lost_s, ranks))
    slow = [rank for rank in ranks if lost_s(rank) - least_s >= notable_s > 0]
    others = [rank for rank in ranks if rank not in slow]
    waited_s = float(np.median([rank.peer_wait_s or 0 for rank in others]))
    if not slow or waited_s < notable_s / 2:
        return None
    worst, *also = sorted(slow, key=lost_s, reverse=True)
    waited_share = np.median([(rank.peer_wait_s or 0) / (rank.wall_s or 1) for rank in others])
    evidence = (
        f"Rank {worst.rank} on {worst.host} waits for data {worst.lost_share:.0%} of the time, "
        f"and the other ranks wait {waited_share:.0%} of theirs for it."
    )
    if also:
        evidence += f" Also slow: {', '.join(str(each.rank) for each in also)}."
    fix = "Compare its disk and cores with the rest."
    if causes := [each for each in slowest.summary.findings if each.id not in CERTAIN_FINDINGS]:
        fix = f"Fix its {causes[0].id}, below."
    saves_s = min(lost_s(worst) - max(map(lost_s, others)), waited_s)
    return Finding(id="rank-straggler", evidence=evidence, fix=fix, saves_s=saves_s)
