"""The least time in which a device could do a workload."""

import dataclasses
import timeit
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from cbjax.bench.workloads import Workload
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.narrow import narrowed
from cbjax.checkpoints.weights import declared_shapes
from cbjax.config import EngineConfig
from cbjax.models.config import DecoderConfig
from cbjax.models.decoder import Decoder, abstract_decoder
from cbjax.models.experts import Experts
from cbjax.models.layers import WHOLE, Linear
from cbjax.parallel.splits import per_device
from cbjax.planning.footprint import kv_layout
from cbjax.utils.device import default_device, default_dtype, nbytes
from cbjax.utils.units import GIB


@dataclasses.dataclass(frozen=True)
class Machine:
    """The devices that are timed on.

    The limits are one device's, in `dtype`: bytes a second, and matmul operations a second.
    """

    platform: str
    device: str
    dtype: str
    bandwidth: float
    matmul_rate: float
    devices: int = 1

    @classmethod
    def measure(
        cls, dtype: str | None, bandwidth: float | None, rate: float | None, devices: int = 1
    ) -> Self:
        """Measures the limits that are not given."""
        device = default_device()
        dtype, small = dtype or default_dtype(device), device.platform == "cpu"
        bandwidth = bandwidth or _bandwidth(GIB // 4 if small else 2 * GIB)
        rate = rate or _matmul_rate(dtype, 1536 if small else 8192)
        return cls(device.platform, device.device_kind, dtype, bandwidth, rate, devices)

    def __str__(self) -> str:
        limits = f"{self.bandwidth / 1e9:,.0f} GB/s, {self.matmul_rate / 1e9:,.0f} GFLOP/s"
        count = f"{self.devices} x " if self.devices > 1 else ""
        return f"{self.dtype} on {count}{self.device} ({limits})"

    def pool_bytes(
        self, model: DecoderConfig, tokens: int, config: EngineConfig | None = None
    ) -> int:
        """Each device's part of a KV pool that holds so many tokens."""
        token = kv_layout(
            per_device(model, self.devices), page_size=1, dtype=self._kv_dtype(config)
        )
        return tokens * token.blocks_for(1) * token.block_bytes

    def least_seconds(
        self,
        subject: DecoderConfig | Checkpoint,
        workload: Workload,
        config: EngineConfig | None = None,
        is_loaded: bool = False,
    ) -> float:
        """Reading the weights or multiplying by them, whichever is slower, plus reading the KV.

        The weights are read once for each token of the longest output, and of the experts only
        those that a step's rows choose. A shared prefix and a prompt with several samples are
        computed once, but read by each sample. Each token reads and writes a recurrent state.
        Several devices share all of it evenly, and communicate in no time. Weights and KV take the
        bytes that they have in an engine with this `config`. `is_loaded` says that the weights are
        the checkpoint's own, which a CPU reads as they are stored.
        """
        checkpoint = subject if isinstance(subject, Checkpoint) else Checkpoint(subject)
        model, config = checkpoint.config, config or EngineConfig()
        shapes = declared_shapes(checkpoint, self.dtype, config.quantization)
        if is_loaded and self.platform == "cpu":
            shapes = narrowed(shapes, checkpoint.packed().headers)
        head_bytes = nbytes((shapes.lm_head or shapes.embed_tokens).matrix)
        prompts, outputs = np.array(workload.lengths()).T
        head, new = model.vocab_size * model.hidden_size, workload.n * outputs.sum()
        rows = workload.n * (len(outputs) - np.bincount(outputs).cumsum()[:-1])  # In each step.
        reading = (layer_bytes(shapes, rows) + head_bytes).sum() / self.bandwidth
        layers = layer_weights(model, np.ones(1)).item()
        operations = 2 * layers * (workload.shared_prefix + prompts.sum() + new) + 2 * head * new

        first, kv_numbers = workload.shared_prefix + prompts, 0
        for spec in model.attentions.values():
            seen = np.arange(workload.longest + 1).clip(0, spec.window or workload.longest).cumsum()
            keys = workload.n * (seen[first + outputs - 1] - seen[first]).sum()
            kv_numbers += spec.sides * keys * spec.kv_heads * spec.head_dim
        decodes = new - workload.n * len(outputs)
        states = 2 * decodes * sum(spec.state_bytes for spec in model.recurrences.values())
        kv_seconds = (
            kv_numbers * jnp.dtype(self._kv_dtype(config)).itemsize + states
        ) / self.bandwidth
        return float(max(reading, operations / self.matmul_rate) + kv_seconds) / self.devices

    def _kv_dtype(self, config: EngineConfig | None) -> Any:
        return (config and config.kv_dtype) or self.dtype


def layer_weights(model: DecoderConfig, rows: np.ndarray) -> np.ndarray:
    """The numbers in all layers that steps of so many rows touch, if routing is even."""
    return layer_bytes(abstract_decoder(model, "float32"), rows) / 4


def layer_bytes(shapes: Decoder, rows: np.ndarray) -> np.ndarray:
    """The same in bytes."""
    total = np.full(rows.shape, float(nbytes(shapes.layers)))
    for _, node in nnx.iter_graph(shapes.layers):
        if isinstance(node, Experts):
            idle = (1 - node.spec.chosen / node.spec.count) ** rows
            total -= idle * nbytes((node.gate_up_proj.weight, node.down_proj.weight))
    return total


def _bandwidth(size: int) -> float:
    """Of an update in place, which reads and writes every byte."""
    return 2 * size / _seconds_a_call(jnp.multiply, jnp.ones(size // 4, jnp.float32), 1.001)


def _matmul_rate(dtype: str, side: int) -> float:
    x = jax.random.normal(jax.random.key(0), (side, side), dtype)  # Zeros would run faster.
    layer = Linear((side, side), WHOLE, dtype, nnx.Rngs(0))  # On a CPU, `jnp.dot` may be slower.
    return 2 * side**3 / _seconds_a_call(lambda x, layer: layer(x), x, layer)


def _seconds_a_call(update: Callable[..., jax.Array], x: jax.Array, operand: object) -> float:
    step, calls = jax.jit(update, donate_argnums=0), 4

    def run() -> None:
        nonlocal x
        for _ in range(calls):
            x = step(x, operand)
        x.block_until_ready()

    return min(timeit.repeat(run, repeat=3, number=1)) / calls
