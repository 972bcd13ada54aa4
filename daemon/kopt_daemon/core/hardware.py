"""The one table of NVIDIA hardware: what every architecture shares is here, and what differs is in hardware.toml."""

import math
import re
import tomllib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from kopt_daemon.core.errors import InputError

DEFAULT_ARCH = "sm_90"
WARP = 32
SECTOR_BYTES = 32
BANKS, BANK_BYTES = 32, 4
MAX_BLOCK_THREADS = 1024
MAX_GRID_ROWS = 65535
"""The most blocks along y or z."""
MAX_GRID, MAX_BLOCK = (2**31 - 1, MAX_GRID_ROWS, MAX_GRID_ROWS), (MAX_BLOCK_THREADS, MAX_BLOCK_THREADS, 64)
DEFAULT_SHARED_BYTES = 48 * 1024
"""The most shared memory that a block gets unless its kernel opts in to more."""
FIRST_WITH_CLUSTERS, PORTABLE_CLUSTER_BLOCKS = 90, 8
MAX_THREAD_REGISTERS, MULTIPROCESSOR_REGISTERS = 255, 64 * 1024
_SCHEDULERS, _REGISTER_UNIT = 4, 256


class Architecture(NamedTuple):
    """What one multiprocessor holds, and the cards that are built of them."""

    max_warps: int
    max_blocks: int
    shared_kib: int
    fewest_multiprocessors: int
    """Those of a small card. With no GPU present, a grid is called too small only if it could not fill even that."""
    typical_multiprocessors: int
    """What host code that asks is told when no GPU is present."""
    reserved_shared: int = 1024
    """The bytes that the system takes in each block."""
    shared_unit: int = 128
    cards: Sequence[str] = ()

    @property
    def max_shared_bytes(self) -> int:
        """The most that one block may opt in to."""
        return self.shared_kib * 1024 - self.reserved_shared


_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
ARCHITECTURES = {name: Architecture(**row) for name, row in _TABLE["architectures"].items()}
ARCHITECTURE_GROUPS: dict[str, list[int]] = _TABLE["groups"]
VERIFIED_BY_DEFAULT: list[int] = _TABLE["defaults"]["verified"]


def check_architecture(arch: str | None) -> None:
    if arch is not None and not re.fullmatch(r"sm_[0-9]{2,3}[af]?", arch):
        raise InputError(f"`{arch[:40]}` is not an architecture. Write it as in --arch sm_90.")


def arch_number(arch: str) -> int:
    """90 for `sm_90` or `sm_90a`, and 0 for `cpu`."""
    return int(re.sub(r"\D", "", arch) or 0)


@cache
def architecture(arch: str) -> Architecture:
    """One that is not listed gets the figures of the last one before it."""
    earlier = [name for name in ARCHITECTURES if arch_number(name) <= arch_number(arch)]
    return ARCHITECTURES[earlier[-1] if earlier else DEFAULT_ARCH]


def warps_in_register_file(thread_registers: int) -> int:
    """Each scheduler has an equal part of the registers, and allots them to a warp in whole units."""
    warp_registers = math.ceil(max(thread_registers, 1) * WARP / _REGISTER_UNIT) * _REGISTER_UNIT
    return MULTIPROCESSOR_REGISTERS // _SCHEDULERS // warp_registers * _SCHEDULERS
