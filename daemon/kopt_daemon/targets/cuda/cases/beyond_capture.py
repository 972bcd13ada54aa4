"""Cases past a captured launch's sizes, where only the capture gave the buffers' extents."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from kopt_daemon.core.build import Build
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.launch import Launch
from kopt_daemon.devices.backend import KernelFaultError
from kopt_daemon.targets.cuda.cases.context import CaseContext, Cases
from kopt_daemon.targets.cuda.runner.messages import Case
from kopt_daemon.targets.cuda.shape_search import LaunchBudget
from kopt_daemon.workload.binding import bind, geometry_of

_MOST_GROWTH = 8
_SECONDS = 2.0
"""For the CPU device. A GPU has run the captured launch itself."""


async def larger_sizes(context: CaseContext) -> Cases:
    """Each size that moves the grid, at about twice its captured value."""
    search = context.shape_search
    budget = LaunchBudget(_SECONDS, _MOST_GROWTH * search.long_budget.size)
    for name in context.build.plan.sized_at:
        for launch in _grown(context.build, name):
            with suppress(KernelFaultError, MemoryError):
                reached = launch if context.on_gpu else await search.approach(launch.shape, budget)
                if reached == launch and launch.size <= budget.size:
                    await search.observe(case := context.case(launch))
                    yield case
                    break


def _grown(build: Build, name: str) -> Iterator[Launch]:
    """One more is for a size that is an exponent."""
    shape = build.plan.sized_at
    usual = geometry_of(build, shape)
    for value in dict.fromkeys((2 * shape[name] + 1, 2 * shape[name], shape[name] + 1)):
        with suppress(InputError):
            if (launch := bind(build, shape | {name: value})).geometry.grid != usual.grid:
                yield launch


def untried_size(original: Build, candidate: Build, passed: Sequence[Case]) -> str | None:
    """A size that a new grid must follow, and at which no case gave the original more blocks than the capture did."""
    shape = original.plan.sized_at
    for name in shape:
        grown = list(_grown(original, name))
        if grown and not any(case.launch.shape[name] >= grown[-1].shape[name] for case in passed):
            with suppress(InputError):
                if not candidate.operator and all(geometry_of(candidate, at.shape) == at.geometry for at in grown):
                    continue
            return name
    return None
