"""Gives each engine a process of its own, since neither JAX nor PyTorch gives a card back."""

import multiprocessing
import pkgutil
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

_built: dict[str, Any] = {}


@contextmanager
def process(apart: bool) -> Iterator[Callable[..., Any]]:
    """Yields `call(function, *arguments)`, which runs in a new process if `apart`, or else here."""
    if not apart:
        yield lambda function, *arguments: function(*arguments)
        _built.clear()
        return
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        yield lambda function, *arguments: child.submit(function, *arguments).result()


def build(name: str, *arguments: Any) -> None:
    """Keeps an instance of the class of this dotted name, which only this process imports."""
    _built["engine"] = pkgutil.resolve_name(name)(*arguments)


def run(*arguments: Any) -> Any:
    return _built["engine"].run(*arguments)
