"""PyTorch's side of the plugin, whose path is the argument."""

import ctypes
import sys

import torch

POINTER = ctypes.c_void_p
FRESH, USED = b"dltensor_versioned", b"used_dltensor_versioned"


def declare(function, result, *params):
    function.restype, function.argtypes = result, params
    return function


plugin, python = ctypes.PyDLL(sys.argv[1]), ctypes.pythonapi
declare(plugin.saxpy, POINTER, ctypes.c_float, POINTER, POINTER, POINTER)
declare(plugin.full, POINTER, ctypes.c_uint16, ctypes.c_float, POINTER)
declare(plugin.bytes_in_use, ctypes.c_size_t)
declare(python.PyCapsule_GetPointer, POINTER, ctypes.py_object, ctypes.c_char_p)
declare(python.PyCapsule_SetName, ctypes.c_int, ctypes.py_object, ctypes.c_char_p)
declare(python.PyCapsule_New, ctypes.py_object, POINTER, ctypes.c_char_p, POINTER)


def stream():
    return torch.cuda.current_stream().cuda_stream


def give(tensor):
    capsule = tensor.__dlpack__(stream=stream() or 1, max_version=(1, 0))
    pointer = python.PyCapsule_GetPointer(capsule, FRESH)
    python.PyCapsule_SetName(capsule, USED)
    return pointer


def take(pointer):
    assert pointer, "the plugin failed"
    return torch.from_dlpack(python.PyCapsule_New(pointer, FRESH, None))


def saxpy(a, x, y):
    return take(plugin.saxpy(a, give(x), give(y), stream()))


def eagerly():
    x = torch.arange(1 << 20, device="cuda", dtype=torch.float32).reshape(-1, 4)
    y = torch.zeros_like(x)
    torch.cuda._sleep(20_000_000)
    y += 1
    back = saxpy(2, x, y)
    assert back.data_ptr() == y.data_ptr() and back.shape == y.shape
    del y
    assert torch.equal(back, 2 * x + 1)
    assert plugin.saxpy(2, give(x.t()), give(back.t()), stream()) is None

    theirs = take(plugin.full(512, 1.5, stream()))
    assert theirs.sum().item() == 1.5 * 512 * 512
    assert plugin.bytes_in_use() == 4 * 512 * 512


def in_a_graph(side):
    x, y = torch.ones(1000, device="cuda"), torch.zeros(1000, device="cuda")
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        saxpy(2, x, y).mul_(10)
    assert y.sum().item() == 0
    graph.replay()
    graph.replay()
    assert y.unique().tolist() == [220]


torch.zeros(1, device="cuda")
side = torch.cuda.Stream()
level = torch.cuda.memory_allocated()
eagerly()
with torch.cuda.stream(side):
    eagerly()
in_a_graph(side)
assert plugin.bytes_in_use() == 0
assert torch.cuda.memory_allocated() == level, torch.cuda.memory_allocated() - level
print("PyTorch", torch.__version__, "passed")
