"""Findings. A rule is a pure function of a `Run` that returns one finding or nothing."""

from typing import Any

from loaderdiag.analysis.rules import device, handover, loading, process, workers
from loaderdiag.analysis.rules.run import Run

_RULES = [rule for group in (workers, loading, handover, device, process) for rule in group.RULES]
# A finding that promises less than this share of the wall time is not worth the reader's.
_WORTHWHILE = 0.05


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
    found.sort(key=lambda finding: (finding.rank, -(finding.saves_s or 0)))
    return [{"id": f.id, "evidence": f.evidence, "fix": f.fix, "saves_s": f.saves_s} for f in found]
