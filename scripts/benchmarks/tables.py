"""The tables of docs/benchmarks.md, laid out from the results in docs/benchmarks/.

Each stands between `<!-- table: NAME -->` and `<!-- end -->`. Nothing here imports torch.
"""

import dataclasses
import re
from functools import partial
from pathlib import Path

from benchmarks import gallery_scores, results
from benchmarks.results import Result, markdown

PAGE = Path(__file__).resolve().parents[2] / "docs" / "benchmarks.md"
_MARKED = re.compile(r"<!-- table: (\S+) -->\n.*?<!-- end -->", re.S)


def _pair(first, second):
    return f"{first} / {second}" if first and second else ""


def _split_rows(result, separator):
    """The distinct first and second halves of the rows' names."""
    halves = [row.split(separator, 1) for row in result.rows]
    firsts = dict.fromkeys(first for first, _ in halves)
    seconds = dict.fromkeys(second for _, second in halves)
    return list(firsts), list(seconds)


def _loss(result):
    devices = ["device=None", "device='cuda'"]
    rows = []
    for row in result.rows:
        cells = [row, result.cell(row, "host wait %", 1, with_range=False)]
        for device in devices:
            true = result.cell(row, f"{device}: true loss %", 1)
            reported = result.cell(row, f"{device}: reported %", 1, with_range=False)
            cells.append(_pair(true, reported))
        columns = [column for column in result.rows[row] if column.endswith("verdict")]
        verdicts = {verdict for column in columns for verdict in result.samples(row, column)}
        rows.append([*cells, " or ".join(sorted(verdicts))])
    return markdown(["", "host wait %", *(f"`{device}`" for device in devices), "verdict"], rows)


def _copy(result):
    sizes, ways = _split_rows(result, ", ")
    rows = [
        [f"{size}: {column}", *(result.cell(f"{size}, {way}", column, 1) for way in ways)]
        for column in ("error %", "error against the bare call %")
        for size in sizes
    ]
    return markdown(["", *ways], [row for row in rows if any(row[1:])])


def _overhead(result):
    steps, ways = _split_rows(result, ": ")

    def added(row):
        microseconds = result.cell(row, "added us")
        percent = result.cell(row, "added %", 1, with_range=False)
        return f"{microseconds}, {percent}%" if percent else microseconds

    bare = [result.cell(f"{step}: {ways[0]}", "bare step us", with_range=False) for step in steps]
    rows = [[way, *(added(f"{step}: {way}") for step in steps)] for way in ways]
    if any(bare):
        rows.insert(0, ["the bare step, us", *bare])
    background = [result.cell(f"{step}: {ways[0]}", "background CPU us") for step in steps]
    if any(background):
        rows.append([f"{ways[0]}: CPU time on the background thread, us", *background])
    return markdown(["", *steps], rows)


def _feeding(*workloads):
    speed = "steady ms a step"
    memory = "peak PSS GB"

    def share_of_resident(result):
        resident_ms = result.median("resident", speed)
        prefetcher_ms = result.median("Prefetcher", speed)
        if not (resident_ms and prefetcher_ms) or result.benchmark in ("W4", "W5"):  # no step
            return ""
        return f"{resident_ms / prefetcher_ms:.0%}"

    first = workloads[0]
    contenders = dict.fromkeys(row for result in workloads for row in result.rows)
    rows = [
        [row, *(result.cell(row, speed) for result in workloads), first.cell(row, memory)]
        for row in contenders
    ]
    rows.append(["Prefetcher's share of the resident rate", *map(share_of_resident, workloads), ""])
    names = [result.benchmark for result in workloads]
    return markdown(["", *names, f"{first.benchmark}, {memory}"], rows)


def _cpu_feeding(*workloads):
    columns = workloads[0].columns()
    rows = [
        [f"{result.benchmark}: {row}", *(result.cell(row, column) for column in columns)]
        for result in workloads
        for row in result.rows
    ]
    return markdown(["", *columns], rows)


