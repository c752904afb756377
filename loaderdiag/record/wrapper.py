"""The public `wrap`."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from loaderdiag.analysis.job import job_of
from loaderdiag.device import select
from loaderdiag.feed.feeder import Feeder
from loaderdiag.feed.options import Options, checked_options
from loaderdiag.feed.prefetcher import Prefetcher
from loaderdiag.loaders import facts
from loaderdiag.loaders.proxy import LoaderProxy
from loaderdiag.record import folders, session
from loaderdiag.record.epoch import MeasuredEpoch
from loaderdiag.record.probes.instrument import Probes
from loaderdiag.record.recorder import Recorder
from loaderdiag.report import Report

LATE_S = 60


def wrap(
    loader: Iterable[Any],
    device: select.DeviceLike | None = None,
    *,
    prefetch: bool = False,
    name: str | None = None,
    capture: str | os.PathLike[str] | None = None,
    samples: Callable[[Any], int] | None = None,
    probes: bool = True,
    late_s: float | None = LATE_S,
    depth: int = 1,
    transform: Callable[[Any], Any] | None = None,
    keep_on_host: Iterable[str | int] | str | int | None = None,
    memory_limit: int | None = None,
) -> MeasuredLoader:
    """Measure every loop over `loader`. Call `.report()` on the result at any time.

    Args:
        loader: A DataLoader, a `Prefetcher` or any iterable. Its attributes stay reachable.
        device: Where to move the batches. With None they stay where they are, and the step is
            still timed on the GPU if the program uses one.
        prefetch: Feed as `Prefetcher` does. Without it, no batch is fetched early.
        name: What the report calls this loader.
        capture: A folder to record into as the loop runs, for `load` or `loaderdiag report`.
        samples: Counts a batch's samples, for batches whose first dimension is something else.
        probes: Look inside a stock DataLoader and its workers, to name the cause of a stall.
        late_s: Say once what each worker is doing when a batch takes this long. None for never.
        depth, transform, keep_on_host, memory_limit: As for `Prefetcher`.
    """
    facts.require_iterable(loader)
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be text, such as 'train', not {name!r}")
    if samples is not None and not callable(samples):
        raise TypeError(f"samples must be a function from a batch to its size, not {samples!r}")
    if late_s is not None and not (isinstance(late_s, int | float) and late_s > 0):
        raise ValueError(f"late_s must be a number of seconds above 0, or None, not {late_s!r}")
    options = checked_options(depth, transform, keep_on_host, memory_limit)
    target = None if device is None else select.resolve(device)[0]
    if isinstance(loader, Prefetcher):
        feeder = loader._feeder
        if options != Options() or target not in (None, feeder.device):
            raise ValueError("A Prefetcher brings its own device and settings: give them to it.")
        loader, target, prefetch, options = feeder.loader, feeder.device, True, feeder.options
    elif not prefetch and (depth != 1 or memory_limit is not None):
        raise ValueError("depth and memory_limit are for prefetching: add prefetch=True.")
    inside = Probes(late_s) if probes else None
    feeder = Feeder(loader, target, prefetch, options, timed=True, instrument=inside)
    folder = None if capture is None else folders.checked_folder(capture)
    return _measured(feeder, new_recorder(name, samples, inside, folder))


def new_recorder(
    name: str | None,
    count_samples: Callable[[Any], int] | None,
    probes: Probes | None,
    folder: Path | None,
) -> Recorder:
    current = session.current or session.Session()
    into = list(dict.fromkeys(filter(None, (folder, current.folder))))
    current.recorders.append(recorder := Recorder(name, count_samples, probes, into))
    return recorder


def open_epoch(recorder: Recorder, feeder: Feeder, resume: bool = False) -> MeasuredEpoch:
    current = session.current
    is_hooked = current and current.before_next and recorder in current.recorders
    return (_HookedEpoch if is_hooked else MeasuredEpoch)(recorder, feeder, resume)


class _HookedEpoch(MeasuredEpoch):
    def __next__(self) -> Any:
        if session.current and session.current.before_next:
            session.current.before_next(self._recorder, self, self._loader)
        return super().__next__()


def _measured(feeder: Feeder, recorder: Recorder) -> MeasuredLoader:
    is_iterator = isinstance(feeder.loader, Iterator)
    return (MeasuredIterator if is_iterator else MeasuredLoader)(feeder, recorder)


class MeasuredLoader(LoaderProxy):
    __slots__ = ("_epochs", "_feeder", "_recorder")

    def __init__(self, feeder: Feeder, recorder: Recorder) -> None:
        self.__wrapped__, self._feeder, self._recorder = feeder.loader, feeder, recorder
        self._epochs: weakref.WeakSet[MeasuredEpoch] = weakref.WeakSet()
        settings = feeder.settings
        self._allow_rebuilding(lambda loader: _measured(Feeder(loader, *settings), recorder))
        recorder.users.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled or deep copy has the same settings, and starts with no measurements."""
        return _measured, (self._feeder, self._recorder)

    def __iter__(self) -> Iterator[Any]:
        return self._open(resume=False)

    def _open(self, resume: bool) -> MeasuredEpoch:
        epoch = open_epoch(self._recorder, self._feeder, resume)
        self._epochs.add(epoch)
        return epoch

    def report(self) -> Report:
        """Everything measured so far. This call waits for the GPU to finish its queue."""
        if not self._recorder.has_begun:
            self._recorder.adopt(self._feeder)
        return Report(job_of([self._recorder.trace()]))

    def recent(self, steps: int = 100) -> dict[str, float]:
        """Figures of the last `steps` that the device has finished, for a logger. It never waits.

        What was not measured is left out.
        """
        if type(steps) is not int or steps < 1:
            raise ValueError(f"steps must be a whole number, at least 1, not {steps!r}")
        return self._recorder.recent(steps)

    def _release(self) -> None:
        for epoch in list(self._epochs):
            epoch.abandon()
        self._feeder.close()
        self._recorder.flush()


class MeasuredIterator(MeasuredLoader):
    """For a loader that is itself an iterator, so that `next(loader)` keeps working."""

    __slots__ = ("_stepping",)

    def __init__(self, feeder: Feeder, recorder: Recorder) -> None:
        super().__init__(feeder, recorder)
        self._stepping: MeasuredEpoch | None = None

    def __next__(self) -> Any:
        if self._stepping is None:
            self._stepping = self._open(resume=True)
        try:
            return next(self._stepping)
        except StopIteration:
            self._stepping = None  # it may be rewound, and go on
            raise

    def _release(self) -> None:
        super()._release()
        self._stepping = None
