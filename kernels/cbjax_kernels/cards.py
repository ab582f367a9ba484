"""The facts about an NVIDIA card that decide which kernels it runs, and with what tile sizes."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

KIB = 1024


@dataclasses.dataclass(frozen=True)
class Card:
    """A card as the kernels see it. `shared_memory` is the bytes that one thread block may have."""

    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int

    @classmethod
    def of(cls, device: Any) -> Self:
        capability = cuda_capability(device)
        if capability is None:
            raise ValueError(f"{device.device_kind} is not an NVIDIA GPU")
        return cls(capability, device.core_count, device.shared_memory_per_block_optin)

    @property
    def has_tma(self) -> bool:
        """Whether copies go through the Tensor Memory Accelerator, and not through cp.async."""
        return self.capability >= (9, 0)

    @property
    def has_wgmma(self) -> bool:
        """Whether products are wgmma's, which only Hopper has, and not mma's."""
        return self.capability[0] == 9

    @property
    def has_dependent_launch(self) -> bool:
        """Whether a kernel can be launched while the one before it still runs."""
        return self.capability >= (9, 0)

    @property
    def has_fp8(self) -> bool:
        """Whether it has an instruction that widens 8-bit floats."""
        return self.capability >= (8, 9)

    def shared_memory_each(self, blocks: int) -> int:
        """The bytes for each of several thread blocks on one multiprocessor."""
        return (self.shared_memory + KIB) // blocks - KIB  # CUDA keeps 1 KiB for each block.


# One card of each architecture, to plan or compile for without having it.
ARCHITECTURES = {
    "sm_80": Card((8, 0), 108, 163 * KIB),  # A100
    "sm_86": Card((8, 6), 82, 99 * KIB),  # RTX 3090
    "sm_89": Card((8, 9), 142, 99 * KIB),  # L40S
    "sm_90": Card((9, 0), 132, 227 * KIB),  # H100
    "sm_100": Card((10, 0), 148, 227 * KIB),  # B200
    "sm_120": Card((12, 0), 170, 99 * KIB),  # RTX 5090
}


def cuda_capability(device: Any) -> tuple[int, int] | None:
    """A JAX device's compute capability, or None if it is not an NVIDIA GPU."""
    major, _, minor = getattr(device, "compute_capability", "").partition(".")
    return (int(major), int(minor)) if major.isdigit() else None


def mosaic_obstacle(device: Any, dtype: DTypeLike) -> str | None:
    """Why no Mosaic GPU kernel can run, or None. Each kernel has conditions of its own too."""
    capability = cuda_capability(device) or (0, 0)
    if capability < (8, 0):
        return f"they need an NVIDIA GPU from Ampere on, and the device is {device.device_kind}"
    if jax.__version_info__ < (0, 11, 2):
        return f"they need jax 0.11.2 or later (on Python 3.12), and this is {jax.__version__}"
    if capability[0] == 12 and jax.__version_info__ < (0, 12, 1):
        return (
            "on this card they need jax 0.12.1 or later, since earlier releases make each TMA load "
            f"a call into the driver, and this is {jax.__version__}"
        )
    if jnp.dtype(dtype).itemsize != 2:
        return f"they need bfloat16 or float16, and dtype is {jnp.dtype(dtype).name}"
    return None
