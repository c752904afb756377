"""Why loading is slow, with real libraries: the advice, the pipeline's table and the waits."""

import fnmatch
import gzip
import http.server
import io
import json
import pickle
import queue
import sqlite3
import sys
import threading
import time
import urllib.request
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset
from torchvision import transforms
from torchvision.transforms import v2

import loaderdiag
from loaderdiag.analysis import mechanism
from loaderdiag.analysis.library_advice import TABLE
from loaderdiag.record.worker import process_stats, thread_clock
from loaderdiag.record.worker.tracing_budget import TracingBudget
from loaderdiag.system import devices, host
from loaderdiag.system.user_code import is_users_file
from tests.helpers import Items
from tests.simulation import MS


@pytest.fixture
def cpu_clock(monkeypatch):
    """Only this thread's work moves the clock, so real libraries are timed alike on any machine."""
    monkeypatch.setattr(host, "now_ns", time.thread_time_ns)
    monkeypatch.setattr(devices, "gpu_in_use", lambda: None)
    monkeypatch.setattr(thread_clock, "run_queue_ns", lambda: 0)
    monkeypatch.setattr(process_stats, "run_queue_ns", lambda: 0)
    monkeypatch.setattr(host, "cores", lambda: 1)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # this one would spin while it waits for the others
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def computing(clock, monkeypatch):
    """The stopped clock, whose sleeps count as work on a core."""
    monkeypatch.setattr(time, "thread_time_ns", clock)
    monkeypatch.setattr(process_stats, "run_queue_ns", lambda: 0)
    return clock


def report_on(dataset, batch_size=2, epochs=1, step=lambda: None, **settings):
    loader = loaderdiag.wrap(DataLoader(dataset, batch_size, **settings))
    for _ in range(epochs):
        for _ in loader:
            step()
    return loader.report()


def findings(report):
    return {f["id"]: f"{f['evidence']} {f['fix']}" for f in report.to_dict()["findings"]}


def noise(*shape):
    return np.random.default_rng(0).integers(0, 24, shape, dtype="uint8")


def large_jpeg(folder):
    Image.fromarray(noise(768, 1024, 3)).save(folder / "a.jpg")
    shrink = transforms.Compose([transforms.CenterCrop(32), transforms.PILToTensor()])
    return Transformed(shrink, lambda: Image.open(folder / "a.jpg"))


def small_png(folder):
    Image.fromarray(noise(256, 256, 3)).save(folder / "a.png")
    return Items(24, lambda _: np.array(Image.open(folder / "a.png")))


def opencv_jpeg(folder):
    cv2 = pytest.importorskip("cv2")
    Image.fromarray(noise(768, 1024, 3)).save(folder / "a.jpg")

    def item(_):
        image = cv2.imread(str(folder / "a.jpg"))
        return image[:32, :32].copy()

    return Items(24, item)


def hdf5_chunks(folder):
    h5py = pytest.importorskip("h5py")
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("x", data=noise(24, 30_000), chunks=(24, 30_000), compression="gzip")
    return Items(24, lambda index: h5py.File(folder / "a.h5")["x"][index])


def whole_recording(folder):
    soundfile = pytest.importorskip("soundfile")
    soundfile.write(folder / "a.wav", np.zeros(1_000_000), 16_000)
    return Items(24, lambda _: soundfile.read(folder / "a.wav")[0][:1000].copy())


def gzipped_volume(folder):
    nibabel = pytest.importorskip("nibabel")
    nibabel.save(nibabel.Nifti1Image(noise(96, 96, 96), np.eye(4)), folder / "a.nii.gz")
    return Items(24, lambda _: nibabel.load(folder / "a.nii.gz").get_fdata()[:8, :8, :8].copy())


def video_from_its_start(folder):
    av = pytest.importorskip("av")
    with av.open(str(folder / "a.mp4"), "w") as file:
        stream = file.add_stream("mpeg4", 25, width=320, height=240)
        for frame in [*map(av.VideoFrame.from_ndarray, noise(30, 240, 320, 3) * 9), None]:
            file.mux(stream.encode(frame))

    def item(_):
        with av.open(str(folder / "a.mp4")) as container:
            container.streams.video[0].thread_count = 1
            frames = list(container.decode(video=0))
        return frames[-1].width

    return Items(24, item)


