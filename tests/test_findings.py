"""Each rule on a made-up trace, where every figure is exact. scripts/gallery has real workloads."""

import dataclasses

import pytest

from loaderdiag import Report
from loaderdiag.analysis.advice import next_step
from loaderdiag.analysis.job import job_of
from loaderdiag.trace.model import Epoch, Setup, Step, Trace, Utilization
from loaderdiag.trace.probed import (
    Batch,
    CallSite,
    Field,
    LoaderFacts,
    LoopUsage,
    Probed,
    ProcessSample,
    SystemStats,
    Usage,
)
from loaderdiag.trace.tables import table

MS = 1_000_000
STEPS = 21
PLAIN = LoaderFacts(False, False, False, None, "RandomSampler", "fork", 2, False, True)
LINE = CallSite("items", "/home/data.py", 12, "Rows.__getitem__", "row = load(i)", "json.loads")


@dataclasses.dataclass
class Loop:
    """The loop waits for each batch's whole way. Times are milliseconds a batch."""

    step: float = 10
    sampler: float = 0
    items: float = 0
    collate: float = 0
    handover: float = 0
    copy: float = 0
    startup: float = 0
    cold_items: float = 0
    epochs: int = 1
    workers: int = 0
    cores: int = 8
    size: int = 8
    on_cpu: float = 1
    queued: float = 0
    read_bytes: int = 0
    other_threads_ns: int | None = None
    gpu_percent: int | None = None
    slow_steps: dict = dataclasses.field(default_factory=dict)
    slow_items: dict = dataclasses.field(default_factory=dict)
    # A slow item is made during the previous batch's hand-over, which has to wait for it.
    holds_the_gil: bool = False
    # Whether the hand-over's time is in the worker's sending, and not in the loop's receiving.
    sends_late: bool = False
    shapes: dict = dataclasses.field(default_factory=dict)
    loader: dict = dataclasses.field(default_factory=dict)
    probed: dict = dataclasses.field(default_factory=dict)
    around: dict = dataclasses.field(default_factory=dict)

    def findings(self):
        return self.figures()["findings"]

    def figures(self):
        figures = Report(job_of([self.trace()])).to_dict()
        assert all((f["saves_s"] or 0) <= figures["wall_s"] for f in figures["findings"])
        return figures

    def trace(self):
        self._now, epochs, steps, batches = 0, [], [], []
        for epoch in range(self.epochs):
            start, ready = self._pass(0), self._pass(self.startup)
            for index in range(STEPS):
                batches.append(batch := self._batch(index, cold=not epoch))
                give = self._pass(self.copy)
                done = self._pass(self.step + self.slow_steps.get(index, 0))
                copying = give - batch.got_ns
                steps.append(
                    Step(epoch, not index, *(batch.ask_ns, give, done) * 2, self.size)._replace(
                        staging_ns=copying,
                        copy_start_ns=batch.got_ns,
                        copy_end_ns=give,
                        copy_ns=copying,
                        shapes=self.shapes.get(index, 0),
                    )
                )
            epochs.append(Epoch(epoch, start, ready, self._now, self._now, True))
        on_gpu = self.gpu_percent is not None
        setup = Setup(
            timing="events" if on_gpu else "host",
            moves_batches=on_gpu,
            num_workers=self.workers,
            cores=self.cores,
        )
        probed = Probed(
            dataclasses.replace(PLAIN, **self.loader),
            table(Batch, batches),
            [Usage(MS, round(self.queued * MS), self.read_bytes, self.other_threads_ns)],
            **self.probed,
        )
        readings = [Utilization(step.done_ns, self.gpu_percent) for step in steps] if on_gpu else []
        return Trace(
            setup,
            epochs,
            table(Step, steps),
            utilization=table(Utilization, readings),
            probed=probed,
            surroundings=SystemStats(**self.around),
        )

    def _pass(self, ms):
        self._now += round(ms * MS)
        return self._now

    def _batch(self, index, cold):
        ask, start = self._pass(0), self._pass(self.sampler)
        slow = self.slow_items.get(index, 0)
        early = slow * self.holds_the_gil
        start -= early * MS
        loaded = self._pass(self.items + slow - early + cold * self.cold_items)
        collated = self._pass(self.collate)
        got = self._pass(self.handover + self.slow_items.get(index + 1, 0) * self.holds_the_gil)
        sent = got if self.sends_late else collated
        travel = (collated, sent, sent, got) if self.workers else (0,) * 4
        return Batch(
            *(0 if self.workers else -1, 1, index, self.size, start, loaded, loaded, collated),
            *(round((collated - start) * self.on_cpu), 100 + index, round(slow * MS)),
            *(*travel, 0, 0, ask, got, self.sampler * MS),
        )


