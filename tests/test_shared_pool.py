"""Batches through shared memory, from real workers."""

import contextlib
import errno
import os
import time
import types

import pytest
import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

import loaderdiag
from loaderdiag.errors import LoaderdiagWarning
from loaderdiag.feed.config import FeedConfig
from loaderdiag.feed.shared_pool import idle, memory
from loaderdiag.feed.shared_pool.memory import SharedFile
from loaderdiag.feed.shared_pool.pool import REFUSED
from loaderdiag.feed.shared_pool.slot import FULL, TOO_LARGE
from loaderdiag.feed.shared_pool.stage import SharedPoolStage
from loaderdiag.loaders.adapters.stock import StockAdapter
from loaderdiag.system import host
from tests import helpers
from tests.helpers import Items, assert_same, forked, identity, paths

RING = ("ring", None)
KILOBYTE = 250


def check(bare, device, epochs=1, **options):
    """The batches are the bare loader's. Returns the paths that they took."""
    with loaderdiag.wrap(bare, device, prefetch=True, **options) as loader:
        got = [list(loader) for _ in range(epochs)]
    assert_same(got, [list(bare) for _ in range(epochs)])
    return paths(loader)


def growing(index):
    return torch.full((KILOBYTE * (1 + index * 37 % 400),), float(index))


def test_shapes_that_vary_and_lists_of_tensors(device):
    assert check(forked(Items(60, growing), collate_fn=identity), device, epochs=2) == {RING: 60}


def test_a_view_of_a_large_storage_sends_only_its_own_bytes(device):
    large = torch.rand(1000, 1000)
    bare = forked(Items(4, lambda index: large[index, :10]), None)
    assert check(bare, device, memory_limit=1 << 20) == {RING: 4}


def test_an_iterable_dataset_with_uneven_shards(device):
    bare = forked(helpers.Stream(1, 80, 0), num_workers=3)
    assert check(bare, device) == {RING: 41}


@pytest.mark.skipif(torch.__version__ < "2.6", reason="in_order came with torch 2.6")
def test_out_of_order_delivery(device):
    bare = forked(Items(40, helpers.numbered), in_order=False)
    loader = loaderdiag.wrap(bare, device, prefetch=True)
    got = sorted(loader, key=lambda batch: batch[1][0].item())
    assert_same(got, list(DataLoader(bare.dataset, 2)))
    assert paths(loader) == {RING: 20}


def test_mixed_dtypes_collate_as_in_a_bare_worker(device):
    items = Items(4, lambda index: torch.ones(2, dtype=[torch.float32, torch.int64][index % 2]))
    assert check(forked(items), device) == {RING: 2}


def test_a_collate_error_is_torchs_own_and_leaks_no_slot():
    items = Items(60, lambda index: torch.ones(1 + (index % 2 and index < 58)))
    loader = loaderdiag.wrap(forked(items, num_workers=1), "cpu", prefetch=True)
    batches = iter(loader)
    for _ in range(29):
        with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
            next(batches)
    assert len(list(batches)) == 1
    assert paths(loader) == {RING: 1}


class Mixup:
    """Keeps the previous batch, which must therefore not live in a slot."""

    previous = 0

    def __call__(self, samples):
        batch = default_collate(samples)[0]
        mixed, self.previous = batch + self.previous, batch
        return mixed


def test_a_collate_function_may_keep_what_default_collate_gave_it(device):
    assert check(forked(Items(60, helpers.numbered), collate_fn=Mixup()), device) == {RING: 30}


def forbid_dev_shm(_):
    def refuse(*_, **__):
        raise RuntimeError("/dev/shm is full")

    torch.UntypedStorage._new_shared = torch.UntypedStorage._share_fd_cpu_ = refuse


@pytest.mark.parametrize("collate", [None, lambda samples: default_collate(samples)])
def test_the_pool_needs_no_dev_shm(collate):
    bare = forked(Items(8, helpers.numbered), collate_fn=collate, worker_init_fn=forbid_dev_shm)
    assert len(list(loaderdiag.Prefetcher(bare, "cpu"))) == 4
    with loaderdiag.wrap(bare) as plain, pytest.raises(RuntimeError, match="/dev/shm is full"):
        list(plain)


def test_the_users_loader_and_worker_info_are_untouched():
    dataset = Items(2, lambda _: type(get_worker_info().dataset).__name__)
    bare = forked(dataset, persistent_workers=True)
    before = dict(vars(bare))
    assert list(loaderdiag.Prefetcher(bare, "cpu")) == [["Items", "Items"]]
    # A loop over the bare loader would have set that attribute too.
    assert vars(bare) | {"_iterator": None} == before


