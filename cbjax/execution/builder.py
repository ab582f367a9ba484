"""`ProgramBuilder`: what an engine's programs are made from, and the programs of the plain path."""

import functools
from typing import Any, TypeVar

import jax
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding

from cbjax.execution.batch import BatchShape
from cbjax.execution.features.adapters import with_adapters
from cbjax.execution.placement import LastHidden
from cbjax.execution.program import Leaves, Program, shaped
from cbjax.execution.sampler import sampler
from cbjax.execution.sampler.options import table_width
from cbjax.execution.state import State
from cbjax.execution.steps import Step, StepResult
from cbjax.models.decoder import Decoder
from cbjax.models.forward import logits_of
from cbjax.models.hook_traces import HookTracer
from cbjax.models.hooks import hooks_of
from cbjax.models.layers import Linear
from cbjax.models.lora import Adapter
from cbjax.models.packing import multiplied
from cbjax.models.protocol import Module, config_of, without_dropout
from cbjax.parallel.layers import MatmulSplit, RecurrenceSplit, own_matrix, pool_spec
from cbjax.parallel.splits import gathered, shapes_on
from cbjax.planning.backends import Backends
from cbjax.planning.plan import Plan
from cbjax.planning.program_keys import ProgramKey, StepKind, Task, Variant
from cbjax_kernels import Packed

T = TypeVar("T")

PAGES_AT_ONCE = 1024  # The block table entries that `Task.SET_PAGES` takes.


