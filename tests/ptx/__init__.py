"""A simulator that runs Mosaic GPU kernels on a CPU, as the PTX that a card would get.

`bridge.simulated("sm_80")` is the way in. A kernel then passes through these files in turn:

| `compiler.py`   | Mosaic, LLVM and ptxas compile it for an absent card |
| `parser.py`     | Its PTX becomes a list of instructions |
| `instructions/` | Each instruction becomes a function of a warpgroup |
| `host_code.py`  | Its host code runs as far as the launch, and gives the grid and the parameters |
| `launch.py`     | Thread blocks run one after another, on the state in `machine.py` |

The simulator is as unkind as the ISA allows. Memory and registers start as NaN, an asynchronous
copy spoils its target when it starts and lands as late as it may, and `shared_memory.py` and
`global_memory.py` check every access for races. Names in quotes after "ISA:" are sections of
NVIDIA's Parallel Thread Execution ISA.
"""


class Fault(Exception):
    """The kernel did something that would crash or hang a card, or whose result is undefined."""


class Unsupported(Exception):
    """The kernel uses something that the simulator lacks. Add it to `instructions/`."""
