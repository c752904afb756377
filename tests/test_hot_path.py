"""What `next()` does and leaves undone. Calls are counted, not timed."""

import contextlib
import gc
import itertools
import random
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import loaderdiag
from loaderdiag.errors import LoaderdiagWarning
from loaderdiag.record import background, nesting, recorder
from tests import helpers
from tests.helpers import slow_batches

OURS = Path(loaderdiag.__file__).parent


@contextlib.contextmanager
def our_calls():
    """The file of each function of ours that this thread calls."""
    files = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(str(OURS)):
            files.append(Path(frame.f_code.co_filename).relative_to(OURS))

    gc.collect()  # or a collection would close the generators that earlier simulations left
    sys.setprofile(note)
    try:
        yield files
    finally:
        sys.setprofile(None)


def test_next_neither_analyses_nor_builds_rows(sim, monkeypatch, tmp_path):
    monkeypatch.setattr(recorder, "_ARCHIVE_BYTES", 0)
    loader = loaderdiag.wrap(DataLoader(range(1000)), capture=tmp_path)
    batches = iter(loader)
    with our_calls() as files:
        for _ in range(999):
            next(batches)
            sim.kernel(1)
    assert "analysis" not in {file.parts[0] for file in files}
    assert "step_buffer.py" not in {file.name for file in files}
    assert loader.report().to_dict()["steps"] == 999


def test_the_background_thread_archives_and_then_ends(clock, monkeypatch):
    monkeypatch.setattr(recorder, "_ARCHIVE_BYTES", 0)
    loader = loaderdiag.wrap(range(100))
    list(loader)
    helpers.wait_for(lambda: loader._recorder._archive.held().steps == 100)
    helpers.wait_for(helpers.background_thread_is_gone)


def test_the_loop_helps_out_if_no_thread_can_be_started(clock, monkeypatch):
    monkeypatch.setattr(background, "add", lambda _: None)
    monkeypatch.setattr(recorder, "_MAX_PENDING_STEPS", 100)
    loader = loaderdiag.wrap(range(1000))
    assert max(len(loader._recorder.pending) for _ in loader) < 200
    assert loader.report().to_dict()["steps"] == 1000


def test_a_step_costs_the_same_however_many_iterators_are_open(clock):
    def cost(count):
        iterators = [iter(loaderdiag.wrap(DataLoader(range(100)))) for _ in range(count)]
        for _ in range(40):  # past the first steps, which are watched
            clock.sleep(20)
            for batches in iterators:
                next(batches)
        with our_calls() as files:
            next(iterators[0])
        threads = [thread for thread in threading.enumerate() if "loaderdiag" in thread.name]
        return len(files), len(threads), len(gc.callbacks)

    assert cost(60) == cost(2)


# Several loaders on one thread.


def nested_by_the_rule(intervals, give, done):
    inside = (range(start, end) for start, end in intervals if give <= start and end <= done)
    return len({ms for interval in inside for ms in interval})


