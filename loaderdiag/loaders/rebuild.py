"""A DataLoader like the user's, with other settings."""

import copy
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from loaderdiag.loaders import facts


def why_not_rebuildable(loader: Any) -> str | None:
    """The reason that trying out copies of `loader` is impossible, or would use it up."""
    if isinstance(loader, Iterator):
        return "it is a one-shot iterator"
    if not isinstance(loader, DataLoader):
        return f"it is a {type(loader).__name__}, not a DataLoader"
    if not facts.is_stock(loader) or not facts.can_be_probed(loader):
        return f"{type(loader).__name__} iterates in its own way"
    samplers = loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
    if any(isinstance(sampler, Iterator) for sampler in samplers):
        return "its sampler is a one-shot iterator, which would be used up"
    parts = loader.dataset, *getattr(loader.dataset, "__dict__", {}).values()
    if is_stream(loader) and not loader.num_workers and any(isinstance(p, Iterator) for p in parts):
        return "its dataset reads from a one-shot iterator, which would be used up"
    return None


def is_stream(loader: DataLoader[Any]) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def with_arguments(loader: DataLoader[Any], **arguments: Any) -> DataLoader[Any]:
    """Of the same class. It shares the dataset, the sampler and the generator."""
    clone = copy.copy(loader)
    vars(clone).update(arguments, _iterator=None)
    if not clone.num_workers:
        clone.timeout = 0
    return clone


def index_sampler(loader: DataLoader[Any]) -> str:
    """The name of the attribute that yields one entry for each batch."""
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


def detached(dataset: Any) -> Any:
    """A shallow copy, so that a file which it opens on first use is not open in the original.

    Workers that were forked later would share that file's position.
    """
    dataset = copy.copy(dataset)
    if isinstance(dataset, Subset):
        dataset.dataset = detached(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        dataset.datasets = list(map(detached, dataset.datasets))
    return dataset


def terminate_workers(iterator: Any) -> None:
    """torch would wait five seconds for each one that hangs."""
    for worker in getattr(iterator, "_workers", ()):
        worker.terminate()


class _AfterUsers:
    """A `worker_init_fn` that calls the user's first."""

    def __init__(self, users: Callable[[int], None] | None) -> None:
        self._users = users

    def __call__(self, worker: int) -> None:
        if self._users is not None:
            self._users(worker)


class OneThread(_AfterUsers):
    def __call__(self, worker: int) -> None:
        from threadpoolctl import threadpool_limits

        super().__call__(worker)
        threadpool_limits(1)
        torch.set_num_threads(1)
        if cv2 := sys.modules.get("cv2"):
            cv2.setNumThreads(0)


class SameSeed(_AfterUsers):
    """Random augmentation would hide that two workers read the same items."""

    def __call__(self, worker: int) -> None:
        super().__call__(worker)
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
