"""Any batch arrives as the bare loader would have given it."""

import collections
import dataclasses
import io
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader
from torchvision import tv_tensors

import loaderdiag
from loaderdiag.errors import LoaderdiagWarning
from loaderdiag.loaders import facts
from tests import helpers, shapes
from tests.helpers import Items, assert_same, identity

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    value: object


class Encoding(collections.UserDict):
    """Moves itself in place, as Hugging Face's BatchEncoding does."""

    def to(self, device):
        self.data = {key: value.to(device=device) for key, value in self.data.items()}
        return self


class Table(collections.abc.MutableMapping):
    def __init__(self, **items):
        self.items_ = items

    def __getitem__(self, key):
        return self.items_[key]

    def __setitem__(self, key, value):
        self.items_[key] = value

    def __delitem__(self, key):
        del self.items_[key]

    def __iter__(self):
        return iter(self.items_)

    def __len__(self):
        return len(self.items_)


class Graph:
    """Chooses what moves, and computes on it as it does."""

    def __init__(self, nodes, sizes):
        self.nodes, self.sizes = nodes, sizes

    def to(self, device):
        return Graph(self.nodes.to(device) * 2, self.sizes)


DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.complex64]
DTYPES += [torch.uint8, torch.int16, torch.int64, torch.bool]
VIEWS = [
    identity,
    lambda t: t.permute(list(range(t.dim()))[::-1]),
    lambda t: t[::2] if t.dim() else t,
    lambda t: t.expand(2, *t.shape),
]


def make_tensor(shape, dtype, view, seed):
    values = torch.randn(shape, dtype=torch.complex64, generator=torch.manual_seed(seed)) * 50
    return view(values if dtype.is_complex else values.real.abs().to(dtype, copy=True))


tensors = st.builds(
    make_tensor,
    st.lists(st.integers(0, 4), max_size=4) | st.just([200, 200]),
    st.sampled_from(DTYPES),
    st.sampled_from(VIEWS),
    st.integers(0, 99),
)
arrays = st.builds(np.arange, st.integers(0, 5))
collatable = st.recursive(
    tensors | arrays | st.integers(0, 9) | st.text(max_size=2),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=7)
        | st.dictionaries(st.sampled_from("abcdefg"), inner, min_size=1)
        | st.builds(Pair, inner, inner)
    ),
    max_leaves=12,
)
anything = st.recursive(
    collatable | st.none() | st.binary(max_size=3),
    lambda inner: (
        st.tuples(inner, inner)
        | st.builds(Record, inner)
        | st.builds(SimpleNamespace, field=inner)
        | st.builds(collections.OrderedDict, key=inner)
    ),
    max_leaves=4,
)


@settings(max_examples=60)
@given(batches=st.lists(anything, max_size=3), depth=st.integers(1, 3))
def test_any_structure_from_any_iterable(device, batches, depth):
    assert_same(list(loaderdiag.Prefetcher(iter(batches), device, depth=depth)), batches)


@settings(max_examples=30)
@given(
    data=st.data(),
    collate=st.sampled_from(["default", "custom", "unbatched"]),
    loader_settings=st.fixed_dictionaries(
        {
            "num_workers": st.integers(1, 2),
            "prefetch_factor": st.integers(1, 3),
            "persistent_workers": st.booleans(),
            "shuffle": st.booleans(),
            "pin_memory": st.booleans() if torch.cuda.is_available() else st.just(False),
        }
    ),
)
def test_any_structure_through_the_pool(device, data, collate, loader_settings):
    if device == "cpu":  # torch's own pinning applies there, and refuses an expanded tensor
        loader_settings = {**loader_settings, "pin_memory": False}
    item = data.draw(collatable if collate == "default" else anything)

    def bare():
        return DataLoader(
            Items(5, lambda index: (item, torch.rand(2), index)),
            batch_size=None if collate == "unbatched" else 2,
            collate_fn=identity if collate == "custom" else None,
            multiprocessing_context="fork",
            generator=torch.Generator().manual_seed(1),
            **loader_settings,
        )

    with loaderdiag.wrap(bare(), device, prefetch=True) as loader:
        got = list(loader)
    assert helpers.paths(loader) == {("ring", None): len(got)}
    plain = bare()
    plain.pin_memory = False  # torch cannot pin an expanded tensor
    assert_same(got, list(plain))


