"""Describes a model to the memory arithmetic, which knows only sizes."""

import dataclasses
import functools
import math

import jax.numpy as jnp

from cbjax.config import EngineConfig
from cbjax.models.config import DecoderConfig, LayerConfig
from cbjax.models.recurrent import projected_widths
from cbjax.planning import buckets, peaks
from cbjax.planning.adapter_room import Room, stack_bytes
from cbjax.planning.backends import Backends
from cbjax.planning.defaults import AUTOTUNED_TOKENS, autotune_level
from cbjax.planning.image_room import ImageRoom
from cbjax.planning.plan import Drafting, Limits, Overhead
from cbjax.planning.slots import SlotSizes, history_width, slot_arrays, slot_bytes
from cbjax.scheduling import swap
from cbjax.scheduling.kv_layout import KVLayout, KVShape
from cbjax_kernels import Load, RecurrenceSpec, adapted_workspace


def kv_layout(model: DecoderConfig, page_size: int, dtype: str) -> KVLayout:
    """Lays out the KV of a model's layers, and of its draft layer, in the pool's blocks."""

    def stored(layer: LayerConfig) -> KVShape | int | None:
        spec = layer.attention
        if isinstance(spec, RecurrenceSpec):
            return None
        if layer.kv_from is not None:
            return layer.kv_from
        return KVShape(spec.kv_heads, spec.head_dim, spec.window, spec.latent)

    layers = [layer for layer in (*model.layers, model.draft_layer) if layer]
    return KVLayout.build(list(map(stored, layers)), page_size, jnp.dtype(dtype).itemsize)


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
    has_token_tables: bool
    counters: int
    adapter_rooms: tuple[Room, ...] = ()
    expert_rank: int = 0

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
        """Returns the bytes that an engine with these batch limits needs beside its pool."""
        ladder = self.user.token_buckets or buckets.up_to((), limits.tokens)
        sizes = buckets.Buckets.build(ladder, limits.tokens, self.drafting.sampled(limits.requests))
        recurrent = limits.requests * self._state_bytes + self.cached_state_bytes(limits)
        kept_hidden = sizes.kept_rows * self.model.hidden_size * jnp.dtype(self.dtype).itemsize
        history = history_width(self.user, self.max_len)
        head_peak = peaks.head_peak(
            self._widths, self._compiler, sizes.max_rows, history, sizes.scored_rows
        )
        left_for_drafts = self._left_for_drafts(sizes)
        held = recurrent + self._adapter_bytes + kept_hidden + self._swap_bytes
        held += peaks.WORD * self.counters
        in_layers, in_head = self._adapter_peaks(sizes)
        overhead = Overhead(
            slots=self._slot_bytes(limits) + held,
            layer_peak=left_for_drafts + self._layer_peak(sizes) + in_layers,
            head_peak=left_for_drafts + head_peak + in_head,
            adapters=self._adapter_bytes,
            recurrent=recurrent,
        )
        images = ImageRoom.of(self.user, self.model, self.max_len, sizes)
        if images is None:
            return overhead
        step_peak = overhead.layer_peak + images.step_bytes(self._compiler)
        image_state = images.state_bytes(limits.requests, jnp.dtype(self.dtype).itemsize)
        return dataclasses.replace(
            overhead,
            slots=overhead.slots + image_state,
            layer_peak=max(step_peak, images.peak(self._compiler)),
        )

    def autotuning(self, most_tokens: int) -> int:
        """Returns the bytes that compiling the largest autotuned step takes, if there is one."""
        sizes = most_tokens, min(most_tokens, AUTOTUNED_TOKENS[-1])
        tokens = next((n for n in sizes if autotune_level(self.user.compiler_options, n)), 0)
        if not (self.on_gpu and tokens):
            return 0
        load = Load(tokens, tokens, self._compiler.itemsize, self.max_len)
        hidden = self.model.hidden_size
        experts = (self.backends.experts.workspace(x, hidden, load) for x in self.model.mixtures)
        return peaks.autotuning_peak(self._widths, self._compiler, tokens, max(experts, default=0))

    def swap_plan(self, blocks: int, flops_per_copied_byte: int) -> swap.SwapPlan | None:
        """Returns the sizes and costs by which the scheduler swaps, if it may."""
        host_bytes = self.user.host_cache_bytes
        block_bytes = self.layout.block_bytes
        if not host_bytes:
            return None
        if host_bytes < block_bytes:
            raise ValueError(
                f"host_cache_bytes is {host_bytes}, less than one block of {block_bytes} bytes; "
                "raise it, or set it to 0"
            )
        token_cost, key_cost = self._recomputing_flops()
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

    @property
    def _swap_bytes(self) -> int:
        """Room for a piece on its way to or from the host: it is gathered, and perhaps copied."""
        piece = swap.largest_piece(self.layout.block_bytes, self.user.host_cache_bytes or 0)
        return 2 * max(piece, self._state_bytes) if piece else 0

    @functools.cached_property
    def _adapter_bytes(self) -> int:
        """The stacks, and one more adapter on its way into them."""
        return stack_bytes(self.adapter_rooms, self.user.max_adapters + 1, self.dtype)

    def _adapter_peaks(self, sizes: buckets.Buckets) -> tuple[int, int]:
        """Returns what named adapters add to the layers' peak, and to the head's."""
        if not self.adapter_rooms:
            return 0, 0
        rank = self.user.max_adapters * max(room.total_rank for room in self.adapter_rooms)
        widest = max(max(x.qkv, 2 * x.mlp, self.model.hidden_size) for x in self._widths.layers)
        in_layers = sizes.tokens[-1] * (2 * rank + widest)
        in_head = max(sizes.max_rows, sizes.scored_rows) * (2 * rank + self.model.vocab_size)
        return peaks.WORD * in_layers, peaks.WORD * in_head

    def _slot_bytes(self, limits: Limits) -> int:
        sizes = SlotSizes(
            table_width=self.model.vocab_size if self.has_token_tables else 0,
            max_len=self.max_len,
            max_tokens=limits.tokens,
            max_drafts=self.drafting.max_drafts,
        )
        return limits.requests * slot_bytes(slot_arrays(self.user, self.layout, sizes))

    def _layer_peak(self, sizes: buckets.Buckets) -> int:
        compiler = self._compiler
        tokens = sizes.tokens[-1]
        drafting_rows = min(sizes.max_rows, self.drafting.max_rows)
        decodes = max(sizes.max_rows, drafting_rows * self.drafting.width)
        load = Load(tokens, decodes, compiler.itemsize, self.max_len)
        workspaces = [self._workspaces(load, *layer) for layer in enumerate(self.model.layers)]
        products = [x.workspace(spec, load) for spec, x in self.backends.matmul.items()]
        layers = peaks.layer_peak(self._widths, compiler, tokens, workspaces)
        token_args = tokens * sum(x.nbytes for x in (self.user.model_args or {}).values())
        beside = math.ceil(compiler.margin * (max(products, default=0) + token_args))
        return beside + max(layers, self._verifying_peak(drafting_rows))

    def _left_for_drafts(self, sizes: buckets.Buckets) -> int:
        """Returns what a recurrent model's step leaves for the programs after its sampler."""
        specs = self.model.recurrences.values()
        if not (self.drafting.max_drafts and specs):
            return 0
        hidden = 3 * sizes.tokens[-1] * self.model.hidden_size if self.model.draft_layer else 0
        signals = 2 * sizes.max_rows * sum(x.key_heads * (x.channels + 4 * x.group) for x in specs)
        return self._compiler.itemsize * (hidden + signals)

    def _verifying_peak(self, rows: int) -> int:
        """Returns a recurrent layer's peak in a verify step."""
        spec = next(iter(self.model.recurrences.values()), None)
        if spec is None or not self.drafting.max_drafts:
            return 0
        inputs = 4 * peaks.WORD * self.drafting.width * spec.key_heads * spec.channels
        return self._compiler.with_margin(rows * (3 * spec.state_bytes + inputs))

    def _recomputing_flops(self) -> tuple[int, int]:
        """Returns what computing a token again costs: by itself, and for each key that it sees."""
        hidden = self.model.hidden_size
        for_token = 0
        for_key = 0
        for layer, widths in zip(self.model.layers, self._widths.layers, strict=True):
            for_token += 2 * widths.weights(hidden)
            if layer.experts:
                for_token += 2 * 3 * hidden * layer.experts.chosen * layer.experts.inner
        for index, spec in self.model.attentions.items():
            attending = 4 * self._widths.layers[index].queries
            if spec.window:
                for_token += attending * spec.window
            else:
                for_key += attending
        return for_token, for_key

    def _workspaces(self, load: Load, index: int, layer: LayerConfig) -> tuple[int, int]:
        """Returns the bytes that a layer's attention or recurrence needs, and its experts."""
        experts = 0
        if layer.experts:
            experts = self.backends.experts.workspace(layer.experts, self.model.hidden_size, load)
        if layer.experts and self.expert_rank:
            hidden = self.model.hidden_size
            experts += adapted_workspace(layer.experts, hidden, load.tokens, self.expert_rank)
        spec = layer.attention
        if isinstance(spec, RecurrenceSpec):
            return self.backends.recurrence.workspace(spec, load), experts
        backend = self.backends.attention[self.layout.places[index].group]
        return backend.workspace(spec, self.layout.page_size, load), experts

    def _layer_widths(self, layer: LayerConfig) -> peaks.LayerWidths:
        spec = layer.attention
        if isinstance(spec, RecurrenceSpec):
            keys = 0
            queries = spec.key_heads * spec.group * spec.value_dim
            qkv = spec.key_heads * sum(projected_widths(spec).values())
        else:
            keys = spec.kv_heads * spec.head_dim
            queries = keys * spec.group
            gates = queries if self.model.attention_gate else 0
            qkv = queries + gates + keys * (len(layer.projections) - 1)
        return peaks.LayerWidths(qkv, queries, keys, layer.mlp_size)

    @property
    def _compiler(self) -> peaks.Compiler:
        return peaks.Compiler.of(self.platform, self.dtype, self.backends.floats is not None)

    @functools.cached_property
    def _widths(self) -> peaks.Widths:
        model = self.model
        layers = [self._layer_widths(layer) for layer in model.layers]
        head_dims = {model.layers[i].rotary: x.head_dim for i, x in model.attentions.items()}
        phases = 2 * sum(head_dims.values())  # In float32, which is up to two activations wide.
        # For a layer whose KV is reused, XLA keeps the fused projection.
        lenders = {layer.kv_from for layer in model.layers if layer.kv_from is not None}
        lent = sum(layers[index].qkv for index in lenders)
        per_layer_inputs = len(layers) * model.per_layer_table[1] if model.per_layer_table else 0
        # In int32 for each layer, and in int16 once they are stacked.
        chosen = 3 * sum(layer.experts.chosen for layer in model.layers if layer.experts)
        carried = phases + lent + per_layer_inputs + chosen
        is_sharded = (self.user.tensor_parallel or 1) > 1
        return peaks.Widths(model.vocab_size, model.hidden_size, carried, tuple(layers), is_sharded)
