"""Two runs side by side, by samples a second and never by steps."""

from collections.abc import Iterator
from math import hypot
from typing import NamedTuple

from loaderdiag.analysis.figures import Figures
from loaderdiag.analysis.verdict import NOTABLE_LOSS

_SETTINGS = {"batch_size": "batch size", "world_size": "number of ranks"}


class Comparison(NamedTuple):
    before: Figures
    after: Figures
    # Of samples/s, as a share of `before`'s, and its 90% margin.
    change: float
    margin: float | None
    # Each part's seconds for a sample, before and after. A run's add up to 1 / samples_per_s.
    sample_s: dict[str, tuple[float | None, float | None]]
    gone: list[str]
    new: list[str]
    notes: list[str]


def compare(before: Figures, after: Figures) -> Comparison:
    """Both have a `samples_per_s`."""
    ratio = after["samples_per_s"] / before["samples_per_s"]
    margins = before["rate_margin"], after["rate_margin"]
    had, has = ([finding["id"] for finding in run["findings"]] for run in (before, after))
    return Comparison(
        before,
        after,
        change=ratio - 1,
        margin=None if None in margins else ratio * hypot(*margins),
        sample_s={p: (_sample_s(before, p), _sample_s(after, p)) for p in before["breakdown_s"]},
        gone=[name for name in had if name not in has],
        new=[name for name in has if name not in had],
        notes=list(_notes(before, after)),
    )


def _sample_s(run: Figures, part: str) -> float | None:
    seconds = run["breakdown_s"][part]
    return None if seconds is None else seconds / run["wall_s"] / run["samples_per_s"]


def _notes(before: Figures, after: Figures) -> Iterator[str]:
    differences = [
        f"the {words} went from {before[key]:,} to {after[key]:,}"
        for key, words in _SETTINGS.items()
        if None not in (before[key], after[key]) and before[key] != after[key]
    ]
    if differences:
        yield (
            f"A step is not the same work in both: {', and '.join(differences)}. Steps a second "
            "would mislead, and the model may learn differently."
        )
    if before["name"] != after["name"] and (before["other_loaders"] or after["other_loaders"]):
        yield (
            f"Check that A's loader {before['name']} is B's {after['name']}. Each is the one that "
            "ran longest."
        )
    devices = [run["device_name"] or run["device"] for run in (before, after)]
    if devices[0] != devices[1]:
        yield f"A ran on {devices[0]}, and B on {devices[1]}."
    for label, run in (("A", before), ("B", after)):
        if missing := len(run["missing_ranks"]):
            yield f"{label} lacks {missing} of its {run['world_size']} ranks, and their samples."
        once_s = (run["breakdown_s"]["startup"] or 0) + run["warmup_s"]
        if once_s >= NOTABLE_LOSS * run["wall_s"]:
            yield (
                f"Start-up and warm-up are {once_s / run['wall_s']:.0%} of {label}, and their "
                "noise is not in the margin."
            )
