"""Changing a real DataLoader's settings in mid-epoch must not change the training."""

import gc
import multiprocessing
import os
import pickle
import random
import signal
import socket
import time
from functools import partial

import numpy as np
import psutil
import pytest
import torch
import torch.nested._internal.nested_tensor  # or each worker of torch 2.4 imports it anew
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Sampler,
    TensorDataset,
    get_worker_info,
)

import loaderdiag
from loaderdiag.feed.autotune import switching
from tests import commands
from tests.autotune_helpers import at_random, steered, to
from tests.helpers import (
    Items,
    Stream,
    in_a_child,
    numbered,
    outcome,
    random_item,
    rng_state,
    seed_all,
    wait_for,
)

pytestmark = [
    pytest.mark.usefixtures("forking", "impatient"),
    pytest.mark.filterwarnings("ignore:loaderdiag. autotune"),
]
CASES = int(os.environ.get("FUZZ_CASES", 8))


def tuned(bare, *args, **options):
    return loaderdiag.wrap(bare, *args, autotune=True, **options)


def summary_of(loader):
    return loader.report().to_dict()


def restriction(loader):
    notes = [note for note in summary_of(loader)["notes"] if note.startswith("Autotuning")]
    return "".join(notes)


def workers_used(loader):
    changes = [change["settings"] for change in summary_of(loader)["config_changes"]]
    return [settings["num_workers"] for settings in changes if "num_workers" in settings]


class OwnOrder(Sampler):
    """It draws from NumPy's generator as soon as it is asked for an iterator."""

    def __iter__(self):
        return iter(np.random.permutation(70).tolist())


def failing_at(bad, index):
    if index == bad:
        raise KeyError(f"no item {index}")
    return numbered(index)


def random_loader(seed):
    draws = random.Random(seed)
    workers = draws.choice([0, 0, 1, 2])
    dataset = Items(70, partial(failing_at, draws.choice([-1, -1, draws.randrange(70)])))
    generator = draws.choice([None, torch.Generator().manual_seed(seed)])
    sampler = draws.choice([None, OwnOrder(), RandomSampler(dataset, generator=generator)])
    return DataLoader(
        dataset,
        draws.choice([2, 3]),
        shuffle=sampler is None,
        sampler=sampler,
        drop_last=draws.random() < 0.5,
        generator=generator,
        num_workers=workers,
        persistent_workers=bool(workers) and draws.random() < 0.5,
    )


def train(loader, seed, disturb=lambda: None):
    """All that the loop can see, in epochs that it may leave early, and with draws of its own."""
    seed_all(seed)
    draws = random.Random(seed)
    seen = []
    for _ in range(3):
        batches = iter(loader)
        for _ in range(draws.choice([99, 99, 5, 21, 33])):
            seen.append((torch.rand(()).item(), np.random.rand(), random.random()))
            batch = outcome(next, batches)
            seen.append(batch if isinstance(batch, tuple) else [each.tolist() for each in batch])
            if batch[0] is StopIteration:
                break
            disturb()
        del batches
        gc.collect()  # an error's traceback may hold the iterator
    return seen, rng_state(), loader.generator and loader.generator.get_state().tolist()


@pytest.mark.parametrize("seed", range(CASES))
def test_random_changes_leave_the_batches_errors_and_generators_as_they_were(seed, request):
    expected = train(random_loader(seed), seed)
    descriptors = psutil.Process().num_fds()
    bare = random_loader(seed)
    device = "cuda" if seed % 3 == 1 else None
    if device:
        request.getfixturevalue("sim")
    loader = tuned(bare, device, prefetch=seed % 6 == 4 and bare.num_workers > 0)
    draws = random.Random(seed)

    def kill_an_added_worker():
        children = multiprocessing.active_children()
        if seed % 4 == 3 and not bare.num_workers and children and draws.random() < 0.1:
            os.kill(draws.choice(children).pid, signal.SIGKILL)

    with steered(at_random(seed)), pytest.MonkeyPatch.context() as patch:
        patch.setattr("loaderdiag.record.worker.watchdog.report_death", lambda *_: None)
        assert train(loader, seed, kill_an_added_worker) == expected
    assert summary_of(loader)["config_changes"] or "failed" in restriction(loader)
    assert "fault" not in restriction(loader)
    loader.close()
    assert not multiprocessing.active_children()
    wait_for(lambda: gc.collect() >= 0 and psutil.Process().num_fds() <= descriptors + 2, 10)


