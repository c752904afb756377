"""Causes in how a finished batch gets from a worker to the loop."""

from loaderdiag.analysis.inside import Inside
from loaderdiag.analysis.rules.run import (
    CHANGES_RANDOMNESS,
    Finding,
    Rank,
    Run,
    when_probed,
    when_stalled,
)
from loaderdiag.analysis.units import duration, size
from loaderdiag.trace.probed import Field

_MANY_STORAGES = 16
_LARGE_BYTES = 4_000_000

_USE_THE_RING = "wrap(loader, device, prefetch=True) sends batches through reused shared memory."


def _is_handover_bound(run: Run, inside: Inside) -> bool:
    """In a worker, default collation is mostly the making of fresh shared memory."""
    default = inside.probed.loader.collate_name is None
    stages = ("handover", "collate") if default else ("handover",)
    return bool(run.workers) and not run.uses_ring and run.owes(*stages)


def _oversized(inside: Inside) -> Field | None:
    fields = inside.probed.fields
    if sum(field.storage_bytes for field in fields) < 4 * inside.nbytes + 1_000_000:
        return None
    return max(fields, key=lambda field: field.storage_bytes - field.nbytes)


@when_stalled
def workers_hurt(run: Run, inside: Inside) -> Finding | None:
    nbytes, storages = inside.nbytes, inside.storages
    if not run.workers or not run.owes("handover", "collate") or _oversized(inside):
        return None
    return Finding(
        "workers-hurt",
        Rank.CODE if nbytes < _LARGE_BYTES and storages < _MANY_STORAGES else Rank.GENERAL,
        f"The loop waits {duration(run.stall_s / run.waits)} for a batch whose items take "
        f"{duration(inside.items_s)} to load.",
        f"DataLoader(..., num_workers=0). {CHANGES_RANDOMNESS}",
        run.saving_with(num_workers=0),
    )


@when_stalled
def many_small_tensors(run: Run, inside: Inside) -> Finding | None:
    nbytes, storages = inside.nbytes, inside.storages
    if storages < _MANY_STORAGES or not _is_handover_bound(run, inside):
        return None
    return Finding(
        "many-small-tensors",
        Rank.CODE,
        f"A batch of {size(nbytes)} has {storages} storages, each handed over by itself. Receiving "
        f"them takes {duration(inside.receive_s)}.",
        _USE_THE_RING,
        run.saving_with(prefetch=True),
    )


@when_stalled
def oversized_storage(run: Run, inside: Inside) -> Finding | None:
    if not (field := _oversized(inside)) or not run.workers or run.uses_ring:
        return None
    share = inside.send_s / (inside.send_s + inside.making_s)
    return Finding(
        "oversized-storage",
        Rank.CODE,
        f"{field.name} holds {size(field.nbytes)}, but is a view of {size(field.storage_bytes)}, "
        f"all of which is handed over. That takes {duration(inside.send_s)} a batch.",
        f"Call .clone() on {field.name} before returning it.",
        max(inside.charged_s["handover"], run.saving_without(share)),
    )


@when_stalled
def handover_bound(run: Run, inside: Inside) -> Finding | None:
    nbytes, storages = inside.nbytes, inside.storages
    if nbytes < _LARGE_BYTES or storages >= _MANY_STORAGES or not _is_handover_bound(run, inside):
        return None
    pinning = f", and pinning them {duration(inside.pin_s)}" * bool(inside.pin_s)
    return Finding(
        "handover-bound",
        Rank.CODE,
        f"A batch's items take {duration(inside.items_s)}, but collating its {size(nbytes)} "
        f"into fresh shared memory takes {duration(inside.collate_s + inside.send_s)}{pinning}.",
        _USE_THE_RING,
        run.saving_with(prefetch=True),
    )


@when_probed
def shm_exhaustion(run: Run, inside: Inside) -> Finding | None:
    free, ahead = inside.probed.shm_free_bytes, inside.probed.loader.prefetch_factor or 0
    batches = min(run.workers * ahead, max(epoch["steps"] for epoch in run.figures["epochs"]))
    needed = batches * sum(field.storage_bytes for field in inside.probed.fields)
    if free is None or run.uses_ring or needed <= 0.8 * free:
        return None
    return Finding(
        "shm-exhaustion",
        Rank.CONDITION,
        f"{batches} batches in flight need up to {size(needed)} of /dev/shm, which has "
        f"{size(free)} free. When it fills, a worker dies with a bus error.",
        f"{_USE_THE_RING} Or enlarge it: docker run --shm-size.",
        None,
    )


RULES = [workers_hurt, many_small_tensors, oversized_storage, handover_bound, shm_exhaustion]
