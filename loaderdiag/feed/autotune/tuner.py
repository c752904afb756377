"""Connecting the policy to a loader's epochs."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torch.utils.data import DataLoader

from loaderdiag.errors import raise_if_from_signal, warn
from loaderdiag.feed.autotune import safety
from loaderdiag.feed.autotune.dataset_watch import DatasetWatch
from loaderdiag.feed.autotune.limits import limits_now
from loaderdiag.feed.autotune.meter import Measurement, Meter, StepTimes
from loaderdiag.feed.autotune.policy import Policy
from loaderdiag.feed.autotune.settings import Settings
from loaderdiag.feed.autotune.stages import StageCache
from loaderdiag.feed.autotune.switching import SwitchingIterator
from loaderdiag.feed.autotune.workers import settings_of, with_settings
from loaderdiag.loaders import facts, lengths, persistence
from loaderdiag.loaders.adapters import LoaderAdapter
from loaderdiag.loaders.adapters.stock import StockAdapter
from loaderdiag.loaders.stages import LoaderPass
from loaderdiag.system import host
from loaderdiag.trace.probed import Batch, Probed

_START, _END, _CPU = map(Batch._fields.index, ("start_ns", "collate_end_ns", "cpu_ns"))
_AUGMENTATIONS = (
    "autotune is changing the loader's workers. The samples and their order stay the same, but "
    "random augmentations will differ from run to run."
)
_DATASET_CHANGES = "the program changes the dataset during an epoch"
# A full look at the dataset may take one part in this many of the time.
_WATCH_RATIO = 300
# Added workers hang if no batch comes for this many times its usual loading time.
_PATIENCE = 50


class Probes(Protocol):
    """What the worker probes have seen."""

    rows: deque[tuple[int, ...]]
    probed: Probed | None


class Autotuner:
    """Tunes one loader, or those that take its place. It holds none of them."""

    policy: Policy

    def __init__(
        self, probes: Probes, on_change: Callable[[Settings], None], pins_pool: bool
    ) -> None:
        self.probes = probes
        # Of the latest batch, or None if the loader is left as it is.
        self.in_force: Settings | None = None
        self.meter = Meter()
        self.has_stopped = False
        self.is_waiting_for_dataset = False
        self._on_change = on_change
        self._pins_pool = pins_pool
        self._own: Settings | None = None
        self._restriction: str | None = None
        self._said: set[str] = set()

    @property
    def wanted(self) -> Settings:
        return self.policy.own if self.has_stopped else self.policy.wanted

    def open(self, adapter: LoaderAdapter, prefetch: bool, stages: StageCache) -> LoaderPass | None:
        """None if the loader is to be iterated as it is."""
        loader = adapter.loader
        reason = safety.why_untouchable(adapter)
        fixed = None if reason else safety.why_fixed_workers(adapter)
        if fixed and (adapter.has_one_iterator() or not loader.num_workers):
            reason = fixed
        if reason:
            self.restrict(f"changes nothing in this loader, because {reason}")
            self.in_force = None
            return None
        if (own := settings_of(loader, prefetch)) != self._own:
            self._own = own
            self.policy = Policy(own)
            self.in_force = None
        switching = None
        start_ns = host.now_ns()
        if fixed:
            self.restrict(f"keeps this loader's workers as they are, because {fixed}")
            clone = with_settings(loader, self.wanted)
            loader_pass = StockAdapter(clone).open(stages(self.wanted))
        else:
            switching = self._switching_iterator(adapter, stages)
            loader_pass = _pass_over(switching, adapter)
        planned = lengths.planned_batches(loader) if adapter.has_fixed_batches() else None
        self.meter.begin_epoch(self.wanted if switching is None else switching.settings, planned)
        loader_pass.iterator = TunedBatches(self, loader, loader_pass, switching, stages, start_ns)
        return loader_pass

    def close(self, loader: Any) -> None:
        if isinstance(loader, DataLoader):
            persistence.stop(loader, self._key)

    def update(self, now: Measurement, loader: DataLoader[Any], can_resize: bool) -> None:
        self.is_waiting_for_dataset = False
        policy = self.policy
        limits = limits_now(loader, self.probes.probed, can_resize, self._pins_pool)
        policy.update(now, limits, host.now_ns() / 1e9)
        adds_first_workers = policy.wanted.num_workers and not now.settings.num_workers
        if adds_first_workers and (reason := safety.why_no_first_workers(loader)):
            self.stop(reason)
        if can_resize and self.wanted != policy.own:
            self._say(_AUGMENTATIONS)

    def note_delivered(self, settings: Settings) -> None:
        self.in_force = settings
        self._on_change(settings)

    def restrict(self, what: str) -> None:
        self._restriction = f"Autotuning {what}."
        self._say(f"autotune {what}.")

    def stop(self, reason: str) -> None:
        if not self.has_stopped:
            self.has_stopped = True
            self.restrict(f"has stopped, and uses your own settings, because {reason}")

    def notes(self) -> list[str]:
        if self.is_waiting_for_dataset and not self.has_stopped:
            return ["Autotuning starts no workers while the dataset's attributes keep changing."]
        notes = [self._restriction] if self._restriction else []
        if self._is_unfinished():
            notes.append("Autotuning was still at its first trial, and needs more steps.")
        return notes

    def kept(self) -> Settings | None:
        """The best settings that were found, unless the loader was not tuned."""
        if self.has_stopped or self.in_force is None or self._is_unfinished():
            return None
        return self.policy.kept

    def _is_unfinished(self) -> bool:
        return not self.has_stopped and self.in_force is not None and not self.policy.has_result

    @property
    def _key(self) -> object:
        return os.getpid(), weakref.ref(self), self._own

    def _switching_iterator(self, adapter: LoaderAdapter, stages: StageCache) -> SwitchingIterator:
        loader = adapter.loader
        if kept := persistence.find(loader, self._key):
            rewound = kept.rewound(loader)
            assert isinstance(rewound, SwitchingIterator)
            return rewound
        switching = SwitchingIterator(loader, self.policy.own, self.wanted, stages, self.stop)
        if adapter.has_one_iterator():
            persistence.keep(loader, switching, self._key, [])
        return switching

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)


def _pass_over(switching: SwitchingIterator, adapter: LoaderAdapter) -> LoaderPass:
    return LoaderPass(
        source=switching,
        iterator=switching,
        path=("ordinary", None),
        is_stable=bool(adapter.loader.num_workers) or facts.stacks_by_default(adapter.loader),
        progress=switching.progress,
        on_finish=[switching.end_epoch],
        latest_path=lambda: switching.path,
    )


class TunedBatches(Iterator[Any]):
    """Times one epoch's batches for the meter, and passes the policy's wishes on."""

    def __init__(
        self,
        tuner: Autotuner,
        loader: DataLoader[Any],
        loader_pass: LoaderPass,
        switching: SwitchingIterator | None,
        stages: StageCache,
        start_ns: int,
    ) -> None:
        self._tuner = tuner
        self._loader = loader
        self._batches = loader_pass.iterator
        self._switching = switching
        self._stages = stages
        self._settings = tuner.wanted
        self._got_ns = 0
        self._opening_ns = host.now_ns() - start_ns
        self._watch: DatasetWatch | None = None
        if loader.num_workers and switching is not None:  # they have just got their copies
            self._guarded(self._start_watch)
        self._next_watch_ns = 0
        self._stop_ns = 0
        loader_pass.on_finish.insert(0, self._before_stop)
        loader_pass.on_finish.append(self._after_stop)

    def __next__(self) -> Any:
        tuner = self._tuner
        switching = self._switching
        ask_ns = host.now_ns()
        if switching is not None and self._got_ns and not tuner.has_stopped:
            self._guarded(self._steer, switching, ask_ns)
        if switching is not None and tuner.has_stopped:
            switching.go_back()
        batch = next(self._batches)
        got_ns = host.now_ns()
        settings = self._settings if switching is None else switching.settings
        if settings != tuner.in_force:
            tuner.note_delivered(settings)
        if not tuner.has_stopped:
            self._guarded(self._measure, settings, ask_ns, got_ns)
        self._got_ns = got_ns
        return batch

    def _guarded(self, work: Callable[..., None], *args: Any) -> None:
        try:
            work(*args)
        except Exception as error:
            raise_if_from_signal(error)
            self._tuner.stop(f"of a fault of its own ({type(error).__name__}: {error})")

    def _start_watch(self) -> None:
        self._watch = DatasetWatch(self._loader)

    def _steer(self, switching: SwitchingIterator, now_ns: int) -> None:
        tuner = self._tuner
        policy = tuner.policy
        if switching.why_not_early:
            tuner.stop(switching.why_not_early)
            return
        # Without workers, the user's loader would see at once what the loop does to the dataset.
        has_workers = switching.settings.num_workers or policy.wanted.num_workers
        is_on_copies = has_workers and not policy.own.num_workers
        watch = self._watch if is_on_copies else None
        if watch is not None and (now_ns >= self._next_watch_ns or watch.saw_assignment()):
            if watch.has_changed():
                tuner.stop(_DATASET_CHANGES)
                return
            self._next_watch_ns = now_ns + _WATCH_RATIO * (host.now_ns() - now_ns)
        switching.wanted = policy.wanted
        switching.keeps_earlier_workers = policy.is_trying

    def _measure(self, settings: Settings, ask_ns: int, got_ns: int) -> None:
        tuner = self._tuner
        if self._watch is None:  # after the first batch, which may open things
            self._start_watch()
        try:
            row = tuner.probes.rows[-1]
        except IndexError:  # the background thread has just taken them
            return
        switching_ns = 0 if self._switching is None else self._switching.switching_ns
        step = StepTimes(
            busy_s=(ask_ns - (self._got_ns or ask_ns)) / 1e9,
            wait_s=(got_ns - ask_ns + self._opening_ns - switching_ns) / 1e9,
            loading_s=(row[_END] - row[_START]) / 1e9,
            loading_cpu_s=row[_CPU] / 1e9,
        )
        self._opening_ns = 0
        if measurement := tuner.meter.add(settings, step):
            self._decide(measurement)

    def _decide(self, measurement: Measurement) -> None:
        switching = self._switching
        if switching is not None:
            switching.patience_s = max(switching.patience_s, _PATIENCE * measurement.loading_s)
            policy = self._tuner.policy
            if not policy.is_trying and self._watch is not None and self._watch.has_changed():
                # New workers would get another dataset than the present ones have.
                self._tuner.is_waiting_for_dataset = True
                if not measurement.settings.num_workers:  # a cache may be full by the next time
                    self._start_watch()
                elif not policy.own.num_workers:
                    self._tuner.stop(_DATASET_CHANGES)
                return
        self._tuner.update(measurement, self._loader, can_resize=switching is not None)
        self._stages.keep_only(self._tuner.policy.kept, self._tuner.wanted)

    def _before_stop(self) -> None:
        self._stop_ns = host.now_ns()

    def _after_stop(self) -> None:
        if self._tuner.has_stopped:
            return
        if measurement := self._tuner.meter.end_epoch((host.now_ns() - self._stop_ns) / 1e9):
            self._guarded(self._decide, measurement)
