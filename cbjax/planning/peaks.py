"""The bytes that an engine needs beside its weights and its pool.

The counts of arrays follow XLA's programs for a GPU, and tests compare the two.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

from cbjax.utils.units import KIB, MIB
from cbjax_kernels.matmuls.xla import is_transposed

WORD = 4  # A float32 or an int32.
# Arrays as large as the logits: in the sampler with every option on, and for prompt logprobs.
SAMPLING_ARRAYS = 3.25
SCORING_ARRAYS = 1.25
GPU_MARGIN = 17 / 16  # For indices, alignment, and the gaps that packing leaves.
CPU_MARGIN = 3  # XLA fuses less there, by amounts that change with each version.
AUTOTUNING_GUARDS = 128 * MIB  # The autotuner puts 8 MiB on either side of each array.


class LayerWidths(NamedTuple):
    """A layer's activations per token. `qkv` is the fused projection, and `keys` is K or V."""

    qkv: int
    queries: int
    keys: int
    mlp: int

    def weights(self, hidden: int) -> int:
        return hidden * (self.qkv + self.queries + 3 * self.mlp)


@dataclasses.dataclass(frozen=True)
class Widths:
    """The widths of a model's activations.

    `carried` is the values per token that stay live through all layers, beside the hidden state.
    """

    vocab: int
    hidden: int
    carried: int
    layers: tuple[LayerWidths, ...]
    is_sharded: bool = False


@dataclasses.dataclass(frozen=True)
class Compiler:
    """How XLA's programs use memory on one kind of device.

    Attributes:
        itemsize: The bytes of an activation.
        margin: The factor over the arrays that are counted here.
        scratch: Bytes that do not depend on the batch, such as cuBLAS's workspace.
        widens_weights: Whether a program starts by making a float32 copy of each weight.
    """

    itemsize: int
    margin: float
    scratch: int
    widens_weights: bool = False

    @classmethod
    def of(cls, platform: str, dtype: str, has_matmul_kernels: bool) -> Self:
        if platform == "cpu":
            widens_weights = dtype == "float16" and not has_matmul_kernels
            return cls(WORD, CPU_MARGIN, 256 * KIB, widens_weights)
        itemsize = WORD if dtype == "float32" else 2
        return cls(itemsize, GPU_MARGIN, 40 * MIB)

    def with_margin(self, size: float) -> int:
        return int(size * self.margin) + self.scratch


def layer_peak(
    model: Widths, compiler: Compiler, tokens: int, workspaces: Sequence[tuple[int, int]]
) -> int:
    """Returns a forward pass's peak bytes, given each layer's (attention, experts) workspaces."""
    column = tokens * compiler.itemsize
    highest = 0
    for layer, (attention, experts) in zip(model.layers, workspaces, strict=True):
        in_projection = column * (layer.qkv + 2 * layer.queries + 2 * layer.keys)
        in_attention = column * 2 * layer.queries + attention
        in_mlp = column * 3 * layer.mlp
        if experts:
            in_mlp += experts + 2 * column * model.hidden
        highest = max(highest, in_projection, in_attention, in_mlp)
    widened = 0
    if compiler.widens_weights:
        widened = WORD * sum(layer.weights(model.hidden) for layer in model.layers)
    # A second hidden state lies in the array that keeps the step's result. An all-reduce adds one.
    hidden_states = 2 if model.is_sharded else 1
    throughout = hidden_states * model.hidden + model.carried
    return compiler.with_margin(column * throughout + highest) + widened


def autotuning_peak(model: Widths, compiler: Compiler, tokens: int, experts: int) -> int:
    """Returns the bytes that XLA takes to time a step's matmuls: new operands and results.

    `experts` is the experts' workspace, which holds the operands of their matmuls.
    """
    widest = max(max(layer.qkv, layer.queries, 2 * layer.mlp) for layer in model.layers)
    largest = compiler.itemsize * (widest * model.hidden + tokens * (model.hidden + 4 * widest))
    return max(largest, 2 * experts) + AUTOTUNING_GUARDS + 2 * compiler.scratch


def head_peak(model: Widths, compiler: Compiler, rows: int, history: int, scored: int) -> int:
    """Returns the peak bytes of sampling `rows` rows, or of scoring `scored` prompt tokens.

    `history` is the width of the token ids that a row reads.
    """

    def stage(row: float, rows: int = rows) -> int:
        return compiler.with_margin(rows * WORD * (2 * model.hidden + row))

    widened = WORD * model.vocab * model.hidden if compiler.widens_weights else 0
    logits = stage(model.vocab * 9 / 8) + widened  # The draws' noise may be made this early.
    processors = stage(2 * model.vocab + history)  # A processor's input and its result.
    scoring_arrays = SCORING_ARRAYS
    if model.is_sharded or is_transposed(model.vocab):
        scoring_arrays += 1  # The logits, before they are put in order.
    scoring = stage(scoring_arrays * model.vocab, scored) + widened
    sampling = stage(SAMPLING_ARRAYS * model.vocab)
    return max(logits, processors, scoring, sampling)
