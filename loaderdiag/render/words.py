"""Wording that the text and the picture share."""

from typing import Any

from loaderdiag.analysis.units import NOT_MEASURED, duration
from loaderdiag.analysis.verdict import MIN_STEPS, NOTABLE_LOSS

# One colour for each part in every picture, from Okabe and Ito's palette for colour-blind readers.
PARTS = {
    "startup": ("start-up", "#CC79A7"),
    "data_stall": ("data stall", "#D55E00"),
    "copy": ("copy", "#F0C419"),
    "compute": ("compute", "#0072B2"),
    "other": ("other", "#A0A0A0"),
}
PEER_WAIT = ("waits for another rank", "#E69F00")
STAGES = {
    "sampler": ("sampler", "#444444"),
    "items": ("items", "#009E73"),
    "collate": ("collate", "#A6DFC8"),
    "handover": ("hand-over", "#6A51A3"),
}


def printable(text: str) -> str:
    """A user's text without the control characters that a terminal or an SVG would act on."""
    return "".join(char if char.isprintable() else " " for char in text)


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def headline(summary: dict[str, Any]) -> str:
    lost = summary["lost_share"] or 0
    worker = "GPU" if summary["device"].startswith("cuda") else "loop"
    little = "under 1%" if lost < 0.01 else f"only {lost:.0%}"
    sentence = {
        "input": f"Input-bound: the {worker} waits for data {lost:.0%} of the time.",
        "copy": f"Copy-bound: the GPU waits for data {lost:.0%} of the time, mostly for copies.",
        "compute": f"Compute-bound: the {worker} waits for data {little} of the time.",
        "launch": "Launch-bound: the host cannot queue kernels as fast as the GPU runs them.",
        "too-short": f"Too short to judge: a verdict needs {MIN_STEPS} steps after warm-up.",
        None: "No verdict: this device cannot be timed.",
    }[summary["verdict"]]
    if summary["verdict"] == "input" and summary["ranks"] and lost < NOTABLE_LOSS:
        sentence = "Input-bound: the ranks take turns to wait for each other's data."
    return f"[{printable(summary['name'])}] {sentence}" if summary["name"] else sentence


def gain(summary: dict[str, Any]) -> str | None:
    if summary["verdict"] == "too-short" or summary["max_speedup"] is None:
        return None
    saved = duration(summary["lost_share"] * summary["wall_s"])
    return f"A perfect loader would save at most {saved} ({summary['max_speedup']:.2f}x the speed)."


def what_if(summary: dict[str, Any]) -> str:
    """A run without workers says nothing of what they cost to start and to hand over."""
    is_rough = summary["loader"] and not summary["loader"]["workers"]
    return f"What if (predicted{', roughly' if is_rough else ''})"


def rate(samples_per_s: float | None) -> str:
    if samples_per_s is None:
        return NOT_MEASURED
    return f"{samples_per_s:,.{0 if samples_per_s >= 100 else 1}f}"


def share(part: float | None, of: float = 1) -> str:
    return NOT_MEASURED if part is None or not of else f"{part / of:.0%}"


def settings(changes: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in changes.items())


def totals(summary: dict[str, Any]) -> str:
    speed = f", {rate(summary['samples_per_s'])} samples/s" if summary["samples_per_s"] else ""
    device = printable(summary["device_name"] or summary["device"])
    ranks = f", {len(summary['ranks'])} of {summary['world_size']} ranks" * bool(summary["ranks"])
    epochs = sum(epoch["count"] for epoch in summary["epochs"])
    return (
        f"{count(epochs, 'epoch')}, {count(summary['steps'], 'step')}, "
        f"{duration(summary['wall_s'])}{speed} on {device}{ranks}"
    )
