"""Hands out the pool's blocks, and the slots of the block table."""

from collections.abc import Iterable


class Allocator:
    """The numbers below `size`, each free or taken. The highest go first."""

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
