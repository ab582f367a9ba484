"""Lets engines of one shape share their programs, whose lowering is most of a test's time.

cbjax itself caches nothing but by the lowered program. A test that patches what a program is made
of, or that watches for compiles, has to run under `unshared`.
"""

from unittest import mock

import jax
from flax import nnx

from cbjax.execution.programs import Programs
from cbjax.models.decoder import Decoder

_lower, _lowered = Programs.lower, {}


def _shared_lower(programs, key):
    plan, config = programs._plan, programs._plan.config
    if type(programs.model) is not Decoder or set(plan.kernels.summary.values()) != {"xla"}:
        return _lower(programs, key)
    if nnx.state(programs.model, nnx.LoRAParam):  # Their scales are in no config.
        return _lower(programs, key)
    arrays = tuple(jax.tree.leaves((programs._weights, programs._state)))
    sizes = (
        plan.drafting,
        plan.buckets.max_rows,
        plan.buckets.scored_rows,
        plan.swap and plan.swap.piece_blocks,
    )
    sampler = config.logprobs_mode, tuple(config.logits_processors), repr(config.processor_args)
    facts = (
        key,
        programs._by_layer,
        programs.model.config,
        repr(plan.layout),
        arrays,
        sizes,
        sampler,
    )
    if facts not in _lowered:
        _lowered[facts] = _lower(programs, key)
    return _lowered[facts]


def forget():
    _lowered.clear()


def shared():
    return mock.patch.object(Programs, "lower", _shared_lower)


def unshared():
    return mock.patch.object(Programs, "lower", _lower)
