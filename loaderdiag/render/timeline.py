"""The report's picture: epochs, the stall of every step, and a window on a few steps."""

import math
import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from loaderdiag.analysis import totals
from loaderdiag.analysis.job import Job
from loaderdiag.analysis.schema import EpochMetrics, LoaderSummary
from loaderdiag.analysis.summary import Analysis
from loaderdiag.analysis.units import duration
from loaderdiag.render import plotting, report_tables, timeline_lanes, windows, words
from loaderdiag.render.palette import KINDS, PARTS

_MAX_EPOCH_BARS = 12
_MAX_STEP_BARS = 400
_MAX_TRANSFORMS = 4


def draw(job: Job, window: range | None) -> Figure:
    """`window` is in rows of the step breakdown."""
    breakdown = job.focus.breakdown
    summary = job.summary
    timing = breakdown.trace.setup.timing
    workers = timeline_lanes.of_workers(job.focus)
    steps = timeline_lanes.of_steps(job.focus)
    transforms = steps.keys() & {"transform", "transform call"}
    ranks = {}
    if len(job.ranks) > 1 and timing != "none" and len(breakdown.steps):
        ranks = timeline_lanes.of_ranks(job)

    epoch_bars = min(max(len(breakdown.epochs), 1), _MAX_EPOCH_BARS)
    more_lanes = len(workers) + len(steps.keys() & {"offload", *transforms})
    heights = [0.35 + 0.24 * epoch_bars, 1.7, 1.4 + 0.25 * more_lanes]
    if ranks:
        heights.append(0.5 + 0.25 * len(ranks))
    if summary.loader:
        heights.append(1.4)
    headline = textwrap.fill(textwrap.shorten(words.headline(summary), 200, placeholder="..."), 100)
    height = sum(heights) + 0.8 * len(heights) + 0.8
    figure = plotting.new_figure(10, height, f"{headline}\n{words.totals(summary)}")
    top, middle, bottom, *extra = figure.subplots(len(heights), 1, height_ratios=heights)

    _draw_epochs(top, summary.epochs, job.peer_wait_by_epoch_s())
    if summary.verdict == "loop":
        top.set_title("compute includes the loop's own code", loc="right", fontsize=9)
    if len(breakdown.steps):
        window = window or windows.typical(job.focus)
        _draw_stalls(middle, job.focus, window)
        first, last = breakdown.numbers[[window[0], window[-1]]]
        title = f"Steps {first:,} to {last:,}" if last > first else f"Step {first:,}"
        timeline_lanes.draw(bottom, title, workers | steps, breakdown, window)
        if ranks:
            timeline_lanes.draw(extra[0], "The same steps on each rank", ranks, breakdown, window)
    else:
        middle.set_axis_off()
        bottom.set_axis_off()
        middle.text(0.5, 0.5, "No steps were recorded.", ha="center")

    kinds = [*PARTS, "host_wait", "host_code"]
    if timing == "host":
        kinds = [part for part in PARTS if part != "copy"]
    if summary.loader:
        _draw_batch_cost(extra[-1], summary.loader)
        kinds += ["items", "collate", "handover"]
    if "offload" in steps:
        kinds.append("offload")
    if transforms:
        kinds.append("transform")
    if ranks:
        kinds.append("peer_wait")
    handles = [Patch(facecolor=KINDS[kind].colour, label=KINDS[kind].label) for kind in kinds]
    columns = len(kinds) if len(kinds) < 8 else 5
    figure.legend(handles=handles, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _draw_epochs(axes: Axes, epochs: list[EpochMetrics], peer_waits_s: list[float]) -> None:
    by_epoch = list(map(report_tables.seconds_by_kind, epochs, peer_waits_s))
    kinds = [KINDS[kind] for kind in by_epoch[0]] if epochs else []
    size = math.ceil(len(epochs) / _MAX_EPOCH_BARS) or 1
    groups = [epochs[i : i + size] for i in range(0, len(epochs), size)]
    seconds = np.zeros((len(groups), len(kinds)))
    names = []
    for row, group in enumerate(groups):
        parts = [list(each.values()) for each in by_epoch[row * size : (row + 1) * size]]
        seconds[row] = np.sum(parts, axis=0) / sum(epoch.count for epoch in group)
        first = group[0].epoch
        last = group[-1].epoch + group[-1].count - 1
        names.append(f"epoch {first}" if first == last else f"epochs {first}-{last}")
    lefts = np.cumsum(seconds, axis=1) - seconds
    longest = seconds.sum(axis=1).max(initial=0)
    for column, kind in enumerate(kinds):
        widths = seconds[:, column]
        bars = axes.barh(range(len(groups)), widths, left=lefts[:, column], color=kind.colour)
        labels = [
            f"{width / total:.0%}" if width > 0.05 * longest else ""
            for width, total in zip(widths, seconds.sum(axis=1), strict=True)
        ]
        axes.bar_label(bars, labels, label_type="center", color=kind.ink, fontsize=9)
    axes.set_yticks(range(len(groups)), names)
    axes.set_ylim(max(len(groups), 1) - 0.4, -0.6)
    axes.set_xlim(0, longest * 1.01 or 1)
    unit = "seconds" if size == 1 else "seconds, mean of the epochs in a bar"
    plotting.style_panel(axes, "Where each epoch went", unit)


def _draw_stalls(axes: Axes, analysis: Analysis, window: range) -> None:
    breakdown = analysis.breakdown
    compacted = breakdown.trace.compacted
    timed = breakdown.trace.setup.is_timed
    steps = analysis.summary.steps
    size = math.ceil(steps / _MAX_STEP_BARS)
    groups = totals.buckets(breakdown, size)
    edges = np.append(groups["number"], breakdown.trace.first_step + steps) - 0.5
    waits = ("stall", "data_stall") if timed else ("host_wait", "host_wait")
    floor = np.zeros(len(groups))
    for column, kind in (waits, ("copy", "copy"), ("startup", "startup")):
        ceiling = floor + groups[column] / groups["steps"] / 1e6
        colour = KINDS[kind].colour
        axes.stairs(ceiling, edges, baseline=floor, fill=True, color=colour, linewidth=0)
        floor = ceiling
    worst_ms = groups["worst" if timed else "worst_wait"] / 1e6
    if size > 1:
        middles = (edges[:-1] + edges[1:]) / 2
        label = f"worst of {size:,} (bars: mean)"
        axes.plot(middles, worst_ms, ".", markersize=3, color="#7A3600", label=label)
    steady = breakdown.compute[breakdown.is_steady]
    step_ms = np.median(steady) / 1e6 if timed and len(steady) else 0.0
    if step_ms:
        label = f"typical compute, {duration(step_ms / 1e3)}"
        axes.axhline(step_ms, color=KINDS["compute"].colour, ls="--", linewidth=1, label=label)
    # Start-up can be a thousand steps long, and would flatten everything else.
    axes.set_ylim(0, 1.3 * max(worst_ms.max(), step_ms) or 1)
    usual_ms = max(step_ms, float(np.median(worst_ms)))
    if usual_ms > 0 and worst_ms.max() > 20 * usual_ms:
        axes.set_yscale("symlog", linthresh=usual_ms)
        axes.set_ylim(0, 4 * worst_ms.max())
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    if compacted and compacted.steps:
        start = breakdown.trace.first_step + compacted.after - 0.5
        axes.axvspan(start, start + compacted.steps, color="#F0F0F0", zorder=0, label="thinned")
    if changes := [change.step - 0.5 for change in analysis.summary.config_changes]:
        full_height = axes.get_xaxis_transform()
        axes.vlines(changes, 0, 1, "black", ":", label="settings changed", transform=full_height)
    width = max(len(window), steps / 300)
    left = breakdown.numbers[window.start] - 0.5
    frame = Rectangle((left, 0), width, 1, fill=False, edgecolor="black", zorder=3)
    frame.set(transform=axes.get_xaxis_transform(), linewidth=0.8, label="shown below")
    axes.add_patch(frame)
    axes.set_xlim(edges[0], edges[-1])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.set_ylabel("ms")
    title = "Stall for each step" if timed else "Host wait for each step"
    if floor.max() > axes.get_ylim()[1]:
        title += " (start-up is cut off)"
    plotting.style_panel(axes, title, "step")
    legend = {"frameon": False, "fontsize": 8, "borderpad": 0, "ncols": 3 if changes else 4}
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), **legend)


def _draw_batch_cost(axes: Axes, loader: LoaderSummary) -> None:
    stage_s = words.stage_seconds(loader)
    transforms = loader.transforms[:_MAX_TRANSFORMS]
    rest_s = max(stage_s["items"] - sum(each.batch_s for each in transforms), 0)
    names, seconds, stages = zip(
        ("sampler", stage_s["sampler"], "sampler"),
        *((words.printable(each.name)[:24], each.batch_s, "items") for each in transforms),
        ("rest of items" if transforms else "items", rest_s, "items"),
        ("collate", stage_s["collate"], "collate"),
        ("transfer", stage_s["handover"], "handover"),
        strict=True,
    )
    colours = [KINDS[stage].colour for stage in stages]
    bars = axes.barh(range(len(names)), np.array(seconds) * 1e3, color=colours)
    axes.bar_label(bars, list(map(duration, seconds)), padding=3, fontsize=8)
    axes.set_yticks(range(len(names)), names, fontsize=9)
    axes.invert_yaxis()
    axes.margins(x=0.08)
    plotting.style_panel(axes, "Where a batch's time goes", "ms")
