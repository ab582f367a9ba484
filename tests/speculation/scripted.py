"""A drafter that knows what a sample will be, and gets some of it wrong."""

import contextlib
import dataclasses
import random
from unittest import mock

import pytest

from cbjax.speculation import speculator
from cbjax.speculation.drafter import Guess


@contextlib.contextmanager
def scripted(completions, right=0.85):
    """For an engine that is built inside, with `speculation="ngram"`."""
    rng, texts = random.Random(0), {}
    for x in completions:
        output = [token + (rng.random() > right) for token in x.token_ids]
        texts[x.prompt_index, x.sample_index] = x.prompt_ids + output

    class Drafter:
        def propose(self, samples, count):
            rests = (texts[x.request.prompt_index, x.index][len(x.token_ids) :] for x in samples)
            return [Guess([*rest, *[7] * count][:count]) for rest in rests]

    with mock.patch.dict(speculator.DRAFTERS, ngram=Drafter), eagerly():
        yield


def eagerly():
    """Has steps draft whatever it costs."""
    return mock.patch.object(speculator, "LEAST_GAIN", 0)


def check_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
        assert [*map(list, ours.top_logprobs or [])] == [*map(list, theirs.top_logprobs or [])]
        blank = dict.fromkeys(["logprobs", "top_logprobs"])
        assert dataclasses.replace(ours, **blank) == dataclasses.replace(theirs, **blank)
