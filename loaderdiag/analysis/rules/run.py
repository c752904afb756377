"""What rules are given, what they return, and the small model behind their savings."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from loaderdiag.analysis.accounting import Books
from loaderdiag.analysis.inside import Inside
from loaderdiag.analysis.verdict import NOTABLE_LOSS
from loaderdiag.trace.model import Setup

Figures = dict[str, Any]

CHANGES_RANDOMNESS = "This changes the random augmentations."


class Rank(IntEnum):
    WRONG_DATA = 0
    # It makes the user's code look slow, or will end the run.
    CONDITION = 1
    CODE = 2
    GENERAL = 3
    DETAIL = 4


class Finding(NamedTuple):
    id: str
    rank: Rank
    evidence: str
    fix: str
    saves_s: float | None


@dataclass(frozen=True)
class Run:
    books: Books
    figures: Figures
    inside: Inside | None

    @property
    def setup(self) -> Setup:
        return self.books.trace.setup

    @property
    def workers(self) -> int:
        return self.setup.num_workers or 0

    @property
    def uses_ring(self) -> bool:
        return any(path == "ring" for path, _ in self.books.trace.paths)

    @property
    def stall_s(self) -> float:
        return float(self.figures["breakdown_s"]["data_stall"])

    @property
    def waits(self) -> int:
        """The steps that can stall: all but each epoch's first."""
        return max(int((~self.books.is_first).sum()), 1)

    @property
    def step_s(self) -> float:
        """A step's length if its batch were always ready."""
        parts = self.figures["breakdown_s"]
        return float(parts["compute"] + (parts["copy"] or 0)) / int(self.books.is_steady.sum())

    @property
    def period_s(self) -> float:
        return self.step_s + self.stall_s / self.waits

    @property
    def cores(self) -> float:
        """What this rank can really use."""
        around = self.books.trace.surroundings
        cores = min(self.setup.cores or 1, around.quota_cores or float("inf"))
        return max(cores / around.ranks_on_node, 1) if around.ranks_on_node > 1 else cores

    def saving_at(self, period_s: float) -> float:
        """The time saved if a batch came every `period_s`. Never more than the stall."""
        return max(0.0, self.period_s - max(period_s, self.step_s)) * self.waits

    def saving_without(self, share: float) -> float:
        """The time saved if making a batch were shorter by `share` of it."""
        assert self.inside is not None
        if not self.workers:
            return min(self.stall_s, share * self.inside.making_s * self.waits)
        return self.saving_at(self.period_s * (1 - share))

    def owes(self, *stages: str) -> bool:
        """Whether these stages account for most of the stall."""
        assert self.inside is not None
        return sum(self.inside.charged_s[stage] for stage in stages) >= self.stall_s / 2


Rule = Callable[[Run], Finding | None]


def when_probed(rule: Callable[[Run, Inside], Finding | None]) -> Rule:
    @functools.wraps(rule)
    def guarded(run: Run) -> Finding | None:
        return rule(run, run.inside) if run.inside else None

    return guarded


def when_stalled(rule: Callable[[Run, Inside], Finding | None]) -> Rule:
    """A slow loader that is hidden behind compute is nobody's problem."""

    @functools.wraps(rule)
    def guarded(run: Run, inside: Inside) -> Finding | None:
        stalled = run.stall_s > NOTABLE_LOSS * run.period_s * run.waits
        return rule(run, inside) if stalled else None

    return when_probed(guarded)


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.{0 if seconds >= 0.01 else 2}f} ms"


def mb(nbytes: float) -> str:
    if nbytes < 1e6:
        return f"{nbytes / 1e3:.3g} kB" if nbytes < 999_500 else "1 MB"
    return f"{nbytes / 1e6:,.{0 if nbytes >= 1e7 else 1}f} MB"
