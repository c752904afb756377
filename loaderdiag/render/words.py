"""Wording that the text, the picture and the page share."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from loaderdiag.analysis import metrics
from loaderdiag.analysis.schema import Finding, Headroom, LoaderSummary, OffloadSummary, Summary
from loaderdiag.analysis.units import NOT_MEASURED, duration, size
from loaderdiag.analysis.verdict import MIN_STEPS, NOTABLE_LOSS
from loaderdiag.render.palette import PARTS

_MAX_CONFIG_CHANGES = 5
_MAX_FALLBACKS = 5
_MAX_SLOWEST_STEPS = 3
_OUTSTANDING = 1.5
# A few steps go without an update even where no gradients are accumulated.
_MOST_STEPS = 0.9


class Part(NamedTuple):
    """One part of a run's time, as the breakdown lists it."""

    key: str
    label: str
    colour: str
    seconds: float | None


def printable(text: str) -> str:
    """A user's text without the control characters that a terminal or an SVG would act on."""
    return "".join(char if char.isprintable() else " " for char in text)


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def headline(summary: Summary) -> str:
    lost = summary.lost_share or 0
    waiter = "GPU" if summary.device.startswith("cuda") else "loop"
    little = "under 1%" if lost < 0.01 else f"only {lost:.0%}"
    effect = "keeps the GPU idle" if waiter == "GPU" else "holds up training"
    in_loop = share(summary.loop_lost_s, of=summary.wall_s)
    data = "data"
    others = ""
    if (in_others := summary.other_loaders_s / (summary.wall_s or 1)) >= NOTABLE_LOSS:
        data = "this loader"
        others = f", and other loaders take {in_others:.0%}"
    sentence = {
        "input": f"Input-bound: the {waiter} waits for {data} {lost:.0%} of the time{others}.",
        "copy": f"Copy-bound: the GPU waits for data {lost:.0%} of the time, mostly for copies.",
        "compute": f"Compute-bound: the {waiter} waits for {data} {little} of the time{others}.",
        "launch": "Launch-bound: the host cannot queue kernels as fast as the GPU runs them.",
        "loop": f"Loop-bound: the loop's own code {effect} {in_loop} of the time.",
        "too-short": f"Too short to judge: a verdict needs {MIN_STEPS} steps after warm-up.",
        None: f"No verdict: {printable(summary.why_no_verdict or 'this device cannot be timed')}.",
    }[summary.verdict]
    if summary.verdict == "input" and summary.ranks and lost < NOTABLE_LOSS:
        sentence = "Input-bound: the ranks take turns to wait for each other's data."
    return f"[{printable(summary.name)}] {sentence}" if summary.name else sentence


def gain(summary: Summary) -> str | None:
    if summary.verdict == "too-short" or summary.max_speedup is None:
        return None
    if summary.verdict == "loop" and (lost_s := summary.loop_lost_s or 0) < summary.wall_s:
        if summary.headroom is not None:  # the loader may then be the limit
            loading_s = summary.steps / summary.headroom.loader_batches_per_s
            lost_s = min(lost_s, max(summary.wall_s - loading_s, 0))
        speedup = summary.wall_s / (summary.wall_s - lost_s)
        saved = f"at most {duration(lost_s)} ({speedup:.2f}x the speed)"
        return f"Without that code, the run would save {saved}."
    saved = duration(metrics.lost_s(summary))
    return f"A perfect loader would save at most {saved} ({summary.max_speedup:.2f}x the speed)."


def rate(samples_per_s: float | None) -> str:
    if samples_per_s is None:
        return NOT_MEASURED
    return f"{samples_per_s:,.{0 if samples_per_s >= 100 else 1}f}"


def share(part: float | None, of: float = 1) -> str:
    return NOT_MEASURED if part is None or not of else f"{part / of:.0%}"


def settings(changes: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in changes.items())


