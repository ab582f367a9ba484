"""Real weights: openai-community/gpt2, from the Hub."""

from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import cbjax
from tests.helpers import QUICK_OPTIONS, command, dense_logits, exactly
from tests.tiny import Reference, check_same_tensors, stored_tensors

pytestmark = pytest.mark.slow

MODEL = "openai-community/gpt2"
PROMPTS = ["The tide comes in because", "A", "def fibonacci(n):\n    if n < 2:\n        return n\n"]
LENGTHS = [20, 12, 8]


def test_it_matches_transformers_directly_and_after_conversion(tmp_path, caplog):
    reference = Reference(MODEL)
    ids = reference.tokenizer.encode(" ".join(PROMPTS))
    found = dense_logits(cbjax.load_model(MODEL), np.array(ids))
    np.testing.assert_allclose(found, reference.logits(ids), atol=1e-3)  # They are near -100.
    assert "unused" not in caplog.text

    command("convert", MODEL, tmp_path / "orbax", "--verify")
    config = cbjax.EngineConfig(token_buckets=(16,), compiler_options=QUICK_OPTIONS)
    completions = cbjax.generate(tmp_path / "orbax", PROMPTS, exactly(LENGTHS), config=config)
    reference.check_greedy(completions, LENGTHS)

    command("convert", tmp_path / "orbax", tmp_path / "back", "--to=hf")
    source = Path(hf_hub_download(MODEL, "model.safetensors")).parent
    check_same_tensors(stored_tensors(tmp_path / "back"), stored_tensors(source))
    np.testing.assert_array_equal(Reference(tmp_path / "back").logits(ids), reference.logits(ids))
