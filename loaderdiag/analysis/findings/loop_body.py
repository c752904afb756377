"""Causes in the body of the training loop."""

from collections import defaultdict

from loaderdiag.analysis import loop_body
from loaderdiag.analysis.findings.rule import Cause, Priority, Run
from loaderdiag.analysis.mechanism import locate
from loaderdiag.analysis.verdict import NOTABLE_LOSS
from loaderdiag.trace.loop_body import BodySite
from loaderdiag.trace.probed import CallSite

# For each topic of a line: what to call it, and the advice.
_ADVICE = {
    "checkpoint": (
        "Saving checkpoints",
        "Save less often (save_steps in Trainer, every_n_train_steps in Lightning), or in the "
        "background with torch.distributed.checkpoint.async_save.",
    ),
    "logging": (
        "Logging",
        "Log less often, or hand the values to a background thread that sends them.",
    ),
    "metrics": (
        "Computing metrics",
        "Keep the detached outputs or running sums, and compute the metric every so many steps "
        "or once an epoch.",
    ),
    "sync": (
        "Reading values from the GPU",
        "Each .item() or .cpu() waits for the GPU and leaves it without work. Join the values with "
        "torch.stack and read them in one call, and only every so many steps.",
    ),
    "gc": (
        "Freeing memory by hand",
        "Take gc.collect() and empty_cache() out of the step, or call them once an epoch.",
    ),
    "preprocessing": (
        "Preprocessing in the loop",
        "Move it into the dataset or collate_fn, where workers run it during the previous step.",
    ),
    "other": (
        "Code besides forward, backward and the optimizer",
        "If it prepares the batch, move it into the dataset or collate_fn, for workers to run. "
        "If it logs or saves, do that less often or in the background.",
    ),
    "gil": (
        "Another thread that holds the GIL",
        "Python threads take turns, so that work does not overlap the step. Move it into a "
        "process: for loading, use the DataLoader's num_workers in place of the thread.",
    ),
}


def slow_loop_body(run: Run) -> Cause | None:
    times = loop_body.body_times(run.breakdown.trace, run.totals.compute)
    wall_s = run.metrics.wall_s
    if not times.lost_s or times.total_lost_s < NOTABLE_LOSS * wall_s:
        return None
    by_topic: defaultdict[str, dict[BodySite, float]] = defaultdict(dict)
    for site, seconds in times.lost_s.items():
        by_topic[site.topic][site] = seconds
    topic = max(by_topic, key=lambda topic: sum(by_topic[topic].values()))
    lost_s = sum(by_topic[topic].values())
    site, line_s = next(iter(loop_body.by_line(by_topic[topic]).items()))
    subject, fix = _ADVICE.get(topic, _ADVICE["other"])
    effect = "keeps the GPU idle for" if run.setup.timing == "events" else "takes"
    evidence = f"{subject} {effect} {lost_s / wall_s:.0%} of the time"
    if times.in_long_steps_s > times.total_lost_s / 2:
        evidence += ", in a few long steps"
    if f"{line_s / wall_s:.0%}" != f"{lost_s / wall_s:.0%}":
        evidence += f". The most, {line_s / wall_s:.0%}, is"
    else:
        evidence += ","
    priority = Priority.CODE if run.metrics.verdict == "loop" else Priority.GENERAL
    return Cause(
        id="gil-contention" if topic == "gil" else "slow-loop-body",
        priority=Priority.CONDITION if topic == "gil" else priority,
        evidence=f"{evidence} {_locate(site)}",
        fix=fix,
        saves_s=min(lost_s, _until_the_loader_is_the_limit_s(run)),
        replaces=("gc-pauses",) if topic == "gc" else (),
    )


def _until_the_loader_is_the_limit_s(run: Run) -> float:
    loading_s = run.totals.steps * run.model.loader_period_s() if run.model_fits else 0
    return max(run.metrics.wall_s - loading_s, 0)


def cycled_loader(run: Run) -> Cause | None:
    body = run.breakdown.trace.loop_body
    if body is None or body.cycle is None:
        return None
    return Cause(
        id="cycled-loader",
        priority=Priority.CONDITION,
        evidence="itertools.cycle keeps every batch in memory, and repeats the first epoch with no "
        "new shuffling or augmentation. Only that epoch is measured. It is read "
        f"{_locate(body.cycle)}",
        fix="Start the loader anew for each pass:",
        code="batches = itertools.chain.from_iterable(itertools.repeat(loader))",
        saves_s=None,
        replaces=("memory-growth",),
    )


def _locate(site: BodySite) -> str:
    return locate(
        CallSite("loop", site.file, site.line, site.function, site.source, site.library_call)
    )


RULES = [slow_loop_body, cycled_loader]
