"""The `loaderdiag` command."""

import argparse
import sys

from loaderdiag import __version__
from loaderdiag.cli import demo


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="loaderdiag", description="See where a PyTorch epoch went, and feed the GPU faster."
    )
    parser.add_argument("--version", action="version", version=__version__)
    demo.add_to(parser.add_subparsers(title="commands", required=True, metavar="COMMAND"))
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except (OSError, ValueError, ModuleNotFoundError) as error:
        # A worker's error carries its whole traceback, with the cause on the last line.
        print(f"loaderdiag: {str(error).strip().splitlines()[-1]}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
