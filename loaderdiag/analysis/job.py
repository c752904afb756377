"""One loader on all of its ranks, which is what a report is about."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from loaderdiag.analysis import offload, ranks
from loaderdiag.analysis.accounting import Ns
from loaderdiag.analysis.metrics import lost_s
from loaderdiag.analysis.rank_pauses import with_shared_pauses
from loaderdiag.analysis.schema import Finding, OtherLoader, RankSummary, Summary
from loaderdiag.analysis.summary import Analysis, analyse
from loaderdiag.analysis.units import duration
from loaderdiag.analysis.verdict import CERTAIN_FINDINGS, NOTABLE_LOSS, withhold
from loaderdiag.trace.model import Trace

_NAMED = 16
# A wait for another rank's data is inside the step. A rank's wait for its own is seen without them.
_MAY_HIDE_A_WAIT = ("compute", "launch", "loop")


@dataclass(frozen=True)
class Job:
    """The analyses of one loader's ranks, and the report on them together."""

    # For each rank: its analysis, what puts its instants on `focus`'s clock, and how long each
    # of its steps waited for another rank.
    ranks: list[Analysis]
    offsets_ns: list[int]
    peer_waits: list[Ns]
    # The rank that sets the pace. The report's times and causes are its.
    focus: Analysis
    summary: Summary
    # The program's other loaders.
    others: list["Job"] = field(default_factory=list)

    @property
    def focus_peer_waits(self) -> Ns:
        pairs = zip(self.ranks, self.peer_waits, strict=True)
        return next(waits for analysis, waits in pairs if analysis is self.focus)

    def peer_wait_by_epoch_s(self) -> list[float]:
        return ranks.peer_wait_by_epoch_s(self.focus, self.focus_peer_waits)


def job_of(traces: Sequence[Trace]) -> Job:
    by_rank = sorted(traces, key=lambda trace: trace.setup.rank)
    analyses = list(map(analyse, with_shared_pauses(by_rank)))
    breakdowns = [analysis.breakdown for analysis in analyses]
    waits = ranks.peer_waits(breakdowns)
    rows = list(map(ranks.summarise, analyses, waits))
    focus = _sets_the_pace(analyses, rows)
    summary = focus.summary
    present = {trace.setup.rank for trace in traces}
    missing = [rank for rank in range(summary.world_size) if rank not in present]
    if summary.world_size > 1 or len(analyses) > 1:
        summary = replace(
            summary,
            ranks=rows,
            missing_ranks=missing,
            notes=[*summary.notes, *_notes(focus, missing, len(analyses))],
        )
    if len(analyses) > 1:
        summary = _over_ranks(summary, analyses, focus)
    if missing and summary.verdict in _MAY_HIDE_A_WAIT:
        summary = _without_verdict(summary)
    return Job(
        ranks=analyses,
        offsets_ns=ranks.clock_offsets(breakdowns, focus.breakdown),
        peer_waits=waits,
        focus=focus,
        summary=summary,
    )


def among(jobs: list[Job], chosen: Job, notes: Sequence[str]) -> Job:
    """`chosen`, with a line on each of the other loaders."""
    others = [job for job in jobs if job is not chosen]
    briefs = [_in_brief(job.summary) for job in others]
    summary = replace(chosen.summary, other_loaders=briefs, notes=[*chosen.summary.notes, *notes])
    if finding := _slow_other_loader(chosen, others):
        is_tuned = bool(chosen.focus.breakdown.trace.setup.autotuned)
        next_step = summary.next_step if is_tuned else None
        summary = replace(summary, findings=[*summary.findings, finding], next_step=next_step)
    return replace(chosen, summary=summary, others=others)


def _slow_other_loader(job: Job, others: list[Job]) -> Finding | None:
    """One that runs inside this loader's steps, as for validation or under `zip`."""
    summary = job.summary
    rank = job.focus.breakdown.trace.setup.rank
    waits_s = {
        each.summary.name: _lost_during(job.focus, each)
        for other in others
        for each in other.ranks
        if each.breakdown.trace.setup.rank == rank and each.summary.verdict in ("input", "copy")
    }
    if not (waits_s and summary.verdict and summary.wall_s):
        return None
    name = max(waits_s, key=waits_s.__getitem__)
    waited_s = waits_s[name]
    if min(waited_s, summary.other_loaders_s) < NOTABLE_LOSS * summary.wall_s:
        return None
    return Finding(
        id="other-loader",
        evidence=f"Other loaders take {summary.other_loaders_s / summary.wall_s:.0%} of this "
        f"loop's time. In that time the program waits {duration(waited_s)} for the data of {name}.",
        fix="Speed that loader up too. For its own report, give its name to `loaderdiag report "
        "--loader`, on a capture that `run --capture` has kept.",
        saves_s=None,
    )


