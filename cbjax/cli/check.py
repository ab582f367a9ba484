"""`cbjax check`."""

import json
from typing import Annotated, Any

import typer

from cbjax.bench.shapes import SHAPES, Subject
from cbjax.check import absent_card, this_device
from cbjax.cli.flags import Revision, from_flags, json_object, parse_flag, with_flags
from cbjax.config import EngineConfig
from cbjax_kernels.cards import ARCHITECTURES

MODEL = (
    f"A Hub id, a folder, or one of {', '.join(SHAPES)}. Only its config is read. "
    "By default, a shape that suits the device."
)
TARGET = f"Only compile, for a card that need not be there: {', '.join(ARCHITECTURES)}."


@with_flags(EngineConfig)
def check(
    model: Annotated[str | None, typer.Argument(help=MODEL, show_default=False)] = None,
    target: Annotated[str | None, typer.Option(help=TARGET, show_default=False)] = None,
    revision: Revision = None,
    speed: Annotated[bool, typer.Option(help="Time a workload on the whole model too.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    config_overrides: Annotated[
        str, typer.Option(help="Fields of config.json to replace, as JSON.")
    ] = "{}",
    **flags: Any,
) -> None:
    """Check this device's kernels and an engine against the references, and measure its speed."""
    config = from_flags(EngineConfig, flags)
    overrides = parse_flag("config_overrides", config_overrides, json_object)
    if target is not None:
        subject = Subject(model or "Llama-3.1-8B", True, overrides, revision)
        report = absent_card.check(subject, config, target)
    elif speed and (config.tensor_parallel or 1) > 1:
        raise ValueError("the roofline is for one device; add --no-speed to --tensor-parallel")
    else:
        subject = Subject(model or this_device.default_model(), True, overrides, revision)
        report = this_device.check(subject, config, speed)
    print(json.dumps(report.as_dict(), indent=1) if as_json else report)
    raise typer.Exit(bool(report.problems))
