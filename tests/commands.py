"""Running programs for real, side by side where the test allows it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import loaderdiag

SCRIPTS = Path(__file__).with_name("scripts")
ROOT = Path(loaderdiag.__file__).parents[1]


def start(folder, *arguments, **environment):
    """`python` with these arguments."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    paths = os.pathsep.join(map(str, (ROOT, SCRIPTS)))
    env = {**os.environ, "PYTHONPATH": paths, "HF_HUB_OFFLINE": "1", **environment}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, cwd=folder, env=env, encoding="utf-8", **pipes)


def finish(process, stdin=""):
    try:
        out, err = process.communicate(stdin, timeout=240)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def command(folder, *arguments, stdin="", **environment):
    return finish(start(folder, "-m", "loaderdiag", *arguments, **environment), stdin)


def written(folder, source, name="train.py"):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(source if isinstance(source, bytes) else source.encode())
    return name


def saved(folder, name="r.json"):
    return json.loads((folder / name).read_text())
