"""How many of a kernel's blocks one multiprocessor can hold."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

from kopt_daemon.core.build import Resources
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.hardware import WARP, warps_in_register_file
from kopt_daemon.core.launch import LaunchConfig

Limiter: TypeAlias = Literal["block size", "blocks", "registers", "shared memory"]


@dataclass(frozen=True)
class Occupancy:
    """How many of a kernel's warps one multiprocessor can hold, and what stops it from holding more."""

    fraction: float
    blocks: int
    warps: int
    limiter: Limiter
    """`blocks` means that they are so small that the limit on their number comes first."""


def occupancy(card: DeviceFacts, resources: Resources, geometry: LaunchConfig) -> Occupancy:
    limits = card.limits
    warps = max(1, math.ceil(math.prod(geometry.block) / WARP))
    shared = resources.shared_bytes + geometry.shared_bytes + limits.reserved_shared
    block_shared = math.ceil(max(shared, 1) / limits.shared_unit) * limits.shared_unit
    allowed: dict[Limiter, int] = {
        "block size": limits.max_warps // warps,
        "blocks": limits.max_blocks,
        "registers": warps_in_register_file(resources.registers) // warps,
        "shared memory": limits.shared_kib * 1024 // block_shared,
    }
    limiter = min(allowed, key=allowed.__getitem__)
    blocks = allowed[limiter]
    return Occupancy(blocks * warps / limits.max_warps, blocks, blocks * warps, limiter)
