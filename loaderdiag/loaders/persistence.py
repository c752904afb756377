"""Keeping a copy's persistent workers for as long as the bare loader would have kept its own.

A program may wrap one loader anew in each epoch. Workers that restarted with each wrapper would
draw new seeds, which the bare loader's do not.
"""

import os
from typing import Any, NamedTuple

from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from loaderdiag.loaders import shadow


class Kept(NamedTuple):
    pid: int
    purpose: object
    clone: DataLoader[Any]
    # Whatever else the workers need.
    extra: Any


_by_loader: Any = WeakIdKeyDictionary()


class Keeper:
    """One wrapper's access. Wrappers with an equal `purpose` share the workers.

    A wrapper that is not `lasting` serves one epoch, and so cannot keep them by itself.
    """

    def __init__(self, loader: DataLoader[Any], purpose: object, lasting: bool) -> None:
        self._loader, self._purpose = loader, purpose
        self._table = _by_loader
        hooks = loader.collate_fn, loader.worker_init_fn
        if lasting and any(
            hasattr(h, "__self__") or getattr(h, "__closure__", None) for h in hooks
        ):
            # A method or closure may lead back to the loader, which could then never be collected.
            self._table = WeakIdKeyDictionary()

    def find(self) -> Kept | None:
        kept: Kept | None = self._table.get(self._loader)
        return kept if kept and (kept.pid, kept.purpose) == (os.getpid(), self._purpose) else None

    def keep(self, clone: DataLoader[Any], extra: Any) -> None:
        self._table[self._loader] = Kept(os.getpid(), self._purpose, clone, extra)

    def stop(self) -> None:
        if kept := self.find():
            del self._table[self._loader]
            shadow.stop_workers(kept.clone._iterator)