class ProgramBuilder:
    """The model, plan and shapes that programs are traced with.

    Only the shapes of `model` matter here, and the devices of `mesh` may be merely described.

    Attributes:
        weights, state: The shapes of every program's first two arguments. The weights are a flat
            list, since flattening a module would slow every dispatch.
    """

    def __init__(self, model: Module, plan: Plan, mesh: Mesh) -> None:
        device = mesh.devices.flat[0]
        self.plan = plan
        self.mesh = mesh
        self.config = config_of(model)
        self.backends = Backends.of(plan.kernels, device, plan.config)
        self.replicated = NamedSharding(mesh, jax.P())
        self.state_shardings = self._state_shardings()
        self.model = shapes_on(mesh, model)
        self.weights, self._structure = jax.tree.flatten(self._for_steps(self.model))

        self.zero_state = functools.partial(
            State.zeros, plan, self.config, device.platform, mesh.size
        )
        shapes = jax.eval_shape(self.zero_state)
        shardings = jax.tree.broadcast(self.state_shardings, shapes)
        self.state: State = jax.tree.map(lambda x, to: x.update(sharding=to), shapes, shardings)
        self._batch_shapes: dict[ProgramKey, BatchShape] = {}

    def plain_program(self, key: ProgramKey) -> Program:
        """Defines a forward pass, a sampler, or the program that uploads block table entries."""
        if isinstance(key.kind, Variant):
            return self._sampler(key.kind, key.size)
        if key.kind == Task.SET_PAGES:
            return self._set_pages(self.batch_shape(key))
        return self._forward_pass(self.step(StepKind(key.kind)), self.batch_shape(key))

    def step(self, kind: StepKind) -> Step:
        return Step(
            kind=kind,
            plan=self.plan,
            config=self.config,
            places=self.plan.layout.places,
            backends=self.backends,
            mesh=self.mesh.abstract_mesh,
            max_rows=self.plan.buckets.max_rows,
            width=self.plan.drafting.width,
        )

    def batch_shape(self, key: ProgramKey) -> BatchShape:
        if key not in self._batch_shapes:
            self._batch_shapes[key] = self._new_batch_shape(key)
        return self._batch_shapes[key]

    def model_with(self, weights: Leaves) -> Any:
        """Makes the module again from a program's first argument."""
        return jax.tree.unflatten(self._structure, weights)

    def logits(self, weights: Leaves, state: State, hidden: Array, slots: Array) -> Array:
        """Runs the head over hidden states, each of which is of the sample in its slot."""
        model = with_adapters(self.model_with(weights), self.plan, self.backends, state, slots)
        return gathered(logits_of(model, hidden), self.mesh)

    def placed(self, shapes: T) -> T:
        """Puts on every device those of a program's inputs that name no sharding."""
        return jax.tree.map(lambda x: x.update(sharding=x.sharding or self.replicated), shapes)

    def _forward_pass(self, run: Step, shape: BatchShape) -> Program:
        def step(weights: Leaves, state: State, packed: Array) -> tuple[State, StepResult]:
            return run(self.model_with(weights), state, shape.unpack(packed))

        return Program(step, (shaped((shape.size,)),))

    def _sampler(self, variant: Variant, rows: int) -> Program:
        config = self.plan.config

        def head(
            weights: Leaves, state: State, last_hidden: LastHidden, options: Array
        ) -> tuple[State, object]:
            hidden, slots, lengths, drafts = jax.tree.map(lambda x: x[:rows], last_hidden)
            logits = self.logits(weights, state, hidden, slots)
            return sampler.sample(state, logits, slots, lengths, drafts, options, variant, config)

        max_rows = self.plan.buckets.max_rows
        last_hidden = LastHidden(
            hidden=shaped((max_rows, self.config.hidden_size), self.plan.dtype),
            slots=shaped((max_rows,)),
            lengths=shaped((max_rows,)),
            drafts=shaped((max_rows,)) if self.plan.drafting.max_drafts else None,
        )
        options = shaped((self.plan.max_requests, table_width(config)))
        return Program(head, (last_hidden, options))

    def _set_pages(self, shape: BatchShape) -> Program:
        def set_pages(weights: Leaves, state: State, packed: Array) -> tuple[State, None]:
            return state.with_pages(shape.unpack(packed).new_pages), None

        return Program(set_pages, (shaped((shape.size,)),))

    def _new_batch_shape(self, key: ProgramKey) -> BatchShape:
        layout = self.plan.layout
        if key.kind == Task.SET_PAGES:
            return BatchShape(tokens=0, rows=0, pages=PAGES_AT_ONCE, layout=layout)
        rows = min(key.size, self.plan.buckets.max_rows)
        pages = rows + key.size // layout.page_size
        if key.kind != StepKind.VERIFY:
            return BatchShape(key.size, rows, pages, layout)
        drafting = self.plan.drafting
        return BatchShape(
            key.size, min(rows, drafting.max_rows), pages, layout, drafting.max_drafts
        )

    def _state_shardings(self) -> Any:
        """Returns a `State` that has a sharding in place of each field."""
        shardings: dict[str, Any] = dict.fromkeys(State._fields, self.replicated)
        shardings["pool"] = NamedSharding(self.mesh, pool_spec(self.mesh))
        for spec in self.config.recurrences.values():
            split = RecurrenceSplit.of(spec, self.mesh)
            shardings["recurrent"] = NamedSharding(self.mesh, split.states)
        return State(**shardings)

    def _for_steps(self, model: Module) -> Module:
        """Returns a copy with no dropout and frozen hooks, whose matmuls go to the back ends."""
        copy = without_dropout(model)
        if not isinstance(copy, Decoder):
            return copy
        mesh = self.mesh.abstract_mesh
        if self.backends.floats:
            for _, node in nnx.iter_graph(copy):
                if isinstance(node, Linear | Adapter):
                    node.product = MatmulSplit(mesh, jax.P(), self.backends.floats)
                if isinstance(node, Linear):
                    node.row_dtype = self.plan.dtype
        for linear in multiplied(copy).values():
            weight = linear.matrix
            if isinstance(weight, Packed):
                backend = self.backends.matmul[own_matrix(weight)]
                linear.product = MatmulSplit(mesh, weight.values.sharding.spec, backend)
        if hooks_of(copy):
            token_counts = {*self.plan.buckets.tokens, *self.plan.buckets.decodes}
            with jax.sharding.use_abstract_mesh(mesh):
                copy.layer_hooks = HookTracer(copy, self.plan.config).frozen(token_counts)
        return copy