def test_a_batch_that_does_not_fit_takes_the_ordinary_path(device):
    items = Items(6, lambda index: torch.ones(2000 * KILOBYTE if index == 3 else 1))
    expected = {RING: 5, ("ordinary", TOO_LARGE): 1}
    assert check(forked(items, 1), device, memory_limit=1 << 20) == expected
    assert check(forked(items, 1), device, memory_limit=0) == {("ordinary", TOO_LARGE): 6}


def pool_bytes():
    return sum(nbytes for _, nbytes in helpers.pool_files())


def test_a_full_pool_never_blocks_and_never_outgrows_its_limit(sim):
    limit = 1 << 20
    items = Items(20, lambda index: torch.full((600 * KILOBYTE,), float(index)))
    bare = forked(items, 1, num_workers=1, prefetch_factor=4)
    loader = loaderdiag.wrap(bare, "cuda", prefetch=True, memory_limit=limit)
    assert_same(list(loader), list(bare))
    assert set(paths(loader)) == {RING, ("ordinary", FULL)}
    assert 600_000 < pool_bytes() <= limit


def test_a_slot_is_not_reused_while_its_copy_is_under_way(sim):
    sim.ms_per_mb = 100
    loader = loaderdiag.wrap(forked(Items(80, growing), 1, num_workers=1), "cuda", prefetch=True)
    for _ in range(2):
        for batch in loader:
            sim.kernel(50, batch)
    assert paths(loader) == {RING: 160}


def test_a_failed_registration_falls_back_and_says_so_once(sim):
    sim.refuses_registration = True
    with pytest.warns(LoaderdiagWarning, match="would not register") as caught:
        taken = check(forked(Items(30, helpers.numbered)), "cuda", epochs=2)
    assert taken == {("ordinary", REFUSED): 30}
    assert sum(w.category is LoaderdiagWarning for w in caught) == 1


@pytest.fixture
def python_without_memfd(monkeypatch):
    """As conda's is."""
    monkeypatch.delattr(os, "memfd_create", raising=False)


def test_a_python_without_memfd_still_has_the_pool(python_without_memfd, device):
    assert check(forked(Items(4, helpers.numbered)), device) == {RING: 2}


def test_the_c_librarys_memfd_behaves_as_pythons(python_without_memfd):
    file = SharedFile.create(memory.PAGE)
    assert not os.get_inheritable(file.fileno())
    with pytest.raises(OSError, match=os.strerror(errno.EINVAL)):
        memory._memfd_create("too long a name" * 20)


def test_a_c_library_without_memfd(monkeypatch, python_without_memfd):
    calls = {name: getattr(memory._libc(), name) for name in ("mmap", "munmap", "madvise")}
    monkeypatch.setattr(memory, "_libc", lambda: types.SimpleNamespace(**calls))
    ((path, reason),) = check(forked(Items(4, helpers.numbered)), "cpu")
    assert (path, reason) == ("ordinary", "this platform has no memfd_create")


@pytest.mark.parametrize("call", ["create", "reserve"])
def test_a_system_out_of_memory(monkeypatch, call):
    def refuse(*_):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr(SharedFile, call, refuse)
    ((path, reason),) = check(forked(Items(4, helpers.numbered)), "cpu")
    assert path == "ordinary"
    assert "Cannot allocate memory" in reason


class Doubling(DataLoader):
    def __iter__(self):
        return (x * 2 for x, _ in super().__iter__())


def test_an_unknown_loader_type(device):
    taken = check(Doubling(Items(4, helpers.numbered), 2, num_workers=1), device)
    assert taken == {("ring", None): 2}


@pytest.mark.parametrize("persistent", [False, True])
def test_slots_come_back_after_every_break(device, persistent):
    bare = forked(Items(40, helpers.numbered), persistent_workers=persistent)
    loader = loaderdiag.wrap(bare, device, prefetch=True)
    for _ in range(12):
        for _, labels in loader:
            assert labels.tolist() == [0, 1]
            break
    assert_same(list(loader), list(DataLoader(bare.dataset, 2)))
    assert paths(loader) == {RING: 32}


def test_two_live_iterators(device):
    bare = forked(Items(30, growing), 1)
    loader = loaderdiag.Prefetcher(bare, device)
    assert_same(list(zip(loader, loader, strict=True)), [(batch, batch) for batch in bare])


def test_the_worker_count_may_change_between_epochs():
    loader = loaderdiag.wrap(forked(Items(8, helpers.numbered), num_workers=1), prefetch=True)
    first = list(loader)
    loader.num_workers = 3
    assert_same(list(loader), first)
    assert paths(loader) == {RING: 8}


