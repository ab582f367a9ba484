"""What users have stored still opens. The fixtures are never made again: a new version adds one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import cbjax
from tests.helpers import SMALL, command, dense_logits, results_in

pytestmark = pytest.mark.every_jax

VERSION_1 = Path(__file__).parent / "fixtures" / "format-1"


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
