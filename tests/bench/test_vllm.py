"""What vLLM is asked, and what becomes of its answers. A small package stands in for it."""

import json
import sys

import pytest

from cbjax.bench.roofline import Machine
from cbjax.bench.shapes import Subject
from cbjax.bench.vllm import Vllm, VllmTimer
from cbjax.bench.workloads import LengthRange, Workload

MACHINE = Machine("gpu", "H200", "bfloat16", 1, 1, devices=2)
WORKLOAD = Workload(3, LengthRange(4, 4), LengthRange(9, 9), n=2, temperature=1, pool_tokens=100)
STAND_IN = """
import json, os, pathlib, time
from types import SimpleNamespace as SamplingParams, SimpleNamespace as Record

class LLM:
    def __init__(self, **options):
        print("a line of the log")
        assert not options.get("fail")
        assert os.environ["VLLM_CPU_NUM_OF_RESERVED_CPU"] == "0"
        folder = options.get("hf_config_path", options["model"])
        config = json.loads(pathlib.Path(folder, "config.json").read_text())
        self.seen = {"options": options, "config": config, "calls": []}

    def generate(self, prompts, params, use_tqdm):
        self.seen["calls"].append([prompts, [vars(x) for x in params]])
        pathlib.Path(__file__).with_name("seen.json").write_text(json.dumps(self.seen))
        now = time.monotonic()
        times = Record(first_token_ts=now, last_token_ts=now + 4)
        return [
            Record(outputs=[Record(token_ids=[0] * x.max_tokens)] * x.n, metrics=times)
            for x in params
        ]
"""


@pytest.fixture
def seen(tmp_path, monkeypatch):
    """Installs the stand-in, and gives a function that reads what it was asked."""
    (tmp_path / "vllm.py").write_text(STAND_IN)
    (metadata := tmp_path / "vllm_build-1.2.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: vllm-build\nVersion: 1.2\n")
    (metadata / "top_level.txt").write_text("vllm\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return lambda: json.loads((tmp_path / "seen.json").read_text())


def run(subject, **options):
    return VllmTimer(subject, MACHINE, Vllm(sys.executable, options)).run("", WORKLOAD)


def test_it_gets_the_same_work_and_keeps_its_log_out_of_the_report(llama, seen, capfd):
    result = run(Subject(str(llama.folder), False, {"rms_norm_eps": 0.5}), enforce_eager=True)
    assert (result.output_tokens, result.between_tokens[0]) == (54, pytest.approx(0.5))
    assert 0 < result.first_token[0] < result.seconds
    options, config, (rehearsal, (prompts, params)) = seen().values()
    assert (options["model"], config["rms_norm_eps"]) == (str(llama.folder), 0.5)
    assert (options["dtype"], options["tensor_parallel_size"]) == ("bfloat16", 2)
    assert options["enforce_eager"]
    kv_numbers = (
        2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    )
    assert options["kv_cache_memory_bytes"] == 100 * kv_numbers * 2 / MACHINE.devices
    due = WORKLOAD.jobs(config["vocab_size"], run=1)
    assert [x["prompt_token_ids"] for x in prompts] == [x.prompt for x in due]
    assert rehearsal[0] != prompts
    sampling = {"n": 2, "temperature": 1, "top_k": 0, "top_p": 1, "ignore_eos": True}
    assert params == [sampling | {"max_tokens": 9}] * 3
    assert capfd.readouterr().out == ""


@pytest.mark.slow
def test_a_shape_gets_random_weights_and_its_class(seen):
    run(Subject("tiny", False, {}))
    options = seen()["options"]
    assert options["load_format"] == "dummy"
    assert options["hf_overrides"] == {"architectures": ["LlamaForCausalLM"]}


def test_a_failure_shows_its_log(llama, seen, capfd):
    with pytest.raises(ValueError, match="vLLM ended with status 1"):
        run(Subject(str(llama.folder), False, {}), fail=True)
    assert "AssertionError" in capfd.readouterr().err


def test_its_version_is_found_under_any_distributions_name(seen):
    assert Vllm(sys.executable, {}).version() == "1.2"
