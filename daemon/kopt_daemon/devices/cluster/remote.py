"""A cluster's client, which sees each worker as a card. Everything passes through the scheduler."""

import asyncio
import itertools
import pickle
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast, get_args

from distributed.core import ConnectionPool

from kopt_daemon.core.errors import UnavailableError
from kopt_daemon.core.finding import Diagnosis
from kopt_daemon.core.settings import Cluster
from kopt_daemon.devices.child import load_data
from kopt_daemon.devices.cluster.messages import ERROR_KINDS, JobRequest, JobStatus, Method, WorkerInfo, file_digests
from kopt_daemon.devices.cluster.transport import SILENCE_SECONDS, configure_dask, security_of, unreachable
from kopt_daemon.devices.executor import CardLostError

Publish = Callable[[Diagnosis], None]

_CHUNK_BYTES = 1 << 20
_LISTING_SECONDS = 1.0
_CLOSING_SECONDS = 1.0


class SchedulerConnection:
    """It holds no session, so it outlasts a restart of the scheduler."""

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
                self._fresh_until = time.monotonic() + _LISTING_SECONDS
        return list(self._cards.values())

    def _update(self, workers: dict[str, Any]) -> None:
        latest = max((worker["last_seen"] for worker in workers.values()), default=0)
        known, self._cards = self._cards, {}
        for address, worker in workers.items():
            if "kopt" in worker and worker["last_seen"] > latest - SILENCE_SECONDS / 2:
                info = WorkerInfo.model_validate_json(worker["kopt"])
                card = known.get(address)
                card = self._cards[address] = card if card and card.info == info else RemoteCard(self, address, info)
                card.load = worker["metrics"].get("kopt_load", 0)

    async def relay(self, worker: str, **message: object) -> Any:
        try:
            return await self._ask_scheduler("proxy", worker=worker, msg=message)
        except UnavailableError as error:
            self._fresh_until = 0.0
            raise CardLostError(f"The worker at {worker} was lost, or the scheduler cannot reach it.") from error

    def cancel(self, worker: str, job_id: str) -> None:
        """In the background. If the message is lost, the job's lease runs out."""

        async def send() -> None:
            with suppress(CardLostError):
                await self.relay(worker, op="kopt_cancel", job_id=job_id)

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
    def __init__(self, scheduler: SchedulerConnection, address: str, info: WorkerInfo) -> None:
        self._scheduler, self._address = scheduler, address
        self.info, self.facts = info, info.facts
        self.load = 0

    async def call(self, method: str, *arguments: Any) -> Any:
        if method not in get_args(Method):
            raise UnavailableError(
                "Python targets run on this machine's devices, not on a cluster. Set the scheduler to `none`."
            )
        if method == "profile":  # Its last argument is a callback, which stays here.
            return _without_report(await self._request("profile", arguments[:-1], arguments[-1]))
        return await self._request(cast(Method, method), arguments, lambda _: None)

    async def _request(self, method: Method, arguments: tuple[Any, ...], publish: Publish) -> Any:
        request = JobRequest(method=method, arguments=arguments, files=await asyncio.to_thread(file_digests, arguments))
        while (status := await self._follow(request, publish)).lacking:
            # The loop is over the request's own files, so a worker cannot ask for any other.
            for path in request.files.keys() & status.lacking:
                await self._send(path, request.files[path])
        if status.error is not None:
            raise ERROR_KINDS[status.error_kind](status.error)
        return status.result

    async def _follow(self, request: JobRequest, publish: Publish) -> JobStatus:
        job_id, status = uuid.uuid4().hex, JobStatus()
        unsent: bytes | None = pickle.dumps(request)
        try:
            while not status.done:
                reply = await self._scheduler.relay(self._address, op="kopt_ask", job_id=job_id, request=unsent)
                if reply is None:
                    raise CardLostError(f"The worker at {self._address} dropped the job.")
                status, unsent = load_data(reply), None
                self.load = status.load
                for diagnosis in status.diagnoses:
                    publish(_without_report(diagnosis))
        except asyncio.CancelledError:
            self._scheduler.cancel(self._address, job_id)
            raise
        return status

    async def _send(self, path: str, checksum: str) -> None:
        message = {"op": "kopt_receive", "job_id": uuid.uuid4().hex, "path": path, "checksum": checksum}
        with Path(path).open("rb") as file:
            for chunk in itertools.chain(iter(lambda: file.read(_CHUNK_BYTES), b""), [b""]):
                if failure := await self._scheduler.relay(self._address, **message, chunk=chunk):
                    raise CardLostError(f"The worker at {self._address} cannot keep {path}: {failure}.")


def _without_report(diagnosis: Diagnosis) -> Diagnosis:
    """Nsight Compute's file stays on the worker."""
    return diagnosis.model_copy(update={"report_path": None})
