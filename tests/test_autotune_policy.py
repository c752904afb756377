"""Autotuning's decisions, on a simulated machine with shapes like the benchmark's workloads."""

import statistics
from dataclasses import replace
from functools import cache

import pytest

from loaderdiag.feed.autotune.meter import Measurement
from loaderdiag.feed.autotune.policy import Policy
from loaderdiag.feed.autotune.proposals import proposals
from loaderdiag.feed.autotune.settings import Limits, Settings
from tests.autotune_simulation import Job, Training, best_of_grid

SHAPES = {
    "JPEG": Job(step=8, cpu=40, send=4, receive=1, epoch_steps=40),
    "in-RAM": Job(step=8, cpu=3, send=8, receive=2, epoch_steps=60),
    "I/O-bound": Job(step=4, cpu=0.5, io=36, epoch_steps=70),
    "many fields": Job(step=8, cpu=2, send=10, receive=12, epoch_steps=80),
    "heavy start-up": Job(step=4, cpu=13, boot=400, epoch_steps=80),
    "compute-bound": Job(step=45, cpu=2, send=3, receive=0.5, epoch_steps=40),
}
JOBS = {
    **{f"{name}, short epochs": job for name, job in SHAPES.items()},
    **{f"{name}, one epoch": replace(job, epoch_steps=10**6) for name, job in SHAPES.items()},
}
JPEG = JOBS["JPEG, one epoch"]
# Each shape runs by default with one kind of epoch.
MARKS = ([(), pytest.mark.slow] * 3) + ([pytest.mark.slow, ()] * 3)
each_job = pytest.mark.parametrize(
    "job", [pytest.param(JOBS[n], id=n, marks=m) for n, m in zip(JOBS, MARKS, strict=True)]
)
best_of = cache(best_of_grid)


@each_job
@pytest.mark.parametrize("times_too_many", [0, 4])
def test_it_reaches_95_percent_of_the_best_within_20_s(job, times_too_many):
    best, best_speed = best_of(job)
    training = Training(job, Settings(times_too_many * max(best.num_workers, 1)), seconds=25)
    assert training.speed(from_s=20) >= 0.95 * best_speed
    assert training.policy.kept.num_workers <= 2 * max(best.num_workers, 1)


@each_job
def test_from_the_best_settings_it_costs_at_most_2_percent(job):
    best, _ = best_of(job)
    untuned = Training(job, best, seconds=20, tunes=False)
    assert Training(job, best, seconds=60).speed() >= 0.98 * untuned.speed()


@each_job
def test_it_is_back_within_10_percent_20_s_after_loading_turns_three_times_slower(job):
    training = Training(job, best_of(job)[0], seconds=30, later=(5, job.slower(3)))
    assert training.speed(from_s=25) >= 0.9 * best_of(job.slower(3))[1]


def test_workers_are_given_back_when_a_cache_warms():
    cold = replace(JPEG, cpu=5, io=100)
    training = Training(cold, Settings(0), seconds=20, later=(10, replace(cold, io=0)))
    assert max(workers for _, workers, *_ in training.tried) > 12
    assert training.policy.kept.num_workers == 1
    assert training.speed(from_s=15) > 0.97 * 1000 / JPEG.step


def test_a_change_that_does_not_help_is_undone_and_seldom_tried_again():
    job = Job(step=4, cpu=1, receive=40, epoch_steps=10**6)
    training = Training(job, Settings(0), seconds=120)
    assert training.policy.kept == Settings(0)
    assert training.tried
    assert training.speed() >= 0.95 * Training(job, Settings(0), 2, tunes=False).speed()


def test_slow_storage_gets_many_workers_on_few_cores():
    job = Job(step=4, cpu=1, io=110, cores=2, epoch_steps=10**6)
    assert Training(job, Settings(16), seconds=15).speed(from_s=10) > 0.95 * 1000 / job.step


def test_a_loader_that_keeps_up_is_left_alone():
    assert Training(Job(step=40, cpu=0.5, epoch_steps=10**6), Settings(0), 30).tried == []


def test_the_queue_is_deepened_for_uneven_batches():
    job = Job(step=10, cpu=0.1, io=8, jitter=1.0, epoch_steps=10**6)
    own = Settings(2, prefetch_factor=1, prefetch=True)
    factors = [Training(job, own, 20, seed=seed).policy.kept.prefetch_factor for seed in range(9)]
    assert statistics.median(factors) >= 4  # the steps are so noisy that some trials lose


@pytest.mark.parametrize(
    ("limits", "most"),
    [
        (Limits(cores=2), 2),
        (Limits(cores=8, worker_bytes=100, memory_bytes=350), 3),
        (Limits(cores=8, batch_bytes=100, memory_bytes=850), 4),
    ],
)
def test_it_stays_within_this_ranks_cores_and_memory(limits, most):
    training = Training(JPEG, Settings(0), seconds=10, limits=lambda _: limits)
    assert max(workers for _, workers, *_ in training.tried) == most


