"""The settings under which an epoch runs."""

import os
import socket

import torch

from loaderdiag.device import host
from loaderdiag.feed.feeder import Feeder
from loaderdiag.loaders import facts
from loaderdiag.trace.model import Setup


def describe(feeder: Feeder, name: str | None) -> Setup:
    """Without the device, which the timer may find later."""
    loader, (rank, world_size) = feeder.loader, rank_and_world_size()
    workers, persistent = (facts.setting(loader, n) for n in ("num_workers", "persistent_workers"))
    return Setup(
        name=name,
        moves_batches=feeder.gpu is not None,
        copies_inside=facts.copies_inside(loader),
        prefetch=bool(feeder.prefetch),
        num_workers=None if workers is None else int(workers),
        persistent_workers=None if persistent is None else bool(persistent),
        batch_size=facts.batch_size(loader),
        cores=host.cores(),
        rank=rank,
        world_size=world_size,
        host=socket.gethostname(),
    )


def rank_and_world_size() -> tuple[int, int]:
    """Neither asks another rank."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    is_set = rank.isdecimal() and size.isdecimal() and int(rank) < int(size)
    return (int(rank), int(size)) if is_set else (0, 1)
