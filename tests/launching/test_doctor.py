import shutil
from types import SimpleNamespace

from mpicoll.cli import doctor
from mpicoll.launching.launcher import MPICH, find_launcher


def lines_of(done):
    return {line[8:23].strip(): line for line in done.stdout.splitlines() if not line.startswith(" ")}


def test_healthy_machine(cli):
    done = cli("doctor", timeout=90, env={"MPICOLL_ENGINE": None})
    lines = lines_of(done)
    assert done.returncode == 0, done.stdout
    assert {"MPI library", "launcher", "shared memory", "kernels", "GPU path"} <= lines.keys()
    assert lines["two ranks"].startswith("ok") and "by shared memory" in lines["two ranks"]


def test_missing_mpi_is_explained_once(cli):
    done = cli("doctor", env={"MPI4PY_LIBMPI": "/nowhere"})
    assert done.returncode == 1 and lines_of(done)["MPI library"].startswith("FAILED")
    assert done.stdout.count("pip install mpich") == 1


def test_launcher_that_starts_lone_processes_fails_the_check(cli, tmp_path):
    launcher = tmp_path / "mpiexec"
    launcher.write_text('#!/bin/sh\nshift 2\nexec "$@"\n')
    launcher.chmod(0o755)
    done = cli("doctor", timeout=90, env={"MPICOLL_LAUNCHER": launcher})
    assert done.returncode == 1 and lines_of(done)["two ranks"].startswith("FAILED")
    assert "2 tasks gave a world of size 1" in done.stdout


def test_another_mpis_launcher_on_path_is_pointed_out(tmp_path, monkeypatch):
    banner = "Open MPI" if find_launcher().family == MPICH else "HYDRA"
    (tmp_path / "mpirun").write_text(f"#!/bin/sh\necho {banner}\n")
    (tmp_path / "mpirun").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    finding = doctor.check_launcher(allow_root=True)
    assert finding.status == "warning" and f"{tmp_path}/mpirun" in finding.text and "mpicoll run" in finding.fix


def test_small_dev_shm_gives_its_size_and_the_fix(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=64 << 20))
    finding = doctor.check_shared_memory()
    assert finding.status == "warning" and "64 MiB free" in finding.text and "--shm-size" in finding.fix


def test_ptrace_restriction_names_the_setting(tmp_path, monkeypatch):
    (tmp_path / "scope").write_text("1\n")
    monkeypatch.setattr(doctor, "_PTRACE_SCOPE", tmp_path / "scope")
    finding = doctor.check_direct_reads()
    assert "ptrace_scope is 1" in finding.text and "cma" in finding.fix.lower()
