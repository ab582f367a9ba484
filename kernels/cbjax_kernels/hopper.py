"""What all the Mosaic GPU kernels need. It can be asked on any version of JAX."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def hopper_obstacle(device: Any, dtype: DTypeLike) -> str | None:
    if getattr(device, "compute_capability", None) != "9.0":
        return f"they need a Hopper GPU, and the device is {device.device_kind}"
    if jax.__version_info__ < (0, 11, 2):
        return f"they need jax 0.11.2 or later (on Python 3.12), and this is {jax.__version__}"
    if jnp.dtype(dtype).itemsize != 2:
        return f"they need bfloat16 or float16, and dtype is {jnp.dtype(dtype).name}"
    return None
