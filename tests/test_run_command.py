"""`loaderdiag run` between the user and a command: signals, the environment, and the children."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

import loaderdiag
from loaderdiag.cli import gathering
from loaderdiag.cli.launch import Launch, RunOptions
from loaderdiag.cli.main import main
from loaderdiag.record import capturing, folders
from tests.commands import ROOT, command, finish, saved, start, written
from tests.helpers import wait_for

COUNT_SIGNALS = """
import os, signal, sys, time
got = []
def note(number, _):
    got.append(number)
    os.write(1, b"%d\\n" % number)
for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGXCPU, signal.SIGTERM):
    signal.signal(number, note)
print("ready", flush=True)
while signal.SIGTERM not in got:
    time.sleep(0.01)
sys.exit(len(got))
"""


def start_in_own_group(folder, *arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "loaderdiag", "run", *arguments],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


@pytest.mark.parametrize(("source", "code"), [("exit 7", 7), ("kill -KILL $$", -signal.SIGKILL)])
def test_the_ending_is_the_commands(tmp_path, source, code):
    done = command(tmp_path, "run", "--", "sh", "-c", f"cat; {source}", stdin="typed")
    assert (done.returncode, done.stdout, done.stderr) == (code, "typed", "")
    assert not list(tmp_path.iterdir())


def test_a_signal_arrives_once_whether_it_is_for_us_or_for_the_group(tmp_path):
    with start_in_own_group(tmp_path, written(tmp_path, COUNT_SIGNALS)) as process:
        process.stdout.readline()
        wait_for(lambda: len(psutil.Process(process.pid).children()) == 2)
        os.kill(process.pid, signal.SIGUSR1)
        assert int(process.stdout.readline()) == signal.SIGUSR1
        os.killpg(process.pid, signal.SIGINT)
        assert int(process.stdout.readline()) == signal.SIGINT
        os.killpg(process.pid, signal.SIGXCPU)
        os.killpg(process.pid, signal.SIGUSR1)
        both = {int(process.stdout.readline()) for _ in range(2)}
        assert both == {signal.SIGXCPU, signal.SIGUSR1}
        process.terminate()
        assert process.wait(100) == 5


def test_a_signal_for_whatever_has_the_scripts_name_arrives_once(tmp_path):
    name = written(tmp_path, COUNT_SIGNALS)
    with start_in_own_group(tmp_path, name) as process:
        process.stdout.readline()
        ours = psutil.Process(process.pid)
        wait_for(lambda: len(ours.children()) == 2)
        wait_for(lambda: all(name in child.cmdline() for child in ours.children()), seconds=10)
        for each in (ours, *ours.children()):
            each.send_signal(signal.SIGINT)
        assert int(process.stdout.readline()) == signal.SIGINT
        os.kill(process.pid, signal.SIGUSR1)
        assert int(process.stdout.readline()) == signal.SIGUSR1
        process.terminate()
        assert process.wait(100) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can")
def test_killing_us_kills_the_command(tmp_path):
    with start_in_own_group(tmp_path, written(tmp_path, COUNT_SIGNALS)) as process:
        process.stdout.readline()
        process.kill()
        assert process.stdout.read() == ""  # it ends when its last writer does


def test_a_process_without_torch_gets_its_own_sitecustomize_and_nothing_of_ours(tmp_path):
    written(tmp_path, "print('mine')", "site/sitecustomize.py")
    tell = "import sys; print(sys.path, sorted(sys.modules), sys.modules['sitecustomize'].__file__)"
    paths = os.pathsep.join([str(ROOT), str(tmp_path / "site")])
    bare = finish(start(tmp_path, "-c", tell, PYTHONPATH=paths))
    ours = command(tmp_path, "run", "--", sys.executable, "-c", tell, PYTHONPATH=paths)
    assert bare.stdout.startswith("mine\n")
    assert ours.stdout == f"mine\n{bare.stdout}"


def test_a_script_may_still_follow_the_dashes(tmp_path):
    (tmp_path / written(tmp_path, "#!/bin/false\nprint('ran')")).chmod(0o755)
    assert command(tmp_path, "run", "--", "./train.py").stdout == "ran\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", "absent"], "no command or script 'absent'"),
        (["sh", "job.sh"], "put -- before it"),
        (["--", "./job.sh"], "Cannot run './job.sh': Permission denied"),
    ],
)
def test_a_bad_command_is_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    written(tmp_path, "true", "job.sh")
    assert main(["run", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_script_that_names_no_interpreter(tmp_path, capsys):
    script = tmp_path / written(tmp_path, "echo ran", "job.sh")
    script.chmod(0o755)
    assert main(["run", "--", str(script)]) == 2
    assert "#! line" in capsys.readouterr().err


def test_options_reach_a_child_as_they_were(monkeypatch):
    options = RunOptions(offload="fast", device="cuda:1", max_steps=3, set=["num_workers=2"])
    launch = Launch("id", options, "a", "b", "c")
    monkeypatch.setattr(os, "environ", launch.environment())
    assert Launch.inherited() == launch


def test_a_module_that_is_still_importing_torch_is_patched_once_it_has_run(tmp_path):
    written(tmp_path, "import early\nLATE = 1", "library.py")
    early = (
        "from loaderdiag.after_import import when_imported\n"
        "when_imported('library', lambda module: print(module.LATE))"
    )
    written(tmp_path, early, "early.py")
    assert finish(start(tmp_path, "-c", "import library")).stdout == "1\n"


def test_sigterm_leaves_one_report_of_what_a_child_did(tmp_path):
    source = """\
