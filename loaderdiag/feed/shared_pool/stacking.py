"""Where a worker builds the tensors that it collates."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from loaderdiag.feed.shared_pool.slot import PoolUnavailable, Slot
from loaderdiag.loaders import collation
from loaderdiag.loaders.batch import leaves as batches


class _Destination(threading.local):
    """Set for one call on one thread, during which none of the user's code runs.

    So no other thread sees the slot, and no process is forked that would. The user's own calls of
    `default_collate` get the heap, because they may keep a tensor for longer than a slot is ours.
    """

    slot: Slot | None = None
    # Whether the result goes straight to the loop, in the slot or else as torch sends it.
    is_final = False


_destination = _Destination()


@contextmanager
def building_in(slot: Slot | None) -> Iterator[None]:
    _destination.slot = slot
    _destination.is_final = True
    try:
        yield
    finally:
        _destination.slot = None
        _destination.is_final = False


def allocate(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An output tensor: in this thread's slot if it has one with room, or else on the heap."""
    tensor = _in_slot(shape, dtype)
    return torch.empty(shape, dtype=dtype, device="cpu") if tensor is None else tensor


def stack(samples: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """None leaves it to torch."""
    if (
        type(samples) not in (list, tuple)
        or not collation.stacks_without_user_code(samples)
        or not batches.is_plain(samples[0])
        or not all(issubclass(cls, torch.Tensor) for cls in set(map(type, samples)))
    ):
        _destination.slot = None  # the user's code may run now, and collate something of its own
        return None
    shape = len(samples), *samples[0].shape
    make = _in_slot if _destination.is_final else allocate
    out = make(shape, samples[0].dtype)
    return None if out is None else torch.stack(list(samples), out=out)


def _in_slot(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor | None:
    if _destination.slot is None:
        return None
    try:
        return _destination.slot.allocate(shape, dtype)
    except PoolUnavailable:  # raised again when the batch is written
        _destination.slot = None
        return None
