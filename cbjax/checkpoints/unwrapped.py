"""Tensor names without what PyTorch's wrappers add to them: those of compile, DDP and FSDP."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from cbjax.checkpoints.tensors import Tensors

WRAPPERS = re.compile(
    r"^((module|_orig_mod)\.)+|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)


class Unwrapped(Tensors):
    def __init__(self, stored: Tensors) -> None:
        self._stored, self._stored_names = stored, dict[str, str]()
        for name in stored.headers:
            if (other := self._stored_names.setdefault(WRAPPERS.sub("", name), name)) != name:
                raise ValueError(f"{other} and {name} are the same weight; keep one")
        self.headers = {name: stored.headers[own] for name, own in self._stored_names.items()}

    def read(self, names: Sequence[str]) -> Iterator[Any]:
        return self._stored.read([self._stored_names[name] for name in names])
