"""Chooses how many tokens each row of a step drafts. The choice never depends on a clock."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable

import numpy as np

from cbjax.planning.buckets import smallest_holding
from cbjax.planning.plan import Plan
from cbjax.request import Sample
from cbjax.scheduling import drafts
from cbjax.scheduling.scheduler import Scheduler
from cbjax.scheduling.sequence import ON_DEVICE, Drafts, ScheduledStep
from cbjax.speculation.drafter import Drafter, Guess
from cbjax.speculation.mtp import MtpDrafter
from cbjax.speculation.ngram import NgramDrafter

DRAFTERS: dict[str, Callable[[], Drafter]] = {"ngram": NgramDrafter, "mtp": MtpDrafter}
DECAY = 0.98  # Of the moving average of acceptance, for each guessed token.
LEAST_GAIN = 1.1  # The speedup that drafts must promise, since costs are only estimated.


@dataclasses.dataclass
class Acceptance:
    """How often the recent guesses of one kind were right, token by token."""

    right: float = 1
    tried: float = 2

    @property
    def chance(self) -> float:
        return self.right / self.tried

    def add(self, is_right: bool) -> None:
        self.right = self.right * DECAY + is_right
        self.tried = self.tried * DECAY + 1


class Speculator:
    """Chooses the drafts that give the most expected tokens for a step's cost.

    Every guess is compared with the tokens that followed, whether or not a step verified the guess.
    So drafting that has stopped starts again when it would pay.

    Attributes:
        needs_last_tokens: Whether the next step should wait for the last step's tokens. True after
            drafts from the host, since a guess past unverified drafts would mostly be wrong.
    """

    def __init__(self, plan: Plan, scheduler: Scheduler[Sample]) -> None:
        self._scheduler = scheduler
        self._drafter = DRAFTERS[plan.config.speculation]()
        self.needs_last_tokens = False
        self._limits = plan.drafting
        self._buckets = plan.buckets
        self._most_tokens = min(plan.max_tokens, plan.buckets.max_rows)
        self._acceptance: dict[Hashable, Acceptance] = defaultdict(Acceptance)
        self._earlier: list[tuple[Sample, int, Guess]] = []  # Each with its position.

    def add_drafts(self, step: ScheduledStep[Sample]) -> None:
        """Sets the `drafts` of a step that is being scheduled."""
        self._learn()
        self.needs_last_tokens = False
        if step.rows <= self._limits.max_rows:
            drafts.add_drafts(self._scheduler, step, self._wanted(step))

    def _wanted(self, step: ScheduledStep[Sample]) -> Drafts:
        """Returns the drafts that are worth verifying, if there are pages for them."""
        max_drafts = self._limits.max_drafts
        token_ids = np.zeros((len(step.decodes), max_drafts), np.int32)
        if step.chunks:  # Only a step of decodes verifies, but a draft layer may predict.
            return Drafts(np.zeros(len(step.decodes), np.int32), token_ids, depth=1)
        # A constraint's masks and a record of routes need each position on the host.
        rows = [
            row
            for row, sample in enumerate(step.decodes)
            if not (sample.request.constraint or sample.routes)
        ]
        samples = [step.decodes[row] for row in rows]
        guesses = self._drafter.propose(samples, max_drafts + 1)

        chances = np.zeros((step.rows, max_drafts))
        for row, sample, guess in zip(rows, samples, guesses, strict=True):
            if guess is None:
                continue
            self._earlier.append((sample, len(sample.token_ids), guess))
            if guess.on_device:
                in_flight = 0
                count = len(guess.token_ids)
                token_ids[row] = ON_DEVICE
            else:  # The guess has to be right about the tokens in flight too.
                in_flight = step.lengths.item(row) - len(sample.token_ids)
                ids = guess.token_ids[in_flight:][:max_drafts]
                count = len(ids)
                token_ids[row, :count] = ids
            chance = self._acceptance[guess.kind].chance
            chances[row, :count] = chance ** (in_flight + 1 + np.arange(count))
        counts = self._choose(chances)
        self.needs_last_tokens = bool((token_ids[counts > 0] != ON_DEVICE).any())
        return Drafts(counts, token_ids, depth=min(counts.max(initial=0) + 1, max_drafts))

    def _choose(self, chances: np.ndarray) -> np.ndarray:
        """Fills the best bucket with the likeliest drafts, if that beats a step without any."""
        rows = len(chances)
        fixed_cost = self._limits.free_tokens
        descending = np.argsort(-chances, axis=None, kind="stable")
        likeliest = descending[: np.count_nonzero(chances)]
        expected_tokens = rows + np.cumsum(chances.ravel()[likeliest])

        cost_without_drafts = fixed_cost + smallest_holding(self._buckets.decodes, rows)
        best_rate = LEAST_GAIN * rows / cost_without_drafts
        best_count = 0
        for size in self._buckets.decodes:
            room = min(size, self._most_tokens) - rows
            count = min(room, len(likeliest))
            if count <= 0:
                continue
            rate = expected_tokens[count - 1] / (fixed_cost + size)
            if rate > best_rate:
                best_rate = rate
                best_count = count
        row_of_each_draft = likeliest[:best_count] // chances.shape[1]
        return np.bincount(row_of_each_draft, minlength=rows)

    def _learn(self) -> None:
        """Updates the acceptance rates from the last guesses, each up to its first wrong token."""
        for sample, position, guess in self._earlier:
            sampled = sample.token_ids[position : position + len(guess.token_ids)]
            for actual, guessed in zip(sampled, guess.token_ids, strict=False):
                is_right = actual == guessed
                self._acceptance[guess.kind].add(is_right)
                if not is_right:
                    break
        self._earlier.clear()
