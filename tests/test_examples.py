"""The programs under examples/, each run as a user would run it."""

import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cbjax
from examples.logits_processor import no_repeated_pairs
from tests.tiny import ENGINE

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_processes")]

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(*arguments, **environment):
    line = [sys.executable, *map(str, arguments)]
    options = {"env": os.environ | environment, "cwd": EXAMPLES, "timeout": 600}
    return subprocess.check_output(line, text=True, **options)


def test_every_documented_training_loop_has_float32_weights():
    """A GPU's default is bfloat16, in which most of an optimizer's step is rounded away."""
    root = EXAMPLES.parent
    pages = [path.read_text() for path in (root / "README.md", *root.glob("docs/*.md"))]
    programs = [x for page in pages for x in re.findall(r"```python\n(.*?)```", page, re.DOTALL)]
    programs += [path.read_text() for path in EXAMPLES.glob("*.py")]
    loops = [program for program in programs if "update_weights(" in program]
    assert len(loops) >= 3
    for loop in loops:
        assert re.search(r'load_model\(.*dtype="float32"', loop), loop


@pytest.mark.parametrize(("rank", "rate"), [(8, 1e-2), (0, 3e-3)])
def test_grpo_raises_the_reward_and_saves_the_model(llama, tmp_path, rank, rate):
    flags = f"--rank={rank}", f"--learning-rate={rate}", f"--output={tmp_path / 'saved'}"
    report = run("grpo.py", llama.folder, "--steps=30", *flags)
    rewards = [float(x) for x in re.findall(r"^step \d+: reward ([\d.]+)", report, re.M)]
    assert len(rewards) == 30
    assert max(rewards[:2]) < 0.2
    assert min(rewards[-2:]) > 0.6
    with cbjax.Engine(cbjax.load_model(tmp_path / "saved"), **ENGINE) as engine:
        (saved,) = engine.generate("The answer:", max_new_tokens=6)
    assert sum(map(str.isdigit, saved.text)) >= 4


def test_a_rollout_of_several_turns_keeps_the_sampled_tokens(llama):
    report = run("multi_turn.py", llama.folder)
    calls = re.findall(r"(\d+)\+(\d+) is (\d+)", report)
    assert [int(a) + int(b) - int(total) for a, b, total in calls] == [0, 0]
    assert float(re.search(r"training pass: (.*)", report)[1]) < 1e-3


def test_the_custom_model_samples_from_its_dense_pass():
    report = run("custom_model.py")
    assert len(json.loads(re.search(r"tokens: (.*)", report)[1])) == 20
    assert float(re.search(r"dense pass: (.*)", report)[1]) < 1e-3


def test_the_logits_processor_is_transformers_no_repeat_ngram(llama):
    inputs = llama.tokenizer("one two one two one two one", return_tensors="pt")
    start = inputs.input_ids.shape[1]
    plain, expected = (
        llama.model.generate(**inputs, max_new_tokens=200, no_repeat_ngram_size=size)[0, start:]
        for size in (0, 2)
    )
    assert plain.tolist() != expected.tolist()
    with llama.engine(logits_processors=[no_repeated_pairs]) as engine:
        long, short = (
            engine.generate(inputs.input_ids[0].tolist(), max_new_tokens=n)[0] for n in (200, 30)
        )
    assert long.token_ids == expected.tolist()
    printed = run("logits_processor.py", llama.folder)
    assert printed.split() == f"one two one two one two one{short.text}".split()


def test_ray_replicas_give_one_engines_samples(llama, engine, tmp_path):
    pytest.importorskip("ray.data", reason="needs ray[data]")
    rows = [{"id": i, "prompt": f"prompt {i % 5}"} for i in range(12)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    # Without this file Ray asks the clouds' metadata servers where it is, even with no statistics.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0")
    # The first keeps it on loopback.
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    settings["RAY_worker_niceness"] = "0"  # Or other tests would starve its workers.
    on_a_local_cluster = (
        "import ray, runpy\n"
        "ray.init('local', num_cpus=4, include_dashboard=False, object_store_memory=2**27)\n"
        "runpy.run_path('ray_replicas.py', run_name='__main__')"
    )
    paths = llama.folder, tmp_path / "in.jsonl", tmp_path / "out"
    flags = "--gpus=0", "--batch-size=4", "--max-new-tokens=6"
    run("-c", on_a_local_cluster, *paths, *flags, HOME=str(tmp_path), **settings)

    files = (path.read_text().splitlines() for path in (tmp_path / "out").iterdir())
    found = sorted(map(json.loads, itertools.chain(*files)), key=lambda row: row["id"])
    sampling = [cbjax.SamplingParams(seed=row["id"], temperature=1.0) for row in rows]
    expected = engine.generate([row["prompt"] for row in rows], sampling, max_new_tokens=6)
    assert [(row["id"], row["text"]) for row in found] == list(enumerate(c.text for c in expected))
