"""Replicas on Ray Data: an engine on each device, and Ray shares out the prompts.

It needs `ray[data]`. On a cluster, the model and both paths have to be within every node's reach.
"""

import argparse

import ray

import cbjax


class Replica:
    def __init__(self, model: str, max_new_tokens: int) -> None:
        self.engine = cbjax.Engine(model)
        self.max_new_tokens = max_new_tokens

    def __call__(self, batch: dict) -> dict:
        # With a seed of its own, a row's sample does not depend on how Ray forms batches.
        sampling = [cbjax.SamplingParams(seed=row_id, temperature=1.0) for row_id in batch["id"]]
        completions = self.engine.generate(
            batch["prompt"].tolist(), sampling, max_new_tokens=self.max_new_tokens, progress=False
        )
        fields = "text", "finish_reason"
        return batch | {name: [getattr(x, name) for x in completions] for name in fields}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("input", help="JSON Lines, each with an integer `id` and a `prompt`")
    parser.add_argument("output", help="a folder for JSON Lines")
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--gpus", type=int, choices=[0, 1], default=1, help="for each replica")
    parser.add_argument("--batch-size", type=int, default=4096, help="enough to keep a card full")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    arguments = parser.parse_args()

    prompts = ray.data.read_json(arguments.input)
    # Ray gives a replica whole blocks, and a file may be only one.
    prompts.repartition(target_num_rows_per_block=arguments.batch_size).map_batches(
        Replica,
        fn_constructor_args=(arguments.model, arguments.max_new_tokens),
        compute=ray.data.ActorPoolStrategy(size=arguments.replicas),
        num_gpus=arguments.gpus,
        batch_size=arguments.batch_size,
    ).write_json(arguments.output)


if __name__ == "__main__":
    main()
