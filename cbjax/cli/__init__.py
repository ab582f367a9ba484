"""The `cbjax` command."""

import logging
import os
import signal
import sys

import typer

from cbjax.cli.bench import bench
from cbjax.cli.check import check
from cbjax.cli.convert import convert
from cbjax.cli.generate import generate
from cbjax.cli.plan import plan
from cbjax.cli.serve import serve
from cbjax.execution.trial import DeviceLostError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(generate)
app.command()(convert)
app.command()(plan)
app.command()(check)
app.command()(bench)
app.command()(serve)


@app.callback()
def describe() -> None:
    """Paged continuous batching for language models in JAX."""


def main(arguments: list[str] | None = None) -> None:
    signal.signal(signal.SIGINT, _exit_at_once)
    # When Orbax fails, it logs the error too, and each transfer under way finds its loop closed.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    sys.unraisablehook = _report_unless_loop_closed
    # transformers would take seconds to import PyTorch, which only the benchmark's peers use.
    is_bench = (arguments or sys.argv[1:])[:1] == ["bench"]
    if not is_bench and "transformers" not in sys.modules:  # Once imported, it counts on PyTorch.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        app(arguments)
    except (ValueError, OSError, DeviceLostError) as error:
        sys.exit(f"cbjax: {error}")


def _report_unless_loop_closed(event: "sys.UnraisableHookArgs") -> None:
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def _exit_at_once(number: int, frame: object) -> None:
    """An orderly exit would wait for XLA to finish what it is compiling."""
    if sys.stderr.isatty():
        os.write(sys.stderr.fileno(), b"\x1b[?25h\n")  # The progress bar hides the cursor.
    os._exit(128 + number)
