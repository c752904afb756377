"""What `loaderdiag run` adds to every measured loader of the process, the script's own included."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loaderdiag.feed.feeder import Feeder
from loaderdiag.record.epoch import MeasuredEpoch
from loaderdiag.record.probes.instrument import Probes
from loaderdiag.record.recorder import Recorder


@dataclass
class Session:
    folder: Path | None = None
    # Called before each request for a batch. What it raises reaches the loop.
    before_next: Callable[[Recorder, MeasuredEpoch], None] | None = None
    recorders: list[Recorder] = field(default_factory=list)


current: Session | None = None


def new_recorder(
    name: str | None,
    count_samples: Callable[[Any], int] | None,
    probes: Probes | None,
    folder: Path | None,
) -> Recorder:
    if current is None:
        return Recorder(name, count_samples, probes, [folder] if folder else [])
    folders = list(dict.fromkeys(filter(None, (folder, current.folder))))
    current.recorders.append(recorder := Recorder(name, count_samples, probes, folders))
    return recorder


def open_epoch(recorder: Recorder, feeder: Feeder, resume: bool = False) -> MeasuredEpoch:
    kind = _HookedEpoch if current and current.before_next else MeasuredEpoch
    return kind(recorder, feeder, resume)


class _HookedEpoch(MeasuredEpoch):
    def __next__(self) -> Any:
        if current and current.before_next:
            current.before_next(self._recorder, self)
        return super().__next__()
