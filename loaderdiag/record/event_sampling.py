"""Which steps get a CUDA event.

An event right after a step costs tens of microseconds. A GPU that lags behind the host hides that,
and needs the event. One that is level with the host, as after `.item()`, hides nothing, and the
host's clock tells as much. So in short steps events are sampled, for as long as each sample finds
the GPU level.
"""

from loaderdiag.system.device_clock import Timestamp

# A prime, so that the samples meet every phase of a common period.
_SAMPLE_EVERY = 13
_LEVEL_BEFORE_SAMPLING = 32
_BACK_OFF = 32
_SHORT_STEP_NS = 20_000_000
# The GPU is level if it reaches an event within this time, and this share of a step.
_LEVEL_NS = 20_000
_LEVEL_SHARE = 0.01
# After a longer wait for a batch, every step gets its event again.
LONG_WAIT_NS = 1_000_000
# The scheduler and the GIL cause such waits in any loop. They may go without events, up to this
# share of the run.
_BRIEF_WAIT_NS = 10_000_000
_MISSED_SHARE = 0.01


class EventSampling:
    """`every` is 1 until the events so far say that more would be safe."""

    def __init__(self) -> None:
        self.every = 1
        # The timestamps that have had an event since the last update.
        self.samples: list[Timestamp] = []
        self._level_in_a_row = 0
        self._level_needed = _LEVEL_BEFORE_SAMPLING
        self._elapsed_ns = 0
        self._missed_ns = 0

    def update(self, elapsed_ns: int, steps: int) -> None:
        """Call it when the clock has been read, with what has passed since the last time."""
        self._elapsed_ns += elapsed_ns
        step_ns = elapsed_ns / max(steps, 1)
        samples = self.samples
        self.samples = []
        tolerance_ns = _LEVEL_NS + _LEVEL_SHARE * step_ns
        for sample in samples:
            lag_ns = sample.device_ns - sample.recorded_ns
            is_level = sample.event is None and lag_ns <= tolerance_ns
            self._level_in_a_row = self._level_in_a_row + 1 if is_level else 0
        is_safe = self._level_in_a_row >= self._level_needed and step_ns < _SHORT_STEP_NS
        self.every = _SAMPLE_EVERY if is_safe else 1

    def reset(self, missed_ns: int = 0) -> None:
        """A long wait that had no event may recur, and must not be missed each time."""
        self._missed_ns += missed_ns
        are_many = self._missed_ns > _MISSED_SHARE * self._elapsed_ns
        if missed_ns > _BRIEF_WAIT_NS or (missed_ns and are_many):
            self._level_needed *= _BACK_OFF
        self.every = 1
        self.samples = []
        self._level_in_a_row = 0
