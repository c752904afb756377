"""Why a traced place is slow: the calls under it, and how much of what it reads is thrown away."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from math import prod
from pathlib import PurePath
from statistics import median
from typing import NamedTuple

from loaderdiag.analysis.library_advice import TABLE, Advice
from loaderdiag.analysis.loader_profile import LoaderProfile
from loaderdiag.analysis.units import size
from loaderdiag.trace.probed import CallSite

# Shares of the loading time.
Sites = dict[CallSite, float]

# From this ratio on, most of what is read or decoded is said to be thrown away.
_SURPLUS = 4
_LEAST_SURPLUS_BYTES = 100_000
# The part of a place's time that a row of advice has to explain.
_EXPLAINS = 0.4
# How the names end by which torch calls any module.
MODULE_CALL = "_call_impl"

AHEAD_OF_TIME = (
    "If its result is the same in every epoch, compute it once ahead of time and store it. Random "
    "augmentation has to stay in the dataset: use a faster call or smaller data for it."
)
READ_LESS = "Read only the range that an item needs, or store each item by itself."


class Mechanism(NamedTuple):
    """Sentences for a finding. `fix` is None if nothing particular is known.

    `evidence` ends in a space, and goes before a line of source, which has no full stop.
    """

    evidence: str
    fix: str | None
    code: str | None


def calls_of(site: CallSite) -> tuple[str, ...]:
    """From the outside in."""
    decoding = [site.pillow_call] if site.is_decoding else []
    return tuple(filter(None, (site.library_call, *site.inner_calls, *decoding)))


def first_match(calls: Iterable[str], patterns: str) -> str | None:
    return next((c for c in calls if any(fnmatchcase(c, p) for p in patterns.split())), None)


@lru_cache(maxsize=4096)
def advice_for(calls: tuple[str, ...], has_surplus: bool = False) -> Advice | None:
    rows = (row for row in TABLE if has_surplus or not row.needs_surplus)
    return next((row for row in rows if first_match(calls, row.calls)), None)


def explain(sites: Sites, profile: LoaderProfile | None) -> Mechanism:
    """`sites` are the detailed ones of one line, helper or transform."""
    surplus = _surplus(sites, profile) if profile else ""
    group = largest_group(sites, lambda site: advice_for(calls_of(site), bool(surplus)))
    if sum(group.values()) <= _EXPLAINS * sum(sites.values()):
        return Mechanism(_deepest(sites, None) + surplus, READ_LESS if surplus else None, None)
    advice = advice_for(calls_of(next(iter(group))), bool(surplus))
    assert advice is not None
    deepest = "" if surplus and next(iter(group)).is_decoding else _deepest(group, advice)
    return Mechanism(deepest + surplus, advice.fix, advice.code)


def largest_group(sites: Sites, key: Callable[[CallSite], Hashable | None]) -> Sites:
    """Its largest site comes first. Sites whose key is None belong to no group."""
    groups: dict[Hashable, Sites] = defaultdict(dict)
    for site in sorted(sites, key=lambda site: -sites[site]):
        if (name := key(site)) is not None:
            groups[name][site] = sites[site]
    return max(groups.values(), key=lambda group: sum(group.values()), default={})


def hottest(sites: Sites) -> CallSite:
    """Of one line or function: a site of the library call that takes most."""
    return next(iter(largest_group(sites, lambda site: (line_of(site), site.library_call))))


def line_of(site: CallSite) -> tuple[str, int] | None:
    return (site.file, site.line) if site.file else None


def locate(site: CallSite) -> str:
    under = f", in {site.library_call}" if site.library_call else ""
    where = f"at {PurePath(site.file or '').name}:{site.line} in {site.function}{under}"
    return f"{where}: {site.source}" if site.source else f"{where}."


def shape_text(shape: Iterable[int]) -> str:
    return "x".join(f"{length:,}" if length > 9999 else str(length) for length in shape)


def _deepest(sites: Sites, advice: Advice | None) -> str:
    """The innermost call, where that says more than the first and the line's own text."""
    group = largest_group(sites, calls_of)
    if not group or sum(group.values()) < _EXPLAINS * sum(sites.values()):
        return ""
    site = next(iter(group))
    if site.is_decoding:
        return f"The slow part is {site.pillow_call}. "
    if advice and (call := first_match(site.inner_calls, advice.calls)):
        return f"The slow call is {call}. "
    inner_calls = [call for call in site.inner_calls if not call.endswith(MODULE_CALL)]
    if site.library_call and inner_calls:
        return f"The deepest call is {inner_calls[-1]}. "
    return ""


def _surplus(sites: Sites, profile: LoaderProfile) -> str:
    """Says how much more is decoded or read than ends up in the batch, if that is much."""
    items = max(profile.items_a_batch, 1)
    kept_values = sum(prod(field.shape) for field in profile.probed.fields) / items
    if not kept_values:
        return ""
    outputs = profile.probed.traced.outputs
    for call in reversed(calls_of(next(iter(largest_group(sites, calls_of)), CallSite("")))):
        output = outputs.get(call)
        if output and output.mean_values >= max(_SURPLUS * kept_values, _LEAST_SURPLUS_BYTES):
            times = output.mean_values / kept_values
            return (
                f"The result of {call} ({shape_text(output.shape)} values) is {times:,.0f} times "
                "the size of a finished item. "
            )
    # The median leaves out batches in which a module was imported.
    reads = [usage.read_bytes for usage in profile.probed.usage if usage.read_bytes is not None]
    read_bytes = median(reads) / items if reads else 0
    kept_bytes = profile.nbytes / items
    is_transform = all(site.transform for site in sites)  # the reading may be done before it
    if is_transform or read_bytes < max(_SURPLUS * kept_bytes, _LEAST_SURPLUS_BYTES):
        return ""
    return f"An item reads {size(read_bytes)} and returns {size(kept_bytes)}. "
