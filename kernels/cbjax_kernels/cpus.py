"""The facts about a CPU that decide whether it runs the LLVM kernels, and on what vectors."""

import dataclasses
import functools
import importlib.util
import sys
from typing import Any, Self


@dataclasses.dataclass(frozen=True)
class Cpu:
    """A CPU as the kernels see it. Its `triple`, `name` and `features` are as LLVM names them."""

    triple: str
    name: str
    features: frozenset[str] = dataclasses.field(repr=False)

    @staticmethod
    @functools.cache
    def host() -> "Cpu":
        import llvmlite.binding as llvm  # An engine on a GPU starts without it.

        features = frozenset(name for name, has in llvm.get_host_cpu_features().items() if has)
        return Cpu(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)

    def without(self, *prefixes: str) -> Self:
        """This CPU less the features whose names start so, such as "avx512"."""
        kept = frozenset(name for name in self.features if not name.startswith(prefixes))
        return dataclasses.replace(self, name="generic", features=kept)

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def lanes(self) -> int:
        """The float32 numbers in a vector: 16 with AVX-512, 8 with AVX2, and 4 with NEON."""
        if "avx512bw" in self.features:
            return 16
        return 8 if "avx2" in self.features else 4

    @property
    def registers(self) -> int:
        """How many vectors its registers hold."""
        return 32 if self.is_arm or self.lanes == 16 else 16

    @property
    def has_bfloat16(self) -> bool:
        """Whether it has an instruction that multiplies pairs of bfloat16 numbers."""
        if self.is_arm:
            return "bf16" in self.features
        return self.lanes == 16 and "avx512bf16" in self.features


def llvm_obstacle(device: Any, devices: int = 1) -> str | None:
    """Why no LLVM kernel can run in an engine over so many devices, or None."""
    if device.platform != "cpu":
        return f"they need a CPU, and the device is {device.device_kind}"
    if devices > 1:
        return f"they serve one device, and tensor_parallel is {devices}"
    if sys.platform not in ("linux", "darwin"):
        return f"they need Linux or macOS, and this is {sys.platform}"
    if importlib.util.find_spec("llvmlite") is None:
        return "they need llvmlite, which is not installed"
    cpu = Cpu.host()
    if not cpu.is_arm and not {"avx2", "fma", "f16c"} <= cpu.features:
        return f"they need AVX2 or 64-bit Arm, and the CPU is {cpu.name}"
    return None
