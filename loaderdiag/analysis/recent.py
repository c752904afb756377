"""A few flat figures of the latest steps, for a logger or a progress bar."""

from loaderdiag.analysis.accounting import Books
from loaderdiag.trace.model import UNKNOWN


def figures(books: Books) -> dict[str, float]:
    """Of steady steps: start-up, warm-up and other loaders' time are left out."""
    steady = books.is_steady & ~books.is_first
    parts = {"data_stall": books.stall, "copy": books.copy, "compute": books.compute}
    sums = {name: int(values[steady].sum()) for name, values in parts.items()}
    total_ns, count, samples = sum(sums.values()), int(steady.sum()), books.steps["samples"][steady]
    if not total_ns:
        return {}
    result = {
        "step_s": total_ns / count / 1e9,
        "host_wait_s": int(books.host_wait[steady].sum()) / count / 1e9,
    }
    if (samples != UNKNOWN).all():
        result["samples_per_s"] = int(samples.sum()) / total_ns * 1e9
    if books.trace.setup.timing != "none":
        known = (name for name in parts if name != "copy" or books.copy_seen)
        result |= {f"{name}_share": sums[name] / total_ns for name in known}
    return result
