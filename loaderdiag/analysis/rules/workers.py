"""Causes in how many workers there are, and in what they are given."""

from itertools import combinations

import numpy as np

from loaderdiag.analysis.inside import Inside
from loaderdiag.analysis.rules.run import (
    CHANGES_RANDOMNESS,
    Finding,
    Rank,
    Run,
    ms,
    when_probed,
    when_stalled,
)
from loaderdiag.analysis.verdict import NOTABLE_LOSS

_MAX_WORKERS = 64
# What the main process spends to receive one storage, where that has not been measured.
_RECEIVE_S = 0.4e-3
# To fork, and later stop, one worker.
_FORK_S = 0.01
# A run this much longer than the best one is as good.
_NEARLY = 0.03
_SLOW_START_S = 1.0
_MIN_FINGERPRINTS = 6


def _period_with(workers: int, run: Run, inside: Inside) -> float:
    """The slowest of the loop, the workers and the cores sets the pace."""
    receive_s = (
        inside.receive_s if run.workers else _RECEIVE_S * inside.storages * (not run.setup.prefetch)
    )
    cpu_s = inside.making_s * inside.on_cpu
    main_cpu_s = inside.probed.main_cpu_ns / 1e9 / len(inside.batches)
    # Idle threads of the main process spin, but only a step's worth of that needs a core.
    step_cores = run.cores if run.setup.timing == "host" else 1
    step_cpu_s = min(max(main_cpu_s - (0 if run.workers else cpu_s), 0), run.step_s * step_cores)
    return max(
        run.step_s + inside.sampler_s + receive_s,
        inside.pin_s + receive_s,
        inside.making_s * (inside.on_cpu + inside.off_cpu) / workers,
        (cpu_s + step_cpu_s + receive_s) / run.cores,
    )


def _best_count(run: Run, inside: Inside) -> tuple[int, float]:
    """The fewest workers that get nearly all there is to get, and what they save."""
    epochs = len(run.books.epochs)
    with_a_core = int(run.cores) if run.cores >= 2 else 0
    most = _MAX_WORKERS if inside.off_cpu > 0.3 else with_a_core
    savings = {
        count: run.saving_at(_period_with(count, run, inside))
        - _FORK_S * (count - run.workers) * (1 if run.setup.persistent_workers else epochs)
        for count in range(run.workers + 1, most + 1)
    }
    best_s = max(savings.values(), default=0)
    enough_s = best_s - _NEARLY * (run.figures["wall_s"] - best_s)
    return next(((n, s) for n, s in savings.items() if s >= enough_s and s > 0), (run.workers, 0))


@when_stalled
def too_few_workers(run: Run, inside: Inside) -> Finding | None:
    count, saves_s = _best_count(run, inside)
    if not saves_s or not run.owes("items", "collate") or _idle(run, inside):
        return None
    shard = " The dataset must shard itself by worker." * inside.probed.loader.iterable
    return Finding(
        "too-few-workers",
        Rank.GENERAL,
        f"A batch takes {ms(inside.making_s)} to make, {inside.on_cpu:.0%} of it on a core, and a "
        f"step {ms(run.step_s)}. num_workers is {run.workers}, with {run.cores:g} cores.",
        f"DataLoader(..., num_workers={count}). {CHANGES_RANDOMNESS}{shard}",
        saves_s,
    )


@when_probed
def worker_startup(run: Run, inside: Inside) -> Finding | None:
    startups = [epoch["breakdown_s"]["startup"] for epoch in run.figures["epochs"]]
    if not run.workers or sum(startups) < NOTABLE_LOSS * run.figures["wall_s"]:
        return None
    pids = len(np.unique(inside.batches["pid"]))
    evidence = (
        f"Starting and stopping workers by {inside.probed.loader.start_method} takes "
        f"{ms(float(np.median(startups)))} an epoch; {pids} processes were started."
    )
    # Persistent workers still have to make each epoch's first batch.
    overheads = [max(startup_s - inside.making_s, 0) for startup_s in startups]
    if len(startups) > 1 and not run.setup.persistent_workers:
        fix = f"DataLoader(..., persistent_workers=True). {CHANGES_RANDOMNESS}"
        first = run.books.epochs[0]
        saves_s = sum(overheads[1:]) + (first.end_ns - first.closing_ns) / 1e9
        return Finding("worker-startup", Rank.CODE, evidence, fix, saves_s)
    if overheads[0] < _SLOW_START_S:
        return None
    fix = "Make the dataset and worker_init_fn lighter: hold paths or arrays, and open files late."
    return Finding("worker-startup", Rank.GENERAL, evidence, fix, overheads[0])


