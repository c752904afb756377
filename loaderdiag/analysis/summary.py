"""The report's figures, under the keys of its JSON form. What was not measured is None."""

from dataclasses import asdict
from typing import Any

import numpy as np

from loaderdiag.analysis import advice, rules, verdict
from loaderdiag.analysis.accounting import Books, Ns
from loaderdiag.analysis.inside import Inside
from loaderdiag.analysis.rules.run import Figures, Run
from loaderdiag.trace.model import UNKNOWN

SCHEMA = 1
_MOSTLY_SEEN = 0.9
_LISTED = 10


def summarise(books: Books, inside: Inside | None) -> Figures:
    trace, count = books.trace, len(books.epochs)
    figures = _figures(books, 0, count)
    setup = asdict(trace.setup)
    summary = {
        "schema": SCHEMA,
        **{key: setup[key] for key in ("name", "device", "device_name")},
        **figures,
        "copy_is_estimate": books.copy_estimated,
        "loader": inside and _loader(inside),
        "sections": _sections(books),
        "paths": [
            {"path": path, "batches": batches, "reason": reason}
            for (path, reason), batches in sorted(trace.paths.items(), key=lambda item: -item[1])
        ],
        "notes": [*trace.notes, *_notes(books, figures)],
        "epochs": [
            {**_figures(books, index, index + 1), "complete": books.epochs[index].complete}
            for index in range(count)
        ],
    }
    findings = rules.findings(Run(books, summary, inside))
    next_step = None if findings else advice.next_step(summary, trace.setup)
    return {**summary, "findings": findings, "next_step": next_step}


def _figures(books: Books, first: int, stop: int) -> Figures:
    epochs, setup = books.epochs[first:stop], books.trace.setup
    span = slice(books.bounds[first], books.bounds[stop])

    def total(values: Ns) -> int:
        return int(values[span].sum())

    wall = sum(epoch.end_ns - epoch.start_ns for epoch in epochs)
    opening_and_closing = sum(e.ready_ns - e.start_ns + e.end_ns - e.closing_ns for e in epochs)
    parts = {
        "startup": opening_and_closing + total(books.startup),
        "data_stall": total(books.stall),
        "copy": total(books.copy),
        "compute": total(books.compute),
    }
    lost = parts["startup"] + parts["data_stall"] + parts["copy"]
    timed = setup.timing != "none"
    unknown = (() if books.copy_seen else ("copy",)) if timed else ("data_stall", "copy", "compute")
    known = {name: None if name in unknown else ns for name, ns in parts.items()}
    known["other"] = wall - sum(ns or 0 for ns in known.values())

    counts = books.steps["samples"][span]
    samples = None if (counts == UNKNOWN).any() else int(counts.sum())
    copied = setup.timing == "events" and bool(total(books.transfer))
    transfer, exposed = total(books.transfer), total(books.transfer_exposed)
    busy = verdict.kernel_share(books, span)
    waits = books.host_wait[span][~books.is_first[span]]
    ends = [epoch.end_ns for epoch in books.epochs[max(first - 1, 0) : stop]]
    starts = [epoch.start_ns for epoch in books.epochs[max(first, 1) : stop]]
    return {
        "verdict": verdict.decide(books, span, parts, busy),
        "steps": len(counts),
        "samples": samples,
        "wall_s": wall / 1e9,
        "samples_per_s": samples / wall * 1e9 if samples and wall else None,
        "breakdown_s": {name: _seconds(ns) for name, ns in known.items()},
        "lost_share": lost / wall if timed and wall else None,
        "max_speedup": wall / (wall - lost) if timed and parts["compute"] else None,
        "host_wait_s": total(books.host_wait) / 1e9,
        "wait_percentiles_s": _percentiles(waits),
        "copy_total_s": transfer / 1e9 if copied else None,
        "copy_exposed_s": exposed / 1e9 if copied else None,
        "copy_hidden_s": (transfer - exposed) / 1e9 if copied else None,
        "copy_bytes": total(books.transfer_bytes) if copied else None,
        "staging_s": total(books.steps["staging_ns"]) / 1e9 if setup.moves_batches else None,
        "gpu_busy": busy,
        "warmup_steps": int(books.is_warmup[span].sum()),
        "warmup_s": total(books.warmup) / 1e9,
        "other_loaders_s": total(books.nested) / 1e9,
        "between_epochs_s": sum(max(b - a, 0) for a, b in zip(ends, starts, strict=False)) / 1e9,
    }


def _loader(inside: Inside) -> dict[str, Any]:
    batches = inside.batches
    slowest = np.sort(batches[batches["slowest_index"] >= 0], order="slowest_ns")[::-1][:_LISTED]
    workers, counts = np.unique(batches["worker"], return_counts=True)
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
            for worker, count in zip(workers.tolist(), counts.tolist(), strict=True)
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


def _seconds(ns: int | None) -> float | None:
    return None if ns is None else ns / 1e9


def _percentiles(waits: Ns) -> dict[str, float] | None:
    if not len(waits):
        return None
    values = (np.percentile(waits, [50, 90, 99, 100]) / 1e9).tolist()
    return dict(zip(("p50", "p90", "p99", "max"), values, strict=True))


def _sections(books: Books) -> list[dict[str, Any]]:
    trace = books.trace
    in_warmup = np.empty_like(books.is_warmup)
    in_warmup[books.rows] = books.is_warmup
    timed = trace.setup.timing != "none"
    summaries = []
    for index, name in enumerate(trace.section_names):
        calls = trace.sections[trace.sections["name"] == index]
        steady = calls[~in_warmup[calls["step"]]]
        device, measured = steady["device_ns"], timed and len(steady)
        summaries.append(
            {
                "name": name,
                "calls": len(steady),
                "device_s": int(device.sum()) / 1e9 if timed else None,
                "median_device_s": float(np.median(device)) / 1e9 if measured else None,
                "host_s": int(steady["host_ns"].sum()) / 1e9,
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
    if setup.timing == "none":
        notes.append(
            f"Device time cannot be measured on '{setup.device}'. Host wait is only an upper bound "
            "on the time lost, because the device may work meanwhile."
        )
    seen, unseen = steps["copy_bytes"].sum(), steps["unseen_bytes"].sum()
    if not books.copy_seen or seen < _MOSTLY_SEEN * (seen + unseen):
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
