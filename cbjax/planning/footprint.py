"""Describes a model to the memory arithmetic, which knows only sizes."""

import dataclasses
import functools
import math

import jax.numpy as jnp

from cbjax.config import EngineConfig
from cbjax.models.config import DecoderConfig, LayerConfig
from cbjax.models.recurrent import projected_widths
from cbjax.planning import buckets, peaks
from cbjax.planning.backends import Backends
from cbjax.planning.defaults import AUTOTUNED_TOKENS, autotune_level
from cbjax.planning.plan import Drafting, Limits, Overhead
from cbjax.planning.slots import SlotSizes, history_width, slot_arrays, slot_bytes
from cbjax.scheduling import swap
from cbjax.scheduling.kv_layout import KVLayout, KVShape
from cbjax_kernels import Load, RecurrenceSpec


def kv_layout(model: DecoderConfig, page_size: int, dtype: str) -> KVLayout:
    def kept(layer: LayerConfig) -> KVShape | int | None:
        if isinstance(spec := layer.attention, RecurrenceSpec):
            return None
        own = KVShape(spec.kv_heads, spec.head_dim, spec.window)
        return own if layer.kv_from is None else layer.kv_from

    return KVLayout.build(
        [kept(x) for x in (*model.layers, model.draft_layer) if x],
        page_size,
        jnp.dtype(dtype).itemsize,
    )


