"""What OpenVINO is asked, and what becomes of its answers. Small packages stand in for it."""

import dataclasses
import json
import sys

import pytest

from cbjax.bench.openvino import OpenVino, OpenVinoTimer
from cbjax.bench.roofline import Machine
from cbjax.bench.shapes import Subject
from cbjax.bench.workloads import LengthRange, Workload

MACHINE = Machine("cpu", "cpu", "float32", 1, 1)
WORKLOAD = Workload(3, LengthRange(4, 4), LengthRange(9, 9), n=2, temperature=1, top_p=0.5)
STAND_INS = {
    "openvino.py": "def Tensor(array): return array.tolist()",
    "optimum/intel.py": """
import shutil

class OVModelForCausalLM:
    @classmethod
    def from_pretrained(cls, source, export, compile, load_in_8bit):
        assert export and not load_in_8bit
        cls.source = source
        return cls()

    def save_pretrained(self, folder):
        shutil.copytree(self.source, folder)
""",
    "openvino_genai.py": """
import json, os, pathlib
from types import SimpleNamespace as Record

GenerationConfig = SchedulerConfig = dict

class ContinuousBatchingPipeline:
    def __init__(self, folder, scheduler, device, properties):
        assert os.environ["OPENVINO_TELEMETRY_OPTOUT"] == "1"
        config = json.loads(pathlib.Path(folder, "config.json").read_text())
        self.seen = {"properties": properties, "config": config, "calls": []}

    def generate(self, prompts, configs):
        self.seen["calls"].append([prompts, configs])
        pathlib.Path(__file__).with_name("seen.json").write_text(json.dumps(self.seen))
        return [
            Record(m_generation_ids=[[0] * x["max_new_tokens"]] * x["num_return_sequences"])
            for x in configs
        ]
""",
}


def run(subject, machine=MACHINE, **options):
    return OpenVinoTimer(subject, machine, OpenVino(sys.executable, options)).run("", WORKLOAD)


@pytest.mark.slow
def test_it_gets_the_same_model_and_work(llama, tmp_path, monkeypatch):
    (tmp_path / "optimum").mkdir()
    for name, code in STAND_INS.items():
        (tmp_path / name).write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    result = run(Subject(str(llama.folder), False, {"rms_norm_eps": 0.5}), KV_CACHE_PRECISION="f32")
    assert result.output_tokens == 54
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen["properties"] == {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    assert seen["config"]["rms_norm_eps"] == 0.5
    rehearsal, (prompts, configs) = seen["calls"]
    assert prompts == [[x.prompt] for x in WORKLOAD.jobs(seen["config"]["vocab_size"], run=1)]
    assert rehearsal[0] != prompts
    sampling = {"do_sample": True, "temperature": 1, "top_p": 0.5, "num_return_sequences": 2}
    assert configs == [sampling | {"ignore_eos": True, "eos_token_id": 0, "max_new_tokens": 9}] * 3


def test_it_is_not_compared_with_a_gpu():
    with pytest.raises(ValueError, match="compared on a CPU"):
        run(Subject("tiny", False, {}), dataclasses.replace(MACHINE, platform="gpu"))
