"""A client's side of the exchange: workers as cards. Everything passes through the scheduler."""

import asyncio
import pickle
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from distributed.core import ConnectionPool

from kopt_daemon.executors.cluster.transport import SILENCE_SECONDS, configure_dask, security_of, unreachable
from kopt_daemon.executors.pool import CardLostError
from kopt_daemon.model.build import Prepared
from kopt_daemon.model.cluster import Cluster
from kopt_daemon.model.errors import InputError, UnavailableError
from kopt_daemon.model.finding import Diagnosis
from kopt_daemon.model.orders import Badge, Method, News, Order
from kopt_daemon.model.outcome import GateOptions, Outcome, Timing
from kopt_daemon.model.shape import Shape, WeightedShape
from kopt_daemon.runner.child import load_data
from kopt_daemon.source.files import read_text

_ROSTER_SECONDS = 1.0
_CLOSING_SECONDS = 1.0


class Link:
    """The way to one scheduler. It holds no session, so it outlasts a restart of the scheduler."""

    def __init__(self, cluster: Cluster) -> None:
        configure_dask()
        self.cluster = cluster
        self._connections: Any = None
        self._cards: dict[str, RemoteCard] = {}
        self._fresh_until = 0.0
        self._listing = asyncio.Lock()
        self._cancellations: set[asyncio.Task[None]] = set()

    async def cards(self) -> list["RemoteCard"]:
        """Every kopt worker that still sends heartbeats."""
        async with self._listing:
            if time.monotonic() > self._fresh_until:
                self._update((await self._ask_scheduler("identity"))["workers"])
                self._fresh_until = time.monotonic() + _ROSTER_SECONDS
        return list(self._cards.values())

    def _update(self, workers: dict[str, Any]) -> None:
        latest = max((worker["last_seen"] for worker in workers.values()), default=0)
        known, self._cards = self._cards, {}
        for address, worker in workers.items():
            if "kopt" in worker and worker["last_seen"] > latest - SILENCE_SECONDS / 2:
                badge = Badge.model_validate_json(worker["kopt"])
                card = known.get(address)
                card = self._cards[address] = card if card and card.badge == badge else RemoteCard(self, address, badge)
                card.load = worker["metrics"].get("kopt_load", 0)

    async def relay(self, worker: str, **message: object) -> Any:
        try:
            return await self._ask_scheduler("proxy", worker=worker, msg=message)
        except UnavailableError as error:
            self._fresh_until = 0.0
            raise CardLostError(f"The worker at {worker} was lost, or the scheduler cannot reach it.") from error

    def cancel(self, worker: str, ticket: str) -> None:
        """In the background. If the word does not get through, the order's lease runs out."""

        async def send() -> None:
            with suppress(CardLostError):
                await self.relay(worker, op="kopt_cancel", ticket=ticket)

        self._cancellations.add(sending := asyncio.create_task(send()))
        sending.add_done_callback(self._cancellations.discard)

    async def _ask_scheduler(self, operation: str, **arguments: object) -> Any:
        if self._connections is None or not self._connections.open:
            # Read afresh whenever no connection stands, so that new certificates need no new daemon.
            tls = security_of(self.cluster).get_connection_args("client")
            self._connections = self._connections or await ConnectionPool(deserialize=False)
            self._connections.connection_args = tls
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                return await getattr(self._connections(self.cluster.scheduler), operation)(**arguments)
        except Exception as error:  # Dask passes on the scheduler's own errors as plain `Exception`.
            raise unreachable(self.cluster, error) from error

    async def close(self) -> None:
        if self._cancellations:
            await asyncio.wait(self._cancellations, timeout=_CLOSING_SECONDS)
        if self._connections is not None:
            await self._connections.close()


class RemoteCard:
    def __init__(self, link: Link, address: str, badge: Badge) -> None:
        self._link, self._address = link, address
        self.badge, self.facts = badge, badge.facts
        self.load = 0

    async def choose_shapes(self, prepared: Prepared) -> tuple[WeightedShape, ...]:
        return cast(tuple[WeightedShape, ...], await self._call(_order("choose_shapes", prepared)))

    async def bench(self, prepared: Prepared, shapes: Sequence[Shape]) -> tuple[Timing, ...]:
        return cast(tuple[Timing, ...], await self._call(_order("bench", prepared, tuple(shapes))))

    async def profile(self, prepared: Prepared, timing: Timing, publish: Callable[[Diagnosis], None]) -> Diagnosis:
        order = _order("profile", prepared, timing)
        return _without_report(await self._call(order, lambda stage: publish(_without_report(stage))))

    async def judge(self, original: Prepared, candidate: Prepared, options: GateOptions) -> Outcome:
        order = _order("judge", original, candidate, options)
        return cast(Outcome, await self._call(order.model_copy(update={"references": _references(original)})))

    async def _call(self, order: Order, publish: Callable[[Diagnosis], None] = lambda _: None) -> Any:
        ticket = uuid.uuid4().hex
        unsent: bytes | None = pickle.dumps(order)
        news = News()
        try:
            while not news.done:
                reply = await self._link.relay(self._address, op="kopt_ask", ticket=ticket, order=unsent)
                if reply is None:
                    raise CardLostError(f"The worker at {self._address} dropped the job.")
                news, unsent = load_data(reply), None
                self.load = news.load
                for stage in news.stages:
                    publish(stage)
        except asyncio.CancelledError:
            self._link.cancel(self._address, ticket)
            raise
        if news.error is not None:
            raise (InputError if news.bad_input else UnavailableError)(news.error)
        return news.result


def _order(method: Method, *arguments: object) -> Order:
    return Order(method=method, arguments=arguments)


def _references(prepared: Prepared) -> dict[str, str]:
    paths = {build.plan.reference.rpartition(":")[0] for build in prepared.builds if build.plan.reference}
    return {path: read_text(Path(path)) for path in paths}


def _without_report(diagnosis: Diagnosis) -> Diagnosis:
    """Nsight Compute's file stays on the worker."""
    return diagnosis.model_copy(update={"report_path": None})
