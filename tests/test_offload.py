"""`offload=True` from the user's side: real loaders, and the bare loader's bits."""

import gc
import io
import random
import threading
import time
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import loaderdiag
from loaderdiag.errors import LoaderdiagWarning
from loaderdiag.feed.offload import backend, balance, packing, recording
from loaderdiag.feed.offload.executor import Result
from loaderdiag.feed.offload.nvjpeg import DecodingError
from loaderdiag.feed.offload.packed_batch import BatchStats
from loaderdiag.loaders.batch import leaves
from tests.offload_backend import HostBackend

transforms = pytest.importorskip("torchvision.transforms")
datasets = pytest.importorskip("torchvision.datasets")
v2 = pytest.importorskip("torchvision.transforms.v2")

NORMALIZE = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
TAIL = [transforms.ToTensor(), transforms.Normalize(*NORMALIZE)]
CROPS = transforms.Compose(
    [transforms.RandomResizedCrop(32), transforms.RandomHorizontalFlip(), *TAIL]
)
FILES = 24


def picture(seed, size=None):
    rng = np.random.default_rng(seed)
    size = size or tuple(rng.integers(48, 130, 2).tolist())
    coarse = Image.fromarray(rng.integers(0, 256, (9, 9, 3), np.uint8)).resize(size)
    noise = rng.integers(-12, 12, (size[1], size[0], 3))
    return Image.fromarray((np.asarray(coarse) + noise).clip(0, 255).astype(np.uint8))


def jpeg(seed, size=None):
    file = io.BytesIO()
    image = picture(seed, size).convert("L" if seed % 8 == 7 else "RGB")
    image.save(file, "JPEG", quality=90, subsampling=seed % 3 if image.mode == "RGB" else 0)
    return file.getvalue()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    for seed in range(FILES):
        (root / str(seed % 2)).mkdir(exist_ok=True)
        (root / str(seed % 2) / f"{seed:02}.jpg").write_bytes(jpeg(seed))
    return root


@pytest.fixture
def host(sim, monkeypatch):
    stand_in = HostBackend()
    monkeypatch.setattr(backend, "backend_for", lambda _: stand_in)
    return stand_in


