"""The report as text, 80 columns wide. Users' text goes in as `Text`, never as markup."""

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from loaderdiag.analysis.units import duration, size
from loaderdiag.render import words

WIDTH = 80
_BAR_WIDTH = 40
_MAX_ROWS = 16

Summary = dict[str, Any]


def plain_text(content: RenderableType) -> str:
    """ASCII apart from the user's own names, so that printing it cannot fail on an encoding."""
    stream = io.StringIO()
    console = Console(
        file=stream, width=WIDTH, color_system=None, force_jupyter=False, legacy_windows=False
    )
    console.print(content)
    return "\n".join(line.rstrip() for line in stream.getvalue().splitlines())


def spaced(*blocks: RenderableType | None) -> RenderableType:
    items = [item for block in blocks if block is not None for item in (Text(), block)]
    return Group(*items[1:])


def columns(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table | None:
    """The first column holds names, and the others figures."""
    table = Table(box=None, pad_edge=False)
    table.add_column(headings[0], overflow="fold")
    for heading in headings[1:]:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(words.printable(cell)) for cell in row))
    return table if table.row_count else None


def labelled(rows: Iterable[tuple[str, str]]) -> Table | None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", width=9)
    table.add_column(overflow="fold")
    for label, text in rows:
        table.add_row(label, Text(words.printable(text)))
    return table if table.row_count else None


def renderable(summary: Summary, bar: str = "#") -> RenderableType:
    return spaced(
        _opening(summary),
        _breakdown(summary, bar),
        labelled(details(summary)),
        _sections(summary),
        _ranks(summary),
        _other_loaders(summary),
        _what_if(summary),
        labelled(_conclusions(summary)),
    )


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


def details(summary: Summary) -> Iterator[tuple[str, str]]:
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
            f"{size(summary['copy_bytes'])} in {duration(total)}: "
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
    times = ("device_s", "median_device_s", "host_s")
    return columns(
        ("Section", "calls", "device time", "median", "host time"),
        (
            (section["name"], f"{section['calls']:,}", *(duration(section[key]) for key in times))
            for section in summary["sections"]
        ),
    )


def _ranks(summary: Summary) -> Table | None:
    """Of many ranks, those that lose most."""
    ranks = sorted(summary["ranks"], key=lambda rank: -(rank["lost_share"] or 0))[:_MAX_ROWS]
    return columns(
        ("Rank", "steps", "samples/s", "waits for data", "for other ranks", "verdict"),
        (
            (
                f"{rank['rank']} on {rank['host']}",
                f"{rank['steps']:,}",
                words.rate(rank["samples_per_s"]),
                words.share(rank["lost_share"]),
                words.share(rank["peer_wait_s"], of=rank["wall_s"]),
                rank["verdict"] or "none",
            )
            for rank in sorted(ranks, key=lambda rank: rank["rank"])
            if len(ranks) > 1
        ),
    )


def _other_loaders(summary: Summary) -> Table | None:
    others = sorted(summary["other_loaders"], key=lambda other: -other["wall_s"])[:_MAX_ROWS]
    return columns(
        ("Other loaders", "steps", "time", "waits for data", "cause"),
        (
            (
                other["name"] or "unnamed",
                f"{other['steps']:,}",
                duration(other["wall_s"]),
                words.share(other["lost_share"]),
                [*other["findings"], "none"][0],
            )
            for other in others
        ),
    )


def _what_if(summary: Summary) -> Table | None:
    return columns(
        (words.what_if(summary), "samples/s", "speed"),
        (
            (
                words.settings(row["settings"]),
                words.rate(row["samples_per_s"]),
                f"{row['speedup']:.2f}x",
            )
            for row in summary["what_if"] or ()
        ),
    )


def _conclusions(summary: Summary) -> Iterator[tuple[str, str]]:
    for note in summary["notes"]:
        yield "Note", note
    for finding in summary["findings"]:
        saves = f" Saves about {duration(finding['saves_s'])}." if finding["saves_s"] else ""
        yield "Finding", f"{finding['id']}: {finding['evidence']}"
        yield "Fix", finding["fix"] + saves
    if summary["next_step"]:
        yield "Next", summary["next_step"]
