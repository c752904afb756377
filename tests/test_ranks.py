"""Ranks in lockstep, one after another on a stopped clock."""

import json
import os
import socket
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from matplotlib.colors import to_hex
from torch.utils.data import DataLoader, IterableDataset

import loaderdiag
from loaderdiag.analysis import archive, ranks
from loaderdiag.analysis.schema import Summary
from loaderdiag.cli.main import main
from loaderdiag.record import capturing, folders
from loaderdiag.render.palette import KINDS
from loaderdiag.trace.plain import from_plain
from tests.helpers import slow_batches

STEPS = 40


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


class Dispatcher:
    """Like accelerate's: every rank opens the DataLoader, and only one reads it."""

    def __init__(self, batches, loads):
        self.loader = DataLoader(Stream(batches), batch_size=None)
        self.loads = loads

    def __iter__(self):
        own = iter(self.loader)
        yield from own if self.loads else self.loader.dataset.batches


@pytest.fixture
def job(clock, monkeypatch, tmp_path):
    def run(*waits_ms, name="job", step_ms=20, batch=None, loading_rank=None):
        """Each rank's wait for each batch. A step ends when the slowest rank's does."""
        by_rank = [waits * (STEPS // len(waits)) for waits in waits_ms]
        slowest = list(map(max, zip(*by_rank, strict=True)))
        monkeypatch.setenv("WORLD_SIZE", str(len(by_rank)))
        for rank, waits in enumerate(by_rank):
            monkeypatch.setenv("RANK", str(rank))
            monkeypatch.setattr(socket, "gethostname", f"node{rank}".__str__)
            clock.sleep(3_600_000)
            batches = slow_batches(clock, waits, batch)
            if loading_rank is not None:
                batches = Dispatcher(batches, loads=rank == loading_rank)
            loader = loaderdiag.wrap(batches, capture=tmp_path / name)
            for step, _ in enumerate(loader):
                clock.sleep(step_ms + slowest[step] - waits[step])
            capturing.close_all()
        return loaderdiag.load(tmp_path / name)

    return run


def test_a_slow_rank_is_named_and_the_others_wait_for_it(job):
    report = job([0], [0], [30])
    figures = report.to_dict()
    assert (figures["samples"], figures["samples_per_s"]) == (480, pytest.approx(240))
    assert [rank["verdict"] for rank in figures["ranks"]] == ["input"] * 3
    assert [rank["peer_wait_s"] for rank in figures["ranks"]] == pytest.approx([1.2, 1.2, 0])
    finding, cause = figures["findings"]
    assert cause["id"] == "slow-getitem"
    assert finding["evidence"].startswith("Rank 2 on node2 waits for data 60%")
    assert finding["saves_s"] == pytest.approx(1.2)
    pairs = zip(report._job.ranks, report._job.offsets_ns, strict=True)
    assert len({int(rank.breakdown.done[7]) + offset for rank, offset in pairs}) == 1


@pytest.mark.parametrize(
    ("waits", "verdict"),
    [(([0], [1]), "compute"), (([30], [30]), "input"), (([0, 30], [30, 0]), "input")],
)
def test_no_rank_is_blamed_if_none_stands_out(job, waits, verdict):
    figures = job(*waits).to_dict()
    assert figures["verdict"] == verdict
    causes = ["slow-getitem"] if verdict == "input" else []
    assert [finding["id"] for finding in figures["findings"]] == causes


def test_the_pictures_epoch_bar_does_not_count_a_wait_for_another_rank_as_compute(job):
    bars = job([40, 0], [0, 20])._figure(None).axes[0].patches
    seconds = {to_hex(bar.get_facecolor()).upper(): bar.get_width() for bar in bars}
    assert seconds[KINDS["compute"].colour] == pytest.approx(STEPS * 0.020)
    assert seconds[KINDS["peer_wait"].colour] == pytest.approx(STEPS / 2 * 0.020)


def test_the_rank_that_loads_for_the_others_gives_the_cause(job):
    figures = job([30], [60], loading_rank=0).to_dict()
    assert "are those of rank 0" in figures["notes"][-1]
    assert figures["loader"]["batch_s"]["items"] == pytest.approx(0.03)
    assert "rank-straggler" not in [finding["id"] for finding in figures["findings"]]


def test_a_missing_rank_leaves_only_the_verdict_that_needs_no_other(job, tmp_path):
    job([0], [30])
    waiting, slow = (loaderdiag.load(tmp_path / f"job/rank{rank}-run1.ldcap") for rank in (0, 1))
    figures = waiting.to_dict()
    assert (figures["verdict"], figures["max_speedup"]) == (None, None)
    assert [rank["verdict"] for rank in figures["ranks"]] == [None]
    assert str(waiting).startswith("No verdict: the step may be waiting")
    assert "--capture DIR" in figures["next_step"]
    assert slow.to_dict()["verdict"] == "input"


@pytest.fixture
def as_ranks(clock, monkeypatch, tmp_path):
    def run(program, folder=tmp_path):
        for rank in range(2):
            monkeypatch.setenv("WORLD_SIZE", "2")
            monkeypatch.setenv("RANK", str(rank))
            program(rank, partial(loaderdiag.wrap, capture=folder))
            capturing.close_all()
        return loaderdiag.load(folder).to_dict()

    return run


@pytest.mark.parametrize("is_thinned", [False, True])
def test_one_ranks_pause_between_epochs_is_not_the_others_compute(
    as_ranks, clock, tmp_path, monkeypatch, is_thinned
):
    for name in ("START", "RECENT", "CHUNK") if is_thinned else ():
        monkeypatch.setattr(archive, name, archive.Limits(10, 10, 10))

    def program(has_barrier, rank, wrap):
        loader = wrap(slow_batches(clock, [30 * rank] * STEPS))
        for epoch in range(5):
            for step, _ in enumerate(loader):
                waits_for_rank_0 = rank and epoch and not step and not has_barrier
                clock.sleep(50 - 30 * rank + 9000 * waits_for_rank_0)
            clock.sleep(9000 * (has_barrier or not rank))

    with_barrier = as_ranks(partial(program, True), tmp_path / "a")
    without = as_ranks(partial(program, False), tmp_path / "b")
    assert (without["samples_per_s"], without["lost_share"]) == pytest.approx((160, 0.6))
    assert "between-epochs" in [finding["id"] for finding in without["findings"]]
    assert bool(without["thinned_steps"]) == is_thinned
    for key in ("epochs",) if is_thinned else ("ranks", "epochs", "slowest_steps"):
        assert without[key] == with_barrier[key]


@pytest.mark.parametrize(("late_ms", "steps", "rate"), [(2000, STEPS, 80), (0, STEPS // 2, 160)])
def test_the_rate_when_a_rank_starts_late_or_its_file_lags(as_ranks, clock, late_ms, steps, rate):
    def program(rank, wrap):
        for step, _ in enumerate(wrap(slow_batches(clock, [0] * (steps if rank else STEPS)))):
            clock.sleep(50 + late_ms * (not rank and not step))

    assert as_ranks(program)["samples_per_s"] == pytest.approx(rate)


def test_loaders_of_one_name_are_paired_by_what_they_are(as_ranks, clock):
    def program(rank, wrap):
        for steps in (STEPS,) if rank else (5, STEPS):  # rank 0 alone evaluates first
            for _ in wrap(slow_batches(clock, [0] * steps), name="helper"):
                clock.sleep(50)

    figures = as_ranks(program)
    assert [rank["steps"] for rank in figures["ranks"]] == [STEPS, STEPS]
    assert [other["steps"] for other in figures["other_loaders"]] == [5]


@pytest.mark.parametrize("name", ["train", "test"])
def test_a_rank_stays_itself_after_it_has_left_the_group(as_ranks, monkeypatch, tmp_path, name):
    def program(rank, wrap):
        loader = wrap(range(STEPS), name="train")
        list(loader)
        monkeypatch.delenv("WORLD_SIZE")
        list(loader if name == "train" else wrap(range(3), name=name))

    as_ranks(program)
    figures = loaderdiag.load(tmp_path, loader=name).to_dict()
    assert (figures["world_size"], [rank["rank"] for rank in figures["ranks"]]) == (2, [0, 1])


def test_a_restarts_ranks_do_not_join_the_failed_attempt(monkeypatch, tmp_path):
    for name in "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT":
        monkeypatch.setenv(name, "2")
    for restarts, rank in (0, 0), (1, 1), (1, 0):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
        monkeypatch.setenv("RANK", str(rank))
        list(loaderdiag.wrap(range(1 + 8 * restarts), capture=tmp_path))
        capturing.close_all()
    assert [rank["steps"] for rank in loaderdiag.load(tmp_path).to_dict()["ranks"]] == [9, 9]


@pytest.mark.parametrize(("tests_launch", "steps"), [("same", 9), ("later", 20)])
def test_a_folder_stands_for_its_last_commands_training(monkeypatch, tmp_path, tests_launch, steps):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    monkeypatch.setattr(folders, "launch_id", "same")
    for _ in loaderdiag.wrap(range(9), capture=tmp_path):
        optimizer.step()
    capturing.close_all()
    monkeypatch.setattr(folders, "launch_id", tests_launch)
    list(loaderdiag.wrap(range(20), capture=tmp_path))
    capturing.close_all()
    assert loaderdiag.load(tmp_path).to_dict()["steps"] == steps


def test_a_straggler_is_not_sent_to_a_finding_about_wrong_data(job):
    job = job([0], [30])._job
    cause = job.focus.summary.findings[0]
    findings = [replace(cause, id="repeated-order"), cause]
    slowest = replace(job.focus, summary=replace(job.focus.summary, findings=findings))
    assert ranks.straggler(job.summary.ranks, slowest).fix == "Fix its slow-getitem, below."


def test_jobs_at_the_same_time_do_not_share_a_run(monkeypatch, tmp_path):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for port, rank in ((1, 0), (2, 1), (2, 0), (1, 1), (1, 1)):
        monkeypatch.setenv("MASTER_PORT", str(port))
        monkeypatch.setenv("RANK", str(rank))
        list(loaderdiag.wrap(range(port), capture=tmp_path))
        capturing.close_all()
    steps = {path.stem: loaderdiag.load(path).to_dict()["steps"] for path in tmp_path.iterdir()}
    assert steps == {
        **{"rank0-run1": 1, "rank1-run1": 1},
        **{"rank0-run2": 2, "rank1-run2": 2},
        "rank1-run3": 1,
    }


@pytest.fixture
def compare(tmp_path, capsys):
    def run(*arguments):
        code = main(["compare", *(str(tmp_path / name) for name in arguments[:2]), *arguments[2:]])
        return code, " ".join("".join(capsys.readouterr()).split())

    return run


def test_more_work_in_a_slower_step_is_faster(job, compare):
    job([0], name="a", step_ms=20)
    job([0], [0], [0], [0], name="b", step_ms=40)
    code, text = compare("a", "b", "--fail-if-slower", "0")
    assert (code, text.startswith("B is 100.0% faster than A")) == (0, True)
    assert "the number of ranks went from 1 to 4" in text


def test_the_gate_and_what_moved(job, compare, tmp_path):
    job([0], name="a").save(tmp_path / "a.json")
    job([5], name="b")
    code, text = compare("a.json", "b", "--fail-if-slower", "19")
    assert (code, text.startswith("B is 20.0% slower than A")) == (1, True)
    assert "data stall 0 s 1.22 s +1.22 s" in text
    assert "compute 5 s 5 s" in text
    assert compare("a.json", "b", "--fail-if-slower", "21%")[0] == compare("a", "b")[0] == 0


def test_compare_keeps_to_one_loader(clock, compare, tmp_path):
    for run, train_ms in (("a", 20), ("b", 10)):
        for name, step_ms in (("train", train_ms), ("val", 15)):
            batches = slow_batches(clock, [0] * STEPS)
            for _ in loaderdiag.wrap(batches, name=name, capture=tmp_path / run):
                clock.sleep(step_ms)
        capturing.close_all()
    code, text = compare("a", "b", "--fail-if-slower", "10")
    assert (code, text[:18], text.count("loader train")) == (0, "B is 100.0% faster", 2)
    assert compare("a", "b", "--loader", "val")[1].startswith("No clear difference")
    loaderdiag.load(tmp_path / "b").save(tmp_path / "b.json")
    code, text = compare("a", "b.json")
    assert (code, "it is about 'val', not 'train'" in text) == (2, True)


def test_a_rank_does_not_fill_the_gap_in_an_earlier_jobs_files(job, tmp_path):
    job([0], [0])
    (tmp_path / "job/rank0-run1.ldcap").unlink()
    os.utime(tmp_path / "job/rank1-run1.ldcap", (0, 0))
    assert job([0], [0]).to_dict()["missing_ranks"] == []
    assert not (tmp_path / "job/rank0-run1.ldcap").exists()


def test_a_difference_within_the_noise_is_called_that(job, compare):
    job([0] * 10 + [20] * 10, name="a")
    job([1] * 10 + [20] * 10, name="b")
    assert compare("a", "b")[1].startswith("No clear difference")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[1", "not a loaderdiag report"),
        ('{"schema": 2}', "Upgrade"),
        ('{"schema": 1, "samples_per_s": null}', "counted no samples"),
        ('{"schema": 1, "samples_per_s": 5}', "damaged"),
    ],
)
def test_a_bad_report_is_not_compared(compare, tmp_path, content, message):
    (tmp_path / "r.json").write_text(content)
    code, text = compare("r.json", "r.json")
    assert (code, message in text) == (2, True)


def with_keys_of(old, new):
    """`new` without the keys that later releases have added, at any depth."""
    if isinstance(old, dict):
        return {key: with_keys_of(value, new[key]) for key, value in old.items()}
    if isinstance(old, list):
        return [with_keys_of(*pair) for pair in zip(old, new, strict=True)]
    return new


def test_a_report_that_the_release_saved_opens_whole(compare):
    path = Path(__file__).with_name("fixtures") / "report-v1.json"
    saved = json.loads(path.read_text())
    assert saved["findings"] and saved["what_if"]  # noqa: PT018
    opened = from_plain(Summary, saved).to_dict()
    assert with_keys_of(saved, opened) == saved
    code, text = compare(path, path.parent / "h100" / "2-workers.ldcap")
    assert (code, text.startswith("No clear difference")) == (0, True)
