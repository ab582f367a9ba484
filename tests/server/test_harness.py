"""lm-evaluation-harness, through the server and through its own transformers model."""

import json

import pytest

from benchmarks.serving import KEY, MODEL
from tests.server.serving import serving

pytestmark = pytest.mark.slow

QUESTIONS = [
    {"question": "The tide comes", "options": ["in", "upside down", "é 🦩"], "answer": 0},
    {"question": "Two and two make", "options": ["five", "4", "fish"], "answer": 1},
    {"question": "A bird has", "options": ["gills", "wheels", "feathers"], "answer": 2},
]


@pytest.mark.parametrize("backend", ["huggingface", "remote"])
def test_local_completions_scores_a_task_as_the_hf_model_does(
    llama, tmp_path, monkeypatch, backend
):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    lm_eval = pytest.importorskip("lm_eval", reason="needs lm-eval[api] and accelerate")
    from lm_eval.tasks import TaskManager

    (data := tmp_path / "questions.json").write_text(json.dumps(QUESTIONS))
    task = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "options",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }

    def scores(kind, **arguments):
        options = {"task_manager": TaskManager(include_defaults=False), "bootstrap_iters": 0}
        arguments["add_bos_token"] = backend != "remote"  # Its remote tokenizer never adds one.
        report = lm_eval.simple_evaluate(
            kind, arguments, [dict(task)], batch_size=4, device="cpu", **options
        )
        pairs = [pair for row in report["samples"]["questions"] for pair in row["filtered_resps"]]
        return zip(*pairs, strict=True)

    expected, is_greedy = scores("hf", pretrained=str(llama.folder), dtype="float32")
    with serving(llama.folder) as server:
        found, found_greedy = scores(
            "local-completions",
            model=MODEL,
            tokenizer=None if backend == "remote" else str(llama.folder),
            tokenizer_backend=backend,
            base_url=f"http://127.0.0.1:{server.port}/v1/completions",
            auth_token=KEY,
        )
    assert len(found) == 9
    assert found == pytest.approx(expected, abs=1e-3)
    assert found_greedy == is_greedy
