"""The step's parts, and the lines of the loop that take time from training."""

import itertools
import sys
import threading
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.utils.checkpoint
from torch.utils.data import DataLoader

import loaderdiag
from loaderdiag.analysis import archive
from loaderdiag.analysis.prediction.predictor import Predictor
from loaderdiag.reading import load_last
from loaderdiag.record import capturing, recorder
from loaderdiag.record.loop_body import stacks
from loaderdiag.record.step_profile.sampler import Sampler
from loaderdiag.render import windows
from tests.helpers import Items, slow_batches, wait_for
from tests.simulated_training import Training

RUN_ENGINE = torch.autograd._engine_run_backward


@pytest.fixture(params=["cpu", "gpu"])
def training(request, clock):
    return Training(clock, request.getfixturevalue("sim") if request.param == "gpu" else None)


@pytest.fixture
def on_gpu(clock, sim):
    return Training(clock, sim)


def figures_of(body, steps=60, **options):
    loader = loaderdiag.wrap(range(steps), **options)
    for number in loader:
        body(number)
    assert torch.autograd._engine_run_backward is RUN_ENGINE
    return loader.report().to_dict()


def assert_loses(figures, source, share, finding="", within=0.02):
    assert figures["verdict"] == "loop"
    line = figures["loop_lines"][0]
    assert source in line["source"]
    assert line["seconds"] / figures["wall_s"] == pytest.approx(share, abs=within)
    assert figures["findings"][0]["id"] == "slow-loop-body"
    assert finding in figures["findings"][0]["evidence"]
    if parts := figures["step_breakdown_s"]:
        assert sum(parts.values()) == pytest.approx(figures["breakdown_s"]["compute"])


def assert_healthy(figures):
    assert (figures["verdict"], figures["findings"], figures["loop_lines"]) == ("compute", [], [])


def test_the_parts_of_a_plain_step(training):
    figures = figures_of(lambda _: training.step())
    assert_healthy(figures)
    expected = {"forward": 0.84, "backward": 1.56, "optimizer": 0.12, "loop": 0}
    assert figures["step_breakdown_s"] == pytest.approx(expected, abs=1e-6)


def test_a_checkpoint_every_tenth_step(training):
    def body(number):
        training.step()
        if number % 10 == 9:
            save_checkpoint()

    def save_checkpoint():
        if training.gpu:
            training.item()
        training.spend(300)

    figures = figures_of(body)
    assert_loses(figures, "spend(300)", 30 / 72, "Saving checkpoints")
    assert figures["step_breakdown_s"]["forward"] == pytest.approx(0.84, rel=0.02)


def checkpointing(training, steps=60):
    loader = loaderdiag.wrap(DataLoader(range(steps)))
    for number, _ in enumerate(loader):
        training.step()
        if number % 20 == 14:
            training.spend(2000)
    return loader.report()


def test_the_gain_from_a_quicker_loop_ends_where_the_loader_is_the_limit(clock, monkeypatch):
    monkeypatch.setattr(Predictor, "loader_period_s", lambda _: 0.1)
    report = checkpointing(Training(clock))
    figures = report.to_dict()
    assert figures["loop_lost_s"] == pytest.approx(6, rel=0.05)
    assert figures["findings"][0]["saves_s"] == pytest.approx(figures["wall_s"] - 6)
    assert "would save at most 2.52 s (1.42x the speed)" in str(report)


def test_the_timeline_of_a_loop_bound_run_opens_on_a_slow_step(clock):
    window = windows.typical(checkpointing(Training(clock))._job.focus)
    assert [step for step in window if step % 20 == 14]


