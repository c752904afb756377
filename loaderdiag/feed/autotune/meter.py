"""Turning the instants of steps into measurements. It reads no clock itself."""

import math
from typing import NamedTuple

import numpy as np

from loaderdiag.feed.autotune.settings import Settings

# Epochs up to this long are measured whole, since starting their workers is much of their time.
_SHORT_EPOCH_S = 3.0
_MIN_WINDOW_S = 0.4
_MAX_WINDOW_S = 1.5
_MIN_STEPS = 4
_MAX_STEPS = 20_000
# A window may end early if it is this precise.
_PRECISION = 0.02
_CHUNKS = 4
# A step this many times the median holds a warm-up, a checkpoint or a validation.
_OUTLIER = 4


class StepTimes(NamedTuple):
    """One request for a batch."""

    # The loop's time since the batch before.
    busy_s: float
    wait_s: float
    # How long the batch took to load, and how much of that on a core.
    loading_s: float
    loading_cpu_s: float


class Measurement(NamedTuple):
    """Means for one step, with one set of settings."""

    settings: Settings
    busy_s: float
    wait_s: float
    loading_s: float
    loading_cpu_s: float
    # A step's part in starting and stopping the workers of a short epoch.
    startup_s: float
    # The standard error of `step_s`, as a share of it.
    noise: float
    # What `wait_s` has beyond this comes from the few batches that are late.
    median_wait_s: float = 0

    @property
    def steady_s(self) -> float:
        """A queue that is running empty hides for a while that the workers are too few."""
        return max(self.busy_s + self.wait_s, self.loading_s / max(self.settings.num_workers, 1))

    @property
    def step_s(self) -> float:
        return self.steady_s + self.startup_s

    @property
    def lost_s(self) -> float:
        return self.step_s - self.busy_s


def mean_of(measurements: list[Measurement]) -> Measurement:
    """One measurement in place of several with the same settings, and so with less noise."""
    means = np.mean([each[1:] for each in measurements], axis=0).tolist()
    mean = Measurement(measurements[0].settings, *means)
    return mean._replace(noise=mean.noise / math.sqrt(len(measurements)))


class Meter:
    """Collects steps until they say how fast the present settings are."""

    def __init__(self) -> None:
        self._settings: Settings | None = None
        self._epoch_steps: int | None = None
        self._position = 0
        self._skip = 0
        self._is_whole_epoch = False
        self._clear()

    def begin_epoch(self, settings: Settings, planned_steps: int | None) -> None:
        if settings != self._settings:
            self._settings = settings
            self._clear()
        self._epoch_steps = planned_steps or self._position or None
        self._position = 0
        self._skip = max(settings.num_workers, 1)
        if self._epoch_steps:
            self._skip = min(self._skip, self._epoch_steps // 2)
        self._is_whole_epoch = True

    def add(self, settings: Settings, step: StepTimes) -> Measurement | None:
        """`settings` are those that this step's batch was loaded with."""
        self._position += 1
        if settings != self._settings:
            self._settings = settings
            self._clear()
            # These were loaded while the earlier workers' batches were used up.
            self._skip = max(settings.in_flight, 1)
            self._is_whole_epoch = False
        if self._skip:
            self._skip -= 1
            self._startup_steps += 1
            self._startup_s += step.wait_s
            return None
        self._steps.append(step)
        self._elapsed_s += step.busy_s + step.wait_s
        # Workers deliver in bursts, so only whole rounds of them show their pace.
        if len(self._steps) % (settings.num_workers or 1) or not self._is_enough():
            return None
        return self._measure_if_precise()

    def end_epoch(self, stop_s: float) -> Measurement | None:
        if not self._steps or not self._has_short_epochs():
            return None
        self._startup_s += stop_s
        if not self._is_whole_epoch:
            self._clear()
            return None
        if self._elapsed_s + self._startup_s < _MIN_WINDOW_S or len(self._steps) < _MIN_STEPS:
            return None
        return self._measure(with_startup=True)

    def _is_enough(self) -> bool:
        assert self._settings is not None
        count = len(self._steps)
        if count < max(_MIN_STEPS, 2 * self._settings.num_workers):
            return False
        if count >= _MAX_STEPS:
            return True
        return self._elapsed_s >= self._next_look_s and not self._has_short_epochs()

    def _has_short_epochs(self) -> bool:
        step_s = self._elapsed_s / len(self._steps)
        return self._epoch_steps is not None and self._epoch_steps * step_s <= _SHORT_EPOCH_S

    def _measure_if_precise(self) -> Measurement | None:
        is_last_look = self._elapsed_s >= _MAX_WINDOW_S or len(self._steps) >= _MAX_STEPS
        if is_last_look or self._noise(self._columns()) <= _PRECISION:
            return self._measure(with_startup=False)
        self._next_look_s = self._elapsed_s + _MIN_WINDOW_S
        return None

    def _columns(self) -> np.ndarray:
        columns = np.array(self._steps).T
        median_s = np.median(columns[0] + columns[1])
        usual = columns[0] <= _OUTLIER * max(median_s, np.percentile(columns[0], 75))
        columns[0, ~usual] = columns[0, usual].mean()
        return columns

    def _noise(self, columns: np.ndarray) -> float:
        assert self._settings is not None
        steps_s = columns[0] + columns[1]
        workers = min(self._settings.num_workers or 1, len(steps_s) // 2)
        rounds_s = steps_s[: len(steps_s) // workers * workers].reshape(-1, workers).mean(1)
        means_s = [chunk.mean() for chunk in np.array_split(rounds_s, min(_CHUNKS, len(rounds_s)))]
        return float(np.std(means_s, ddof=1) / math.sqrt(len(means_s)) / (steps_s.mean() or 1))

    def _measure(self, with_startup: bool) -> Measurement:
        assert self._settings is not None
        columns = self._columns()
        busy_s, wait_s, loading_s, cpu_s = columns.mean(1).tolist()
        startup_s = 0.0
        if with_startup:
            excess_s = max(self._startup_s - self._startup_steps * wait_s, 0)
            startup_s = excess_s / (len(self._steps) + self._startup_steps)
        noise = self._noise(columns)
        median_wait_s = float(np.median(columns[1]))
        self._clear()
        return Measurement(
            self._settings, busy_s, wait_s, loading_s, cpu_s, startup_s, noise, median_wait_s
        )

    def _clear(self) -> None:
        self._steps: list[StepTimes] = []
        self._elapsed_s = 0.0
        self._next_look_s = _MIN_WINDOW_S
        self._startup_steps = 0
        self._startup_s = 0.0
