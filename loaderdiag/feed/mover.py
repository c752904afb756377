"""What a feed needs from a device, and the version of it that has no streams."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from loaderdiag.errors import warn
from loaderdiag.feed.config import FeedConfig, Transform
from loaderdiag.feed.shared_pool.pool import FallbackBatch, SlotLease
from loaderdiag.loaders.batch import leaves as batches
from loaderdiag.loaders.batch.tree import BatchTree
from loaderdiag.system.device_clock import Interval, Timestamp


class CapturingError(RuntimeError):
    """A batch cannot be copied while its stream is captured into a CUDA graph."""


class PendingBatch:
    """One batch on its way to the loop."""

    # Each host-to-device copy. None if they were not timed.
    copies: Sequence[Interval] | None = None
    nbytes = 0
    transform_call: Interval | None = None
    # Host instants. While `deliver` waited for the offload thread to finish this batch:
    offload_wait: tuple[int, int] | None = None
    # From when that thread began the batch until the GPU had finished it:
    offload_work: tuple[int, int] | None = None
    # Why it did not come through the pool, although the loader has one.
    fallback_reason: str | None = None
    # Whether it holds something that the source could change by making its next batch.
    blocks_lookahead = False

    def __init__(self, batch: Any = None) -> None:
        self._batch = batch

    def deliver(self) -> Any:
        batch = self._batch
        self._batch = None
        return batch

    def transform(self, transform: Transform, now: Callable[[], Timestamp] = Timestamp) -> None:
        start = now()
        self._batch = transform(self._batch)
        self.transform_call = start, now()


class Mover:
    """Moves each batch at once, or leaves it where it is if there is no device."""

    def __init__(self, device: torch.device | None, config: FeedConfig, pinned: bool) -> None:
        self._device = device
        self._config = config
        # Whether tensors that leave the pool for the host are pinned.
        self._pinned = pinned
        self._fields_checked = not config.keep_on_host

    def send(self, item: Any, is_stable: bool, is_timed: bool) -> PendingBatch:
        """`item` is a batch, or what a worker of the pool has sent for one."""
        batch = item
        fallback_reason = None
        if isinstance(item, FallbackBatch):
            batch = item.batch
            fallback_reason = item.reason
        elif isinstance(item, SlotLease):
            item.open()
            pins = self._pinned or item.loader_pins
            batch = item.to_host_as_torch_pins() if pins else item.to_host(pinned=False)
        self._check_fields(batch)
        if self._device is not None:
            is_ours = batch is not item  # just unpickled, so nobody else holds it
            batch = _move_now(batch, self._device, self._config.keep_on_host, is_ours)
        pending = PendingBatch(batch)
        pending.fallback_reason = fallback_reason
        if self._config.transform is not None:
            pending.transform(self._config.transform)
        return pending

    def make_room(self) -> None:
        """Wait, if that is needed before the source may make another batch."""

    def settle(self) -> None:
        """Wait until no copy reads host memory."""

    def _check_fields(self, batch: Any) -> None:
        if self._fields_checked:
            return
        self._fields_checked = True
        kept = self._config.keep_on_host
        unknown = [key for key in kept if not BatchTree(batch, frozenset([key])).skipped]
        if unknown:
            warn(f"keep_on_host names {sorted(unknown, key=str)}, which the first batch lacks.")


def _move_now(batch: Any, device: torch.device, kept: batches.Fields, is_ours: bool) -> Any:
    def is_elsewhere(leaf: Any) -> bool:
        if isinstance(leaf, torch.Tensor):
            return leaf.device != device
        return batches.moves_itself(leaf)

    if device.type == "cpu" and (batches.flatten(batch) or batches.is_on_host(batch)):
        return batch
    tree = BatchTree(batch, kept)
    if not any(map(is_elsewhere, tree.leaves)):
        return batch
    in_place = is_ours and not kept  # a field that stays may hold a container that also moves
    return tree.move(lambda leaf: batches.move_leaf(leaf, device, in_place), in_place=in_place)
