"""`cbjax convert`."""

import logging
import sys
from typing import Annotated

import typer

from cbjax.checkpoints import convert as conversion
from cbjax.cli.flags import Revision
from cbjax.config import dtype_name
from cbjax.utils import checks


def convert(
    source: Annotated[
        str, typer.Argument(help="A Hub id, a Hugging Face folder or a converted one.")
    ],
    target: Annotated[str, typer.Argument(help="The folder to make.")],
    to: Annotated[
        str, typer.Option(help="The format to write: orbax, or hf for safetensors.")
    ] = "orbax",
    dtype: Annotated[
        str | None, typer.Option(help="Cast the weights to bfloat16, float16 or float32.")
    ] = None,
    revision: Revision = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Compare the result's logits with the source's.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a checkpoint that is at the target.")
    ] = False,
) -> None:
    """Convert a checkpoint from Hugging Face's format to Orbax, or back."""
    checks.one_of(*conversion.WRITERS)("--to", to)
    dtype = None if dtype is None else dtype_name("--dtype", dtype)
    # When a write fails, asyncio logs each of Orbax's other transfers. No other loop runs here.
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
    report = conversion.convert(
        source, target, to=to, dtype=dtype, revision=revision, verify=verify, overwrite=overwrite
    )
    if report:
        print(report, file=sys.stderr)
    print(f"Wrote {target}", file=sys.stderr)
