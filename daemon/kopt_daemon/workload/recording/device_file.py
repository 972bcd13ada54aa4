"""Writes what the recording runtime tells host code about the card and the kernels: see runtime/runtime.cpp."""

import re
from collections.abc import Iterable, Iterator
from math import prod

from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.hardware import (
    DEFAULT_ARCH,
    MAX_BLOCK_THREADS,
    WARP,
    arch_number,
    warps_in_register_file,
)
from kopt_daemon.ptx.syntax import declared_variables
from kopt_daemon.toolchain.compiler_log import read_resources

_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\(([^{;]*)\)([^{;]*)\{")
_MOST_THREADS = re.compile(r"\.maxntid ([\d, ]+)")
_TYPICAL_L2_BYTES, _TYPICAL_MEMORY_BYTES = 40 << 20, 16 << 30


def device_file(card: DeviceFacts, modules: Iterable[tuple[str, str]], claimed_arch: str = "") -> str:
    """`modules` holds each one's PTX, with the output of `ptxas -v` for it. With no card, the figures are typical.

    `claimed_arch` is the compute capability to report, where the card runs the code for that one.
    """
    limits, own = card.limits, arch_number(card.arch) or arch_number(DEFAULT_ARCH)
    figures = (
        *divmod(arch_number(claimed_arch) or own, 10),
        *divmod(own, 10),
        card.multiprocessors or limits.typical_multiprocessors,
        *(limits.max_warps * WARP, limits.max_blocks, limits.shared_kib * 1024),
        card.max_shared_bytes if card.is_gpu else limits.max_shared_bytes,
        limits.reserved_shared,
        *(card.l2_bytes or _TYPICAL_L2_BYTES, card.memory_bytes if card.is_gpu else _TYPICAL_MEMORY_BYTES),
    )
    rows = [figures, *(row for ptx, log in modules for row in _kernels(ptx, log))]
    return "".join(" ".join(map(str, row)) + "\n" for row in rows)


def _kernels(ptx: str, log: str) -> Iterator[tuple[str | int, ...]]:
    for symbol, parameters, directives in _ENTRY.findall(ptx):
        used, sizes = read_resources(log, symbol), [each.size for each in declared_variables(parameters)]
        bounds = [prod(map(int, each.split(","))) for each in _MOST_THREADS.findall(directives)]
        threads = min(MAX_BLOCK_THREADS, warps_in_register_file(used.registers) * WARP, *bounds)
        yield symbol, used.registers, used.shared_bytes, used.stack_bytes, threads, len(sizes), *sizes
