"""Each step's stall, with the batch that it waited for."""

import numpy as np

from loaderdiag.analysis.accounting import Books, Ns
from loaderdiag.analysis.inside import Inside
from loaderdiag.trace.model import UNKNOWN
from loaderdiag.trace.tables import Table, from_columns
from loaderdiag.trace.thinned import Stall

KEPT = 100


def awaited(books: Books, inside: Inside | None) -> Ns:
    """For each step, the row in `inside.batches` that it waited for longest, or -1."""
    rows = np.full(len(books.steps), UNKNOWN)
    if inside is not None:
        order = np.argsort(inside.batches["got_ns"] - inside.batches["ask_ns"], kind="stable")
        rows[inside.step_of[order]] = order
    return rows


def of_each_step(books: Books, inside: Inside | None) -> Table:
    rows = awaited(books, inside)
    worker = stage = index = rows
    if inside is not None:
        known = inside.batches["worker"], inside.charged.argmax(0), inside.batches["slowest_index"]
        worker, stage, index = (np.where(rows < 0, UNKNOWN, values[rows]) for values in known)
    return from_columns(
        Stall,
        stall_ns=books.stall,
        number=books.numbers,
        at_ns=books.ask,
        worker=worker,
        stage=np.where(books.stall > 0, stage, UNKNOWN),
        slowest_index=index,
    )


def worst(books: Books, inside: Inside | None) -> Table:
    """The longest first, thinned steps included."""
    thinned = books.trace.thinned
    return longest(of_each_step(books, inside), *([thinned.worst] if thinned else []))


def longest(*tables: Table) -> Table:
    stalls = np.concatenate(tables)
    stalls = stalls[np.argsort(-stalls["stall_ns"], kind="stable")[:KEPT]]
    return stalls[stalls["stall_ns"] > 0]