def test_added_workers_are_given_back_when_memory_runs_out():
    def limits(now_s):
        return Limits(cores=8, worker_bytes=100, memory_bytes=2000 if now_s < 5 else 50)

    training = Training(JPEG, Settings(1), seconds=15, limits=limits)
    assert max(workers for _, workers, *_ in training.tried) > 4
    assert training.policy.kept.num_workers == 1


def test_with_fixed_workers_only_the_transport_and_pinning_are_tried():
    limits = Limits(cores=8, can_resize=False, can_pin=True, batch_bytes=10**8)
    training = Training(JOBS["many fields, one epoch"], Settings(3), 10, limits=lambda _: limits)
    assert [each[1:] for each in training.tried] == [(3, 2, False, True), (3, 2, True, True)]
    assert training.policy.kept == Settings(3, prefetch=True)


def test_pinning_is_not_tried_on_top_of_a_pinned_pool():
    limits = Limits(cores=8, can_pin=True, pins_pool=True, batch_bytes=10**8)
    training = Training(JPEG, Settings(7, prefetch=True), 10, limits=lambda _: limits)
    assert training.tried == []


@pytest.mark.parametrize(
    ("loading_ms", "wait_ms", "tries_more"), [(72, 0.6, False), (80, 0.6, True), (72, 1.2, True)]
)
def test_the_cost_of_taking_a_batch_is_no_reason_for_more_workers(loading_ms, wait_ms, tries_more):
    own = Settings(7, prefetch=True)
    seconds = [ms / 1000 for ms in (11.6, wait_ms, loading_ms, loading_ms)]
    now = Measurement(own, *seconds, startup_s=0, noise=0.01, median_wait_s=0.00058)
    counts = [each.num_workers for each in proposals(now, own, Limits(cores=16))]
    assert (max(counts) > 7) == tries_more


def decisions(own, measurements):
    """The workers that are wanted after each of (busy ms, wait ms, loading ms, noise)."""
    policy = Policy(own)
    for now_s, (busy_ms, wait_ms, loading_ms, noise) in enumerate(measurements):
        seconds = [ms / 1000 for ms in (busy_ms, wait_ms, loading_ms, loading_ms)]
        now = Measurement(policy.wanted, *seconds, 0, noise, median_wait_s=wait_ms / 1000)
        policy.update(now, Limits(cores=4), now_s)
        yield policy.wanted.num_workers, policy.is_trying


def test_a_trial_that_ends_the_waits_wins_although_the_steps_are_noisy():
    measurements = [(27, 3, 3, 0.1), (27.5, 0.6, 3, 0.01)]
    assert list(decisions(Settings(0), measurements)) == [(1, True), (1, False)]


@pytest.mark.parametrize(
    ("steps_ms", "kept_workers"),
    [
        pytest.param([33, 27, 27], 1, id="slow only after the fork"),
        pytest.param([31, 31, 31, 31], 0, id="slow for good"),
        pytest.param([31, 31, 31, 27], 0, id="one lucky look"),
        pytest.param([60], 0, id="far slower"),
    ],
)
def test_a_trial_that_ends_the_waits_and_slows_the_loop(steps_ms, kept_workers):
    measurements = [(27, 3, 3, 0.01), *[(ms, 0.6, 3, 0.01) for ms in steps_ms]]
    expected = [*[(1, True)] * len(steps_ms), (kept_workers, False)]
    assert list(decisions(Settings(0), measurements)) == expected


def test_a_gain_within_the_noise_of_one_look_is_kept_after_several():
    measurements = [(10, 20, 90, 0), *[(10, 18, 90, 0.11)] * 4]
    assert list(decisions(Settings(3, prefetch=True), measurements))[-2:] == [(4, True), (4, False)]


def test_a_worker_whose_time_goes_into_sending_is_not_taken_to_keep_up():
    job = Job(step=10, cpu=20, send=40, receive=2, jitter=0.05, epoch_steps=10**6)
    assert Training(job, Settings(1, prefetch=True), 10).speed(from_s=5) > 0.95 * 1000 / job.step


@pytest.mark.parametrize(("odd_ones", "is_tried_again"), [(1, False), (2, True)])
def test_one_odd_measurement_is_no_change_of_the_job(odd_ones, is_tried_again):
    usual = 10, 20, 90, 0.01
    odd = 18, 12, 90, 0.01
    own = Settings(3, prefetch=True)
    trials = [is_trying for _, is_trying in decisions(own, [usual] * 7 + [odd] * odd_ones)]
    assert trials[:7] == [True] * 4 + [False] * 3
    assert trials[-1] == is_tried_again
