"""What the host allocates, as a check on traced extents and where a trace falls short."""

from collections.abc import Sequence

from kopt_daemon.core.build import Binary
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.plan import Buffer, LaunchPlan, PlanNote
from kopt_daemon.core.shape import format_shape
from kopt_daemon.ptx.footprint import overrun_of
from kopt_daemon.ptx.sliced import slice_kernel
from kopt_daemon.source.launches.draft import PlanDraft
from kopt_daemon.source.text.brackets import wrapped
from kopt_daemon.workload.binding import bind_plan, run_launcher, with_counts
from kopt_daemon.workload.extents.prober import UNBOUNDED

_BORDER, _MOST_MISSED = 1.125, 4


def allocated_items(buffer: Buffer, draft: PlanDraft) -> int | None:
    """At the program's own sizes. A `sizeof` that only the compiler knows is taken to be of the buffer's item."""
    item = buffer.lanes * buffer.element.size
    size = draft.launch.scope.values.constant(draft.allocated.get(buffer.name, ""), hints=True, item_size=item)
    return int(size) // item if size and size >= item else None


def overrun(plan: LaunchPlan, binary: Binary, draft: PlanDraft) -> PlanNote | None:
    """A warning, if the launch certainly passes the end of an allocation at the program's own sizes."""
    sure = [each for each in plan.buffers if draft.is_allocation_sure(each.name)]
    counts = {each.name: items * each.lanes for each in sure if (items := allocated_items(each, draft))}
    if not counts or plan.turn or set(plan.seen) != set(plan.dimensions):
        return None
    try:
        launch = bind_plan(plan, plan.seen)
    except InputError:
        return None
    if fault := overrun_of(binary, with_counts(launch, {each.name: UNBOUNDED for each in launch.buffers} | counts)):
        cause = f"The program overruns its own allocation at {format_shape(plan.seen)}: {fault}."
        return PlanNote(kind="overrun", text=f"{cause} Check the kernel's bounds test, and the size.")
    return None


def may_index(buffer: Buffer) -> bool:
    return buffer.values is None and not buffer.element.is_float and buffer.element.size > 1


def with_allocations(plan: LaunchPlan, missing: Sequence[Buffer], draft: PlanDraft, tables: bool = False) -> LaunchPlan:
    """Integers whose use is unknown may be indices, and random ones would stray outside any allocation.

    With `tables`, the rest is traced again, which shows the indices. Only sizes that no dimension changes count.
    """
    if any(map(may_index, missing)) and not tables:
        return plan
    buffers = []
    for buffer in plan.buffers:
        is_wanted = buffer in missing and not (tables and draft.inputs.decide(draft.allocated.get(buffer.name, "")))
        items = allocated_items(buffer, draft) if is_wanted else None
        buffers.append(buffer.model_copy(update={"extent": str(items), "axes": (str(items),)}) if items else buffer)
    return plan.with_buffers(buffers)


def with_formulas(plan: LaunchPlan, missing: Sequence[Buffer], draft: PlanDraft) -> LaunchPlan:
    """The host's own arithmetic, for an extent with more terms than a fit finds, as a padded volume has."""

    def sized(buffer: Buffer) -> Buffer:
        size = draft.allocated_formula(buffer.name) if buffer in missing and not may_index(buffer) else None
        items = f"{wrapped(size or '')} / {buffer.lanes * buffer.element.size}"
        return buffer.model_copy(update={"extent": items, "axes": (items,)}) if size else buffer

    return plan.with_buffers(map(sized, plan.buffers))


def with_untraced_parts(plan: LaunchPlan, binary: Binary, draft: PlanDraft) -> LaunchPlan:
    """A buffer of a fixed size gets its whole allocation where a trace may have missed a part of it.

    That is so where data decides what runs, and for a stencil, which leaves out a border that another version need not.
    """
    kernel = slice_kernel(binary.ptx, binary.entry)
    geometry = run_launcher(plan.launcher, {})[0] if plan.launcher and not plan.dimensions else None
    is_stencil = geometry and geometry.grid[1] * geometry.block[1] > 1

    def whole(buffer: Buffer) -> Buffer:
        is_guarded = kernel and kernel.has_guessed_branches and draft.is_allocation_sure(buffer.name)
        if not (is_guarded or is_stencil) or buffer.axes or not buffer.extent.isdecimal():
            return buffer
        is_fixed = not (plan.dimensions and draft.inputs.decide(draft.allocated.get(buffer.name, "")))
        items, traced = allocated_items(buffer, draft), int(buffer.extent)
        is_near = is_fixed and items and traced < items <= traced * (_MOST_MISSED if is_guarded else _BORDER)
        return buffer.model_copy(update={"extent": str(items)}) if is_near else buffer

    return plan.with_buffers(map(whole, plan.buffers))
