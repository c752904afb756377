"""`autotune=True` against a grid: from bad settings, from the best, and after a slowdown."""

import math
import multiprocessing
import time
import timeit
import warnings
from collections import defaultdict
from functools import partial

import numpy as np
from torch.utils.data import DataLoader, Dataset, RandomSampler, default_collate

import loaderdiag
from benchmarks.tuning_workloads import DEVICE, WORKLOADS
from loaderdiag.system import host

_WORKER_COUNTS = (0, 1, 2, 4, 8, 16, 32, 64)
_SETTLING_S = 20
_TIMED_S = 4
_SLOWDOWN_AT_S = 15
_SLOWDOWN = 3
# In the grid, more workers must gain this share to win.
_NOISE = 0.025
_CLOSE = 1.1


class _Slowed(Dataset):
    """Makes loading take several times as long, by a number that workers can see too."""

    def __init__(self, dataset, batch_size):
        self.dataset = dataset
        self.times = multiprocessing.RawValue("i", 1)
        # For items that lie in memory, this is all that loading costs.
        collate = partial(default_collate, [dataset[0]] * batch_size)
        self._collating_s = min(timeit.repeat(collate, number=1)) / batch_size

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        for _ in range(self.times.value - 1):
            self.dataset[index]
            until_s = time.perf_counter() + self._collating_s
            while time.perf_counter() < until_s:
                pass
        return self.dataset[index]


def _step_ends(workload, settings, autotune, slow_at_s):
    """The time at which each step of one endless epoch ends."""
    warnings.filterwarnings("ignore", "This DataLoader will create|loaderdiag: autotune is")
    dataset = _Slowed(workload.dataset, workload.batch_size)
    dataset.times.value = _SLOWDOWN if slow_at_s == 0 else 1
    arguments = workload.settings | settings
    prefetch = arguments.pop("prefetch", False)
    sampler = RandomSampler(dataset, replacement=True, num_samples=10**9)
    bare = DataLoader(dataset, workload.batch_size, sampler=sampler, **arguments)
    start_s = time.monotonic()
    with loaderdiag.wrap(bare, DEVICE, prefetch=prefetch, autotune=autotune) as loader:
        for batch in loader:
            workload.step(batch)
            now_s = time.monotonic() - start_s
            if slow_at_s is not None and now_s > slow_at_s:
                dataset.times.value = _SLOWDOWN
            yield now_s, loader


def _steady_speed(workload, settings, is_slow, seconds):
    """Steps a second, in whole rounds of the workers, once their first batches are used up."""
    workers = max(settings["num_workers"], 1)
    ends_s = []
    for now_s, _ in _step_ends(workload, settings, False, 0 if is_slow else None):
        ends_s.append(now_s)
        timed = len(ends_s) - 1 - 3 * workers
        if timed > 0 and timed % workers == 0 and now_s - ends_s[3 * workers] > seconds:
            break
    return timed / (ends_s[-1] - ends_s[3 * workers])


def _best_of_grid(workload, ways, fewest, is_slow):
    """Counts are doubled for as long as that gains something."""
    best = {"num_workers": fewest}
    best_speed = 0
    for workers in (count for count in _WORKER_COUNTS if count >= fewest):
        if workers > min(2 * max(best["num_workers"], 2), 16 * host.cores()):
            break
        for way in ways:
            settings = way | {"num_workers": workers}
            speed = _steady_speed(workload, settings, is_slow, 0.6)
            if (
                (1 + _NOISE) * best_speed < speed < _CLOSE * best_speed
            ):  # the machine may have drifted since
                best_speed = max(best_speed, _steady_speed(workload, best, is_slow, 0.6))
            if speed > (1 + _NOISE) * best_speed:
                best = settings
                best_speed = speed
    return best


class _Training:
    """One epoch that lasts for `seconds`."""

    def __init__(self, workload, settings, autotune, seconds, slow_at_s=None):
        self._ends_s = [0]
        for now_s, loader in _step_ends(workload, settings, autotune, slow_at_s):
            self._ends_s.append(now_s)
            if now_s > seconds:
                changes = loader.report().to_dict()["config_changes"]
                break
        print(f"  from {settings}: {np.bincount(np.int64(self._ends_s))[:-1]} steps a second")
        for change in changes:
            print(f"    at {self._ends_s[change['step']]:.1f} s: {change['settings']}", flush=True)
        every = (settings, *(change["settings"] for change in changes))
        self.workers = [each["num_workers"] for each in every if "num_workers" in each][-1]

    def speed(self, from_s, until_s=math.inf):
        timed_s = [end_s for end_s in self._ends_s if from_s <= end_s <= until_s]
        return (len(timed_s) - 1) / (timed_s[-1] - timed_s[0])


def _in_words(settings):
    switches = [key for key, value in settings.items() if value is True]
    return ", ".join([str(settings["num_workers"]), *switches])


def _columns(name):
    """The grid's winner is measured afresh beside each training, since the machine drifts."""
    workload = WORKLOADS[name]()
    ways = [{}, {"prefetch": True}, *([{"pin_memory": True}] if DEVICE else [])]
    best = _best_of_grid(workload, ways, 0, is_slow=False)
    yield "the grid's workers", _in_words(best)
    too_many = {"num_workers": 4 * max(best["num_workers"], 1)}
    from_none = _Training(workload, {"num_workers": 0}, True, _SETTLING_S + _TIMED_S)
    untuned = _Training(workload, best, False, _SLOWDOWN_AT_S)
    best_speed = untuned.speed(_SLOWDOWN_AT_S - 2 * _TIMED_S)
    yield "from none, %", 100 * from_none.speed(_SETTLING_S) / best_speed
    from_many = _Training(workload, too_many, True, _SETTLING_S + _TIMED_S)
    yield "from 4 times too many, %", 100 * from_many.speed(_SETTLING_S) / best_speed
    recovered_s = _SLOWDOWN_AT_S + _SETTLING_S
    slowed = _Training(workload, best, True, recovered_s + _TIMED_S, _SLOWDOWN_AT_S)
    yield "from the best, %", 100 * slowed.speed(0, _SLOWDOWN_AT_S) / untuned.speed(0)
    new_best = _best_of_grid(workload, [best], best["num_workers"], is_slow=True)
    new_speed = _steady_speed(workload, new_best, True, _TIMED_S)
    yield "after a slowdown, %", 100 * slowed.speed(recovered_s) / new_speed
    counts = (training.workers for training in (from_none, from_many, slowed))
    yield "autotune's workers", " / ".join(map(str, counts))


def autotune(name, repeats, wanted):
    row = defaultdict(list)
    for _ in range(repeats):
        for column, value in _columns(name):
            row[column].append(value)
            yield {name: row}


_PREFIX = "" if DEVICE else "cpu-"
BENCHMARKS = {f"{_PREFIX}autotune-{name}": partial(autotune, name) for name in WORKLOADS}