def fields(count, nbytes, storage=None, dtype="uint8", pinned=None):
    made = [
        Field(f"batch[{i}]", dtype, (8, 9), nbytes, storage or nbytes, pinned) for i in range(count)
    ]
    return {"fields": made}


def samples(worker=0, cores=8, threads=1, growth_mb=0):
    return [
        ProcessSample(worker, 1, i * 10**9, i * growth_mb * 10**6, None, 9, threads, cores)
        for i in range(8)
    ]


PLANTED = {
    "too-few-workers": (Loop(items=40), "num_workers=4"),
    "workers-hurt": (Loop(workers=1, step=1, items=0.1, handover=2), "num_workers=0"),
    "worker-startup": (Loop(workers=2, startup=500, epochs=3), "persistent_workers=True"),
    "slow-transform": (
        Loop(items=40, probed={"profile_ns": {LINE._replace(transform="Blur"): 3, LINE: 1}}),
        "Blur takes 75%",
    ),
    "slow-getitem": (
        Loop(items=40, probed={"profile_ns": {LINE: 1}}),
        "data.py:12 in Rows.__getitem__, in json.loads: row = load(i)",
    ),
    "slow-collate": (Loop(items=10, collate=30, loader={"collate_name": "pad"}), "pad takes 30 ms"),
    "slow-sampler": (Loop(sampler=20, items=1), "RandomSampler takes 20 ms"),
    "straggler-samples": (Loop(items=1, slow_items={5: 90, 9: 200}), "indices: [109, 105]"),
    "per-sample-overhead": (Loop(items=10, collate=5, size=2000), "__getitems__"),
    "idle-workers": (
        Loop(workers=3, items=30, on_cpu=0, loader={"iterable": True}),
        "[21, 0, 0] batches",
    ),
    "duplicate-samples": (
        Loop(workers=2, items=40, probed={"fingerprints": dict.fromkeys((0, 1), tuple(range(9)))}),
        "data is wrong",
    ),
    "storage-bound": (Loop(items=40, on_cpu=0.1, read_bytes=10**6), "90% of loading"),
    "cpu-starved": (
        Loop(workers=1, items=40, on_cpu=0.25, queued=0.75, probed={"processes": samples(cores=1)}),
        "affinity allows 1",
    ),
    "thread-oversubscription": (
        Loop(workers=2, items=40, on_cpu=0.3, probed={"processes": samples(threads=8)}),
        "8 threads",
    ),
    "many-small-tensors": (Loop(workers=2, handover=20, probed=fields(50, 99)), "50 storages"),
    "oversized-storage": (
        Loop(workers=2, items=1, handover=20, probed=fields(1, 99, 10**8)),
        ".clone() on batch[0]",
    ),
    "handover-bound": (Loop(workers=2, handover=40, probed=fields(1, 10**7)), "prefetch=True"),
    "exposed-copy": (Loop(gpu_percent=99, copy=5), "prefetch=True"),
    "unpinned-batch": (
        Loop(
            gpu_percent=99,
            workers=2,
            copy=5,
            loader={"pin_memory": True},
            probed=fields(1, 10**7, pinned=False),
        ),
        "despite pin_memory=True",
    ),
    "wide-dtype": (
        Loop(gpu_percent=99, copy=5, probed=fields(1, 10**7, dtype="float64")),
        "as float32",
    ),
    "shm-exhaustion": (
        Loop(workers=4, probed={**fields(1, 10**7), "shm_free_bytes": 64 * 10**6}),
        "80 MB of /dev/shm",
    ),
    "memory-growth": (Loop(around={"main": samples(-1, growth_mb=50)}), "300 MB in 6.0 s"),
    "gc-pauses": (
        Loop(
            slow_steps={6: 50, 7: 50, 8: 50},
            around={"gc_pauses": [(at * MS, 50 * MS) for at in (61, 121, 181)]},
        ),
        "gc.freeze()",
    ),
    "sync-exposes-wait": (Loop(gpu_percent=88, step=90, items=12), ".item()"),
    "launch-bound": (Loop(gpu_percent=15, step=50), "15%"),
    "shape-churn": (
        Loop(
            shapes={i: 1 + min(i, 9) for i in range(STEPS)}, slow_steps=dict.fromkeys(range(10), 90)
        ),
        "10 of 21 steps",
    ),
    "debug-mode": (Loop(around={"debug_modes": ["CUDA_LAUNCH_BLOCKING=1"]}), "LAUNCH_BLOCKING"),
}


