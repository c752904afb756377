"""The report that users hold."""

from __future__ import annotations

import base64
import copy
import html
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loaderdiag.analysis.accounting import keep_books
from loaderdiag.analysis.inside import look_inside
from loaderdiag.analysis.summary import summarise
from loaderdiag.trace.model import Trace

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions, RenderableType

_PICTURES = (".png", ".svg", ".pdf")
_SUFFIXES = (*_PICTURES, ".json", ".txt")


class Report:
    """Where the time went. Print it, display it in a notebook, or save it.

    It comes from a wrapped loader's `report()`, and does not change afterwards.
    """

    def __init__(self, trace: Trace) -> None:
        self._books = keep_books(trace)
        self._inside = look_inside(self._books)
        self._summary = summarise(self._books, self._inside)

    def to_dict(self) -> dict[str, Any]:
        """The figures as plain data. What was not measured is None."""
        return copy.deepcopy(self._summary)

    def save(self, path: str | os.PathLike[str], *, window: tuple[int, int] | None = None) -> None:
        """Write the timeline (.png, .svg, .pdf), the figures (.json) or the text (.txt).

        `window=(start, stop)` picks the steps that the timeline zooms in on. They are counted
        from 0 over the whole run, and `stop` is left out, as in a slice.
        """
        path = Path(path)
        suffix = path.suffix.lower()
        if suffix not in _SUFFIXES:
            raise ValueError(f"Cannot save '{path}': the name must end in {', '.join(_SUFFIXES)}.")
        if not path.parent.is_dir():
            raise FileNotFoundError(f"Cannot save '{path}': there is no folder '{path.parent}'.")
        steps = self._checked(window)
        if suffix in _PICTURES:
            content = self._picture(suffix[1:], steps)
        else:
            text = json.dumps(self._summary, indent=2) if suffix == ".json" else str(self)
            content = f"{text}\n".encode()
        path.write_bytes(content)

    def __str__(self) -> str:
        from loaderdiag.render import terminal

        return terminal.plain_text(self._summary)

    __repr__ = __str__

    def __rich_console__(
        self, console: Console, options: ConsoleOptions
    ) -> Iterator[RenderableType]:
        from rich.constrain import Constrain

        from loaderdiag.render import terminal

        bar = "█" if console.is_terminal and not options.ascii_only else "#"
        yield Constrain(terminal.renderable(self._summary, bar), terminal.WIDTH)

    def _repr_html_(self) -> str:
        png = base64.b64encode(self._picture("png", None)).decode()
        return (
            f"<pre>{html.escape(str(self))}</pre>"
            f'<img alt="timeline" style="max-width:100%" src="data:image/png;base64,{png}">'
        )

    def _picture(self, kind: str, window: range | None) -> bytes:
        from loaderdiag.render import timeline  # matplotlib takes a second to import

        return timeline.picture(self._books, self._inside, self._summary, window, kind)

    def _checked(self, window: Any) -> range | None:
        if window is None:
            return None
        total = self._summary["steps"]
        try:
            start, stop = window
            steps = range(total)[start:stop]
        except (TypeError, ValueError):
            raise TypeError(f"window must be (start, stop) in steps, not {window!r}") from None
        if not steps:
            raise ValueError(f"window={window!r} holds none of this run's {total} steps.")
        return steps
