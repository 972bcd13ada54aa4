"""Which captured contents the cases may replace. Real ones are often constant or symmetric, which hides mistakes."""

from kopt_daemon.core.plan import Buffer
from kopt_daemon.devices.backend import KernelFaultError
from kopt_daemon.devices.buffer_contents import Contents
from kopt_daemon.targets.cuda.cases.context import CaseContext, Cases
from kopt_daemon.targets.cuda.runner.messages import Case
from kopt_daemon.targets.cuda.shape_search import ORIGINAL_SECONDS, QUICK_GPU_SECONDS, ShapeSearch
from kopt_daemon.workload.binding import bind

_KINDS = (Contents.SIGNED, Contents.POSITIVE, Contents.COARSE, Contents.SKEWED, Contents.HUGE)


async def with_workable_floats(search: ShapeSearch) -> ShapeSearch:
    """Where the original faults, hangs or does nothing on fresh floats, every case keeps the captured ones: those
    that steer it, or else all."""
    build, plan = search.build, search.build.plan
    # With inferred extents, the captured floats hold at one shape only.
    if not any(each.captured for each in plan.buffers) or (plan.dimensions and not plan.sized_at):
        return search
    tried = []
    for kept in ((), (True,), (True, False)):
        held = plan.with_buffers(_keeping(each, kept) for each in plan.buffers)
        if held not in tried:
            tried.append(held)
            attempt = ShapeSearch(search.runner, build.model_copy(update={"plan": held}))
            if await _works(attempt):
                return attempt
    return search


def _keeping(buffer: Buffer, steering: tuple[bool, ...]) -> Buffer:
    own = buffer.captured[-1] if buffer.captured and not buffer.given else None
    return buffer.model_copy(update={"given": own}) if own and own.steers in steering else buffer


async def _works(search: ShapeSearch) -> bool:
    """At the captured shape, or on the CPU device at the nearest that it can afford."""
    own = search.build.plan.shapes[0].shape
    launch = await search.approach(own, search.small_budget) if own and not search.on_gpu else bind(search.build, own)
    if launch is None:
        return False
    if not search.on_gpu and launch.size > search.long_budget.size:
        return True  # It is refused later, with advice.
    seconds = QUICK_GPU_SECONDS + launch.captured_us / 1e5 if search.on_gpu else ORIGINAL_SECONDS
    case = Case(launch=launch, contents=Contents.SIGNED, seed=1, timed=search.on_gpu)
    try:
        await search.observe(case.changed(guard="start"), seconds)
        written = (await search.observe(case, seconds)).written
        return bool(written or (await search.observe(case.changed(contents=Contents.POSITIVE), seconds)).written)
    except KernelFaultError:
        return False


async def fresh_integers(context: CaseContext) -> Cases:
    """In place of captured integers that decide no address and no loop, such as pixels or keys."""
    for usual in (context.awkward, context.even)[: 1 + (context.awkward != context.even)]:
        buffers = tuple(
            each.model_copy(update={"given": None})
            if each.given and not (each.given.steers or each.element.is_float)
            else each
            for each in usual.launch.buffers
        )
        if buffers != usual.launch.buffers:
            launch = usual.launch.model_copy(update={"buffers": buffers})
            for kind in _KINDS:
                yield context.case(launch, kind, note="also in place of the captured integers")
