"""Adds up where the engine's thread spends its time."""

import time
from collections import defaultdict
from typing import Self


class Stopwatch:
    """The time that the engine's thread has spent on each activity.

    `with stopwatch(activity):` counts toward that activity, and not toward one around it.
    """

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._activities = ["idle"]
        self._since = time.perf_counter()

    def __call__(self, activity: str) -> Self:
        self._lap()
        self._activities.append(activity)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self._lap()
        self._activities.pop()

    def _lap(self) -> None:
        since, self._since = self._since, time.perf_counter()
        self.seconds[self._activities[-1]] += self._since - since
