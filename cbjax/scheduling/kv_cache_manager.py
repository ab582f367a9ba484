"""Which pages a sequence holds, from its admission to its release."""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cbjax.scheduling.kv_layout import KVLayout, LayerGroup
from cbjax.scheduling.page_pool import PagePool
from cbjax.scheduling.prefix_cache import Page, Prefix
from cbjax.scheduling.sequence import Sequence
from cbjax.scheduling.state_cache import StateCache
from cbjax.scheduling.swap import HostCache


class CacheHit(NamedTuple):
    """The tokens that a sequence need not compute, and the pages for them that the cache has.

    Attributes:
        cached: By group and number. Host memory has the others.
        path: That of all the sequence's tokens, as far as the tree has it.
        state_slot: Where the recurrent state after the tokens is kept, unless host memory has it.
        has_better_soon: Whether the step that is being scheduled keeps a state further on.
    """

    tokens: int
    cached: dict[tuple[int, int], Page]
    path: list[Prefix]
    state_slot: int | None = None
    has_better_soon: bool = False

    @property
    def shared_blocks(self) -> int:
        """Those that cost the pool nothing, since running sequences hold them already."""
        return sum(len(page.blocks) for page in self.cached.values() if page.ref_count)


class KVCacheManager:
    """The KV cache manager, which gives sequences their pages and takes them back."""

    def __init__(
        self, layout: KVLayout, blocks: int, host: HostCache | None, state_slots: range | None
    ) -> None:
        """With `state_slots`, a sequence can start only where its recurrent state was kept."""
        self.pool = PagePool(layout, blocks)
        self.states = None if state_slots is None else StateCache(self.pool.tree, state_slots)
        self.host = host
        self._page_size, self._groups = layout.page_size, layout.groups
        self._windowed = [(i, group) for i, group in enumerate(layout.groups) if group.shape.window]
        # By the offset in a page of a decode's scheduled tokens: whether it has just begun a page,
        # which confirms the one before, or a window has just left one.
        window_ends = [group.shape.window - 1 for group in layout.groups if group.shape.window]
        self.publishes_at = np.zeros(layout.page_size, bool)
        self.publishes_at[np.array([1, *window_ends]) % layout.page_size] = True
        self._blocks_a_page = sum(group.blocks_per_page for group in layout.groups)

    def register(self, sequence: Sequence) -> None:
        """Tells those ahead of a new sequence which of their windows or states it will need."""
        if self._windowed or self.states:
            sequence.registered_prefix = self.pool.tree.register(sequence.scope, sequence.token_ids)

    def unregister(self, sequence: Sequence) -> None:
        """For a sequence that has ended, and holds no pages."""
        self.discard_swapped(sequence)
        self.pool.tree.leave(sequence.registered_prefix)
        sequence.registered_prefix = None

    def match_prefix(self, sequence: Sequence) -> CacheHit:
        path = list(self.pool.tree.path(sequence.scope, sequence.token_ids, sequence.skippable))
        hit, swapped = self._longest_hit(path), sequence.swapped
        if swapped and swapped.tokens > hit:
            start = self._start_at(swapped.tokens, path)
            # The pages that it shared were not saved, and may have been evicted since.
            if {*self._pages_for(start.tokens)} <= start.cached.keys() | swapped.offsets.keys():
                return start
        start, pages = self._start_at(hit, path), hit // self._page_size
        if self.states is None:
            return start
        return start._replace(
            state_slot=self.states.use(path[pages - 1]) if hit else None,
            has_better_soon=not self.states.unwritten.isdisjoint(path[pages:]),
        )

    def allocate(self, sequence: Sequence, start: CacheHit) -> None:
        for page in start.cached.values():  # First, so that no new page evicts them.
            self.pool.share(page)
        sequence.pages, restored = [deque() for _ in self._groups], []
        for key in self._pages_for(start.tokens):
            if key not in start.cached:
                restored.append(self.pool.new_page(*key))
            self._hold(sequence, start.cached.get(key) or restored[-1])
        if self.host and sequence.swapped:
            self.host.restore(sequence.swapped, restored)
            if start.tokens and start.state_slot is None:
                self.host.restore_state(sequence.swapped, sequence.slot)
            self.discard_swapped(sequence)
        if sequence.routes:
            routes = (prefix.routes for prefix in start.path[: start.tokens // self._page_size])
            known = itertools.takewhile(lambda x: x is not None, routes)
            sequence.routes.restart(list(known), start.tokens)
        sequence.num_scheduled, sequence.forks = start.tokens, [start.tokens]
        sequence.num_reserved = start.tokens + -start.tokens % self._page_size
        sequence.had_cache_hit |= bool(start.cached)
        if self.states:
            sequence.state_stops = self._state_stops(sequence, start)

    def state_stop(self, sequence: Sequence, reached: int) -> int | None:
        """Where its next chunk has to end, up to `reached`, so that its state can be kept there."""
        stops = sequence.state_stops
        while self.states and stops and stops[-1] <= reached:
            stop = stops.pop()
            if self.states.has_room:
                return stop
        return None

    def keep_state(self, sequence: Sequence) -> int:
        """The slot for the state after a chunk that ended at a `state_stop`."""
        assert self.states and sequence.prefix
        return self.states.keep(sequence.prefix)

    def clear_cache(self) -> None:
        self.pool.clear_cache()
        if self.states:
            self.states.clear()

    def extend(self, sequence: Sequence, tokens: int) -> int:
        """Adds pages up to `tokens` tokens, as far as the pool allows, and returns how far."""
        while sequence.num_reserved < tokens and self.pool.available >= self._blocks_a_page:
            number = sequence.num_reserved // self._page_size
            for index in range(len(self._groups)):
                self._hold(sequence, self.pool.new_page(index, number))
            sequence.num_reserved += self._page_size
        return min(sequence.num_reserved, tokens)

    def insert(self, sequence: Sequence) -> None:
        """Lets others find its full pages of confirmed tokens, as soon as they are scheduled.

        A scheduled step always runs, and each layer writes all its KV before it reads any. So a
        sequence can share pages that are computed in its own first step.
        """
        size, ids = self._page_size, sequence.token_ids
        for start in range(
            sequence.num_cached, min(sequence.num_scheduled, len(ids)) - size + 1, size
        ):
            parent = sequence.prefix or sequence.scope
            sequence.prefix = self.pool.tree.descend(parent, tuple(ids[start : start + size]))
            if isinstance(parent, Prefix) and parent.branches > 1:
                sequence.forks.append(start)
            sequence.num_cached, number = start + size, start // size
            if sequence.routes and not sequence.prefix.pages:
                sequence.prefix.routes = sequence.routes.page(number)
            for pages in sequence.pages:
                if pages and number >= pages[0].number:
                    self.pool.insert(pages[number - pages[0].number], sequence.prefix)

    def free_behind_window(self, sequence: Sequence) -> None:
        """Returns the pages that lie behind the next token's window."""
        for index, group in self._windowed:
            pages, first = sequence.pages[index], group.first_page(sequence.num_scheduled)
            while pages and pages[0].number < first:
                page = pages.popleft()
                # No prompt is likely to end mid-output, and such pages would flush the cache.
                self.pool.release(page, keep=page.number * self._page_size < sequence.prompt_length)
                if not self._serves_a_likely_hit(page, group, sequence):
                    self.pool.demote(page)

    def swap_out(self, sequence: Sequence) -> None:
        """Copies its unshared KV to host memory, if that pays. Its pages are yet to be released."""
        if self.host:
            tokens, size = sequence.num_scheduled, self._page_size
            written = (p for pages in sequence.pages for p in pages if p.number * size < tokens)
            own = [page for page in written if page.ref_count == 1]
            shared = size * sum(page.ref_count > 1 for page in max(sequence.pages, key=len))
            sequence.swapped = self.host.save(
                own, 0 if self.states else shared, tokens, sequence.slot
            )

    def discard_swapped(self, sequence: Sequence) -> None:
        if self.host and sequence.swapped:
            self.host.discard(sequence.swapped)
            sequence.swapped = None

    def release(self, sequence: Sequence) -> None:
        self.insert(sequence)
        # The last pages go first, and so are evicted first: they are no use without the others.
        held = (page for pages in sequence.pages for page in pages)
        for page in sorted(held, key=lambda page: -page.number):
            self.pool.release(page)
        self.pool.tree.leave(sequence.prefix)
        sequence.pages, sequence.new_pages, sequence.prefix = [], [], None
        sequence.num_scheduled = sequence.num_reserved = sequence.num_cached = 0

    def evict(self, sequence: Sequence) -> None:
        """Takes all the pages for its tokens out of the cache."""
        path = [*self.pool.tree.path(sequence.scope, sequence.token_ids, len(sequence.token_ids))]
        for page in [page for prefix in path for page in prefix.pages.values()]:
            self.pool.evict(page)
        if self.states:
            for prefix in path:
                self.states.drop(prefix)

    def _state_stops(self, sequence: Sequence, start: CacheHit) -> list[int]:
        """Where other prompts part from it, and the last pages of its prompt and its tokens."""
        size = self._page_size
        forks = [size * count for count, prefix in enumerate(start.path, 1) if prefix.branches > 1]
        ends = sequence.skippable, sequence.prompt_length - 1, sequence.length - 1
        stops = {*forks, *(end - end % size for end in ends)}
        return sorted((stop for stop in stops if stop > start.tokens), reverse=True)

    def _hold(self, sequence: Sequence, page: Page) -> None:
        sequence.pages[page.group].append(page)
        sequence.new_pages.append(page)

    def _pages_for(self, tokens: int) -> Iterator[tuple[int, int]]:
        """The group and number of each page that going on from `tokens` tokens takes."""
        for index, group in enumerate(self._groups):
            for number in range(group.first_page(tokens), math.ceil(tokens / self._page_size)):
                yield index, number

    def _start_at(self, tokens: int, path: list[Prefix]) -> CacheHit:
        cached = {
            (index, page.number): page
            for index, group in enumerate(self._groups)
            for prefix in path[group.first_page(tokens) : tokens // self._page_size]
            if (page := prefix.pages.get(index))
        }
        return CacheHit(tokens, cached, path)

    def _serves_a_likely_hit(self, page: Page, group: LayerGroup, sequence: Sequence) -> bool:
        """Hits end at a fork, or within a window of the prompt's end."""
        near_the_end = group.first_page(sequence.prompt_length - (group.shape.window or 0))
        return page.number >= near_the_end or any(
            group.first_page(fork) <= page.number < fork // self._page_size
            for fork in sequence.forks
        )

    def _longest_hit(self, path: list[Prefix]) -> int:
        """The most tokens that have a kept state if they need one, and each group's window."""
        longest, unbroken_from = 0, [0] * len(self._groups)
        for count, prefix in enumerate(path, 1):
            tokens = count * self._page_size
            unbroken_from = [n if i in prefix.pages else count for i, n in enumerate(unbroken_from)]
            starts = zip(unbroken_from, self._groups, strict=True)
            has_state = self.states is None or prefix in self.states
            if has_state and all(start <= group.first_page(tokens) for start, group in starts):
                longest = tokens
        return longest