def totals(summary: Summary) -> str:
    epochs = sum(epoch.count for epoch in summary.epochs)
    line = f"{count(epochs, 'epoch')}, {count(summary.steps, 'step')}"
    if summary.optimizer_steps and summary.optimizer_steps < _MOST_STEPS * summary.steps:
        line += f" ({count(summary.optimizer_steps, 'optimizer step')})"
    line += f", {duration(summary.wall_s)}"
    if summary.samples_per_s:
        line += f", {rate(summary.samples_per_s)} samples/s"
    line += f" on {printable(summary.device_name or summary.device)}"
    if summary.ranks:
        line += f", {len(summary.ranks)} of {summary.world_size} ranks"
    return line


def parts(summary: Summary) -> Iterator[Part]:
    for key, (label, colour) in PARTS.items():
        seconds = getattr(summary.breakdown_s, key)
        if key == "copy" and summary.device == "cpu" and not seconds:
            continue
        if key == "copy" and summary.copy_is_estimate:
            label += " (estimate)"
        yield Part(key, label, colour, seconds)


def stage_seconds(loader: LoaderSummary) -> dict[str, float]:
    """A mean batch's time in each of `palette.STAGES`. Pinning counts as transfer."""
    batch_s = loader.batch_s
    return {
        "sampler": batch_s.sampler,
        "items": batch_s.items,
        "collate": batch_s.collate,
        "handover": batch_s.handover + batch_s.pin,
    }


def details(summary: Summary) -> Iterator[tuple[str, str]]:
    """Lines on what the breakdown does not say, each with a short label."""
    if step := summary.step_breakdown_s:
        compute_s = summary.breakdown_s.compute or 0
        shares = (f"{part} {share(seconds, compute_s)}" for part, seconds in vars(step).items())
        yield "Compute", ", ".join(shares)
    if waits := summary.wait_percentiles_s:
        spread = ", ".join(
            f"{name} {duration(getattr(waits, name))}" for name in ("p50", "p90", "p99")
        )
        yield "Host wait", f"{duration(summary.host_wait_s)} in all; a step: {spread}"
    if loader := summary.loader:
        stages = stage_seconds(loader)
        stages["transfer"] = stages.pop("handover")
        costs = (f"{stage} {duration(seconds)}" for stage, seconds in stages.items() if seconds)
        yield "A batch", ", ".join(costs)
    if summary.headroom is not None:
        yield "Headroom", _headroom(summary.headroom, summary.world_size)
    if summary.tokens_per_s:
        padding = f"{share(summary.padding_share)} of the positions are padding"
        yield "Tokens", f"about {rate(summary.tokens_per_s)} tokens/s; {padding}"
    if slowest := _slowest_steps(summary):
        yield "Slowest", slowest
    if summary.offload is not None:
        yield from _offload_details(summary.offload, summary.offload_stall_s)
    if seconds := summary.transform_stall_s:
        yield "Transform", f"{duration(seconds)} of the data stall was a wait for your transform="
    if seconds := summary.wrapper_stall_s:
        yield "Wrapper", f"about {duration(seconds)} of the data stall was outside the loader"
    if total := summary.copy_total_s:
        yield (
            "Copies",
            f"{size(summary.copy_bytes)} in {duration(total)}: "
            f"{duration(summary.copy_hidden_s)} hidden, "
            f"{duration(summary.copy_exposed_s)} exposed",
        )
        if staging := summary.staging_s:
            yield "Staging", f"{duration(staging)} on the host, to pin batches and queue copies"
    if summary.gpu_busy is not None:
        yield "GPU", f"kernels ran for {summary.gpu_busy:.0%} of the compute time"
    if steps := summary.host_only_steps:
        yield (
            "Timing",
            f"the GPU kept level with the host, so the host's clock timed {count(steps, 'step')} "
            f"of {summary.steps:,}, with only a sample checked on the GPU",
        )
    if steps := summary.warmup_steps:
        yield "Warm-up", f"{duration(summary.warmup_s)} in {count(steps, 'step')} (other)"
    if seconds := summary.other_loaders_s:
        yield "Nested", f"{duration(seconds)} in other wrapped loaders (other)"
    if len(summary.epochs) > 1:
        yield "Between", f"{duration(summary.between_epochs_s)} between epochs (not counted)"
    for path in summary.paths:
        batches = count(path.batches, "batch", "batches")
        reason = f", because {path.reason}" if path.reason else ""
        yield "Prefetch", f"{batches} by the {path.path} path{reason}"
    for change in summary.config_changes[:_MAX_CONFIG_CHANGES]:
        yield "Changed", f"{settings(change.settings)} from step {change.step:,}"
    if later := summary.config_changes[_MAX_CONFIG_CHANGES:]:
        yield "Changed", f"{count(len(later), 'more time')}, last at step {later[-1].step:,}"


