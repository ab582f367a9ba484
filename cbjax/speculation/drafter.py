"""What a drafter is. A wrong draft costs time, and never changes a sample."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

from cbjax.request import Sample


class Guess(NamedTuple):
    """The tokens that may follow a sample's `token_ids`.

    Attributes:
        kind: Guesses of one kind are taken to be right equally often.
        on_device: The device has a newer guess in `State.drafts`, which a step takes in its place.
    """

    token_ids: Sequence[int]
    kind: Hashable = None
    on_device: bool = False


class Drafter(Protocol):
    """A source of drafts. To add one, list it in `speculator.DRAFTERS` and in `EngineConfig`."""

    def propose(self, samples: Sequence[Sample], count: int) -> list[Guess | None]:
        """For each sample, a guess of up to `count` tokens, if it has one."""
