import asyncio
import fcntl
import uuid
from pathlib import Path

from kopt_daemon.devices import device_lock
from kopt_daemon.devices.device_lock import GpuLease, Priority, PriorityLock, lock_gpu


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


async def test_urgent_waiters_go_first_and_cancelled_ones_lose_no_place():
    lock, order = PriorityLock(1), []

    async def job(name, priority):
        async with lock.take(priority):
            order.append(name)

    async with lock.take(Priority.SEARCH):
        priorities = {"search": Priority.SEARCH, "gone": Priority.INTERACTIVE, "editor": Priority.INTERACTIVE}
        jobs = {name: asyncio.create_task(job(name, priority)) for name, priority in priorities.items()}
        await settle()
    # Cancelled after its slot was granted, but before it could run.
    jobs["gone"].cancel()
    await asyncio.gather(*jobs.values(), return_exceptions=True)
    await job("later", Priority.SEARCH)
    assert order == ["editor", "search", "later"]


async def test_a_card_has_one_holder_whatever_their_temporary_folders(tmp_path, monkeypatch):
    card, entered = f"GPU-{uuid.uuid4()}", asyncio.Event()

    async def second():
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
        async with lock_gpu(card):
            entered.set()

    async with lock_gpu(card):
        waiting = asyncio.create_task(second())
        await settle()
        assert not entered.is_set()
    await waiting
    for suffix in ("lock", "resuming"):
        Path(f"/tmp/kopt-{card}.{suffix}").unlink()
    assert entered.is_set()


async def test_containers_can_name_a_shared_folder_for_the_lock(tmp_path, monkeypatch):
    monkeypatch.setenv("KOPT_LOCK_DIR", str(tmp_path))
    monkeypatch.setattr(fcntl, "flock", fcntl.lockf)  # As NFS does it.
    async with lock_gpu("GPU-1"):
        assert (tmp_path / "kopt-GPU-1.lock").exists()


async def test_an_idle_job_lends_its_card_and_gets_it_back_before_a_new_job(tmp_path, monkeypatch):
    monkeypatch.setenv("KOPT_LOCK_DIR", str(tmp_path))
    order = []

    async def note(name, hold):
        async with hold:
            order.append(name)

    with GpuLease("GPU-1") as lease:
        await note("begun", lease.held())
        async with asyncio.timeout(30), lock_gpu("GPU-1"):
            waiting = [asyncio.create_task(note(f"new {each}", lock_gpu("GPU-1"))) for each in range(4)]
            waiting.append(asyncio.create_task(note("resumed", lease.held())))
            await asyncio.sleep(0.03)
            assert order == ["begun"]
        await asyncio.gather(*waiting)
    assert order[:2] == ["begun", "resumed"]


async def test_a_card_is_not_lent_while_it_is_held_or_works_ahead(tmp_path, monkeypatch):
    monkeypatch.setenv("KOPT_LOCK_DIR", str(tmp_path))
    monkeypatch.setattr(device_lock, "_IDLE_SECONDS", 0.004)
    is_busy = False

    async def other():
        async with lock_gpu("GPU-1"):
            pass

    with GpuLease("GPU-1", lambda: is_busy) as lease:
        async with lease.held():
            async with lease.held():
                waiting = asyncio.create_task(other())
            await asyncio.sleep(0.05)
            is_busy = True
        await asyncio.sleep(0.05)
        assert not waiting.done()
        is_busy = False
        await asyncio.wait_for(waiting, 30)