import subprocess, sys, time
if len(sys.argv) == 1:
    subprocess.run([sys.executable, __file__, "child"])
from loaderdiag import Prefetcher
for step, _ in enumerate(Prefetcher(range(9), "cpu")):
    while step == 8:
        time.sleep(0.01)
"""
    name = written(tmp_path, source)

    def has_eight_steps():
        try:
            return loaderdiag.load(tmp_path / "c").to_dict()["steps"] == 8
        except (OSError, ValueError):
            return False

    with start_in_own_group(tmp_path, "--capture=c", "-or.json", name) as process:
        try:
            wait_for(has_eight_steps, seconds=200)
        finally:
            os.killpg(process.pid, signal.SIGTERM)
        assert process.stdout.read().count("8 steps") == 1
    assert (process.returncode, saved(tmp_path)["steps"]) == (-signal.SIGTERM, 8)


def test_max_steps_ends_each_training_and_a_parent_that_waits_for_one(tmp_path):
    source = """\
import multiprocessing, os, sys
from torch.utils.data import DataLoader
def train():
    list(DataLoader(range(9)))
if not os.fork():
    train()
os.wait()
context = multiprocessing.get_context("fork")
results = context.Queue()
context.Process(target=train).start()
while results.empty():
    context.Event().wait(0.01)
"""
    done = command(tmp_path, "run", "--max-steps=5", "-or.json", written(tmp_path, source))
    assert (done.returncode, done.stdout.count("1 epoch, 5 steps")) == (0, 2), done.stderr
    assert len(list(tmp_path.glob("r*.json"))) == 2


def test_max_steps_ends_a_parent_that_joins_its_pool(tmp_path):
    source = """\
import multiprocessing
from torch.utils.data import DataLoader
def train(_):
    list(DataLoader(range(9)))
pool = multiprocessing.get_context("fork").Pool(1)
try:
    pool.map(train, range(3))
finally:
    pool.close()
    pool.join()
    print("cleaned up")
"""
    done = command(tmp_path, "run", "--max-steps=5", written(tmp_path, source))
    assert (done.returncode, done.stdout.startswith("cleaned up")) == (0, True), done.stderr


def test_files_are_grouped_by_job_and_other_launches_are_left_out(tmp_path, monkeypatch):
    def record(launch_id, steps, port=0, rank=0):
        monkeypatch.setattr(folders, "launch_id", launch_id)
        monkeypatch.setenv("WORLD_SIZE", "2" if port else "1")
        monkeypatch.setenv("MASTER_PORT", str(port))
        monkeypatch.setenv("RANK", str(rank))
        list(loaderdiag.wrap(range(steps), capture=tmp_path))
        capturing.close_all()

    record("earlier", 1)
    record("ours", 2)
    record("ours", 3, port=1)
    record("ours", 4, port=2, rank=1)
    record("another node's", 3, port=1, rank=1)
    record("ours", 4, port=2)
    record("ours", 5, port=2)
    launch = Launch("ours", RunOptions(), *[str(tmp_path)] * 3)
    trainings, problems = gathering.trainings_in(gathering.files_to_report(launch, 0))
    reports = [training.report.to_dict() for training in trainings]
    found = [(each["steps"], len(each["ranks"]), each["missing_ranks"]) for each in reports]
    assert (found, problems) == ([(2, 0, []), (3, 2, []), (4, 2, []), (5, 1, [1])], [])
