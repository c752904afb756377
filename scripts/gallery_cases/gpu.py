"""Causes that need a GPU."""

from functools import cache

import torch
from torch.utils.data import DataLoader

from gallery_cases.case import Items, Job, after_waiting, case


@cache
def _weights():
    weights = torch.rand(8192, 8192, device="cuda", dtype=torch.bfloat16)
    (weights @ weights).sum().item()
    return weights


def work(products, move=lambda batch: None, read=lambda loss: loss.item()):
    weights = _weights()

    def step(batch):
        move(batch)
        for _ in range(products):
            result = weights @ weights
        read(result.sum())

    return step


def pinned(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).pin_memory()


@case("exposed-copy", setting=True, gpu=True)
def pinned_batches_moved_by_wrap(fixed):
    return Job([pinned(32, 1 << 20)] * 50, work(4), wrap={"device": "cuda", "prefetch": fixed})


@case("exposed-copy", setting=True, gpu=True)
def pinned_batches_moved_by_the_loop(fixed):
    step = work(4, move=lambda batch: batch["x"].cuda(non_blocking=True))
    settings = {"device": "cuda", "prefetch": True} if fixed else {}
    return Job([{"x": pinned(48, 1 << 20)}] * 50, step, wrap=settings)


class Holder:
    """A batch class that torch cannot pin."""

    def __init__(self, x):
        self.x = x

    def to(self, device):
        return self.x.to(device)


class PinnableHolder(Holder):
    """The same, with the method that torch needs to pin it."""

    def pin_memory(self):
        return PinnableHolder(self.x.pin_memory())


@case("unpinned-batch", gpu=True)
def a_batch_class_that_torch_cannot_pin(fixed):
    items = Items(50, lambda _: (PinnableHolder if fixed else Holder)(torch.ones(4 << 20)))
    loader = DataLoader(items, None, num_workers=4, pin_memory=True)
    return Job(loader, work(6, move=lambda batch: batch.to("cuda")))


@case("unpinned-batch", gpu=True)
def pin_memory_left_off(fixed):
    loader = DataLoader(
        Items(50, lambda _: torch.ones(4 << 20)), None, num_workers=4, pin_memory=fixed
    )
    return Job(loader, work(6), wrap={"device": "cuda"})


@case("wide-dtype", gpu=True)
def float64_features(fixed):
    batch = pinned(16, 1 << 20, dtype=torch.float32 if fixed else torch.float64)
    return Job(DataLoader([batch] * 50, None), work(2), wrap={"device": "cuda"})


@case("wide-dtype", gpu=True)
def float32_images_under_a_short_step(fixed):
    batch = pinned(512, 3, 224, 224, dtype=torch.uint8 if fixed else torch.float32)
    return Job(DataLoader([batch] * 40, None), work(1), wrap={"device": "cuda", "prefetch": True})


@case("sync-exposes-wait", gpu=True)
def item_in_every_step(fixed):
    step = work(20, read=(lambda _: None) if fixed else torch.Tensor.item)
    return Job(DataLoader(Items(120, after_waiting(1)), 3), step)


@case("sync-exposes-wait", setting=True, gpu=True)
def metrics_on_the_host(fixed):
    loader = DataLoader(Items(120, after_waiting(6)), num_workers=int(fixed))
    return Job(loader, work(22, read=lambda loss: loss.float().cpu().numpy()))


# These two take a few seconds, since the GPU's utilisation is not read from a shorter run.


@case("launch-bound", gpu=True)
def a_deep_narrow_model(fixed):
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(40))).cuda()
    batch = torch.ones(200_000 if fixed else 8, 256, device="cuda")
    return Job([batch] * 500, lambda x: model(x).sum().backward())


@case("launch-bound", gpu=True)
def a_python_loop_over_time_steps(fixed):
    def step(x):
        return x.cumsum(0) if fixed else sum(x.unbind())

    return Job([torch.ones(1000, 16, device="cuda")] * 400, step)


def convolutions(fixed, shapes):
    model = torch.nn.Sequential(*(torch.nn.Conv2d(8, 8, 3) for _ in range(2))).cuda()
    with torch.backends.cudnn.flags(enabled=True, benchmark=not fixed):
        yield Job(
            [torch.ones(shape, device="cuda") for shape in shapes], lambda x: model(x).sum().item()
        )


@case("shape-churn", gpu=True)
def images_of_many_sizes(fixed):
    yield from convolutions(fixed, [(4, 8, 64 + index % 20, 64) for index in range(40)])


@case("shape-churn", gpu=True)
def batches_of_every_size(fixed):
    yield from convolutions(fixed, [(1 + index, 8, 40, 40) for index in range(20)])