@pytest.mark.parametrize("seed", range(5))
def test_time_in_other_loaders_for_any_order_of_fetches(clock, seed):
    pick = random.Random(seed)
    loaders = [loaderdiag.wrap(slow_batches(clock, [pick.randint(1, 9)] * 99)) for _ in range(4)]
    iterators = list(map(iter, loaders))
    fetches, steps, given_at = [], [[] for _ in loaders], {}
    for _ in range(60):
        which = pick.choices(range(4), weights=[8, 4, 2, 1])[0]
        ask = clock.ns // 10**6
        next(iterators[which])
        if which in given_at:
            steps[which].append((given_at[which], ask))
        given_at[which] = clock.ns // 10**6
        fetches.append((ask, given_at[which]))
        clock.sleep(pick.randint(1, 9))
    for which, loader in enumerate(loaders):
        others = fetches + [step for own in steps if own is not steps[which] for step in own]
        expected = [nested_by_the_rule(others, *step) for step in steps[which]]
        rows = loader._recorder.trace().steps if which in given_at else None
        if rows is not None:
            assert (rows["nested_ns"][rows["cut_short"] == 0] // 10**6).tolist() == expected


def test_a_validation_longer_than_the_log_is_still_taken_out(clock, monkeypatch):
    monkeypatch.setattr(nesting, "_CAPACITY", 16)
    monkeypatch.setattr(nesting.this_thread, "steps", nesting.ThreadSteps())
    training = loaderdiag.wrap(range(3))
    validation = loaderdiag.wrap(slow_batches(clock, [2] * 100))
    for _ in training:
        with loaderdiag.section("train"):
            clock.sleep(10)
        for _ in validation:
            with loaderdiag.section("validate"):
                clock.sleep(3)
    figures = training.report().to_dict()
    assert (figures["other_loaders_s"], figures["breakdown_s"]["compute"]) == (1.5, 0.03)
    assert [section["name"] for section in figures["sections"]] == ["train"]


def test_loops_three_deep_are_taken_out_once(clock, monkeypatch):
    monkeypatch.setattr(nesting, "_CAPACITY", 16)
    monkeypatch.setattr(nesting.this_thread, "steps", nesting.ThreadSteps())
    outer, middle, inner = (loaderdiag.wrap(range(length)) for length in (2, 2, 100))
    for _ in outer:
        clock.sleep(10)
        for _ in middle:
            clock.sleep(5)
            for _ in inner:
                clock.sleep(1)
    figures = outer.report().to_dict()
    assert (figures["other_loaders_s"], figures["breakdown_s"]["compute"]) == (0.42, 0.02)


def test_a_step_may_end_while_a_section_looks_for_it(clock, monkeypatch):
    training = iter(loaderdiag.wrap(range(2)))
    abandoned = [iter(loaderdiag.wrap(range(2)))]
    next(training)
    next(abandoned[0])

    def collect_and_slice(steps, count):
        abandoned.clear()
        return itertools.islice(steps, count)

    monkeypatch.setattr(nesting, "islice", collect_and_slice)
    with loaderdiag.section("forward"):
        clock.sleep(1)
    assert (abandoned, list(training)) == ([], [1])


def test_no_events_pile_up_after_a_fault(sim):
    loader = loaderdiag.wrap([torch.ones(4)] * 300, "cuda", samples=lambda _: 1 / 0)
    with pytest.warns(LoaderdiagWarning, match="ZeroDivisionError"):
        assert len([sim.item() for _ in loader]) == 300
    assert sim.events_made < 30


def test_a_slow_transform_is_no_late_batch(clock):
    def transform(batch):
        clock.sleep(5000)
        loader._recorder.check_for_late_batch()
        return batch

    loader = loaderdiag.wrap(DataLoader(range(2)), "cpu", transform=transform, late_s=1)
    assert len(list(loader)) == 2
    assert not loader._recorder.probes.has_warned_of_lateness


# Steps without a CUDA event.


def train(sim, waits_ms, syncs, device=None, batch=None):
    loader = loaderdiag.wrap(slow_batches(sim.host, waits_ms, batch), device)
    for _, sync in zip(loader, syncs, strict=True):
        sim.kernel(5)
        if sync:
            sim.item()
    return loader.report().to_dict()


def test_a_gpu_that_keeps_level_is_sampled_and_the_totals_stay_exact(sim):
    figures = train(sim, [0.5] * 1000, [True] * 1000)
    assert figures["host_only_steps"] > 800
    assert figures["breakdown_s"]["data_stall"] == pytest.approx(0.4995)
    assert figures["breakdown_s"]["compute"] == pytest.approx(5)


@pytest.mark.parametrize("sync_every", [2, 13, 10**6])
def test_a_gpu_that_lags_has_an_event_in_every_step(sim, sync_every):
    figures = train(sim, [0.5] * 500, [step % sync_every == 1 for step in range(500)])
    assert figures["host_only_steps"] == 0
    assert figures["breakdown_s"]["compute"] == pytest.approx(2.5)


def test_long_waits_have_their_events(sim):
    assert train(sim, [2] * 300, [True] * 300)["host_only_steps"] == 0


def train_with_hidden_waits(sim, *, steps, step_ms, every, wait_ms, queued_ms):
    """The GPU is level with the host, but for a kernel that is queued just before each wait."""
    waits_ms = [wait_ms if step and step % every == 0 else 0 for step in range(steps)]
    loader = loaderdiag.wrap(slow_batches(sim.host, waits_ms))
    for step, _ in enumerate(loader):
        sim.kernel(step_ms)
        sim.item()
        if step % every == every - 1:
            sim.kernel(queued_ms)
    return loader.report().to_dict()


def test_a_hidden_wait_that_recurs_is_misread_only_once(sim):
    figures = train_with_hidden_waits(
        sim, steps=1500, step_ms=2, every=200, wait_ms=250, queued_ms=300
    )
    assert figures["breakdown_s"]["data_stall"] == pytest.approx(0.25)


def test_a_few_brief_waits_do_not_end_the_sampling(sim):
    waits_ms = [4 if step % 400 == 399 else 0 for step in range(3000)]
    assert train(sim, waits_ms, [True] * 3000)["host_only_steps"] > 2300


def test_one_long_wait_without_an_event_puts_the_sampling_off(sim):
    waits_ms = [20 if step == 1000 else 0 for step in range(1500)]
    assert train(sim, waits_ms, [True] * 1500)["host_only_steps"] < 1000


def test_brief_hidden_waits_are_misread_for_about_1_percent_of_the_run(sim):
    figures = train_with_hidden_waits(
        sim, steps=6000, step_ms=1, every=100, wait_ms=9, queued_ms=10
    )
    assert figures["lost_share"] < 0.01


def test_a_loop_that_stops_synchronising_is_noticed(sim):
    figures = train(sim, [0.5] * 1000, [step < 500 for step in range(1000)])
    assert 300 < figures["host_only_steps"] < 550
    assert figures["breakdown_s"]["data_stall"] == pytest.approx(0.25, abs=0.007)


def test_small_copies_in_steps_without_events_are_estimated(sim):
    figures = train(sim, [0] * 1000, [True] * 1000, "cuda", sim.pin(torch.zeros(5000)))
    assert (figures["host_only_steps"] > 800, figures["copy_is_estimate"]) == (True, True)
    assert figures["copy_total_s"] == pytest.approx(0.02)
    assert figures["copy_hidden_s"] == 0


def test_a_copy_that_keeps_the_gpu_waiting_is_timed_in_every_step(sim):
    figures = train(sim, [0] * 300, [True] * 300, "cuda", sim.pin(torch.zeros(250_000)))
    assert (figures["host_only_steps"], figures["copy_total_s"]) == (0, pytest.approx(0.3))


def test_a_direct_copy_ends_before_its_source_is_asked_again(sim):
    def source():
        buffer = sim.pin(torch.zeros(250_000))
        for index in range(5):
            yield buffer.fill_(index)

    seen = []
    for batch in loaderdiag.wrap(source(), "cuda"):
        sim.kernel(10, batch)
        seen.append(batch[0].item())
    assert (seen, sim.races) == ([0, 1, 2, 3, 4], [])