def _lost_during(outer: Analysis, inner: Analysis) -> float:
    """What `inner` lost to data in those of its epochs that ran during one of `outer`'s."""
    spans = [(epoch.start_ns, epoch.end_ns) for epoch in outer.breakdown.epochs]
    total_s = 0.0
    for epoch, metrics in zip(inner.breakdown.epochs, inner.summary.epochs, strict=True):
        middle_ns = (epoch.start_ns + epoch.end_ns) // 2
        if any(start_ns <= middle_ns <= end_ns for start_ns, end_ns in spans):
            total_s += lost_s(metrics)
    return total_s


def signs_of_training(job: Job) -> tuple[int, bool, float]:
    """Greatest for the training loader. Failing other signs, that is the one that ran longest."""
    summary = job.summary
    has_gradients = job.focus.breakdown.trace.setup.has_gradients
    return summary.optimizer_steps or 0, has_gradients, summary.wall_s - summary.other_loaders_s


def rate_of_all_ranks(predicted: float | None, focus: Summary, job: float | None) -> float | None:
    """The job's samples/s, now `job`, if the rank that sets the pace ran at `predicted`."""
    if not (predicted and job and focus.samples_per_s):
        return None
    return predicted * (job / focus.samples_per_s)


def _sets_the_pace(analyses: list[Analysis], rows: list[RankSummary]) -> Analysis:
    """The rank that loses most to data, of those that load any, or else most to its loop's code."""
    verdicts = {row.verdict for row in rows}
    if "loop" in verdicts and not verdicts & {"input", "copy"}:
        return max(analyses, key=lambda each: each.summary.loop_lost_s or 0)
    loading = [each for each in analyses if not ranks.loads_nothing(each)] or analyses
    return max(loading, key=lambda each: (each.summary.steps > 0, lost_s(each.summary)))


def _in_brief(summary: Summary) -> OtherLoader:
    return OtherLoader(
        name=summary.name,
        verdict=summary.verdict,
        steps=summary.steps,
        wall_s=summary.wall_s,
        samples_per_s=summary.samples_per_s,
        lost_share=summary.lost_share,
        findings=[finding.id for finding in summary.findings],
    )


def _over_ranks(summary: Summary, analyses: list[Analysis], focus: Analysis) -> Summary:
    rows = summary.ranks
    counted = all(row.samples is not None for row in rows)
    rate = _summed([row.samples_per_s for row in rows], rows) if counted else None
    findings = list(summary.findings)
    loading = [
        row for row, each in zip(rows, analyses, strict=True) if not ranks.loads_nothing(each)
    ]
    if straggler := ranks.straggler(loading or rows, focus):
        findings.insert(0, straggler)
    on_any_rank = (finding for each in (focus, *analyses) for finding in each.summary.findings)
    if wrong := next((each for each in on_any_rank if each.id in CERTAIN_FINDINGS), None):
        findings = [wrong, *(finding for finding in findings if finding.id != wrong.id)]
    verdict = next(row.verdict for row in rows if row.rank == focus.breakdown.trace.setup.rank)
    is_tuned = bool(focus.breakdown.trace.setup.autotuned)
    is_next_step_valid = is_tuned or (not findings and verdict == summary.verdict)
    what_if = summary.what_if and [
        replace(row, samples_per_s=rate_of_all_ranks(row.samples_per_s, focus.summary, rate))
        for row in summary.what_if
    ]
    return replace(
        summary,
        verdict=verdict,
        samples=sum(row.samples or 0 for row in rows) if counted else None,
        samples_per_s=rate,
        tokens_per_s=_summed([each.summary.tokens_per_s for each in analyses], rows),
        offload=offload.summarise([each.breakdown.trace for each in analyses]),
        findings=findings,
        next_step=summary.next_step if is_next_step_valid else None,
        what_if=what_if,
    )


def _summed(rates: list[float | None], rows: list[RankSummary]) -> float | None:
    pairs = zip(rates, ranks.shares_of_the_time(rows), strict=True)
    return sum((rate or 0) * share for rate, share in pairs) or None


def _without_verdict(summary: Summary) -> Summary:
    rows = [
        replace(row, verdict=None) if row.verdict in _MAY_HIDE_A_WAIT else row
        for row in summary.ranks
    ]
    return withhold(
        replace(summary, ranks=rows),
        "the step may be waiting for the data of a rank that is missing",
        "Record every rank into one folder on a disk that they share, with `loaderdiag run "
        "--capture DIR` or wrap(capture=DIR), or copy their files into one. Then use `loaderdiag "
        "report DIR`.",
    )


def _notes(focus: Analysis, missing: list[int], present: int) -> list[str]:
    notes = []
    if present > 1:
        notes.append(
            "The totals sum the samples of all ranks. The times and the epochs are those of rank "
            f"{focus.breakdown.trace.setup.rank}, which loses most. A wait for another rank counts "
            "as compute, unless it is for that rank's data."
        )
    if missing:
        named = ", ".join(map(str, missing[:_NAMED]))
        if len(missing) > _NAMED:
            named += ", ..."
        notes.append(
            f"Missing ranks: {named}. Their samples are not counted, and a wait for them looks "
            "like compute."
        )
    return notes