@pytest.fixture(params=["list", "ring"])
def deliver(request, device):
    def deliver(batch, **options):
        source = [batch]
        if request.param == "ring":
            source = DataLoader(
                source, None, collate_fn=identity, num_workers=1, multiprocessing_context="fork"
            )
        (delivered,) = loaderdiag.Prefetcher(source, device, **options)
        return delivered

    return deliver


@pytest.fixture
def is_gpu(request, device):
    return request.node.callspec.params["device"] != "cpu"


def assert_arrived(got, batch, is_gpu):
    """On the host it shares what it shared, and on a GPU nothing."""
    assert shapes.describe(got, not is_gpu) == shapes.describe(batch, not is_gpu)
    assert not is_gpu or shapes.shares_nothing(got)


def all_shapes():
    return [make(torch.rand(4, 6)) for make in shapes.SHAPES.values()]


def through(source, batches):
    if source == "list":
        return batches
    return helpers.forked(batches, None, collate_fn=identity, num_workers=1)


@pytest.mark.parametrize("source", ["list", "ring"])
@pytest.mark.parametrize(
    "options", [{}, {"transform": identity}, {"memory_limit": 0}], ids=["", "transform", "no room"]
)
def test_every_shape_of_batch_arrives(device, is_gpu, source, options):
    batches = all_shapes()
    loader = loaderdiag.wrap(through(source, batches), device, prefetch=True, **options)
    for got, batch in zip(list(loader), batches, strict=True):
        assert_arrived(got, batch, is_gpu)
    expected = "ring" if source == "ring" and "memory_limit" not in options else "ordinary"
    assert [path for path, _ in helpers.paths(loader)] == [expected]


@pytest.mark.parametrize("source", ["list", "ring"])
def test_every_shape_of_batch_may_be_kept_on_the_host(device, is_gpu, source):
    batches = [
        {"kept": kept, "moved": moved}
        for kept, moved in zip(all_shapes(), all_shapes(), strict=True)
    ]
    loader = through(source, batches)
    # A generator's batches are copied before it is asked again.
    loader = iter(loader) if source == "list" else loader
    delivered = list(loaderdiag.Prefetcher(loader, device, keep_on_host="kept"))
    for got, batch in zip(delivered, batches, strict=True):
        assert_arrived(got["kept"], batch["kept"], is_gpu=False)
        assert_arrived(got["moved"], batch["moved"], is_gpu)


@pytest.mark.parametrize("source", ["list", "ring"])
def test_cycles_are_closed_around_the_moved_tensors(source):
    makers = shapes.with_parent, shapes.inside_itself, shapes.cycle_through_tuples
    batches = [make(torch.ones(2)) for make in makers]
    root, table, pair = loaderdiag.Prefetcher(through(source, batches), "meta")
    assert root.children[0].parent is root
    assert table["self"] is table
    assert table["list"][1] is table["list"]
    assert pair[1][0][0][0] is pair
    assert all(t.is_meta for t in (root.children[0].x, table["list"][0], pair[1][0][0][1]))
    assert batches[0].children[0].x.is_cpu


@pytest.mark.parametrize(("source", "depth"), [("list", 3000), ("ring", 400)])
def test_very_deep_nesting(device, is_gpu, source, depth):
    batch = shapes.nested(torch.ones(2), depth)
    (got,) = loaderdiag.Prefetcher(through(source, [batch]), device, transform=identity)
    assert_arrived(got, batch, is_gpu)


@st.composite
def strided_views(draw):
    storage = torch.arange(200, dtype=torch.int32)
    views = []
    for _ in range(draw(st.integers(1, 6))):
        axes = draw(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 7)), max_size=3))
        typed = storage.view(draw(st.sampled_from([torch.uint8, torch.int32, torch.int64])))
        sizes = [size for size, _ in axes]
        strides = [stride for _, stride in axes]
        views.append(typed.as_strided(sizes, strides, draw(st.integers(0, 30))))
    return views


