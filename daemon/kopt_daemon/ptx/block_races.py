"""Races in global memory, found in the PTX. A GPU starts blocks in order and together, so a run seldom shows them."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Sequence, Set

import numpy as np

from kopt_daemon.core.build import Binary
from kopt_daemon.core.hardware import WARP
from kopt_daemon.core.launch import Allocation, Dim3, Launch
from kopt_daemon.ptx.dependence import reach
from kopt_daemon.ptx.in_place import trace_ordering
from kopt_daemon.ptx.sites import AccessSite, Kind
from kopt_daemon.ptx.sliced import SlicedKernel, slice_kernel
from kopt_daemon.ptx.tracer import Tracer, blocks_at
from kopt_daemon.ptx.traits import buffer_of
from kopt_daemon.ptx.values import Lanes

_FENCE = re.compile(
    r"\b(?:membar\.(?:gl|sys)|fence\S*\.(?:gpu|sys|cluster)|barrier\.cluster)\b|\.(?:release|acq_rel)\."
)
_VOLATILE = re.compile(r"\bld\.(?:volatile|relaxed\.\w+|acquire\.\w+)\.global")
_SPLIT_BARRIER = re.compile(r"\bmbarrier\.|\bbar(?:rier)?(?:\.cta)?\.arrive")
_MOST_BLOCKS, _STEPS = 4, 20_000
_CONFLICTS: dict[Kind, str] = {"atomic": "updates it atomically", "load": "loads it"}

_Sites = dict[str, dict[Kind, list[AccessSite]]]
"""By buffer and kind."""


def block_race(original: Binary, before: Launch, candidate: Binary, after: Launch) -> str | None:
    """A race that only the candidate has. The launches differ in their geometry alone."""
    old, new = (slice_kernel(binary.ptx, binary.entry) for binary in (original, candidate))
    if old is None or new is None or _FENCE.search(candidate.ptx):
        return None
    known, sites = _global_sites(old, before), _global_sites(new, after)
    if _FENCE.search(original.ptx) and (name := _handed_over(new, sites)):
        return (
            f"a block loads what other blocks wrote to `{name}` once an atomic says that they are done, but no "
            "__threadfence() makes their writes visible first, as it does in the original"
        )
    for name, kinds in sites.items():
        for kind, action in _CONFLICTS.items():
            # Where the original loads a buffer too, a tile's halo may be loaded and never used.
            is_new = not (known[name]["store"] and known[name][kind])
            may_wait = kind == "load" and _VOLATILE.search(candidate.ptx)
            if is_new and not may_wait and _meet(new, candidate, after, kinds["store"], kinds[kind]):
                return (
                    f"one block stores to an element of `{name}` and another {action}, with nothing to order them. "
                    "Blocks may run in any order"
                )
    return None


def overwrite_race(original: Binary, before: Launch, candidate: Binary, after: Launch) -> str | None:
    """A load of what another thread stores, in any block, where the original has a barrier or needs none."""
    old, new = (slice_kernel(binary.ptx, binary.entry) for binary in (original, candidate))
    if old is None or new is None or any(each.search(candidate.ptx) for each in (_FENCE, _VOLATILE, _SPLIT_BARRIER)):
        return None
    known = _global_sites(old, before)
    for name, kinds in _global_sites(new, after).items():
        loaded, stored = ({(site.base, site.offset) for site in kinds[kind]} for kind in ("load", "store"))
        # A thread that only updates its own elements is not worth a trace.
        if not stored or loaded <= stored or kinds["atomic"]:
            continue
        is_new = not (known[name]["load"] and known[name]["store"])
        for limit in _index_limits(after):
            if not (ordering := trace_ordering(candidate, _below(after, limit), name)) or not ordering.has_racing_load:
                continue
            if is_new or ((usual := trace_ordering(original, _below(before, limit), name)) and not usual.racing):
                return (
                    f"threads load elements of `{name}` that others store to, with no barrier in between. "
                    "__syncthreads() orders the threads of a block, and nothing orders blocks"
                )
    return None


def last_blocks_collide(binary: Binary, launch: Launch, buffer: str) -> bool:
    """Whether two of the blocks at the grid's far corner certainly store to one element of the buffer."""
    if (kernel := slice_kernel(binary.ptx, binary.entry)) is None:
        return False
    stores = [site for site in _global_sites(kernel, launch)[buffer]["store"] if kernel.is_certain(site)]
    x, y, z = (range(max(size - 2, 0), size) for size in launch.geometry.grid)
    tracer = _BlockTracer(kernel, binary, launch, {*stores}, list(itertools.product(x, y, z)))
    tracer.run(kernel.blocks, _STEPS)
    return any(len(blocks) > 1 for blocks in tracer.blocks_by_address(stores).values())


