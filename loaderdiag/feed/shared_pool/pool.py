"""The main process's side of the pool: its memory, and the batches that lie in it."""

from __future__ import annotations

import itertools
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from loaderdiag.errors import ignoring, warn
from loaderdiag.feed.shared_pool import codec
from loaderdiag.feed.shared_pool.manifest import Manifest
from loaderdiag.feed.shared_pool.memory import Mapping, SharedFile
from loaderdiag.feed.shared_pool.slot_table import PoolGeometry, SlotTable
from loaderdiag.loaders import internals
from loaderdiag.loaders.batch import leaves as batches
from loaderdiag.loaders.batch import sharing
from loaderdiag.system.cuda import Gpu
from loaderdiag.system.device_clock import Event
from loaderdiag.system.tensor_layout import ByteBuffer, Layout

REFUSED = "CUDA would not register the pool's memory"

_ids = itertools.count()
_pools: weakref.WeakValueDictionary[int, SharedMemoryPool] = weakref.WeakValueDictionary()
# Slots of pools that were collected during a graph capture, when CUDA may not be called.
_unclosed: list[MappedSlot] = []


class MappedSlot:
    """One slot, mapped into the main process."""

    def __init__(self, mapping: Mapping) -> None:
        self.mapping = mapping
        self.buffer = ByteBuffer(mapping.tensor())
        self.registered_with: Gpu | None = None
        # The event that follows the latest copy from it.
        self.last_read: Event | None = None
        # Set once the latest borrower of an attachment has finished with it.
        self.returned: threading.Event | None = None
        self._packed = b""

    def read(self, packed_manifest: bytes) -> None:
        """Most batches lie just as the slot's last one did, and need no new look."""
        if packed_manifest != self._packed:
            self.manifest: Manifest = pickle.loads(packed_manifest)
            self._views: list[torch.Tensor] | None = None
            self._packed = packed_manifest

    def to_device(self) -> list[torch.Tensor]:
        """Views of the tensors that are bound for the device."""
        if self._views is None:
            self._views = [self.buffer.view(layout) for layout in self.manifest.to_device]
        return self._views

    def wait_for_copies(self) -> None:
        """Not for the whole device, which would break another thread's graph capture."""
        if self.last_read is not None:
            self.last_read.synchronize()
        self.wait_for_borrower()

    def wait_for_borrower(self) -> None:
        if self.returned is not None:
            self.returned.wait()

    def unregister(self) -> None:
        """Must come before the mapping is dropped."""
        gpu = self.registered_with
        self.registered_with = None
        if gpu is not None:
            with ignoring(OSError, RuntimeError):  # the context has already failed
                self.wait_for_copies()
                gpu.unregister(self.mapping.address)


class SharedMemoryPool:
    """The slots of one set of workers."""

    def __init__(self, geometry: PoolGeometry, gpu: Gpu | None) -> None:
        self.id = next(_ids)
        self.geometry = geometry
        self.file = SharedFile.create(geometry.offset(geometry.slots))
        self.slot_table = SlotTable(self.file, geometry)
        # Batches that have arrived, and that nothing has begun to read.
        self.unopened: weakref.WeakSet[SlotLease] = weakref.WeakSet()
        self._gpu = gpu
        self._mapped_slots: dict[int, MappedSlot] = {}
        self.close = weakref.finalize(self, _close, os.getpid(), self.file, self._mapped_slots)
        self.close.atexit = False
        _pools[self.id] = self

    @property
    def nbytes(self) -> int:
        """Of the slots that have been used."""
        return sum(mapped_slot.mapping.nbytes for mapped_slot in self._mapped_slots.values())

    def reset(self) -> None:
        """Free every slot, for new workers. The old ones must have stopped."""
        for mapped_slot in self._mapped_slots.values():
            mapped_slot.wait_for_copies()
        self.slot_table.release_all()

    def mapped_slot(self, slot: int) -> MappedSlot:
        """Map and register a slot the first time it is seen, and again when it has grown."""
        capacity = self.slot_table.capacities[slot]
        mapped_slot = self._mapped_slots.get(slot)
        if mapped_slot is not None:
            if mapped_slot.mapping.nbytes >= capacity:
                return mapped_slot
            mapped_slot.unregister()
        mapping = self.file.map(self.geometry.offset(slot), capacity)
        mapping.populate(0, capacity)
        mapped_slot = self._mapped_slots[slot] = MappedSlot(mapping)
        if self._gpu is not None and not self.slot_table.refusing:
            with ignoring(OSError) as failure:
                self._gpu.register(mapping.address, capacity)
                mapped_slot.registered_with = self._gpu
            if failure.reason:
                self.slot_table.refuse()
                warn(f"{REFUSED} ({failure.reason}). Batches take the ordinary, slower path.")
        return mapped_slot


def _close(pid: int, file: SharedFile, mapped_slots: dict[int, MappedSlot]) -> None:
    if os.getpid() != pid:
        return
    file.close()
    closing = [*_unclosed, *mapped_slots.values()]
    _unclosed.clear()
    mapped_slots.clear()
    for mapped_slot in closing:
        if mapped_slot.registered_with is not None and mapped_slot.registered_with.capturing():
            _unclosed.append(mapped_slot)
        else:
            mapped_slot.wait_for_borrower()
            mapped_slot.unregister()
            mapped_slot.mapping.discard()