@settings(max_examples=8)
@given(batches=st.lists(strided_views(), min_size=10, max_size=10))
def test_any_views_of_one_storage(device, is_gpu, batches):
    for source in ("list", "ring"):
        delivered = loaderdiag.Prefetcher(through(source, batches), device)
        for got, batch in zip(delivered, batches, strict=True):
            assert_arrived(got, batch, is_gpu)


def test_pinning_separates_fields_as_in_the_bare_loader(monkeypatch):
    monkeypatch.setattr(facts, "pins", lambda _: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor.clone())
    x = torch.rand(4, 6)
    names = "tensor twice", "shifted", "container twice"
    batches = [*(shapes.SHAPES[name](x) for name in names), Record([x, x])]
    *separated, record = loaderdiag.Prefetcher(through("ring", batches), "cpu")
    assert all(map(shapes.shares_nothing, separated))
    assert record.value[0] is record.value[1]  # torch does not look into a dataclass


@pytest.mark.gpu
def test_a_pinning_loader_gives_the_bare_loaders_batches_on_the_host():
    names = "tensor twice", "shifted", "container twice", "parent", "empty list"
    batches = [shapes.SHAPES[name](torch.rand(4, 6)) for name in names]
    bare = helpers.forked(batches, None, collate_fn=identity, num_workers=1, pin_memory=True)
    got = list(loaderdiag.Prefetcher(bare, "cpu"))
    assert list(map(shapes.describe, got)) == list(map(shapes.describe, bare))
    assert got[0]["labels"].is_pinned()


def test_library_containers_keep_their_types(deliver, device):
    boxes = tv_tensors.BoundingBoxes([[0, 1, 2, 3]], format="XYXY", canvas_size=(9, 9))
    packed = pack_sequence([torch.ones(2, 3), torch.zeros(4, 3)], enforce_sorted=False)
    batch = {
        "boxes": boxes,
        "image": tv_tensors.Image(torch.rand(3, 4, 4)),
        "packed": packed,
        "encoding": Encoding(ids=torch.arange(6)),
        "table": Table(x=torch.ones(2)),
        "counts": collections.defaultdict(list, a=torch.ones(1)),
        "top": torch.ones(2, 2).max(0),
        "size": torch.Size([2, 3]),
        "channels_last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
    }
    got = deliver(batch)
    assert_same(got, batch)
    assert (got["boxes"].format, got["boxes"].canvas_size) == (boxes.format, (9, 9))
    moved = [got["boxes"], got["packed"].data, got["encoding"]["ids"], got["table"]["x"]]
    assert {tensor.device.type for tensor in moved} == {device}
    assert got["packed"].batch_sizes.is_cpu
    assert batch["encoding"]["ids"].is_cpu
    assert batch["table"]["x"].is_cpu


def test_a_read_only_mapping(device):
    batch = MappingProxyType({"x": torch.ones(2)})
    assert_same(list(loaderdiag.Prefetcher([batch], device)), [batch])


def test_an_objects_own_to_decides_what_moves(deliver, device, request):
    got = deliver(Graph(torch.arange(100_000.0), torch.tensor([3])))
    assert (got.nodes.device.type, got.sizes.device.type) == (device, "cpu")
    is_moved = request.node.callspec.params["device"] != "cpu"
    assert_same(got.nodes, torch.arange(100_000.0) * (2 if is_moved else 1))


def test_unusual_tensors(deliver, device):
    batch = [torch.eye(3).to_sparse(), torch.ones(2, requires_grad=True), torch.zeros(2)]
    got = deliver(batch, transform=lambda moved: [*moved, moved[0].device.type])
    assert_same(got, [*batch, device])
    assert got[1].requires_grad


def test_a_lazily_conjugated_tensor(deliver):
    assert deliver(torch.tensor([1 + 2j]).conj()).tolist() == [1 - 2j]


