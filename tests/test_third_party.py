"""Other libraries' datasets, loaders and batches, with local data only."""

import itertools
import json
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from tests import helpers
from tests.helpers import FEEDS, Items, assert_same, forked, paths

WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}
RING = ("ring", None)

pytestmark = pytest.mark.usefixtures("sim")


def check(make, same=assert_same, before_epoch=None):
    """Returns the paths that the batches took when they were prefetched."""

    def run(feed):
        helpers.seed_all()
        loader, seen = feed(make()), []
        for epoch in range(2 if before_epoch else 1):
            if before_epoch:
                before_epoch(loader, epoch)
            seen += iter(loader)
        return loader, seen, helpers.rng_state()

    _, expected, state = run(helpers.identity)
    assert len(expected) > 2
    for name in ("wrap", "both"):
        loader, got, got_state = run(FEEDS[name])
        for pair in zip(got, expected, strict=True):
            same(*pair)
        assert got_state == state
        assert loader.report().to_dict()["steps"] == len(expected)
    return set(paths(loader))


def check_resuming(make, state_of, load):
    """A checkpoint after the third batch is the bare loader's, and leads to the fourth."""
    helpers.seed_all()
    expected = list(iter(make()))
    for name in ("wrap", "Prefetcher"):
        helpers.seed_all()
        loader = FEEDS[name](make())
        batches = iter(loader)
        assert_same(list(itertools.islice(batches, 3)), expected[:3])
        state = state_of(loader, batches)
        resumed = FEEDS[name](make())
        load(resumed, state)
        assert_same(list(iter(resumed)), expected[3:])


@pytest.fixture
def rows(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    columns = {
        "tokens": [[index, index + 1, 7] for index in range(24)],
        "text": [f"row {index}" for index in range(24)],
        "weight": [index / 4 for index in range(24)],
    }
    datasets.Dataset.from_dict(columns).save_to_disk(str(tmp_path / "rows"))
    return datasets.load_from_disk(str(tmp_path / "rows"))


def add_noise(columns):
    return {"noisy": [weight + np.random.rand() for weight in columns["weight"]]}


def test_a_hugging_face_dataset(rows):
    assert check(lambda: forked(rows.with_format("torch"), 4, shuffle=True)) == {RING}
    check(lambda: DataLoader(rows, 5, shuffle=True))


def test_a_hugging_face_transform_still_gets_whole_batches(rows):
    def transform(columns):
        return {**add_noise(columns), "of": [len(columns["text"])] * len(columns["text"])}

    check(lambda: forked(rows.with_transform(transform), 5, num_workers=1))


def stream_of(rows):
    return rows.to_iterable_dataset(num_shards=4).with_format("torch")


def test_a_hugging_face_stream_is_sharded_and_reshuffled_as_without_us(rows):
    def make():
        return forked(stream_of(rows).shuffle(seed=1, buffer_size=5), 4, persistent_workers=True)

    assert check(make, before_epoch=lambda loader, n: loader.dataset.set_epoch(n)) == {RING}


def test_a_hugging_face_stream_resumes_at_the_next_batch(rows):
    check_resuming(
        lambda: DataLoader(stream_of(rows), 4),
        lambda loader, _: loader.dataset.state_dict(),
        lambda loader, state: loader.dataset.load_state_dict(state),
    )


@pytest.fixture
def stateful():
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader


def restore(loader, state):
    loader.load_state_dict(state)


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
class TestStatefulDataLoader:
    @pytest.mark.parametrize("settings", [{}, WORKERS])
    def test_it_resumes_at_the_next_batch(self, stateful, settings):
        make = partial(stateful, Items(24, helpers.numbered), 3, shuffle=True, **settings)
        check_resuming(make, lambda loader, _: loader.state_dict(), restore)

    def test_over_a_stream(self, stateful, rows):
        check_resuming(
            lambda: stateful(stream_of(rows), 3), lambda loader, _: loader.state_dict(), restore
        )

    def test_its_iterators_state_can_be_read(self, stateful):
        make = partial(stateful, Items(24, helpers.numbered), 3)
        check_resuming(make, lambda _, batches: batches.state_dict(), restore)


@pytest.fixture
def shards(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    names = [str(tmp_path / f"{shard}.tar") for shard in range(2)]
    for shard, name in enumerate(names):
        with webdataset.TarWriter(name) as tar:
            for index in range(7 + 3 * shard):
                pixels = np.full((4, 4, 3), 10 * index + shard, np.uint8)
                fields = {"png": pixels, "cls": index, "json": json.dumps({"shard": shard})}
                tar.write({"__key__": f"{shard}-{index}", **fields})
    return webdataset, lambda: webdataset.WebDataset(names, shardshuffle=False).decode("torchrgb8")


def test_a_webdataset(shards):
    _, samples = shards
    assert check(lambda: forked(samples(), 3)) == {RING}


def test_a_webloader_over_ready_batches(shards):
    webdataset, samples = shards

    def make():
        batches = samples().to_tuple("png", "cls").batched(3)
        return webdataset.WebLoader(batches, batch_size=None, **WORKERS).unbatched().batched(4)

    check(make)


def same_graphs(got, expected):
    assert type(got).__mro__[1:] == type(expected).__mro__[1:]
    assert_same(got.to_dict(), expected.to_dict())
    for pair in zip(got.to_data_list(), expected.to_data_list(), strict=True):
        assert_same(*(graph.to_dict() for graph in pair))


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize("settings", [{}, {**WORKERS, "num_workers": 1}])
@pytest.mark.parametrize("mixed", [False, True])
def test_pytorch_geometric(sim, settings, mixed):
    geometric = pytest.importorskip("torch_geometric")

    def graph(nodes):
        x, edges = torch.rand(nodes, 3), torch.randint(nodes, (2, 2 * nodes))
        if not mixed:
            return geometric.data.Data(x, edges, name=f"of {nodes}")
        parts = {"paper": {"x": x}, ("paper", "cites", "paper"): {"edge_index": edges}}
        return geometric.data.HeteroData(parts)

    def make():
        graphs = [graph(nodes) for nodes in range(2, 12)]
        return geometric.loader.DataLoader(graphs, 3, shuffle=True, **settings)

    assert (check(make, same_graphs) == {RING}) == bool(settings)
    assert sim.uploads


@pytest.mark.parametrize("settings", [{}, WORKERS])
def test_torchvision_detection_batches(settings):
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    v2 = pytest.importorskip("torchvision.transforms.v2")
    augment = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomZoomOut(), v2.ToDtype(torch.float32)])

    def item(index):
        count, size = index % 3, (16 + index, 20)
        boxes = torch.tensor([[1.0, 2, 8, 9]]).repeat(count, 1)
        target = {
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYWH", canvas_size=size),
            "masks": tv_tensors.Mask(torch.ones(count, *size, dtype=torch.uint8)),
            "labels": torch.arange(count),
            "image_id": index,
        }
        return augment(tv_tensors.Image(torch.rand(3, *size)), target)

    def same(got, expected):
        assert_same(got, expected)
        for targets in zip(got[1], expected[1], strict=True):
            assert_same(*(vars(target["boxes"]) for target in targets))

    def by_field(samples):
        return tuple(zip(*samples, strict=True))

    taken = check(lambda: DataLoader(Items(10, item), 3, collate_fn=by_field, **settings), same)
    assert (taken == {RING}) == bool(settings)
