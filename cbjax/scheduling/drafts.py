"""Speculation in the scheduler: pages for a step's drafts, and lengths once they are verified.

With drafts in flight, the host knows only bounds on a sequence's length. Pages are reserved for the
upper bound, and are shared or freed by the lower.
"""

import numpy as np

from cbjax.scheduling.scheduler import Scheduler
from cbjax.scheduling.sequence import Drafts, S, ScheduledStep


def add_drafts(scheduler: Scheduler[S], step: ScheduledStep[S], wanted: Drafts) -> None:
    """Gives a step as many of the wanted drafts as free pages allow. Drafts never preempt."""
    decodes = scheduler.decodes
    counts = np.zeros(len(wanted.counts), np.int32)
    budget = scheduler.max_tokens - step.tokens
    for row in np.flatnonzero(wanted.counts).tolist():
        sequence = decodes.synced(step.slots.item(row))
        unconfirmed = decodes.unconfirmed.item(sequence.slot)
        longest = step.lengths.item(row) + unconfirmed
        # A windowed group's table has room for `max_tokens` beside the window.
        room_in_table = scheduler.max_tokens - 1 - unconfirmed
        count = min(wanted.counts.item(row), budget, room_in_table)
        target = min(longest + count, sequence.max_length - 1)
        reached = scheduler.extend_decode(sequence, target)
        counts[row] = reached - longest
        budget -= reached - longest
        if sequence.new_pages:
            scheduler.publish_pages(step, sequence)
    step.drafts = wanted._replace(counts=counts)
    decodes.unconfirmed[step.slots] += counts
    scheduler.drafted_tokens += step.num_drafts


def confirm(scheduler: Scheduler[S], step: ScheduledStep[S], accepted: list[int]) -> None:
    """Advances each decode by its accepted drafts, which have to be in `token_ids` already."""
    assert step.drafts is not None
    decodes = scheduler.decodes
    scheduler.accepted_tokens += sum(accepted)
    drafted = step.drafts.counts.tolist()
    for sequence, num_drafted, num_accepted in zip(step.decodes, drafted, accepted, strict=True):
        if not num_drafted or step.number <= sequence.discarded_through:
            continue
        was_preempted = sequence not in decodes
        if was_preempted:
            sequence.length += num_accepted
            continue
        decodes.unconfirmed[sequence.slot] -= num_drafted
        decodes.lengths[sequence.slot] += num_accepted
        scheduler.kv_cache.insert(decodes.synced(sequence.slot))
        scheduler.kv_cache.free_behind_window(sequence)
