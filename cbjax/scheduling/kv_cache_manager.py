"""Which pages a sequence holds, from its admission to its release."""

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
    """The tokens that a sequence need not compute, and the cached pages that hold their KV.

    Attributes:
        cached: The pages on the device, by group and page number. Any others are swapped out.
        path: The prefixes of the sequence that the tree knows, which may go past `tokens`.
        state_slot: The slot with the recurrent state after `tokens`, unless the state is swapped.
        has_better_soon: Whether the step being scheduled saves the state of a longer prefix.
    """

    tokens: int
    cached: dict[tuple[int, int], Page]
    path: list[Prefix]
    state_slot: int | None = None
    has_better_soon: bool = False

    @property
    def shared_blocks(self) -> int:
        """The blocks that cost the pool nothing, since running sequences hold them already."""
        return sum(len(page.blocks) for page in self.cached.values() if page.ref_count)


class KVCacheManager:
    """The KV cache manager, which allocates and frees the pages of sequences.

    Args:
        state_slots: The slots for cached recurrent states. If given, a cache hit has to end at a
            prefix whose state is cached.

    Attributes:
        weights_epoch: Counts the updates that kept KV. Pages are shared only within an epoch.
        publishes_at: For each offset in a page, whether a decode at that offset has pages to cache
            or to free: the decode has just begun a page, or a sliding window has just left one.
    """

    def __init__(
        self, layout: KVLayout, blocks: int, host: HostCache | None, state_slots: range | None
    ) -> None:
        self.pool = PagePool(layout, blocks)
        self.states = None if state_slots is None else StateCache(self.pool.tree, state_slots)
        self.host = host
        self.weights_epoch = 0
        self._page_size = layout.page_size
        self._groups = layout.groups
        self._windowed = [(i, group) for i, group in enumerate(layout.groups) if group.shape.window]
        window_ends = [group.shape.window - 1 for group in layout.groups if group.shape.window]
        self.publishes_at = np.zeros(layout.page_size, bool)
        self.publishes_at[np.array([1, *window_ends]) % layout.page_size] = True
        self._blocks_per_page = sum(group.blocks_per_page for group in layout.groups)

    def register(self, sequence: Sequence) -> None:
        """Adds a new prompt to the tree, so that earlier sequences keep what it can reuse."""
        sequence.weights_epoch = self.weights_epoch
        if self._windowed or self.states:
            sequence.registered_prefix = self.pool.tree.register(sequence.root, sequence.key_ids)

    def unregister(self, sequence: Sequence) -> None:
        """Forgets a sequence that has ended and holds no pages."""
        self.discard_swapped(sequence)
        self.pool.tree.leave(sequence.registered_prefix)
        sequence.registered_prefix = None

    def renew(self, sequence: Sequence) -> None:
        """Drops a waiting sequence's old KV, so that the sequence starts in the current epoch."""
        self.unregister(sequence)
        sequence.spans_from = None
        self.register(sequence)

    def match_prefix(self, sequence: Sequence) -> CacheHit:
        """Finds the most tokens that a sequence can skip, by the prefix cache or a swap.

        A sequence that spans an update gets back all the KV that it had, or else is renewed.
        """
        if sequence.spans_from is not None:
            old_path = self._path(sequence, sequence.spans_from)
            if start := self._start_from_swap(sequence, old_path):
                return start
            self.renew(sequence)
        path = self._path(sequence, sequence.skippable)
        hit_tokens = self._longest_hit(path)
        swap_is_longer = sequence.swapped and sequence.swapped.tokens > hit_tokens
        if swap_is_longer and (start := self._start_from_swap(sequence, path)):
            return start
        start = self._start_at(hit_tokens, path)
        pages = hit_tokens // self._page_size
        if self.states is None:
            return start
        return start._replace(
            state_slot=self.states.use(path[pages - 1]) if hit_tokens else None,
            has_better_soon=not self.states.unwritten.isdisjoint(path[pages:]),
        )

    def allocate(self, sequence: Sequence, start: CacheHit) -> None:
        """Gives an admitted sequence the pages of its cache hit, and restores any swapped KV."""
        for page in start.cached.values():  # First, so that no new page evicts them.
            self.pool.share(page)
        sequence.pages = [deque() for _ in self._groups]
        restored = []
        for key in self._pages_for(start.tokens):
            if key in start.cached:
                page = start.cached[key]
            else:
                page = self.pool.new_page(*key)
                restored.append(page)
            self._hold(sequence, page)
        if self.host and sequence.swapped:
            self.host.restore(sequence.swapped, restored)
            if start.tokens and start.state_slot is None:
                self.host.restore_state(sequence.swapped, sequence.slot)
            self.discard_swapped(sequence)
        if sequence.routes:
            known = []
            for prefix in start.path[: start.tokens // self._page_size]:
                if prefix.routes is None:
                    break
                known.append(prefix.routes)
            sequence.routes.restart(known, start.tokens)
        sequence.num_scheduled = start.tokens
        sequence.forks = [start.tokens]
        sequence.num_reserved = math.ceil(start.tokens / self._page_size) * self._page_size
        sequence.had_cache_hit |= bool(start.cached)
        if self.states:
            sequence.state_stops = self._state_stops(sequence, start)

    def state_stop(self, sequence: Sequence, reached: int) -> int | None:
        """Returns where, up to `reached`, a chunk should end to cache its recurrent state."""
        stops = sequence.state_stops
        while self.states and stops and stops[-1] <= reached:
            stop = stops.pop()
            if self.states.has_room:
                return stop
        return None

    def keep_state(self, sequence: Sequence) -> int:
        """Reserves a slot for the state after a chunk that ended at a `state_stop`."""
        assert self.states and sequence.prefix
        return self.states.keep(sequence.prefix)

    def clear_cache(self) -> None:
        self.pool.clear_cache()
        if self.states:
            self.states.clear()

    def extend(self, sequence: Sequence, tokens: int) -> int:
        """Adds pages for up to `tokens` tokens. Returns the tokens that now have room."""
        while sequence.num_reserved < tokens and self.pool.available >= self._blocks_per_page:
            number = sequence.num_reserved // self._page_size
            for index in range(len(self._groups)):
                self._hold(sequence, self.pool.new_page(index, number))
            sequence.num_reserved += self._page_size
        return min(sequence.num_reserved, tokens)

    def insert(self, sequence: Sequence) -> None:
        """Adds a sequence's full pages of confirmed tokens to the prefix cache.

        Pages are added as soon as they are scheduled. A scheduled step always runs, and each layer
        writes all its KV before reading any. So sequences can share pages within one step.
        """
        size = self._page_size
        ids = sequence.key_ids
        cacheable = min(sequence.num_scheduled, len(ids))
        if sequence.spans_from is not None:
            cacheable = min(cacheable, sequence.spans_from)
        for start in range(sequence.num_cached, cacheable - size + 1, size):
            parent = sequence.prefix or sequence.root
            sequence.prefix = self.pool.tree.descend(parent, tuple(ids[start : start + size]))
            if isinstance(parent, Prefix) and parent.branches > 1:
                sequence.forks.append(start)
            sequence.num_cached = start + size
            number = start // size
            if sequence.routes and not sequence.prefix.pages:
                sequence.prefix.routes = sequence.routes.page(number)
            for pages in sequence.pages:
                if pages and number >= pages[0].number:
                    self.pool.insert(pages[number - pages[0].number], sequence.prefix)

    def free_behind_window(self, sequence: Sequence) -> None:
        """Frees the pages that lie behind the next token's sliding window."""
        for index, group in self._windowed:
            pages = sequence.pages[index]
            first = group.first_page(sequence.num_scheduled)
            while pages and pages[0].number < first:
                page = pages.popleft()
                # No prompt is likely to end mid-output, and such pages would flush the cache.
                is_in_prompt = page.number * self._page_size < sequence.prompt_length
                self.pool.release(page, keep=is_in_prompt)
                if not self._serves_a_likely_hit(page, group, sequence):
                    self.pool.demote(page)

    def swap_out(self, sequence: Sequence) -> None:
        """Copies unshared KV to host memory, if that beats recomputing. Releases no pages."""
        if not self.host:
            return
        tokens = sequence.num_scheduled
        size = self._page_size
        held = (page for pages in sequence.pages for page in pages)
        written = (page for page in held if page.number * size < tokens)
        unshared = [page for page in written if page.ref_count == 1]
        shared_tokens = 0
        if not self.states:  # Shared pages spare no recomputing without a recurrent state.
            longest_group = max(sequence.pages, key=len)
            shared_tokens = size * sum(page.ref_count > 1 for page in longest_group)
        sequence.swapped = self.host.save(unshared, shared_tokens, tokens, sequence.slot)

    def discard_swapped(self, sequence: Sequence) -> None:
        if self.host and sequence.swapped:
            self.host.discard(sequence.swapped)
            sequence.swapped = None

    def release(self, sequence: Sequence) -> None:
        """Releases all of a sequence's pages. The full ones stay in the prefix cache."""
        self.insert(sequence)
        # The last pages go first, and so are evicted first: they are no use without the others.
        held = (page for pages in sequence.pages for page in pages)
        for page in sorted(held, key=lambda page: -page.number):
            self.pool.release(page)
        self.pool.tree.leave(sequence.prefix)
        sequence.pages = []
        sequence.new_pages = []
        sequence.prefix = None
        sequence.num_scheduled = 0
        sequence.num_reserved = 0
        sequence.num_cached = 0

    def evict(self, sequence: Sequence) -> None:
        """Removes the pages and states of a sequence's tokens from the prefix cache."""
        path = self._path(sequence, len(sequence.token_ids))
        for page in [page for prefix in path for page in prefix.pages.values()]:
            self.pool.evict(page)
        if self.states:
            for prefix in path:
                self.states.drop(prefix)

    def _state_stops(self, sequence: Sequence, start: CacheHit) -> list[int]:
        """Returns the lengths at which to cache the recurrent state, longest first.

        These are the forks with other prompts, and the last page boundaries of prompt and output.
        """
        if sequence.spans_from is not None:
            return []
        size = self._page_size
        forks = [size * count for count, prefix in enumerate(start.path, 1) if prefix.branches > 1]
        ends = sequence.skippable, sequence.prompt_length - 1, sequence.length - 1
        stops = {*forks, *(end - end % size for end in ends)}
        return sorted((stop for stop in stops if stop > start.tokens), reverse=True)

    def _hold(self, sequence: Sequence, page: Page) -> None:
        sequence.pages[page.group].append(page)
        sequence.new_pages.append(page)

    def _pages_for(self, tokens: int) -> Iterator[tuple[int, int]]:
        """Yields the group and number of each page needed to continue after `tokens` tokens."""
        for index, group in enumerate(self._groups):
            for number in range(group.first_page(tokens), math.ceil(tokens / self._page_size)):
                yield index, number

    def _path(self, sequence: Sequence, limit: int) -> list[Prefix]:
        return list(self.pool.tree.path(sequence.root, sequence.key_ids, limit))

    def _start_from_swap(self, sequence: Sequence, path: list[Prefix]) -> CacheHit | None:
        """Returns the start after a sequence's swapped tokens, if all their pages can be had."""
        swapped = sequence.swapped
        if swapped is None:
            return None
        start = self._start_at(swapped.tokens, path)
        # Shared pages were not swapped out, and may have been evicted since.
        needed = set(self._pages_for(start.tokens))
        available = start.cached.keys() | swapped.offsets.keys()
        return start if needed <= available else None

    def _start_at(self, tokens: int, path: list[Prefix]) -> CacheHit:
        cached = {}
        for index, group in enumerate(self._groups):
            for prefix in path[group.first_page(tokens) : tokens // self._page_size]:
                if page := prefix.pages.get(index):
                    cached[index, page.number] = page
        return CacheHit(tokens, cached, path)

    def _serves_a_likely_hit(self, page: Page, group: LayerGroup, sequence: Sequence) -> bool:
        """Returns whether a hit that ends at a fork, or near the prompt's end, reads a page."""
        near_the_end = group.first_page(sequence.prompt_length - (group.shape.window or 0))
        return page.number >= near_the_end or any(
            group.first_page(fork) <= page.number < fork // self._page_size
            for fork in sequence.forks
        )

    def _longest_hit(self, path: list[Prefix]) -> int:
        """Returns the longest prefix's length that has each group's window, and any state."""
        longest = 0
        # For each group, the first page of its latest run of cached pages.
        unbroken_from = [0] * len(self._groups)
        for count, prefix in enumerate(path, 1):
            tokens = count * self._page_size
            unbroken_from = [n if i in prefix.pages else count for i, n in enumerate(unbroken_from)]
            starts = zip(unbroken_from, self._groups, strict=True)
            has_state = self.states is None or prefix in self.states
            if has_state and all(start <= group.first_page(tokens) for start, group in starts):
                longest = tokens
        return longest