def test_a_checkpoint_every_thousandth_step_survives_compaction(clock, monkeypatch, tmp_path):
    for name in ("START", "RECENT", "CHUNK"):
        monkeypatch.setattr(archive, name, archive.Limits(100, 50, 1000))
    monkeypatch.setattr(recorder, "_MAX_PENDING_STEPS", 100)
    training = Training(clock, forward=1, backward=2, optimizer=0, sample_ms=80)

    def body(number):
        training.step()
        if number % 1000 == 700:
            training.spend(1000)

    figures = figures_of(body, steps=2000, capture=tmp_path)
    assert figures["thinned_steps"] > 1000
    assert_loses(figures, "spend(1000)", 0.25, "in a few long steps")
    assert loaderdiag.load(tmp_path).to_dict()["loop_lines"] == figures["loop_lines"]


def test_preprocessing_before_the_forward_pass(training):
    def body(_):
        training.spend(28)
        training.step()
        if training.gpu:
            training.item()

    assert_loses(figures_of(body), "spend(28)", 0.4, within=0.03)


def test_waiting_for_the_gpu_is_no_loss(on_gpu):
    def body(_):
        loss = on_gpu.forward_pass()
        on_gpu.item()
        loss.backward()
        on_gpu.item()
        on_gpu.optimizer.step()
        on_gpu.item()

    assert_healthy(figures_of(body))


def test_a_hidden_wait_for_the_forward_pass_is_no_loss_once_samples_are_sparse(on_gpu):
    def body(number):
        on_gpu.sample_ms = 5 if number < 20 else 80
        loss = on_gpu.forward_pass()
        on_gpu.compare()
        loss.backward()
        on_gpu.optimizer.step()

    assert_healthy(figures_of(body, steps=300))


def test_waiting_for_a_frozen_backbone_is_no_loss(clock, sim):
    training = Training(clock, sim, forward=40, backward=2)

    def body(_):
        loss = training.forward_pass()
        training.item()
        loss.backward()

    assert_healthy(figures_of(body))


def test_waiting_for_the_loops_own_kernels_is_no_loss_if_nvml_sees_them(on_gpu):
    on_gpu.gpu.percent_busy = 99

    def body(_):
        on_gpu.step()
        on_gpu.gpu.kernel(20)
        on_gpu.item()

    figures = figures_of(body)
    assert_healthy(figures)
    assert figures["step_breakdown_s"]["loop"] == pytest.approx(1.2)


@pytest.mark.parametrize("place", range(3))
def test_host_work_behind_queued_kernels_is_no_loss(on_gpu, place):
    def body(_):
        on_gpu.spend(10 * (place == 0))
        loss = on_gpu.forward_pass()
        on_gpu.spend(10 * (place == 1))
        loss.backward()
        on_gpu.optimizer.step()
        on_gpu.spend(25 * (place == 2))

    assert_healthy(figures_of(body))


def test_only_what_outlasts_the_queued_kernels_is_lost(on_gpu):
    def body(_):
        on_gpu.step()
        on_gpu.spend(61.6)  # the host has been 8.4 ms at the step, and the GPU takes 42

    assert_loses(figures_of(body), "spend(61.6)", 28 / 70)


def test_zero_grad_leaves_the_gpu_without_work(on_gpu):
    def zero_grad():
        on_gpu.spend(2)

    def body(_):
        on_gpu.step()
        on_gpu.item()
        zero_grad()
        on_gpu.spend(44)

    assert_loses(figures_of(body), "spend(44)", 0.5)


def test_a_metric_between_forward_and_backward_inside_the_optimizer(on_gpu):
    def closure():
        loss = on_gpu.forward_pass()
        on_gpu.item()
        compute_metric()
        loss.backward()

    def compute_metric():
        on_gpu.spend(28)

    figures = figures_of(lambda _: on_gpu.optimizer.step(closure))
    assert_loses(figures, "spend(28)", 0.4, "Computing metrics", within=0.03)


def test_a_forward_pass_without_modules_is_no_loss(clock):
    training = Training(clock, forward=0)

    def body(_):
        training.spend(14)
        training.step()

    figures = figures_of(body)
    assert (figures["verdict"], figures["findings"]) == ("compute", [])
    assert figures["step_breakdown_s"]["forward"] == pytest.approx(0.84)


