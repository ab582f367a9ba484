"""Lets the tests' engines share the self-check's verdicts on the CPU's kernels.

Programs are shared only as users' are: through JAX's persistent cache, by their lowered text.
A test that patches a kernel, or that watches for compiles, has to run under `unshared`.
"""

from unittest import mock

from cbjax.execution.trial import Trial

_run = Trial.run
_verdicts = {}


def _shared_run(trial, device, options):
    if trial.backend_name != "llvm":
        return _run(trial, device, options)
    if trial not in _verdicts:
        _verdicts[trial] = _run(trial, device, options)
    return _verdicts[trial]


def shared():
    return mock.patch.object(Trial, "run", _shared_run)


def unshared():
    return mock.patch.object(Trial, "run", _run)
