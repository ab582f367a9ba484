"""`AdapterSlots`: which version of an adapter lies in each place of the device's stacks."""

import dataclasses

import numpy as np

from cbjax.engine.output_processor import OutputProcessor
from cbjax.engine.output_queue import OutputQueue
from cbjax.execution.features.adapters import LOAD
from cbjax.execution.runner import Runner
from cbjax.model_args import ModelArgs
from cbjax.models.adapter_stacks import NO_ADAPTER
from cbjax.planning.adapter_room import SLOT_ARG
from cbjax.request import NamedAdapter, Request


class AdapterSlots:
    """The gate through which requests enter an engine, each with its adapter's slot.

    A version keeps its slot while any live request has it, even once its name is replaced or
    removed. So more versions than slots may be wanted, and a request then waits here for a slot.
    The stacks are a cache of the host's copies, each uploaded ahead of its first step.
    """

    def __init__(self, runner: Runner, outputs: OutputProcessor, num_slots: int) -> None:
        self._runner = runner
        self._outputs = outputs
        self._slots: list[NamedAdapter | None] = [None] * num_slots
        self._last_request = [-1] * num_slots  # The id of the latest one in each slot.
        self._to_upload: set[int] = set()
        self.waiting: dict[int, tuple[Request, OutputQueue]] = {}
        if num_slots:
            runner.programs.compile(LOAD)  # Now, so that adding an adapter compiles nothing.

    @property
    def num_waiting(self) -> int:
        """The samples that wait for a slot."""
        return sum(len(request.keys) for request, _ in self.waiting.values())

    def add(self, requests: dict[int, Request], queue: OutputQueue) -> None:
        if not self._slots:
            return self._outputs.add(requests, queue, self._runner.weights.version)
        queue.request_ids.update(requests)
        for request_id, request in requests.items():
            self.waiting[request_id] = request, queue
        self._admit()

    def before_step(self) -> None:
        self._admit()
        while self._to_upload:
            slot = self._to_upload.pop()
            if adapter := self._slots[slot]:
                self._runner.run(LOAD, np.int32(slot), adapter.stacks)

    def forget_uploads(self) -> None:
        """Notes that the stacks have been freed."""
        self._to_upload = set(range(len(self._slots)))

    def release(self, request_id: int) -> None:
        """Lets a waiting request in without a slot, for a caller that cancels it at once."""
        if request_id in self.waiting:
            self._enter(request_id, NO_ADAPTER)

    def _admit(self) -> None:
        """Lets in each waiting request whose version has a slot, or can take an idle one."""
        is_full = False
        for request_id, (request, _) in list(self.waiting.items()):
            adapter = request.adapter
            if adapter is None:
                self._enter(request_id, NO_ADAPTER)
                continue
            if adapter not in self._slots and not is_full:
                is_full = not self._take_idle_slot(adapter)
            if adapter in self._slots:
                slot = self._slots.index(adapter)
                self._last_request[slot] = request_id
                self._enter(request_id, slot)

    def _take_idle_slot(self, adapter: NamedAdapter) -> bool:
        """Gives a version the slot that has been idle the longest, if any is idle."""
        in_use = {request.adapter for request in self._outputs.live_requests}
        idle = [slot for slot, x in enumerate(self._slots) if x is None or x not in in_use]
        if not idle:
            return False
        slot = min(idle, key=self._last_request.__getitem__)
        self._slots[slot] = adapter
        self._to_upload.add(slot)
        return True

    def _enter(self, request_id: int, slot: int) -> None:
        request, queue = self.waiting.pop(request_id)
        model_args = ModelArgs(
            {**(request.params.model_args or {}), SLOT_ARG: np.array(slot, "i4")}
        )
        params = dataclasses.replace(request.params, model_args=model_args)
        placed = {request_id: dataclasses.replace(request, params=params)}
        self._outputs.add(placed, queue, self._runner.weights.version)
