"""`cbjax bench`."""

import dataclasses
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from cbjax.bench import kernels as kernel_bench
from cbjax.bench.installation import Installation
from cbjax.bench.openvino import OpenVino
from cbjax.bench.shapes import SHAPES, Subject
from cbjax.bench.suite import Suite
from cbjax.bench.vllm import Vllm
from cbjax.bench.workloads import WORKLOADS, parse_span, select
from cbjax.cli.flags import from_flags, json_object, parse_flag, with_flags
from cbjax.config import EngineConfig

MODEL = f"A Hub id, a folder, or a shape to fill with random weights: {', '.join(SHAPES)}."
WORKLOAD = f"What to time: suite, or one of {', '.join(WORKLOADS)}. Repeatable. By default, few."
COMPARE = (
    "A peer to time too: vllm, openvino, transformers for its continuous batching, or generate for "
    "its padded generation. Repeatable."
)


def _change(description: str, least: int | None = None) -> Any:
    return typer.Option(help=description, min=least, rich_help_panel="Changes to the workloads")


@with_flags(EngineConfig)
def bench(
    model: Annotated[str, typer.Argument(help=MODEL)],
    workload: Annotated[list[str] | None, typer.Option(help=WORKLOAD)] = None,
    compare: Annotated[list[str] | None, typer.Option(help=COMPARE)] = None,
    vllm_python: Annotated[
        str | None, typer.Option(help="The Python that has vLLM, if it is not this one.")
    ] = None,
    vllm_options: Annotated[str, typer.Option(help="More arguments of vllm.LLM, as JSON.")] = "{}",
    openvino_python: Annotated[
        str | None, typer.Option(help="The Python that has OpenVINO, if it is not this one.")
    ] = None,
    openvino_options: Annotated[str, typer.Option(help="OpenVINO's properties, as JSON.")] = "{}",
    kernels: Annotated[bool, typer.Option("--kernels", help="Time attention alone.")] = False,
    json_path: Annotated[
        Path | None, typer.Option("--json", help="A file for the results as JSON, or - for stdout.")
    ] = None,
    profile: Annotated[
        Path | None, typer.Option(help="A folder to write JAX profiler traces to.")
    ] = None,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Read only the model's config.")
    ] = False,
    config_overrides: Annotated[
        str, typer.Option(help="Fields of config.json to replace, as JSON.")
    ] = "{}",
    warmup: Annotated[
        bool, typer.Option("--warmup", help="Compile every program as part of start-up.")
    ] = False,
    bandwidth: Annotated[
        float | None,
        typer.Option(
            min=1, help="The device's memory bandwidth in bytes a second. Unset, it is measured."
        ),
    ] = None,
    matmul_rate: Annotated[
        float | None,
        typer.Option(
            min=1, help="The device's matmul operations a second. Unset, they are measured."
        ),
    ] = None,
    requests: Annotated[int | None, _change("The number of requests.", 1)] = None,
    prompt_tokens: Annotated[
        str | None, _change("Each prompt's length, or a range such as 32-128.")
    ] = None,
    new_tokens: Annotated[
        str | None, _change("Each output's length, or a range such as 32-128.")
    ] = None,
    shared_prefix: Annotated[
        int | None, _change("The length of a prefix that all prompts share.", 0)
    ] = None,
    pool_tokens: Annotated[int | None, _change("The tokens that the KV pool holds.", 2)] = None,
    n: Annotated[int | None, _change("The number of samples for each prompt.")] = None,
    temperature: Annotated[float | None, _change("The sampling temperature. 0 is greedy.")] = None,
    top_k: Annotated[int | None, _change("Keep the k likeliest tokens. 0 is off.")] = None,
    top_p: Annotated[
        float | None, _change("Keep the likeliest tokens up to this probability. 1 is off.")
    ] = None,
    **flags: Any,
) -> None:
    """Measure throughput and latency, beside the device's limit and beside other engines."""
    config, limits = from_flags(EngineConfig, flags), (bandwidth, matmul_rate)
    overrides = parse_flag("config_overrides", config_overrides, json_object)
    subject = Subject(model, random_weights, overrides)
    spans = {"prompt_tokens": prompt_tokens, "new_tokens": new_tokens}
    fields: dict[str, Any] = {
        **{name: parse_flag(name, x, parse_span) for name, x in spans.items() if x is not None},
        **{"requests": requests, "shared_prefix": shared_prefix, "pool_tokens": pool_tokens},
        **{"n": n, "temperature": temperature, "top_k": top_k, "top_p": top_p},
    }
    changes = {name: value for name, value in fields.items() if value is not None}
    installations = {
        "vllm": _installation(Vllm, vllm_python, vllm_options, compare),
        "openvino": _installation(OpenVino, openvino_python, openvino_options, compare),
    }
    if kernels:
        if (config.tensor_parallel or 1) > 1:
            raise ValueError("--kernels times one device; drop --tensor-parallel")
        if workload or compare or profile or warmup or changes:
            raise ValueError(
                "--kernels has its own cases and peers; leave the workload's flags out"
            )
        return _show(kernel_bench.run(subject.open().config, config, limits), json_path)
    workloads, peers = select(workload or ["few"], changes), list(dict.fromkeys(compare or ()))
    if any(x.text for x in workloads.values()):
        if subject.is_random:
            raise ValueError("a workload of real text needs real weights and their tokenizer")
        tokenizer = subject.open().tokenizer
        workloads = {name: x.tokenized(tokenizer) for name, x in workloads.items()}
    suite = Suite(subject, workloads, config, peers, limits, warmup, profile, installations)
    suite.check()
    if profile:
        profile.mkdir(parents=True, exist_ok=True)
    _show(suite.run(), json_path)


def _installation(
    kind: type[Installation], python: str | None, options: str, compare: list[str] | None
) -> Installation:
    name = kind.name
    parsed = parse_flag(f"{name}_options", options, json_object)
    if (python or parsed) and name not in (compare or ()):
        raise ValueError(f"--{name}-python and --{name}-options need --compare {name}")
    return kind(python or sys.executable, parsed)


def _show(reports: Iterator[Any], json_path: Path | None) -> None:
    """`reports` yields one report as it grows. It is saved each time, so that no row is lost."""
    file = None if json_path == Path("-") else json_path
    if file:
        file.open("a").close()  # A bad path should not cost a run.
    report = next(reports)
    try:
        for _ in itertools.chain([report], reports):
            print(report.latest, file=sys.stderr)
            if file:
                file.write_text(_as_json(report) + "\n")
    finally:
        print(_as_json(report) if json_path and not file else report)
    if failed := [row for row in report.rows if "error" in row]:
        raise ValueError("; ".join("{workload} on {engine}: {error}".format(**x) for x in failed))


def _as_json(report: Any) -> str:
    return json.dumps(dataclasses.asdict(report), indent=1)
