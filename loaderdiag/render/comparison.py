"""A comparison as text."""

from collections.abc import Iterator

from rich.text import Text

from loaderdiag.analysis.comparison import Comparison
from loaderdiag.analysis.units import duration
from loaderdiag.render import terminal, words

_SAMPLES = 1000


def headline(comparison: Comparison) -> str:
    change, margin = comparison.change, comparison.margin
    how = f"{abs(change):.1%} {'slower' if change < 0 else 'faster'}"
    if margin is None:
        return f"B is {how} than A. The runs are too short to tell the noise."
    if abs(change) <= margin:
        return f"No clear difference: B is {how} than A, within the noise of {margin:.1%}."
    return f"B is {how} than A, give or take {margin:.1%}."


def plain_text(comparison: Comparison, names: tuple[str, str]) -> str:
    runs = comparison.before, comparison.after
    rows = [
        ("samples/s, all ranks", *(words.rate(run["samples_per_s"]) for run in runs)),
        ("samples", *(f"{run['samples']:,}" for run in runs)),
        ("steps", *(f"{run['steps']:,}" for run in runs)),
        ("time", *(duration(run["wall_s"]) for run in runs)),
        ("verdict", *(run["verdict"] or "none" for run in runs)),
    ]
    loaders = [f", loader {run['name']}" if run["name"] else "" for run in runs]
    findings = [("Gone", comparison.gone), ("New", comparison.new)]
    return terminal.plain_text(
        terminal.spaced(
            Text(headline(comparison)),
            terminal.labelled(zip("AB", map(str.__add__, names, loaders), strict=True)),
            terminal.columns(("", "A", "B"), rows),
            terminal.columns((f"For {_SAMPLES:,} samples", "A", "B", "change"), _moved(comparison)),
            terminal.labelled(
                [(label, ", ".join(ids)) for label, ids in findings if ids]
                + [("Note", note) for note in comparison.notes]
            ),
        )
    )


def _moved(comparison: Comparison) -> Iterator[tuple[str, ...]]:
    for part, (label, _) in words.PARTS.items():
        before, after = (s and s * _SAMPLES for s in comparison.sample_s[part])
        if before is None or after is None:
            yield label, duration(before), duration(after), ""
        elif before or after:
            change = "-+"[after >= before] + duration(abs(after - before))
            yield label, duration(before), duration(after), change
