"""Compiles cases for one absent card, and prints the bytes that each one's kernels spill, as JSON.

Mosaic fixes its target for the life of a process.
Usage: python -m tests.kernels.compile_cases TARGET NAME...
"""

import functools
import json
import sys
from unittest import mock

from cbjax.check.dumps import recorded_spills
from cbjax.check.targets import absent_cards, shapes_like
from cbjax_kernels import attention_backend, expert_backend, matmul_backend, recurrence_backend
from cbjax_kernels.attention import selfcheck
from cbjax_kernels.recurrence.selfcheck import recurrence_cases
from tests.kernels.cards import UNPOLISHED
from tests.kernels.cases import ATTENTION, EXPERTS, MATMULS, RECURRENCE

CASES = {
    **{
        name: (case, functools.partial(attention_backend, fp8=case.fp8))
        for name, case in ATTENTION.items()
    },
    **{f"experts-{name}": (case, expert_backend) for name, case in EXPERTS.items()},
    **{f"matmul-{name}": (case, matmul_backend) for name, case in MATMULS.items()},
    **{
        f"recurrence-{name}": (*recurrence_cases(case.spec, case.dtype), recurrence_backend)
        for name, case in RECURRENCE.items()
    },
}
# Those for XLA's own kernels do not reach Mosaic's.
OPTIONS = UNPOLISHED | {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}

if __name__ == "__main__":
    target, *names = sys.argv[1:]
    found = {}
    # The reference would take a third of the time.
    no_reference = mock.patch.object(selfcheck, "dense_attention", lambda spec, q, *rest: q)
    with absent_cards(target) as mesh, no_reference:
        for name in names:
            case, backend = CASES[name]
            program = case.program(backend("mosaic", mesh.devices.item()))
            with recorded_spills() as found[name]:
                program.lower(*shapes_like(case.inputs(), mesh)).compile(OPTIONS)
    print(json.dumps(found))
