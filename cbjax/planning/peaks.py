"""The bytes that an engine needs beside its weights and its pool.

The counts of arrays are those of XLA's programs for a GPU, and tests hold them to those.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

from cbjax.utils.units import KIB, MIB
from cbjax_kernels.matmuls.xla import is_transposed

WORD = 4  # A float32 or an int32.
# Arrays as large as the logits: in the sampler with every option on, and for prompt logprobs.
SAMPLING_ARRAYS, SCORING_ARRAYS = 3.25, 1.25
GPU_MARGIN = 17 / 16  # For indices, alignment, and the gaps that packing leaves.
CPU_MARGIN = 3  # XLA fuses less there, by amounts that change with each version.
AUTOTUNING_GUARDS = 128 * MIB  # The autotuner puts 8 MiB on either side of each array.


class LayerWidths(NamedTuple):
    """A layer's numbers for each token. `qkv` is the fused projection, and `keys` is K or V."""

    qkv: int
    queries: int
    keys: int
    mlp: int

    def weights(self, hidden: int) -> int:
        return hidden * (self.qkv + self.queries + 3 * self.mlp)


@dataclasses.dataclass(frozen=True)
class Widths:
    """The widths of a model's activations.

    `carried` numbers for each token live through all the layers, beside the hidden state.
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
        widens_weights: Whether it makes a float32 copy of each weight before it starts.
    """

    itemsize: int
    margin: float
    scratch: int
    widens_weights: bool = False

    @classmethod
    def of(cls, platform: str, dtype: str, has_own_matmuls: bool) -> Self:
        if platform == "cpu":
            widens_weights = dtype == "float16" and not has_own_matmuls
            return cls(WORD, CPU_MARGIN, 256 * KIB, widens_weights)
        return cls(WORD if dtype == "float32" else 2, GPU_MARGIN, 40 * MIB)

    def with_margin(self, size: float) -> int:
        return int(size * self.margin) + self.scratch


def layer_peak(
    model: Widths, compiler: Compiler, tokens: int, workspaces: Sequence[tuple[int, int]]
) -> int:
    """A step's highest point. `workspaces` has what each layer's attention and experts need."""
    column = tokens * compiler.itemsize
    highest = max(
        max(
            column * (layer.qkv + 2 * layer.queries + 2 * layer.keys),
            column * 2 * layer.queries + attention,
            column * 3 * layer.mlp + (experts and experts + 2 * column * model.hidden),
        )
        for layer, (attention, experts) in zip(model.layers, workspaces, strict=True)
    )
    weights = sum(layer.weights(model.hidden) for layer in model.layers) * compiler.widens_weights
    # A second hidden state lies in the array that keeps the step's result. An all-reduce adds one.
    throughout = model.hidden * (1 + model.is_sharded) + model.carried
    return compiler.with_margin(column * throughout + highest) + WORD * weights


def autotuning_peak(model: Widths, compiler: Compiler, tokens: int, experts: int) -> int:
    """What XLA takes to time a step's matmuls: new operands, and the results that it compares.

    `experts` is their workspace, which holds the operands of theirs.
    """
    widest = max(max(layer.qkv, layer.queries, 2 * layer.mlp) for layer in model.layers)
    largest = compiler.itemsize * (widest * model.hidden + tokens * (model.hidden + 4 * widest))
    return max(largest, 2 * experts) + AUTOTUNING_GUARDS + 2 * compiler.scratch


def head_peak(model: Widths, compiler: Compiler, rows: int, history: int, scored: int) -> int:
    """The highest of the stages for `rows` that sample, and for `scored` tokens of prompts.

    `history` is the width of the token ids that a row reads.
    """

    def stage(row: float, rows: int = rows) -> int:
        return compiler.with_margin(rows * WORD * (2 * model.hidden + row))

    widened = WORD * model.vocab * model.hidden * compiler.widens_weights
    logits = stage(model.vocab * 9 / 8) + widened  # The draws' noise may be made this early.
    processors = stage(2 * model.vocab + history)  # What one is given, and what it returns.
    gathered = model.is_sharded  # The devices' parts, before they are put in order.
    scoring_arrays = SCORING_ARRAYS + (gathered or is_transposed(model.vocab))
    scoring = stage(scoring_arrays * model.vocab, scored) + widened
    return max(logits, processors, scoring, stage(SAMPLING_ARRAYS * model.vocab))
