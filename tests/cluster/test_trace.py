import io
import json
import time

import numpy as np
import pytest

import mpicoll as mc

pytestmark = pytest.mark.ranks(3)


@pytest.fixture(params=["aaa", "aba"])
def traced(request, on_nodes, engine):
    return on_nodes(request.param)


def test_named_algorithms_show_their_pattern(each_comm):
    comm, x = each_comm, np.ones(300_000, np.float32)
    with comm.trace() as trace:
        comm.allreduce(x, algorithm="ring")
        comm.reduce(x, root=1, algorithm="centralized")
        comm.broadcast(x, root=2, algorithm="ring")
    ring, centralized, chain = trace.events
    assert (ring.collective, ring.algorithm) == ("allreduce", "ring")
    assert ring.sent == {(comm.rank + 1) % 3: pytest.approx(x.nbytes * 4 / 3, abs=64)}
    assert centralized.sent == ({} if comm.rank == 1 else {1: x.nbytes})
    assert chain.sent == [{1: x.nbytes}, {}, {0: x.nbytes}][comm.rank]
    assert ring.place.startswith(__file__) and 0 <= ring.waiting < ring.seconds


def test_shared_memory_counts_what_each_peer_reads(on_nodes):
    comm, x = on_nodes("aaa"), np.ones(3 << 16)
    others = {0, 1, 2} - {comm.rank}
    with comm.trace() as trace:
        comm.allreduce(x[:3])
        comm.allreduce(x)
        comm.alltoallv(x[:6], [1, 2, 3])
        comm.gather(x, root=1)
        comm.scan(x)
        comm.barrier()
    assert {event.algorithm for event in trace.events} == {"shared memory"}
    assert [event.sent for event in trace.events] == [
        dict.fromkeys(others, 24),
        dict.fromkeys(others, x.nbytes * 2 // 3),
        {peer: 8 * (peer + 1) for peer in others},
        {peer: x.nbytes for peer in others if peer == 1},
        {peer: x.nbytes for peer in others if peer > comm.rank},
        {},
    ]


def test_every_kind_of_call_is_one_event(traced):
    comm, x, right, left = traced, np.ones(600_000), (traced.rank + 1) % 3, (traced.rank - 1) % 3
    calls = [
        ("allreduce", lambda: comm.allreduce(1.0)),
        ("allreduce", lambda: comm.allreduce(x[::2])),
        ("allreduce", lambda: comm.allreduce(x[:9], np.hypot)),
        ("allreduce", lambda: comm.allreduce(x[:9], "mean", weight=2)),
        ("allreduce", lambda: comm.allreduce(x[:9], exact=True)),
        ("allreduce", lambda: comm.submit(comm.allreduce, x[:9]).result()),
        ("broadcast", lambda: comm.broadcast("text")),
        ("alltoall", lambda: comm.alltoall(["a", "b", "c"])),
        ("sendrecv", lambda: comm.sendrecv(x, right, left)),
    ]
    for name, call in calls:
        call()  # so that it would be replayed
        with comm.trace() as trace:
            call()
        call()
        (event,) = trace.events
        assert event.collective == name and event.algorithm not in ("auto", "none")
        assert comm.allreduce(sum(event.sent.values())) > 0
    assert event.sent == {right: x.nbytes}


def test_parts_are_traced_with_the_ranks_of_the_whole(traced):
    comm, x = traced, np.ones(5)
    earlier = comm.split(0, -comm.rank)
    with comm.trace() as whole:
        later = comm.split(0, -comm.rank)
        with later.trace() as inner:
            for part in (earlier, later, later):
                part.broadcast(x, algorithm="centralized")
            later.allreduce(x), later.allreduce(x)
    assert [event.collective for event in whole.events] == ["split", *["broadcast"] * 3, *["allreduce"] * 2]
    assert whole.events[1].sent == whole.events[2].sent == ({0: 40, 1: 40} if comm.rank == 2 else {})
    assert [event.sent for event in inner.events[:-2]] == [{1: 40, 2: 40} if comm.rank == 2 else {}] * 2


def test_replays_resume_afterwards_and_one_rank_may_trace_alone(on_nodes, monkeypatch):
    comm, x = on_nodes("aba"), np.ones(3)
    comm.allreduce(x)
    if comm.rank == 1:
        with pytest.raises(ZeroDivisionError), comm.trace() as trace:
            int(comm.allreduce(x)[0]) / 0
        assert len(trace.events) == 1
    else:
        comm.allreduce(x)
    with monkeypatch.context() as patch:
        patch.setattr(comm._session, "perform", None)
        assert comm.allreduce(x)[0] == 3


@pytest.mark.parametrize("late", [0, 2])
def test_the_summary_names_the_rank_that_the_others_wait_for(traced, late):
    comm, printed = traced, io.StringIO()
    comm.allreduce(1.0)
    with comm.trace() as trace:
        time.sleep(0.3 * (comm.rank == late))
        comm.allreduce(1.0)
        text = trace.summary(printed)
    (event,) = trace.events
    assert comm.rank == late or event.waiting > 0.7 * event.seconds
    assert f"The slowest is rank {late}:" in text and "allreduce" in text
    assert printed.getvalue() == (text + "\n" if comm.rank == 0 else "")


def test_one_timeline_holds_all_ranks_on_one_clock(comm, tmp_path, monkeypatch):
    clock, path = time.perf_counter, comm.broadcast(tmp_path / "trace.json")
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 1000 * comm.rank)
    with comm.trace() as trace:
        comm.barrier()
        comm.allgather(np.ones(4), algorithm="ring")
    trace.save(path)
    calls = [entry for entry in json.loads(path.read_text())["traceEvents"] if entry["ph"] == "X"]
    assert [(call["pid"], call["name"]) for call in calls] == [
        (r, n) for r in range(3) for n in ("barrier", "allgather")
    ]
    assert calls[1]["args"]["bytes sent"] == {"to rank 1": 64}
    assert all(-1 <= call["ts"] < 100e6 for call in calls)
    with pytest.raises(FileNotFoundError if comm.rank == 0 else mc.RankError):
        trace.save(tmp_path / "missing" / "trace.json")
    assert comm.allreduce(1) == 3
