"""With a card present, its own figures replace those of the tables."""

import pytest

from benchmarks.harness import prepare
from kopt_daemon.core.build import Resources
from kopt_daemon.core.device import CPU, DeviceFacts
from kopt_daemon.core.launch import LaunchConfig
from kopt_daemon.core.occupancy import occupancy
from kopt_daemon.core.source import Project, Source
from kopt_daemon.devices.executor import Pool
from kopt_daemon.diagnosis.ledger import block_fits
from kopt_daemon.source.declarations.kernels import find_kernels
from kopt_daemon.targets.compile_workers import CompileWorkers
from kopt_daemon.targets.executor import PoolExecutor
from kopt_daemon.workload.binding import bind
from tests.workload.planned import FILL

L4 = DeviceFacts(id="0", name="NVIDIA L4", arch="sm_89", multiprocessors=58, max_shared_bytes=99 << 10)
ASKING = (
    FILL + "void run(float* x, int n) { int sms; cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0);"
    " fill<<<sms * 2, 128>>>(x, n); }"
)


def blocks(prepared):
    return bind(prepared.builds[0], {"n": 1000}).geometry.grid[0]


async def test_a_launcher_is_answered_by_the_card():
    source, workers = Source(path="/nowhere/kernel.cu", text=ASKING), CompileWorkers()
    builder, kernel = PoolExecutor(Pool.fixed(L4), workers), find_kernels(source)[0]
    try:
        original = await builder.prepare(source, kernel, Project())
        candidate = await builder.prepare_candidate(original, ASKING.replace("sms * 2", "sms * 3"))
        elsewhere = await builder.prepare(source, kernel, Project(), "sm_90")
    finally:
        await workers.close_idle()
    assert (blocks(original), blocks(elsewhere)) == (2 * 58, 2 * 132)
    assert blocks(candidate) == 3 * 58


def test_an_unlisted_card_has_its_own_occupancy_and_ledger():
    card = L4.model_copy(
        update={
            "arch": "sm_130",
            "threads_per_multiprocessor": 2048,
            "blocks_per_multiprocessor": 32,
            "shared_bytes_per_multiprocessor": 228 << 10,
        }
    )
    geometry = LaunchConfig(grid=(1, 1, 1), block=(64, 1, 1))
    assert [occupancy(each, Resources(), geometry).warps for each in (card, CPU.for_arch("sm_130"))] == [64, 48]
    assert block_fits(card, 128, 200 << 10)
    assert not block_fits(CPU.for_arch("sm_130"), 128, 200 << 10)


@pytest.mark.parametrize("executor", [pytest.param("0", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.asyncio(loop_scope="module")
async def test_the_driver_gives_the_cards_figures(executor, tmp_path):
    facts = executor.facts
    (path := tmp_path / "kernel.cu").write_text(ASKING)
    assert blocks(await prepare(executor, path)) == 2 * facts.multiprocessors
    assert min(facts.threads_per_multiprocessor, facts.blocks_per_multiprocessor) > 0
    assert facts.shared_bytes_per_multiprocessor - facts.limits.reserved_shared == facts.max_shared_bytes