class SlotHandle:
    """What a worker sends in place of a batch. It arrives as a `SlotLease`."""

    def __init__(self, pool_id: int, slot: int, ticket: int, manifest: Manifest) -> None:
        self._contents = pool_id, slot, ticket, pickle.dumps(manifest)

    def __reduce__(self) -> tuple[Any, ...]:
        return _lease_slot, self._contents


def _lease_slot(pool_id: int, slot: int, ticket: int, manifest: bytes) -> SlotLease | None:
    pool = _pools.get(pool_id)
    return None if pool is None else SlotLease(pool, slot, ticket, manifest)


class SlotLease:
    """A batch that still lies in its slot.

    Dropping it frees the slot, which is how the batches come back that a DataLoader discards when
    it resets persistent workers.
    """

    # The GPU that is copying from the slot, and the event after which it no longer is.
    reader: tuple[Gpu, Event] | None = None
    # Whether the DataLoader would have pinned the batch.
    loader_pins = False
    _returned: threading.Event | None = None
    _pid = 0  # for the finaliser, if a signal cuts `__init__` short

    def __init__(self, pool: SharedMemoryPool, slot: int, ticket: int, manifest: bytes) -> None:
        self._pool = pool
        self._slot = slot
        self._ticket = ticket
        self._manifest = manifest
        self._pid = os.getpid()
        pool.unopened.add(self)

    def pin_memory(self) -> SlotLease:
        self.loader_pins = True
        return self

    def open(self) -> MappedSlot:
        """Call it first, on the loop's thread only: a new slot is registered with CUDA."""
        self._pool.slot_table.receive(self._slot, self._ticket)
        self.mapped_slot = self._pool.mapped_slot(self._slot)
        self.mapped_slot.read(self._manifest)
        self._pool.unopened.discard(self)
        return self.mapped_slot

    def read_attachment(self) -> tuple[Any, torch.Tensor] | None:
        """Its note, and a view of its bytes in the slot."""
        mapped_slot = self.open()
        if mapped_slot.manifest.attachment is None:
            return None
        note, data = mapped_slot.manifest.attachment
        view = mapped_slot.buffer.view(Layout.of_bytes(data.stop - data.start, data.start))
        return pickle.loads(mapped_slot.mapping.bytes[note]), view

    def lend_until(self, returned: threading.Event) -> None:
        """Keep the slot for a reader on another thread, who then sets that and drops the lease."""
        self._returned = self.mapped_slot.returned = returned

    def host_tensors(self, pinned: bool) -> list[torch.Tensor]:
        """Copies of the tensors that are bound for the host."""
        manifest = self.mapped_slot.manifest
        return self._copy_out(manifest.to_host, manifest.host_sharing, pinned)

    def assemble(self, tensors: list[torch.Tensor]) -> Any:
        """From the device's tensors followed by the host's."""
        manifest = self.mapped_slot.manifest
        if manifest.structure is None or manifest.picks is None:
            return batches.unflatten(tensors, manifest.form)
        return codec.decode(
            self.mapped_slot.mapping.bytes[manifest.structure], tensors, manifest.picks
        )

    def to_host(self, pinned: bool) -> Any:
        """The whole batch in memory of its own. The slot is free afterwards."""
        manifest = self.mapped_slot.manifest
        tensors = []
        if manifest.to_device:
            expanded = sharing.Sharing(manifest.device_expansions, [])
            tensors = self._copy_out(manifest.to_device, expanded, pinned)
        batch = self.assemble(tensors + self.host_tensors(pinned))
        self.release()
        return batch

    def to_host_as_torch_pins(self) -> Any:
        """torch gives each field that it pins its own memory, and calls a batch's `pin_memory`."""
        manifest = self.mapped_slot.manifest
        # torch does not copy what is pinned already, so aliases must reach it unpinned.
        batch = self.to_host(pinned=not manifest.has_aliases)
        if manifest.structure is None and not manifest.has_aliases:
            return batch
        return internals.pin(batch)

    def _copy_out(
        self, layouts: list[Layout], shared: sharing.Sharing, pinned: bool
    ) -> list[torch.Tensor]:
        return sharing.restore(
            list(map(self.mapped_slot.buffer.view, layouts)), layouts, shared, pinned
        )

    def release(
        self, getpid: Callable[[], int] = os.getpid, exiting: Callable[[], bool] = sys.is_finalizing
    ) -> None:
        if exiting() or getpid() != self._pid:  # bound early, since modules vanish at exit
            return
        if self._returned is not None and not self._returned.is_set():
            return
        if self.reader is not None:
            gpu, finished = self.reader
            if gpu.capturing():
                return  # a lost slot does no harm
            finished.synchronize()
        self._pool.slot_table.release(self._slot, self._ticket)

    __del__ = release


class FallbackBatch:
    """A batch that came the ordinary way, and why."""

    def __init__(self, batch: Any, reason: str) -> None:
        self.batch = batch
        self.reason = reason

    def pin_memory(self) -> FallbackBatch:
        return FallbackBatch(internals.pin(self.batch), self.reason)
