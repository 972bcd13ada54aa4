import pytest

from kopt_daemon.core.build import Resources
from kopt_daemon.core.device import CPU
from kopt_daemon.core.launch import LaunchConfig
from kopt_daemon.core.occupancy import occupancy


@pytest.mark.parametrize(
    ("arch", "threads", "registers", "shared", "blocks", "fraction", "limiter"),
    [
        ("sm_90", 256, 32, 0, 8, 1.0, "block size"),
        ("sm_90a", 32, 16, 0, 32, 0.5, "blocks"),
        ("sm_90", 256, 33, 0, 6, 0.75, "registers"),
        ("sm_90", 1024, 65, 0, 0, 0.0, "registers"),
        ("sm_80", 128, 32, 41 * 1024, 3, 0.1875, "shared memory"),
        ("sm_75", 256, 32, 32 * 1024, 2, 0.5, "shared memory"),
        ("sm_121", 1024, 32, 0, 1, 2 / 3, "block size"),
    ],
)
def test_resident_blocks_and_their_limiter(arch, threads, registers, shared, blocks, fraction, limiter):
    geometry = LaunchConfig(grid=(1, 1, 1), block=(threads, 1, 1), shared_bytes=shared)
    found = occupancy(CPU.for_arch(arch), Resources(registers=registers), geometry)
    assert (found.blocks, found.fraction, found.limiter) == (blocks, fraction, limiter)