def _offload(baseline, *runs):
    """The last column is a contender's speed as a multiple of the baseline's in the same run."""
    step_ms = "steady ms a step"
    columns = [step_ms, "first batch s", "CPU ms a batch", "extra GPU MB"]

    def relative_speed(run, row):
        baseline_ms = run.median(baseline, step_ms)
        own_ms = run.median(row, step_ms)
        return f"{baseline_ms / own_ms:.2f}" if baseline_ms and own_ms else ""

    rows = [
        [
            f"{run.benchmark.removeprefix('offload-')}: {row}" if len(runs) > 1 else row,
            run.cell(row, step_ms),
            run.cell(row, "first batch s"),
            run.cell(row, "CPU ms a batch", with_range=False),
            run.cell(row, "extra GPU MB", 0, with_range=False),
            relative_speed(run, row),
        ]
        for run in runs
        for row in run.rows
    ]
    return markdown(["", *columns, f"speed, {baseline} = 1"], rows)


def _prediction(*runs):
    def errors(result, basis):
        column = f"error %, {basis}"
        median = result.cell("median of these medians, unsigned", column, 1)
        worst = result.cell("worst of these medians, unsigned", column, 1)
        return _pair(median, worst)

    headings = {
        "from 2 workers": "from a run with 2 workers",
        "from 0 workers": "from a run with none",
        "as in tune": "from none, with start-up measured",
    }
    rows = [
        [run.cell("all", "workloads"), *(errors(run, basis) for basis in headings)] for run in runs
    ]
    return markdown(["", *headings.values()], rows)


def _tuning(*workloads):
    choosers = ["tune", "defaults", "Lightning", "loadtune"]
    searches = ["tune", "loadtune", "full grid"]
    rows = [
        [
            result.benchmark.partition("tune-")[2],
            result.cell("tune", "choice"),
            *(result.cell(chooser, "% of the grid's best", 0) for chooser in choosers),
            *(result.cell(search, "search s") for search in searches),
        ]
        for result in workloads
    ]
    return markdown(["", "tune chose", *choosers, *(f"{name} s" for name in searches)], rows)


def _autotuning(*workloads):
    rows = {name: row for result in workloads for name, row in result.rows.items()}
    return dataclasses.replace(workloads[0], rows=rows).table()


def _of_six_workloads(benchmark):
    with_gpu = [f"{benchmark}-{name}" for name in ("JPEG", "in-RAM", "compute-bound")]
    without = [f"cpu-{benchmark}-{name}" for name in ("I/O-bound", "many fields", "heavy start-up")]
    return with_gpu + without


def _knee(*runs):
    rows = [
        [
            f"{row}, on the CPU" if run.benchmark == "cpu-knee" else row,
            _pair(run.cell(row, "knee"), run.cell(row, "dense: last within 25% of the floor")),
            _pair(run.cell(row, "fastest"), run.cell(row, "dense: fastest")),
            run.cell(row, "median step time error %", 1),
        ]
        for run in runs
        for row in run.rows
    ]
    return markdown(["", "knee", "fastest size", "median error of the step time, %"], rows)


def _long_run(result):
    labels = {
        "memory MB": "The process's growth, MB",
        "us a step, loader included": "A step with its loading, us",
        "capture bytes a step": "The capture's bytes a step",
    }
    readings = [row for row in result.rows if row.startswith("after ")]
    during = markdown(
        ["Million steps", *(row.split()[1] for row in readings)],
        [[labels[column], *(result.cell(row, column) for row in readings)] for column in labels],
    )
    calls = [row for row in result.rows if row not in readings]
    afterwards = markdown(
        ["At the end", *calls],
        [[column, *(result.cell(row, column) for row in calls)] for column in ("s", "file MB")],
    )
    return f"{during}\n\n{afterwards}"