def test_without_a_backward_pass_only_a_rare_line_is_a_loss(clock):
    training = Training(clock)

    def body(number, logs):
        training.spend(100 if number % 20 == 9 else 10)
        if logs and number % 20 == 19:
            training.spend(290)

    assert_healthy(figures_of(lambda number: body(number, logs=False)))
    figures = figures_of(lambda number: body(number, logs=True))
    assert figures["step_breakdown_s"] is None
    assert_loses(figures, "spend(290)", 0.5, within=0.03)


def test_collecting_garbage_is_a_loss_without_a_backward_pass_too(clock):
    training = Training(clock)
    gc = SimpleNamespace(collect=partial(training.spend, 30))

    def body(_):
        training.spend(70)
        gc.collect()

    assert_loses(figures_of(body), "gc.collect()", 0.3, "Freeing memory", within=0.03)


def test_validation_inside_a_step_is_not_the_loops(training):
    validation = loaderdiag.wrap(range(10))

    def body(number):
        training.step()
        if number % 10 == 8:
            for _ in validation:
                training.spend(50)

    assert_healthy(figures_of(body))


def test_a_generator_around_the_loader_is_not_the_loops(clock):
    training = Training(clock)
    loader = loaderdiag.wrap(range(60))

    def prepared():
        for batch in loader:
            training.spend(20)
            yield batch

    for _ in prepared():
        training.step()
    figures = loader.report().to_dict()
    assert (figures["verdict"], figures["loop_lines"]) == ("input", [])
    assert figures["step_breakdown_s"]["backward"] == pytest.approx(1.56, rel=0.05)


def test_the_text_report(on_gpu):
    loader = loaderdiag.wrap(range(40))
    for _ in loader:
        on_gpu.step()
        on_gpu.item()
        on_gpu.spend(42)
    text = str(loader.report())
    assert "Loop-bound: the loop's own code holds up training 50% of the time." in text
    assert "forward 17%, backward 31%, optimizer 2%, loop 50%" in text
    assert "on_gpu.spend(42)" in text


def test_a_trainers_own_line_is_named_where_the_user_has_none():
    def call(file, function, line=1):
        return stacks.Call(f"/checkpoints/site-packages/{file}", function, line)

    outside = stacks.Call("/home/train.py", "<module>", 9)
    loop = stacks.Loop((outside, call("transformers/trainer.py", "_inner_training_loop", 1)))
    body = call("transformers/trainer.py", "_inner_training_loop", 2)
    saving = call("transformers/trainer.py", "_save_optimizer"), call("torch/serialization.py", "f")
    site = stacks.activity((outside, body, *saving), loop, True).site
    assert (site.topic, site.function) == ("checkpoint", "_save_optimizer")
    assert (
        stacks.activity((outside, body, call("numpy/a.py", "f")), loop, True).site.topic == "other"
    )


def test_the_norm_of_a_weight_is_no_forward_pass():
    line = stacks.Call("/home/train.py", "<module>", 9)
    norm = stacks.Call(torch.functional.__file__, "norm", 1)
    assert stacks.activity((line, norm), stacks.Loop(), True).site.topic == "other"


@pytest.mark.skipif(sys.platform != "linux", reason="needs each thread's CPU time")
def test_a_thread_that_runs_python_code_is_a_rival_and_one_that_waits_is_not():
    is_done = False
    done = threading.Event()

    def spin():
        while not is_done:
            pass

    threads = [threading.Thread(target=spin), threading.Thread(target=done.wait)]
    sampler = Sampler()
    batches = iter(loaderdiag.wrap(range(2)))
    next(batches)
    step = recorder.this_thread.steps.latest(1)[0]

    def rivals():
        sampler.sample(time.perf_counter_ns())
        return {sample.rival[-1].function for sample in step.stacks if sample.gil_share}

    for thread in threads:
        thread.start()
    try:
        wait_for(lambda: "spin" in rivals())
        assert "wait" not in rivals()
    finally:
        is_done = True
        done.set()