@pytest.mark.parametrize("cause", PLANTED)
def test_the_planted_cause_comes_first_with_its_evidence(cause):
    loop, words = PLANTED[cause]
    first = loop.findings()[0]
    assert first["id"] == cause
    assert words in f"{first['evidence']} {first['fix']}"


@pytest.mark.parametrize("seconds", [0.04, 4, 40, 4000])
def test_a_stall_of_any_length_is_charged_to_its_stages(seconds):
    ms = round(seconds * 1000)
    loop = Loop(sampler=ms // 10, items=ms, collate=ms // 5, probed={"profile_ns": {LINE: 1}})
    figures = loop.figures()
    shares = {"sampler": 0.1, "items": 1, "collate": 0.2, "handover": 0}
    expected = {stage: (STEPS - 1) * seconds * share for stage, share in shares.items()}
    assert figures["loader"]["stall_s"] == pytest.approx(expected, abs=1e-6)
    assert figures["findings"][0]["id"] == "slow-getitem"


def test_the_specific_cause_comes_before_more_workers_although_it_saves_less():
    specific, general = PLANTED["slow-transform"][0].findings()
    assert (specific["id"], general["id"]) == ("slow-transform", "too-few-workers")
    assert specific["saves_s"] == pytest.approx(21 * 0.030)
    assert general["saves_s"] == pytest.approx(20 * 0.040 - 4 * 0.015, rel=0.01)  # 4 forks


@pytest.mark.parametrize(
    ("cause", "wait"),
    [
        ("handover-bound", Loop(workers=2, handover=12, probed=fields(1, 10**7))),
        ("many-small-tensors", Loop(workers=2, handover=12, probed=fields(50, 10**5))),
        ("slow-sampler", Loop(workers=2, sampler=12, probed=fields(1, 10**7))),
        ("worker-startup", Loop(workers=2, startup=500, epochs=3, probed=fields(1, 10**7))),
    ],
)
@pytest.mark.parametrize(("times_the_wait", "verdict"), [(0.5, "input"), (2, "copy")])
def test_the_first_finding_explains_the_verdict(cause, wait, times_the_wait, verdict):
    copy = times_the_wait * (wait.handover + wait.sampler + wait.startup / STEPS)
    figures = dataclasses.replace(wait, gpu_percent=99, copy=copy).figures()
    found = [finding["id"] for finding in figures["findings"]]
    assert figures["verdict"] == verdict
    assert found[0] == {"input": cause, "copy": "unpinned-batch"}[verdict]
    assert cause in found


@pytest.mark.parametrize(
    "loop",
    [
        Loop(step=100, items=5, probed={"profile_ns": {LINE: 1}}),
        Loop(items=40, cores=1),
        Loop(items=40, around={"quota_cores": 1}),
        Loop(items=40, around={"ranks_on_node": 8}),
        Loop(workers=2, probed={"fingerprints": {0: [1, 2] * 9, 1: [1, 2] * 9}}),
        Loop(workers=2, probed={"fingerprints": {0: [*range(9)], 1: [*range(9, 18)]}}),
        Loop(
            around={
                "main": [s._replace(anonymous_bytes=10**9 * (s.at_ns > 3e9)) for s in samples()]
            }
        ),
        Loop(shapes={i: 1 + min(i, 9) for i in range(STEPS)}),
    ],
)
def test_nothing_is_said_when_nothing_would_help(loop):
    assert loop.findings() == []


def test_spinning_threads_beside_a_gpu_do_not_lower_the_worker_count():
    loop = Loop(
        gpu_percent=99, cores=16, step=25, items=300, probed={"loop": LoopUsage(20, 10**11)}
    )
    assert "num_workers=12" in loop.findings()[0]["fix"]


def test_every_finding_has_an_entry_in_the_manual(request):
    manual = (request.config.rootpath / "docs" / "findings.md").read_text()
    assert [cause for cause in PLANTED if f"`{cause}`" not in manual] == []


@pytest.mark.parametrize(
    ("pool_ns", "cores", "wants_workers"), [(MS, 2, False), (MS, 16, True), (MS // 50, 2, True)]
)
def test_waiting_for_a_pool_that_computes_is_time_on_a_core(pool_ns, cores, wants_workers):
    pool = {"processes": [ProcessSample(0, 1, 0, 0, None, None, busy_threads=9, cores=cores)]}
    loop = Loop(items=200, on_cpu=0.02, workers=2, cores=cores, probed=pool)
    found = [f["id"] for f in dataclasses.replace(loop, other_threads_ns=pool_ns).findings()]
    assert ("too-few-workers" in found) == wants_workers
    assert "thread-oversubscription" not in found


@pytest.mark.parametrize("items", [12, 20, 45, 85])
@pytest.mark.parametrize("kernels", [0.95, 0.3])
def test_a_sync_is_named_however_much_it_exposes_but_only_under_a_busy_gpu(items, kernels):
    loop = Loop(gpu_percent=round(100 * kernels * 90 / (90 + items)), step=90, items=items)
    assert ("sync-exposes-wait" in [f["id"] for f in loop.findings()]) == (kernels > 0.5)


@pytest.mark.parametrize(("cold", "epochs", "says"), [(90, 3, True), (5, 3, False), (90, 1, False)])
def test_storage_that_is_slow_only_at_first_is_told_apart(cold, epochs, says):
    loop = Loop(items=20, cold_items=cold, epochs=epochs, on_cpu=0.1, read_bytes=10**6)
    first = loop.findings()[0]
    assert first["id"] == "storage-bound"
    assert ("110 ms in the first epoch and 20 ms later" in first["evidence"]) == says
    assert ("first epoch" in first["evidence"]) == says


def test_a_hand_over_that_waits_for_a_slow_item_is_charged_to_the_item():
    slow_items = {5: 200, 12: 200}
    loop = Loop(workers=1, items=1, slow_items=slow_items, holds_the_gil=True, sends_late=True)
    figures = loop.figures()
    assert figures["findings"][0]["id"] == "straggler-samples"
    # With an instant hand-over, the queue would hide two steps of each.
    assert figures["loader"]["stall_s"]["items"] == pytest.approx(2 * (0.201 - 0.020), rel=0.01)


def test_receiving_from_a_worker_that_has_paused_is_no_transfer():
    loop = Loop(workers=1, items=1, slow_items={5: 200, 12: 200}, holds_the_gil=True)
    stall_s = loop.figures()["loader"]["stall_s"]
    assert (stall_s["items"], stall_s["handover"]) == pytest.approx((0.4, 0.02), abs=1e-3)


def test_a_worker_that_never_gives_up_its_gil_does_not_make_receiving_costly():
    every_item = dict.fromkeys(range(1, STEPS), 50)
    loop = Loop(workers=1, step=0, slow_items=every_item, holds_the_gil=True)
    job = job_of([dataclasses.replace(loop, probed=fields(1, 100)).trace()])
    assert job.summary.loader.batch_s.handover > 0.04
    assert job.focus.predictor.costs.receive_s == pytest.approx(0.002, abs=0.002)


def test_time_that_the_model_cannot_explain_is_no_gain():
    report = Report(job_of([Loop(workers=4, step=100, items=20, epochs=2).trace()]))
    figures = report.to_dict()
    assert figures["lost_share"] == pytest.approx(1 / 6, abs=0.01)  # which four workers would hide
    assert report.predict(prefetch_factor=4).wall_s == pytest.approx(figures["wall_s"], rel=0.01)


@pytest.mark.parametrize(("cores", "words"), [(8, "what-if"), (1, "cheaper")])
def test_the_next_step_points_to_a_setting_only_if_one_would_help(cores, words):
    summary = job_of([Loop(items=40, cores=cores).trace()]).summary
    assert words in next_step(summary, Setup(), bool(summary.what_if))


@pytest.mark.parametrize(
    ("workers", "has_init", "is_said"), [(0, True, True), (0, False, False), (1, True, False)]
)
def test_advice_to_add_workers_says_if_worker_init_fn_was_never_timed(workers, has_init, is_said):
    found = Loop(items=40, workers=workers, loader={"has_worker_init_fn": has_init}).findings()
    (fix,) = [finding["fix"] for finding in found if finding["id"] == "too-few-workers"]
    assert ("worker_init_fn has not run" in fix) == is_said


@pytest.mark.parametrize("is_complete", [True, False])
def test_the_wait_for_workers_after_a_break_is_no_slow_start(is_complete):
    trace = Loop(workers=2).trace()
    (epoch,) = trace.epochs
    trace.epochs[0] = epoch._replace(end_ns=epoch.end_ns + 2000 * MS, complete=is_complete)
    found = [finding.id for finding in job_of([trace]).summary.findings]
    assert ("worker-startup" in found) == is_complete


@pytest.mark.parametrize("is_stream", [False, True])
def test_run_set_is_offered_only_where_it_would_change_the_workers(is_stream):
    trace = Loop(items=40, loader={"iterable": is_stream}).trace()
    trace = dataclasses.replace(trace, setup=dataclasses.replace(trace.setup, found_by_run=True))
    (code,) = [f.code for f in job_of([trace]).summary.findings if f.id == "too-few-workers"]
    assert ("--set num_workers" in code) != is_stream


def test_a_line_that_calls_a_module_is_named_by_what_the_module_calls():
    wrapper = "torch.nn.modules.module.Module._wrapped_call_impl"
    site = LINE._replace(library_call=wrapper, inner_calls=("torchaudio.Resample.forward",))
    rows = Loop(items=40, probed={"profile_ns": {site: 1}}).figures()["loader"]["pipeline"]
    assert rows[0]["name"] == "torchaudio.Resample.forward (data.py:12)"


@pytest.mark.parametrize(("pause_ms", "stage"), [(10, "items"), (80, None)])
def test_a_stall_that_is_mostly_a_collection_is_blamed_on_no_batch(pause_ms, stage):
    loop = Loop(items=1, slow_items={5: 90}, around={"gc_pauses": [(57 * MS, pause_ms * MS)]})
    worst = loop.figures()["worst_stalls"][0]
    assert (worst["step"], worst["stage"]) == (5, stage)


def test_a_stall_outside_the_loader_is_blamed_on_no_batch():
    """As when autotuning starts workers."""
    trace = Loop(items=1, slow_items={5: 90}).trace()
    for column in ("ask_ns", "start_ns"):
        trace.probed.batches[column][5] += 80 * MS
    worst = Report(job_of([trace])).to_dict()["worst_stalls"][0]
    assert (worst["step"], worst["stage"], worst["slowest_index"]) == (5, None, None)


@pytest.mark.parametrize(("step_ms", "is_said"), [(0.1, True), (10, False)])
def test_collections_may_be_our_own_doing_only_with_very_short_steps(step_ms, is_said):
    pauses = [(round((6.5 * step_ms + n * (50 + step_ms)) * MS), 50 * MS) for n in range(3)]
    loop = Loop(step=step_ms, slow_steps={6: 50, 7: 50, 8: 50}, around={"gc_pauses": pauses})
    (finding,) = loop.findings()
    assert (finding["id"], "own records" in finding["evidence"]) == ("gc-pauses", is_said)
