"""What a handler works with: the daemon's shared resources, and the way back to its client."""

import asyncio
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kopt_daemon.executors.base import Executor
from kopt_daemon.model.events import Event
from kopt_daemon.service.rpc import Peer
from kopt_daemon.store.store import Store

if TYPE_CHECKING:
    from kopt_daemon.executors.local import LocalExecutors


class Shared:
    def __init__(self) -> None:
        self.store = Store()
        self.active_runs: set[str] = set()
        self._executors: LocalExecutors | None = None

    async def executor(self, device: str) -> Executor:
        """Of several GPUs, such as `0,1`, the first."""
        if self._executors is None:
            # Requests that only read the store need neither the compiler nor NumPy.
            from kopt_daemon.executors.local import LocalExecutors

            self._executors = LocalExecutors()
        return await self._executors.get(device.split(",")[0])

    async def release_devices(self) -> None:
        executors, self._executors = self._executors, None
        if executors:
            await executors.close()

    async def close(self) -> None:
        await asyncio.gather(self.release_devices(), self.store.close(), return_exceptions=True)


@dataclass(frozen=True)
class Job:
    shared: Shared
    peer: Peer
    call_id: int

    @property
    def store(self) -> Store:
        return self.shared.store

    def report(self, event: Event) -> None:
        self.peer.notify("event", {"call": self.call_id, "event": event.model_dump(mode="json")})

    async def ask_model(self, system: str, prompt: str) -> str:
        question = {"call": self.call_id, "system": system, "prompt": prompt}
        return str((await self.peer.call(self.peer.new_id(), "ask_model", question)).get("text", ""))