def _idle(run: Run, inside: Inside) -> list[int]:
    """Each worker's batch count, if some of an iterable dataset's workers have little to do."""
    if run.workers < 2 or not inside.probed.loader.iterable:
        return []
    counts = np.bincount(inside.batches["worker"], minlength=run.workers)
    return counts.tolist() if counts.max() >= 4 and counts.mean() < 0.7 * counts.max() else []


@when_stalled
def idle_workers(run: Run, inside: Inside) -> Finding | None:
    if not (counts := _idle(run, inside)):
        return None
    return Finding(
        "idle-workers",
        Rank.CONDITION,
        f"The {run.workers} workers made {counts} batches.",
        f"Split the data into at least {run.workers} shards of equal size. This changes the order.",
        run.saving_at(_period_with(run.workers, run, inside)),
    )


@when_probed
def duplicate_samples(run: Run, inside: Inside) -> Finding | None:
    for (a, first), (b, second) in combinations(sorted(inside.probed.fingerprints.items()), 2):
        count = min(len(first), len(second))
        # Few distinct values could agree by chance.
        if count >= _MIN_FINGERPRINTS and len(set(first)) >= _MIN_FINGERPRINTS:
            in_step = first[:count] == second[:count]
            all_distinct = len(set(first)) == len(first) and len(set(second)) == len(second)
            shared = count if in_step else len(set(first) & set(second)) * all_distinct
            if shared >= count / 2:
                return Finding(
                    "duplicate-samples",
                    Rank.WRONG_DATA,
                    f"The data is wrong: {shared} of the first {count} items of workers {a} and "
                    f"{b} are the same, so an epoch holds each up to {run.workers} times.",
                    "In __iter__: info = torch.utils.data.get_worker_info(); "
                    "itertools.islice(items, info.id, None, info.num_workers).",
                    None,
                )
    return None


def _busy_threads(run: Run, inside: Inside) -> int:
    """In each worker, if together they are more than the cores can take."""
    counts = [sample.busy_threads for sample in inside.probed.processes if sample.busy_threads]
    threads = int(np.median(counts)) if counts else 1
    return threads if threads > 1 and threads * run.workers > run.cores else 0


@when_stalled
def thread_oversubscription(run: Run, inside: Inside) -> Finding | None:
    threads = _busy_threads(run, inside)
    if not threads or not run.owes("items", "collate"):
        return None
    return Finding(
        "thread-oversubscription",
        Rank.CONDITION,
        f"Each of {run.workers} workers keeps {threads} threads busy, on {run.cores:g} cores.",
        "Set OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1, and call "
        "cv2.setNumThreads(0) or torch.set_num_threads(1) in worker_init_fn.",
        run.saving_without(1 - inside.on_cpu),
    )


@when_stalled
def cpu_starved(run: Run, inside: Inside) -> Finding | None:
    queued, around = inside.run_queue or 0, run.books.trace.surroundings
    if queued < 0.3 or not run.owes("items", "collate") or _busy_threads(run, inside):
        return None
    visible = run.setup.cores or 1
    in_workers = max((sample.cores for sample in inside.probed.processes), default=visible)
    limits = [f"the workers' CPU affinity allows {in_workers}"] * (in_workers < visible)
    if around.quota_cores and around.quota_cores < visible:
        held = f" and held it back for {ms((around.throttled_ns or 0) / 1e9)}"
        limits.append(f"a cgroup allows {around.quota_cores:g}{held * bool(around.throttled_ns)}")
    if around.ranks_on_node > 1:
        limits.append(f"{around.ranks_on_node} ranks share them")
    # The loader's own processes explain this much waiting, even on an otherwise idle machine.
    if not limits and queued > 0.1 + max(0, 1 - visible / (run.workers + 1)):
        limits.append("other programs are using them")
    saves_s = run.saving_without(queued)
    if in_workers < visible:  # set free, they still share the cores with the loop
        saves_s = min(saves_s, run.saving_at(_period_with(run.workers, run, inside)))
    return Finding(
        "cpu-starved",
        Rank.CONDITION if limits else Rank.GENERAL,
        f"{queued:.0%} of making a batch is spent waiting for a core. There are {visible} cores"
        + (
            f", but {'; '.join(limits)}." if limits else f" for {run.workers} workers and the loop."
        ),
        "Give the job more cores (taskset, --cpus-per-task, the container's CPU limit), or move "
        "work to the GPU. More workers will not help.",
        saves_s,
    )


RULES = [
    too_few_workers,
    worker_startup,
    idle_workers,
    duplicate_samples,
    thread_oversubscription,
    cpu_starved,
]
