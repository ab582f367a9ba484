"""The progress bar of `generate`."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn


@contextlib.contextmanager
def progress_bar(samples: int, show: bool | None) -> Iterator[Callable[[int, int], None]]:
    """Yields `update(finished samples, tokens)`. None shows it on a terminal or in a notebook."""
    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter if show is None else show):
        yield lambda finished, tokens: None
        return
    columns = (
        "Generating",
        BarColumn(),
        MofNCompleteColumn(),
        "{task.description}",
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=console, redirect_stdout=False) as bar:
        task, start = bar.add_task("compiling", total=samples), time.perf_counter()

        def update(finished: int, tokens: int) -> None:
            rate = tokens / (time.perf_counter() - start)
            bar.update(task, completed=finished, description=f"{tokens:,} tokens, {rate:,.1f}/s")

        yield update