def test_two_ranks_change_settings_on_their_own(tmp_path):
    script = commands.SCRIPTS / "autotune_ranks.py"
    ranks = [commands.start(tmp_path, script, rank, tmp_path / "store") for rank in (0, 1)]
    first, second = map(commands.finish, ranks)
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "[]\n" != first.stdout != second.stdout != "[]\n"


@pytest.mark.parametrize("settings", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_without_a_change_even_the_augmentations_are_the_same(settings):
    def draws(feed):
        seed_all()
        loader = feed(DataLoader(Items(12, random_item), 2, shuffle=True, **settings))
        return [batch["draws"].tolist() for _ in range(2) for batch in loader], rng_state()

    with steered(to()):
        assert draws(tuned) == draws(lambda bare: bare)


MODULES_RNG = random.Random(0)


class OwnGenerators(Items):
    def __init__(self):
        self.length = 120
        self.rng = np.random.default_rng(0)
        self.generator = torch.Generator().manual_seed(0)

    def __getitem__(self, index):
        pair = torch.rand(2, dtype=torch.float64)[0], torch.rand((), generator=self.generator)
        return np.array(
            [*pair, MODULES_RNG.random(), random.random(), np.random.rand(), self.rng.random()]
        )


@pytest.mark.parametrize("worker_init_fn", [None, seed_all])
def test_new_workers_never_repeat_the_random_streams_of_earlier_ones(worker_init_fn):
    loader = tuned(DataLoader(OwnGenerators(), 2, num_workers=1, worker_init_fn=worker_init_fn))
    counts = iter([2] * 12 + [1] * 12 + [3] * 12 + [2] * 99)
    with steered(lambda policy: to(num_workers=next(counts))(policy)):
        draws = torch.cat(list(loader))
    assert workers_used(loader) == [2, 1, 3, 2]
    assert [len(column.unique()) for column in draws.T] == [120] * 6


def test_it_says_once_that_augmentations_change_and_marks_the_step():
    def worker_count(_):
        return get_worker_info().num_workers if get_worker_info() else 0

    loader = tuned(DataLoader(Items(40, worker_count)))
    with steered(to(num_workers=2)), pytest.warns(Warning, match="augmentations") as said:
        counts = [int(batch) for _ in range(2) for batch in loader]
    assert len([each for each in said if "autotune" in str(each.message)]) == 1
    summary = summary_of(loader)
    settings = {"num_workers": 2, "prefetch_factor": 2}
    assert summary["config_changes"] == [{"step": counts.index(2), "settings": settings}]
    assert sum(row["batches"] for row in summary["loader"]["workers"]) == counts.count(2)
    assert str(loader.report()).endswith("prefetch_factor=2.")
    assert loader.num_workers == 0


def test_a_missing_set_epoch_is_still_found():
    dataset = range(200)
    loader = tuned(DataLoader(dataset, 4, sampler=DistributedSampler(dataset, 1, 0)))
    with steered(to(num_workers=1)):
        for _ in range(3):
            list(loader)
    assert "repeated-order" in [finding["id"] for finding in summary_of(loader)["findings"]]


def only_in_the_main_process(misbehave, index):
    if get_worker_info() and index >= 9:
        misbehave()
    return index


def fail_as_cuda_does():
    raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")


@pytest.mark.parametrize(
    ("misbehave", "reason"),
    [
        (fail_as_cuda_does, "Cannot re-initialize CUDA"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "num_workers=2 failed"),
        (lambda: time.sleep(600), "timed out"),
    ],
)
@pytest.mark.filterwarnings("ignore:loaderdiag")
def test_it_goes_back_if_the_dataset_does_not_work_in_a_worker(misbehave, reason, monkeypatch):
    if reason == "timed out":
        monkeypatch.setattr(switching, "MIN_PATIENCE_S", 0.5)
    loader = tuned(DataLoader(Items(30, partial(only_in_the_main_process, misbehave))))
    with steered(to(num_workers=2)):
        assert [int(batch) for _ in range(2) for batch in loader] == [*range(30)] * 2
    assert reason in restriction(loader)
    assert "Settings to keep" not in str(loader.report())


def failing_start(_):
    os._exit(3)


@pytest.mark.parametrize("problem", ["pickle", "start", "guard", "daemon"])
@pytest.mark.filterwarnings("ignore:Got pickle error", "ignore:Exception ignored")
def test_workers_that_cannot_start_are_done_without(problem, tmp_path):
    def run():
        if problem in ("pickle", "guard"):
            multiprocessing.set_start_method("spawn", force=True)
        if problem == "guard":
            (tmp_path / "train.py").write_text("train()")
            __import__("__main__").__file__ = str(tmp_path / "train.py")
        multiprocessing.current_process()._config["daemon"] = problem == "daemon"
        init = failing_start if problem == "start" else None
        loader = tuned(DataLoader(Items(20, lambda index: index), worker_init_fn=init))
        with steered(to(num_workers=2)):
            return [int(batch) for batch in loader], restriction(loader)

    batches, note = in_a_child(run)
    assert batches == list(range(20))
    reasons = {"pickle": "pickle", "start": "exit code 3", "guard": "__main__", "daemon": "daemon"}
    assert reasons[problem] in note.lower()


def test_no_worker_is_started_for_a_dataset_with_an_open_file_or_a_model(tmp_path):
    (tmp_path / "data").write_bytes(bytes(range(20)))
    model = torch.nn.Linear(1, 1)
    with (tmp_path / "data").open("rb") as file:
        for make, reason in (
            (lambda _: file.read(1)[0], "an open BufferedReader"),
            (lambda index: index + 0 * int(model(torch.ones(1)).item()), "a model"),
        ):
            loader = tuned(DataLoader(Items(20, make)))
            with steered(to(num_workers=2)):
                assert [int(batch) for batch in loader] == list(range(20))
            assert reason in restriction(loader)
            assert workers_used(loader) == []


def test_workers_do_not_share_a_file_position_that_is_out_of_sight(tmp_path):
    (tmp_path / "data").write_bytes(bytes(range(40)))
    fd = os.open(tmp_path / "data", os.O_RDONLY)

    def read(index):
        os.lseek(fd, index, os.SEEK_SET)
        time.sleep(0.002)
        return os.read(fd, 1)[0]

    loader = tuned(DataLoader(Items(40, read)))
    with steered(to(num_workers=3)):
        assert [int(batch) for batch in loader] == list(range(40))
    os.close(fd)
    assert workers_used(loader) == [3]


def test_workers_do_not_share_a_connection_that_is_out_of_sight():
    near, far = (end.detach() for end in socket.socketpair())

    def ask(index):
        os.write(far, bytes([index]))
        time.sleep(0.002)
        return os.read(near, 1)[0]

    loader = tuned(DataLoader(Items(20, ask)))
    with steered(to(num_workers=3)):
        assert [int(batch) for batch in loader] == list(range(20))
    os.close(near)
    os.close(far)
    assert "not connected" in restriction(loader)


class Scaled(Items):
    scale = 1

    def __getitem__(self, index):
        return index * self.scale


def test_what_the_loop_does_to_the_dataset_reaches_the_next_batch():
    dataset = Scaled(30, None)
    loader = tuned(DataLoader(dataset))
    seen = []
    with steered(to(num_workers=2)):
        for batch in loader:
            seen.append(int(batch))
            if len(seen) == 15:
                dataset.scale = -1
    assert seen == [*range(15), *range(-15, -30, -1)]
    assert workers_used(loader) == [2, 0]


def test_a_dataset_that_fills_a_cache_gets_workers_only_once_it_is_full():
    cache = {}
    loader = tuned(DataLoader(Items(20, lambda index: cache.setdefault(index, index))))
    with steered(lambda policy: len(cache) > 3 and to(num_workers=2)(policy)):
        list(loader)
        assert (len(cache), workers_used(loader)) == (20, [])
        list(loader)
    assert workers_used(loader) == [2]
    assert restriction(loader) == ""


class DrawsAsItGoes(Sampler):
    def __iter__(self):
        return (int(torch.randint(99, ())) for _ in range(30))


def test_a_sampler_that_draws_as_it_goes_is_not_read_early():
    def run(feed):
        seed_all()
        loader = feed(DataLoader(range(99), sampler=DrawsAsItGoes()))
        return [(int(batch), torch.rand(()).item()) for batch in loader]

    updates = iter(range(99))
    with steered(lambda policy: next(updates) > 3 and to(num_workers=2)(policy)):
        assert run(tuned) == run(lambda bare: bare)


def test_a_sampler_that_shares_its_generator_with_the_loop_is_not_read_early():
    def run(feed):
        generator = torch.Generator().manual_seed(0)
        sampler = RandomSampler(range(400), replacement=True, generator=generator)
        loader = feed(DataLoader(range(400), 8, sampler=sampler))
        return [(batch.tolist(), torch.rand((), generator=generator).item()) for batch in loader]

    updates = iter(range(99))
    with steered(lambda policy: next(updates) > 3 and to(num_workers=3)(policy)):
        assert run(tuned) == run(lambda bare: bare)


class Breaking(Sampler):
    def __iter__(self):
        yield from range(12)
        raise KeyError("no more")


def test_a_samplers_error_comes_at_its_own_step():
    batches = iter(tuned(DataLoader(range(20), sampler=Breaking())))
    with steered(to(num_workers=2)):
        assert [int(next(batches)) for _ in range(12)] == list(range(12))
        with pytest.raises(KeyError, match="no more"):
            next(batches)
        assert list(batches) == []


def test_an_iterable_dataset_changes_only_its_transport_and_only_between_epochs():
    bare = DataLoader(Stream(9, 4), 2, num_workers=2)
    loader = tuned(bare)
    with steered(to(prefetch=True)):
        for _ in range(2):
            assert [batch.tolist() for batch in loader] == [batch.tolist() for batch in bare]
    assert summary_of(loader)["config_changes"] == [{"step": 7, "settings": {"prefetch": True}}]
    assert "depends on its workers" in restriction(loader)
    loader.close()


def test_other_loaders_are_left_as_they_are():
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    for bare in (stateful(range(9)), DataLoader(Stream(9)), list(range(9))):
        loader = tuned(bare)
        with steered(to(num_workers=2)):
            assert len(list(loader)) == 9
        assert "changes nothing" in restriction(loader)


def test_dropping_a_loader_stops_its_persistent_workers_at_once():
    bare = DataLoader(TensorDataset(torch.arange(40)), num_workers=1, persistent_workers=True)
    loader = tuned(bare)
    with steered(to(num_workers=2, prefetch=True)):
        list(loader)
        workers = set(multiprocessing.active_children())
        list(loader)
    assert set(multiprocessing.active_children()) == workers
    assert len(workers) == 2
    gc.disable()
    try:
        del bare, loader
        assert not multiprocessing.active_children()
    finally:
        gc.enable()


def test_bad_arguments_are_refused_and_a_pickled_wrapper_still_tunes():
    with pytest.raises(TypeError, match="autotune must be True or False"):
        loaderdiag.wrap([], autotune="yes")
    with pytest.raises(ValueError, match="needs the probes"):
        tuned([], probes=False)
    loader = pickle.loads(pickle.dumps(tuned(DataLoader(range(20)))))
    with steered(to(num_workers=1)):
        list(loader)
    assert workers_used(loader) == [1]


SCRIPT = """
import time
from torch.utils.data import DataLoader, Dataset, get_worker_info

class Remote(Dataset):
    def __len__(self):
        return 3000
    def __getitem__(self, index):
        time.sleep(0.04)
        return index, get_worker_info() is not None

if __name__ == "__main__":
    from_workers = 0
    for step, (index, is_from_worker) in enumerate(DataLoader(Remote())):
        assert index == step
        time.sleep(0.02)
        from_workers += int(is_from_worker)
        if from_workers == 200:
            break
"""


def test_run_autotunes_an_unmodified_script(tmp_path):
    script = commands.written(tmp_path, SCRIPT)
    done = commands.command(tmp_path, "run", "-o", "r.json", "--autotune", script)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("random augmentations will differ") == 1
    assert commands.saved(tmp_path)["config_changes"][0]["settings"]["num_workers"] > 0
    assert "Settings to keep" in done.stdout
    assert "num_workers=0" not in commands.saved(tmp_path)["next_step"]
