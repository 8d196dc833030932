"""Runs a command with several hosts made on this machine: network namespaces, joined by a bridge, with real TCP.

    python tests/cluster/hosts.py --slots 2,2 --rate 1gbit  mpicoll run -n 4 script.py
    python tests/cluster/hosts.py --slots 2,1  pytest tests/collectives

Every job that the command starts through mpicoll lands on the hosts, which take their slots in turn: `--slots 1,1`
deals four ranks round-robin. It needs MPICH and iproute2. Nothing outside the namespaces can be reached or is changed.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from mpicoll.launching.launcher import MPICH, find_launcher

LINK = "eth0"  # in every host
_NETWORK = "10.77.0"
_BRIDGE = f"{_NETWORK}.254"
_UNSHARE = ["unshare", "--mount", "--net", *(["--map-root-user"] if os.geteuid() else [])]

# What MPICH runs in place of ssh: its own options, the host, and a command line for the host's shell.
_REMOTE_SHELL = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=$1; shift
exec ip netns exec "$host" unshare --uts sh -c 'hostname "$0" && eval exec "$*"' "$host" "$@"
"""
# It has no banner, so that mpicoll takes it for a site's own launcher and leaves the choice of hosts to it.
_LAUNCHER = """#!/bin/sh
[ "$1" = --version ] && exit
case " $* " in *" -machinefile "*) ;; *) set -- -hosts {hosts} "$@" ;; esac
exec {mpiexec} -launcher ssh -launcher-exec {shell} -localhost {bridge} "$@"
"""


def why_unavailable():
    if missing := [tool for tool in ("unshare", "ip", "tc") if not shutil.which(tool)]:
        return f"test hosts need {' and '.join(missing)}, from util-linux and iproute2"
    if find_launcher().family != MPICH:
        return "test hosts are started by MPICH's mpiexec"
    trial = subprocess.run([*_UNSHARE, "ip", "link", "add", "type", "veth"], capture_output=True, text=True)
    return f"network namespaces are not allowed here: {trial.stderr.strip()}" if trial.returncode else None


def _run(line):
    subprocess.run(shlex.split(line), check=True)


def _make_hosts(names, rate, directory):
    _run("mount -t tmpfs none /run")
    _run("ip link set lo up")
    _run("ip link add name switch up type bridge")
    _run(f"ip address add {_BRIDGE}/24 dev switch")
    addresses = {name: f"{_NETWORK}.{number}" for number, name in enumerate(names, 1)}
    for name, address in addresses.items():
        _run(f"ip netns add {name}")
        _run(f"ip link add name {name} up master switch type veth peer name {LINK} netns {name}")
        _run(f"ip -n {name} address add {address}/24 dev {LINK}")
        _run(f"ip -n {name} link set {LINK} up")
        _run(f"ip -n {name} link set lo up")
        if rate:  # in both directions, as at a switch
            limit = f"root tbf rate {shlex.quote(rate)} burst 128kb latency 50ms"
            _run(f"tc -n {name} qdisc add dev {LINK} {limit}")
            _run(f"tc qdisc add dev {name} {limit}")
    lines = [f"127.0.0.1 localhost {os.uname().nodename}", *(f"{at} {name}" for name, at in addresses.items())]
    (directory / "hosts").write_text("\n".join(lines) + "\n")
    _run(f"mount --bind {shlex.quote(str(directory / 'hosts'))} /etc/hosts")


def _write_launcher(slots, directory):
    shell, launcher = directory / "ssh", directory / "mpiexec"
    hosts = ",".join(f"{name}:{count}" for name, count in slots.items())
    paths = {"mpiexec": shlex.quote(find_launcher().path), "shell": shlex.quote(str(shell))}
    for script, text in ((shell, _REMOTE_SHELL), (launcher, _LAUNCHER.format(hosts=hosts, bridge=_BRIDGE, **paths))):
        script.write_text(text)
        script.chmod(0o755)
    return str(launcher)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--slots", default="2,2", help="ranks on host1, host2 and so on")
    parser.add_argument("--rate", help="of each link, as tc writes it: 1gbit")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if not args.inside:
        if reason := why_unavailable():
            sys.exit(reason)
        os.execvp("unshare", [*_UNSHARE, sys.executable, __file__, "--inside", *sys.argv[1:]])
    if [line for line in Path("/proc/net/dev").read_text().splitlines()[2:] if "lo:" not in line]:
        sys.exit("--inside is only for a new, empty network namespace")
    slots = {f"host{number}": int(count) for number, count in enumerate(args.slots.split(","), 1)}
    with tempfile.TemporaryDirectory() as directory:
        _make_hosts(slots, args.rate, Path(directory))
        settings = {"MPICOLL_LAUNCHER": _write_launcher(slots, Path(directory))}
        settings |= {"FI_PROVIDER": "tcp", "UCX_TLS": "tcp,self"}
        return subprocess.run(args.command, env=os.environ | settings).returncode


if __name__ == "__main__":
    sys.exit(main())
