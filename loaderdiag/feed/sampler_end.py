"""Hiding from the program that looking ahead has run its sampler to the end.

torch's RandomSampler then shuffles once more. A loop that takes every batch and never asks for
another, as `zip` and `islice` do, does not let it, and so has another order in its next epoch.
"""

import torch
from torch.utils.data import RandomSampler

from loaderdiag.loaders.adapters import LoaderAdapter


class SamplerEnd:
    """Keeps the last shuffle out of the sampler's generator until the loop meets the end."""

    def __init__(self, sampler: RandomSampler, generator: torch.Generator) -> None:
        self._sampler = sampler
        self._generator = generator
        self._before = generator.get_state()
        self._after: torch.Tensor | None = None

    def before_early_fetch(self) -> None:
        self._before = self._generator.get_state()

    def hide(self) -> None:
        """That fetch has found the end."""
        after = self._generator.get_state()
        # Nothing was drawn if a short last batch had met the end already.
        if not torch.equal(after, self._before):
            self._after = after
            self._generator.set_state(self._before)

    def show(self) -> None:
        after = self._after
        self._after = None
        if after is None:
            return
        if torch.equal(self._generator.get_state(), self._before):
            self._generator.set_state(after)
        else:  # the program has drawn from it since, and the shuffle comes after that
            torch.randperm(len(self._sampler.data_source), generator=self._generator)


def of(adapter: LoaderAdapter) -> SamplerEnd | None:
    """With workers, torch itself reads the sampler to its end before the last batch arrives."""
    sampler = adapter.sampler()
    if type(sampler) is not RandomSampler or sampler.replacement or adapter.settings().num_workers:
        return None
    return None if sampler.generator is None else SamplerEnd(sampler, sampler.generator)
