"""Remembers the latest results of slow coroutines."""

from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from kopt_daemon.model.recent import Recent

V = TypeVar("V")


class Memo(Generic[V]):
    def __init__(self, capacity: int) -> None:
        self._values: Recent[V] = Recent(capacity)

    async def get(self, key: Hashable, make: Callable[[], Awaitable[V]]) -> V:
        known = self._values.get(key)
        return self._values.keep(key, await make() if known is None else known)
