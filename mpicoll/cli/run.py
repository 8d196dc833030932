"""`mpicoll run`: become the right launcher, so that signals and the exit status need no go-between."""

import argparse
import os
import signal

from mpicoll.errors import LaunchError
from mpicoll.launching.launcher import find_launcher
from mpicoll.launching.worker import worker_program


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "mpicoll run -n RANKS [options] (script.py | -m module) [arguments ...]"
    parser.add_argument("-n", "-np", "--ranks", type=rank_count, required=True, help="how many ranks to start")
    parser.add_argument("--hostfile", metavar="FILE", help="one host a line, as `name`, `name:4` or `name slots=4`")
    parser.add_argument("--allow-root", action="store_true", help="let Open MPI run as root")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")


def rank_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"the number of ranks must be a whole number from 1, not {text!r}")
    return int(text)


def run(args: argparse.Namespace) -> int:
    program = worker_program(["-m", *args.module, *args.script] if args.module else args.script)
    launcher = find_launcher()
    command = launcher.command(args.ranks, program, hostfile=args.hostfile)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execve(launcher.path, command, launcher.environment(allow_root=args.allow_root))
    except OSError as error:
        raise LaunchError(f"the launcher could not be started: {error}") from None
