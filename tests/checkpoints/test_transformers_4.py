"""What transformers 4 computes from a saved folder. It runs in a process of its own."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import cbjax
from tests.helpers import random_prompts
from tests.models.test_models import FAMILIES, YARN
from tests.pictures import TinyVision
from tests.tiny import Tiny

pytestmark = pytest.mark.slow

IDS = random_prompts([30])[0]
PACKAGES = "transformers==4.57.6", "huggingface-hub<1", "tokenizers<0.23"
TOO_NEW = "gemma4", "glm4_moe_lite", "qwen3_5", "ministral3"
# Its code has one limit for gpt-oss's gate, and one window for all of Qwen2-MoE's layers.
AS_PUBLISHED = {"gpt_oss": {"swiglu_limit": 7.0}, "qwen2_moe": {"use_sliding_window": False}}
# Its DeepSeek-V2 leaves YaRN's `mscale_all_dim` out of the score's scale.
AS_PUBLISHED["deepseek_v2"] = {"rope_parameters": YARN}
LOGITS = """
import json, sys, numpy, torch, transformers
for folder in sys.argv[2:]:
    kind = "AutoModelForImageTextToText" if folder == "qwen3_vl" else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_pretrained(folder, attn_implementation="eager")
    logits = model(torch.tensor([json.loads(sys.argv[1])])).logits[0]
    numpy.save(folder + ".npy", logits.detach().numpy())
"""


def test_it_computes_what_transformers_5_does_for_every_family_that_it_has(tmp_path):
    uv = pytest.importorskip("uv", reason="needs uv, which installs in seconds").find_uv_bin()
    install = uv, "pip", "install", "-q", "--python", sys.executable, "--no-deps", "--target"
    subprocess.run([*install, tmp_path / "packages", *PACKAGES], check=True)
    expected = {}
    for name, settings in FAMILIES.items():
        if not name.startswith(TOO_NEW):
            tiny = Tiny(tmp_path / "sources" / name, name, **settings | AS_PUBLISHED.get(name, {}))
            cbjax.save_model(cbjax.load_model(tiny.folder), tmp_path / name)
            expected[name] = tiny.logits(IDS)
    with_tower = TinyVision(tmp_path / "sources" / "qwen3_vl", "qwen3_vl")
    cbjax.save_model(cbjax.load_model(with_tower.folder), tmp_path / "qwen3_vl")
    expected["qwen3_vl"] = with_tower.logits(IDS)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "packages")}
    command = sys.executable, "-c", LOGITS, json.dumps(IDS), *expected
    subprocess.run(command, check=True, env=environment, cwd=tmp_path)
    gaps = {
        name: np.abs(np.load(tmp_path / f"{name}.npy") - x).max() for name, x in expected.items()
    }
    assert len(gaps) > 15
    assert {name: gap for name, gap in gaps.items() if not gap < 1e-3} == {}
