"""The report as text, 80 columns wide. Users' text goes in as `Text`, never as markup."""

import io
from collections.abc import Iterator
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from loaderdiag.render import words
from loaderdiag.render.words import duration

WIDTH = 80
_BAR_WIDTH = 40

Summary = dict[str, Any]


def plain_text(summary: Summary) -> str:
    """ASCII apart from the user's own names, so that printing it cannot fail on an encoding."""
    stream = io.StringIO()
    console = Console(
        file=stream, width=WIDTH, color_system=None, force_jupyter=False, legacy_windows=False
    )
    console.print(renderable(summary, bar="#"))
    return "\n".join(line.rstrip() for line in stream.getvalue().splitlines())


def renderable(summary: Summary, bar: str) -> RenderableType:
    blocks = [
        _opening(summary),
        _breakdown(summary, bar),
        _labelled(list(_details(summary))),
        _sections(summary),
        _labelled(list(_conclusions(summary))),
    ]
    spaced = [item for block in blocks if block is not None for item in (Text(), block)]
    return Group(*spaced[1:])


def _opening(summary: Summary) -> RenderableType:
    lines = [Text(words.headline(summary), style="bold")]
    if gain := words.gain(summary):
        lines.append(Text(gain))
    return Group(*lines, Text(words.totals(summary), style="dim"))


def _breakdown(summary: Summary, bar: str) -> Table | None:
    if not summary["wall_s"]:
        return None
    table = Table.grid(padding=(0, 2))
    for justify in ("left", "right", "right", "left"):
        table.add_column(justify=justify)
    for part, (label, colour) in words.PARTS.items():
        seconds = summary["breakdown_s"][part]
        if part == "copy" and summary["device"] == "cpu":
            continue
        if part == "copy" and summary["copy_is_estimate"]:
            label += " (estimate)"
        share = (seconds or 0) / summary["wall_s"]
        table.add_row(
            f"  {label}",
            duration(seconds),
            "" if seconds is None else f"{share:.0%}",
            Text(bar * round(share * _BAR_WIDTH), style=colour),
        )
    return table


def _details(summary: Summary) -> Iterator[tuple[str, str]]:
    if waits := summary["wait_percentiles_s"]:
        spread = ", ".join(f"{name} {duration(waits[name])}" for name in ("p50", "p90", "p99"))
        yield "Host wait", f"{duration(summary['host_wait_s'])} in all; a step: {spread}"
    if loader := summary["loader"]:
        stages = {
            **loader["batch_s"],
            "handover": loader["batch_s"]["handover"] + loader["batch_s"]["pin"],
        }
        costs = [
            f"{label} {duration(stages[key])}"
            for key, (label, _) in words.STAGES.items()
            if stages[key]
        ]
        yield "A batch", ", ".join(costs)
    if total := summary["copy_total_s"]:
        yield (
            "Copies",
            f"{words.size(summary['copy_bytes'])} in {duration(total)}: "
            f"{duration(summary['copy_hidden_s'])} hidden, "
            f"{duration(summary['copy_exposed_s'])} exposed",
        )
        if staging := summary["staging_s"]:
            yield "Staging", f"{duration(staging)} on the host, to pin batches and queue copies"
    if summary["gpu_busy"] is not None:
        yield "GPU", f"kernels ran for {summary['gpu_busy']:.0%} of the compute time"
    if steps := summary["warmup_steps"]:
        yield "Warm-up", f"{duration(summary['warmup_s'])} in {words.count(steps, 'step')} (other)"
    if seconds := summary["other_loaders_s"]:
        yield "Nested", f"{duration(seconds)} in other wrapped loaders (other)"
    if len(summary["epochs"]) > 1:
        yield "Between", f"{duration(summary['between_epochs_s'])} between epochs (not counted)"
    for path in summary["paths"]:
        batches = words.count(path["batches"], "batch", "batches")
        reason = f", because {path['reason']}" if path["reason"] else ""
        yield "Prefetch", f"{batches} by the {path['path']} path{reason}"


def _sections(summary: Summary) -> Table | None:
    if not summary["sections"]:
        return None
    table = Table(box=None, pad_edge=False)
    table.add_column("Section", overflow="fold")
    for heading in ("calls", "device time", "median", "host time"):
        table.add_column(heading, justify="right", no_wrap=True)
    for section in summary["sections"]:
        table.add_row(
            Text(words.printable(section["name"])),
            f"{section['calls']:,}",
            *(duration(section[key]) for key in ("device_s", "median_device_s", "host_s")),
        )
    return table


def _conclusions(summary: Summary) -> Iterator[tuple[str, str]]:
    for note in summary["notes"]:
        yield "Note", note
    for finding in summary["findings"]:
        saves = f" Saves about {duration(finding['saves_s'])}." if finding["saves_s"] else ""
        yield "Finding", f"{finding['id']}: {finding['evidence']}"
        yield "Fix", finding["fix"] + saves
    if summary["next_step"]:
        yield "Next", summary["next_step"]


def _labelled(rows: list[tuple[str, str]]) -> Table | None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", width=9)
    table.add_column(overflow="fold")
    for label, text in rows:
        table.add_row(label, Text(words.printable(text)))
    return table if rows else None