# A table's layout and its benchmarks. Where there are several, each has rows or a column of its
# own, so that whatever is meant to be compared is from one run.
TABLES = {
    "accuracy-loss": (_loss, ["accuracy-loss"]),
    "accuracy-copy": (_copy, ["accuracy-copy"]),
    "overhead": (_overhead, ["overhead"]),
    "overhead-traceml": (_overhead, ["overhead-traceml"]),
    "cpu-overhead": (_overhead, ["cpu-overhead"]),
    "cpu-open-iterators": (Result.table, ["cpu-open-iterators"]),
    "cpu-probes": (Result.table, ["cpu-probes"]),
    "feeding": (_feeding, ["W1-default", "W1-custom", "W2", "W3", "W4", "W5", "W6"]),
    "W1-bandwidth": (Result.table, ["W1-bandwidth"]),
    "cpu-feeding": (_cpu_feeding, ["cpu-W4", "cpu-W5"]),
    "offload-16-cores": (partial(_offload, "stock"), ["offload-16-cores"]),
    "offload-4-cores": (partial(_offload, "stock"), ["offload-4-cores"]),
    "offload-large-models": (
        partial(_offload, "resident"),
        ["offload-resnet50", "offload-compute-bound"],
    ),
    "offload-recipes": (
        partial(_offload, "stock"),
        [
            "offload-randaugment",
            "offload-two-views",
            "offload-cifar",
            "offload-evaluation",
            "offload-12-megapixels",
        ],
    ),
    "offload-script": (Result.table, ["offload-script"]),
    "gallery": (gallery_scores.table, ["cpu-gallery", "gallery", "gallery-settings"]),
    "prediction": (_prediction, ["predict", "cpu-predict"]),
    "tuning": (_tuning, _of_six_workloads("tune")),
    "autotune": (_autotuning, _of_six_workloads("autotune")),
    "knee": (_knee, ["knee", "cpu-knee"]),
    "cpu-long-run": (_long_run, ["cpu-long-run"]),
    "cpu-live": (Result.table, ["cpu-live"]),
}


def _result_file(page, benchmark):
    return page.with_suffix("") / f"{benchmark.replace('/', '').replace(' ', '-')}.json"


def _sources(runs):
    """One line for each distinct run, which names its benchmarks if there are several runs."""
    benchmarks = {}
    for run in runs:
        benchmarks.setdefault(run.source(), []).append(run.benchmark)
    if len(benchmarks) == 1:
        return runs[0].source()
    return "\n".join(f"- {', '.join(names)}: {source}" for source, names in benchmarks.items())


def render(page, new=()):
    """The page's text with every table up to date. A result in `new` replaces the saved one."""
    replacements = {result.benchmark: result for result in new}

    def table(match):
        layout, benchmarks = TABLES[match[1]]
        runs = [
            replacements.get(benchmark) or results.read(_result_file(page, benchmark))[0]
            for benchmark in benchmarks
            if benchmark in replacements or _result_file(page, benchmark).exists()
        ]
        body = f"{layout(*runs)}\n\n{_sources(runs)}" if runs else "Not measured."
        return f"<!-- table: {match[1]} -->\n\n{body}\n\n<!-- end -->"

    return _MARKED.sub(table, page.read_text("utf-8"))


def update(page, new):
    """Each result replaces the whole of its benchmark's last one. Returns what to tell the user."""
    shown = {benchmark for _, benchmarks in TABLES.values() for benchmark in benchmarks}
    page.write_text(render(page, new), "utf-8")
    messages = []
    for result in new:
        if result.benchmark not in shown:
            messages.append(f"{result.benchmark}: not saved, since no table shows it")
            continue
        file = _result_file(page, result.benchmark)
        previous = results.read(file) if file.exists() else []
        results.write(file, [result])
        messages.append(f"{result.benchmark}: updated")
        if dropped := [row for run in previous for row in run.rows if row not in result.rows]:
            messages.append(f"  dropped, since this run lacks them: {'; '.join(dropped)}")
    return messages
