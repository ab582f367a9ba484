"""Lets engines of one shape share their programs, whose lowering is most of a test's time.

They share the verdicts on the CPU's kernels too.

cbjax itself caches nothing but by the lowered program. A test that patches what a program is made
of, or that watches for compiles, has to run under `unshared`.
"""

import contextlib
from unittest import mock

import jax
from flax import nnx

from cbjax.execution.programs import Programs
from cbjax.execution.trial import Trial
from cbjax.models.decoder import Decoder

_lower, _lowered = Programs.lower, {}
_run, _verdicts = Trial.run, {}


def _shared_lower(programs, key):
    plan, config = programs._plan, programs._plan.config
    if type(programs.model) is not Decoder or "mosaic" in str(plan.kernels):
        return _lower(programs, key)
    if nnx.state(programs.model, nnx.LoRAParam):  # Their scales are in no config.
        return _lower(programs, key)
    arrays = tuple(jax.tree.leaves((programs.builder.weights, programs.builder.state)))
    sizes = (
        plan.drafting,
        plan.buckets.max_rows,
        plan.buckets.scored_rows,
        plan.swap and plan.swap.piece_blocks,
    )
    sampler = config.logprobs_mode, tuple(config.logits_processors), repr(config.processor_args)
    facts = (
        key,
        programs.model.config,
        repr(plan.layout),
        repr(plan.kernels),
        arrays,
        sizes,
        sampler,
    )
    if facts not in _lowered:
        _lowered[facts] = _lower(programs, key)
    return _lowered[facts]


def _shared_run(trial, device, options):
    if trial.backend_name != "llvm":
        return _run(trial, device, options)
    if trial not in _verdicts:
        _verdicts[trial] = _run(trial, device, options)
    return _verdicts[trial]


def forget():
    _lowered.clear()


@contextlib.contextmanager
def _patched(lower, run):
    with mock.patch.object(Programs, "lower", lower), mock.patch.object(Trial, "run", run):
        yield


def shared():
    return _patched(_shared_lower, _shared_run)


def unshared():
    return _patched(_lower, _run)
