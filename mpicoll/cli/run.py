"""`mpicoll run`: become the right launcher, so that signals and the exit status need no go-between."""

import argparse
import os
import shlex
import signal
from tempfile import TemporaryFile

from mpicoll.errors import LaunchError
from mpicoll.launching.hosts import place_ranks, read_hosts
from mpicoll.launching.launcher import find_launcher
from mpicoll.launching.worker import worker_program


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "mpicoll run -n RANKS [options] (script.py | -m module) [arguments ...]"
    parser.add_argument("-n", "-np", "--ranks", type=rank_count, required=True, help="how many ranks to start")
    add_launch_arguments(parser)
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")


def add_launch_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--hostfile", metavar="FILE", help="one host a line, as `name`, `name:4` or `name slots=4`")
    parser.add_argument("--allow-root", action="store_true", help="let Open MPI run as root")
    parser.add_argument(
        "--launcher-args",
        type=shlex.split,
        default=[],
        metavar="TEXT",
        help="more options for mpiexec, as in --launcher-args='--bind-to core'",
    )


def rank_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"the number of ranks must be a whole number from 1, not {text!r}")
    return int(text)


def run(args: argparse.Namespace) -> int:
    return launch(args, _python_arguments(args))


def launch(args: argparse.Namespace, python_arguments: list[str]) -> int:
    program = worker_program(python_arguments)
    hosts = place_ranks(args.ranks, read_hosts(args.hostfile)) if args.hostfile else None
    launcher = find_launcher()
    environment = launcher.environment(allow_root=args.allow_root)
    with TemporaryFile("w") as hostfile:  # has no name, so nobody needs to stay behind and remove it
        options = args.launcher_args
        if hosts:
            hostfile.write(launcher.hostfile_text(hosts))
            hostfile.seek(0)
            os.set_inheritable(hostfile.fileno(), True)
            # All launchers know this option, and Intel MPI ignores the counts in a file given any other way.
            options = ["-machinefile", f"/dev/fd/{hostfile.fileno()}", *options]
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the launcher would inherit that
        try:
            os.execve(launcher.path, launcher.command(args.ranks, program, options=options), environment)
        except OSError as error:
            raise LaunchError(f"cannot start the launcher {launcher.path}: {error.strerror}") from None


def _python_arguments(args: argparse.Namespace) -> list[str]:
    if args.module:
        return ["-m", *args.module, *args.script]
    words = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not words:
        raise LaunchError("nothing to run: name a script, or a module after -m")
    if not os.path.exists(words[0]):
        advice = " Leave out `python`: the ranks use this interpreter." if words[0].startswith("python") else ""
        raise LaunchError(f"there is no script {words[0]!r} in {os.getcwd()}.{advice}")
    return words
