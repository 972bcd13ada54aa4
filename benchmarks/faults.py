"""Kills the daemon, its runner or a compile worker at random during searches, and counts what that cost.

python -m benchmarks.faults [--kills 200] [--seed 0]
"""

import argparse
import asyncio
import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.searches import SETTINGS, private_daemon, propose
from kopt_daemon.executors.together import together
from kopt_daemon.model.errors import UnavailableError
from kopt_daemon.model.events import Event, Tried
from kopt_daemon.model.source import Source
from kopt_daemon.service import protocol
from kopt_daemon.service.client import DaemonClient, daemon_status

_ROLES = {"kopt_daemon.runner.main": "runner", "kopt_daemon.executors.worker": "compile worker"}
_LONGEST_PAUSE_SECONDS = 0.8
_AFTER_A_TRIAL = 0.6
"""The share of kills that wait for a trial to finish first. The rest also strike processes as they start."""
_EXIT_SECONDS = 30.0


@dataclass
class Toll:
    kills: Counter[str] = field(default_factory=Counter)
    reported: set[tuple[str, int]] = field(default_factory=set)
    """The trials whose verdict a client heard."""
    lost: int = 0
    verdicts: Counter[str] = field(default_factory=Counter)
    processes_left: int = 0
    damaged_files: int = 0


class _Storm:
    def __init__(self, source: Source, client: DaemonClient, seed: int) -> None:
        self._source, self._client, self._random = source, client, random.Random(seed)
        self.toll = Toll()
        self._tried, self._over = asyncio.Event(), False

    async def search(self) -> None:
        """As a user would: resumes what was interrupted, or else starts the next run."""
        while True:
            with suppress(UnavailableError):
                runs = (await self._client.call(protocol.ListRunsRequest())).runs
                if unfinished := [run for run in runs if run.status != "done"]:
                    resumed = protocol.ResumeRequest(run_id=unfinished[0].run_id, settings=SETTINGS)
                    await self._client.call(resumed, self._hear, propose)
                elif self._over:
                    return
                else:
                    request = protocol.OptimizeRequest(source=self._source, settings=SETTINGS)
                    await self._client.call(request, self._hear, propose)

    def _hear(self, event: Event) -> None:
        if isinstance(event, Tried):
            self.toll.reported.add((event.run_id, event.version))
            self._tried.set()

    async def strike(self, kills: int) -> None:
        for role in self._random.choices(["daemon", *_ROLES.values()], k=kills):
            self._tried.clear()
            if self._random.random() < _AFTER_A_TRIAL:
                await self._tried.wait()
            await asyncio.sleep(self._random.uniform(0, _LONGEST_PAUSE_SECONDS))
            while not await self._kill(role):
                await asyncio.sleep(0.05)
            self.toll.kills[role] += 1
            if self.toll.kills.total() % 20 == 0:
                print(f"{self.toll.kills.total()} of {kills} kills", flush=True)
        self._over = True

    async def _kill(self, role: str) -> bool:
        """Only ever this home's daemon, or a child of it."""
        status = await daemon_status()
        if status is None or not status.jobs:
            return False
        with suppress(psutil.NoSuchProcess):
            daemon = psutil.Process(status.pid)
            children = [child for child in daemon.children() if role in map(_ROLES.get, child.cmdline())]
            for victim in [daemon] if role == "daemon" else self._random.sample(children, min(len(children), 1)):
                victim.kill()
                return True
        return False

    async def audit(self) -> None:
        toll, stored = self.toll, set()
        for run in (await self._client.call(protocol.ListRunsRequest())).runs:
            for version in (await self._client.call(protocol.LoadRunRequest(run=run.run_id))).versions[1:]:
                if version.outcome:
                    stored.add((run.run_id, version.number))
                    toll.verdicts[version.outcome.verdict] += 1
        toll.lost = len(toll.reported - stored)
        toll.damaged_files = len((await self._client.call(protocol.StoreStatusRequest())).set_aside)
        toll.damaged_files += Path(self._source.path).read_text() != self._source.text


def _runs_under(home: str, process: psutil.Process) -> bool:
    """Every process that a daemon starts inherits its working folder."""
    with suppress(psutil.Error):
        return bool(process.cwd() == home and process.status() != psutil.STATUS_ZOMBIE)
    return False


async def run_storm(kills: int, seed: int) -> Toll:
    async with private_daemon() as source, DaemonClient() as client:
        storm = _Storm(source, client, seed)
        await together([storm.search(), storm.strike(kills)])
        await storm.audit()
        status = await client.call(protocol.StatusRequest())
        psutil.Process(status.pid).kill()
        home = str(Path(status.log).parent.resolve())
        with suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_SECONDS):
                while left := sum(_runs_under(home, process) for process in psutil.process_iter()):
                    await asyncio.sleep(0.1)
        storm.toll.processes_left = left
    return storm.toll


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    toll = asyncio.run(run_storm(options.kills, options.seed))
    print(f"kills: {dict(toll.kills)}")
    print(f"{len(toll.reported)} trials reported, {toll.lost} lost; stored verdicts: {dict(toll.verdicts)}")
    print(f"{toll.processes_left} processes left, {toll.damaged_files} files damaged")
    return bool(toll.lost or toll.processes_left or toll.damaged_files or toll.verdicts["wrong"])


if __name__ == "__main__":
    raise SystemExit(main())
