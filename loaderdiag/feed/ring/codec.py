"""A batch as tensors in a slot, plus a pickle of everything around them.

The DataLoader's queue would have pickled the batch too, so any structure arrives as it would have.
"""

import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch

from loaderdiag.device import batch as batches
from loaderdiag.device.layout import Layout
from loaderdiag.feed.ring.slot import NotForRing, Slot

_TENSOR_OR_STORAGE = (torch.Tensor, torch.UntypedStorage, torch.TypedStorage)


class Manifest(NamedTuple):
    to_device: list[Layout]
    to_host: list[Layout]
    # Where the pickle lies. A flat batch needs none, only its form.
    structure: slice | None
    has_self_movers: bool = False
    form: batches.Form = None


def encode(batch: Any, slot: Slot, keep_on_host: batches.Fields | None) -> Manifest:
    """Write `batch` into `slot`. With `keep_on_host=None`, all of it is bound for the host."""
    if not keep_on_host and (flat := batches.flatten(batch)):
        layouts = [slot.place(tensor) for tensor in flat[0]]
        to_device, to_host = ([], layouts) if keep_on_host is None else (layouts, [])
        return Manifest(to_device, to_host, None, form=flat[1])
    stream = io.BytesIO()
    pickler = _Pickler(stream, slot)
    if keep_on_host is not None:
        batch = batches.replace(batch, pickler.book_for_device, keep_on_host)
    pickler.dump(batch)
    return Manifest(*pickler.layouts, slot.write(stream.getbuffer()), pickler.has_self_movers)


def decode(structure: memoryview, on_device: list[Any], on_host: list[Any]) -> Any:
    return _Unpickler(structure, (on_device, on_host)).load()


class _Pickler(ForkingPickler):
    def __init__(self, stream: io.BytesIO, slot: Slot) -> None:
        super().__init__(stream)
        self.layouts: tuple[list[Layout], list[Layout]] = ([], [])
        self.has_self_movers = False
        self._slot = slot
        # Both hold their tensors, so that no id is reused meanwhile.
        self._aliases: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._placed: dict[int, tuple[torch.Tensor, int, int]] = {}

    def book_for_device(self, leaf: Any) -> Any:
        if not batches.is_plain(leaf):
            self.has_self_movers |= batches.moves_itself(leaf)
            return leaf
        if id(leaf) not in self._aliases:
            # An alias, because a field that stays on the host may be the very same tensor.
            alias = leaf.as_subclass(type(leaf))
            vars(alias).update(vars(leaf))
            self._aliases[id(leaf)] = leaf, alias
            self._place(alias, group=0)
        return self._aliases[id(leaf)][1]

    def persistent_id(self, obj: Any) -> Any:
        if not isinstance(obj, _TENSOR_OR_STORAGE):
            return None
        if id(obj) not in self._placed:
            if not batches.is_plain(obj):
                raise NotForRing("the batch holds a tensor that is not dense data on the host")
            self._place(obj, group=1)
        tensor, group, index = self._placed[id(obj)]
        return group, index, type(tensor), batches.subclass_attributes(tensor)

    def _place(self, tensor: Any, group: int) -> None:
        self._placed[id(tensor)] = tensor, group, len(self.layouts[group])
        self.layouts[group].append(self._slot.place(batches.undress(tensor)))


class _Unpickler(pickle.Unpickler):
    def __init__(self, structure: memoryview, groups: tuple[list[Any], list[Any]]) -> None:
        super().__init__(io.BytesIO(structure))
        self._groups = groups

    def persistent_load(self, pid: Any) -> Any:
        group, index, cls, attributes = pid
        tensors = self._groups[group]
        if type(tensors[index]) is not cls:
            tensors[index] = batches.dress(tensors[index], cls, attributes)
        return tensors[index]
