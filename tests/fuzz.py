"""Feeds mutated input to the code that reads schemas, regexes, replies and job files.

It is a program of its own, so that it can cap its memory and time, and so that a crash fails one
test. Each input has to be read, or refused with `ValueError`.

    python -m tests.fuzz READER SEED COUNT
"""

import contextlib
import copy
import json
import random
import resource
import signal
import sys
import tempfile
from pathlib import Path

import psutil

from cbjax.jobs.entries import PROMPT_FIELDS, Columns, Entry
from cbjax.jobs.identity import JobFile, format_of
from cbjax.jobs.inputs import read_records
from cbjax.jobs.results import Results
from cbjax.text.constraints.references import CONSTRAINING
from tests.text import test_replies
from tests.text.constraints.test_replies import REQUIRED, admitted, constrained
from tests.text.constraints.test_schemas import LINKED, random_schema
from tests.text.constraints.walks import walks

MORE_BYTES, SECONDS_EACH = 2**31, 10
VALUES = [None, True, False, 0, -1, 0.5, 1e-320, 1e308, -(2**63) + 1, 2**64, 10**400, float("nan")]
VALUES += [
    float("inf"),
    "",
    "#",
    "#/items",
    "#/enum/0",
    "#a",
    "\ud800",
    "\0",
    "é" * 99,
    "(",
    [],
    {},
]
VALUES += [[[]], [{}], ["string", 1], {"$ref": "#"}, {"a": 1}, "object", "date", "integer"]
KEYS = [*sorted(CONSTRAINING), "$id", "$anchor", "$defs", "$schema", "x-guidance", "schema"]
REGEX_PIECES = [*'()[]|*+?.^$\\a-é/\n\0"', "(?i)", "{2}", "{0,9999}", "{9999999999}", r"\w", r"\b"]
REGEX_PIECES += ["(?:a|b)", "[^a]", r"\p{L}", "(?P<a>", r"\x{d800}", "\ud800", "&&", "(a*)*"]
JOB = Path(__file__).parent / "fixtures" / "format-2" / "job"


def mutated(rng, value):
    """A copy in which a few parts are replaced, or gain a field."""
    root = [copy.deepcopy(value)]
    for _ in range(rng.randint(1, 3)):
        parent, key = root, 0
        while isinstance(node := parent[key], dict | list) and node and rng.random() < 0.7:
            parent, key = node, rng.choice(list(node) if type(node) is dict else range(len(node)))
        new = copy.deepcopy(rng.choice(VALUES))
        if isinstance(node, dict) and rng.random() < 0.7:
            node[rng.choice(KEYS)] = new
        else:
            parent[key] = new
    return root[0]


def damaged(rng, data):
    """The bytes of a file of JSON values, with one value changed or a stretch overwritten."""
    if rng.random() < 0.5:
        values = [data] if data.startswith(b"{\n") else data.splitlines()
        index = rng.randrange(len(values))
        values[index] = json.dumps(mutated(rng, json.loads(values[index]))).encode()
        return b"\n".join(values)
    start = rng.randrange(len(data))
    junk = rng.choice([b"", b"\0", b"\xff", b"\r", b"\n", b"[" * 10**5, b"9" * 10**4, b'"'])
    return data[:start] + junk + data[start + rng.choice([0, 1, 50, len(data)]) :]


def schemas(rng, folder):
    schema = LINKED if rng.random() < 0.1 else random_schema(rng)
    list(walks(1, json_schema=mutated(rng, schema) or {}))


def tools(rng, folder):
    family = rng.choice(["qwen3-coder", "gemma4", "llama"])
    schema = mutated(rng, {"properties": {"x": random_schema(rng)}, "required": ["x"]})
    form, new_constraint = constrained(family, {"f": schema}, REQUIRED, strict=rng.random() < 0.5)
    for text, error in admitted(family, new_constraint, 1, rng):
        assert error or form.parse(text).calls


def regexes(rng, folder):
    pieces = (rng.choice(REGEX_PIECES) * rng.choice([1] * 20 + [3000]) for _ in range(6))
    list(walks(1, regex="".join(pieces)[: rng.choice([3, 8, None])]))


def replies(rng, folder):
    family = rng.choice(list(test_replies.FORMATS))
    call = test_replies.FORMATS[family][1]

    def piece():
        start, end = sorted(rng.choices(range(len(call) + 1), k=2))
        text = rng.choice([call, call[start:end], call[:end], "<think>", "<|end|>", *" [}9"])
        text = rng.choice([text] * 4 + ["<parameter=a>", "<parameter="])
        return text * rng.choice([1, 1, 1, 40_000 // (len(text) + 1)])

    text = "".join(piece() for _ in range(3))
    try:
        streamed = test_replies.read(family, [text[i : i + 4] for i in range(0, len(text), 4)])
    except ValueError as error:
        raise AssertionError("a reply is never refused") from error
    assert streamed == test_replies.read(family, [text])


def jobs(rng, folder):
    source, output, job = (folder / name for name in ("in.jsonl", "out.jsonl", "out.jsonl.job"))
    files = {source: "prompts.jsonl", output: "whole.jsonl", job: "results.jsonl.job"}
    victim = rng.choice(list(files))
    for path, name in files.items():
        data = (JOB / name).read_bytes()
        path.write_bytes(damaged(rng, data) if path == victim else data)
    columns = None if rng.random() < 0.1 else ["n", "logit_bias", "choices"]
    for _, record in read_records(source, "utf-8", PROMPT_FIELDS):
        Entry.parse(record, Columns(sampling=columns))
    format_of(output)
    JobFile(output, json.loads((JOB / "results.jsonl.job").read_text())).resume()
    results_before = output.read_bytes().count(b"}}\n")
    try:
        with Results(output) as results:
            results.take_over([1, 2, 1, 1])
    finally:
        assert output.read_bytes().count(b"}}\n") >= results_before


READERS = {reader.__name__: reader for reader in (schemas, tools, regexes, replies, jobs)}


def main(reader, seed, count):
    limit = psutil.Process().memory_info().vms + MORE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    read = 0
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            print(f"input {number}", flush=True)
            signal.setitimer(signal.ITIMER_PROF, SECONDS_EACH)  # Its signal ends the process.
            with contextlib.suppress(ValueError):
                READERS[reader](random.Random(f"{seed} {number}"), Path(folder))
                read += 1
    print(f"{read} of {count} were read")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
