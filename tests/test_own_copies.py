"""With `device=None`, the loop's own `.to()` is copy and not compute."""

import copy
import dataclasses
import io
import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.overrides import TorchFunctionMode

import loaderdiag


@pytest.fixture
def gpu(sim):
    """A simulated GPU called "meta"."""
    sim.device = torch.device("meta")
    return sim


class BlockingCopies(TorchFunctionMode):
    """Gives `.to("meta")` the cost of a blocking copy."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.Tensor.to and result.is_meta:
            self.gpu.kernel(args[0].nbytes / 1e6)
            self.gpu.item()
        return result


@dataclasses.dataclass
class SelfMoving:
    x: torch.Tensor

    def to(self, device):
        return SelfMoving(self.x.to(device))


def train(gpu, batch, move, compute_ms=20, steps=20):
    loader = loaderdiag.wrap([batch] * steps)
    for item in loader:
        with BlockingCopies(gpu):
            move(item)
        gpu.kernel(compute_ms)
        gpu.host.sleep(compute_ms / 2)
    return loader.report().to_dict()


@pytest.mark.parametrize(
    ("batch", "move"),
    [
        (torch.zeros(1000, 1000), lambda x: x.to("meta")),
        (torch.zeros(1000, 1000), lambda x: x.view(-1).float().to(device="meta")),
        (torch.zeros(1000, 1000), lambda x: x.to(torch.int32).to("meta")),
        ({"a": [torch.zeros(1000, 1000)]}, lambda batch: batch["a"][0].to("meta")),
        (SelfMoving(torch.zeros(1000, 1000)), lambda batch: batch.to("meta")),
    ],
)
def test_the_copy_is_timed_without_the_kernels_it_waited_for(gpu, batch, move):
    figures = train(gpu, batch, move)
    assert figures["breakdown_s"]["copy"] == figures["copy_total_s"] == 0.08
    assert figures["breakdown_s"]["compute"] == 0.4
    assert (figures["verdict"], figures["copy_bytes"]) == ("copy", 80_000_000)
    assert not figures["copy_is_estimate"]


@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_pinned_copy_blocks_exactly_when_asked_to(gpu, non_blocking):
    for x in loaderdiag.wrap([gpu.pin(torch.zeros(9))]):
        gpu.kernel(50)
        assert x.to("meta", non_blocking=non_blocking).is_meta
    assert gpu.host_waits == (not non_blocking)


def test_later_steps_are_sampled_and_labelled_so(gpu):
    figures = train(gpu, torch.zeros(250, 100), lambda x: x.to("meta"), compute_ms=0.4, steps=100)
    assert figures["copy_is_estimate"]
    assert figures["breakdown_s"]["copy"] == pytest.approx(0.01)


def test_a_copy_that_was_not_seen_is_not_reported_as_zero(gpu):
    figures = train(gpu, torch.zeros(1000, 1000), lambda x: (x + 1).to("meta"))
    assert figures["breakdown_s"]["copy"] is figures["copy_total_s"] is None
    assert "pass device=" in figures["notes"][0]


def test_a_copy_on_the_users_own_stream_is_not_taken_out_of_compute(gpu):
    side = gpu.new_stream()

    def move(x):
        with gpu.on(side):
            x.to("meta")

    figures = train(gpu, torch.zeros(1000, 1000), move)
    assert (figures["breakdown_s"]["copy"], figures["copy_total_s"]) == (0, 0.08)


def saved_and_loaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t)), saved_and_loaded],
)
def test_a_watched_tensor_can_be_saved_and_copied(gpu, duplicate):
    for x in loaderdiag.wrap([torch.arange(4.0)]):
        assert "to" in vars(x)
        twin = duplicate(x)
        assert type(x) is type(twin) is torch.Tensor
        assert (twin.tolist(), vars(twin)) == ([0, 1, 2, 3], {})


def test_nothing_stays_on_a_tensor_after_its_step(gpu):
    batch = torch.zeros(4)
    for x in loaderdiag.wrap([batch]):
        view, move = x.view(2, 2), x.to
    assert vars(batch) == vars(view) == {}
    assert move("meta").is_meta


@pytest.mark.parametrize("breaks", [False, True])
def test_torch_compile_makes_the_same_graphs(gpu, breaks):
    def step(x):
        with loaderdiag.section("inside"):
            y = x.view(-1).to(torch.float64) * 2
        if breaks:
            torch._dynamo.graph_break()
        return y + x.float().sum()

    def compiled_run(loader):
        torch._dynamo.reset()
        counter = CompileCounter()
        compiled = torch.compile(step, backend=counter, fullgraph=not breaks)
        results = []
        for x in loader:
            results.append(compiled(x).tolist())
        return results, counter.frame_count, counter.op_count

    data = [torch.full((2, 2), float(i)) for i in range(40)]  # not all are watched
    assert compiled_run(loaderdiag.wrap(data)) == compiled_run(data)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_watched_tensor_can_be_traced(gpu):
    for x in loaderdiag.wrap([torch.ones(2, 2)]):
        assert torch.jit.trace(lambda t: t.view(-1) + 1, x)(x).tolist() == [2] * 4
