"""The timeline's panel on where a batch's time goes."""

from typing import Any

from matplotlib.axes import Axes

from loaderdiag.analysis.units import duration
from loaderdiag.render import words

_MAX_PARTS = 4


def draw(axes: Axes, loader: dict[str, Any]) -> None:
    stages = loader["batch_s"]
    parts = [(t["name"], t["batch_s"]) for t in loader["transforms"][:_MAX_PARTS]]
    rest_s = max(stages["items"] - sum(seconds for _, seconds in parts), 0)
    bars = [
        ("sampler", stages["sampler"], "sampler"),
        *((words.printable(name)[:24], seconds, "items") for name, seconds in parts),
        ("rest of items" if parts else "items", rest_s, "items"),
        ("collate", stages["collate"], "collate"),
        ("hand-over", stages["handover"] + stages["pin"], "handover"),
    ]
    drawn = axes.barh(
        range(len(bars)),
        [seconds * 1e3 for _, seconds, _ in bars],
        color=[words.STAGES[stage][1] for _, _, stage in bars],
    )
    axes.bar_label(drawn, [duration(seconds) for _, seconds, _ in bars], padding=3, fontsize=8)
    axes.set_yticks(range(len(bars)), [name for name, _, _ in bars], fontsize=9)
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set_xlabel("ms")
    axes.set_title("Where a batch's time goes", loc="left", fontsize=11)
