import pytest
from torch.utils.data import DataLoader

import loaderdiag
from loaderdiag import section
from tests.helpers import Items, slow_batches


def device_ms(loader):
    return {s["name"]: s["device_s"] * 1e3 for s in loader.report().to_dict()["sections"]}


def test_sections_nest_decorate_and_time_the_device(sim, clock):
    @section("attention")
    def attention():
        """Its docstring."""
        clock.sleep(1)
        sim.kernel(20)
        return "result"

    loader = loaderdiag.wrap(range(10))
    sim.kernel(100)  # the host stays ahead throughout
    for _ in loader:
        with section("forward"):
            sim.kernel(5)
            assert attention() == "result"
        with section("backward"):
            sim.kernel(50)
    assert sim.host_waits == 0
    expected = [("forward", 250), ("forward/attention", 200), ("backward", 500)]
    assert list(device_ms(loader).items()) == expected
    assert loader.report().to_dict()["sections"][0]["host_s"] == 0.01
    assert attention.__doc__ == "Its docstring."


def test_warmup_steps_are_set_apart(clock):
    loader = loaderdiag.wrap([700] + [10] * 9)
    for cost in loader:
        with section("forward"):
            clock.sleep(cost)
    (forward,) = loader.report().to_dict()["sections"]
    assert (forward["calls"], forward["device_s"], forward["warmup_s"]) == (9, 0.09, 0.7)


def test_each_loader_gets_the_sections_of_its_own_steps(clock):
    training, validation = loaderdiag.wrap(range(2)), loaderdiag.wrap(slow_batches(clock, [1] * 3))
    with section("around everything"):
        for _ in training:
            with section("forward"):
                clock.sleep(10)
            with section("validate"):
                for _ in validation:
                    with section("forward"):
                        clock.sleep(1)
    assert device_ms(training) == {"forward": 20, "validate": 12}
    assert device_ms(validation) == {"forward": 6}


def test_an_exception_passes_through_and_the_nesting_recovers(clock):
    loader = loaderdiag.wrap(range(1))
    for _ in loader:
        with pytest.raises(KeyError), section("fails"):
            raise KeyError
        with section("next"):
            clock.sleep(1)
    assert device_ms(loader) == {"fails": 0, "next": 1}


def test_a_worker_forked_in_mid_step_records_nothing(sim):
    def item(index):
        sim.broken = True  # in the worker only, where any CUDA call would fail
        with section("in the dataset"):
            return index

    for _ in loaderdiag.wrap(range(1)):
        inner = DataLoader(Items(2, item), None, num_workers=1, multiprocessing_context="fork")
        assert list(inner) == [0, 1]


def test_a_forgotten_name_is_an_error():
    with pytest.raises(TypeError, match="needs a name"):
        section(print)


def test_events_are_reused_in_a_step_that_never_ends(sim):
    for _ in loaderdiag.wrap(range(1)):
        for _ in range(3000):
            with section("one batch, over and over"):
                pass
    assert sim.events_made < 1000
