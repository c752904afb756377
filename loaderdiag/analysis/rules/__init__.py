"""Findings. A rule is a pure function of a `Run` that returns one finding or nothing."""

from typing import Any

from loaderdiag.analysis.rules import device, handover, loading, process, workers
from loaderdiag.analysis.rules.run import Finding, Rank, Run

_RULES = [rule for group in (workers, loading, handover, device, process) for rule in group.RULES]
# A finding that promises less than this share of the wall time is not worth the reader's.
_WORTHWHILE = 0.05
# However specific, a cause does not lead if it saves less than this share of what another does.
_MINOR = 0.25


def findings(run: Run) -> list[dict[str, Any]]:
    """Wrong data first, then the most specific cause, and among equals the largest saving."""
    if run.figures["verdict"] in ("too-short", None):
        return []
    least_s = _WORTHWHILE * run.figures["wall_s"]
    found = [
        finding
        for rule in _RULES
        if (finding := rule(run)) and (finding.saves_s is None or finding.saves_s >= least_s)
    ]
    most_s = max((each.saves_s or 0 for each in found if each.rank < Rank.DETAIL), default=0)

    def place(finding: Finding) -> tuple[Rank, float]:
        is_minor = finding.saves_s is not None and finding.saves_s < _MINOR * most_s
        return max(finding.rank, Rank.GENERAL) if is_minor else finding.rank, -(
            finding.saves_s or 0
        )

    found.sort(key=place)
    return [{"id": f.id, "evidence": f.evidence, "fix": f.fix, "saves_s": f.saves_s} for f in found]
