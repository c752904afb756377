"""Following a few items through Python, to the transform, the user's line and the call under it.

A thread that samples stacks sees only the moments at which the GIL is given up, and a timer signal
can interrupt the user's system calls. Tracing a small sample of items has neither fault.
"""

import ctypes
import linecache
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from loaderdiag.errors import PACKAGE_FOLDER, ignoring, raise_if_from_signal
from loaderdiag.record.real_loop import instructions
from loaderdiag.record.worker import pillow_calls, transforms
from loaderdiag.record.worker.sample_flow import SampleFlow
from loaderdiag.record.worker.thread_clock import LONG_NS, ThreadClock
from loaderdiag.record.worker.transforms import Transform
from loaderdiag.system import host
from loaderdiag.system.user_code import is_users_file
from loaderdiag.trace.probed import DECODING, CallSite
from loaderdiag.trace.traced import Traced

# Roughly what the interpreter spends on an event outside our handler's own timing.
_EVENT_NS = 300
# What an event costs in all, for budgeting.
EVENT_COST_NS = 1500
# What these cost, in events.
_READ_EVENTS = 15
_SIZE_EVENTS = 10
_MAX_LINES_A_FRAME = 400
_MAX_EVENTS = 30_000
# A site with less of a batch's time does not keep its inner calls, so that the sites stay few.
_NOTABLE_SHARE = 0.01
# Entering these says nothing of what a call does.
_PLUMBING = {
    *("abc", "collections", "contextlib", "enum", "functools", "genericpath", "os", "posixpath"),
    *("inspect", "typing", "warnings", "weakref", "_weakrefset", "loaderdiag"),
}

# Python 3.11 spins in traced code for as long as an exception that was sent to another thread is
# undelivered, which libraries for time-outs cause. They start a thread, and then look up this call.
_SPINS = sys.version_info[:2] == (3, 11)
_SENDER = "PyThreadState_SetAsyncExc"
_PRELUDES = {"start": threading.__file__, "__getattr__": ctypes.__file__} if _SPINS else {}

_WAITS = {
    ("threading", "wait"),
    ("threading", "join"),
    ("selectors", "select"),
    ("multiprocessing.connection", "_recv"),
}

# The user's code and line, each library's first call under it, the transform, and Pillow's call.
_Where = tuple[CodeType | None, int, tuple[str, ...], str | None, str | None]
_NOWHERE: _Where = None, 0, (), None, None


@dataclass(slots=True)
class _OpenFrame:
    """A frame that is being timed."""

    outer: _Where
    # Those that `_Where`'s calls have entered.
    packages: tuple[str, ...]
    transform: Transform | None
    start_ns: int
    lines: int = 0


def is_waiting(frame: FrameType) -> bool:
    """Whether this is where Python waits for another thread or process."""
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) in _WAITS


def _is_traced_by_others() -> bool:
    """By a debugger or by coverage, which from Python 3.12 need not use `sys.settrace`."""
    if sys.version_info >= (3, 12):
        tools = (sys.monitoring.DEBUGGER_ID, sys.monitoring.COVERAGE_ID)
        if any(sys.monitoring.get_tool(tool) is not None for tool in tools):
            return True
    return sys.gettrace() is not None or instructions.is_listening()


