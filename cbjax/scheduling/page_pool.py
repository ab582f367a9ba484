"""The KV pool's pages: which are free, which are in use, and which are only cached."""

from collections import OrderedDict
from collections.abc import Iterable

from cbjax.scheduling.kv_layout import KVLayout
from cbjax.scheduling.prefix_cache import Page, Prefix, PrefixTree


class Allocator:
    """A free list of the numbers below `size`, for blocks or slots. The highest go first."""

    def __init__(self, size: int) -> None:
        self._free = list(range(size))
        self._taken: set[int] = set()

    @property
    def available(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        if count > len(self._free):
            raise RuntimeError(f"{count} were asked for, and {len(self._free)} are free")
        taken = [self._free.pop() for _ in range(count)]
        self._taken.update(taken)
        return taken

    def release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if number not in self._taken:
                raise RuntimeError(f"{number} was released, but is not taken")
            self._taken.remove(number)
            self._free.append(number)


class PagePool:
    """The owner of every page. A page that nobody uses stays cached until its blocks are needed."""

    def __init__(self, layout: KVLayout, blocks: int) -> None:
        self.size = blocks
        self.tree = PrefixTree(layout.page_size)
        self.held_pages = 0
        self._groups = layout.groups
        self._blocks = Allocator(blocks)
        self._idle: OrderedDict[Page, None] = OrderedDict()  # Least recently used first.
        self._idle_blocks = 0

    @property
    def available(self) -> int:
        """The blocks that are free, or would be after evictions."""
        return self._blocks.available + self._idle_blocks

    def new_page(self, group: int, number: int) -> Page:
        """Allocates a page, evicting the least recently used cached pages if necessary."""
        count = self._groups[group].blocks_per_page
        while self._blocks.available < count and self._idle:
            self.evict(next(iter(self._idle)))
        self.held_pages += 1
        return Page(group, number, self._blocks.take(count))

    def share(self, page: Page) -> None:
        """Adds a reference to a cached page."""
        if not page.ref_count:
            self._remove_from_idle(page)
            self.held_pages += 1
        page.ref_count += 1

    def release(self, page: Page, keep: bool = True) -> None:
        """Drops a reference to a page. After the last, a cached page stays only with `keep`."""
        if not page.ref_count:
            raise RuntimeError(f"{page.blocks} were released, but are not held")
        page.ref_count -= 1
        if page.ref_count:
            return
        self.held_pages -= 1
        if keep and page.prefix:
            self._idle[page] = None
            self._idle_blocks += len(page.blocks)
        else:
            self.tree.detach(page)
            self._blocks.release(page.blocks)

    def demote(self, page: Page) -> None:
        """Makes a page that nobody holds the next to be evicted."""
        if page in self._idle:
            self._idle.move_to_end(page, last=False)

    def insert(self, page: Page, prefix: Prefix) -> None:
        """Adds a page to the prefix cache, in place of any earlier copy.

        The earlier copy would be evicted before the pages that follow it, and break their prefix.
        """
        if page.prefix is None:
            if earlier := prefix.pages.get(page.group):
                self.evict(earlier)
            self.tree.attach(prefix, page)

    def evict(self, page: Page) -> None:
        """Removes a page from the prefix cache, and frees the page unless a sequence holds it."""
        self.tree.detach(page)
        if not page.ref_count:
            self._remove_from_idle(page)
            self._blocks.release(page.blocks)

    def clear_cache(self) -> None:
        """Evicts every page that no sequence holds."""
        while self._idle:
            self.evict(next(iter(self._idle)))

    def _remove_from_idle(self, page: Page) -> None:
        del self._idle[page]
        self._idle_blocks -= len(page.blocks)
