"""GPU utilisation from the driver's management library."""

from collections.abc import Callable


def utilization_reader(uuid: object) -> Callable[[], int | None]:
    """A function that gives the share of recent time in which a kernel ran, in percent.

    It gives None where NVML cannot say. NVML's indices ignore CUDA_VISIBLE_DEVICES, hence the UUID.
    """
    try:
        import pynvml

        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except Exception:  # no package, no driver, or a MIG slice
        return lambda: None

    def read() -> int | None:
        try:
            return int(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)
        except pynvml.NVMLError:
            return None

    return read
