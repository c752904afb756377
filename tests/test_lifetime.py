"""However a loop ends, nothing of ours is left, and without the garbage collector's help."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import weakref

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import loaderdiag
from loaderdiag.record import background, epoch, recorder
from loaderdiag.record.step_profile.sampler import Sampler
from tests import helpers
from tests.helpers import Items, pool_traces


@pytest.fixture(autouse=True)
def _no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(params=["Prefetcher", "wrap"])
def make(request, device):
    def make(**settings):
        bare = DataLoader(Items(400, helpers.numbered), 2, num_workers=2, **settings)
        if request.param == "wrap":
            return loaderdiag.wrap(bare, device, prefetch=True)
        return loaderdiag.Prefetcher(bare, device)

    return make


def test_break_stops_the_workers_and_keeps_the_pool(make):
    loader = make()
    for _ in loader:
        break
    assert not multiprocessing.active_children()
    assert pool_traces()


@pytest.mark.parametrize("persistent", [False, True])
def test_dropping_the_loader_frees_everything(make, persistent, request):
    loader = make(persistent_workers=persistent)
    for _ in loader:
        break
    del loader
    assert not multiprocessing.active_children()
    if "sim" in request.fixturenames:
        assert not request.getfixturevalue("sim").registered
    else:
        assert not pool_traces()


@pytest.mark.parametrize("persistent", [False, True])
def test_close_works_on_a_held_iterator_and_can_be_repeated(make, persistent):
    with make(persistent_workers=persistent) as loader:
        held = iter(loader)
        x, _ = next(held)
    loader.close()
    assert not multiprocessing.active_children()
    assert not [trace for trace in pool_traces() if trace.startswith("/")]
    assert next(held, None) is None
    assert x[1].tolist() == [1] * 5
    assert len(list(loader)) == 200


def test_a_loader_in_a_dead_cycle_is_collected_safely(sim):
    sim.ms_per_mb = 1e6  # so that slots are still on loan
    cycle = [loaderdiag.Prefetcher(DataLoader(Items(4, helpers.numbered), num_workers=1), "cuda")]
    assert len(list(cycle[0])) == 4
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert not sim.registered


@pytest.mark.timeout(20)
def test_an_iterator_may_be_collected_while_threading_holds_its_own_lock():
    batches = iter(loaderdiag.wrap(DataLoader(range(4))))
    next(batches)
    with threading._active_limbo_lock:  # as in `enumerate`. No thread can end meanwhile.
        del batches
    helpers.wait_for(helpers.background_thread_is_gone)


def test_an_iterator_may_be_collected_at_any_call_on_the_background_thread(monkeypatch):
    def drop_at_a_call(frame, event, _):
        is_there = event == "c_call" and threading.current_thread().name == background.NAME
        if is_there and is_held.is_set() and next(calls) == chosen:
            held.clear()

    monkeypatch.setattr(background, "_EVERY_S", 0.001)
    helpers.wait_for(helpers.background_thread_is_gone)
    threading.setprofile(drop_at_a_call)
    try:
        for chosen in range(32):  # noqa: B007 (`drop_at_a_call` reads it)
            held, is_held, calls = [], threading.Event(), itertools.count()
            held.append(iter(loaderdiag.wrap(DataLoader(range(4)))))
            is_held.set()
            helpers.wait_for(helpers.background_thread_is_gone)
    finally:
        threading.setprofile(None)


def test_a_killed_worker_gives_torchs_own_error(make):
    def kill_and_go_on(loader):
        for index, _ in enumerate(loader):
            if index == 3:
                os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)

    with make() as loader, pytest.raises(RuntimeError, match=r"DataLoader worker \(pid"):
        kill_and_go_on(loader)
    assert not multiprocessing.active_children()


def test_a_forked_child_does_not_close_the_parents_pool():
    bare = DataLoader(Items(40, helpers.numbered), 2, num_workers=1)
    loader = loaderdiag.wrap(bare, "cpu", prefetch=True)
    batches = iter(loader)
    first = next(batches)
    child = multiprocessing.get_context("fork").Process(target=loader.close)
    child.start()
    child.join()
    helpers.assert_same([first, *batches], list(bare))
    assert child.exitcode == 0


class Cycle:
    """Garbage that only the collector frees."""

    def __init__(self, batch):
        self.batch = batch
        self.itself = self


@pytest.mark.usefixtures("forking")
@pytest.mark.parametrize(
    "device", ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_a_forked_worker_does_not_free_a_batch_that_was_left_in_a_cycle(device):
    def is_freed_here(_):
        gc.collect()
        return garbage() is None

    with loaderdiag.Prefetcher([torch.ones(1 << 16)], device, transform=torch.neg) as batches:
        cycle = Cycle(*batches)
    garbage = weakref.ref(cycle)
    gc.collect()  # so that it is old, and outlives the fork
    del cycle
    assert list(DataLoader(Items(1, is_freed_here), None, num_workers=1)) == [False]


ENDLESS = """
import sys, torch, loaderdiag
data = torch.utils.data.TensorDataset(torch.zeros(10**6, 8))
bare = torch.utils.data.DataLoader(data, 2, num_workers=2, persistent_workers=True)
batches = iter(loaderdiag.wrap(bare, sys.argv[1], prefetch=True))
next(batches)
print("running", flush=True)
if sys.argv[2] == "interrupt":
    for batch in batches:
        pass