def whole_array(folder):
    np.save(folder / "a.npy", noise(24, 400_000))
    return Items(24, lambda index: np.load(folder / "a.npy")[index, :100].copy())


def npz_member(folder):
    np.savez_compressed(folder / "a.npz", x=noise(24, 20_000))
    archive = np.load(io.BytesIO((folder / "a.npz").read_bytes()))
    return Items(24, lambda index: archive["x"][index])


def whole_checkpoint(folder):
    torch.save(torch.zeros(24, 100_000), folder / "a.pt")
    return Items(24, lambda index: torch.load(folder / "a.pt", weights_only=True)[index, :9] + 1)


def whole_pickle(_):
    data = pickle.dumps([str(number) for number in range(50_000)])
    return Items(24, lambda index: len(pickle.loads(data)[index]))


def whole_json(_):
    text = json.dumps(list(range(50_000)))
    return Items(24, lambda index: json.loads(text)[index])


def gzipped_bytes(_):
    data = gzip.compress(noise(500_000).tobytes(), 1)
    return Items(24, lambda index: gzip.decompress(data)[index])


def table_scan(_):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"key": pandas.Series(map(str, range(100_000)), dtype=object)})
    return Items(24, lambda index: len(frame[frame["key"] == str(index)]))


def parquet_file(folder):
    pandas = pytest.importorskip("pandas")
    parquet = pytest.importorskip("pyarrow.parquet")
    pandas.DataFrame({"x": range(200_000)}).to_parquet(folder / "a.parquet")
    return Items(24, lambda _: len(parquet.ParquetFile(folder / "a.parquet").read(None, False)))


def unindexed_query(_):
    database = sqlite3.connect(":memory:")
    database.execute("create table t (x)")
    database.executemany("insert into t values (?)", zip(range(50_000)))
    return Items(24, lambda i: database.execute("select sum(x) from t where x = ?", [i]).fetchone())


def linear_search(_):
    names = list(range(200_000))
    return Items(24, lambda index: names.index(199_999 - index))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (large_jpeg, ["decoding JPEG (768x1024x3 values) is 768 times", "image.draft("]),
        (small_png, ["decoding PNG", "slow to decode"]),
        (opencv_jpeg, ["cv2.imread (768x1024x3 values)", "IMREAD_REDUCED"]),
        (hdf5_chunks, ["and returns 30 kB", "one item a chunk"]),
        (whole_recording, ["is 1,000 times", "soundfile.read(path, start="]),
        (gzipped_volume, ["nibabel", ".nii.gz"]),
        (video_from_its_start, ["container.seek"]),
        (whole_array, ["mmap_mode"]),
        (npz_member, [".npz"]),
        (whole_checkpoint, ["mmap=True"]),
        (whole_pickle, ["The slow call is pickle.loads", "loaded whole"]),
        (whole_json, ["Parse it once"]),
        (gzipped_bytes, ["inflated"]),
        (table_scan, ["set_index"]),
        (parquet_file, ["row group"]),
        (unindexed_query, ["sqlite3.Connection.execute", "EXPLAIN"]),
        (linear_search, ["Build a dict"]),
    ],
)
def test_a_slow_call_gets_its_librarys_advice(cpu_clock, tmp_path, make, words):
    text = findings(report_on(make(tmp_path)))["slow-getitem"]
    assert [word for word in words if word not in text] == [], text


def test_no_row_of_advice_is_hidden_by_an_earlier_one():
    for row in TABLE:
        calls = [pattern.replace("*", "x").replace("?", " ") for pattern in row.calls.split()]
        assert all(map(fnmatch.fnmatchcase, calls, row.calls.split()))
        assert row in [mechanism.advice_for((call,), row.needs_surplus) for call in calls]


