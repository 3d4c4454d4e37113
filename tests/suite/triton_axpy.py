"""Compiles a Triton kernel for the given architecture, and prints its threads per block."""

import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def axpy(x, y, out, a, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < n
    tl.store(out + i, a * tl.load(x + i, mask=inside) + tl.load(y + i, mask=inside), mask=inside)


signature = {"x": "*fp32", "y": "*fp32", "out": "*fp32", "a": "fp32", "n": "i32", "BLOCK": "constexpr"}
source = ASTSource(axpy, signature, constexprs={"BLOCK": 256})
kernel = triton.compile(source, target=GPUTarget("cuda", int(sys.argv[1]), 32))
Path("axpy.ptx").write_text(kernel.asm["ptx"])
Path("axpy.cubin").write_bytes(kernel.asm["cubin"])
print(32 * kernel.metadata.num_warps)
