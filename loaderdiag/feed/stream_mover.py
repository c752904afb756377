"""Moving batches to a GPU on its copy stream."""

import datetime
import enum
import gc
import numbers
import os
import pathlib
from collections import deque
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from loaderdiag.feed.config import FeedConfig
from loaderdiag.feed.mover import CapturingError, Mover, PendingBatch
from loaderdiag.feed.pending_copy_mode import PendingCopyMode
from loaderdiag.feed.shared_pool.pool import REFUSED, FallbackBatch, SlotLease
from loaderdiag.feed.transfer import Transfer
from loaderdiag.loaders.batch import leaves as batches
from loaderdiag.loaders.batch import sharing
from loaderdiag.loaders.batch.tree import BatchTree
from loaderdiag.system.cuda import Gpu
from loaderdiag.system.device_clock import Event, Stream

# Pinned memory that unfinished copies may hold before a host that runs far ahead is slowed.
_UNFINISHED_BYTES = 256 << 20
_IMMUTABLE = (
    *(type(None), str, bytes, numbers.Number, np.generic, range, slice, frozenset, tuple),
    *(enum.Enum, pathlib.PurePath, datetime.date, torch.dtype, torch.Size),
)


class _Unfinished(NamedTuple):
    """A batch whose copies may still be running."""

    ready: Event
    nbytes: int
    lease: SlotLease | None
    reads_source: bool


