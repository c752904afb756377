"""This rank's share of the machine, and what a worker and a batch would take of it."""

import math
import shutil
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader

from loaderdiag.errors import ignoring
from loaderdiag.feed.autotune.settings import Limits
from loaderdiag.loaders import facts
from loaderdiag.system import host, ranks
from loaderdiag.trace.probed import IN_PROCESS, Probed

_SHARE_OF_MEMORY = 0.5
_SHARE_OF_SHM = 0.8
# For a worker that has not been measured.
_FORKED_BYTES = 64 << 20
_SPAWNED_BYTES = 1 << 30


def limits_now(
    loader: DataLoader[Any], probed: Probed | None, can_resize: bool, pins_pool: bool
) -> Limits:
    on_node = ranks.current().on_node
    shm_bytes = math.inf
    with ignoring(OSError):
        shm_bytes = shutil.disk_usage("/dev/shm").free * _SHARE_OF_SHM / on_node
    return Limits(
        cores=host.rank_cores(),
        can_resize=can_resize,
        # Pinning turns a tuple into a list, and calls a custom batch's `pin_memory`.
        can_pin=torch.cuda.is_initialized() and facts.collates_by_default(loader),
        pins_pool=pins_pool,
        batch_bytes=sum(field.nbytes for field in probed.fields) if probed else 0,
        worker_bytes=_worker_bytes(loader, probed),
        memory_bytes=host.available_bytes() * _SHARE_OF_MEMORY / on_node,
        shm_bytes=shm_bytes,
    )


def _worker_bytes(loader: DataLoader[Any], probed: Probed | None) -> int:
    samples = [each for each in (probed.processes if probed else ()) if each.worker != IN_PROCESS]
    if measured := max((each.private_bytes or 0 for each in samples), default=0):
        return measured
    if facts.start_method(loader) == "fork":
        return _FORKED_BYTES
    return min(psutil.Process().memory_info().rss, _SPAWNED_BYTES)
