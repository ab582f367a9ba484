"""Gives each engine a process of its own, since neither JAX nor PyTorch gives a card back."""

import multiprocessing
import os
import pkgutil
import threading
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
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _end_with_parent) as child:
        yield lambda function, *arguments: child.submit(function, *arguments).result()


def _end_with_parent() -> None:
    """Or Ctrl-C would leave it waiting for work, with the card's memory."""

    def wait(parent: Any) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait, args=[multiprocessing.parent_process()], daemon=True).start()


def build(name: str, *arguments: Any) -> None:
    """Keeps an instance of the class of this dotted name, which only this process imports."""
    _built["engine"] = pkgutil.resolve_name(name)(*arguments)


def run(*arguments: Any) -> Any:
    return _built["engine"].run(*arguments)