class StreamMover(Mover):
    """Starts each batch's copies to a GPU, and keeps their sources alive and unchanged."""

    # The loop's stream, as `make_room` found it.
    _stream: Stream

    def __init__(self, gpu: Gpu, config: FeedConfig, looks_ahead: bool) -> None:
        super().__init__(gpu.device, config, pinned=gpu.device.type == "cuda")
        self._gpu = gpu
        self._looks_ahead = looks_ahead
        self._only_moves = config == FeedConfig(device=config.device, autotune=config.autotune)
        self._fence = gpu.new_event()
        self._unfinished: deque[_Unfinished] = deque()
        self._unfinished_bytes = 0
        # A finished batch may still be undelivered, so its event rests a while before reuse.
        self._spare_events: deque[Event] = deque()
        # Follows a direct copy from memory that the source may write to again.
        self._source_read = gpu.new_event()
        self._is_reading_source = False
        _keep_forks_from_collecting()

    def send(self, item: Any, is_stable: bool, is_timed: bool) -> PendingBatch:
        if self._only_moves and (flat := batches.flatten(item, self._gpu.is_pinned)):
            return self._copy_directly(*flat, is_stable, is_timed)
        if self._looks_ahead and torch.is_inference_mode_enabled():
            # The batch is for a later step, which may well need gradients.
            with torch.inference_mode(False), torch.no_grad():
                return self.send(item, is_stable, is_timed)
        spares = self._spare_events
        ready = (
            spares.popleft() if len(spares) > self._config.batches_ahead else self._gpu.new_event()
        )
        transfer = Transfer(self._gpu, self._fence, ready, is_timed, is_stable)
        lease = item if isinstance(item, SlotLease) else None
        try:
            if isinstance(item, FallbackBatch):
                transfer.fallback_reason = item.reason
                self._move(item.batch, transfer, detach=False, is_ours=True)
            elif lease is None:
                self._move(item, transfer, detach=self._looks_ahead and not is_stable)
            else:
                self._unload(lease, transfer)
        finally:  # also after an error: a copy may have started
            self._unfinished.append(
                _Unfinished(transfer.ready, transfer.nbytes, lease, transfer.reads_source)
            )
            self._unfinished_bytes += transfer.nbytes
        return transfer

    def make_room(self) -> None:
        stream = self._gpu.usable_stream()
        if stream is None:
            raise CapturingError(
                "A batch was asked for during CUDA graph capture, where it cannot be copied. "
                "Fetch it before the capture begins."
            )
        self._stream = stream
        unfinished = self._unfinished
        if self._is_reading_source:
            self._source_read.synchronize()
            self._is_reading_source = False
        if unfinished and unfinished[-1].reads_source:
            self.settle()
        while unfinished and ((done := unfinished[0].ready.query()) or self._too_far_ahead()):
            self._finish_oldest(wait=not done)

    def settle(self) -> None:
        if self._is_reading_source:
            self._source_read.synchronize()
        while self._unfinished:
            self._finish_oldest(wait=True)

    def _copy_directly(
        self, sources: list[torch.Tensor], form: batches.Form, is_stable: bool, is_timed: bool
    ) -> PendingBatch:
        """On the loop's own stream, since without look-ahead there is nothing to overlap."""
        gpu = self._gpu
        start = gpu.clock.mark(self._stream) if is_timed and sources else None
        try:
            targets = list(map(gpu.to_device, sources[:1]))
            if start is not None:
                start.not_before_now()
            targets += map(gpu.to_device, sources[1:])
        finally:
            if not is_stable:
                self._source_read.record(self._stream)
                self._is_reading_source = True
        pending = PendingBatch(batches.unflatten(targets, form))
        if start is not None:
            pending.copies = [(start, gpu.clock.mark(self._stream))]
            pending.nbytes = sum([source.nbytes for source in sources])
        return pending

    def _too_far_ahead(self) -> bool:
        """The oldest copy then precedes whole queued steps, so waiting for it idles nothing."""
        return len(self._unfinished) > self._config.batches_ahead + 1 and (
            self._unfinished_bytes > _UNFINISHED_BYTES
            or self._unfinished[0].lease is not None
            or self._config.transform is not None
        )

    def _finish_oldest(self, wait: bool) -> None:
        if wait:
            self._unfinished[0].ready.synchronize()
        oldest = self._unfinished.popleft()
        self._unfinished_bytes -= oldest.nbytes
        self._spare_events.append(oldest.ready)
        if oldest.lease is not None:
            oldest.lease.reader = None
            oldest.lease.release()

    def _unload(self, lease: SlotLease, transfer: Transfer) -> None:
        mapped_slot = lease.open()
        if mapped_slot.registered_with is None:
            transfer.fallback_reason = REFUSED
        manifest = mapped_slot.manifest
        kept = self._config.keep_on_host
        if kept and lease.loader_pins and manifest.has_aliases:
            self._move(lease.to_host_as_torch_pins(), transfer, detach=False, is_ours=True)
            return
        if mapped_slot.registered_with is None or manifest.is_undecided:
            self._move(lease.to_host(self._pinned), transfer, detach=False, is_ours=True)
            return
        lease.reader = self._gpu, transfer.ready
        mapped_slot.last_read = transfer.ready
        on_device = transfer.unload(mapped_slot)
        if manifest.structure is None:
            transfer.seal(batches.unflatten(on_device, manifest.form), self._config.transform)
            return
        on_host = lease.host_tensors(self._pinned)
        with PendingCopyMode(transfer):
            batch = lease.assemble(on_device + on_host)
            if manifest.has_self_movers:
                in_place = not kept
                batch = BatchTree(batch, kept).move(
                    lambda leaf: self._move_itself(leaf, in_place), in_place=in_place
                )
        self._check_fields(batch)
        transfer.seal(batch, self._config.transform)

    def _move(self, batch: Any, transfer: Transfer, detach: bool, is_ours: bool = False) -> None:
        """With `detach`, the result shares nothing that the source could overwrite."""
        self._check_fields(batch)
        kept = self._config.keep_on_host
        if not kept and (flat := batches.flatten(batch)):
            tensors, form = flat
            transfer.seal(
                batches.unflatten(transfer.start_copies(tensors), form), self._config.transform
            )
            return
        in_place = is_ours and not kept  # a field that stays may hold a container that also moves
        tree = BatchTree(batch, kept)
        plain = [batches.as_bare(leaf) for leaf in tree.leaves if batches.is_plain(leaf)]
        others = [leaf for leaf in tree.leaves if not batches.is_plain(leaf)]
        other_ids = set(map(id, others))
        # One for each field, also where two fields hold the same tensor.
        targets = iter(transfer.start_copies(plain))
        # Only the consumer's own stream can safely own a sparse or otherwise unusual tensor.
        late = any(isinstance(t, torch.Tensor) and t.device != self._gpu.device for t in others)
        staying = None
        copies = {}
        if detach:
            staying = BatchTree(tuple(tree.skipped))
            unmoved = [leaf for leaf in others if not batches.moves_itself(leaf)]
            copies = _copy_what_stays(unmoved + staying.leaves, transfer)
            if tree.left_alone or staying.left_alone:
                transfer.blocks_lookahead = True

        def keep(leaf: Any) -> Any:
            return copies.get(id(leaf), leaf)

        def convert(leaf: Any) -> Any:
            if id(leaf) in other_ids:
                return self._move_itself(keep(leaf), in_place)
            return batches.as_class(next(targets), type(leaf), batches.subclass_attributes(leaf))

        with PendingCopyMode(transfer):
            skipped = None if staying is None else list(staying.move(keep))
            batch = tree.move(convert, skipped, in_place)
        if late:
            transfer.finish_at_delivery(batch, self._move_late, self._config.transform)
        else:
            transfer.seal(batch, self._config.transform)

    def _move_itself(self, leaf: Any, in_place: bool) -> Any:
        if not batches.moves_itself(leaf):
            return leaf
        return batches.move_leaf(leaf, self._gpu.device, in_place)

    def _move_late(self, batch: Any) -> Any:
        def move_tensor(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            return batches.move_leaf(leaf, self._gpu.device)

        # In place: its containers are those that `_move` has made or taken over.
        return BatchTree(batch, self._config.keep_on_host).move(move_tensor, in_place=True)


@cache
def _keep_forks_from_collecting() -> None:
    """Freeing a tensor that two streams have used calls CUDA, which aborts a forked worker.

    A worker would do that if the loop had left one of our batches in a reference cycle.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_put_off_next_collection, after_in_child=gc.freeze)


def _put_off_next_collection() -> None:
    """Other libraries' hooks run in the child before ours, and must not set one off."""
    if gc.isenabled():
        gc.collect(0)


def _copy_what_stays(leaves: list[Any], pending_batch: PendingBatch) -> dict[int, Any]:
    """By the original's id."""
    copies: dict[int, Any] = {}
    tensors = {}
    for leaf in leaves:
        if type(leaf) is list:
            copies[id(leaf)] = leaf.copy()
        elif type(leaf) is np.ndarray:
            copies[id(leaf)] = leaf.copy(order="K")
        elif batches.is_bare(leaf):
            tensors[id(leaf)] = leaf
        elif type(leaf) is torch.Tensor and batches.is_dense(leaf) and not leaf.requires_grad:
            copies[id(leaf)] = leaf.clone()
        elif not isinstance(leaf, _IMMUTABLE):
            pending_batch.blocks_lookahead = True
    copies.update(zip(tensors, sharing.clone(list(tensors.values())), strict=True))
    return copies
