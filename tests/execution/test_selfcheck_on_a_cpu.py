"""A CPU kernel that is wrong never serves."""

import pytest

from cbjax_kernels.attention.llvm import LlvmAttention
from cbjax_kernels.matmuls.llvm import LlvmMatmul
from cbjax_kernels.reductions.llvm import LlvmRowwise
from tests.helpers import exactly, random_prompts
from tests.verdicts import unshared


@pytest.mark.parametrize(
    ("backend", "method", "option"),
    [
        (LlvmAttention, "_attend", "attention"),
        (LlvmMatmul, "run_floats", "matmul"),
        pytest.param(LlvmRowwise, "normalize", "matmul", marks=pytest.mark.slow),
    ],
    ids=["attention", "matmul", "norm"],
)
def test_a_faulty_kernel_gives_way_to_xla(llama, monkeypatch, caplog, backend, method, option):
    right = getattr(backend, method)
    monkeypatch.setattr(backend, method, lambda *inputs: 1.01 * right(*inputs))
    with unshared():
        with llama.engine() as engine:
            assert getattr(engine.config, option) == "xla"
            llama.check_greedy(engine.generate(random_prompts([3, 9]), exactly([4, 4])), [4, 4])
        (warning,) = caplog.records
        assert warning.message.startswith("XLA replaces a kernel")
        with pytest.raises(ValueError, match="the LLVM kernels cannot run"):
            llama.engine(**{option: "llvm"})
