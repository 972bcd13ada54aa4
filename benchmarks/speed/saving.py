"""From a save to a fresh latency, through the real language server with its default options."""

import asyncio
import itertools
import os
import re
import statistics
import time
from pathlib import Path
from unittest.mock import patch

from benchmarks.editor import Client, server
from benchmarks.harness import EXAMPLES
from benchmarks.speed.figures import BenchmarkError, Figures, Plan
from benchmarks.speed.watched import REQUEST, RUNNER, WORKER, Tally, private_home, watched_daemon
from kopt_daemon.service.client import daemon_status, stop_daemons
from kopt_daemon.toolchain.toolkit import has_driver

_LATENCY = re.compile(r"[\d.,]+ [nµm]?s\b")
_PATIENCE_SECONDS = 30
_IDLE_POLLS = 5
_PAUSE_SECONDS = 0.5
"""Between saves, so that each one interrupts the review and the profile that the last one began."""
_edits = itertools.count(1)


def _has_latency(found: list[dict[str, str]]) -> bool:
    """An edited kernel shows `stale: was …` instead, until it has been timed again."""
    return any(_LATENCY.match(item["message"]) for item in found)


class _Buffer:
    def __init__(self, client: Client, path: Path) -> None:
        self._client, self._path = client, path
        self._text = (EXAMPLES / path.name).read_text()

    async def open(self) -> float:
        timed, started = self._client.diagnostics(self._path, _has_latency), time.perf_counter()
        self._client.open(self._path, self._text)
        await asyncio.wait_for(timed, _PATIENCE_SECONDS)
        return time.perf_counter() - started

    def _save(self, text: str) -> None:
        self._path.write_text(text)
        self._client.change(self._path, text)
        self._client.send(method="textDocument/didSave", params={"textDocument": {"uri": self._path.as_uri()}})

    def save_comment(self) -> None:
        self._save("// A comment.\n" + self._text)

    async def save_new_code(self) -> float:
        """The save follows the keystroke at once, so no check has had a start."""
        edited = self._text.replace("if (row < rows", f"if (row != -{next(_edits)} && row < rows")
        assert edited != self._text
        seen_stale = False

        def is_fresh(found: list[dict[str, str]]) -> bool:
            nonlocal seen_stale
            seen_stale |= not _has_latency(found)
            return seen_stale and _has_latency(found)

        fresh, started = self._client.diagnostics(self._path, is_fresh), time.perf_counter()
        self._save(edited)
        await asyncio.wait_for(fresh, _PATIENCE_SECONDS)
        return time.perf_counter() - started


async def saving(plan: Plan, figures: Figures) -> None:
    if not has_driver():
        raise BenchmarkError("A latency needs a GPU.")
    async with private_home() as work:
        async with watched_daemon() as tally, server() as client:
            buffer = _Buffer(client, work / "transpose.cu")
            figures.add("from opening a file to its latency, with an empty KOPT_HOME", await buffer.open(), "s")
            figures.profile("until then", tally.profile(RUNNER, WORKER))
            await _unchanged(buffer, tally, figures)
            await _warm(buffer, tally, 2 * plan.repeats - 1, figures)
        # What follows the latency is kept short: it must end before the daemon can stay stopped.
        with patch.dict(os.environ, KOPT_SANITIZER="off"):
            async with server() as client:
                client.send(
                    method="workspace/didChangeConfiguration", params={"settings": {"kopt": {"measure": "bench"}}}
                )
                await _cold(_Buffer(client, work / "transpose.cu"), max(plan.repeats - 1, 1), figures)


async def _cold(buffer: _Buffer, saves: int, figures: Figures) -> None:
    await buffer.open()
    seconds = []
    for _ in range(saves):
        idle = 0
        while idle < _IDLE_POLLS:
            await asyncio.sleep(0.05)
            idle = 0 if (status := await daemon_status()) and status.jobs else idle + 1
        await stop_daemons()
        await asyncio.sleep(0.2)
        if await daemon_status():
            raise BenchmarkError("The language server started another daemon, so the save would not be cold.")
        seconds.append(await buffer.save_new_code())
    _report("with no daemon", seconds, 3, figures)


def _report(state: str, seconds: list[float], most: float, figures: Figures) -> None:
    each = ", ".join(f"{value:.2f}" for value in seconds)
    figures.add(
        f"from a save to a fresh latency, {state}, median of {each}", statistics.median(seconds), "s", most=most
    )


async def _unchanged(buffer: _Buffer, tally: Tally, figures: Figures) -> None:
    await tally.until_quiet()
    tally.clear()
    buffer.save_comment()
    await tally.until_quiet()
    if not tally.calls[REQUEST, "bench"]:
        raise BenchmarkError("The save asked for no latency, so it shows nothing.")
    # A profile also calls the runner first, so Nsight Compute cannot run unseen.
    figures.add("calls to the GPU's runner, after saving an unchanged kernel", tally.count(RUNNER), "", most=0)


async def _warm(buffer: _Buffer, tally: Tally, saves: int, figures: Figures) -> None:
    seconds, spent = [], Tally()
    for _ in range(saves):
        tally.clear()
        seconds.append(await buffer.save_new_code())
        spent.seconds += tally.seconds
        spent.calls += tally.calls
        await asyncio.sleep(_PAUSE_SECONDS)
    _report("warm", seconds, 0.5, figures)
    figures.profile("the mean save", spent.profile(RUNNER, WORKER, REQUEST, over=saves))
