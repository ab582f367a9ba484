"""Loads a server on loopback, with a small pool and a tenth of its clients leaving early.

It fails if an answer is wrong or lost, a page leaks, or memory grows. It needs the test extra.
"""

import argparse
import contextlib
import json
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tokenizers
import transformers

import cbjax
from benchmarks.serving import Client, launched

CLIENTS = 200
ROUNDS = 5
CASES = 199
SMALL = ["--page-size=4", "--token-buckets=32", "--max-batch-requests=8"]
POOL = "--kv-cache-bytes=64KiB"  # 170 tokens, for 8 requests of up to 70.
MOST_GROWTH = 1.03


def tiny_llama(folder: Path) -> Path:
    """Saves random weights, and a tokenizer whose words are numbers."""
    words = tokenizers.models.WordLevel({str(i): i for i in range(256)}, unk_token="0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": 256, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    transformers.set_seed(0)
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.2)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def client(server: Client, number: int, case: dict) -> list[int] | None:
    """Sends one request. Returns its tokens, or None if this client disconnects early."""
    streams = number % 20 < 10
    disconnects = number % 10 == 0
    disconnects_mid_stream = streams and number % 40 != 0
    body = case | {"stream": streams, "return_token_ids": True}
    with contextlib.closing(server.send("/v1/completions", body)) as connection:
        if disconnects:
            if disconnects_mid_stream:
                connection.getresponse().readline()
            else:
                time.sleep(random.Random(number).random())
            return None
        text = connection.getresponse().read().decode()
    parts = text.replace("data: ", "").split("\n\n")[:-2] if streams else [text]
    return [token for part in parts for token in json.loads(part)["choices"][0]["token_ids"]]


def load(folder: Path, requests: int) -> bool:
    prompts = [random.Random(i).choices(range(3, 256), k=1 + i % 30) for i in range(CASES)]
    cases = [
        {"prompt": prompt, "seed": i, "temperature": 1.0, "max_tokens": 1 + i % 41}
        for i, prompt in enumerate(prompts)
    ]
    sampling = [cbjax.SamplingParams(seed=x["seed"], max_new_tokens=x["max_tokens"]) for x in cases]
    config = cbjax.EngineConfig(page_size=4, token_buckets=[32], max_batch_requests=8)
    expected = cbjax.generate(folder, prompts, sampling, config=config, temperature=1.0)

    right = 0
    due = 0
    memory = []
    with launched(folder, *SMALL, POOL) as (server, _), ThreadPoolExecutor(CLIENTS) as threads:
        for i in range(ROUNDS):
            numbers = range(i * requests // ROUNDS, (i + 1) * requests // ROUNDS)
            answers = threads.map(lambda n: client(server, n, cases[n % CASES]), numbers)
            for number, answer in zip(numbers, answers, strict=True):
                if answer is not None:
                    due += 1
                if answer == expected[number % CASES].token_ids:
                    right += 1
            server.wait_for(pages_in_use=0, waiting_samples=0)
            metrics = server.metrics()
            memory.append(metrics["process_resident_memory_bytes"] / 2**20)
    preemptions = int(metrics["preemptions_total"])
    cancelled = int(metrics["disconnects_total"])
    print(f"{right} right answers of {due}; {cancelled} cancelled, {preemptions} preemptions")
    print("no page in use after any round; MiB after each:", *(f"{x:.0f}" for x in memory))
    was_stressed = cancelled > 0 and preemptions > 0
    memory_is_flat = memory[-1] < MOST_GROWTH * memory[1]
    return right == due and was_stressed and memory_is_flat


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="a tiny Llama; unless given, a new one")
    parser.add_argument("--requests", type=int, default=5000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or tiny_llama(Path(scratch))
        sys.exit(0 if load(folder, arguments.requests) else "FAILED")


if __name__ == "__main__":
    main()
