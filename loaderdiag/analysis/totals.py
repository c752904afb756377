"""Sums of the books that include the steps which a long run has thinned out."""

import numpy as np

from loaderdiag.analysis.accounting import Books
from loaderdiag.trace.model import UNKNOWN
from loaderdiag.trace.tables import Table, from_columns
from loaderdiag.trace.thinned import Stretch, Totals

_AS_IN_BOOKS = (
    *("startup", "stall", "copy", "compute", "warmup", "nested", "host_wait"),
    *("transfer", "transfer_exposed", "transfer_bytes"),
)


def by_epoch(books: Books) -> list[Totals]:
    steps = books.steps
    # After `next(iter(loader))` the work comes when the epoch is already over.
    peeks = books.is_first & (steps["cut_short"] == 1)
    columns = {
        "steps": np.ones(len(steps), np.int64),
        "samples": steps["samples"].clip(0),
        "uncounted": steps["samples"] == UNKNOWN,
        "firsts": books.is_first,
        "steady": books.is_steady,
        "judged": books.is_steady & ~peeks,
        "warmup_steps": books.is_warmup,
        "staging": steps["staging_ns"],
        **{name: getattr(books, name) for name in _AS_IN_BOOKS},
    }
    sums = [
        np.diff(np.concatenate([[0], np.cumsum(values)])[books.bounds]).tolist()
        for values in columns.values()
    ]
    kept = [Totals(**dict(zip(columns, row, strict=True))) for row in zip(*sums, strict=True)]
    thinned = books.trace.thinned.by_epoch if books.trace.thinned else {}
    return [
        totals.plus(thinned.get(epoch.number, Totals()))
        for epoch, totals in zip(books.epochs, kept, strict=True)
    ]


def summed(parts: list[Totals]) -> Totals:
    return Totals(*map(sum, zip(*parts, strict=True)))


def stretches(books: Books, size: int) -> Table:
    """The whole run in groups of `size` steps, or of as few more as thinning has left."""
    wait = np.where(books.is_first, 0, books.host_wait)
    single = from_columns(
        Stretch,
        number=books.numbers,
        steps=np.ones_like(wait),
        ask_ns=books.ask,
        done_ns=books.done,
        startup=books.startup,
        stall=books.stall,
        copy=books.copy,
        compute=books.compute,
        host_wait=wait,
        worst=books.stall + books.copy,
        worst_wait=wait,
    )
    if thinned := books.trace.thinned:
        at = thinned.after
        single = np.concatenate([single[:at], thinned.stretches, single[at:]])
    return grouped(single, size)


def grouped(rows: Table, size: int) -> Table:
    starts = np.flatnonzero(np.diff(rows["number"] // size, prepend=-1))
    if not len(starts):
        return rows
    ways = dict.fromkeys(Stretch._fields, np.add)
    ways |= dict.fromkeys(("number", "ask_ns"), np.minimum)  # type: ignore[arg-type]
    ways |= dict.fromkeys(("done_ns", "worst", "worst_wait"), np.maximum)  # type: ignore[arg-type]
    return from_columns(Stretch, **{n: way.reduceat(rows[n], starts) for n, way in ways.items()})
