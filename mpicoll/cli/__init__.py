"""The `mpicoll` command. Each subcommand is a module here with `add_arguments(parser)` and `run(args) -> int`."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from mpicoll import Error, __version__

COMMANDS = {
    "run": "start a script on several ranks",
    "bench": "time collectives beside the MPI library's own",
    "simulate": "predict the collectives' times on a model of a machine, and show what auto would choose",
    "doctor": "check this machine's MPI, shared memory and kernels, and say how to fix what is wrong",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        "mpicoll", description="Collectives and sharded arrays over MPI.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"mpicoll {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in argv[:1]:  # only the chosen command pays for its imports
            command = import_module(f"{__name__}.{name}")
            command.add_arguments(subparser)
    args = parser.parse_args(argv)
    try:
        return command.run(args)
    except Error as error:
        print(f"mpicoll {argv[0]}: {type(error).__name__}: {error}", file=sys.stderr)
        return 1