def test_a_generator_gets_the_same_advice(cpu_clock):
    text = json.dumps(list(range(100_000)))

    def batches():
        for index in range(24):
            yield torch.tensor([json.loads(text)[index]])

    loader = loaderdiag.wrap(batches())
    list(loader)
    assert "Parse it once" in findings(loader.report())["slow-getitem"]


class Transformed(Dataset):
    def __init__(self, transform, read=lambda: torch.zeros(3, 64, 64)):
        self.transform = transform
        self.read = read

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.transform(self.read())


def costly(name, clock, ms, work=lambda item: item):
    def call(self, item):
        clock.sleep(ms)
        return work(item)

    return type(name, (), {"__call__": call})()


def test_the_pipeline_is_listed_in_order_when_no_step_dominates(computing, monkeypatch, tmp_path):
    monkeypatch.setattr(host, "cores", lambda: 1)
    names = ["Crop", "Rotate", "Tint", "Blur", "Noise"]
    dataset = Transformed(v2.Compose([costly(name, computing, 10) for name in names]))
    loader = loaderdiag.wrap(DataLoader(dataset, 2), capture=tmp_path)
    list(loader)
    loader.close()
    report = loaderdiag.load(tmp_path)
    inside = report.to_dict()["loader"]
    rows = [row for row in inside["pipeline"] if row["kind"] == "transform"]
    assert [row["name"] for row in rows] == names
    assert [row["item_s"] for row in rows] == pytest.approx([0.01] * 5, rel=0.01)
    assert rows[0]["output_shape"] == [3, 64, 64]
    assert f"({inside['traced_items']} items traced)" in str(report)
    assert (
        "Crop 20%, Rotate 20%, Tint 20%, Blur 20%, Noise 20%" in findings(report)["slow-pipeline"]
    )


def test_decoding_has_its_own_row_and_an_optional_step_keeps_its_place(cpu_clock):
    file = io.BytesIO()
    Image.fromarray(noise(480, 640, 3)).save(file, "JPEG")
    calls = iter(range(99))

    class Sometimes:
        def __init__(self):
            self.transform = transforms.Grayscale(3)

        def __call__(self, image):
            return self.transform(image) if next(calls) > 2 else image

    steps = [transforms.CenterCrop(32), Sometimes(), transforms.PILToTensor()]
    dataset = Transformed(transforms.Compose(steps), lambda: Image.open(file))
    rows = report_on(dataset).to_dict()["loader"]["pipeline"]
    names = [row["name"] for row in rows if row["kind"] in ("decoding", "transform")]
    assert names == ["decoding JPEG", "CenterCrop", "Sometimes", "Grayscale", "PILToTensor"]


class Preset:
    def __init__(self, name, value):
        self.name = name
        setattr(self, name, value)

    def __call__(self, item):
        held = getattr(self, self.name)
        return (held["train"] if isinstance(held, dict) else held)(item)


@pytest.mark.parametrize("name", ["transforms", "augment", "steps"])
@pytest.mark.parametrize("in_a_dict", [False, True])
def test_any_object_that_holds_transforms_is_opened(computing, name, in_a_dict):
    pipeline = v2.Compose([v2.RandomHorizontalFlip(), costly("Slow", computing, 10)])
    preset = Preset(name, {"train": pipeline} if in_a_dict else pipeline)
    assert findings(report_on(Transformed(preset)))["slow-transform"].startswith("Slow takes")


def test_a_costly_step_before_a_shrinking_one_is_named(computing):
    grey = costly("Grey", computing, 1, v2.Grayscale())
    crop = costly("CenterCrop", computing, 1, v2.CenterCrop(16))
    pipeline = v2.Compose([costly("Blur", computing, 10), grey, crop])
    text = findings(report_on(Transformed(pipeline)))["slow-transform"]
    assert "3x64x64, of which CenterCrop then keeps 6%" in text
    assert "Run CenterCrop before Blur" in text


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda slow: [slow(lambda x: x + torch.rand(1))], "It is random"),
        (lambda slow: [slow(lambda x: x + np.random.rand())], "It is random"),
        (lambda slow: [v2.RandomApply([slow(abs)], 1)], "It is random"),
        (lambda slow: [v2.RandomHorizontalFlip(), slow(abs)], "its result cannot be stored"),
        (lambda slow: [slow(abs), v2.RandomHorizontalFlip()], "If neither it nor a step before"),
    ],
)
def test_advice_never_freezes_an_augmentation(computing, build, words):
    steps = build(lambda work: costly("Slow", computing, 10, work))
    text = findings(report_on(Transformed(v2.Compose(steps))))["slow-transform"]
    assert words in text
    assert ("transform=" in text) == ("cannot be stored" in text)


