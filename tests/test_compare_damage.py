"""`compare` on a saved report with one value replaced."""

import json
import math
import re
from pathlib import Path

import pytest

from loaderdiag.cli.main import main

WHOLE = Path(__file__).with_name("fixtures") / "report-v1.json"
ODD_VALUES = [None, True, 0, -1, 1e-320, 10**18, "\ud800\n", [], {}]


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def places(node, path=()):
    """The path to each value, through the first entry of each list."""
    if path:
        yield path
    if isinstance(node, dict):
        for key, value in node.items():
            yield from places(value, (*path, key))
    elif isinstance(node, list) and node:
        yield from places(node[0], (*path, 0))


@pytest.fixture
def compare_with(tmp_path, capsys):
    def run(place, value):
        node = report = json.loads(WHOLE.read_text())
        for key in place[:-1]:
            node = node[key]
        node[place[-1]] = value
        (tmp_path / "r.json").write_text(json.dumps(report))
        code = main(["compare", str(tmp_path / "r.json"), str(WHOLE)])
        return code, *capsys.readouterr()

    return run


@pytest.mark.parametrize("value", [math.nan, [["input"]], *slow(-math.inf, 10**400)], ids=type)
def test_a_malformed_value_anywhere_gets_one_line_that_names_its_key(compare_with, value):
    for place in places(json.loads(WHOLE.read_text())):
        code, out, error = compare_with(place, value)
        assert (code, out, error.count("\n")) == (2, "", 1), place
        assert place == ("schema",) or f"r.json': the report is damaged: in {place[0]}," in error


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (["wall_s"], 0, "wall_s is 0"),
        (["wall_s"], math.nan, "in wall_s, nan is out of range"),
        (["breakdown_s"], {"startup": 0}, "lacks data_stall, copy, compute, other"),
        (["samples"], None, "samples is None"),
        (["samples_per_s"], 1e-320, "samples_per_s is 1e-320"),
        (["rate_margin"], -0.5, "rate_margin is -0.5"),
        (["breakdown_s", "compute"], -3, "in breakdown_s, compute is -3"),
    ],
)
def test_a_value_that_no_run_could_have_is_refused(compare_with, place, value, message):
    code, _, error = compare_with(place, value)
    assert code == 2
    assert "damaged: " in error
    assert error.endswith(f" {message}.\n")


@pytest.mark.parametrize("value", slow(*ODD_VALUES), ids=ascii)
def test_an_odd_value_gives_finite_figures_or_one_line(compare_with, value):
    for place in places(json.loads(WHOLE.read_text())):
        code, out, error = compare_with(place, value)
        assert (code, error.count("\n")) in [(0, 0), (2, 1)], place
        assert not re.search(r"\b(nan|inf)\b", out), place
