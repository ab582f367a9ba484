"""Rollouts of several turns with a tool, which keep the exact tokens that were sampled.

Rendering a chat again would tokenize the model's replies again, and may give other ids than it
sampled. So each episode is a list of ids that only grows, and the template renders only what the
tool adds.
"""

import argparse
import dataclasses
import re
from typing import Any

import numpy as np

import cbjax

QUESTIONS = ["What is 12 + 30 + 7? Write one sum at a time.", "What is 25 + 4 + 61?"]
CALL = r"[0-9]{1,3}\+[0-9]{1,3}"  # A constraint makes even a small model call the tool.
TURNS = 2


@dataclasses.dataclass
class Episode:
    """A conversation's tokens. Those that the model did not sample have a logprob of NaN."""

    ids: list[int]
    logprobs: list[float]

    def add(self, ids: list[int], logprobs: list[float] | None = None) -> None:
        self.ids += ids
        self.logprobs += logprobs or [np.nan] * len(ids)


def calculator(call: str) -> str:
    return f"{call} is {sum(map(int, re.findall('[0-9]+', call)))}"


def after_a_reply(tokenizer: Any, result: str, last_id: int) -> list[int]:
    """What the template puts between a reply's last token and the start of the next reply."""
    chat = [
        {"role": "user", "content": "question"},
        {"role": "assistant", "content": "REPLY"},
        {"role": "user", "content": result},
    ]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    rest = text.partition("REPLY")[2].removeprefix(tokenizer.decode([last_id]))
    return tokenizer.encode(rest, add_special_tokens=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = cbjax.load_model(parser.parse_args().model)
    with cbjax.Engine(model, max_model_len=256) as engine:
        tokenizer = engine.tokenizer
        prompts: list[Any] = [[{"role": "user", "content": x}] for x in QUESTIONS]
        episodes = [Episode([], []) for _ in prompts]
        for turn in range(TURNS):  # The prefix cache has what the earlier turns computed.
            replies = engine.generate(prompts, regex=CALL, temperature=1.0, seed=turn, logprobs=0)
            for episode, reply in zip(episodes, replies, strict=True):
                episode.add(reply.prompt_ids[len(episode.ids) :])
                episode.add(reply.token_ids, reply.logprobs)
                episode.add(after_a_reply(tokenizer, calculator(reply.text), reply.token_ids[-1]))
            prompts = [episode.ids for episode in episodes]

    # A trainer can pack the episodes into one row, and mask out what was not sampled.
    ids = np.concatenate([x.ids for x in episodes])
    segments = np.repeat(np.arange(len(episodes)), [len(x.ids) for x in episodes])
    sampled = np.concatenate([x.logprobs for x in episodes])[1:]
    gap = np.abs(cbjax.token_logprobs(model, ids, segment_ids=segments) - sampled)
    print(tokenizer.decode(episodes[0].ids))
    print(f"largest gap to the training pass: {gap[~np.isnan(sampled)].max():.1e}")


if __name__ == "__main__":
    main()
