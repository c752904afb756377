"""Look-ahead and stream ordering, on the simulated GPU, which fails a test on any race."""

import collections
import math
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader

import loaderdiag
from loaderdiag import Prefetcher
from loaderdiag.feed.transfer import Transfer
from tests import helpers
from tests.helpers import Items, forked

MEGABYTE = 250_000


class Counting:
    def __init__(self, length):
        self.length, self.made, self.passes = length, 0, 0

    def __iter__(self):
        self.passes += 1
        return self._batches()

    def _batches(self):
        for index in range(self.length):
            self.made += 1
            yield torch.tensor([index])


@pytest.mark.parametrize("depth", [1, 3])
def test_it_looks_depth_batches_ahead_and_never_into_the_next_epoch(sim, depth):
    source = Counting(6)
    loader = Prefetcher(source, "cuda", depth=depth)
    assert source.passes == 0
    assert [source.made for _ in loader] == [min(i + 1 + depth, 6) for i in range(6)]
    assert source.passes == 1


def test_wrap_without_prefetch_never_looks_ahead(sim):
    source = Counting(4)
    assert [source.made for _ in loaderdiag.wrap(source, "cuda")] == [1, 2, 3, 4]


class Stateful(Counting):
    def state_dict(self):
        return {"made": self.made}


class Prepared(Counting):
    gradient_state = "as on accelerate's loaders"


def test_a_checkpoint_describes_the_last_batch_delivered(sim):
    loader = loaderdiag.wrap(Stateful(4), "cuda", prefetch=True)
    assert [loader.state_dict()["made"] for _ in loader] == [1, 2, 3, 4]
    assert "state_dict()" in loader.report().to_dict()["notes"][0]


def test_accelerate_is_not_looked_ahead_of(sim):
    source = Prepared(3)
    assert [source.made for _ in Prefetcher(source, "cuda")] == [1, 2, 3]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_arrives_at_its_position_and_next_works_afterwards(device, workers):
    bare = DataLoader(Items(8, helpers.fails_at_5), num_workers=workers)
    batches = iter(Prefetcher(bare, device, depth=2))
    assert [next(batches).item() for _ in range(5)] == [0, 1, 2, 3, 4]
    with pytest.raises(KeyError, match="no item 5"):
        next(batches)
    assert [batch.item() for batch in batches] == [6, 7]


