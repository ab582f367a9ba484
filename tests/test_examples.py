"""The programs under examples/, each run as a user would run it."""

import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import cbjax
from examples import alibi
from examples.logits_processor import no_repeated_pairs
from examples.top_n_sigma import OFF, top_n_sigma
from tests.helpers import exactly, random_prompts
from tests.parallel.test_parallel import as_completions, result_of, start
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


def test_steering_changes_the_text_and_no_vector_does_not(llama, engine):
    (plain,) = engine.generate("Today I feel", max_new_tokens=20, temperature=0)
    down, none, up = (line[4:] for line in run("steering.py", llama.folder).splitlines())
    assert none == repr(plain.text)
    assert len({down, none, up}) == 3


def test_top_n_sigma_draws_only_from_the_tokens_that_it_keeps(llama):
    options = {"logits_processors": [top_n_sigma], "processor_args": {"n_sigma": OFF}}
    sampling = [cbjax.SamplingParams(processor_args=args) for args in ({"n_sigma": 1}, None)]
    with llama.engine(**options) as engine:
        completions = engine.generate(
            [[5, 6]] * 2, sampling, temperature=3.0, seed=0, max_new_tokens=40, ignore_eos=True
        )
    deviations = []
    for completion in completions:
        logits = llama.output_logits(completion)
        gaps = logits.max(axis=1) - logits[range(40), completion.token_ids]
        deviations.append((gaps / logits.std(axis=1)).max())
    assert 0.5 < deviations[0] < 1.001 < deviations[1]
    assert run("top_n_sigma.py", llama.folder).count("n_sigma=") == 2


def check_alibi(completions):
    """Holds logprobs to those of dense attention with the bias written out."""
    model = alibi.AlibiTransformer(272, nnx.Rngs(0))
    slopes = np.array([1 / 4, 1 / 16, 1 / 64, 1 / 256])
    for completion in completions:
        ids = np.array(completion.prompt_ids + completion.token_ids)
        index = np.arange(len(ids))
        bias = slopes[:, None, None] * (index - index[:, None])
        x = model.tokens(ids)
        for block in model.blocks:
            q, k, v = jnp.unstack(block.qkv(block.norm(x)), axis=1)
            options = {"bias": bias[None], "scale": alibi.SCALE, "is_causal": True}
            x += block.out(jax.nn.dot_product_attention(q, k, v, **options))
        expected = jax.nn.log_softmax(model.logits(x))[index[:-1], ids[1:]]
        np.testing.assert_allclose(
            completion.logprobs, expected[-len(completion.logprobs) :], atol=1e-3
        )


def test_alibi_in_the_queries_and_keys_is_the_bias_on_one_device_and_on_four(llama):
    with cbjax.Engine(alibi.AlibiTransformer(272, nnx.Rngs(0)), **ENGINE) as engine:
        check_alibi(engine.generate(random_prompts([300, 4]), exactly([9, 9], logprobs=0)))
    check_alibi(as_completions(result_of(start("alibi", llama.folder))))
    assert run("alibi.py").startswith("tokens:")


def test_the_docs_code_is_the_examples():
    page = (EXAMPLES.parent / "docs" / "changing.md").read_text()
    sources = "".join(path.read_text() for path in EXAMPLES.glob("*.py"))
    functions = re.findall(r"^def .*?(?=\n\n\n|\n```)", page, re.DOTALL | re.MULTILINE)
    assert len(functions) == 3
    assert all(function in sources for function in functions)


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
