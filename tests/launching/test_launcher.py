import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpicoll import LaunchError
from mpicoll.launching import launcher as launching
from mpicoll.launching.hosts import place_ranks, read_hosts
from mpicoll.launching.launcher import OPEN_MPI_ROOT_CONSENT, Launcher
from mpicoll.launching.library import Library

BANNERS = {
    "MPICH": "HYDRA build details:",
    "Open MPI": "mpiexec (OpenRTE) 4.1.6",
    "Intel MPI": "Intel(R) MPI Library for Linux* OS",
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Lay out make-believe launchers, and find the one for a library in `tmp_path/mpi/lib`."""

    def find(vendor, launchers):
        for name, family in launchers.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"#!/bin/sh\necho '{BANNERS[family]}'\n")
            path.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path / "path"))
        monkeypatch.setattr(launching, "find_library", lambda: Library(vendor, "1", f"{tmp_path}/mpi/lib/libmpi.so"))
        return os.path.relpath(launching.find_launcher.__wrapped__().path, tmp_path)

    monkeypatch.delenv("MPICOLL_LAUNCHER", raising=False)
    return find


def test_launcher_beside_the_library_wins_over_path(machine):
    assert machine("MPICH", {"path/mpiexec": "MPICH", "mpi/bin/mpiexec": "MPICH"}) == "mpi/bin/mpiexec"


@pytest.mark.parametrize(("vendor", "found"), [("MVAPICH", "path/mpiexec.mpich"), ("Open MPI", "path/mpiexec")])
def test_launchers_of_other_mpis_are_passed_over(machine, vendor, found):
    launchers = {"mpi/bin/mpiexec": "Intel MPI", "path/mpiexec": "Open MPI", "path/mpiexec.mpich": "MPICH"}
    assert machine(vendor, launchers) == found


def test_no_matching_launcher_lists_what_was_found(machine):
    with pytest.raises(LaunchError, match=r"(?s)no launcher was found for MPICH.*path/mpiexec \(Open MPI\).*srun"):
        machine("MPICH", {"path/mpiexec": "Open MPI"})


def test_user_can_name_the_launcher(machine, monkeypatch):
    monkeypatch.setenv("MPICOLL_LAUNCHER", "own")
    with pytest.raises(LaunchError, match="MPICOLL_LAUNCHER names 'own'"):
        machine("MPICH", {})
    assert machine("MPICH", {"path/own": "Intel MPI"}) == "path/own"


def test_open_mpi_as_root_needs_consent(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    for name in [*OPEN_MPI_ROOT_CONSENT, "MPICOLL_ALLOW_ROOT"]:
        monkeypatch.delenv(name, raising=False)
    launcher = Launcher("mpiexec", "Open MPI")
    with pytest.raises(LaunchError, match=r"refuses to run as root.*MPICOLL_ALLOW_ROOT=1"):
        launcher.environment()
    assert OPEN_MPI_ROOT_CONSENT.items() <= launcher.environment(allow_root=True).items()
    monkeypatch.setenv("MPICOLL_ALLOW_ROOT", "1")
    assert OPEN_MPI_ROOT_CONSENT.items() <= launcher.environment().items()


def test_open_mpi_is_told_what_the_other_launchers_do_unasked(monkeypatch):
    monkeypatch.setenv("MPICOLL_ENGINE", "messages")
    launcher = Launcher("mpiexec", "Open MPI")
    command = " ".join(launcher.command(9, ["program"]))
    assert "--oversubscribe" in command and "-x MPICOLL_ENGINE" in command
    assert "slot:OVERSUBSCRIBE" in launcher.command(9, ["program"], options=["-machinefile", "hosts"])
    assert launcher.hostfile_text({"a": 2, "b": 1}) == "a slots=2\nb slots=1\n"


def test_users_mpi_settings_survive_in_a_batch_script(monkeypatch):
    chosen = {"SLURM_PROCID": "0", "OMPI_MCA_orte_tmpdir_base": "/scratch", "PMI_MMAP_SYNC_WAIT_TIME": "300"}
    monkeypatch.setattr(os, "environ", chosen)
    assert Launcher("mpiexec", "MPICH").environment() == chosen


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    ["a:2\nb", "a slots=2 max_slots=8\r\n\r\nb slots = 1\r\n", "# nœuds\na\nb  # small\na\n", " a\t2 \nb : 1\n"],
)
def test_host_file_in_any_launchers_syntax(tmp_path, text, encoding):
    (tmp_path / "hosts").write_bytes(text.encode(encoding))
    assert list(read_hosts(str(tmp_path / "hosts")).items()) == [("a", 2), ("b", 1)]


@pytest.mark.parametrize("line", ["b:0", "b:two", "b; reboot", "-oProxyCommand=x", "b c"])
def test_bad_host_line_is_quoted(tmp_path, line):
    (tmp_path / "hosts").write_text(f"a\n{line}\n")
    with pytest.raises(LaunchError, match=f"line 2: '{line}'"):
        read_hosts(str(tmp_path / "hosts"))


def test_slots_fill_in_order_and_bare_hosts_share_evenly():
    assert place_ranks(5, {"a": 4, "b": 4, "c": 4}) == {"a": 4, "b": 1}
    assert place_ranks(7, {"a": 1, "b": 1}) == {"a": 4, "b": 3}


@settings(derandomize=True)
@given(st.integers(1, 500), st.dictionaries(st.sampled_from("abcd"), st.integers(1, 64), min_size=1))
def test_every_rank_is_placed_and_no_host_overfilled_needlessly(ranks, slots):
    placed = place_ranks(ranks, slots)
    assert sum(placed.values()) == ranks and min(placed.values()) >= 1
    assert ranks > sum(slots.values()) or all(placed[host] <= slots[host] for host in placed)
