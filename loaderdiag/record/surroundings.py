"""Sampling the main process and its machine between steps."""

import dataclasses
import gc
import os
import weakref
from contextlib import suppress
from typing import Any

import psutil
import torch

from loaderdiag.device import host
from loaderdiag.record.probes import system
from loaderdiag.trace.probed import IN_PROCESS, Surroundings

_LONG_PAUSE_NS = 2_000_000
_MAX_PAUSES = 1000
# The gap between samples grows with the run, so that their number and cost stay small.
_FIRST_GAP_NS = 300_000_000
_GAP_TO_RUN = 10


class _GcTimer:
    def __init__(self, pauses: list[tuple[int, int]]) -> None:
        self._pauses, self._start_ns = pauses, 0
        self._now_ns = host.now_ns

    def __call__(self, phase: str, info: dict[str, Any]) -> None:
        now_ns = self._now_ns()
        if phase == "start":
            self._start_ns = now_ns
        elif self._start_ns and now_ns - self._start_ns > _LONG_PAUSE_NS:
            self._pauses.append((self._start_ns, now_ns - self._start_ns))
            del self._pauses[:-_MAX_PAUSES]


def time_collections(epoch: object, sampler: "Sampler") -> Any:
    """Until the result is called, or `epoch` is gone."""
    timer = _GcTimer(sampler.seen.gc_pauses)
    gc.callbacks.append(timer)
    return weakref.finalize(epoch, _remove, timer)


def _remove(timer: _GcTimer) -> None:
    if timer in gc.callbacks:
        gc.callbacks.remove(timer)


class Sampler:
    def __init__(self) -> None:
        self.seen = Surroundings(host.quota_cores(), None, host.ranks_on_node())
        self._throttled_before_ns = host.throttled_ns()
        self._start_ns = self._next_ns = host.now_ns()

    def sample(self, uses_gpu: bool) -> None:
        now_ns = host.now_ns()
        if now_ns < self._next_ns:
            return
        self._next_ns = now_ns + max(_FIRST_GAP_NS, (now_ns - self._start_ns) // _GAP_TO_RUN)
        with suppress(OSError, psutil.Error):  # such as no descriptor to spare
            self.seen.main.append(system.sample_process(IN_PROCESS))
        modes = {
            "torch.autograd.set_detect_anomaly(True)": torch.is_anomaly_enabled(),
            "CUDA_LAUNCH_BLOCKING=1": uses_gpu and os.environ.get("CUDA_LAUNCH_BLOCKING") == "1",
        }
        known = self.seen.debug_modes
        known += [mode for mode, is_on in modes.items() if is_on and mode not in known]

    def snapshot(self) -> Surroundings:
        seen, throttled_ns = self.seen, self.seen.quota_cores and host.throttled_ns()
        if throttled_ns is not None and self._throttled_before_ns is not None:
            seen.throttled_ns = int(throttled_ns) - self._throttled_before_ns
        lists = {name: list(value) for name, value in vars(seen).items() if type(value) is list}
        return dataclasses.replace(seen, **lists)  # type: ignore[arg-type]
