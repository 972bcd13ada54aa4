"""Answers the occupancy calls on the way to a launch, from the compiled kernel and the card."""

from collections.abc import Callable

from kopt_daemon.core.build import Binary
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.hardware import MAX_BLOCK_THREADS, WARP
from kopt_daemon.core.launch import LaunchConfig
from kopt_daemon.core.occupancy import occupancy
from kopt_daemon.source.host.values import OccupancyQuery, Values
from kopt_daemon.workload.refusals import kernel_fault

_USUAL_THREADS = 256


def answer_occupancy(values: Values, compiled: Callable[[], Binary], card: DeviceFacts) -> None:
    """In the order of the calls, since one may be given another's answer."""
    for variable in values.variables.values():
        if variable.query:
            variable.value = str(_answer(variable.query, values, compiled(), card))


def _answer(query: OccupancyQuery, values: Values, binary: Binary, card: DeviceFacts) -> int:
    threads, shared = (int(values.constant(each, hints=True) or 0) for each in (query.threads, query.shared_bytes))

    def blocks(size: int) -> int:
        geometry = LaunchConfig(grid=(1, 1, 1), block=(size, 1, 1), shared_bytes=shared)
        is_refused = query.asks != "blocks" and kernel_fault(binary, geometry, card)
        return 0 if is_refused else occupancy(card, binary.resources, geometry).blocks

    if query.asks == "blocks":
        return blocks(threads or _USUAL_THREADS)
    most = min(threads or MAX_BLOCK_THREADS, MAX_BLOCK_THREADS)
    # As in cuda_occupancy.h: the largest of the sizes that keep the most threads resident.
    best = max((most, *range((most - 1) // WARP * WARP, 0, -WARP)), key=lambda size: size * blocks(size))
    multiprocessors = card.multiprocessors or card.limits.typical_multiprocessors
    return best if query.asks == "threads" else blocks(best) * multiprocessors