def test_each_of_many_small_tensors_has_its_own_storage(deliver):
    batch = [torch.full((3,), index) for index in range(40)]
    got = deliver(batch)
    assert_same(got, batch)
    assert {tensor.untyped_storage().nbytes() for tensor in got} == {24}
    version = got[1]._version
    got[0].add_(1)
    assert got[1]._version == version
    torch.save(got, io.BytesIO())


def test_keep_on_host_by_name_and_position(deliver, device):
    shared = torch.ones(3)
    batch = [shared, {"lengths": shared, "x": shared}, Pair(shared, shared), Encoding(right=shared)]
    got = deliver(batch, keep_on_host=[0, "lengths", "right"])
    assert_same(got, batch)
    assert all(t.is_cpu for t in (got[0], got[1]["lengths"], got[2].right, got[3]["right"]))
    assert {got[1]["x"].device.type, got[2].left.device.type} == {device}


def test_a_misspelt_field_is_pointed_out(deliver):
    with pytest.warns(LoaderdiagWarning, match="'lenghts'"):
        deliver({"lengths": torch.ones(1)}, keep_on_host="lenghts")


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Frozen(collections.abc.Mapping):
    def __init__(self, x, y):
        self._items = {"x": x, "y": y}

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return 2


class Pinnable:
    def __init__(self, x):
        self.x = x

    def pin_memory(self):
        return self


def test_hand_written_containers_move_whole():
    x = torch.ones(2)
    batch = [AttributeDict(x=x), Frozen(x, 1), Pinnable(x), [1.5] * 9]
    (got,) = loaderdiag.Prefetcher([batch], "meta")
    assert all(t.is_meta for t in (got[0].x, got[0]["x"], got[1]["x"], got[2].x))
    assert batch[0].x is batch[1]["x"] is batch[2].x is x
    assert got[3] is batch[3]


class Named(Frozen):
    """Its constructor would take a dict without complaint."""

    def __init__(self, x):
        super().__init__(x, "y")


class ReadOnly(dict):
    def __setitem__(self, key, value):
        raise TypeError("read-only")


class Unreadable(Frozen):
    def __getitem__(self, key):
        raise LookupError("a value is missing")


@pytest.mark.parametrize("keep_on_host", [(), ["meta"]])
@pytest.mark.parametrize(
    "meta",
    [Named("cat"), ReadOnly(a=[np.ones(2)], b=ReadOnly(c=1)), Unreadable(1, 2)],
    ids=["named", "read-only", "unreadable"],
)
def test_a_custom_mapping_with_no_tensor_is_passed_on_untouched(device, meta, keep_on_host):
    batch = {"x": torch.ones(2), "meta": [meta]}
    (got,) = loaderdiag.Prefetcher([batch], device, keep_on_host=keep_on_host)
    assert got["meta"][0] is meta
    assert got["x"].device.type == device


def test_a_tensor_in_an_unreadable_mapping_is_pointed_out():
    with pytest.warns(LoaderdiagWarning, match="Unreadable are not moved.*a value is missing"):
        (got,) = loaderdiag.Prefetcher([[torch.ones(2), Unreadable(torch.ones(2), 1)]], "meta")
    assert got[0].is_meta


def test_hdf5_attributes_are_not_written_back(sim, tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.attrs["mean"] = np.arange(3)
    with h5py.File(tmp_path / "data.h5") as file:
        ((_, attributes, group),) = loaderdiag.Prefetcher(
            [(torch.ones(2), file.attrs, file)], "cuda"
        )
        assert (attributes["mean"].tolist(), group) == ([0, 1, 2], file)


@pytest.mark.parametrize("value", [[torch.ones(2)], {0: torch.ones(2)}], ids=["list", "dict"])
def test_a_mapping_whose_constructor_takes_one_value_moves_whole(value):
    (got,) = loaderdiag.Prefetcher([Named(value)], "meta")
    assert (got["x"][0].is_meta, got["y"]) == (True, "y")