def test_waiting_for_a_core_is_in_no_transforms_share(clock, monkeypatch):
    cpu_ns = queued_ns = 0

    def work(queued_ms):
        def run(item):
            nonlocal cpu_ns, queued_ns
            cpu_ns += 10 * MS
            queued_ns += queued_ms * MS
            clock.sleep(10 + queued_ms)
            return item

        return run

    monkeypatch.setattr(time, "thread_time_ns", lambda: cpu_ns)
    monkeypatch.setattr(thread_clock, "run_queue_ns", lambda: queued_ns)
    pipeline = v2.Compose([costly("A", clock, 0, work(0)), costly("B", clock, 0, work(80))])
    rows = report_on(Transformed(pipeline)).to_dict()["loader"]["pipeline"]
    shares = {row["name"]: row["share"] for row in rows}
    assert (shares["A"], shares["B"]) == pytest.approx((0.5, 0.5), abs=0.01)


def with_slow_items(clock, slow_ms):
    return Items(400, lambda index: clock.sleep(slow_ms(int(index)) or 1) or index)


def test_slow_items_have_their_datasets_indices_and_their_own_times(computing):
    dataset = with_slow_items(computing, {333: 400, 71: 300}.get)
    nested = Subset(Subset(dataset, torch.arange(399, -1, -1)), list(range(20, 400)))
    report = report_on(nested, 8, epochs=2)
    assert "[333, 71], at 400 ms, 300 ms. The same" in findings(report)["straggler-samples"]
    first, second, *_ = report.to_dict()["loader"]["slowest_items"]
    assert (first["index"], first["times"], second["index"]) == (333, 2, 71)


def test_a_slow_item_is_timed_also_when_it_is_traced(computing):
    slow = dict.fromkeys(range(8, 48, 8), 300)
    items = report_on(with_slow_items(computing, slow.get), 8).to_dict()["loader"]["slowest_items"]
    assert {item["index"] for item in items[:5]} == set(slow)
    assert [item["seconds"] for item in items[:5]] == pytest.approx([0.3] * 5, rel=0.001)


def test_evenly_spaced_slow_items_point_to_chunks(computing):
    report = report_on(with_slow_items(computing, lambda index: 300 * (index % 50 == 0)), 8)
    first = report.to_dict()["findings"][0]
    assert "multiples of 50 apart" in first["evidence"]
    assert "next chunk" in first["fix"]


def test_items_are_not_blamed_if_others_are_slow_in_each_epoch(computing):
    calls = iter(range(1, 9999))
    dataset = with_slow_items(computing, lambda _: 300 * (next(calls) % 97 == 0))
    found = findings(report_on(dataset, 8, epochs=3))
    assert "loading-pauses" in found
    assert "straggler-samples" not in found


