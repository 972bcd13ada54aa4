"""Large cases whose structure makes a count overflow, where random contents would spread it out or cancel it."""

from kopt_daemon.core.launch import Allocation, Launch
from kopt_daemon.devices.buffer_contents import Contents, OverlayPattern, overlay
from kopt_daemon.ptx.traits import Opcodes, products_of_counts
from kopt_daemon.targets.cuda.cases.context import CaseContext, Cases
from kopt_daemon.targets.cuda.runner.messages import Case
from kopt_daemon.targets.cuda.shape_search import LaunchBudget

_QUICK = LaunchBudget(0.003, 32 << 20)
_LEAST_LENGTH, _REDUCTION = 2**17, 8
_PERIOD, _LEADING_SHARE = 8, 0.4
_FLOAT, _ODD = 2.0, 101


def _inputs(context: CaseContext, launch: Launch) -> list[Allocation]:
    """Those whose every element kopt may choose."""
    drawn = (each for each in launch.buffers if not (each.given or each.offsets or each.distinct or each.integer_lanes))
    return [each for each in drawn if each.name not in context.unread and each.name not in context.outputs]


def _reduces(context: CaseContext, launch: Launch) -> bool:
    most = max((each.count for each in _inputs(context, launch)), default=0)
    return any(_REDUCTION * each.count <= most for each in launch.buffers if each.name in context.outputs)


async def repeated_value(context: CaseContext) -> Cases:
    """For a kernel that may count: one odd value throughout, then mostly the lowest, which fills the other half of a
    packed counter."""
    launch, ptx = context.timed, context.candidate.binary.ptx
    assert launch
    has_integers = any(not each.element.is_float for each in launch.buffers if each.name in context.outputs)
    if not _reduces(context, launch) or not (has_integers or Opcodes.ATOMIC.is_in(ptx)):
        return
    overlays = {}
    for each in (each for each in _inputs(context, launch) if each.element.startswith(("i", "u"))):
        low, high = map(int, each.values or (0, 2 * _ODD))
        if low <= (odd := (low + high - 1) // 2 | 1) < high:
            overlays[each.name] = overlay(OverlayPattern.EVERYWHERE, each.element, odd)
    yield context.case(launch, Contents.CONSTANT, overlays=overlays, timed=True)
    yield context.case(launch, Contents.SKEWED, timed=True)


async def uneven_parts(context: CaseContext) -> Cases:
    """Very long inputs whose parts have different means, whether the parts are interleaved or contiguous."""
    shape_search = context.shape_search
    is_suspect = products_of_counts(context.candidate.binary) > products_of_counts(context.build.binary)
    if not is_suspect and not context.on_gpu:
        return
    if is_suspect not in context.longest:
        budget = shape_search.long_budget if is_suspect else _QUICK
        nearest = (shape_search.space.nearest(shape) for shape in shape_search.space.longest())
        targets = (shape_search.space.bound(shape) for shape in nearest if shape)
        wanted = [each.shape for each in targets if each and (is_suspect or _reduces(context, each))]
        launches = [await shape_search.approach(shape, budget) for shape in wanted]
        context.longest[is_suspect] = [each for each in launches if each and max(each.shape.values()) > _LEAST_LENGTH]
    for launch in context.longest[is_suspect]:
        yield _uneven(context, launch)


def _uneven(context: CaseContext, launch: Launch) -> Case:
    overlays = {
        each.name: overlay(
            OverlayPattern.PERIODIC,
            each.element,
            _FLOAT if each.element.is_float else _ODD if each.element.startswith(("i", "u")) else 1,
            length=_PERIOD,
            phase=int(each.count * _LEADING_SHARE) // _PERIOD,
        )
        for each in _inputs(context, launch)
        if each.values is None and each.count > _LEAST_LENGTH
    }
    # Long lists of indices all name one bin, which here is one of few.
    indices = (each for each in _inputs(context, launch) if each.values and not each.element.is_float)
    but = {each.name: Contents.CONSTANT for each in indices if each.count > _LEAST_LENGTH}
    return context.case(launch, but=but, overlays=overlays)
