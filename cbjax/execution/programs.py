"""An engine's compiled programs: which exist, and how each is lowered and compiled."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax import ShapeDtypeStruct as Shape

from cbjax.device import nbytes
from cbjax.execution import sampler
from cbjax.execution.batch import BatchShape
from cbjax.execution.options import Options, Variant
from cbjax.execution.state import State
from cbjax.execution.steps import STEPS
from cbjax.models.decoder import Decoder
from cbjax.resolve import Plan
from cbjax_kernels import select_backend

Weights = list[Array]


class Key(NamedTuple):
    """A kind of step and its padded token count, or a sampler variant and its padded rows."""

    kind: str | Variant
    size: int


LOAD_TOKEN_TABLES = Key("load_token_tables", 1)


class Programs:
    """Each program maps (weights, state, *inputs) to (state, result), with `state` donated.

    Only the shapes of `model` matter here, and `device` may be one that is merely described.
    """

    def __init__(self, model: Decoder, plan: Plan, device: Any) -> None:
        self._plan, self._config = plan, model.config
        self._backends = [select_backend(name, device) for name in plan.backends]
        self.sharding = jax.NamedSharding(jax.sharding.Mesh([device], "device"), jax.P())
        self.empty_state = functools.partial(
            State.zeros, plan, model.config.vocab_size, device.platform
        )
        # Programs take a flat list of weights: flattening a module would slow every dispatch.
        self._weights, self._structure = jax.tree.flatten(self._abstract(model))
        self._state = self._abstract(jax.eval_shape(self.empty_state))
        self._compiled: dict[Key, Any] = {}

    @property
    def compiles(self) -> int:
        return len(self._compiled)

    def __getitem__(self, key: Key) -> Callable[..., tuple[State, Any]]:
        if key not in self._compiled:
            self._compile(key, self.lower(key))
        return self._compiled[key]

    def keys(self) -> list[Key]:
        """All that this engine can ever need."""
        buckets = self._plan.buckets
        decodes = buckets.decodes if self._plan.config.decode_fast_path else ()
        return [
            *(Key(kind, size) for kind in ("mixed", "prefill") for size in buckets.tokens),
            *(Key("decode", size) for size in decodes),
            *(Key(variant, size) for variant in Variant for size in buckets.sampled),
            LOAD_TOKEN_TABLES,
        ]

    def compile_all(self) -> None:
        # Lowering stays serial and in order: on jax 0.11 the persistent cache's keys depend on it.
        missing = [key for key in self.keys() if key not in self._compiled]
        threads = ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "cbjax-compile")
        try:
            for job in [threads.submit(self._compile, key, self.lower(key)) for key in missing]:
                job.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def batch_shape(self, key: Key) -> BatchShape:
        return BatchShape(key.size, min(key.size, self._plan.buckets.max_rows), self._plan.layout)

    def lower(self, key: Key) -> jax.stages.Lowered:
        if key == LOAD_TOKEN_TABLES:
            return self._lower_load_token_tables()
        if isinstance(key.kind, Variant):
            return self._lower_head(key.kind, key.size)
        return self._lower_step(key.kind, self.batch_shape(key))

    def _lower_step(self, kind: str, shape: BatchShape) -> jax.stages.Lowered:
        def step(weights: Weights, state: State, packed: Array) -> tuple[State, Array]:
            model, places = jax.tree.unflatten(self._structure, weights), self._plan.layout.places
            state, hidden = STEPS[kind](
                model, state, shape.unpack(packed), places=places, backends=self._backends
            )
            # One shape for all buckets, so that head programs add to the steps and not multiply.
            return state, jnp.pad(hidden, ((0, self._plan.buckets.max_rows - shape.rows), (0, 0)))

        return self._lower(step, Shape((shape.size,), jnp.int32))

    def _lower_head(self, variant: Variant, rows: int) -> jax.stages.Lowered:
        def head(weights: Weights, state: State, hidden: Array, options: Array) -> Any:
            logits = jax.tree.unflatten(self._structure, weights).logits(hidden[:rows])
            return sampler.sample(state, logits, Options.unpack(options), variant)

        hidden = Shape((self._plan.buckets.max_rows, self._config.hidden_size), self._plan.dtype)
        return self._lower(head, hidden, Shape((rows, len(Options._fields)), jnp.int32))

    def _lower_load_token_tables(self) -> jax.stages.Lowered:
        def load(weights: Weights, state: State, *slot_and_tables: Array) -> tuple[State, None]:
            return sampler.load_token_tables(state, *slot_and_tables), None

        row = (self._config.vocab_size,)
        return self._lower(
            load, Shape((), jnp.int32), Shape(row, jnp.int32), Shape(row, jnp.float32)
        )

    def _lower(self, program: Callable[..., Any], *inputs: Shape) -> jax.stages.Lowered:
        arguments = self._weights, self._state, *self._abstract(inputs)
        return jax.jit(program, donate_argnums=1).lower(*arguments)

    def _compile(self, key: Key, lowered: jax.stages.Lowered) -> None:
        compiled: Any = lowered.compile(dict(self._plan.config.compiler_options or {}))
        if compiled.memory_analysis().alias_size_in_bytes < nbytes(self._state):
            raise RuntimeError(f"the program for {key} would copy the KV pool on every step")
        self._compiled[key] = compiled

    def _abstract(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: Shape(x.shape, x.dtype, sharding=self.sharding), tree)