def _headroom(headroom: Headroom, world_size: int) -> str:
    samples = headroom.samples_a_batch
    unit = "samples/s" if samples else "batches/s"
    if world_size > 1:
        unit += " a rank"
    loader = rate(headroom.loader_batches_per_s * (samples or 1))
    step = rate(headroom.step_batches_per_s * (samples or 1))
    return (
        f"the loader's top rate is {loader} {unit}; the step could take {step}, which needs "
        f"{headroom.cores_needed:.1f} cores of {headroom.cores:.3g}"
    )


def saving(finding: Finding, findings: list[Finding]) -> str:
    """A sentence, or nothing. Fixes are numbered from 1, in the order of `findings`."""
    if not finding.saves_s:
        return ""
    saved = duration(finding.saves_s)
    numbers = [str(n) for n, other in enumerate(findings, 1) if other.id in finding.overlaps]
    if not numbers:
        return f"Saves about {saved}."
    return f"Alone it saves about {saved}; less after fix {' or '.join(numbers)}."


def _slowest_steps(summary: Summary) -> str:
    """Those that stand out from the mean, each with its largest part."""
    parts_s = summary.breakdown_s
    steady_s = (parts_s.data_stall or 0) + (parts_s.copy or 0) + (parts_s.compute or 0)
    mean_s = steady_s / max(summary.steps - summary.warmup_steps, 1)
    described = []
    for step in summary.slowest_steps[:_MAX_SLOWEST_STEPS]:
        if step.seconds > _OUTSTANDING * mean_s:
            _, part = max(
                (step.data_stall_s, "data stall"),
                (step.copy_s, "copy"),
                (step.compute_s, "compute"),
            )
            described.append(f"step {step.step:,} took {duration(step.seconds)} ({part})")
    return f"{', '.join(described)}; the mean is {duration(mean_s)}" if described else ""


def _offload_details(offload: OffloadSummary, stall_s: float | None) -> Iterator[tuple[str, str]]:
    yield "Offload", _offloaded(offload)
    for fallback in offload.fallbacks[:_MAX_FALLBACKS]:
        yield "Fallback", f"{count(fallback.samples, 'sample')}: {fallback.reason}"
    if rarer := offload.fallbacks[_MAX_FALLBACKS:]:
        samples = sum(fallback.samples for fallback in rarer)
        yield "Fallback", f"{count(samples, 'sample')}: {count(len(rarer), 'rarer reason')}"
    if offload.checked:
        checked = f"{count(offload.checked, 'sample')} compared with the CPU's"
        if offload.max_difference is not None:
            checked += f"; the worst is off by a mean of {offload.max_difference:.2f} in 255"
        yield "Checked", checked
    if stall_s:
        yield "Offload", f"{duration(stall_s)} of the data stall was a wait for offloaded work"


def _offloaded(offload: OffloadSummary) -> str:
    if not offload.samples:
        return "no sample has gone through it"
    recorded = f"{offload.recorded:,} of {count(offload.samples, 'sample')}"
    if not offload.recorded and not offload.fallbacks:
        return f"{recorded}: no Pillow image was seen to become a tensor"
    if not offload.is_on_device:
        return f"{recorded} could be offloaded, but the work was done on the CPU"
    return f"{recorded} wholly offloaded, and {offload.decoded_on_device:,} decoded on the GPU"
