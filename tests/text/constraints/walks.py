"""Outputs that a constraint allows, drawn with no model and biased towards the edges."""

import functools

import numpy as np

from cbjax import SamplingParams
from cbjax.text.constraints.constraint import allowed_tokens
from cbjax.text.constraints.grammars import Grammars
from cbjax.text.replies.reply_format import ReplyFormat
from cbjax.text.tokenizer import Tokenizer
from tests import vocabularies

MAX_TOKENS = 300
ANSWER_ALONE = ReplyFormat(has_answer=True)


@functools.cache
def grammars():
    tokenizer = Tokenizer(vocabularies.byte_level())
    return Grammars(tokenizer, tokenizer.size, [vocabularies.EOS])


def checked(**fields):
    return grammars().checked(SamplingParams(**fields), ANSWER_ALONE)


def allowed(constraint):
    size = len(constraint.vocabulary.spellings)
    mask = allowed_tokens([constraint], (1, -(-size // 32)))
    return np.unpackbits(mask.view(np.uint8), bitorder="little")[:size]


def walks(count, **fields):
    """Each output that came to its EOS, with the error that the engine would give it, if any."""
    new_constraint, rng = checked(**fields), np.random.default_rng(0)
    spellings = new_constraint().vocabulary.spellings
    for _ in range(count):
        weights = np.array([1e-2 if x < b"\x80" and x.strip() else 1e-4 for x in spellings])
        # Each walk has a few favourites, so that it repeats itself and runs up against bounds.
        favourites = {*rng.choice(list(b"0123456789-.ea\\u,[{"), 4), *b'"]}'}
        weights[[len(x) == 1 and x[0] in favourites for x in spellings]] = 1
        constraint, ids = new_constraint(), []
        while len(ids) < MAX_TOKENS and vocabularies.EOS not in ids[-1:]:
            constraint.follow(ids, 0)
            chances = weights * allowed(constraint)
            if not chances.any():
                break
            ids.append(int(rng.choice(len(chances), p=chances / chances.sum())))
        if ids[-1:] == [vocabularies.EOS]:
            text = b"".join(spellings[i] for i in ids[:-1]).decode(errors="replace")
            yield text, constraint.failure or constraint.fault_at_eos(ids[:-1])


def stops(count, **fields):
    """The texts of those that would end with `stop`."""
    return [text for text, error in walks(count, **fields) if not error]


def admits(text, **fields):
    """Whether a model that wants to write this is allowed to, a token at a time."""
    constraint, ids = checked(**fields)(), []
    for token in [*constraint.vocabulary.trie.greedy_tokenize(text), vocabularies.EOS]:
        constraint.follow(ids, 0)
        if not allowed(constraint)[token]:
            return False
        ids.append(token)
    return not constraint.failure
