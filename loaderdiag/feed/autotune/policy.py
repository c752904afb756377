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
# A trial that may yet win gets up to this many measurements.
_MAX_LOOKS = 4
# A difference of this share of a step is not put down to noise.
_MAX_MARGIN = 0.2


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
        if self._baseline is None or not self.is_trying:
            self._forget_losses_if_changed(now)
            self._go_on_from(now, limits, now_s)
            return
        self._looks.append(now)
        # After a fork the loop is slow for a while, since it copies each page that it writes to.
        trial = mean_of(self._looks[1:] if len(self._looks) > 2 else self._looks)
        if _is_better(trial, self._baseline):
            self._has_ended_trial = True
            self._bar(self.kept, now_s)
            self.kept = trial.settings
            self._set_reference(trial)
            self._go_on_from(trial, limits, now_s)
        elif len(self._looks) >= _MAX_LOOKS or not _may_yet_win(trial, self._baseline):
            self._has_ended_trial = True
            self.undo(now_s)

    def undo(self, now_s: float) -> None:
        self._bar(self.wanted, now_s)
        self.wanted = self.kept

    def _go_on_from(self, now: Measurement, limits: Limits, now_s: float) -> None:
        """`now` is of the settings that are kept."""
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

    def _forget_losses_if_changed(self, now: Measurement) -> None:
        """Two measurements must agree, or a noisy machine would have every trial repeated."""
        seems_changed = self._reference is not None and _has_changed(now, self._reference)
        if self._reference is None or (seems_changed and self._seemed_changed):
            self._barred_until_s.clear()
            self._losses.clear()
            self._set_reference(now)
        else:
            self._seemed_changed = seems_changed

    def _set_reference(self, now: Measurement) -> None:
        self._reference = now
        self._seemed_changed = False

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
    margin = min(math.hypot(trial.noise, baseline.noise), _MAX_MARGIN)
    if saved := _share_no_longer_waited(trial, baseline):
        margin = min(margin, saved / 2)  # the noise may have been in those very waits
    return trial.step_s < baseline.step_s * (1 - max(margin, NOTABLE / 2))


def _may_yet_win(trial: Measurement, baseline: Measurement) -> bool:
    slack = _MAX_MARGIN if _share_no_longer_waited(trial, baseline) else trial.noise
    return trial.step_s < baseline.step_s * (1 + slack)


def _share_no_longer_waited(trial: Measurement, baseline: Measurement) -> float:
    """Of the baseline's step. 0 unless the waits were notable and most of them have gone."""
    saved_s = baseline.lost_s - trial.lost_s
    is_clear = saved_s > max(baseline.lost_s / 2, NOTABLE * baseline.step_s)
    return saved_s / baseline.step_s if is_clear else 0


def _has_changed(now: Measurement, before: Measurement) -> bool:
    floor_s = NOTABLE * before.step_s  # what is tiny may vary as it likes
    pairs = (now.loading_s, before.loading_s), (now.busy_s, before.busy_s)
    return any(max(pair) > _CHANGED * min(pair) + floor_s for pair in pairs)
