"""The program that `trials.py` starts: for each line with a grammar, it writes one with its error.

It runs by its path and imports nothing of cbjax, so that it starts in a few milliseconds.
"""

import json
import sys
import threading

import llguidance

# Less than the engine's threads have, so that a grammar which passes here has room to spare.
STACK_BYTES = 4 * 2**20
STEPS = 16
BYTES = llguidance.LLTokenizer("byte")


def try_grammar(grammar: str, fuel: int | None = None) -> llguidance.LLMatcher:
    """Compiles it, and takes its first steps, at which some grammars outgrow their limits."""
    limits = llguidance.LLParserLimits(step_lexer_fuel=fuel, verbose_errors=False)
    matcher = llguidance.LLMatcher(BYTES, grammar, log_level=0, limits=limits)
    for _ in range(STEPS):
        allowed = matcher.compute_logit_bias()[:128].rstrip(b"\0")
        if matcher.is_stopped() or not allowed:
            break
        matcher.consume_token(len(allowed) - 1)
    return matcher


def serve() -> None:
    try_grammar('start: %json {"type": "object"}')  # So that loading code is no grammar's cost.
    print("ready", flush=True)
    for line in sys.stdin:
        matcher = try_grammar(*json.loads(line))  # It lives on, for the parent to measure.
        print(json.dumps(matcher.get_error()), flush=True)


if __name__ == "__main__":
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=serve).start()
