"""What a worker that autotuning has added does before it loads."""

import multiprocessing
import random
import signal
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from loaderdiag.feed.autotune import variables
from loaderdiag.loaders import facts, rebuild
from loaderdiag.loaders.dependencies import Dependencies
from loaderdiag.system import descriptors, ranks
from loaderdiag.system.descriptors import Descriptor

# A terminal or a scheduler sends these to all of a job's processes. torch itself takes SIGTERM.
_JOB_SIGNALS = ("SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


class _Modes(NamedTuple):
    """Those settings of torch's that change what a dataset computes."""

    default_dtype: torch.dtype
    autocasts: bool
    autocast_dtype: torch.dtype

    @classmethod
    def now(cls) -> "_Modes":
        autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        return cls(torch.get_default_dtype(), *autocast)

    def apply(self) -> None:
        torch.set_default_dtype(self.default_dtype)
        torch.set_autocast_enabled("cpu", self.autocasts)
        torch.set_autocast_dtype("cpu", self.autocast_dtype)


class Inheritance(NamedTuple):
    """What the bare loader's workers get from the main process when they are forked."""

    descriptors: frozenset[Descriptor]
    modes: _Modes

    @classmethod
    def now(cls) -> "Inheritance":
        return cls(descriptors.open_now(), _Modes.now())


class AddedWorkerInit(rebuild.ChainedWorkerInit):
    """Keeps a worker apart from the earlier ones and the main process, and says when it is up."""

    def __init__(
        self, loader: DataLoader[Any], workers: int, inherited: Inheritance | None
    ) -> None:
        """`loader` has the user's own settings. If those have no workers, `inherited` is None."""
        super().__init__(loader.worker_init_fn)
        self.started = multiprocessing.RawArray("b", workers)
        self._collate_fn = loader.collate_fn
        forks = facts.start_method(loader) == "fork"
        shared = None if inherited is None else inherited.descriptors
        self._descriptors = descriptors.to_detach(shared) if forks else []
        self._modes: _Modes | None = _Modes.now()
        if inherited is not None:
            self._modes = inherited.modes if forks else None
        self._variables = {} if forks or loader.num_workers else variables.summaries(loader)
        self._rank = ranks.current().rank

    def __call__(self, worker: int) -> None:
        try:
            _drop_signal_handlers()
            descriptors.detach(self._descriptors)
            if self._modes is not None:
                self._modes.apply()
            variables.require_same(self._variables)
            super().__call__(worker)
            _reseed(self._rank, self._collate_fn)
        finally:  # torch reports an error with the first batch
            self.started[worker] = 1


def _drop_signal_handlers() -> None:
    """One that saves a checkpoint would save the model as it was at the fork."""
    signal.set_wakeup_fd(-1)
    for number in signal.Signals:
        handler = signal.getsignal(number) if number.name in _JOB_SIGNALS else None
        if callable(handler) and handler is not signal.default_int_handler:
            # Not SIG_IGN, which the programs that a dataset starts would inherit.
            signal.signal(number, lambda *_: None)


def _reseed(rank: int, collate_fn: Any) -> None:
    """A `worker_init_fn` may seed with constants, and a dataset's generator is a mere copy."""
    info: Any = get_worker_info()
    seeds = random.Random(f"{info.seed} {rank}")
    held = Dependencies(info.dataset, collate_fn).parts
    np.random.seed(seeds.getrandbits(32))
    random.seed(seeds.getrandbits(63))
    torch.default_generator.manual_seed(seeds.getrandbits(63))
    for part in held:
        cls = type(part)
        if issubclass(cls, torch.Generator):
            part.manual_seed(seeds.getrandbits(63))
        elif issubclass(cls, random.Random | np.random.RandomState):
            part.seed(seeds.getrandbits(32))
        elif issubclass(cls, np.random.Generator):
            part.bit_generator.state = type(part.bit_generator)(seeds.getrandbits(63)).state
