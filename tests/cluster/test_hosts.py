"""Jobs on several hosts, with real TCP between them."""

import ast
import sys
import textwrap
from pathlib import Path

import hosts
import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.cluster


@pytest.fixture
def on_hosts(command):
    if reason := hosts.why_unavailable():
        pytest.skip(reason)
    return lambda slots, *words, **options: command(sys.executable, hosts.__file__, "--slots", slots, *words, **options)


@pytest.fixture
def spread(on_hosts, tmp_path):
    """Run a script on four ranks."""

    def run(slots, source, **options):
        (tmp_path / "script.py").write_text(textwrap.dedent(source))
        return on_hosts(slots, sys.executable, "-m", "mpicoll", "run", "-n", 4, "script.py", timeout=60, **options)

    return run


@pytest.mark.parametrize(
    ("slots", "selection"),
    [
        ("1,2", ["tests/collectives", "tests/failure", "-k", "not 1ranks"]),  # uneven, and from 4 ranks dealt in turn
        ("2,2", ["tests/collectives", "tests/failure/test_guard.py", "-k", "4ranks and not messages"]),
        ("1,1,1,1,1", ["tests/collectives/test_against_numpy.py", "-k", "auto and (3ranks or 5ranks)"]),
    ],
    ids=["uneven", "pairs", "singles"],
)
def test_the_suites_pass_across_hosts(on_hosts, slots, selection):
    words = [ROOT / word if word.startswith("tests/") else word for word in selection]
    done = on_hosts(slots, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *words, timeout=1200)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-5000:] + done.stderr


def test_the_host_file_script_places_ranks_as_the_file_says(on_hosts, tmp_path):
    (tmp_path / "my hosts").write_bytes(
        b"\xef\xbb\xbf# typed on Windows\r\n\r\nhost3 slots = 2 \r\n\thost1:1 # spare\r\n"
    )
    (tmp_path / "script.py").write_text(
        "import socket, sys\nimport mpicoll as mc\ncomm = mc.world()\n"
        "print((comm.rank, socket.gethostname(), comm.local_rank, comm.local_size, *sys.argv[1:]))"
    )
    words = ROOT / "launch/hostfile.sh", "my hosts", 3, "script.py", "a b"
    done = on_hosts("1,1,1", *words, env={"PYTHON": sys.executable})
    places = [(0, "host3", 0, 2, "a b"), (1, "host3", 1, 2, "a b"), (2, "host1", 0, 1, "a b")]
    assert sorted(map(ast.literal_eval, done.stdout.splitlines())) == places, done.stderr


@pytest.mark.parametrize(
    ("slots", "bytes_an_element"),
    [
        ("1,1,1,1", {"float32": 6, "float16": 3, "bfloat16": 3}),  # three quarters of the vector, twice
        ("2,2", {"float32": 4, "float16": 3, "bfloat16": 3}),  # half of it as float32 sums, and half as results
        ("1,1", {"float32": 4, "float16": 3, "bfloat16": 3}),  # the same, dealt round-robin
    ],
)
def test_the_links_carry_no_more_than_they_must(spread, slots, bytes_an_element):
    source = f"""
        import ml_dtypes, numpy as np, psutil
        import mpicoll as mc
        comm, length, found = mc.world(), 1 << 21, {{}}
        def sent():
            comm.barrier()
            return psutil.net_io_counters(pernic=True)["{hosts.LINK}"].bytes_sent
        for dtype in {list(bytes_an_element)}:
            before = sent()
            comm.allreduce(np.ones(length, dtype))
            found[dtype] = float(comm.allreduce((sent() - before) / length, "max"))
        if comm.rank == 0:
            print(found)
    """
    done = spread(slots, source)
    assert ast.literal_eval(done.stdout) == pytest.approx(bytes_an_element, rel=0.08), done.stderr


@pytest.mark.parametrize("length", [1, 1 << 22])
def test_a_killed_rank_ends_the_job(spread, length):
    source = f"""
        import os, signal, threading
        import numpy as np
        import mpicoll as mc
        comm, x = mc.world(), np.zeros({length})
        comm.allreduce(x)
        print("running")
        if comm.rank == 3:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGKILL)).start()
        while True:
            comm.allreduce(x)
    """
    done = spread("2,2", source)
    assert done.returncode != 0 and done.stdout.count("running") == 4 and not done.survivors


@pytest.mark.parametrize("length", [1, 1 << 22])
def test_a_cut_link_is_a_timeout_on_both_sides(spread, tmp_path, length):
    """The link comes back afterwards, since the launcher's own connection to the host runs over it too."""
    source = f"""
        import os, pathlib, subprocess, threading, time
        import numpy as np
        import mpicoll as mc
        comm, x = mc.world(), np.zeros({length})
        def set_link(state):
            subprocess.run(["ip", "link", "set", "{hosts.LINK}", state], check=True)
        comm.allreduce(x)
        comm.timeout = 1
        if comm.rank == 2:
            threading.Timer(0.1, set_link, ["down"]).start()
        try:
            while True:
                comm.allreduce(x)
        except mc.CollectiveTimeout as error:
            try:
                comm.barrier()
            except mc.CollectiveTimeout:
                pathlib.Path(f"{{comm.rank}}.part").write_text(repr((error.missing, str(error))))
                os.rename(f"{{comm.rank}}.part", f"{{comm.rank}}.found")
        while len(list(pathlib.Path().glob("*.found"))) < 4:
            time.sleep(0.05)
        if comm.rank == 2:
            set_link("up")
            raise SystemError("the test is over")
        time.sleep(60)
    """
    done = spread("2,2", source)
    assert done.returncode != 0 and not done.survivors
    for rank in range(4):
        missing, message = ast.literal_eval((tmp_path / f"{rank}.found").read_text())
        assert set(missing) >= ({2, 3} if rank < 2 else {0, 1}) and "timed out after 1 s" in message