@pytest.fixture
def later():
    """Calls a function after some seconds, on a thread that is running already."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(int).result()
        yield lambda seconds, call: thread.submit(lambda: (time.sleep(seconds), call()))


def test_a_lock_is_neither_storage_nor_a_bad_item(tmp_path, later):
    (tmp_path / "chunk").write_bytes(bytes(4096))
    lock = threading.Lock()

    def item(index):
        if index % 20 == 13:  # so that most batches, and the first to be traced, are fast
            lock.acquire()
            later(0.15, lock.release)
        with lock:
            return np.fromfile(tmp_path / "chunk", "uint8")

    found = findings(report_on(Items(200, item), 4))
    assert "waiting for a lock" in found["blocked-loading"]
    assert "with lock:" in found["blocked-loading"]
    assert not {"storage-bound", "straggler-samples"} & set(found)


def test_a_queue_is_named(later):
    results = queue.Queue()

    def item(index):
        later(0.02, lambda: results.put(index))
        return results.get()

    assert "for another thread" in findings(report_on(Items(24, item)))["blocked-loading"]


class SlowServer(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        time.sleep(0.02)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


def test_serial_requests_get_code_that_makes_them_concurrent():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), SlowServer) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        url = f"http://127.0.0.1:{server.server_port}/"
        report = report_on(Items(24, lambda _: len(opener.open(url).read())))
        server.shutdown()
    (finding,) = (f for f in report.to_dict()["findings"] if f["id"] == "storage-bound")
    assert "on the network" in finding["evidence"]
    pasted = {}
    exec(finding["code"], pasted)
    together = threading.Barrier(4, timeout=30)
    dataset = type("Fixed", (Items,), pasted)(4, lambda index: together.wait() * 0 + index)
    assert next(iter(DataLoader(dataset, 4))).tolist() == [0, 1, 2, 3]


def test_tracing_goes_on_until_it_meets_a_slow_batch_but_within_its_budget():
    budget = TracingBudget()
    budget.spend(loading_ns=400 * MS, cost_ns=MS, batch_ns=MS, ordinal=10)
    assert budget.due_ns <= 400 * MS
    budget.spend(loading_ns=401 * MS, cost_ns=2 * MS, batch_ns=MS, ordinal=11)
    assert budget.due_ns == 600 * MS
    budget.spend(loading_ns=600 * MS, cost_ns=MS // 2, batch_ns=90 * MS, ordinal=12)
    assert budget.due_ns == 800 * MS


def test_naming_a_lines_calls_runs_no_code_and_keeps_no_data(computing):
    shards = []

    class Lazy:
        reads = 0

        @property
        def reader(self):
            Lazy.reads += 1
            return computing

    class Stream(IterableDataset):
        def __iter__(self, lazy=Lazy()):  # noqa: B008
            for index in range(12):
                shard = np.zeros(9)
                shards.append(weakref.ref(shard))
                lazy.reader.ns += MS
                yield index

    alive = []
    report_on(Stream(), step=lambda: alive.append(sum(ref() is not None for ref in shards)))
    # Python 3.10 keeps a copy of a traced frame's variables, and with it the last traced shard.
    assert (Lazy.reads, max(alive)) == (12, 1 if sys.version_info >= (3, 11) else 2)


def test_a_library_installed_anywhere_is_not_the_users_code(tmp_path, monkeypatch):
    (tmp_path / "pillow-1.0.dist-info").mkdir()
    (tmp_path / "pillow-1.0.dist-info" / "RECORD").write_text("PIL/Image.py,,\nsix.py,,\n")
    monkeypatch.setattr(sys, "path", [f"{tmp_path}/", *sys.path])
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "checkout/torch/__init__.py"))
    libraries = ["PIL/Image.py", "six.py", "checkout/torch/nn/module.py"]
    users = ["train.py", "project/data.py", "checkout/torch_models.py"]
    assert [name for name in libraries + users if is_users_file(str(tmp_path / name))] == users


def test_a_librarys_transform_on_a_large_image_is_told_to_shrink_first():
    pipeline = transforms.Compose([transforms.GaussianBlur(21), transforms.CenterCrop(16)])
    dataset = Transformed(pipeline, lambda: torch.zeros(3, 256, 256))
    text = findings(report_on(dataset))["slow-transform"]
    assert "CenterCrop then keeps under 1%" in text
    assert "Run CenterCrop before GaussianBlur" in text
    assert "_call_impl" not in text


def test_a_hugging_face_stream_is_not_told_to_flatten_its_indices():
    calls = (
        "datasets.iterable_dataset.BufferShuffledExamplesIterable.__iter__",
        "concurrent.futures._base.Future.result",
    )
    assert "map()" in mechanism.advice_for(calls).fix
