"""The clusters that clients have named, and which of their workers a request gets."""

import asyncio
import importlib
from collections import Counter
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.errors import UnavailableError
from kopt_daemon.core.settings import Cluster
from kopt_daemon.devices.cluster.messages import WorkerInfo, code_version
from kopt_daemon.devices.executor import CardHost, Executor, Pool

if TYPE_CHECKING:
    from kopt_daemon.devices.cluster.remote import RemoteCard, SchedulerConnection


class Clusters:
    """Kernels are compiled on `machine`: the headers are here, and NVRTC needs no GPU."""

    def __init__(self, machine: CardHost) -> None:
        self._machine = machine
        self._connections: dict[Cluster, SchedulerConnection] = {}
        self._pools: dict[tuple[Cluster, str, tuple[str, str]], Pool] = {}

    async def get(self, cluster: Cluster, device: str) -> Executor:
        """The workers that match, of one model: times from different GPUs cannot be compared."""
        connection = await self._connection(cluster)
        everyone = await connection.cards()
        matching = [card.facts for card in everyone if _matches(card.info, cluster, device)]
        if not (models := Counter(map(_model, matching))):
            raise UnavailableError(_no_match(cluster, device, [card.info for card in everyone]))
        model = max(sorted(models), key=lambda each: (each[1] != "cpu", models[each]))

        async def list_cards() -> list["RemoteCard"]:
            cards = await connection.cards()
            return [card for card in cards if _matches(card.info, cluster, device) and _model(card.facts) == model]

        facts = next(each for each in matching if _model(each) == model)
        pool = self._pools.setdefault((cluster, device, model), Pool(facts, 0, list_cards))
        pool.width = models[model]
        return self._machine.executor_on(pool)

    async def _connection(self, cluster: Cluster) -> "SchedulerConnection":
        if cluster not in self._connections:
            require_extra()
            # In a thread: importing Dask would stall every other client for a second.
            remote = await asyncio.to_thread(importlib.import_module, f"{__package__}.remote")
            self._connections.setdefault(cluster, remote.SchedulerConnection(cluster))
        return self._connections[cluster]

    async def close(self) -> None:
        await asyncio.gather(*(connection.close() for connection in self._connections.values()))


def _model(facts: DeviceFacts) -> tuple[str, str]:
    return facts.name, facts.arch if facts.is_gpu else "cpu"


def _matches(info: WorkerInfo, cluster: Cluster, device: str) -> bool:
    chosen = device == "auto" or info.facts.id in device.split(",")
    named = device == "cpu" or cluster.gpu.lower() in info.facts.name.lower()
    return chosen and named and info.version == code_version()


def _no_match(cluster: Cluster, device: str, workers: Sequence[WorkerInfo]) -> str:
    if not workers:
        return f"The scheduler at {cluster.scheduler} has no worker. Start `kopt worker` on a GPU host."
    there = Counter(
        f"{info.facts.name} as device {info.facts.id}"
        + ("" if info.version == code_version() else ", under another version of kopt")
        for info in workers
    )
    listed = "; ".join(f"{count} × {worker}" for worker, count in there.items())
    wanted = f"device {device}" + (f" and `{cluster.gpu}`" if cluster.gpu else "")
    return (
        f"No worker of {cluster.scheduler} matches {wanted}. It has {listed}. "
        "Start `kopt worker` from this version of kopt, or ask for another device."
    )


def require_extra(package: str = "distributed") -> None:
    """Call it before importing a module that uses Dask."""
    if find_spec(package) is None:
        raise UnavailableError(f"A cluster needs the package {package}. Run `pip install 'kopt-lsp[cluster]'`.")
