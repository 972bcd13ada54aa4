"""Occupancy, the ledger and a launcher's device queries agree on every architecture, since they read one table."""

import pytest

from kopt_daemon.core.build import Resources
from kopt_daemon.core.device import CPU
from kopt_daemon.core.hardware import ARCHITECTURE_GROUPS, WARP
from kopt_daemon.core.launch import LaunchConfig
from kopt_daemon.core.occupancy import occupancy
from kopt_daemon.diagnosis.ledger import block_capacities
from kopt_daemon.source.host.names import device_property


@pytest.mark.parametrize("number", ARCHITECTURE_GROUPS["all"])
def test_host_code_is_told_the_limits_that_the_diagnosis_uses(number):
    card = CPU.for_arch(f"sm_{number}")
    full = occupancy(card, Resources(registers=16), LaunchConfig(grid=(1, 1, 1), block=(256, 1, 1)))
    assert device_property("maxThreadsPerMultiProcessor", card) == full.warps * WARP
    assert device_property("sharedMemPerBlockOptin", card) == block_capacities(card)["shared"]
