"""Cases that take each way through a candidate's own host code."""

import asyncio
from contextlib import suppress

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.launch import KernelStep
from kopt_daemon.core.shape import Shape
from kopt_daemon.targets.cuda.cases.context import CaseContext, Cases
from kopt_daemon.targets.cuda.cases.steering import Steering
from kopt_daemon.workload.binding import bind, bind_plan, host_run

_MOST_CASES, _MOST_CONSTANTS = 32, 64
_MANY_STEPS = 6


async def host_paths(context: CaseContext) -> Cases:
    """On both sides of each size at which it starts to do something else, aligned and not."""
    candidate = context.candidate
    if not candidate.operator:
        return

    def path(shape: Shape) -> object:
        with suppress(InputError):
            steps, trace = host_run(candidate, bind_plan(candidate.plan, shape))
            kinds = (each.instance if isinstance(each, KernelStep) else "" for each in steps.steps[:_MANY_STEPS])
            return trace.decisions, *kinds
        return None

    steering, edges = Steering(context, context.build), context.shape_search.launch_range.edges
    for shape in (await asyncio.to_thread(edges, candidate, path))[:_MOST_CASES]:
        if case := await steering.at(shape):
            yield case
            yield case.changed(misaligned=frozenset(each.name for each in case.launch.buffers if not each.symbol))
    async for case in _at_constants(context, steering):
        yield case


async def _at_constants(context: CaseContext, steering: Steering) -> Cases:
    """A case for each new way that one scalar or dimension opens, around the constants that the code compares with."""
    candidate, base = context.candidate, context.cases[0].launch
    traces = [host_run(candidate, each.launch).trace for each in context.passed]
    constants = sorted({each for trace in traces for each in trace.constants})[:_MOST_CONSTANTS]
    values = sorted({each + step for each in constants for step in (0, -1, 1, 2)})
    seen = {each.decisions for each in traces}
    others = [name for name in base.shape if name not in context.space.lengths]
    for value in (each for each in values if abs(each) < 2**31):
        cases = [await steering.at(base.shape | {name: int(value)}) for name in others if value >= 0]
        for scalars in ({each.name: value} for each in candidate.plan.scalars):
            with suppress(InputError):
                cases.append(context.case(bind(context.build, base.shape, scalars), scalars=scalars))
        for case in filter(None, cases):
            with suppress(InputError):
                if (decisions := host_run(candidate, case.launch).trace.decisions) not in seen:
                    seen.add(decisions)
                    yield case
