"""Progress on stderr."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from cbjax.utils.units import format_bytes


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


@contextlib.contextmanager
def byte_progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields `begin(bytes)`, for each part. A terminal gets a bar, and a log a line each tenth."""
    console, done, under_way = Console(stderr=True), 0, 0
    columns = title, BarColumn(), "{task.description}", TimeElapsedColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=total)

        def begin(size: int) -> None:
            nonlocal done, under_way
            new_tenth = 10 * done // total < 10 * (done + under_way) // total
            done, under_way = done + under_way, size
            amount = f"{format_bytes(done)} of {format_bytes(total)}"
            bar.update(task, completed=done, description=amount)
            if new_tenth and bar.disable:
                console.print(f"{title}: {amount}", highlight=False)

        yield begin
        begin(0)


def status(title: str) -> contextlib.AbstractContextManager[object]:
    """A spinner, on a terminal."""
    console = Console(stderr=True)
    return console.status(title) if console.is_terminal else contextlib.nullcontext()
