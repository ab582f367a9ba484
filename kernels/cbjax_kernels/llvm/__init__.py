"""CPU kernels that are written in Python, traced to LLVM, and called through XLA's FFI.

| `tracing.py` | Numbers, vectors, arrays and loops, whose operations emit LLVM's instructions |
| `vectors.py` | What is built from those: loads of narrow floats, `exp`, sums and transposes |
| `launch.py`  | Compiles a kernel's stages, and calls them from JAX |
| `ffi.py`     | The structures in which XLA hands a kernel its buffers and its threads |
| `threads.py` | Shares a stage's items among those threads |
| `weights.py` | The product with a stored weight, for the matmul and the experts |

This kernel doubles each row of a matrix whose width is a multiple of the CPU's vectors:

    def double(row, x, out):
        width = x.shape(1)
        for column in loop(0, width, cpu.lanes):
            out.store(row * width + column, 2 * x.load(row * width + column, cpu.lanes))

    kernel = Kernel(cpu, [Stage(double, items=lambda x, out: x.shape(0))], ["float32"] * 2, 1)
    (doubled,) = kernel(x, results=[x])
"""
