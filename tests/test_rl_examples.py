"""The examples that train, each run as a user would run it."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import cbjax
from tests.test_examples import EXAMPLES
from tests.tiny import ENGINE

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_processes")]

LOGGED = {"JAX_LOG_COMPILES": "1", "HF_DATASETS_OFFLINE": "1"}
COMPILED = "Finished XLA compilation"  # JAX says so of a program from its persistent cache too.
LORA = "--rank=8", "--learning-rate=1e-2", "--temperature=0.8", "--seed=3"


def start(*arguments):
    line = [sys.executable, *map(str, arguments)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(line, env=os.environ | LOGGED, cwd=EXAMPLES, **streams)


def run(*arguments):
    """Returns what an example printed, which must compile nothing after its first round."""
    with start(*arguments) as process:
        report = process.stdout.read()
    assert process.returncode == 0, report[-3000:]
    first_round, *later, _ = re.split(r"^(?:step|version(?! 0)) \d+:", report, flags=re.M)
    assert COMPILED in first_round
    assert re.findall(f"{COMPILED}.*", "".join(later)) == []
    return report


def steps_in(report):
    return re.findall(r"^step \d+: .*", report, re.M)


def figures(name, report, line="step"):
    return np.array(re.findall(rf"^{line} \d+: .*?{name} ([\d.]+)", report, re.M), float)


def check_learned(report, steps):
    rewards = figures("reward", report)
    assert len(rewards) == steps
    assert max(rewards[:2]) < 0.2
    assert min(rewards[-2:]) > 0.6


def check_saved(folder):
    with cbjax.Engine(cbjax.load_model(folder), **ENGINE) as engine:
        (saved,) = engine.generate("The answer:", max_new_tokens=6)
    assert sum(map(str.isdigit, saved.text)) >= 4


def test_grpo_raises_the_reward_and_gives_the_same_run_when_killed(llama, tmp_path):
    command = "grpo.py", llama.folder, "--steps=30", *LORA
    unbroken = run(*command, f"--output={tmp_path / 'unbroken'}")
    check_learned(unbroken, 30)
    assert figures("off-policy", unbroken).max() < 1e-3

    with start(*command, f"--output={tmp_path / 'saved'}") as process:
        assert any(line.startswith("step 5:") for line in process.stdout)
        process.kill()
    resumed = steps_in(run(*command, f"--output={tmp_path / 'saved'}"))
    assert 10 < len(resumed) < 30
    assert resumed == steps_in(unbroken)[-len(resumed) :]
    check_saved(tmp_path / "saved")


def test_grpo_trains_all_the_weights(llama, tmp_path):
    flags = "--rank=0", "--learning-rate=3e-3", f"--output={tmp_path / 'saved'}"
    check_learned(run("grpo.py", llama.folder, "--steps=30", *flags), 30)
    check_saved(tmp_path / "saved")


def test_training_while_sampling_learns_from_rollouts_that_lag(llama):
    report = run("async_grpo.py", llama.folder, "--steps=60", *LORA)
    check_learned(report, 60)
    assert 1 <= figures("lag", report).max() <= 4
    assert figures("off-policy", report)[0] < 1e-3


def test_lm_eval_sees_the_policy_improve(llama):
    pytest.importorskip("lm_eval", reason="needs cbjax[examples]")
    report = run("evaluate_live.py", llama.folder, "--steps=30", "--every=15", *LORA)
    first, _, last = figures("digits", report, line="version")
    assert first < 0.3 < 0.6 < last
    assert len(figures("accuracy", report, line="version")) == 3


def test_the_live_policy_answers_as_lm_evals_own_model_does(llama, monkeypatch):
    pytest.importorskip("lm_eval", reason="needs cbjax[examples] and accelerate")
    monkeypatch.syspath_prepend(EXAMPLES)
    from evaluate_live import LivePolicy
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    theirs = HFLM(str(llama.folder), device="cpu", dtype="float32", add_bos_token=True)
    pairs = [Instance("loglikelihood", {}, ("The tide", x), 0) for x in (" comes", " 12")]
    options = {"until": ["\n"], "max_gen_toks": 6, "do_sample": False}
    prompts = [Instance("generate_until", {}, ("The tide", options), 0)]
    with llama.engine(logprobs_mode="processed", max_model_len=32) as engine:
        ours = LivePolicy(engine)
        np.testing.assert_allclose(
            ours.loglikelihood(pairs), theirs.loglikelihood(pairs), atol=1e-3
        )
        assert ours.generate_until(prompts) == theirs.generate_until(prompts)
        theirs = HFLM(str(llama.folder), device="cpu", add_bos_token=False, max_length=30)
        texts = [Instance("loglikelihood_rolling", {}, ("The tide comes in. " * 4,), 0)]
        found = ours.loglikelihood_rolling(texts)
        np.testing.assert_allclose(found, theirs.loglikelihood_rolling(texts), atol=1e-2)
