"""When to cut a prompt's chunk down to a bucket, and not pad its step up to the next."""

import bisect
from typing import NamedTuple

# Up to this many tokens, a step's time goes on reading the weights, and padding costs little.
CHEAP_TOKENS = 128


class StepSizes(NamedTuple):
    """The buckets of steps with prompts, and those of steps that only decode."""

    mixed: tuple[int, ...]
    decodes: tuple[int, ...]

    def excess(self, tokens: int, decodes: int) -> int:
        """Returns how many of a step's tokens should wait for the next step of these decodes.

        It is 0 unless the two steps then come to fewer tokens, with their padding.
        """
        num_smaller = bisect.bisect_right(self.mixed, tokens)
        if num_smaller == 0:
            return 0
        smaller = self.mixed[num_smaller - 1]
        if smaller < CHEAP_TOKENS or smaller <= decodes:
            return 0
        excess = tokens - smaller
        if_whole = _padded(self.mixed, tokens) + _padded(self.decodes, decodes)
        if_cut = smaller + _padded(self.mixed, decodes + excess)
        return excess if if_cut < if_whole else 0


def _padded(buckets: tuple[int, ...], tokens: int) -> int:
    return buckets[bisect.bisect_left(buckets, tokens)]
