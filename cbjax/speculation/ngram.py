"""Prompt-lookup drafting: finds a sample's last n-gram in its prompt, output or siblings."""

from collections.abc import Sequence

from cbjax.request import Sample
from cbjax.speculation.drafter import Guess

LENGTHS = 8, 4, 2  # The n-gram lengths, in the order in which they are tried.
FINISHED_KEPT = 16  # The finished siblings that an index may hold beyond its running ones.


class NgramIndex:
    """The n-grams of some of one request's samples, each with the place of the token after it.

    An n-gram keeps its first place, which has the most tokens after it.
    """

    def __init__(self) -> None:
        self._places: dict[tuple[int, ...], tuple[Sample, int]] = {}
        self._num_read: dict[Sample, int] = {}

    @property
    def has_running_samples(self) -> bool:
        return any(sample.is_running for sample in self._num_read)

    def catch_up(self, running: Sequence[Sample]) -> None:
        """Indexes the new tokens of the running samples, and of those indexed before."""
        if len(self._num_read) > 2 * len(running) + FINISHED_KEPT:
            self._places.clear()
            self._num_read.clear()
        for sample in dict.fromkeys([*self._num_read, *running]):
            ids = sample.token_ids
            # Siblings share a prompt, so only the first sample's is indexed.
            prompt_read = len(sample.request.prompt_ids) if self._num_read else 0
            for position in range(self._num_read.get(sample, prompt_read), len(ids)):
                place = sample, position
                for length in LENGTHS:
                    if position >= length:
                        self._places.setdefault(tuple(ids[position - length : position]), place)
            self._num_read[sample] = len(ids)

    def guess(self, sample: Sample, count: int) -> Guess | None:
        """Returns the tokens that followed the longest known n-gram at a sample's end."""
        for length in LENGTHS:
            ngram = tuple(sample.token_ids[-length:])
            if place := self._places.get(ngram):
                source, position = place
                following = source.token_ids[position : position + count]
                if source is sample:  # A match that runs into the sample's end is a loop.
                    following = (following * count)[:count]
                return Guess(following, kind=len(ngram))
        return None


class NgramDrafter:
    """The `Drafter` that looks n-grams up. It keeps an index for each request that is running."""

    def __init__(self) -> None:
        self._indexes: dict[int, NgramIndex] = {}

    def propose(self, samples: Sequence[Sample], count: int) -> list[Guess | None]:
        by_request: dict[int, list[Sample]] = {}
        for sample in samples:
            by_request.setdefault(sample.request_id, []).append(sample)
        for request_id in self._indexes.keys() - by_request.keys():
            if not self._indexes[request_id].has_running_samples:
                del self._indexes[request_id]
        for request_id, running in by_request.items():
            self._indexes.setdefault(request_id, NgramIndex()).catch_up(running)
        return [self._indexes[sample.request_id].guess(sample, count) for sample in samples]
