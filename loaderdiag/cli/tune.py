"""`loaderdiag tune`: tune a script's training loader against its measured step."""

import argparse
import os
import sys
from typing import Any

from loaderdiag.cli import output, script
from loaderdiag.cli.run import count
from loaderdiag.record.discovery import hooks
from loaderdiag.record.session import Session
from loaderdiag.render.saving import SUFFIXES


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "tune",
        help="run a script for a few steps, and find its training loader's best settings",
        usage="%(prog)s [options] (script | -m MODULE) [ARGS ...]",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--budget", type=count, default=60, metavar="SECONDS", help="default: %(default)s"
    )
    parser.add_argument(
        "--epochs",
        type=count,
        default=10,
        metavar="N",
        help="how many the real training has (default: %(default)s)",
    )
    output.add_arguments(parser, SUFFIXES)
    script.add_arguments(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    program, paths = script.Script(args), output.checked(args.outputs, SUFFIXES)
    stream = sys.stdout
    scouts: list[Any] = []

    def watch(*step: Any) -> None:
        from loaderdiag.tuning.scout import Scout  # by now the script has imported torch

        if not scouts:
            scouts.append(Scout(args.budget, args.epochs))
        if scouts[0].is_done_after(*step):
            program.stop()

    def conclude() -> int:
        if not program.succeeded or os.getpid() != program.pid:
            return program.exit_code()
        if not scouts:
            raise ValueError(script.NO_LOADER)
        name, result = scouts[0].result()
        if os.environ.get("RANK", "0") == "0":
            output.show(f"For the loader made at {name}:\n\n{result}", stream)
            for path in paths:
                result.save(path)
        return 0

    hooks.install(Session(before_next=watch))
    program.allow_stopping(conclude)
    program.run()
    return conclude()