"""


@pytest.mark.parametrize("ending", ["interrupt", "exit"])
@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_process_ends_cleanly_in_mid_epoch(target, ending):
    with subprocess.Popen(
        [sys.executable, "-W", "ignore", "-c", ENDLESS, target, ending],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.readline() == "running\n"
        workers = psutil.Process(process.pid).children()
        if ending == "interrupt":
            time.sleep(0.2)
            os.killpg(process.pid, signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    assert not psutil.wait_procs(workers, timeout=10)[1]
    if ending == "interrupt":
        assert "KeyboardInterrupt" in errors
    else:
        assert (process.returncode, errors) == (0, "")


def test_a_deterministic_training_run_ends_with_identical_weights(device):
    def train(feed):
        torch.manual_seed(0)
        layers = torch.nn.Linear(3, 16), torch.nn.Dropout(), torch.nn.Linear(16, 1)
        model = torch.nn.Sequential(*layers).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        loader = feed(DataLoader(Items(200, helpers.random_item), 8, shuffle=True, num_workers=2))
        for _ in range(3):
            for batch in loader:
                optimizer.zero_grad()
                error = model(batch["draws"].to(device))[:, 0] - batch["py"].to(device)
                error.square().mean().backward()
                optimizer.step()
        return model.state_dict()

    got = train(lambda bare: loaderdiag.wrap(bare, device, prefetch=True))
    helpers.assert_same(got, train(helpers.identity))


def test_an_interrupt_in_iter_leaves_no_open_epoch_and_the_next_one_measured(monkeypatch):
    def interrupt(frame, event, _):
        is_there = frame.f_code.co_filename in files and event in ("call", "c_return")
        if is_there and next(calls) == chosen:
            raise KeyboardInterrupt

    files = {module.__file__ for module in (background, epoch, recorder)}
    monkeypatch.setattr(background, "_EVERY_S", 0.001)
    for chosen in itertools.count():  # noqa: B007 (`interrupt` reads it)
        helpers.wait_for(helpers.background_thread_is_gone, seconds=5)
        loader = loaderdiag.wrap(DataLoader(range(4)))
        calls = itertools.count()
        batches = None
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            batches = iter(loader)
        sys.setprofile(None)
        if batches is not None:
            break
        gc.collect(0)
        batches = iter(loader)
        assert not helpers.background_thread_is_gone()
        assert len(list(batches)) == loader.report().to_dict()["steps"] == 4
    assert chosen > 10


def test_what_a_function_deletes_after_its_loop_is_freed():
    model = torch.nn.Linear(1, 1)
    reference = weakref.ref(model)
    for _ in loaderdiag.wrap(DataLoader(range(12))):
        pass
    del model
    assert reference() is None


def test_the_sampler_goes_on_after_the_process_was_suspended():
    rounds = multiprocessing.RawValue("q")

    def sleep_briefly():
        sampler = Sampler()
        while True:
            sampler._due_ns = time.perf_counter_ns() + 10**9
            sampler.hurry(interval_ns=20_000, for_ns=10**9)
            sampler.run_for(50e-6, contextlib.nullcontext())
            rounds.value += 1

    child = multiprocessing.get_context("fork").Process(target=sleep_briefly)
    child.start()
    try:
        for number in [signal.SIGSTOP, signal.SIGCONT] * 500:
            os.kill(child.pid, number)
            time.sleep(0.001)
        so_far = rounds.value
        helpers.wait_for(lambda: rounds.value > so_far + 1, seconds=20)
    finally:
        child.kill()
        child.join()
