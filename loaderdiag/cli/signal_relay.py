"""Passing on to a command the signals that only we got."""

import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import cast

# Those that another process may send, and that would end us.
_NAMES = "HUP INT QUIT TERM USR1 USR2 ALRM VTALRM PROF XCPU PWR"
# How long a signal for all of a job's processes may take to reach the last of them.
_GROUP_SIGNAL_S = 0.1
_FORGET_S = 1
# For each line that it reads, it lists and clears the signals that it has got.
_WITNESS = """\
import signal, sys
for _ in sys.stdin:
    print(*(int(signal.sigwait([number])) for number in signal.sigpending()), flush=True)
"""

# Each signal's number, and when it came.
Received = deque[tuple[int, float]]


def _passed_on() -> list[int]:
    """One that is ignored, as under `nohup`, stays so: the command inherits that."""
    numbers = [getattr(signal, f"SIG{name}", 0) for name in _NAMES.split()]
    if sys.platform == "linux":
        numbers += range(signal.SIGRTMIN, signal.SIGRTMAX + 1)
    return [n for n in numbers if n and signal.getsignal(n) not in (signal.SIG_IGN, None)]


@contextmanager
def catching_signals() -> Iterator[Received]:
    received: Received = deque()
    previous = {
        number: signal.signal(number, lambda number, _: received.append((number, time.monotonic())))
        for number in _passed_on()
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class SignalRelay:
    """It keeps an idle process beside the command. A signal that reaches one has reached both.

    Ctrl-C and a scheduler signal every process of a job, and `kill PID` only us. To pass on the
    first kind would deliver it twice, and a second Ctrl-C interrupts a program's clean-up.
    """

    def __init__(self, command: "subprocess.Popen[bytes]", received: Received) -> None:
        self._command = command
        self._received = received
        self._witnessed: set[int] = set()
        self._forget_at_s = time.monotonic() + _FORGET_S
        self._witness = subprocess.Popen(
            # With the command's words, so that `pkill -f` finds both or neither.
            [sys.executable, "-I", "-S", "-c", _WITNESS, *cast(list[str], command.args)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            preexec_fn=partial(signal.pthread_sigmask, signal.SIG_BLOCK, _passed_on()),
        )

    def pass_on(self) -> None:
        """Call it often."""
        if not self._received and time.monotonic() > self._forget_at_s:
            self._witnessed = self._ask_witness()  # `pkill` may reach it and not us
            self._forget_at_s = time.monotonic() + _FORGET_S
        while self._received:
            number, at_s = self._received.popleft()
            time.sleep(max(at_s + _GROUP_SIGNAL_S - time.monotonic(), 0))
            self._witnessed |= self._ask_witness()
            if number not in self._witnessed or self._has_left_our_group():
                self._command.send_signal(number)
            if number not in dict(self._received.copy()):  # the witness sees two in a row as one
                self._witnessed.discard(number)

    def close(self) -> None:
        self._witness.communicate()

    def _ask_witness(self) -> set[int]:
        assert self._witness.stdin is not None
        assert self._witness.stdout is not None
        try:
            self._witness.stdin.write(b"\n")
        except BrokenPipeError:  # somebody has killed it
            return set()
        return set(map(int, self._witness.stdout.readline().split()))

    def _has_left_our_group(self) -> bool:
        return self._command.poll() is None and os.getpgid(self._command.pid) != os.getpgrp()