@dataclasses.dataclass(frozen=True)
class Footprint:
    """The memory that an engine needs beside its pool, for requests of up to `max_len` tokens."""

    user: EngineConfig
    model: DecoderConfig
    platform: str
    dtype: str
    layout: KVLayout
    backends: Backends
    max_len: int
    drafting: Drafting

    @property
    def on_gpu(self) -> bool:
        return self.platform == "gpu"

    def cached_states(self, limits: Limits) -> int:
        if self.user.max_cached_states is not None:
            return self.user.max_cached_states
        return max(limits.requests // 4, 2) if self.model.recurrences else 0

    def cached_state_bytes(self, limits: Limits) -> int:
        return self.cached_states(limits) * self._state_bytes

    def overhead(self, limits: Limits) -> Overhead:
        layout, model, compiler = self.layout, self._widths, self._compiler
        ladder = self.user.token_buckets or buckets.up_to((), limits.tokens)
        sizes = buckets.Buckets.build(ladder, limits.tokens, self.drafting.sampled(limits.requests))
        tokens, rows = sizes.tokens[-1], sizes.max_rows
        drafting_rows = min(rows, self.drafting.max_rows)
        decodes = max(rows, drafting_rows * self.drafting.width)
        load = Load(tokens, decodes, compiler.itemsize, self.max_len)
        workspaces = [self._workspaces(load, *layer) for layer in enumerate(self.model.layers)]
        products = [x.workspace(spec, load) for spec, x in self.backends.matmul.items()]
        state = self._state_bytes
        recurrent = limits.requests * state + self.cached_state_bytes(limits)
        history = history_width(self.user, self.max_len)
        # A piece on its way to or from the host is gathered, and may be copied once more.
        piece = swap.largest_piece(layout.block_bytes, self.user.host_cache_bytes or 0)
        slot_sizes = SlotSizes(model.vocab, self.max_len, limits.tokens, self.drafting.max_drafts)
        slots = limits.requests * slot_bytes(slot_arrays(self.user, layout, slot_sizes))
        itemsize = jnp.dtype(self.dtype).itemsize
        piece = piece and max(piece, state)
        beside, verifying = self._for_drafts(tokens, rows)
        return Overhead(
            slots=slots + recurrent + sizes.kept_rows * model.hidden * itemsize + 2 * piece,
            layer_peak=beside
            + math.ceil(compiler.margin * max(products, default=0))
            + max(peaks.layer_peak(model, compiler, tokens, workspaces), verifying),
            head_peak=beside + peaks.head_peak(model, compiler, rows, history, sizes.scored_rows),
            recurrent=recurrent,
        )

    def autotuning(self, most_tokens: int) -> int:
        """What compiling the largest step that is autotuned takes, if any is."""
        sizes = most_tokens, min(most_tokens, AUTOTUNED_TOKENS[-1])
        tokens = next((n for n in sizes if autotune_level(self.user.compiler_options, n)), 0)
        if not (self.on_gpu and tokens):
            return 0
        load = Load(tokens, tokens, self._compiler.itemsize, self.max_len)
        hidden = self.model.hidden_size
        experts = (self.backends.experts.workspace(x, hidden, load) for x in self.model.mixtures)
        return peaks.autotuning_peak(self._widths, self._compiler, tokens, max(experts, default=0))

    def swap_plan(self, blocks: int, flops_per_copied_byte: int) -> swap.SwapPlan | None:
        host_bytes, block_bytes = self.user.host_cache_bytes, self.layout.block_bytes
        if not host_bytes:
            return None
        if host_bytes < block_bytes:
            raise ValueError(
                f"host_cache_bytes is {host_bytes}, less than one block of {block_bytes} bytes; "
                "raise it, or set it to 0"
            )
        token_cost = key_cost = 0
        for index, spec in self.model.attentions.items():
            widths, window = self._widths.layers[index], spec.window or 0
            token_cost += 2 * widths.weights(self.model.hidden_size) + 4 * widths.queries * window
            key_cost += 0 if window else 4 * widths.queries
        for experts in (layer.experts for layer in self.model.layers if layer.experts):
            token_cost += 2 * 3 * self.model.hidden_size * experts.chosen * experts.inner
        for index in self.model.recurrences:
            token_cost += 2 * self._widths.layers[index].weights(self.model.hidden_size)
        piece = swap.piece_blocks(block_bytes, blocks, host_bytes)
        return swap.SwapPlan(
            piece_blocks=piece,
            pieces=host_bytes // (piece * block_bytes),
            piece_cost=piece * block_bytes * flops_per_copied_byte,
            token_cost=token_cost,
            key_cost=key_cost,
            state_pieces=math.ceil(self._state_bytes / (piece * block_bytes)),
        )

    @property
    def _state_bytes(self) -> int:
        return sum(spec.state_bytes for spec in self.model.recurrences.values())

    def _for_drafts(self, tokens: int, rows: int) -> tuple[int, int]:
        """What a step leaves for the programs after its sampler, and a recurrent layer's peak."""
        specs, compiler = list(self.model.recurrences.values()), self._compiler
        if not (self.drafting.max_drafts and specs):
            return 0, 0
        hidden = 3 * tokens * self.model.hidden_size * bool(self.model.draft_layer)
        signals = 2 * rows * sum(x.key_heads * (x.channels + 4 * x.group) for x in specs)
        inputs = 4 * peaks.WORD * self.drafting.width * specs[0].key_heads * specs[0].channels
        verifying = min(rows, self.drafting.max_rows) * (3 * specs[0].state_bytes + inputs)
        return compiler.itemsize * (hidden + signals), compiler.with_margin(verifying)

    def _workspaces(self, load: Load, index: int, layer: LayerConfig) -> tuple[int, int]:
        backends, spec, hidden = self.backends, layer.attention, self.model.hidden_size
        experts = backends.experts.workspace(layer.experts, hidden, load) if layer.experts else 0
        if isinstance(spec, RecurrenceSpec):
            return backends.recurrence.workspace(spec, load), experts
        backend = backends.attention[self.layout.places[index].group]
        return backend.workspace(spec, self.layout.page_size, load), experts

    def _layer_widths(self, layer: LayerConfig) -> peaks.LayerWidths:
        if isinstance(spec := layer.attention, RecurrenceSpec):
            keys, queries = 0, spec.key_heads * spec.group * spec.value_dim
            qkv = spec.key_heads * sum(projected_widths(spec).values())
        else:
            keys = spec.kv_heads * spec.head_dim
            queries = keys * spec.group
            qkv = queries * (1 + self.model.attention_gate) + keys * (len(layer.projections) - 1)
        return peaks.LayerWidths(qkv, queries, keys, layer.mlp_size)

    @property
    def _compiler(self) -> peaks.Compiler:
        return peaks.Compiler.of(self.platform, self.dtype, self.backends.floats is not None)

    @functools.cached_property
    def _widths(self) -> peaks.Widths:
        model, layers = self.model, list(map(self._layer_widths, self.model.layers))
        # In float32, which is up to two activations wide.
        phases = 2 * sum(
            {model.layers[i].rotary: x.head_dim for i, x in model.attentions.items()}.values()
        )
        # For a layer whose KV is reused, XLA keeps the fused projection.
        lent = sum(layers[i].qkv for i in {x.kv_from for x in model.layers} if i is not None)
        own_inputs = len(layers) * model.per_layer_table[1] if model.per_layer_table else 0
        # In int32 for each layer, and in int16 once they are stacked.
        chosen = 3 * sum(layer.experts.chosen for layer in model.layers if layer.experts)
        carried = phases + lent + own_inputs + chosen
        is_sharded = (self.user.tensor_parallel or 1) > 1
        return peaks.Widths(model.vocab_size, model.hidden_size, carried, tuple(layers), is_sharded)
