"""Causes in the code that makes a batch."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from pathlib import PurePath

import numpy as np

from loaderdiag.analysis.inside import Inside
from loaderdiag.analysis.rules.run import Finding, Rank, Run, when_stalled
from loaderdiag.analysis.units import duration, size
from loaderdiag.trace.probed import Place

# The share of a batch's making from which one part is called its cause.
_DOMINANT = 0.45
_TINY_ITEM_S = 30e-6
_LARGE_BATCH = 64
_STRAGGLER_FACTOR = 10
_READS_BYTES_AN_ITEM = 512


@when_stalled
def slow_transform(run: Run, inside: Inside) -> Finding | None:
    if not inside.transforms or not run.owes("items", "collate"):
        return None
    name, share = inside.transforms[0]
    if share < _DOMINANT:
        return None
    item_s = share * inside.making_s / inside.items_a_batch
    return Finding(
        "slow-transform",
        Rank.CODE,
        f"{name} takes {share:.0%} of making a batch, {duration(item_s)} an item.",
        f"Make {name} cheaper: run it after shrinking the data, once ahead of time, or on the GPU "
        "with wrap(..., transform=).",
        run.saving_without(share),
    )


@when_stalled
def slow_getitem(run: Run, inside: Inside) -> Finding | None:
    if not run.owes("items", "collate") or _has_tiny_items(inside) or _stragglers(inside).any():
        return None
    places = {p: s for p, s in inside.places.items() if p.stage == "items" and not p.transform}
    hot, share = _hottest(places, lambda place: (place.file, place.line))
    if hot is None or share < _DOMINANT:
        # A helper's loop may be spread over several lines.
        helpers = {p: s for p, s in places.items() if "__" not in (p.function or "__")}
        hot, share = _hottest(helpers, lambda place: (place.file, place.function))
    if hot is None or share < _DOMINANT:
        return None
    waits = inside.off_cpu > 0.5
    return Finding(
        "slow-getitem",
        Rank.DETAIL if waits else Rank.CODE,  # a wait is cured by more workers alone
        f"{share:.0%} of making a batch is {'spent waiting ' * waits}{_locate(hot)}",
        "Do that work ahead of time, cache its result, or use a faster call for it.",
        run.saving_without(share),
    )


@when_stalled
def slow_collate(run: Run, inside: Inside) -> Finding | None:
    name, share = inside.probed.loader.collate_name, inside.collate_s / (inside.making_s or 1)
    if name is None or share < _DOMINANT or not run.owes("items", "collate"):
        return None
    places = {place: s for place, s in inside.places.items() if place.stage == "collate"}
    hot, _ = _hottest(places, lambda place: (place.file, place.line))
    return Finding(
        "slow-collate",
        Rank.CODE,
        f"Collating with {name} takes {duration(inside.collate_s)}, {share:.0%} of making a batch."
        + (f" Its hottest line is {_locate(hot)}" if hot else ""),
        "Build each tensor in one call, such as torch.stack, pad_sequence or torch.from_numpy.",
        run.saving_without(share),
    )


@when_stalled
def slow_sampler(run: Run, inside: Inside) -> Finding | None:
    if not run.owes("sampler"):
        return None
    return Finding(
        "slow-sampler",
        Rank.CODE,
        f"{inside.probed.loader.sampler_name} takes {duration(inside.sampler_s)} a batch, in the "
        "main process.",
        "Draw the whole epoch's indices in one vectorised call. More workers cannot help. "
        "This may change the order.",
        inside.charged_s["sampler"],
    )


@when_stalled
def straggler_samples(run: Run, inside: Inside) -> Finding | None:
    late = _stragglers(inside)
    if not late.any() or not run.owes("items", "collate"):
        return None
    batches = inside.batches[late]
    worst = np.sort(batches, order="slowest_ns")[::-1]
    indices = list(dict.fromkeys(i for i in worst["slowest_index"].tolist() if i >= 0))[:5]
    out_of_order = run.workers > 1 and inside.probed.loader.in_order
    return Finding(
        "straggler-samples",
        Rank.CODE,
        f"{len(batches)} batches each hold an item that takes up to "
        f"{duration(worst['slowest_ns'][0] / 1e9)}, against the usual "
        f"{duration(_usual_item_ns(inside) / 1e9)}."
        + f" The slowest indices: {indices}."
        * bool(indices),
        "Shrink, cache or drop those items."
        + " Or pass in_order=False (torch 2.6 or later), which changes the order." * out_of_order,
        min(run.stall_s, float(batches["slowest_ns"].sum()) / 1e9 * run.thinning),
    )


@when_stalled
def per_sample_overhead(run: Run, inside: Inside) -> Finding | None:
    loader = inside.probed.loader
    if not _has_tiny_items(inside) or not run.owes("items", "collate"):
        return None
    share = 1 if loader.collate_name is None else inside.items_s / inside.making_s
    fix = "Give the dataset a __getitems__(indices) that indexes once, with a collate_fn to match."
    if loader.iterable:
        fix = "Have the dataset yield whole batches, and pass batch_size=None."
    elif loader.tensor_dataset and loader.collate_name is None:
        fix = "wrap(loader, device, prefetch=True) gathers a TensorDataset's batch in one go."
    return Finding(
        "per-sample-overhead",
        Rank.CODE,
        f"Each batch fetches {inside.items_a_batch:,.0f} items one by one, at "
        f"{inside.items_s / inside.items_a_batch * 1e6:.1f} us each.",
        fix,
        run.saving_without(0.95 * share),  # the one indexing operation remains
    )


@when_stalled
def storage_bound(run: Run, inside: Inside) -> Finding | None:
    reads = [usage.read_bytes for usage in inside.probed.usage if usage.read_bytes is not None]
    read_bytes = float(np.mean(reads)) if reads else 0
    on_network = any(
        (place.library_call or "").startswith(("socket.", "urllib", "http.", "requests.", "boto"))
        for place, share in inside.places.items()
        if share > _DOMINANT
    )
    reads_data = on_network or read_bytes >= _READS_BYTES_AN_ITEM * inside.items_a_batch
    if inside.run_queue is None or inside.off_cpu < 0.5 or not reads_data:
        return None
    if not run.owes("items") or _stragglers(inside).any():
        return None
    source = "on the network" if on_network else f"while it reads {size(read_bytes)}"
    return Finding(
        "storage-bound",
        Rank.CONDITION,
        f"{inside.off_cpu:.0%} of making a batch is spent waiting, not computing, {source}."
        + _cold_first_epoch(run, inside),
        "Copy the data to a local disk or cache it in memory. More workers also hide latency.",
        run.saving_without(inside.off_cpu),
    )


def _cold_first_epoch(run: Run, inside: Inside) -> str:
    items_s = (inside.batches["items_end_ns"] - inside.batches["start_ns"]) / 1e9
    is_later = run.books.steps["epoch"][inside.step_of] > 0
    first, later = items_s[inside.is_steady & ~is_later], items_s[inside.is_steady & is_later]
    if not len(first) or not len(later) or first.mean() < 2 * later.mean():
        return ""
    return (
        f" Its items took {duration(first.mean())} in the first epoch and "
        f"{duration(later.mean())} later, so a cache already helps, and a longer run would lose a "
        "smaller share."
    )


def _has_tiny_items(inside: Inside) -> bool:
    return (
        not inside.probed.loader.batched_access
        and inside.items_a_batch >= _LARGE_BATCH
        and inside.items_s * inside.on_cpu / inside.items_a_batch < _TINY_ITEM_S
        and inside.off_cpu < 0.5
    )


def _usual_item_ns(inside: Inside) -> float:
    batches = inside.batches
    return float(
        np.median((batches["items_end_ns"] - batches["start_ns"]) / batches["items"].clip(1))
    )


def _stragglers(inside: Inside) -> np.ndarray:
    """Batches held up by one item, if such items take a good part of all the loading time."""
    batches, usual_ns = inside.batches, _usual_item_ns(inside)
    slowest = batches["slowest_ns"]
    late = inside.is_steady & (slowest > usual_ns * max(_STRAGGLER_FACTOR, inside.items_a_batch))
    total_ns = (batches["collate_end_ns"] - batches["start_ns"])[inside.is_steady].sum()
    matters = late.sum() >= 2 and slowest[late].sum() > 0.3 * total_ns
    # In a stream, a slow item is usually the one that reads the next chunk.
    loader = inside.probed.loader
    return (
        late if matters and not (loader.batched_access or loader.iterable) else np.zeros_like(late)
    )


def _hottest(
    places: dict[Place, float], key: Callable[[Place], Hashable]
) -> tuple[Place | None, float]:
    """The largest place in the largest group, and that group's share."""
    groups: dict[Hashable, list[Place]] = defaultdict(list)
    for place in places:
        if place.file:
            groups[key(place)].append(place)
    if not groups:
        return None, 0
    group = max(groups.values(), key=lambda group: sum(map(places.__getitem__, group)))
    return max(group, key=places.__getitem__), sum(map(places.__getitem__, group))


def _locate(place: Place) -> str:
    under = f", in {place.library_call}" if place.library_call else ""
    where = f"at {PurePath(place.file or '').name}:{place.line} in {place.function}{under}"
    return f"{where}: {place.source}" if place.source else f"{where}."


RULES = [
    slow_transform,
    slow_getitem,
    slow_collate,
    slow_sampler,
    straggler_samples,
    per_sample_overhead,
    storage_bound,
]