@pytest.mark.parametrize("form", ["variable", "inline", "unrelated"])
def test_itertools_cycle_is_named(clock, form):
    loader = loaderdiag.wrap(DataLoader(range(20)))
    batches = itertools.cycle(loader) if form == "variable" else iter(loader)
    colours = itertools.cycle("rgb")
    if form == "inline":
        for _ in itertools.islice(itertools.cycle(loader), 30):
            clock.sleep(10)
    else:
        for _ in range(21):
            next(batches, None), next(colours)
            clock.sleep(10)
    found = [finding["id"] for finding in loader.report().to_dict()["findings"]]
    assert found == ([] if form == "unrelated" else ["cycled-loader"])


def test_the_loader_beside_a_cycled_one_is_not_cycled(clock):
    small, large = (loaderdiag.wrap(DataLoader(range(length))) for length in (10, 20))
    for _ in zip(itertools.cycle(small), large):
        clock.sleep(10)
    found = [each.report().to_dict()["findings"] for each in (small, large)]
    assert [[finding["id"] for finding in each] for each in found] == [["cycled-loader"], []]


def test_a_backward_pass_inside_another_is_part_of_it(clock):
    training = Training(clock)
    x = torch.ones(1, requires_grad=True)

    def body(_):
        torch.utils.checkpoint.checkpoint(training.model, x, use_reentrant=True).backward()

    training.model.forward = lambda x: (training.spend(10), x * 2)[1]
    parts = figures_of(body)["step_breakdown_s"]
    assert (parts["forward"], parts["backward"]) == pytest.approx((0.6, 0.6))


def test_a_compiled_step_builds_the_same_graphs_and_weights(clock):
    def train(wrap):
        torch._dynamo.reset()
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
        graphs = []

        @torch.compile(backend=lambda graph, _: graphs.append(graph.code) or graph)
        def step(x):
            model(x).square().mean().backward()
            optimizer.step()

        loader = wrap(range(12))
        for number in loader:
            step(torch.ones(2 if number < 8 else 3, 4))  # it compiles anew in a watched step
            clock.sleep(30)
        return loader, graphs, model.weight.tolist()

    loader, *ours = train(loaderdiag.wrap)
    assert ours == list(train(iter)[1:])
    assert loader.report().to_dict()["step_breakdown_s"] is not None


def test_waits_for_validation_data_do_not_hide_a_checkpoint_in_the_same_step(clock):
    training = Training(clock)
    validation = loaderdiag.wrap(DataLoader(Items(4, lambda index: training.spend(300) or index)))

    def body(number):
        training.step()
        if number % 10 == 9:
            list(validation)
            training.spend(420)

    figures = figures_of(body)
    assert figures["loop_lines"][0]["seconds"] == pytest.approx(6 * 0.42, rel=0.1)


def test_the_end_of_a_run_is_not_charged_with_earlier_checkpoints(clock, tmp_path):
    training = Training(clock)
    loader = loaderdiag.wrap(range(300), capture=tmp_path)
    for number in loader:
        training.step()
        if number % 10 == 9 and number < 100:
            training.spend(600)
        if number % 20 == 0:
            loader._recorder.archive_finished(in_full=True)
    capturing.close_all()
    assert loaderdiag.load(tmp_path).to_dict()["verdict"] == "loop"
    assert_healthy(load_last(tmp_path, 4).to_dict())


def test_the_report_on_ranks_is_of_the_one_that_saves_checkpoints(clock, monkeypatch, tmp_path):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in (0, 1):
        monkeypatch.setenv("RANK", str(rank))
        training = Training(clock)
        loader = loaderdiag.wrap(slow_batches(clock, [rank] * 60), capture=tmp_path)
        for number, _ in enumerate(loader):
            training.step()
            if rank == 0 and number % 10 == 9:
                training.spend(300)
        capturing.close_all()
    assert_loses(loaderdiag.load(tmp_path).to_dict(), "spend(300)", 30 / 72)
