"""What happens when our measuring goes wrong."""

from collections.abc import Callable
from typing import Any, TypeVar

from loaderdiag.errors import raise_if_from_signal, warn

_Result = TypeVar("_Result")


class Faults:
    """`note` is set by the first fault, and measuring stops there."""

    note: str | None = None

    def report(self, error: Exception) -> None:
        raise_if_from_signal(error)
        if self.note is None:
            self.note = f"Measuring stopped after {type(error).__name__}: {error}."
            warn(f"{self.note} The training goes on.")

    def attempt(self, measure: Callable[..., _Result], *args: Any) -> _Result | None:
        """None if it fails, or if anything has failed before."""
        try:
            return measure(*args) if self.note is None else None
        except Exception as error:
            self.report(error)
            return None
