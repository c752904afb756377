"""What autotuning may change, and within which limits."""

from dataclasses import dataclass
from typing import NamedTuple


class Settings(NamedTuple):
    """Without workers, `prefetch_factor` is what they would get."""

    num_workers: int
    prefetch_factor: int = 2
    pin_memory: bool = False
    # Whether batches go through the shared pool.
    prefetch: bool = False

    @property
    def in_flight(self) -> int:
        return self.num_workers * self.prefetch_factor

    def arguments(self) -> dict[str, int | None]:
        """For a DataLoader."""
        return {
            "num_workers": self.num_workers,
            "prefetch_factor": self.prefetch_factor if self.num_workers else None,
            "pin_memory": self.pin_memory,
        }

    def items(self) -> tuple[tuple[str, int], ...]:
        """Those that apply."""
        values = {**self.arguments(), "prefetch": self.prefetch}
        return tuple((name, int(value)) for name, value in values.items() if value is not None)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What is safe for this loader, and this rank's share of what the machine has free."""

    cores: float
    # If not, neither the worker count nor the queue depth may change.
    can_resize: bool = True
    can_pin: bool = False
    # Whether the shared pool's memory is pinned, so that `pin_memory` would add nothing to it.
    pins_pool: bool = False
    batch_bytes: int = 0
    worker_bytes: int = 0
    memory_bytes: float = float("inf")
    shm_bytes: float = float("inf")

    def allows(self, settings: Settings, present: Settings) -> bool:
        """The present workers stay during a trial, so the new ones must fit beside them."""
        if not self.can_resize and settings[:2] != present[:2]:
            return False
        queued_bytes = settings.in_flight * self.batch_bytes
        pinned_bytes = queued_bytes if settings.pin_memory else 0
        needed_bytes = queued_bytes + pinned_bytes + settings.num_workers * self.worker_bytes
        fits_shm = settings.prefetch or queued_bytes <= self.shm_bytes
        return needed_bytes <= self.memory_bytes and fits_shm
