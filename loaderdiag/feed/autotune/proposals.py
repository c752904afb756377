"""Which settings are worth a trial, given a measurement. A trial costs time, so few are."""

import math
from collections.abc import Iterator

from loaderdiag.feed.autotune.meter import Measurement
from loaderdiag.feed.autotune.settings import Limits, Settings

# A smaller share of a step is not worth a trial.
NOTABLE = 0.03
_MAX_WORKERS = 64
_MAX_WORKERS_A_CORE = 16
_MAX_PREFETCH_FACTOR = 8
# Batches take uneven times, so workers that only just keep up on average do not.
_HEADROOM = 1.25
# Workers or cores that are in use for this share of the time are the limit.
_SATURATED = 0.75
# Through the pool, a worker does little but load. One that is the limit is busier than this.
_SATURATED_IN_POOL = 0.9
# Taking a batch that is ready costs the loop less than this share of a step.
_TAKING_SHARE = 0.1
# Workers are given back if this share of them would do.
_SURPLUS = 0.6
_PAGEABLE_BYTES_A_S = 10e9


def proposals(now: Measurement, own: Settings, limits: Limits) -> Iterator[Settings]:
    """The most promising first. `own` are the user's settings."""
    settings = now.settings
    is_stalled = now.lost_s > NOTABLE * now.step_s
    if settings.num_workers:
        yield from _with_workers(now, own, limits, is_stalled)
    elif is_stalled:
        yield from _first_workers(now, limits)
    copy_s = limits.batch_bytes / _PAGEABLE_BYTES_A_S
    is_pinned = settings.prefetch and limits.pins_pool
    if limits.can_pin and not is_pinned and settings.num_workers and copy_s > NOTABLE * now.step_s:
        yield settings._replace(pin_memory=True)


def _first_workers(now: Measurement, limits: Limits) -> Iterator[Settings]:
    pooled = now.settings._replace(prefetch=True)
    wanted = _that_fit(pooled._replace(num_workers=needed_workers(now, limits)), now, limits)
    yield wanted
    yield wanted._replace(prefetch=now.settings.prefetch)
    yield wanted._replace(num_workers=math.ceil(wanted.num_workers / 3))


def _with_workers(
    now: Measurement, own: Settings, limits: Limits, is_stalled: bool
) -> Iterator[Settings]:
    settings = now.settings
    workers = settings.num_workers
    needed = needed_workers(now, limits)
    load = now.loading_s / workers / now.steady_s
    are_busy = load > _SATURATED
    has_late_batches = now.wait_s - now.median_wait_s > NOTABLE * now.step_s
    # A brief wait that is alike in every step may be just the cost of taking a batch.
    only_takes = now.wait_s < _TAKING_SHARE * now.step_s and not has_late_batches
    keep_up = settings.prefetch and load < _SATURATED_IN_POOL and only_takes
    waits = now.steady_s - now.busy_s > NOTABLE * now.step_s
    if needed <= _SURPLUS * workers:
        # Idle workers answer torch's transfer sooner, which would hide that they are too many.
        yield settings._replace(num_workers=needed, prefetch=settings.prefetch or is_stalled)
        yield settings._replace(num_workers=needed)
        yield settings._replace(num_workers=min(2 * needed, math.ceil(_SURPLUS * workers)))
    if not is_stalled:
        return
    if waits and are_busy and not keep_up and not _has_saturated_cores(now, limits):
        for count in (max(needed, workers + 1), workers + math.ceil(workers / 3)):
            yield _that_fit(settings._replace(num_workers=count), now, limits)
    yield settings._replace(prefetch=True)
    if has_late_batches and not are_busy and settings.prefetch_factor < _MAX_PREFETCH_FACTOR:
        yield settings._replace(prefetch_factor=2 * settings.prefetch_factor)
    if workers > 1 and now.startup_s > 2 * NOTABLE * now.step_s:
        yield settings._replace(num_workers=workers - math.ceil(workers / 4))
    if not own.num_workers and now.busy_s + now.loading_s < now.step_s:
        yield own


def needed_workers(now: Measurement, limits: Limits) -> int:
    """How many would keep up with the loop, or else use all the cores."""
    loading_s = now.loading_s
    cpu_s = max(min(now.loading_cpu_s, loading_s), 1e-9)
    if now.settings.num_workers > limits.cores and _has_saturated_cores(now, limits):
        loading_s = cpu_s  # the rest was a wait for a core
    to_keep_up = math.ceil(_HEADROOM * loading_s / max(now.busy_s, 1e-9))
    to_use_cores = round(limits.cores * loading_s / cpu_s)
    return max(min(to_keep_up, to_use_cores, _most_workers(limits)), 1)


def _has_saturated_cores(now: Measurement, limits: Limits) -> bool:
    if now.settings.num_workers < limits.cores:
        return False
    return now.loading_cpu_s / now.steady_s > _SATURATED * limits.cores


def _most_workers(limits: Limits) -> int:
    return max(min(math.ceil(_MAX_WORKERS_A_CORE * limits.cores), _MAX_WORKERS), int(limits.cores))


def _that_fit(wanted: Settings, now: Measurement, limits: Limits) -> Settings:
    """With as many of the additional workers as there is room for."""
    counts = range(min(wanted.num_workers, _most_workers(limits)), now.settings.num_workers, -1)
    choices = (wanted._replace(num_workers=count) for count in counts)
    return next((each for each in choices if limits.allows(each, now.settings)), now.settings)
