"""Keeping a copy's persistent workers where the bare loader would have kept its own.

That is `loader._iterator`. They then last as long as the loader, however often it is wrapped anew,
and stop when a program clears that attribute to have new ones, as Lightning and MMEngine do.
"""

import os
from typing import Any

from torch.utils.data import DataLoader

from loaderdiag.loaders import shadow


class Kept:
    """Stands in for the iterator that holds the workers. `extra` is whatever else they need."""

    def __init__(self, clone: DataLoader[Any], purpose: object, extra: Any) -> None:
        self.clone, self.extra, self.key = clone, extra, (os.getpid(), purpose)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.clone._iterator, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def _reset(self, loader: DataLoader[Any]) -> None:
        """torch calls this for a loop over the bare loader, which cannot use our workers."""
        loader._iterator = loader._get_iterator()


class Keeper:
    """One wrapper's access. Wrappers with an equal `purpose` share the workers."""

    def __init__(self, loader: DataLoader[Any], purpose: object) -> None:
        self._loader, self._purpose = loader, purpose

    def find(self) -> Kept | None:
        held = vars(self._loader).get("_iterator")
        return held if isinstance(held, Kept) and held.key == (os.getpid(), self._purpose) else None

    def has_its_own(self) -> bool:
        """Whether persistent workers were started by a loop over the bare loader."""
        return not isinstance(vars(self._loader).get("_iterator"), Kept | None)

    def keep(self, clone: DataLoader[Any], extra: Any) -> None:
        vars(self._loader)["_iterator"] = Kept(clone, self._purpose, extra)

    def stop(self) -> None:
        if kept := self.find():
            self._loader._iterator = None
            shadow.stop_workers(kept.clone._iterator)
