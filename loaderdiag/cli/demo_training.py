"""The demo's images, loaders and training loop."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from rich.console import Console
from rich.progress import track
from torch.utils.data import DataLoader, RandomSampler
from torchvision import datasets, models
from torchvision.transforms import v2

from loaderdiag.record.sections import section
from loaderdiag.record.wrapper import wrap
from loaderdiag.report import Report
from loaderdiag.system import devices, host

_EPOCHS = 2
_POOR_STEPS = 12
# The faster loaders get longer epochs, so that every run takes a few seconds.
_BETTER_STEPS_ON_CPU = 40
_BETTER_STEPS_ON_GPU = 100
# A loader that turns out slow, as offloading is without a JPEG engine, has its epochs cut short.
_MAX_EPOCH_S = 4
# On the CPU, offloading would only move the same work to another place.
_OFFLOADING_DEVICE = "cuda"
_CLASSES = 4
_PHOTOS_A_CLASS = 12
_PHOTO_SIZE = (1024, 768)


class Demo:
    """Trains one model on the same images with each loader, and shows each run's report."""

    def __init__(self, device: str | None) -> None:
        default = "cuda" if torch.cuda.is_available() else "cpu"
        self._device, _ = devices.resolve(device or default)
        on_cpu = self._device.type == "cpu"
        self._batch_size = 16 if on_cpu else 32
        self._side = 48 if on_cpu else 224
        self._better_steps = _BETTER_STEPS_ON_CPU if on_cpu else _BETTER_STEPS_ON_GPU
        self._console = Console(highlight=False, markup=False)
        self._progress = Console(stderr=True)

    def write_photos(self, folder: Path) -> Path:
        """Smooth shapes with grain, which cost as much to decode as photographs do."""
        random = np.random.default_rng(0)
        grain = random.integers(-12, 12, (*_PHOTO_SIZE[::-1], 3), dtype=np.int16)
        for index in self._track(range(_CLASSES * _PHOTOS_A_CLASS), "Writing JPEG files"):
            label = index % _CLASSES
            blobs = random.integers(20, 120, (6, 8, 3), dtype=np.uint8) + np.uint8(30 * label)
            smooth = np.asarray(Image.fromarray(blobs).resize(_PHOTO_SIZE))
            path = folder / f"class-{label}" / f"{index}.jpg"
            path.parent.mkdir(exist_ok=True)
            Image.fromarray((smooth + grain).clip(0, 255).astype(np.uint8)).save(path, quality=90)
        return folder

    def compare(self, images: Path, out: Path) -> None:
        workers = max(1, min(host.cores() - 1, 12))
        poor = self._loader(images, datasets.folder.default_loader, _POOR_STEPS)
        better = self._loader(
            images,
            _SmallDecoder(self._side),
            self._better_steps,
            num_workers=workers,
            persistent_workers=True,
        )
        threads = torch.get_num_threads()
        torch.set_num_threads(max(1, host.cores() - workers))  # the same for all, to be fair
        try:
            before = self._show("poor", "No workers, full-size decoding", poor, out)
            change = f"num_workers={workers}, reduced-size decoding, prefetch=True"
            speeds = {"The better loader": self._show("better", change, better, out, prefetch=True)}
            if self._device.type == _OFFLOADING_DEVICE:
                speeds["The poor loader with offload=True"] = self._show_offloading(images, out)
        finally:
            torch.set_num_threads(threads)
        self._console.print()
        for subject, after in speeds.items():
            self._console.print(
                f"{subject} trained {after / before:.1f}x as fast: "
                f"{after:,.0f} against {before:,.0f} samples/s.",
                style="bold",
            )

    def _show_offloading(self, images: Path, out: Path) -> float:
        poor = self._loader(images, datasets.folder.default_loader, self._better_steps)
        change = "No workers, full-size decoding, offload=True"
        return self._show("offloaded", change, poor, out, offload=True)

    def _loader(
        self, images: Path, decode: Callable[[str], object], steps: int, **settings: Any
    ) -> DataLoader[Any]:
        augment = v2.Compose([v2.RandomResizedCrop(self._side, scale=(0.5, 1)), v2.PILToTensor()])
        dataset = datasets.ImageFolder(str(images), augment, loader=decode)
        sampler = RandomSampler(dataset, num_samples=steps * self._batch_size)
        return DataLoader(dataset, self._batch_size, sampler=sampler, **settings)

    def _show(
        self, name: str, what: str, loader: DataLoader[Any], out: Path, **options: Any
    ) -> float:
        self._console.print(f"\n--- {what} ---\n", style="bold")
        report = self._train(name, loader, **options)
        self._console.print(report if self._console.is_terminal else str(report))
        report.save(out / f"{name}.png")
        self._console.print(f"Timeline   {out / f'{name}.png'}", soft_wrap=True)
        return float(report.to_dict()["samples_per_s"])

    def _train(self, name: str, data: Any, **options: Any) -> Report:
        torch.manual_seed(0)
        build = models.shufflenet_v2_x0_5 if self._device.type == "cpu" else models.resnet50
        model = build(num_classes=len(data.dataset.classes)).to(self._device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def step(images: torch.Tensor, labels: torch.Tensor) -> None:
            with section("forward"):
                loss = torch.nn.functional.cross_entropy(model(images / 255), labels)
            with section("backward"):
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        # Otherwise the first run alone would pay for loading the kernels.
        blank = torch.zeros(self._batch_size, 3, self._side, self._side, device=self._device)
        step(blank.uniform_(0, 255), torch.zeros(len(blank), device=self._device).long())
        with wrap(data, self._device, name=name, **options) as loader:
            for epoch in range(_EPOCHS):
                until_s = None
                for images, labels in self._track(loader, f"{name} loader, epoch {epoch}"):
                    step(images, labels)
                    until_s = until_s or time.monotonic() + _MAX_EPOCH_S
                    if time.monotonic() > until_s:
                        break
            return loader.report()

    def _track(self, items: Iterable[Any], description: str) -> Iterable[Any]:
        if not self._progress.is_terminal:
            self._progress.print(f"{description}...", markup=False, highlight=False)
            return items
        # No refresh thread: it could hold a lock at the moment when the workers are forked.
        return track(items, description, console=self._progress, auto_refresh=False, transient=True)


class _SmallDecoder:
    """Has libjpeg decode at a half, a quarter or an eighth of the size, where that is enough."""

    def __init__(self, side: int) -> None:
        self._size = (side * 3 // 2,) * 2

    def __call__(self, path: str) -> Image.Image:
        with Image.open(path) as image:
            image.draft("RGB", self._size)
            return image.convert("RGB")