def _index_limits(launch: Launch) -> list[float]:
    """A trace loads the highest valid index, which a guard may turn away, or which the loading warp may own."""
    highest = max((each.values[1] for each in launch.buffers if each.values and not each.element.is_float), default=0)
    return [math.inf, *sorted(each for each in {*launch.shape.values(), WARP + 1, 1} if 0 < each < highest)]


def _below(launch: Launch, limit: float) -> Launch:
    def capped(buffer: Allocation) -> Allocation:
        if not buffer.values or buffer.offsets or buffer.element.is_float:
            return buffer
        low, high = buffer.values
        return buffer.model_copy(update={"values": (low, max(min(high, limit), low + 1))})

    return launch.model_copy(update={"buffers": tuple(map(capped, launch.buffers))})


def _global_sites(kernel: SlicedKernel, launch: Launch) -> _Sites:
    sites: _Sites = defaultdict(lambda: defaultdict(list))
    for site in kernel.graph.observed:
        if site.is_plain and (name := buffer_of(kernel.graph, site, launch)):
            sites[name][site.kind].append(site)
    return sites


def _handed_over(kernel: SlicedKernel, sites: _Sites) -> str | None:
    """A buffer that every block writes, and that a block loads only if an atomic's result says so."""
    atomics = {site.index for kinds in sites.values() for site in kinds["atomic"]}

    def waits(site: AccessSite) -> bool:
        return not atomics.isdisjoint(reach(kernel.graph.controllers(site.index), kernel.graph.all_inputs))

    for name, kinds in sites.items():
        if any(map(waits, kinds["load"])) and not all(map(waits, kinds["store"] + kinds["atomic"])):
            return name
    return None


def _meet(
    kernel: SlicedKernel, binary: Binary, launch: Launch, stores: list[AccessSite], others: list[AccessSite]
) -> bool:
    """Whether different blocks certainly make one of the stores and one of the other accesses at the same address."""
    stores, others = ([site for site in each if kernel.is_certain(site)] for each in (stores, others))
    if not stores or not others:
        return False
    count = math.prod(launch.geometry.grid)
    blocks = blocks_at(launch.geometry.grid, sorted({*range(min(count, _MOST_BLOCKS)), count - 1}))
    tracer = _BlockTracer(kernel, binary, launch, {*stores, *others}, blocks)
    tracer.run(kernel.blocks, _STEPS)
    stored, met = tracer.blocks_by_address(stores), tracer.blocks_by_address(others)
    return any(len(stored[address] | met[address]) > 1 for address in stored.keys() & met.keys())


class _BlockTracer(Tracer):
    """Lists the addresses that some sites reach in some blocks."""

    def __init__(
        self, kernel: SlicedKernel, binary: Binary, launch: Launch, sites: Set[AccessSite], blocks: Sequence[Dim3]
    ) -> None:
        super().__init__(kernel, binary, launch, blocks, "usual")
        self._accesses: dict[AccessSite, set[tuple[int, int]]] = {site: set() for site in sites}

    def observe(self, site: AccessSite, base: Lanes) -> None:
        if site in self._accesses:
            addresses = np.broadcast_to(base.astype(np.int64) + site.offset, self.lane_count)
            pairs = np.stack([addresses, self.registers["%block"]], axis=1)
            self._accesses[site].update(map(tuple, (pairs if self.active is None else pairs[self.active]).tolist()))

    def blocks_by_address(self, sites: list[AccessSite]) -> dict[int, set[int]]:
        blocks = defaultdict(set)
        for site in sites:
            for address, block in self._accesses[site]:
                blocks[address].add(block)
        return blocks
