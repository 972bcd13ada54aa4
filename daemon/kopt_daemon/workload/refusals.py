"""Why CUDA would refuse a kernel's launch on a card."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from kopt_daemon.core import hardware
from kopt_daemon.core.build import Binary, Build
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.hardware import DEFAULT_SHARED_BYTES
from kopt_daemon.core.launch import (
    Launch,
    LaunchConfig,
)
from kopt_daemon.core.occupancy import occupancy
from kopt_daemon.core.plan import UNKNOWN_OPT_IN
from kopt_daemon.core.shape import Shape
from kopt_daemon.workload.binding import bind_plan, divides, geometry_fault, request_of, steps_of


class Limit(Enum):
    GRID_ROWS = auto()
    """`gridDim.y` or `gridDim.z`."""
    OPT_IN = auto()
    """The card has the shared memory, but the host has not asked for it."""
    OTHER = auto()


class Refusal(NamedTuple):
    limit: Limit
    reason: str
    """A clause, such as "the launch is <<<...>>>, but a block holds at most 1024 threads"."""


def refusal(build: Build, original: Build, shape: Shape, facts: DeviceFacts) -> Refusal | None:
    """An opt-in that kopt cannot evaluate is taken to cover what the `original` asks for, and no more."""
    if build.operator:
        with suppress(InputError):  # Nothing is owed where the original has no launch.
            launch = bind_plan(build.plan, shape, may_be_empty=True)
            placements: list[dict[str, int]] = [{}, {each.name: each.alignment for each in launch.buffers}]
            found = (steps_refusal(build, launch, offsets, facts) for offsets in placements)
            return next(filter(None, found), None)
        return None
    try:
        geometry, opt_in = request_of(build, shape)
    except InputError as error:
        return Refusal(Limit.OTHER, f"its launch cannot be computed: {error}")
    is_large = geometry.shared_bytes + build.binary.resources.shared_bytes > DEFAULT_SHARED_BYTES
    known = request_of(original, shape).geometry.shared_bytes if opt_in == UNKNOWN_OPT_IN and is_large else 0
    return _launch_refusal(build.binary, geometry, opt_in, facts, known)


def steps_refusal(build: Build, launch: Launch, offsets: Mapping[str, int], facts: DeviceFacts) -> Refusal | None:
    assert build.operator
    try:
        steps = steps_of(build, launch, offsets).launches
    except InputError as error:
        return Refusal(Limit.OTHER, f"its host code fails: {error}")
    for step in steps:
        binary = build.operator.binaries.get(step.instance) or build.operator.library[step.instance]
        if why := _launch_refusal(binary, step.geometry, step.opt_in, facts):
            return why._replace(reason=f"for {step.instance}, {why.reason}")
    return None


def _launch_refusal(
    binary: Binary, geometry: LaunchConfig, opt_in: int, facts: DeviceFacts, known_to_work: int = 0
) -> Refusal | None:
    if fault := geometry_fault(geometry) or kernel_fault(binary, geometry, facts):
        is_rows = max(geometry.grid[1:]) > hardware.MAX_GRID_ROWS
        return Refusal(Limit.GRID_ROWS if is_rows else Limit.OTHER, f"the launch is {geometry}, but {fault}")
    static = binary.resources.shared_bytes
    # A call that asks for more than the card has fails, and changes nothing.
    is_granted = 0 < opt_in <= facts.max_shared_bytes - static
    allowed = opt_in if is_granted else max(DEFAULT_SHARED_BYTES - static, known_to_work)
    if geometry.shared_bytes <= allowed:
        return None
    asked = f"it asks for {geometry.shared_bytes} bytes of dynamic shared memory, and this launch may have {allowed}"
    return Refusal(Limit.OPT_IN, f"{asked} unless cudaFuncSetAttribute allows this instance more before it")


def kernel_fault(binary: Binary, geometry: LaunchConfig, facts: DeviceFacts) -> str | None:
    """Why this kernel cannot take a geometry that others could."""
    declared, threads, used = _declared(binary.ptx, binary.entry), math.prod(geometry.block), binary.resources
    if "maxntid" in declared and threads > (most := math.prod(declared["maxntid"])):
        return f"its __launch_bounds__ allow {most} threads"
    if declared.get("reqntid", geometry.block) != geometry.block:
        return f"it requires a block of {declared['reqntid']}"
    cluster = declared.get("reqnctapercluster", (1, 1, 1))
    if not divides(cluster, geometry.grid):
        return f"the grid must be a multiple of its __cluster_dims__ {cluster}"
    if "reqnctapercluster" in declared and geometry.attributes.cluster not in (None, cluster):
        return f"its __cluster_dims__ are {cluster}"
    if geometry.attributes.cluster and hardware.arch_number(facts.arch) < hardware.FIRST_WITH_CLUSTERS:
        return f"{facts.arch} has no clusters"
    if threads > (most := hardware.warps_in_register_file(used.registers) * hardware.WARP):
        return f"at {used.registers} registers each, a block holds {most} threads"
    if (shared := used.shared_bytes + geometry.shared_bytes) > facts.max_shared_bytes:
        return f"it needs {shared:,} bytes of shared memory, and a block may have {facts.max_shared_bytes:,}"
    if geometry.attributes.cooperative:
        multiprocessors = facts.multiprocessors or facts.limits.typical_multiprocessors
        if math.prod(geometry.grid) > (most := occupancy(facts, used, geometry).blocks * multiprocessors):
            return f"the GPU holds only {most} of its blocks at once"
    return None


@lru_cache(maxsize=128)
def _declared(ptx: str, entry: str) -> dict[str, tuple[int, ...]]:
    """The directives between the entry's parameters and its body."""
    header = re.search(rf"\.entry\s+{re.escape(entry)}\b([^{{]*)", ptx)
    found = re.findall(r"\.(maxntid|reqntid|reqnctapercluster)\s+(\d[\d, ]*)", header[1] if header else "")
    return {name: (*map(int, sizes.split(",")), 1, 1)[:3] for name, sizes in found}
