"""Runs a command beside a real one-node Slurm cluster, which lives in namespaces of its own and ends with it.

    python tests/cluster/slurm.py  sbatch --wait --nodes=1 launch/slurm.sbatch script.py

The node has four CPUs and two GPUs, all in name only. It needs root, and Debian's slurmctld, slurmd and slurm-client.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_UNSHARE = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--net", "--uts"]
# Nothing outside its network namespace can reach this cluster, so it does without authentication.
_SETTINGS = """
ClusterName=test
SlurmctldHost=localhost
AuthType=auth/none
CredType=cred/none
SlurmUser=root
StateSaveLocation={directory}
SlurmdSpoolDir={directory}
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
SlurmctldLogFile={directory}/slurmctld.log
SlurmdLogFile={directory}/slurmd.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=localhost CPUs=4 Gres=gpu:2
PartitionName=all Nodes=localhost Default=YES
"""


def why_unavailable():
    if missing := [tool for tool in ("unshare", "ip", "slurmctld", "slurmd", "sbatch") if not shutil.which(tool)]:
        return f"the test cluster needs {', '.join(missing)}: install iproute2, slurmctld, slurmd and slurm-client"
    trial = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True)
    return f"namespaces are not allowed here: {trial.stderr.strip()}" if trial.returncode else None


def _start(directory):
    (directory / "slurm.conf").write_text(_SETTINGS.format(directory=directory))
    (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (directory / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    os.environ["SLURM_CONF"] = str(directory / "slurm.conf")
    # With no address but the loopback's usual one, Slurm's look-ups of localhost find nothing.
    for line in ("hostname localhost", "ip link set lo up", "ip address add 127.0.0.2/8 dev lo", "slurmctld", "slurmd"):
        subprocess.run(line.split(), check=True)
    deadline = time.monotonic() + 20
    while subprocess.run(["sinfo", "--noheader", "--format=%t"], capture_output=True).stdout.strip() != b"idle":
        if time.monotonic() > deadline:
            sys.exit("\n".join(["Slurm did not start", *(log.read_text() for log in directory.glob("*.log"))]))
        time.sleep(0.2)


def main():
    if os.getpid() != 1 or sys.argv[1] != "--inside":
        if reason := why_unavailable():
            sys.exit(reason)
        os.execvp("unshare", [*_UNSHARE, sys.executable, __file__, "--inside", *sys.argv[1:]])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        _start(Path(directory))
        return subprocess.run(sys.argv[2:]).returncode


if __name__ == "__main__":
    sys.exit(main())
