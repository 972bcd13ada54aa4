import asyncio
import os
import pathlib
import signal
import sys
import time

import pytest

from kopt_daemon.executors.turns import Priority
from kopt_daemon.executors.workers import Workers
from kopt_daemon.model.errors import InputError, KilledError, KoptError, UnavailableError
from kopt_daemon.source.files import read_source


@pytest.fixture
async def run():
    workers = Workers()
    yield lambda *call: workers.run(Priority.INTERACTIVE, *call)
    await workers.close_idle()


async def gone(pid):
    status = pathlib.Path(f"/proc/{pid}/stat")
    async with asyncio.timeout(30):
        while True:
            try:
                if status.read_text().rpartition(") ")[2].startswith("Z"):
                    return True
            except (FileNotFoundError, ProcessLookupError):
                return True
            await asyncio.sleep(0.02)


async def test_errors_keep_their_kind_and_the_worker(run, tmp_path):
    pid = await run(os.getpid)
    with pytest.raises(InputError, match=r"missing\.cu"):
        await run(read_source, tmp_path / "missing.cu")
    with pytest.raises(KoptError, match="ValueError"):
        await run(int, "x")
    assert await run(os.getpid) == pid


async def test_a_crash_costs_one_worker(run):
    with pytest.raises(UnavailableError, match="exit status 7"):
        await run(os._exit, 7)
    assert await run(abs, -1) == 1


async def test_cancelling_kills_a_busy_worker(run):
    pid = await run(os.getpid)
    busy = asyncio.create_task(run(time.sleep, 600))
    await asyncio.sleep(0.05)
    busy.cancel()
    await asyncio.gather(busy, return_exceptions=True)
    assert await gone(pid)


async def test_a_reply_may_hold_only_data(run):
    with pytest.raises(UnavailableError):
        await run(pathlib.Path, "anything")


async def test_keys_do_not_reach_children(run, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not-a-real-key")
    assert await run(os.getenv, "OPENAI_API_KEY") is None
    assert await run(os.getenv, "KOPT_HOME") == os.environ["KOPT_HOME"]


async def test_a_busy_child_dies_with_its_parent():
    program = pathlib.Path(__file__).with_name("busy_parent.py")
    parent = await asyncio.create_subprocess_exec(sys.executable, program, stdout=asyncio.subprocess.PIPE)
    child = int(await parent.stdout.readline())
    parent.kill()
    await parent.communicate()
    assert await gone(child)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
async def test_a_worker_that_keeps_being_killed_is_not_a_crash(run, number):
    with pytest.raises(KilledError, match="3 times"):
        await run(signal.raise_signal, number)
