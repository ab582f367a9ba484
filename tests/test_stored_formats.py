"""What users have stored still opens. The fixtures are never made again: a new version adds one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers

import cbjax
from cbjax.text.tokenizer import SANITIZE
from tests.helpers import SMALL, command, dense_logits, results_in

pytestmark = [pytest.mark.every_jax, pytest.mark.oldest_jax]

FIXTURES = Path(__file__).parent / "fixtures"
VERSION_1 = FIXTURES / "format-1"


def test_a_converted_checkpoint_gives_the_logits_that_transformers_gave(tmp_path):
    expected = json.loads((VERSION_1 / "transformers.json").read_text())
    command("convert", VERSION_1 / "model", tmp_path / "again")
    for folder in VERSION_1 / "model", tmp_path / "again":
        model = cbjax.load_model(folder, dtype="float32")
        logits = dense_logits(model, np.array(expected["ids"]))
        np.testing.assert_allclose(logits[-1], expected["last_logits"], atol=2e-4)


def test_a_job_that_was_cut_off_resumes(tmp_path):
    folder = shutil.copytree(VERSION_1 / "job", tmp_path / "job")
    files = "--input", folder / "prompts.jsonl", "--output", folder / "results.jsonl"
    command(
        "generate", VERSION_1 / "model", *files, "--max-new-tokens=5", "--dtype=float32", *SMALL
    )
    found = [(row["input"], row["token_ids"]) for row in results_in(folder / "results.jsonl")]
    expected = json.loads((VERSION_1 / "transformers.json").read_text())["answers"]
    assert found == [({"id": i}, ids) for i, ids in enumerate(expected)]


USED_IN_VERSION_1 = (
    "n,seed,temperature,max_new_tokens,chat_template_kwargs,logit_bias,stop,json_schema"
)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("format-1/job-with-other-rules", []),
        ("format-1/job-with-other-rules", [f"--sampling-columns={USED_IN_VERSION_1}"]),
        ("format-1/job-with-chats", []),
        ("format-1/job-that-reasons", []),
        ("format-2/job-with-chats", ["--sampling-columns=none"]),
        ("format-2/job", ["--sampling-columns=n,temperature,max_new_tokens"]),
        ("format-3/job", ["--sampling-columns=n", "--last-assistant=drop", "--on-too-long=skip"]),
        ("format-3/job-with-older-reading", []),
        ("format-4/job", ["--chat-text=parse"]),
    ],
)
def test_a_job_resumes_under_the_rules_that_it_began_with(tmp_path, name, flags):
    """`whole.jsonl` is what the release that began it wrote when it ran to the end."""
    folder = shutil.copytree(FIXTURES / name, tmp_path / "job")
    files = "--input", *folder.glob("prompts.*"), "--output", folder / "results.jsonl"
    sampling = "--max-new-tokens=5", "--seed=0", "--repetition-penalty=1.3", "--dtype=float32"
    model = shutil.copytree(VERSION_1 / "model", tmp_path / "model")
    for replacement in *folder.glob("chat_template.jinja"), *folder.glob("*_config.json"):
        shutil.copy(replacement, model)
    arguments = "generate", model, *files, *sampling, *flags, *SMALL
    can_sanitize = hasattr(transformers.AutoTokenizer.from_pretrained(model), SANITIZE)
    if name == "format-4/job" and not can_sanitize:  # Its other rows would get other tokens.
        begun = (folder / "results.jsonl").read_bytes()
        with pytest.raises(ValueError, match="upgrade transformers"):
            command(*arguments)
        assert (folder / "results.jsonl").read_bytes() == begun
        return
    command(*arguments)
    found, expected = (results_in(folder / file) for file in ("results.jsonl", "whole.jsonl"))
    for row in expected:
        row["prompt_logprobs"] = pytest.approx(row["prompt_logprobs"], abs=1e-4)
    assert found == expected
