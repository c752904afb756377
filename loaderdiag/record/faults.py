"""What happens when our measuring goes wrong."""

import signal
import traceback

from loaderdiag.errors import warn


class Faults:
    """`note` is set by the first fault, and measuring stops there."""

    note: str | None = None

    def report(self, error: Exception) -> None:
        if came_from_signal(error):
            raise error
        if self.note is None:
            self.note = f"Measuring stopped after {type(error).__name__}: {error}."
            warn(f"{self.note} The training goes on.")


def came_from_signal(error: BaseException) -> bool:
    """Whether a signal handler raised it: a timeout, a pre-emption, or torch's dead worker."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    functions = (getattr(handler, "func", handler) for handler in handlers if callable(handler))
    codes = {getattr(f, "__code__", None) or _call_code(f) for f in functions}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def _call_code(instance: object) -> object:
    return getattr(type(instance).__call__, "__code__", None)
