"""When a waiting sequence may start, so that it is not preempted again at once."""

from cbjax.scheduling.kv_layout import KVLayout
from cbjax.scheduling.page_pool import PagePool
from cbjax.scheduling.sequence import Sequence


class Admission:
    """The rule by which a waiting sequence may start.

    A sequence starts if every running sequence could still reach its length limit, or if the
    pool keeps some headroom.

    The headroom is the new sequence's size once more, plus, for each running sequence, a page and
    half of the new sequence's output so far. So a sequence's output grows by half between two
    preemptions, and the batch generates at least as much as a preemption can discard.
    """

    def __init__(self, layout: KVLayout, pool: PagePool) -> None:
        self._layout = layout
        self._pool = pool
        self._claims: dict[Sequence, int] = {}  # The most blocks that a sequence can take.
        self._claimed = 0
        self._refused_at = -1

    @property
    def is_blocked(self) -> bool:
        """Whether nothing has ended or been freed since the last refusal, so a retry would fail."""
        return self._pool.available <= self._refused_at

    def has_room(self, sequence: Sequence, shared_blocks: int) -> bool:
        """Says whether a sequence that finds so many of its blocks in use could start now."""
        layout = self._layout
        next_length = min(sequence.length + 1, sequence.max_length)
        needed = layout.blocks_for(next_length) - shared_blocks
        horizon = sequence.length + (sequence.length - sequence.prompt_length) // 2
        growth = layout.blocks_for(horizon) - layout.blocks_for(sequence.length)
        headroom = needed + (len(self._claims) + 1) * (layout.blocks_for(1) + growth)
        all_can_finish = self._claimed + self._claim(sequence, shared_blocks) <= self._pool.size
        required = needed if all_can_finish else needed + headroom
        return required <= self._pool.available

    def enter(self, sequence: Sequence, shared_blocks: int) -> bool:
        """Admits a sequence if the pool has room. Returns whether the sequence was admitted."""
        if not self.has_room(sequence, shared_blocks):
            self._refused_at = self._pool.available
            return False
        self._claims[sequence] = self._claim(sequence, shared_blocks)
        self._claimed += self._claims[sequence]
        return True

    def leave(self, sequence: Sequence) -> None:
        """Drops a sequence's claim, if any, and allows the next attempt at admission."""
        self._claimed -= self._claims.pop(sequence, 0)
        self._refused_at = -1

    def _claim(self, sequence: Sequence, shared_blocks: int) -> int:
        return self._layout.blocks_for(sequence.max_length) - shared_blocks
