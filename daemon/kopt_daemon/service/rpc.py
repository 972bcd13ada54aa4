"""JSON-RPC 2.0. Either end may call the other, and calls overlap."""

import asyncio
import itertools
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeAlias

from kopt_daemon.core.errors import InputError, KoptError, Remedy, UnavailableError
from kopt_daemon.service.transport import TOO_LARGE, Json, framed

_PARSE_ERROR = -32700

Responder: TypeAlias = Callable[[int, str, Json], Awaitable[Json]]
"""Answers a call, given its id, method and parameters. A `KoptError` travels back to the caller."""
Listener: TypeAlias = Callable[[str, Json], None]


class ConnectionLostError(UnavailableError):
    """The other end went away before it answered."""


class Peer:
    """One end of a connection. Cancelling a call, or hanging up, cancels the work at the other end."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, respond: Responder, listen: Listener
    ) -> None:
        self._reader, self._writer = reader, writer
        self._respond, self._listen = respond, listen
        self._ids = itertools.count(1)
        self._awaited: dict[int, asyncio.Future[Json]] = {}
        self._answering: dict[int, asyncio.Task[None]] = {}
        self._reading = asyncio.create_task(self._read())

    @property
    def closed(self) -> bool:
        return self._writer.is_closing()

    def new_id(self) -> int:
        return next(self._ids)

    async def call(self, call_id: int, method: str, params: Json) -> Json:
        if self.closed:
            raise ConnectionLostError("The connection closed.")
        self._send({"id": call_id, "method": method, "params": params})
        return await self.answer_to(call_id)

    async def answer_to(self, call_id: int) -> Json:
        """For a call that has been sent."""
        answer: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        self._awaited[call_id] = answer
        try:
            return await answer
        except asyncio.CancelledError:
            self.notify("cancel", {"id": call_id})
            raise
        finally:
            del self._awaited[call_id]

    def notify(self, method: str, params: Json) -> None:
        self._send({"method": method, "params": params})

    async def close(self) -> None:
        self._writer.close()
        self._reader.feed_eof()
        await self.wait_closed()

    async def wait_closed(self) -> None:
        """Returns once the connection is gone and the work that it asked for has stopped."""
        await asyncio.shield(self._reading)

    def _send(self, message: Json) -> None:
        line = framed(message)
        if not self.closed:
            self._writer.write(line)

    async def _read(self) -> None:
        try:
            while True:
                self._receive(await self._reader.readuntil(b"\n"))
        except asyncio.LimitOverrunError:
            self._send_error(None, InputError.exit_status, TOO_LARGE)
        except (asyncio.IncompleteReadError, OSError):
            pass
        finally:
            await self._hang_up()

    async def _hang_up(self) -> None:
        self._writer.close()
        for answer in self._awaited.values():
            if not answer.done():
                answer.set_exception(ConnectionLostError("The connection closed."))
        for call_id in self._answering:
            self._cancel(call_id)
        await asyncio.gather(*self._answering.values(), return_exceptions=True)

    def _receive(self, line: bytes) -> None:
        try:
            message = json.loads(line)
        except (ValueError, RecursionError):
            message = None
        match message:
            case {"id": int(call_id), "method": str(method), "params": dict(params)} if call_id not in self._answering:
                task = self._answering[call_id] = asyncio.create_task(self._answer(call_id, method, params))
                task.add_done_callback(lambda _: self._answering.pop(call_id))
            case {"method": "cancel", "params": {"id": int(call_id)}}:
                self._cancel(call_id)
            case {"method": str(method), "params": dict(params)} if "id" not in message:
                self._listen(method, params)
            case {"id": int(call_id), "result": dict(result)}:
                with suppress(KeyError, asyncio.InvalidStateError):
                    self._awaited[call_id].set_result(result)
            case {"id": int() | None as failed_id, "error": {"code": code, "message": str(text), **more}}:
                if failed_id is not None and (answer := self._awaited.get(failed_id)) and not answer.done():
                    answer.set_exception(_received_error(code, text, more.get("data")))
            case _:
                self._send_error(None, _PARSE_ERROR, "Not a JSON-RPC message with a new integer id and named params.")

    def _cancel(self, call_id: int) -> None:
        # A second cancellation would interrupt the cleanup after the first.
        if (task := self._answering.get(call_id)) and not task.cancelling():
            task.cancel()

    async def _answer(self, call_id: int, method: str, params: Json) -> None:
        try:
            self._send({"id": call_id, "result": await self._respond(call_id, method, params)})
        except KoptError as error:
            advice = {"data": {"remedy": error.remedy, "fix": error.terminal_fix}} if error.terminal_fix else {}
            self._send_error(call_id, error.exit_status, str(error), **advice)

    def _send_error(self, call_id: int | None, code: int, text: str, **more: object) -> None:
        self._send({"id": call_id, "error": {"code": code, "message": text, **more}})


def _received_error(code: object, text: str, data: object) -> KoptError:
    error = InputError(text) if code == InputError.exit_status else UnavailableError(text)
    match data:
        case {"remedy": remedy, "fix": str(fix)}:
            error.remedy, error.terminal_fix = Remedy(remedy) if remedy in tuple(Remedy) else None, fix
    return error
