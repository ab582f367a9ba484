"""The tree of token prefixes under which computed pages are found again."""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence

import numpy as np


@dataclasses.dataclass(eq=False, slots=True)
class Page:
    """One layer group's KV for the `number`-th page of some sequences' tokens.

    Attributes:
        ref_count: The running sequences that read the page. Only the first one writes.
        prefix: The tree's node for the page, if the page is cached.
    """

    group: int
    number: int
    blocks: list[int]
    ref_count: int = 1
    prefix: "Prefix | None" = None


@dataclasses.dataclass(eq=False, slots=True)
class Prefix:
    """A whole number of pages of tokens: those of `parent`, then `tokens`.

    Attributes:
        parent: The prefix that is one page shorter, or for a first page, the sequence's root.
        pages: The KV of `tokens` by layer group, for the groups that still have it.
        routes: The experts that `tokens` were sent to, in a scope that records them.
        branches: The number of known prefixes that are one page longer.
        users: The pages, longer prefixes and sequences that keep this prefix in the tree.
    """

    parent: Hashable
    tokens: tuple[int, ...]
    pages: dict[int, Page] = dataclasses.field(default_factory=dict)
    routes: np.ndarray | None = None
    branches: int = 0
    users: int = 0


class PrefixTree:
    """The tree of the token prefixes that have cached pages.

    Keys are compared in full, so no collision of hashes can give a false hit.
    """

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._prefixes: dict[tuple[Hashable, tuple[int, ...]], Prefix] = {}
        self._last_registered: tuple[Hashable, Sequence[int], Hashable] = None, (), None

    def __len__(self) -> int:
        return len(self._prefixes)

    def path(self, scope: Hashable, token_ids: Sequence[int], limit: int) -> Iterator[Prefix]:
        """Yields the known prefixes of `token_ids[:limit]`, shortest first."""
        parent = scope
        size = self._page_size
        for end in range(size, limit + 1, size):
            prefix = self._prefixes.get((parent, tuple(token_ids[end - size : end])))
            if prefix is None:
                return
            yield prefix
            parent = prefix

    def register(self, scope: Hashable, token_ids: Sequence[int]) -> Hashable:
        """Adds the prefixes of a prompt that has no pages yet, so that its forks are known.

        Returns the longest prefix, which the caller has to `leave` later.
        """
        last_scope, last_ids, last = self._last_registered
        is_same_prompt = last_ids is token_ids and last_scope == scope
        if is_same_prompt and isinstance(last, Prefix) and last.users:
            last.users += 1  # A prompt's samples come in a row, and may be a thousand.
            return last
        prefix = scope
        size = self._page_size
        for end in range(size, len(token_ids) + 1, size):
            prefix = self.descend(prefix, tuple(token_ids[end - size : end]))
        self._last_registered = scope, token_ids, prefix
        return prefix

    def descend(self, parent: Hashable, tokens: tuple[int, ...]) -> Prefix:
        """Moves a user from `parent` to the prefix that adds `tokens` to it."""
        prefix = self._prefixes.get((parent, tokens))
        if prefix is None:  # The new prefix takes the user's place on the parent.
            prefix = Prefix(parent, tokens)
            self._prefixes[parent, tokens] = prefix
            if isinstance(parent, Prefix):
                parent.branches += 1
        else:
            self.leave(parent)
        prefix.users += 1
        return prefix

    def leave(self, prefix: Hashable) -> None:
        """Takes a user off a prefix, and forgets the prefixes that are left with none."""
        while isinstance(prefix, Prefix):
            prefix.users -= 1
            if prefix.users:
                return
            del self._prefixes[prefix.parent, prefix.tokens]
            prefix = prefix.parent
            if isinstance(prefix, Prefix):
                prefix.branches -= 1

    def attach(self, prefix: Prefix, page: Page) -> None:
        prefix.pages[page.group] = page
        page.prefix = prefix
        prefix.users += 1

    def detach(self, page: Page) -> None:
        if prefix := page.prefix:
            del prefix.pages[page.group]
            page.prefix = None
            self.leave(prefix)
