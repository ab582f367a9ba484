"""Runs one comparison of the self-check, and names the kernel if it crashes or hangs the device."""

import logging
import math
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

from cbjax.planning.defaults import AUTOTUNE_LEVEL
from cbjax.planning.plan import KernelPart
from cbjax_kernels.comparison import TOLERANCE, Case

logger = logging.getLogger("cbjax")

HANG_SECONDS = 30  # For a program that is already compiled, and has milliseconds of work.
# The option that avoids each part. Attention's also covers recurrent layers.
WORKAROUNDS: dict[KernelPart, str] = {
    "experts": "experts='xla'",
    "matmul": "matmul='xla'",
    "loops": "cuda_graphs=False",
}


class DeviceLostError(RuntimeError):
    """A trial has crashed or hung the device, which this process cannot use again."""


class Verdict(NamedTuple):
    """A trial's relative error, and what is wrong, if anything is."""

    error: float
    fault: str | None


class Trial(NamedTuple):
    """One comparison of a part's back end with the reference."""

    part: KernelPart
    name: str
    case: Case
    backend_name: str
    backend: object

    def run(self, device: jax.Device, compiler_options: Mapping[str, Any]) -> Verdict:
        """Compiles and runs the trial. Raises `DeviceLostError` if the device is left unusable."""
        logger.info(f"checking {self.name}")  # If the driver aborts the process, this is the clue.
        # Autotuning would compete with the weights for memory, and only tunes the reference.
        options = {**compiler_options, AUTOTUNE_LEVEL: 0}
        _finish_queued_work(device)  # So that earlier work's time or failure is not blamed here.
        try:
            inputs = self.case.inputs()
            with jax.default_device(device):
                program = self.case.program(self.backend).lower(*inputs).compile(options)
            error = self._unless_it_hangs(lambda: self._worst_error(program, inputs, device))
        except DeviceLostError:
            raise
        except Exception as failure:  # Lowering, ptxas and the driver raise different types.
            cause = f"{type(failure).__name__}: {str(failure).strip()}".splitlines()[0]
            if not _is_usable(device):
                raise self._device_lost(f"crashed the device with {cause}") from failure
            return Verdict(math.inf, f"{self.name} failed its self-check with {cause}")
        allowed = TOLERANCE[self.case.dtype]
        if error <= allowed:
            return Verdict(error, None)
        found = f"an error of {error:.2g}, above {allowed}" if error < math.inf else "NaN"
        return Verdict(error, f"{self.name} failed its self-check with {found}")

    def _worst_error(
        self, program: jax.stages.Compiled, inputs: tuple[Any, ...], device: jax.Device
    ) -> float:
        # Each run has separate buffers, so that XLA has to update the CUDA graph between them.
        copies = [jax.device_put(inputs, device) for _ in range(self.case.runs)]
        return max(float(program(*copy)) for copy in copies)

    def _unless_it_hangs(self, work: Callable[[], float]) -> float:
        """Returns the result of `work`, or raises `DeviceLostError` after `HANG_SECONDS`."""
        result: Future[float] = Future()

        def run() -> None:
            try:
                result.set_result(work())
            except Exception as failure:
                result.set_exception(failure)

        # Nothing can stop a kernel, and Python would wait for an executor's thread at exit.
        thread = threading.Thread(target=run, name="cbjax-trial", daemon=True)
        thread.start()
        thread.join(HANG_SECONDS)
        if not result.done():
            error = self._device_lost(f"has hung the device for {HANG_SECONDS} s")
            logger.error(error)  # The thread that loads the weights may be stuck too.
            raise error
        return result.result()

    def _device_lost(self, event: str) -> DeviceLostError:
        workaround = WORKAROUNDS.get(self.part, "attention='xla'")
        if self.backend_name == "xla" and self.part != "loops":
            return DeviceLostError(f"in the self-check, XLA's {self.name} {event}")
        return DeviceLostError(
            f"in the self-check, {self.name} {event}; start a new process with {workaround}"
        )


def _finish_queued_work(device: jax.Device) -> None:
    """Runs a small program, which a device starts only after all earlier ones."""
    (jax.device_put(np.int32(0), device) + 1).block_until_ready()


def _is_usable(device: jax.Device) -> bool:
    """Returns whether the device still works. After a crash, CUDA fails every later call."""
    try:
        _finish_queued_work(device)
    except jax.errors.JaxRuntimeError:
        return False
    return True
