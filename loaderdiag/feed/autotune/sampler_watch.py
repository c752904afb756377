"""Noticing that a sampler's indices depend on when it is asked for them."""

import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from loaderdiag.feed.autotune.dataset_watch import state_of
from loaderdiag.loaders import random_states
from loaderdiag.loaders.adapters.iterable import with_samplers
from loaderdiag.loaders.batch.inspection import attributes

# After their first index, these draw from no generator but their own.
_TORCHS_SAMPLERS = (
    data.BatchSampler,
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)
# The costlier checks are made only for this many draws or steps.
_CLOSELY_WATCHED = 8
_MAX_ENTRIES = 64


class SamplerWatch:
    """For one epoch. It is told of each step and each draw, and sets `why_not_early`."""

    def __init__(self, sampler: Any, draws: Iterator[Any]) -> None:
        self.why_not_early: str | None = None
        self.samplers = [each for each in with_samplers([sampler]) if each is not None]
        self.generators = list(filter(random_states.has_state, self._attributes()))
        is_torchs = all(type(each) in _TORCHS_SAMPLERS for each in self.samplers)
        is_order_known = type(draws) is type(iter([]))
        self.is_harmless = is_torchs or is_order_known
        self._is_watching = not self.is_harmless or any(map(_keeps_drawing, self.samplers))
        self._steps = 0
        self._state_after_draw: object = None
        self._visible_before_draw: object = None

    def generator_states(self) -> list[bytes]:
        return list(map(random_states.get_state, self.generators))

    def before_step(self) -> None:
        """As in hard-example mining, the next indices may depend on the latest losses."""
        if not self._is_watching:
            return
        state = self._sampler_state()
        if self._state_after_draw is not None and state != self._state_after_draw:
            self.stop("the program changes its sampler during an epoch")
        self._steps += 1
        stops_reading_arrays = self._steps == _CLOSELY_WATCHED + 1
        self._state_after_draw = self._sampler_state() if stops_reading_arrays else state

    def before_draw(self, position: int) -> None:
        """The first draw may shuffle."""
        is_watched = self._is_watching and position > 0
        self._visible_before_draw = self._visible_state(position) if is_watched else None

    def after_draw(self, position: int, may_change_state: bool) -> None:
        before = self._visible_before_draw
        if before is not None and not may_change_state and before != self._visible_state(position):
            self.stop("its sampler has state, or draws random numbers as it goes")
        self.accept_state()

    def accept_state(self) -> None:
        """As one that we have caused."""
        if self._is_watching:
            self._state_after_draw = self._sampler_state()

    def stop(self, reason: str) -> None:
        self.why_not_early = reason
        self._is_watching = False

    def _attributes(self) -> list[Any]:
        return [value for each in self.samplers for value in attributes(each).values()]

    def _sampler_state(self) -> object:
        values = self._attributes()
        state = [*map(state_of, values), *map(_inner_state, values), self.generator_states()]
        if self._steps <= _CLOSELY_WATCHED:  # unlike a tensor, an array does not count its changes
            state += [zlib.crc32(each.tobytes()) for each in values if type(each) is np.ndarray]
        return state

    def _visible_state(self, position: int) -> object:
        """What a draw could change that the program can see."""
        generators = torch.default_generator, np.random, random
        values = self._attributes() if position <= _CLOSELY_WATCHED else ()
        return [*map(random_states.get_state, generators), *map(state_of, values)]


def _keeps_drawing(sampler: Any) -> bool:
    """Whether it uses a generator in mid-epoch, which the loop may be drawing from too."""
    if type(sampler) is not data.RandomSampler or sampler.generator is None:
        return False
    return sampler.replacement or sampler._num_samples is not None


def _inner_state(value: Any) -> object:
    """Of what a sampler holds, such as a trainer's state with the step. Not of a dataset."""
    held = value if type(value) is dict else {}
    if not hasattr(type(value), "__getitem__"):
        held = attributes(value)
    return list(map(state_of, held.values())) if len(held) <= _MAX_ENTRIES else None
