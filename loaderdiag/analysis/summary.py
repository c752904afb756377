"""The report's figures, under the keys of its JSON form. What was not measured is None."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from loaderdiag.analysis import advice, noise, rules, stalls, totals, verdict
from loaderdiag.analysis.accounting import Books, keep_books
from loaderdiag.analysis.charging import STAGES
from loaderdiag.analysis.figures import Figures, figures_of
from loaderdiag.analysis.inside import Inside, look_inside
from loaderdiag.analysis.model import what_if
from loaderdiag.analysis.model.predictor import Predictor
from loaderdiag.analysis.rules.run import Run
from loaderdiag.trace.model import Trace
from loaderdiag.trace.thinned import Thinned

SCHEMA = 1
_MOSTLY_SEEN = 0.9
_LISTED = 10


@dataclass(frozen=True)
class Analysis:
    """Everything that is derived from the trace of one loader in one process."""

    books: Books
    inside: Inside | None
    predictor: Predictor | None
    summary: Figures


def analyse(trace: Trace) -> Analysis:
    books = keep_books(trace)
    inside, by_epoch = look_inside(books), totals.by_epoch(books)
    whole, epochs, sums = figures_of(books, by_epoch)
    setup = asdict(trace.setup)
    summary = {
        "schema": SCHEMA,
        **{key: setup[key] for key in ("name", "device", "device_name")},
        **{key: setup[key] for key in ("batch_size", "world_size")},
        **whole,
        "rate_margin": noise.rate_margin(books),
        "copy_is_estimate": books.copy_estimated,
        "loader": inside and _loader(inside),
        "worst_stalls": _worst_stalls(books, inside),
        "sections": _sections(books),
        "paths": [
            {"path": path, "batches": batches, "reason": reason}
            for (path, reason), batches in sorted(trace.paths.items(), key=lambda item: -item[1])
        ],
        "thinned_steps": trace.thinned.steps if trace.thinned else 0,
        "notes": [*trace.notes, *_notes(books, whole)],
        "epochs": epochs,
    }
    predictor = None
    if inside and whole["verdict"] not in ("too-short", None) and whole["wall_s"]:
        predictor = (
            Predictor(books, inside, sums, whole["wall_s"]) if books.is_steady.any() else None
        )
    found = rules.findings(Run(books, sums, summary, inside if predictor else None, predictor))
    summary["findings"] = found
    summary["what_if"] = what_if.rows(predictor, summary) if predictor and predictor.fits else None
    summary["next_step"] = None if found else advice.next_step(summary, trace.setup)
    return Analysis(books, inside, predictor, summary)


def _worst_stalls(books: Books, inside: Inside | None) -> list[dict[str, Any]]:
    if books.trace.setup.timing == "none":
        return []
    return [
        {
            "step": number,
            "seconds": stall_ns / 1e9,
            "stage": STAGES[stage] if stage >= 0 else None,
            "worker": worker if worker >= 0 else None,
            "slowest_index": index if index >= 0 else None,
        }
        for stall_ns, number, _, worker, stage, index in stalls.worst(books, inside).tolist()
    ][:_LISTED]


def _loader(inside: Inside) -> dict[str, Any]:
    batches = inside.batches
    slowest = np.sort(batches[batches["slowest_index"] >= 0], order="slowest_ns")[::-1][:_LISTED]
    return {
        "batch_s": {
            "sampler": inside.sampler_s,
            "items": inside.items_s,
            "collate": inside.collate_s,
            "handover": inside.send_s + inside.receive_s,
            "pin": inside.pin_s,
            "ready": inside.ready_s,
        },
        "stall_s": inside.charged_s,
        "on_cpu": inside.on_cpu,
        "run_queue": inside.run_queue,
        "workers": [
            {"worker": worker, "batches": count}
            for worker, count in sorted(inside.batches_by_worker.items())
            if worker >= 0
        ],
        "transforms": [
            {"name": name, "batch_s": share * inside.making_s} for name, share in inside.transforms
        ],
        "lines": [
            {**place._asdict(), "batch_s": share * inside.making_s}
            for place, share in inside.places.items()
            if place.file
        ][:_LISTED],
        "slowest_items": [
            {"index": index, "seconds": ns / 1e9}
            for index, ns in slowest[["slowest_index", "slowest_ns"]].tolist()
        ],
        "fields": [{**f._asdict(), "shape": list(f.shape)} for f in inside.probed.fields],
    }


def _sections(books: Books) -> list[dict[str, Any]]:
    trace = books.trace
    in_warmup = np.empty_like(books.is_warmup)
    in_warmup[books.rows] = books.is_warmup
    timed = trace.setup.timing != "none"
    summaries, thinned = [], trace.thinned or Thinned(0)
    for index, name in enumerate(trace.section_names):
        calls = trace.sections[trace.sections["name"] == index]
        steady = calls[~in_warmup[calls["step"]]]
        device, measured = steady["device_ns"], timed and len(steady)
        device_ns = int(device.sum()) + thinned.section_device_ns[index]
        summaries.append(
            {
                "name": name,
                "calls": len(steady) + thinned.section_calls[index],
                "device_s": device_ns / 1e9 if timed else None,
                "median_device_s": float(np.median(device)) / 1e9 if measured else None,
                "host_s": (int(steady["host_ns"].sum()) + thinned.section_host_ns[index]) / 1e9,
                "warmup_s": int(calls["device_ns"].sum() - device.sum()) / 1e9 if timed else None,
            }
        )
    order = {name: index for index, name in enumerate(trace.section_names)}

    def outline_position(summary: dict[str, Any]) -> list[int]:
        parts = summary["name"].split("/")
        return [order.get("/".join(parts[: end + 1]), len(order)) for end in range(len(parts))]

    return sorted(summaries, key=outline_position)


def _notes(books: Books, figures: Figures) -> list[str]:
    setup, steps = books.trace.setup, books.steps
    notes = []
    if not books.epochs:
        notes.append(
            "Nothing has looped over this loader. If accelerator.prepare or its like built a new "
            "one from it, wrap that."
        )
    if (thinned := books.trace.thinned) and thinned.steps:
        notes.append(
            f"Steps {thinned.after:,} to {thinned.after + thinned.steps - 1:,} were thinned to "
            "their totals and worst stalls. Totals are exact; percentiles, means and causes are "
            f"from the other {len(steps):,} steps."
        )
    if setup.timing == "none":
        notes.append(
            f"Device time cannot be measured on '{setup.device}'. Host wait is only an upper bound "
            "on the time lost, because the device may work meanwhile."
        )
    seen, unseen = steps["copy_bytes"].sum(), steps["unseen_bytes"].sum()
    if setup.copies_inside:
        notes.append("This loader moves batches to the GPU itself: that copy is inside the stall.")
    elif not books.copy_seen or seen < _MOSTLY_SEEN * (seen + unseen):
        notes.append(
            f"No .to() or .cuda() was seen for {unseen / (seen + unseen):.0%} of the batch. If it "
            "goes to the GPU by another route, that copy is inside compute: pass device= to wrap()."
        )
    if (
        figures["verdict"] == "compute"
        and setup.timing == "events"
        and figures["gpu_busy"] is None
        and not verdict.device_is_behind(books, slice(None))
    ):
        notes.append(
            "GPU utilisation was not measured (it needs NVML and a second of steady steps), so "
            "the step may be bound by kernel launches rather than by the GPU."
        )
    if figures["verdict"] == "input" and books.trace.probed is None:
        notes.append("There is no worker detail: that needs a stock DataLoader and probes=True.")
    if figures["samples"] is None:
        notes.append("The size of a batch is not clear from its shapes: pass samples= to wrap().")
    return notes
