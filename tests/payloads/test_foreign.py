import sys
import tracemalloc

import numpy as np
import pytest
from oracle import BFLOAT16, MOVEMENTS, REDUCTIONS, assert_same, expected, inputs

import mpicoll as mc


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def tensor_of(array):
    import torch

    return torch.tensor(array.astype("f4")).bfloat16() if array.dtype == BFLOAT16 else torch.tensor(array)


def assert_tensor(result, wanted):
    import torch

    if wanted is None:
        assert result is None
    else:
        assert type(result) is torch.Tensor
        torch.testing.assert_close(result, tensor_of(wanted), rtol=0, atol=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [np.dtype("f4"), BFLOAT16, np.dtype("i1")], ids=str)
def test_tensors_in_give_tensors_out(each_comm, torch, dtype):
    comm = each_comm
    for name in REDUCTIONS + MOVEMENTS:
        for seed in range(3):  # the later calls are replays
            xs = inputs(2, (5, 3), dtype, seed)
            wanted, call = expected(name, xs, comm.rank), getattr(comm, name)
            x = None if comm.rank and name in ("broadcast", "scatter") else tensor_of(xs[comm.rank])
            assert_tensor(call(x if seed < 2 or x is None else x.T.contiguous().T), wanted)
            out = None if wanted is None else torch.zeros_like(tensor_of(wanted))
            assert call(x, out=out) is out
            assert_tensor(out, wanted)
            tree = call(None if x is None else {"tensor": x, "array": xs[comm.rank]})
            assert_tensor(tree and tree["tensor"], wanted)
            assert_same(tree and tree["array"], wanted)
            assert_same(call(None if x is None else xs[comm.rank]), wanted)
    other, x = 1 - comm.rank, tensor_of(xs[comm.rank])
    assert_tensor(comm.sendrecv(x, other, other), xs[other])
    assert_tensor(comm.sendrecv({"step": 1, "x": x}, other, other)["x"], xs[other])
    assert_tensor(comm.alltoall([x, x])[other], xs[other])
    assert comm.sendrecv(x, other, other, out=x) is x
    assert_tensor(x, xs[other])


@pytest.mark.ranks(2)
def test_tensors_are_not_copied(comm, torch):
    x = torch.ones(4 << 20, dtype=torch.bfloat16)
    comm.allreduce(x, out=x)
    address = x.data_ptr()
    tracemalloc.start()
    comm.allreduce(x, out=x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 and x.data_ptr() == address and bool((x == 4).all())


@pytest.mark.ranks(2)
def test_a_model_its_gradients_and_a_loss(comm, torch):
    torch.manual_seed(comm.rank)
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    copy = comm.broadcast(model)
    assert all(type(one) is torch.nn.Parameter and one.requires_grad for one in copy.parameters())
    parameters = list(model.parameters())
    assert comm.broadcast(parameters, out=parameters) is parameters
    torch.testing.assert_close(comm.broadcast(model.state_dict(), root=1), copy.state_dict())
    loss = (parameters[2] * (comm.rank + 1)).sum()
    loss.backward()
    gradients = [one.grad for one in parameters]
    comm.allreduce(gradients, "mean", out=gradients)
    assert parameters[2].grad.tolist() == [1.5, 1.5]
    assert_tensor(comm.allreduce(loss), np.array(6, "f4"))


@pytest.mark.ranks(2)
def test_awkward_tensors(comm, torch):
    x = torch.tensor([1.0 + comm.rank, 5.0 - comm.rank])
    assert comm.allreduce(x, torch.maximum).tolist() == comm.allreduce([x], torch.maximum)[0].tolist() == [2, 5]
    assert type(comm.allreduce(x if comm.rank else x.numpy())) is (torch.Tensor if comm.rank else np.ndarray)
    assert comm.allreduce(x, dtype=torch.bfloat16).dtype is torch.bfloat16
    lazy = torch.tensor([1j]).conj()
    assert comm.allreduce(lazy).tolist() == [-2j]
    with pytest.raises(TypeError, match="conjugate"):
        comm.allreduce(lazy, out=lazy)
    with pytest.raises(mc.MismatchError, match=r"rank 1: this Tensor cannot be viewed"):
        comm.allreduce(x.to_sparse() if comm.rank else x)
    assert comm.broadcast(x.to_sparse()).is_sparse
    total = comm.allreduce(mc.SparseRows(torch.ones(2, 1, dtype=torch.bfloat16), torch.tensor([1, 1]), 2))
    assert_tensor(total.to_dense(), np.array([[0], [4]], BFLOAT16))
    assert_tensor(mc.reduce_axis(torch.ones(3, 2, dtype=torch.bfloat16), axis=0), np.array([3, 3], BFLOAT16))


class Capsule:
    """An array that offers nothing but DLPack, from a library that offers `from_dlpack`."""

    def __init__(self, array):
        self.__array = array

    def __dlpack__(self, **options):
        return self.__array.__dlpack__(**options)

    def __dlpack_device__(self):
        return 1, 0

    def __array_namespace__(self):
        return sys.modules[__name__]


from_dlpack = Capsule


@pytest.mark.ranks(2)
def test_any_dlpack_array(comm):
    memory = np.full(3, comm.rank + 1.0)
    x = Capsule(memory)
    for result, value in [
        (comm.allreduce(x), 3),
        (comm.broadcast(None if comm.rank else x), 1),
        (comm.allreduce([x])[0], 3),
    ]:
        assert type(result) is Capsule and np.from_dlpack(result).tolist() == [value] * 3
    assert comm.allreduce(x, out=x) is x and memory.tolist() == [3, 3, 3]


def test_nothing_optional_is_imported_for_plain_arrays(job):
    source = """
    import sys, numpy as np, mpicoll as mc
    mc.world().allreduce(np.ones(2)), mc.world().broadcast("text")
    assert not {"torch", "optree"} & set(sys.modules)
    mc.world().allreduce([np.ones(2)])
    assert "torch" not in sys.modules
    """
    finished = job(source, None)
    assert finished.returncode == 0, finished.stderr
