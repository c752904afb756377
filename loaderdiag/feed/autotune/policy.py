"""Trying settings, and keeping or undoing them. It knows only measurements and the time."""

import math
from collections import Counter

from loaderdiag.feed.autotune.meter import Measurement, mean_of
from loaderdiag.feed.autotune.proposals import NOTABLE, proposals
from loaderdiag.feed.autotune.settings import Limits, Settings

# Fewer workers may be slower by this share.
_TOLERANCE = 0.01
# Settings that lost are not tried again for this long, and for longer each time.
_RETRY_S = 90
_BACKOFF = 4
# The job has changed when the loading or the step takes this many times as long, or as short.
_CHANGED = 1.5
# A trial that is promising gets up to this many measurements.
_MAX_LOOKS = 4


class Policy:
    """Says after each measurement which settings to load with."""

    def __init__(self, own: Settings) -> None:
        self.own = own
        # The best that are known, and those to use now. They differ during a trial.
        self.kept = own
        self.wanted = own
        self._baseline: Measurement | None = None
        # What the job was like when the settings in `_barred_until_s` lost.
        self._reference: Measurement | None = None
        self._barred_until_s: dict[Settings, float] = {}
        self._losses: Counter[Settings] = Counter()
        self._has_ended_trial = False
        # The measurements of the present trial.
        self._looks: list[Measurement] = []
        self._seemed_changed = False

    @property
    def is_trying(self) -> bool:
        return self.wanted != self.kept

    @property
    def has_result(self) -> bool:
        """Whether a trial has ended, or a measurement has shown that none is needed."""
        is_content = self._baseline is not None and not self.is_trying
        return self.kept != self.own or self._has_ended_trial or is_content

    def update(self, now: Measurement, limits: Limits, now_s: float) -> None:
        if now.settings != self.wanted:  # the change is still under way
            return
        if self._baseline is not None and self.is_trying:
            self._looks.append(now)
            mean = mean_of(self._looks)
            if not (_is_better(now, self._baseline) or _is_better(mean, self._baseline)):
                if len(self._looks) >= _MAX_LOOKS or not _is_promising(mean, self._baseline):
                    self.undo(now_s)
                    self._has_ended_trial = True
                return
            self._has_ended_trial = True
            self._bar(self.kept, now_s)
            self.kept = now.settings
            self._reference = now = mean
        else:
            self._forget_losses_if_changed(now)
        self._baseline = now
        self._looks = []
        if self._is_short_of_memory(limits):
            self._bar(self.kept, now_s)
            fewer = max(self.kept.num_workers // 2, self.own.num_workers)
            self.kept = self.wanted = self.kept._replace(num_workers=fewer) if fewer else self.own
            return
        untried = (
            each
            for each in proposals(now, self.own, limits)
            if each != self.kept and self._barred_until_s.get(each, 0) <= now_s
        )
        self.wanted = next((each for each in untried if limits.allows(each, self.kept)), self.kept)

    def undo(self, now_s: float) -> None:
        self._bar(self.wanted, now_s)
        self.wanted = self.kept

    def _forget_losses_if_changed(self, now: Measurement) -> None:
        """Two measurements must agree, or a noisy machine would have every trial repeated."""
        seems_changed = self._reference is not None and _has_changed(now, self._reference)
        if self._reference is None or (seems_changed and self._seemed_changed):
            self._barred_until_s.clear()
            self._losses.clear()
            self._reference = now
            seems_changed = False
        self._seemed_changed = seems_changed

    def _bar(self, settings: Settings, now_s: float) -> None:
        """With the counts next to theirs, or noise in the prediction would get round it."""
        until_s = now_s + _RETRY_S * _BACKOFF ** self._losses[settings]
        self._losses[settings] += 1
        near = settings.num_workers // 8
        for count in range(settings.num_workers - near, settings.num_workers + near + 1):
            self._barred_until_s[settings._replace(num_workers=count)] = until_s

    def _is_short_of_memory(self, limits: Limits) -> bool:
        """A forked worker grows as it touches the dataset's objects."""
        has_added = self.kept.num_workers > self.own.num_workers
        return has_added and limits.memory_bytes < limits.worker_bytes


def _is_better(trial: Measurement, baseline: Measurement) -> bool:
    if trial.settings.num_workers < baseline.settings.num_workers:
        # Fewer workers can cost only by waits, whereas the step's own time may drift.
        slack_s = _TOLERANCE * baseline.step_s
        return (
            trial.step_s <= baseline.step_s + slack_s or trial.lost_s <= baseline.lost_s + slack_s
        )
    noise = 0 if _has_cut_waits(trial, baseline) else math.hypot(trial.noise, baseline.noise)
    margin = min(max(NOTABLE / 2, noise), 0.2)
    return trial.step_s < baseline.step_s * (1 - margin)


def _is_promising(trial: Measurement, baseline: Measurement) -> bool:
    """Noise may hide a gain. So may a fork, after which the loop copies each page it writes to."""
    is_within_noise = trial.step_s < baseline.step_s * (1 + trial.noise)
    return is_within_noise or _has_cut_waits(trial, baseline)


def _has_cut_waits(trial: Measurement, baseline: Measurement) -> bool:
    """That is no luck, however noisy the steps are."""
    saved_s = baseline.lost_s - trial.lost_s
    return saved_s > max(baseline.lost_s / 2, NOTABLE * baseline.step_s)


def _has_changed(now: Measurement, before: Measurement) -> bool:
    floor_s = NOTABLE * before.step_s  # what is tiny may vary as it likes
    pairs = (now.loading_s, before.loading_s), (now.busy_s, before.busy_s)
    return any(max(pair) > _CHANGED * min(pair) + floor_s for pair in pairs)
