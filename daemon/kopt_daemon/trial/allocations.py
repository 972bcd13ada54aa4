"""What the program itself allocates for a kernel's buffers."""

from kopt_daemon.analysis.footprint import overrun_of
from kopt_daemon.model.build import Binary
from kopt_daemon.model.errors import InputError
from kopt_daemon.model.plan import Buffer, LaunchPlan
from kopt_daemon.model.shape import format_shape
from kopt_daemon.source.launch_draft import Draft
from kopt_daemon.trial.binding import bind_plan

OVERRUN = "The program overruns its own allocation"
_UNBOUNDED = 1 << 40


def allocated_items(buffer: Buffer, draft: Draft) -> int | None:
    """At the program's own sizes. A `sizeof` that only the compiler knows is taken to be of the buffer's item."""
    item = buffer.lanes * buffer.element.size
    size = draft.launch.scope.values.constant(draft.allocated.get(buffer.name, ""), hints=True, item_size=item)
    return int(size) // item if size and size >= item else None


def overrun(plan: LaunchPlan, binary: Binary, draft: Draft) -> str | None:
    """A warning, if the launch certainly passes the end of an allocation at the program's own sizes."""
    sure = [each for each in plan.buffers if draft.is_allocation_sure(each.name)]
    counts = {each.name: items * each.lanes for each in sure if (items := allocated_items(each, draft))}
    if not counts or plan.turn or set(plan.seen) != set(plan.dimensions):
        return None
    try:
        launch = bind_plan(plan, plan.seen)
    except InputError:
        return None
    buffers = tuple(each.model_copy(update={"count": counts.get(each.name, _UNBOUNDED)}) for each in launch.buffers)
    if fault := overrun_of(binary, launch.model_copy(update={"buffers": buffers})):
        return f"{OVERRUN} at {format_shape(plan.seen)}: {fault}. Check the kernel's bounds test, and the size."
    return None
