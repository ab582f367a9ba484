"""The cache of recurrent states. In a recurrent model, a prefix's KV is useless without one."""

from collections import OrderedDict
from collections.abc import Iterable

from cbjax.scheduling.prefix_cache import Prefix, PrefixTree


class StateCache:
    """The slots for cached recurrent states. The least recently used state is evicted first.

    Attributes:
        unwritten: The prefixes whose states the step that is being scheduled has yet to compute.
    """

    def __init__(self, tree: PrefixTree, slots: Iterable[int]) -> None:
        self.unwritten: set[Prefix] = set()
        self._tree = tree
        self._free = list(slots)
        self._slot_of: OrderedDict[Prefix, int] = OrderedDict()

    @property
    def has_room(self) -> bool:
        return len(self.unwritten) < len(self._free) + len(self._slot_of)

    def __contains__(self, prefix: Prefix) -> bool:
        return prefix in self._slot_of and prefix not in self.unwritten

    def use(self, prefix: Prefix) -> int:
        """Returns the slot with a prefix's state, and marks the state as recently used."""
        self._slot_of.move_to_end(prefix)
        return self._slot_of[prefix]

    def keep(self, prefix: Prefix) -> int:
        """Returns the slot to copy a prefix's state to after the step. Requires `has_room`."""
        if prefix not in self._slot_of:
            prefix.users += 1
            if not self._free:
                oldest = next(cached for cached in self._slot_of if cached not in self.unwritten)
                self.drop(oldest)
            self._slot_of[prefix] = self._free.pop()
        self.unwritten.add(prefix)
        return self.use(prefix)

    def drop(self, prefix: Prefix) -> None:
        """Evicts a prefix's state, if cached."""
        if prefix in self._slot_of:
            self._free.append(self._slot_of.pop(prefix))
            self._tree.leave(prefix)

    def clear(self) -> None:
        for prefix in list(self._slot_of):
            self.drop(prefix)
