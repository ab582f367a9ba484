"""The bytes that an engine needs beside its weights and its pool.

The counts of arrays are read from XLA's compiled programs, and tests hold them to those.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

from cbjax.utils.units import KIB, MIB

WORD = 4  # A float32 or an int32.
AUTOTUNING_GUARDS = 128 * MIB  # The autotuner puts 8 MiB on either side of each array.


class LayerWidths(NamedTuple):
    """Numbers for each token. `qkv` is the fused projection, and `keys` is K or V alone."""

    qkv: int
    queries: int
    keys: int
    mlp: int

    def weights(self, hidden: int) -> int:
        return hidden * (self.qkv + self.queries + 3 * self.mlp)


@dataclasses.dataclass(frozen=True)
class Widths:
    """`carried` numbers for each token live through all the layers, beside the hidden state."""

    vocab: int
    hidden: int
    carried: int
    layers: tuple[LayerWidths, ...]
    is_sharded: bool = False


@dataclasses.dataclass(frozen=True)
class Compiler:
    """What XLA's programs keep at once, on one kind of device and for one model.

    Attributes:
        itemsize: Of activations.
        mlp_bytes: For each of the MLP's numbers: gate, up, and their product.
        logit_arrays: As large as the logits, in the sampler with every option on.
        scoring_arrays: The same for prompt logprobs.
        widens_weights: It makes a float32 copy of each weight before it starts.
        scratch: Bytes that do not depend on the batch, such as cuBLAS's workspace.
    """

    itemsize: int
    mlp_bytes: int
    logit_arrays: float
    scoring_arrays: float
    widens_weights: bool
    scratch: int

    @classmethod
    def of(cls, platform: str, dtype: str, activation: str, jax_version: tuple[int, ...]) -> Self:
        if platform != "cpu":
            itemsize = WORD if dtype == "float32" else 2
            return cls(itemsize, 3 * itemsize, 3.25, 1.25, False, 40 * MIB)
        # A CPU fills an array with each of GELU's constants.
        gelu = activation == "gelu"
        mlp_bytes = 32 if gelu else 12
        if dtype == "bfloat16":  # Until jax 0.11, gate and up come out in float32.
            mlp_bytes = (24 if gelu else 6) if jax_version >= (0, 11) else (32 if gelu else 10)
        logit_arrays = 6.25 if jax_version >= (0, 11) else 8.25
        return cls(WORD, mlp_bytes, logit_arrays, 3.25, dtype == "float16", 256 * KIB)

    def with_margin(self, size: float) -> int:
        """For indices, alignment, and the gaps that packing leaves."""
        return int(size * 17 / 16) + self.scratch


def layer_peak(
    model: Widths, compiler: Compiler, tokens: int, workspaces: Sequence[tuple[int, int]]
) -> int:
    """A step's highest point. `workspaces` has what each layer's attention and experts need."""
    column = tokens * compiler.itemsize
    highest = max(
        max(
            column * (layer.qkv + 2 * layer.queries + 2 * layer.keys),
            column * 2 * layer.queries + attention,
            tokens * compiler.mlp_bytes * layer.mlp
            + (experts and experts + 2 * column * model.hidden),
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
    scoring = stage((compiler.scoring_arrays + gathered) * model.vocab, scored) + widened
    return max(logits, processors, scoring, stage(compiler.logit_arrays * model.vocab))


def slot_bytes(vocab: int, table_entries: int, history: int) -> int:
    """A request's block tables, last token, penalty counts, bias, token ids and two masks."""
    return WORD * (table_entries + 1 + 2 * vocab + history + 2 * mask_words(vocab))


def mask_words(vocab: int) -> int:
    """A constraint's mask has a bit for each token."""
    return -(-vocab // 32)


def history_width(max_len: int) -> int:
    """A power of two, so that nearby length limits share compiled programs."""
    return 1 << (max_len - 1).bit_length()