@pytest.fixture(params=["replayed", "host kernels", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    if request.param == "host kernels":
        request.getfixturevalue("host")
    return "cpu" if request.param == "replayed" else "cuda"


def epochs_of(loader, epochs=1):
    """What arrives, as bytes and layouts, and the random streams afterwards."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    seen = []
    for _ in range(epochs):
        for batch in loader:
            seen.append([type(batch), *map(described, leaves.leaves(batch))])
    return seen, torch.rand(1).item(), random.random(), np.random.rand()


def described(leaf):
    if isinstance(leaf, Image.Image):
        return leaf.mode, leaf.size, leaf.tobytes()
    if not isinstance(leaf, torch.Tensor):
        return leaf
    data = leaf.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    return type(leaf), leaf.dtype, leaf.shape, leaf.stride(), data


def offloaded(make, target, epochs=1, **options):
    """The report's counts, after checking the batches against the bare loader's."""
    expected = epochs_of(make(), epochs)
    with loaderdiag.wrap(make(), target, offload=True, **options) as loader:
        assert epochs_of(loader, epochs) == expected
        return loader.report().to_dict()["offload"]


def image_folder(folder, transform=CROPS, **arguments):
    arguments = {"batch_size": 5, "shuffle": True, **arguments}
    return lambda: DataLoader(datasets.ImageFolder(folder, transform), **arguments)


def reasons(counts):
    return " | ".join(fallback["reason"] for fallback in counts["fallbacks"])


@pytest.mark.filterwarnings("error:Corrupt EXIF")
def test_a_warning_that_the_dataset_silences_does_not_come_later():
    file = io.BytesIO()
    picture(0).save(file, "JPEG", exif=b"Exif\0\0MM\0*\0\0\0\x08\0\x05\x01\x12")

    def item(_):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return CROPS(Image.open(io.BytesIO(file.getvalue())).convert("RGB"))

    assert offloaded(lambda: DataLoader(Images(item), 4), "cpu")["recorded"] == 12


class Images(Dataset):
    def __init__(self, item, length=12):
        self.item = item
        self.files = [jpeg(seed) for seed in range(length)]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.item(Image.open(io.BytesIO(self.files[index])).convert("RGB"))


class Stream(IterableDataset):
    def __init__(self):
        self.images = Images(CROPS, 7)

    def __iter__(self):
        worker = get_worker_info()
        assert worker is None or worker.dataset is self
        yield from map(self.images.__getitem__, range(7))


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True, "pin_memory": torch.cuda.is_available()},
        {"batch_size": None},
    ],
    ids=str,
)
def test_an_image_folder_gives_the_same_bits(folder, target, arguments):
    counts = offloaded(image_folder(folder, **arguments), target, epochs=2)
    assert (counts["samples"], counts["recorded"], counts["fallbacks"]) == (48, 48, [])
    assert (counts["decoded_on_device"] > 0) == (counts["checked"] > 0) == (target == "cuda")


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_every_start_method(folder, host, method):
    make = image_folder(folder, num_workers=1, multiprocessing_context=method)
    expected = epochs_of(image_folder(folder, num_workers=1)())
    with loaderdiag.Prefetcher(make(), "cuda", offload=True) as loader:
        assert epochs_of(loader) == expected
        assert loader._feeder.offload_counts.recorded == FILES


def blur(image):
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))


def two_views(image):
    jitter = transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8)
    view = [jitter, transforms.RandomGrayscale(0.3), blur, transforms.RandomSolarize(128), *TAIL]
    crops = (transforms.RandomResizedCrop(size, interpolation=3) for size in (32, 16))
    return {"views": [transforms.Compose([crop, *view])(image) for crop in crops], "name": "a"}


def timm_recipe():
    data = pytest.importorskip("timm.data")
    return data.create_transform(32, True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.5)


RECIPES = {
    "evaluation": lambda: transforms.Compose(
        [transforms.Resize(40), transforms.CenterCrop(32), *TAIL]
    ),
    "v2": lambda: v2.Compose(
        [
            v2.RandomResizedCrop(32),
            v2.TrivialAugmentWide(),
            v2.ToImage(),
            v2.ToDtype(torch.float16, scale=True),
            v2.Normalize(*NORMALIZE),
            v2.RandomErasing(),
            v2.ToPureTensor(),
        ]
    ),
    "two views": lambda: two_views,
    "timm": timm_recipe,
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_common_recipes_are_offloaded_whole(folder, target, recipe):
    counts = offloaded(image_folder(folder, RECIPES[recipe](), num_workers=1), target)
    assert (counts["recorded"], counts["fallbacks"]) == (FILES, [])


def test_the_pipelines_table_leaves_out_our_own_calls(folder):
    pipeline = v2.Compose([v2.RandomResizedCrop(32), v2.PILToTensor()])
    bare = DataLoader(datasets.ImageFolder(folder, pipeline), 2, sampler=[*range(FILES)] * 20)
    with loaderdiag.wrap(bare, "cpu", offload=True) as loader:
        for _ in loader:
            time.sleep(0.001)
    report = loader.report()
    sites = report._job.focus.breakdown.trace.probed.profile_ns
    calls = [site.library_call or "" for site in sites]
    assert calls
    assert not [call for call in calls if call.startswith("contextlib")]
    assert "RandomResizedCrop" in [row["name"] for row in report.to_dict()["loader"]["pipeline"]]


def test_arrays_in_memory(target):
    arrays = np.stack([picture(seed, (32, 32)) for seed in range(10)])

    class Arrays(Dataset):
        def __len__(self):
            return 10

        def __getitem__(self, index):
            image = Image.fromarray(arrays[index])
            return transforms.Compose([transforms.RandomCrop(32, padding=4), *TAIL])(image), index

    counts = offloaded(lambda: DataLoader(Arrays(), 4), target)
    assert (counts["recorded"], counts["decoded_on_device"]) == (10, 0)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream(target, workers, drop_last):
    arguments = {"num_workers": workers, "persistent_workers": workers > 0, "drop_last": drop_last}
    counts = offloaded(lambda: DataLoader(Stream(), 3, **arguments), target, epochs=2)
    assert counts["recorded"] == counts["samples"] == 2 * max(workers, 1) * (7 - drop_last)


def test_hugging_faces_image_feature_with_its_usual_collate_function(target):
    hugging_face = pytest.importorskip("datasets")
    files = [{"bytes": jpeg(seed), "path": None} for seed in range(10)]
    rows = hugging_face.Dataset.from_dict({"image": files}).cast_column(
        "image", hugging_face.Image()
    )
    rows.set_transform(lambda rows: {"x": [CROPS(each.convert("RGB")) for each in rows["image"]]})

    def collate(samples):
        return {"pixel_values": torch.stack([sample["x"] for sample in samples])}

    assert offloaded(lambda: DataLoader(rows, 4, collate_fn=collate), target)["recorded"] == 10


def test_odd_files_keep_pillows_pixels(tmp_path, target):
    (tmp_path / "a").mkdir()
    kinds = {
        "progressive.jpg": ("RGB", {"progressive": True}),
        "cmyk.jpg": ("CMYK", {}),
        "rgb.jpg": ("RGB", {"keep_rgb": True}),
        "png.jpg": ("RGB", {"format": "PNG"}),
        "palette.png": ("P", {}),
        "alpha.webp": ("RGBA", {}),
        "restarts.jpg": ("RGB", {"restart_marker_blocks": 3, "optimize": True}),
    }
    for seed, (name, (mode, options)) in enumerate(kinds.items()):
        picture(seed).convert(mode).save(tmp_path / "a" / name, **options)
    picture(8, (3, 2)).save(tmp_path / "a" / "tiny.jpg")
    picture(9, (9000, 40)).save(tmp_path / "a" / "wide.jpg")
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(10).save(tmp_path / "a" / "turned.jpg", exif=exif)
    counts = offloaded(image_folder(tmp_path, num_workers=1), target)
    assert "progressive" in reasons(counts)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_truncated_file_raises_pillows_error_in_its_place(target, workers):
    dataset = Images(CROPS, 6)
    dataset.files[3] = dataset.files[3][:-500]
    with loaderdiag.Prefetcher(
        DataLoader(dataset, 2, num_workers=workers), target, offload=True
    ) as loader:
        batches = iter(loader)
        next(batches)
        with pytest.raises(OSError, match="truncated"):
            next(batches)
        assert len(list(batches)) == 1


def test_an_unknown_operation_costs_only_its_own_samples(target):
    def item(image):
        return CROPS(image.filter(ImageFilter.MedianFilter()) if image.width % 4 == 0 else image)

    slow = sum(picture(seed).width % 4 == 0 for seed in range(12))
    counts = offloaded(lambda: DataLoader(Images(item), 6), target)
    assert (counts["recorded"], counts["fallbacks"][0]["samples"]) == (12 - slow, slow)
    assert "test_offload.py" in reasons(counts)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_pipeline_with_nothing_to_offload_is_left_alone(target, forking, workers):
    def item(image):
        return np.array(image.resize((8, 8))), recording.current() is not None

    loader = DataLoader(Images(item), 2, num_workers=workers)
    with loaderdiag.wrap(loader, target, offload=True) as loader:
        assert [bool(is_recorded[0]) for _, is_recorded in loader] == [True] * 2 + [False] * 4
        counts = loader.report().to_dict()["offload"]
    assert (counts["samples"], counts["recorded"]) == (12, 0)


def test_nothing_deferred_reaches_the_loop_or_stays_in_the_dataset(target):
    kept = []

    def item(image):
        kept.append(CROPS(image))
        return image.crop((0, 0, 9, 9)), kept[-1]

    bare_open = Image.open
    offloaded(lambda: DataLoader(Images(item), 4, collate_fn=list), target)
    assert list(map(described, kept[:12])) == list(map(described, kept[12:]))
    assert {type(tensor) is torch.Tensor for tensor in kept} == {True}
    assert (Image.open, recording.current()) == (bare_open, None)


@pytest.mark.parametrize(("workers", "expected"), [(0, [True] * 3), (1, [True, False, False])])
def test_only_a_worker_puts_off_collections_while_it_records(forking, workers, expected):
    dataset = Images(lambda image: (CROPS(image), gc.isenabled()))
    loader = loaderdiag.Prefetcher(DataLoader(dataset, 4, num_workers=workers), "cpu", offload=True)
    assert [bool(is_enabled.all()) for _, is_enabled in loader] == expected
    assert gc.isenabled()


def assigned_to_data(image):
    other = torch.zeros(1)
    other.data = CROPS(image)
    return other + CROPS(image).data


def test_another_tensor_can_take_over_a_deferred_ones_data():
    counts = offloaded(lambda: DataLoader(Images(assigned_to_data), 4, num_workers=1), "cpu")
    assert "setting Tensor.data" in reasons(counts)
    assert "data" not in vars(torch.Tensor)


def test_the_transform_and_kept_fields(folder, target):
    def transform(batch):
        return batch[0].flip(-1), batch[1]

    make = image_folder(folder, num_workers=1)
    expected = epochs_of(_Mapped(make, transform))
    options = {"offload": True, "transform": transform, "keep_on_host": [1]}
    with loaderdiag.Prefetcher(make(), target, **options) as loader:
        assert epochs_of(loader) == expected
        assert next(iter(loader))[1].is_cpu


class _Mapped:
    def __init__(self, make, function):
        self.make = make
        self.function = function

    def __iter__(self):
        return map(self.function, self.make())


def test_a_pool_that_is_too_small(folder, target):
    counts = offloaded(image_folder(folder, num_workers=1), target, memory_limit=4096)
    assert counts["recorded"] == FILES


def test_a_batch_beyond_the_scratch_memory_goes_in_parts(folder, target, monkeypatch):
    monkeypatch.setattr(packing, "_SCRATCH_BYTES", 150_000)
    assert offloaded(image_folder(folder, two_views, batch_size=12), target)["recorded"] == FILES


def test_without_the_engine_the_workers_decode(folder, target, monkeypatch):
    monkeypatch.setenv("LOADERDIAG_JPEG_ENGINE", "0")
    counts = offloaded(image_folder(folder, two_views, num_workers=1), target)
    assert (counts["recorded"], counts["decoded_on_device"]) == (FILES, 0)


def test_fast_decodes_large_files_smaller_and_says_how_far_off_that_is(host, monkeypatch):
    monkeypatch.setenv("LOADERDIAG_JPEG_ENGINE", "0")
    dataset = Images(transforms.Compose([transforms.Resize((32, 32)), *TAIL]), 0)
    dataset.files = [jpeg(seed, (400, 300)) for seed in range(4)]
    with loaderdiag.wrap(DataLoader(dataset, 4), "cuda", offload="fast") as loader:
        (batch,) = loader
        assert 0 < loader.report().to_dict()["offload"]["max_difference"] < 3
    assert 0 < (batch - next(iter(DataLoader(dataset, 4)))).abs().mean() < 0.05


def test_breaking_off_leaves_the_next_epoch_whole(folder, target):
    make = image_folder(folder, num_workers=2)
    expected = epochs_of(make())
    with loaderdiag.Prefetcher(make(), target, offload=True) as loader:
        for _ in range(3):
            next(iter(loader))
        assert epochs_of(loader) == expected


def test_a_loader_that_cannot_be_offloaded_says_so():
    with pytest.warns(LoaderdiagWarning, match="Nothing is offloaded.*list"):
        assert list(loaderdiag.Prefetcher([1, 2], "cpu", offload=True)) == [1, 2]


# When the GPU fails.


def test_an_engine_with_other_bits_is_given_up(folder, host, monkeypatch):
    monkeypatch.setattr(host, "decode", lambda group, buffer, scratch: scratch.zero_())
    with pytest.warns(LoaderdiagWarning, match="The workers decode from now on"):
        counts = offloaded(image_folder(folder, batch_size=3), "cuda")
    assert counts["decoded_on_device"] == 0 < counts["recorded"]


def test_kernels_with_other_bits_are_given_up(folder, host, monkeypatch):
    monkeypatch.setattr(host, "launch", lambda *_: None)
    monkeypatch.setattr(host, "empty", lambda layout: layout.empty(pinned=False).zero_())
    with pytest.warns(LoaderdiagWarning) as caught:
        counts = offloaded(image_folder(folder, batch_size=2), "cuda")
    ours = [str(each.message) for each in caught if each.category is LoaderdiagWarning]
    assert "Offloading has stopped" in ours[-1]
    assert (counts["samples"], counts["recorded"]) == (FILES, 0)


def test_a_refused_batch_is_replayed_and_the_engine_goes_on(folder, host, monkeypatch):
    def refuse_once(*arguments):
        monkeypatch.setattr(host, "decode", decode)
        raise DecodingError("status 3")

    decode = host.decode
    monkeypatch.setattr(host, "decode", refuse_once)
    counts = offloaded(image_folder(folder, num_workers=1), "cuda")
    assert (counts["recorded"], "status 3" in reasons(counts)) == (FILES - 5, True)


def test_running_out_of_memory_moves_the_work_back(folder, host, monkeypatch):
    def refuse(layout):
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(host, "empty", refuse)
    with pytest.warns(LoaderdiagWarning, match="ran out of memory"):
        assert offloaded(image_folder(folder, num_workers=1), "cuda")["recorded"] == 0


def test_a_batch_that_cannot_be_packed_is_computed_in_its_worker(
    folder, host, forking, monkeypatch
):
    monkeypatch.setattr(packing.program, "compile_outputs", lambda _: 1 / 0)
    counts = offloaded(image_folder(folder, num_workers=1), "cuda")
    assert counts["recorded"] == 0
    assert "packing for the GPU failed: division by zero" in reasons(counts)


def test_the_gpus_part_is_off_the_loops_thread(folder, host, monkeypatch):
    threads = set()
    monkeypatch.setattr(host, "wait", lambda: threads.add(threading.current_thread()))
    offloaded(image_folder(folder), "cuda")
    assert len(threads - {threading.current_thread()}) == len(threads) == 1


@pytest.mark.parametrize(
    ("step", "loading", "decoding", "cores", "expected"),
    [
        (20, 40, 200, 6, 0),  # the engine keeps up, and no core is spare
        (30, 40, 200, 6, 0.1),  # four cores have 60 ms to give
        (30, 40, 200, 64, 0.4),  # but there are only eight workers
        (300, 40, 200, 6, 0.9),  # the engine keeps a part
        (10, 4, 100, 6, 0.2),  # just enough to keep up
        (1, 4, 40, 6, 0.5),  # nothing keeps up, so both finish together
        (1, 160, 40, 6, 0),  # the workers are the limit already
    ],
)
def test_the_workers_share(step, loading, decoding, cores, expected):
    times = balance.Times(step, 1, loading, 10, decoding)
    assert balance.worker_share(times, 8, cores) == pytest.approx(expected)


def test_one_long_step_does_not_move_the_share():
    stats = BatchStats(1, 1, Counter(), 100, 100, loading_ns=40, decoding_ns_a_pixel=2)
    result = Result([], start_ns=0, end_ns=11, decoding_ns=10)
    shares = balance.Balance(cores=6)
    for step_ns in [30] * 7 + [30_000]:
        shares.update(stats, result, step_ns, workers=8)
    assert shares.share == pytest.approx(0.1)


def test_training_ends_with_the_same_weights(folder, target):
    def trained(wrap):
        torch.manual_seed(0)
        layers = torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(3 * 32 * 32, 2)
        model = torch.nn.Sequential(*layers)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        loader = wrap(image_folder(folder, num_workers=2)())
        for _ in range(2):
            for images, labels in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(images.cpu()), labels.cpu()).backward()
                optimizer.step()
        return model[2].weight

    weights = trained(lambda loader: loaderdiag.Prefetcher(loader, target, offload=True))
    assert torch.equal(weights, trained(lambda loader: loader))
