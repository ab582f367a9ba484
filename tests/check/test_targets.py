"""Whole models' steps, compiled with no card."""

import json

import jax
import pytest

from cbjax.check.dumps import Launches
from tests.helpers import command
from tests.kernels.cards import UNPOLISHED

slow, compiles, on_oldest = pytest.mark.slow, pytest.mark.compiles, pytest.mark.oldest_jax


def checked(model, target, *flags, options=UNPOLISHED, status=0):
    flags = *flags, "--json", f"--compiler-options={json.dumps(options)}"
    return json.loads(command("check", model, "--target", target, *flags, status=status).stdout)


HYBRID = '--config-overrides={"model_type": "qwen3_5_moe_text"}'
EVERY_OP = "attention", "recurrence", "experts"


@slow
@compiles
@pytest.mark.parametrize(
    ("model", "target", "flags", "kernels"),
    [
        ("Qwen3.5-9B", "sm_89", [HYBRID], dict.fromkeys(EVERY_OP, "mosaic")),
        pytest.param("Gemma 4 31B", "sm_90", [], {"attention": "mosaic"}, marks=on_oldest),
        pytest.param(
            "Qwen3.5-9B",
            "sm_80",
            [HYBRID, "--attention=xla", "--experts=xla"],
            dict.fromkeys(EVERY_OP, "xla"),
            marks=on_oldest,
        ),
    ],
    ids=["hybrid", "heads-of-512", "xla"],
)
def test_every_program_is_one_cuda_graph_with_the_pool_in_place(model, target, flags, kernels):
    report = checked(model, target, *flags)
    assert (report["ok"], report["kernels"]) == (True, kernels)
    assert (report["host_waits"], report["pool_in_place"]) == (0, True)
    assert list(report["programs"]) == ["prefill", "mixed", "decode", "top-p sampler"]
    for name, program in report["programs"].items():
        assert (program["cuda_graphs"], program["outside_graphs"]) == (1, 0), name
        has_kernels = kernels["attention"] == "mosaic" and "sampler" not in name
        assert (program["mosaic_kernels"] > 0) == has_kernels


@slow
@compiles
def test_the_work_around_attention_takes_no_launches_of_its_own():
    report = checked("Llama-3.1-8B", "sm_90")
    assert (report["ok"], report["layer_launches"]) == (True, {"decode": 8, "mixed": 10})


@slow
@compiles
def test_loops_outside_a_graph_fail_the_check():
    options = UNPOLISHED | {"xla_gpu_enable_command_buffer": "FUSION,CUBLASLT"}
    report = checked("tiny", "sm_100", options=options, status=1)
    assert report["kernels"] == {"attention": "xla"}
    assert all(program["host_waits"] for program in report["programs"].values())
    assert not report["ok"]


def test_a_dump_is_read_by_its_outermost_launches():
    dump = """\
000: kCommandBuffer [source | next=019]
    001: kWhile [prev=000]
condition:
        002: kConditional [prev=001]
019: kWhile [prev=000]
condition:
  body:
    020: kCommandBuffer [source]
    021: kWhile [prev=020]
022: kCustomKernel [sink]
"""
    assert Launches.parse(dump) == (1, 2, 2, 1)


@slow
@compiles
def test_the_programs_for_drafts_are_cuda_graphs_too():
    report = checked("Qwen3.5-9B", "sm_90", "--speculation=mtp", "--max-batch-tokens=64")
    assert (report["ok"], report["host_waits"], report["pool_in_place"]) == (True, 0, True)
    assert [report["programs"][x]["cuda_graphs"] for x in ("verify", "commit", "draft")] == [1] * 3


@slow
@compiles
@pytest.mark.parametrize(
    ("model", "flags", "op", "smallest"),
    [
        ("Llama-3.1-8B", ["--quantization=fp8", "--kv-dtype=float8_e4m3fn"], "matmul", 4096 * 4096),
        ("gpt-oss-20b", [], "experts", 2880 * 2880),
    ],
    ids=["fp8", "mxfp4"],
)
def test_a_decode_step_holds_no_expanded_weight(model, flags, op, smallest):
    """`smallest` is the size of the smallest packed matrix."""
    if jax.__version_info__ < (0, 12):
        pytest.skip("before jax 0.12, cuBLAS's own workspace is as large as such a matrix")
    report = checked(model, "sm_90", *flags)
    assert (report["ok"], report["kernels"]) == (True, {"attention": "mosaic", op: "mosaic"})
    assert report["programs"]["decode"]["working_bytes"] < 2 * smallest
    assert all(program["cuda_graphs"] == 1 for program in report["programs"].values())


@slow
@compiles
def test_named_adapters_keep_one_graph_a_program_and_copy_no_weight():
    room = "--max-adapters=8", "--max-adapter-rank=512"
    plain, adapted = (checked("Llama-3.1-8B", "sm_90", *flags) for flags in ((), room))
    assert (adapted["ok"], adapted["kernels"]) == (True, {"attention": "mosaic"})
    for name, program in adapted["programs"].items():
        assert (program["cuda_graphs"], program["outside_graphs"]) == (1, 0), name
    smallest = 2 * 4096 * 4096  # The bytes of o_proj, and of each half of its stack.
    for name in "decode", "top-p sampler":
        before, after = (x["programs"][name]["working_bytes"] for x in (plain, adapted))
        assert after - before < smallest, name