def test_an_error_in_the_transform_arrives_at_its_position(device):
    batches = iter(Prefetcher(Counting(3), device, transform=lambda x: 6 // (x.item() - 1)))
    assert next(batches) == -6
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [6]


def test_break_loses_nothing_of_a_one_shot_iterator(device):
    loader = Prefetcher(iter(Counting(5)), device, depth=2)
    for _ in loader:
        break
    assert [batch.item() for batch in loader] == [1, 2, 3, 4]


def test_a_source_that_reuses_its_buffers(sim):
    def source():
        pinned, kept, array = sim.pin(torch.zeros(MEGABYTE)), torch.zeros(1), np.zeros(1)
        batch = {"x": pinned, "kept": kept, "array": array, "log": []}
        for index in range(6):
            for buffer in (pinned, kept, array):
                buffer[:] = index
            batch["log"][:] = [index]
            yield batch

    for index, batch in enumerate(Prefetcher(source(), "cuda", keep_on_host="kept")):
        sim.kernel(10, batch["x"])
        assert [field[-1] for field in batch.values()] == [index] * 4


def test_no_lookahead_past_an_object_that_cannot_be_copied(sim):
    def source():
        seen = set()
        for index in range(4):
            seen.add(index)
            yield seen

    assert [len(seen) for seen in Prefetcher(source(), "cuda")] == [1, 2, 3, 4]


@pytest.mark.parametrize(("protection", "race"), [("_fence", "overwrote"), ("join", "before its")])
def test_the_simulation_notices_a_missing_protection(sim, monkeypatch, protection, race):
    monkeypatch.setattr(Transfer, protection, lambda *_: None)
    for batch in Prefetcher([torch.zeros(MEGABYTE)] * 4, "cuda"):
        sim.kernel(10, batch)
    assert any(race in text for text in sim.races)
    sim.races.clear()


def test_the_consumer_may_change_streams(sim):
    streams = [sim.new_stream(), sim.new_stream()]
    batches = iter(Prefetcher([torch.zeros(MEGABYTE)] * 6, "cuda"))
    for index in range(6):
        with sim.on(streams[index % 2]):
            batch = next(batches)
            sim.kernel(0.1, batch)
        assert index == 0 or sim.protected[-1] == (batch.data_ptr(), streams[index % 2])


def test_a_batch_that_is_never_delivered_is_protected_from_reuse(sim):
    for _ in Prefetcher([torch.zeros(MEGABYTE)] * 6, "cuda"):
        break
    assert [stream for _, stream in sim.protected] == [sim.copy_stream]


def test_a_host_that_runs_ahead_is_held_without_idling_the_gpu(sim, clock):
    start_ns, lead_ms = clock.ns, []
    sim.ms_per_mb = 0.01
    sim.check_sources = sim._reading.clear
    for batch in Prefetcher([sim.pin(torch.zeros(100 * MEGABYTE))] * 10, "cuda"):
        sim.kernel(50, batch)
        lead_ms.append((sim.stream.free_at - clock.ns) / 1e6)
    assert max(lead_ms) <= 5 * 50
    assert sim.stream.free_at - start_ns == (1 + 10 * 50) * 1e6


def test_many_small_tensors_travel_as_one_copy(sim):
    bare = forked(Items(8, lambda _: [torch.ones(16)] * 64), 4, num_workers=1)
    for source in (bare, list(bare)):
        sim.uploads = 0
        assert len(list(Prefetcher(source, "cuda"))) == sim.uploads == 2


def test_the_transform_runs_on_the_copy_stream(sim):
    (batch,) = Prefetcher([torch.ones(2)], "cuda", transform=lambda x: (x * 2, sim.stream))
    assert batch[0].tolist() == [2, 2]
    assert batch[1] is sim.copy_stream
    assert sim.protected == [(batch[0].data_ptr(), sim.stream)]


def test_fetching_during_graph_capture_is_a_clear_error(sim):
    batches = iter(Prefetcher(Counting(3), "cuda"))
    sim.in_capture = True
    with pytest.raises(RuntimeError, match="before the capture"):
        next(batches)
    sim.in_capture = False
    assert len(list(batches)) == 3


def test_wrap_measures_a_prefetcher_with_its_settings(sim):
    loader = loaderdiag.wrap(Prefetcher([torch.ones(MEGABYTE)] * 3, "cuda", transform=len))
    assert list(loader) == [MEGABYTE] * 3
    assert loader.report().to_dict()["copy_total_s"] == 0.003


def test_a_stateful_sampler_inside_a_batch_sampler(sim):
    sampler = Stateful(8)
    bare = DataLoader(torch.arange(8), batch_sampler=BatchSampler(sampler, 2, drop_last=False))
    assert [sampler.made for _ in Prefetcher(bare, "cuda")] == [2, 4, 6, 8]


def test_a_batch_fetched_early_under_inference_mode_can_be_trained_on(device):
    batches = iter(Prefetcher([torch.ones(2)] * 2, device))
    with torch.inference_mode():
        next(batches)
    assert not next(batches).is_inference()


def test_no_lookahead_past_a_custom_mapping_that_the_source_may_fill_again(sim):
    def source():
        info = collections.UserDict()
        for info["index"] in range(4):
            yield torch.ones(2), info

    assert [info["index"] for _, info in Prefetcher(source(), "cuda")] == [0, 1, 2, 3]


@pytest.mark.parametrize("meets_the_end", [False, True])
@pytest.mark.parametrize(("samples", "loop_draws"), [(8, 0), (9, 0), (8, 1)])
def test_a_seeded_shuffle_is_the_same_in_later_epochs(sim, samples, loop_draws, meets_the_end):
    def epochs(feed):
        generator = torch.Generator().manual_seed(1)

        def step(batch):
            return batch.tolist(), torch.rand(loop_draws, generator=generator).tolist()

        loader = feed(DataLoader(Items(samples, int), 2, shuffle=True, generator=generator))
        steps = None if meets_the_end else math.ceil(samples / 2)
        return [list(map(step, islice(loader, steps))) for _ in range(3)]

    assert epochs(lambda bare: Prefetcher(bare, "cuda")) == epochs(lambda bare: bare)
