"""Drafts what followed a sample's last tokens before: in its prompt, its output or a sibling's."""

import weakref
from collections.abc import Mapping, Sequence

from cbjax.request import Request, Sample
from cbjax.speculation.drafter import Guess, Siblings

LENGTHS = 8, 4, 2  # Of the n-grams, in the order in which they are tried.


class NgramIndex:
    """The n-grams of one request's samples, each with the sample and position that follow it.

    An n-gram keeps its first place, which has the most tokens after it.
    """

    def __init__(self) -> None:
        self._places: dict[tuple[int, ...], tuple[int, int]] = {}
        self._num_read: dict[int, int] = {}

    def catch_up(self, samples: Mapping[int, Sample]) -> None:
        for index, sample in samples.items():
            ids = sample.token_ids
            prompt_read = len(sample.request.prompt_ids) if self._num_read else 0
            for position in range(self._num_read.get(index, prompt_read), len(ids)):
                place = index, position
                for length in LENGTHS:
                    if position >= length:
                        self._places.setdefault(tuple(ids[position - length : position]), place)
            self._num_read[index] = len(ids)

    def guess(self, sample: Sample, samples: Mapping[int, Sample], count: int) -> Guess | None:
        for length in LENGTHS:
            ngram = tuple(sample.token_ids[-length:])
            if place := self._places.get(ngram):
                index, position = place
                following = samples[index].token_ids[position : position + count]
                if index == sample.index:  # If that reaches its own end, it is in a loop.
                    following = (following * count)[:count]
                return Guess(following, kind=len(ngram))
        return None


class NgramDrafter:
    """The `Drafter` that looks n-grams up. It reads a request only once it is asked about it."""

    def __init__(self) -> None:
        self._indexes: weakref.WeakKeyDictionary[Request, NgramIndex] = weakref.WeakKeyDictionary()

    def propose(
        self, samples: Sequence[Sample], siblings: Siblings, count: int
    ) -> list[Guess | None]:
        for request, sample in {x.request: x for x in samples}.items():
            self._indexes.setdefault(request, NgramIndex()).catch_up(siblings(sample))
        return [self._indexes[x.request].guess(x, siblings(x), count) for x in samples]
