"""When a waiting sequence may start, so that it is not preempted again at once."""

from cbjax.scheduling.kv_layout import KVLayout
from cbjax.scheduling.page_pool import PagePool
from cbjax.scheduling.sequence import Sequence


class Admission:
    """The rule by which a waiting sequence may start.

    It starts if all can run to their ends beside it, or if it leaves them headroom.

    The headroom is as much again as the newcomer takes, and for each of them a page and half the
    newcomer's output so far. So a victim's output grows by half between its preemptions, and the
    batch generates as much as a preemption can discard.
    """

    def __init__(self, layout: KVLayout, pool: PagePool) -> None:
        self._layout, self._pool = layout, pool
        self._claims: dict[Sequence, int] = {}  # The most blocks that each running one can take.
        self._claimed = 0
        self._refused_at = -1

    @property
    def is_blocked(self) -> bool:
        """Nothing has ended or been freed since the last refusal, so spare the prefix lookup."""
        return self._pool.available <= self._refused_at

    def enter(self, sequence: Sequence, shared_blocks: int) -> bool:
        layout, available = self._layout, self._pool.available
        needed = layout.blocks_for(sequence.length + 1) - shared_blocks
        claim = layout.blocks_for(sequence.max_length) - shared_blocks
        horizon = sequence.length + (sequence.length - sequence.prompt_length) // 2
        growth = layout.blocks_for(horizon) - layout.blocks_for(sequence.length)
        headroom = needed + (len(self._claims) + 1) * (layout.blocks_for(1) + growth)
        all_can_finish = self._claimed + claim <= self._pool.size
        if needed + (0 if all_can_finish else headroom) > available:
            self._refused_at = available
            return False
        self._claims[sequence] = claim
        self._claimed += claim
        return True

    def leave(self, sequence: Sequence) -> None:
        """For a running sequence, or a waiting one, which may be the one that was refused."""
        self._claimed -= self._claims.pop(sequence, 0)
        self._refused_at = -1
