"""A tuning as text and as a plot."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rich.text import Text

from loaderdiag.analysis.units import duration
from loaderdiag.render import terminal, words

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Summary = dict[str, Any]

_SWITCHES = {
    "persistent_workers": "persistent",
    "pin_memory": "pinned",
    "prefetch": "prefetch",
    "one_thread": "1 thread",
}
_BEST, _REST = words.PARTS["compute"][1], words.PARTS["other"][1]


def label(settings: dict[str, Any]) -> str:
    parts = [words.count(settings["num_workers"], "worker")]
    parts += [f"factor {settings['prefetch_factor']}"] * (settings["prefetch_factor"] != 2)
    return ", ".join(parts + [word for name, word in _SWITCHES.items() if settings[name]])


def speed(samples_per_s: float | None, epoch_s: float) -> str:
    if samples_per_s is None:
        return f"{duration(epoch_s)} an epoch"
    return f"{words.rate(samples_per_s)} samples/s"


def progress(elapsed_s: float, budget_s: float, settings: dict[str, Any], news: str) -> str:
    clock = f"{elapsed_s:3.0f} of {round(budget_s, 1):g} s"
    return f"[{clock}] {label(settings)}: {words.printable(news)}"


def headline(summary: Summary) -> str:
    best, yours = (
        next((trial for trial in summary["trials"] if trial[key]), None)
        for key in ("is_best", "is_yours")
    )
    if summary["outcome"] == "undecided":
        return "No conclusion, so your settings stay. If the time ran out, give it a larger budget."
    if summary["outcome"] == "unchanged" or best is None or yours is None:
        return "Nothing beats what you have."
    if yours["error"]:
        return f"Use {label(summary['best'])}: your own settings failed."
    if summary["outcome"] == "cheaper":
        return f"Use {label(summary['best'])}: as fast as yours, with fewer workers."
    return f"Use {label(summary['best'])}: {best['steps_per_s'] / yours['steps_per_s']:.2f}x yours."


def plain_text(summary: Summary) -> str:
    trials = summary["trials"]
    rows = [
        (
            _name(trial),
            _rate(trial["predicted_samples_per_s"]),
            "failed" if trial["error"] else _rate(trial["samples_per_s"]),
            " to ".join(map(words.rate, trial["interval"] or ())),
            str(trial["repeats"]),
        )
        for trial in trials
    ]
    failures = [("Failed", f"{label(t['settings'])}: {t['error']}") for t in trials if t["error"]]
    text = terminal.plain_text(
        terminal.spaced(
            Text(f"{headline(summary)}\n{_basis(summary)}"),
            terminal.columns(("samples/s", "predicted", "measured", "90% interval", "runs"), rows),
            terminal.labelled([*failures, *(("Note", note) for note in summary["notes"])]),
        )
    )
    # Outside the layout, which would break its lines.
    return f"{text}\n\n{code(summary)}" if summary["outcome"] in ("faster", "cheaper") else text


def code(summary: Summary) -> str:
    best, lines = summary["best"], []
    yours = next(trial["settings"] for trial in summary["trials"] if trial["is_yours"])
    names = ["num_workers", "pin_memory", "persistent_workers"]
    shown = {name: best[name] for name in names if best[name] != yours[name] or name == names[0]}
    if yours["num_workers"] and not best["num_workers"]:
        shown["prefetch_factor"] = None
        lines.append("# Without workers, torch refuses a timeout and a multiprocessing_context.")
    elif best["prefetch_factor"] != yours["prefetch_factor"]:
        shown["prefetch_factor"] = best["prefetch_factor"]
    if best["one_thread"]:
        shown["worker_init_fn"] = "one_thread"
        lines += [
            "def one_thread(worker):  # with OpenCV, add cv2.setNumThreads(0)",
            "    ...  # first your own worker_init_fn, if you have one",
            "    threadpoolctl.threadpool_limits(1)",
            "    torch.set_num_threads(1)",
        ]
    lines.append(f"loader = DataLoader(..., {words.settings(shown)})")
    if best["prefetch"]:
        lines.append(f"loader = loaderdiag.Prefetcher(loader, {summary['device']!r})")
    elif yours["prefetch"]:
        lines.append("# and no prefetcher")
    return "\n".join(lines)


def draw(summary: Summary) -> Figure:
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    trials = summary["trials"]
    figure = Figure(figsize=(9, 1.9 + 0.38 * len(trials)), layout="constrained", facecolor="white")
    FigureCanvasAgg(figure)
    axes = figure.subplots()
    key = "samples_per_s" if any(trial["samples_per_s"] for trial in trials) else "steps_per_s"
    for row, trial in enumerate(trials):
        axes.barh(row, trial[key] or 0, color=_BEST if trial["is_best"] else _REST)
        if trial["interval"]:
            axes.plot(trial["interval"], [row, row], "|-", color="black", label="90% interval")
        if predicted := trial["predicted_samples_per_s"]:
            axes.plot(predicted, row, "D", color="white", mec="black", label="predicted")
        if trial["error"]:
            axes.text(0, row, " failed", va="center")
    axes.set_yticks(range(len(trials)), list(map(_name, trials)))
    axes.invert_yaxis()
    axes.set_xlim(left=0)
    axes.set_xlabel(key.replace("_per_", "/"))
    axes.spines[["top", "right"]].set_visible(False)
    marks, names = axes.get_legend_handles_labels()
    if legend := dict(zip(names, marks, strict=True)):
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(f"{headline(summary)}\n{_basis(summary)}", x=0.01, ha="left")
    return figure


def _name(trial: dict[str, Any]) -> str:
    return label(trial["settings"]) + " (yours)" * bool(trial["is_yours"])


def _rate(samples_per_s: float | None) -> str:
    return "" if samples_per_s is None else words.rate(samples_per_s)


def _basis(summary: Summary) -> str:
    took = f"Took {duration(summary['elapsed_s'])}."
    if summary["steps"] is None:
        return took
    epochs = words.count(summary["epochs"], "epoch")
    return f"Judged over {epochs} of {words.count(summary['steps'], 'step')}, with start-up. {took}"