def test_memory_and_descriptors_are_flat_over_200_epochs():
    items = Items(6, lambda index: torch.ones(100 * KILOBYTE))
    loader = loaderdiag.Prefetcher(forked(items, persistent_workers=True), "cpu")
    descriptors = set()
    for _ in range(200):
        assert len(list(loader)) == 3
        descriptors.add(len(os.listdir("/proc/self/fd")))
        assert pool_bytes() < 3 * 210_000
    assert len(descriptors) == 1


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/docker/abc",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_the_default_limit_respects_the_cgroup(tmp_path, monkeypatch, membership, folder, files):
    group = tmp_path / folder
    group.mkdir()
    (tmp_path / "cgroup").write_text(f"2:cpu:/\n{membership}\n")
    (group / files[0]).write_text("9000000\n")
    (group / files[1]).write_text("7000000\n")
    (group / "memory.stat").write_text(f"anon 5\n{files[2]} 1000000\n")
    monkeypatch.setattr(host, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "cgroup")
    assert host.available_bytes() == 3_000_000
    items = Items(2, lambda _: torch.ones(1000 * KILOBYTE))
    assert check(forked(items, 1), "cpu") == {("ordinary", TOO_LARGE): 2}


def test_large_batches_need_no_spare_slots_while_the_workers_are_ahead(sim):
    sim.upload = lambda *_: None
    nbytes, workers = 17 << 20, 4
    items = Items(40, lambda _: torch.empty(nbytes, dtype=torch.uint8))
    loader = loaderdiag.Prefetcher(forked(items, 1, num_workers=workers), "cuda")
    for _ in loader:
        time.sleep(0.05)
    assert pool_bytes() < 2.6 * workers * nbytes


class Tokens(list):
    pass


def test_an_extension_of_default_collate(monkeypatch):
    def time_major(samples, collate_fn_map):
        return default_collate([torch.tensor(sample) for sample in samples]).T

    monkeypatch.setitem(default_collate_fn_map, Tokens, time_major)
    assert check(forked(Items(4, lambda index: Tokens([index, 9]))), "cpu") == {RING: 2}


def test_a_dropped_prefetcher_leaves_no_copy_reading_a_free_slot(sim):
    sim.ms_per_mb = 100
    bare = forked(Items(9, growing), 1, num_workers=1, persistent_workers=True)
    for _ in range(3):
        assert len(list(loaderdiag.Prefetcher(bare, "cuda"))) == 9
        assert sim.copy_stream.free_at == sim.host.ns


@pytest.mark.parametrize("collate", [None, lambda row: (row, "text"), lambda row: [row]])
def test_writes_to_a_batch_reach_a_dataset_in_shared_memory(collate):
    bank = torch.zeros(3, 2).share_memory_()
    for batch in loaderdiag.Prefetcher(
        forked(bank, None, num_workers=1, collate_fn=collate), "cpu"
    ):
        batch[0].add_(1)
    assert bank[:, 0].tolist() == [1, 1, 1]


def test_a_missing_sample_raises_the_bare_loaders_error():
    bare = forked(Items(2, lambda index: None if index else torch.ones(2)), 2, num_workers=1)
    with pytest.raises((AttributeError, TypeError)) as expected:
        list(bare)
    with pytest.raises(expected.type), loaderdiag.Prefetcher(bare, "cpu") as loader:
        list(loader)


@pytest.mark.parametrize(("available_bytes", "pools"), [(1 << 40, 6), (1 << 26, 3)])
def test_many_loaders_do_not_each_keep_a_pool(device, monkeypatch, available_bytes, pools):
    monkeypatch.setattr(host, "available_bytes", lambda: available_bytes)
    bare = forked(Items(4, lambda index: torch.full((500 * KILOBYTE,), index)), 1, num_workers=1)
    with contextlib.ExitStack() as stack:
        loaders = [stack.enter_context(loaderdiag.Prefetcher(bare, device)) for _ in range(6)]
        for loader in loaders * 2:
            assert [int(batch[0, -1]) for batch in loader] == [0, 1, 2, 3]
        stages = [stage for loader in loaders for stage in loader._feeder.stages]
        assert (
            sum(pool.close.alive for stage in stages for pool in getattr(stage, "pools", ()))
            == pools
        )


def test_a_pool_whose_last_batch_is_held_back_is_not_closed(monkeypatch):
    monkeypatch.setattr(idle, "_SHARE_OF_MEMORY", 0)
    monkeypatch.setattr(idle, "_ALWAYS_KEPT", 1)
    bare = forked(Items(4, helpers.numbered), 1, num_workers=1)
    with contextlib.closing(SharedPoolStage(FeedConfig(prefetch=True), None)) as stage:
        loader_pass = StockAdapter(bare).open([stage])
        for _ in range(3):
            stage.unpack(next(loader_pass.iterator))
        (last,) = loader_pass.iterator
        loader_pass.finish()
        with loaderdiag.Prefetcher(bare, "cpu") as one, loaderdiag.Prefetcher(bare, "cpu") as two:
            expected = [*one, *two][-1]
        assert_same(stage.unpack(last), expected)