class Tracer:
    """Charges the time of one call to the places that it goes through."""

    def __init__(self, dataset: Any, keeps_waits_apart: bool = False) -> None:
        self._keeps_waits_apart = keeps_waits_apart
        self._is_waiting = False
        self.waiting_ns = 0
        self._transforms = transforms.find(dataset)
        # A library's dataset, such as ImageFolder, has no line of the user's to point at.
        innermost = type(transforms.inner_datasets(dataset)[-1])
        entries = (getattr(innermost, name, None) for name in ("__getitem__", "__iter__"))
        self._is_users = {entry.__code__: True for entry in entries if hasattr(entry, "__code__")}  # type: ignore[union-attr]
        self._packages: dict[CodeType, str] = {}
        # By stage, place, and whether the thread was blocked.
        self._spent: dict[tuple[str, _Where, bool], int] = defaultdict(int)
        # For each line that was slow by itself. None until its frame can be read.
        self._compiled_calls: dict[tuple[CodeType | None, int], tuple[str, ...] | None] = {}
        self._clock = ThreadClock()
        self._flow = SampleFlow()
        self._stage = ""
        self._where = _NOWHERE
        self._stack: list[_OpenFrame] = []
        self._since_ns = self._untimed = self._limit = 0
        self.events = 0
        self.usable = True
        # How long the last call took, without the cost of tracing it.
        self.call_ns = 0

    def run(self, stage: str, function: Callable[[Any], Any], argument: Any) -> Any:
        if _SPINS and _SENDER in vars(ctypes.pythonapi):
            self.usable = False
        if not self.usable or _is_traced_by_others():
            start_ns = host.now_ns()
            result = function(argument)
            self.call_ns = host.now_ns() - start_ns
            return result
        self._begin(stage)
        ours = current = self._on_event
        try:
            try:
                sys.settrace(ours)
                return function(argument)
            finally:
                current = sys.gettrace()  # type: ignore[assignment]  # a breakpoint may have come
        finally:
            if current is ours:
                sys.settrace(None)
            with ignoring(Exception):
                self._charge()
                self._flow.end_call()

    def next_untraced(self, iterator: Iterator[Any]) -> Any:
        """Leave one call out of the trace. Other threads may call this too."""
        ours = sys.gettrace()
        if ours != self._on_event:
            return next(iterator)
        sys.settrace(None)
        self._charge()
        try:
            return next(iterator)
        finally:
            self._clock.restart()
            self._since_ns = host.now_ns()
            if sys.gettrace() is None:
                sys.settrace(ours)

    def take_profile(self) -> dict[CallSite, int]:
        """The sites are in the order in which they first ran."""
        profile: dict[CallSite, int] = defaultdict(int)
        notable_ns = _NOTABLE_SHARE * sum(self._spent.values())
        for (stage, where, is_blocked), ns in self._spent.items():
            site = self._site(stage, where, is_notable=ns >= notable_ns)
            profile[site._replace(is_blocked=is_blocked)] += ns
        self._spent.clear()
        self.events = self.waiting_ns = 0
        return dict(profile)

    def take_traced(self) -> Traced:
        return self._flow.take()

    def _site(self, stage: str, where: _Where, is_notable: bool) -> CallSite:
        code, line, calls, transform, pillow_call = where
        inner_calls = calls[1:] if calls else self._compiled_calls.get((code, line))
        site = CallSite(
            stage,
            library_call=calls[0] if calls else None,
            transform=transform,
            pillow_call=pillow_call,
            inner_calls=inner_calls if inner_calls and is_notable else (),
        )
        if code is None:
            return site
        return site._replace(
            file=code.co_filename,
            line=line,
            function=getattr(code, "co_qualname", code.co_name).split(".<locals>.<")[0],
            source=linecache.getline(code.co_filename, line).strip(),
        )

    def _begin(self, stage: str) -> None:
        self._stage = stage
        self._where = _NOWHERE
        self._stack = []
        self._limit = self.events + _MAX_EVENTS
        self._untimed = 0
        self._is_waiting = False
        self.call_ns = 0
        with ignoring(Exception):
            if not self.events or host.now_ns() - self._since_ns > LONG_NS:
                self._clock.restart()
            if stage == "items":
                self._flow.begin_item(has_transforms=bool(self._transforms))
        self._since_ns = host.now_ns()

    def _charge(self) -> None:
        elapsed = max(host.now_ns() - self._since_ns - (self._untimed + 1) * _EVENT_NS, 0)
        self._untimed = 0
        self.call_ns += elapsed
        blocked = 0
        if elapsed >= LONG_NS:
            elapsed, blocked = self._clock.split(elapsed)
            self.events += _READ_EVENTS * self._clock.reads
            self._clock.reads = 0
            code, line, calls, _, _ = self._where
            if not calls and elapsed + blocked >= LONG_NS:
                self._compiled_calls.setdefault((code, line), None)
        if self._is_waiting:
            self.waiting_ns += elapsed + blocked
            return
        self._spent[self._stage, self._where, False] += elapsed
        if blocked:
            self._spent[self._stage, self._where, True] += blocked

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> Any:
        try:
            return self._enter(frame) if event == "call" else self._go_on(frame, event, arg)
        except Exception as error:  # it would be raised in the user's code
            sys.settrace(None)
            self._stack, self.usable = [], False
            raise_if_from_signal(error)
            return None

    def _enter(self, frame: FrameType) -> Any:
        self.events += 1
        code = frame.f_code
        if self.events > self._limit or _PRELUDES.get(code.co_name) == code.co_filename:
            return self._stop()
        is_users = self._is_users.get(code)
        if is_users is None:
            if "_dynamo" in code.co_filename:  # it would try to compile these handlers
                self.usable = False
                return self._stop()
            is_users = self._is_users[code] = is_users_file(code.co_filename)
        if self._keeps_waits_apart and not self._is_waiting and is_waiting(frame):
            self._charge()
            self._is_waiting = True
            self._since_ns = host.now_ns()
            frame.f_trace_lines = False
            return self._on_event_in_wait
        user_code, line, calls, transform_name, outer_pillow_call = outer = self._where
        packages = self._stack[-1].packages if self._stack else ()
        package = self._packages.get(code)
        if package is None:
            package = self._packages[code] = str(frame.f_globals.get("__name__")).partition(".")[0]
        owners = self._transforms.get(code)
        pillow_call = None if is_users else pillow_calls.entered(frame, outer_pillow_call)
        if calls:
            is_new_library = package not in packages and package not in _PLUMBING
        else:
            is_called_by_us = user_code is None and package in _PLUMBING
            is_new_library = not (is_called_by_us or code.co_filename.startswith(PACKAGE_FOLDER))
        if not (is_users or owners or pillow_call or is_new_library):
            self._untimed += 1
            return None
        self._charge()
        transform = self._enter_transform(owners, frame) if owners else None
        transform_name = transform.name if transform else transform_name
        if is_users:
            self._where = code, frame.f_lineno, (), transform_name, None
            packages = ()
        else:
            if frame.f_back is not None and frame.f_back.f_code is user_code:
                line = frame.f_back.f_lineno
            if is_new_library or not calls:
                name = getattr(code, "co_qualname", code.co_name)
                calls = (*calls, f"{frame.f_globals.get('__name__')}.{name}")
                packages = (*packages, package)
            self._where = user_code, line, calls, transform_name, pillow_call or outer_pillow_call
            frame.f_trace_lines = False
        self._since_ns = host.now_ns()
        self._stack.append(_OpenFrame(outer, packages, transform, self._since_ns))
        return self._on_event

    def _enter_transform(self, owners: transforms.Owners, frame: FrameType) -> Transform | None:
        code = frame.f_code
        owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        transform = owners.get(id(owner)) or owners.get(None)
        if transform:
            self.events += _SIZE_EVENTS
            self._flow.enter_transform(transform, frame)
        return transform

    def _leave(self, frame: FrameType, result: Any) -> None:
        opened = self._stack.pop()
        _, _, calls, _, pillow_call = self._where
        self._where = _, _, outer_calls, _, outer_pillow_call = opened.outer
        frame.f_trace = None
        frame.f_trace_lines = True  # a generator's frame lives on
        if opened.transform:
            self._flow.leave_transform(opened.transform, result)
        elif calls and self._stage == "items" and host.now_ns() - opened.start_ns >= LONG_NS:
            if pillow_call != outer_pillow_call and (pillow_call or "").startswith(DECODING):
                self._flow.note_result(str(pillow_call), frame.f_locals.get("self"))
            elif calls != outer_calls:
                self._flow.note_result(calls[-1], result)

    def _on_event_in_wait(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "return":
            self._charge()
            self._is_waiting = False
            self._since_ns = host.now_ns()
        return self._on_event_in_wait

    def _go_on(self, frame: FrameType, event: str, arg: Any) -> Any:
        if not self._stack:
            return None
        self.events += 1
        self._charge()
        line = self._where[1]
        if self._compiled_calls.get((frame.f_code, line), ()) is None:
            self._compiled_calls[frame.f_code, line] = self._flow.name_compiled_calls(frame, line)
        if event == "return":
            self._leave(frame, arg)
            self._since_ns = host.now_ns()
            return None
        if event == "line":
            self._where = frame.f_code, frame.f_lineno, (), self._where[3], None
            self._stack[-1].lines += 1
            # In a long loop. What follows is charged to this line, or to the calls that it makes.
            frame.f_trace_lines = self._stack[-1].lines < _MAX_LINES_A_FRAME
        self._since_ns = host.now_ns()
        return self._on_event

    def _stop(self) -> None:
        """The rest of this call is charged to no place."""
        sys.settrace(None)
        self._charge()
        self._where, self._stack, self._since_ns = _NOWHERE, [], host.now_ns()


def _after_fork() -> None:
    """A loader may start its workers in a call that is traced."""
    if isinstance(getattr(sys.gettrace(), "__self__", None), Tracer):
        sys.settrace(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
