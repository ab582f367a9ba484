"""The GRPO of grpo.py, with lm-evaluation-harness scoring the policy in the engine as it trains.

Nothing is saved or loaded for an evaluation. The two tasks here need no download; for one of
lm-eval's, pass its name to `simple_evaluate`, without the `task_manager`.
"""

import datasets
import lm_eval
from grpo import ENGINE, PROMPTS, Trainer, argument_parser
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

import cbjax

QUESTIONS = [
    {"text": "The last line:", "choices": ["1000", "some"]},
    {"text": "He counted to", "choices": ["2020", "them"]},
    {"text": "It begins with", "choices": ["1234", "this"]},
    {"text": "We all need", "choices": ["1111", "help"]},
]


class LivePolicy(LM):
    """An engine as lm-eval's model. It answers with the weights that the engine has now."""

    def __init__(self, engine: cbjax.Engine) -> None:
        super().__init__()
        self.engine = engine
        bos = engine.tokenizer.bos_token_id
        self.first_id = engine.tokenizer.eos_token_id if bos is None else bos

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        contexts = [x.args[0] or [self.first_id] for x in requests]
        scores = self.engine.score(contexts, [x.args[1] for x in requests], progress=False)
        return [(sum(x.logprobs), x.is_greedy) for x in scores]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        longest = self.engine.config.max_model_len - 2
        totals = []
        for request in requests:
            ids = self.engine.tokenizer.encode(request.args[0], add_special_tokens=False)
            windows = get_rolling_token_windows(ids, self.first_id, longest, context_len=1)
            pairs = [make_disjoint_window(x) for x in windows]
            scores = self.engine.score([x[0] for x in pairs], [x[1] for x in pairs], progress=False)
            totals.append(sum(sum(x.logprobs) for x in scores))
        return totals

    def generate_until(self, requests: list[Instance]) -> list[str]:
        options = [normalize_gen_kwargs(x.args[1]) for x in requests]
        sampling = [
            cbjax.SamplingParams(
                stop=x["until"],
                max_new_tokens=x["max_gen_toks"],
                temperature=x.get("temperature", 0),
                top_p=x.get("top_p"),
                top_k=x.get("top_k"),
            )
            for x in options
        ]
        prompts = [x.args[0] for x in requests]
        return [x.text for x in self.engine.generate(prompts, sampling, progress=False)]


def share_of_digits(question: dict, outputs: list[str]) -> dict[str, float]:
    return {"digits": sum(map(str.isdigit, outputs[0])) / max(len(outputs[0]), 1)}


def local_tasks() -> list[dict]:
    """Whether the policy prefers a number to a word, and how much of what it writes is digits."""
    common = {
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(QUESTIONS)},
        "test_split": "test",
        "doc_to_text": "text",
    }
    choosing = {
        "task": "choosing",
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    writing = {
        "task": "writing",
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 6, "do_sample": False},
        "process_results": share_of_digits,
        "metric_list": [{"metric": "digits", "aggregation": "mean", "higher_is_better": True}],
    }
    return [common | choosing, common | writing]


def evaluate(policy: LivePolicy) -> str:
    manager = TaskManager(include_defaults=False)
    report = lm_eval.simple_evaluate(
        policy, tasks=local_tasks(), task_manager=manager, bootstrap_iters=0
    )
    accuracy = report["results"]["choosing"]["acc,none"]
    digits = report["results"]["writing"]["digits,none"]
    return f"accuracy {accuracy:.2f}, digits {digits:.2f}"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--every", type=int, default=5, help="The steps between evaluations.")
    arguments = parser.parse_args()
    model = cbjax.load_model(arguments.model, dtype="float32")
    trainer = Trainer(model, arguments)
    with cbjax.Engine(model, **ENGINE) as engine:
        engine.warmup()
        policy = LivePolicy(engine)  # Scores are raw logprobs, whatever the `logprobs_mode`.
        print(f"version 0: {evaluate(policy)}", flush=True)
        for step in range(arguments.steps):
            rollouts = engine.generate(PROMPTS, trainer.sampling(step), progress=False)
            engine.sleep()
            report = trainer.learn_from(rollouts)
            version = engine.update_weights(trainer.weights())
            engine.wake()
            print(f"step {step}: {report}", flush=True)
            if version % arguments.every == 0:
                print(f"version {version}: {evaluate(policy)}", flush=True)


if __name__ == "__main__":
    main()
