"""The buffers of a plan. An extent comes from an annotation, a formula fitted to traces, or an allocation.

Where none of those gives it, the kernel is traced again at each shape.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from kopt_daemon.core.build import Binary
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.expression import evaluate, names_in, substitute
from kopt_daemon.core.launch import Launch, Setup
from kopt_daemon.core.plan import TRACED, Buffer, LaunchPlan, OtherLaunch, PlanNote, Range, Slot
from kopt_daemon.core.shape import Shape, WeightedShape, format_shape
from kopt_daemon.source.annotations.checks import AnnotationError
from kopt_daemon.source.annotations.parser import Annotations, ArgumentAnnotation
from kopt_daemon.source.annotations.shapes import parse_shapes
from kopt_daemon.source.declarations.signature import Field, Signature, device_variable
from kopt_daemon.source.launches.draft import WHOLE_BUFFER, PlanDraft, copied_range, copied_value
from kopt_daemon.source.launches.routes import UnplannedError
from kopt_daemon.source.slices.special_values import quotients
from kopt_daemon.source.text.brackets import wrapped
from kopt_daemon.workload.allocations import may_index, overrun, with_allocations, with_formulas, with_untraced_parts
from kopt_daemon.workload.binding import bind_plan, run_launcher
from kopt_daemon.workload.dimensions import Constraints, Strides
from kopt_daemon.workload.extents.inference import (
    Effort,
    Extents,
    index_ranges,
    infer_extents,
    infer_in_groups,
    substituted_range,
)
from kopt_daemon.workload.extents.layouts import find_tracing
from kopt_daemon.workload.extents.prober import NoFitKind

_PROBE_SIZES = (256, 1024, 64, 32, 4096, 16, 8, 4, 2, 1, 768, 1000, 3)
_SETUP_SIZES = {1: 65536, 2: 4096, 3: 256}
"""By the number of dimensions."""
_MANY_DIMENSIONS = 7
"""From here on, only a kernel's first launch gets formulas. The others, which are not timed, are traced."""
_MOST_FITTED = 11
"""With more dimensions, the search for formulas takes long and seldom finds any."""
_BEYOND_EXTENTS: dict[NoFitKind | None, str] = {
    "outside shared": "Check its indices and, for `extern __shared__`, the launch's third argument.",
    "before start": "Check its indices. If the pointer is not its buffer's start, add the offset in the launch itself.",
}
"""Faults that no extent would cure."""


def probe_shapes(plan: LaunchPlan, annotations: Annotations | None = None) -> Iterator[Shape]:
    """Shapes of which a launch is likely to accept some."""
    yield from (weighted.shape for weighted in plan.shapes)
    for text, _ in annotations.shapes if annotations else ():
        with suppress(InputError):  # It is reported once the dimensions are final.
            yield from (weighted.shape for weighted in parse_shapes(text, plan.dimensions, (), plan.aliases))
    for size in _PROBE_SIZES if plan.dimensions else (1,):
        uniform = dict.fromkeys(plan.dimensions, size)
        yield from (uniform | plan.seen, uniform) if plan.seen else (uniform,)
        yield Constraints(plan.assumptions).satisfy(uniform)
    # One size must be a multiple of a large tile, while the others multiply into the grid's y or z.
    for name in plan.dimensions:
        yield dict.fromkeys(plan.dimensions, 4) | {name: _PROBE_SIZES[0]}


def declare_buffers(signature: Signature, draft: PlanDraft, annotations: Annotations) -> tuple[Buffer, ...]:
    """With an extent of one item wherever no annotation gives it."""
    owners = [field for field in signature.passed if field.sort == "pointer" and draft.values[field.name] == field.name]
    symbols = (_symbol(field, draft, annotations) for field in signature.symbols)
    return (*(_buffer(field, annotations) for field in owners), *symbols)


def _buffer(field: Field, annotations: Annotations) -> Buffer:
    assert field.element
    given = annotations.arguments.get(field.name, ArgumentAnnotation())
    aligned = annotations.alignments.get(field.name)
    if given.values and given.values.offsets and field.element.is_float:
        raise AnnotationError(given.place, f"`{field.name}` holds floats, and offsets are integers. Use `uniform`.")
    return Buffer(
        name=field.name,
        element=field.element,
        lanes=field.lanes,
        integer_lanes=field.integer_lanes,
        extent=" * ".join(map(wrapped, given.axes)) or "1",
        axes=given.axes,
        alignment=max(field.alignment, int(aligned.text) if aligned else 1),
        values=_constant(field, given.value) if given.value else given.values,
    )


def _constant(field: Field, value: str) -> Range:
    return Range(low=value, high=value if field.element and field.element.is_float else f"{wrapped(value)} + 1")


def _symbol(field: Field, draft: PlanDraft, annotations: Annotations) -> Buffer:
    name = field.name.rpartition("::")[2]
    if field.element is None or field.sort == "pointer":
        raise UnplannedError(f"kopt cannot fill the variable `{name}`: it fills only those made of one number type.")
    given = annotations.arguments.get(name, ArgumentAnnotation())
    scope = draft.launch.scope
    copied = copied_value(scope, name)
    value = given.value or (copied and draft.inputs.formula(copied))
    values = given.values or (_constant(field, value) if value else None)
    if values is None and not field.element.is_float and "setup" not in annotations.functions:
        values = copied_range(scope, name)
        if device_variable(scope.names.unit, name):
            values = values or (_constant(field, "0") if field.lanes == 1 else None)
        elif values is None:
            raise UnplannedError(
                f"The launch's file does not show what the __constant__ `{name}` holds.",
                f"arg {name} = {'randint(0, 16)' if field.lanes > 1 else 1}",
                fix="Give it with `// kopt: arg`.",
            )
    extent, alignment = str(field.lanes), field.alignment
    buffer = Buffer(
        name=name, element=field.element, extent=extent, alignment=alignment, values=values, symbol=field.name
    )
    mixed = {"extent": "1", "lanes": field.lanes, "integer_lanes": field.integer_lanes}
    return buffer.model_copy(update=mixed) if field.integer_lanes else buffer


def with_extents(
    plan: LaunchPlan, binary: Binary, draft: PlanDraft, annotations: Annotations, effort: Effort
) -> LaunchPlan:
    dimensions, has_many = plan.dimensions, len(plan.dimensions) >= _MANY_DIMENSIONS
    is_hopeless = len(dimensions) > _MOST_FITTED or dimensions in effort.slow or (has_many and effort.slow)
    if is_hopeless and (traced := _with_tracing(plan, binary, effort)):
        return traced
    offset = plan.with_buffers(each.model_copy(update={"lead": draft.lead(each.name) or "0"}) for each in plan.buffers)
    if offset != plan and _trace(plan, binary, effort).kind == "before start":
        plan = offset
    note = overrun(plan, binary, draft)
    plan = _with_extents(plan, binary, draft, annotations, effort, overruns=bool(note))
    if has_many or plan.is_traced:
        effort.slow.add(dimensions)
    if has_many and not plan.tracing and plan.origin == "inferred":
        plan = _with_layouts(plan, binary)
    if note:
        return plan.noting(note)
    return with_untraced_parts(plan, binary, draft)


def _with_extents(
    plan: LaunchPlan, binary: Binary, draft: PlanDraft, annotations: Annotations, effort: Effort, overruns: bool
) -> LaunchPlan:
    """A program that `overruns` its allocations is no evidence that the kernel works at its sizes."""
    if all(buffer.axes or buffer.symbol for buffer in plan.buffers) and not any(map(may_index, plan.buffers)):
        return plan
    traced = _trace(plan, binary, effort)
    missing, is_seen = _missing(plan, traced), set(plan.seen) == set(plan.dimensions)
    code = f"{annotations.source.text[annotations.kernel.span.start : annotations.kernel.span.end]} {draft.host_code}"
    # Lengths may seem unbounded only because their rows show at no other sizes than whole groups.
    is_open = missing or any(each.values and each.values.trip_counts for each in traced.buffers.values())
    if is_open and (divisors := quotients(code, plan.dimensions)):
        grouped = _trace(plan, binary, effort, divisors)
        if not _missing(plan, grouped) and not (is_seen and _excludes(grouped, plan.seen)):
            return _completed(plan, grouped)
    if not missing and (overruns or not (is_seen and _excludes(traced, plan.seen))):
        return _completed(plan, traced)
    # Where no formula fits, the program's own sizes still give one true launch.
    if is_seen and not annotations.shapes:
        fixed = _at_seen_shape(plan)
        once = _trace(fixed, binary, effort) if plan.dimensions else traced
        fixed = with_allocations(fixed, _missing(fixed, once), draft)
        if not _missing(fixed, once):
            return _completed(fixed, once)
    if not missing:
        return _completed(plan, traced)
    # A table of a constant size, such as a histogram's bins, may be all that was in the way.
    tabled = with_allocations(plan, [each for each in missing if each.name in traced.unknown], draft, tables=True)
    if tabled != plan and not _missing(tabled, again := _trace(tabled, binary, effort)):
        return _completed(tabled, again)
    if traced.kind == "no formula" and not _missing(stated := with_formulas(plan, missing, draft), traced):
        return _completed(stated, _trace(stated, binary, effort))
    if sized_by_tracing := _with_tracing(plan, binary, effort):
        return sized_by_tracing
    missing = [each for each in missing if each.name in traced.unknown] or missing
    if advice := _BEYOND_EXTENTS.get(traced.kind):
        raise UnplannedError(f"kopt found no size at which the kernel runs: {traced.reason}.", fix=advice)
    guess = " * ".join(plan.dimensions[:2]) or "gridDim.x * blockDim.x"
    raise UnplannedError(
        f"kopt cannot tell the extent of {', '.join(f'`{each.name}`' for each in missing)}: {traced.reason}.",
        *(f"arg {each.name}[{guess}]" for each in missing if each.name not in annotations.arguments),
        fix="Only `// kopt: arg` or a real run can give it.",
    ).advise_capture()


def _with_layouts(plan: LaunchPlan, binary: Binary) -> LaunchPlan:
    """In `rows * stride`, a formula cannot tell which is the size. A trace can, since only a size adds work."""
    laid_out = plan.model_copy(update={"tracing": find_tracing(plan, binary)})
    return laid_out if Strides(laid_out).names not in ((), Strides(plan).names) else plan


def _with_tracing(plan: LaunchPlan, binary: Binary, effort: Effort) -> LaunchPlan | None:
    """None for a kernel that cannot be traced, as where its data decides how far it goes."""
    unsized = [each.name for each in plan.buffers if not (each.axes or each.symbol)]
    constraints = Constraints(plan.assumptions)

    def launch_near(shape: Shape) -> Launch:
        return bind_plan(plan, constraints.satisfy(shape))

    ranges = index_ranges(binary, launch_near, plan.dimensions, effort) if any(map(may_index, plan.buffers)) else {}
    if ranges is None or not unsized or any(each.symbol and each.name in ranges for each in plan.buffers):
        return None
    ranges = {each.name: ranges[each.name] for each in plan.buffers if each.name in ranges and not each.values}
    dimensions = dict.fromkeys((*plan.dimensions, *(name for each in ranges.values() for name in names_in(each.high))))
    indexed = (each.model_copy(update={"values": ranges.get(each.name, each.values)}) for each in plan.buffers)
    plan = plan.with_buffers(indexed).model_copy(update={"dimensions": tuple(dimensions)})
    if (tracing := find_tracing(plan, binary)) is None:
        return None
    buffers = (each.model_copy(update={"extent": TRACED}) if each.name in unsized else each for each in plan.buffers)
    return plan.with_buffers(buffers).model_copy(update={"tracing": tracing})


def with_setup(plan: LaunchPlan, binary: Binary, location: str) -> LaunchPlan:
    """An extent that rests on a guess about indices is left to the function, which knows them."""
    traced = _trace(plan, binary, Effort())
    unsized = _missing(plan, Extents() if traced.dimensions else traced)
    plan = plan if traced.dimensions else _completed(plan, traced)
    return plan.model_copy(update={"setup": Setup(location=location, unsized=tuple(each.name for each in unsized))})


def with_setup_shape(plan: LaunchPlan) -> LaunchPlan:
    """kopt cannot grow a shape until it fills the GPU, since only the function knows how large its buffers are."""
    if plan.shapes:
        return plan
    shape = dict.fromkeys(plan.dimensions, _SETUP_SIZES.get(len(plan.dimensions), 64)) | plan.seen
    if shape != plan.seen:
        note = f"kopt times it at {format_shape(shape)}. `// kopt: shapes` sets a real size."
        plan = plan.noting(PlanNote(text=note))
    return plan.model_copy(update={"shapes": (WeightedShape(shape=shape, may_shrink=True),)})


def _excludes(traced: Extents, shape: Shape) -> bool:
    return any(set(names_in(each)) <= set(shape) and not evaluate(each, shape) for each in traced.assumptions)


def _trace(plan: LaunchPlan, binary: Binary, effort: Effort, divisors: dict[str, str] | None = None) -> Extents:
    # Addresses can be traced where rows overlap, and a fit needs to vary one dimension at a time.
    free = plan.model_copy(update={"assumptions": Constraints(plan.assumptions).without_bounds()})
    sized = [buffer.name for buffer in plan.buffers if buffer.axes]
    if divisors:
        return infer_in_groups(binary, partial(bind_plan, free), plan.dimensions, divisors, sized, effort)
    return infer_extents(binary, partial(bind_plan, free), plan.dimensions, plan.seen, sized, effort)


def _missing(plan: LaunchPlan, traced: Extents) -> list[Buffer]:
    return [each for each in plan.buffers if not (each.axes or each.symbol or each.name in traced.buffers)]


def _completed(plan: LaunchPlan, traced: Extents) -> LaunchPlan:
    """A table that is indexed by data has no size in the launch: an annotation's or a memset's takes its place."""
    stated = {each.name: extent for each in plan.buffers if (extent := _stated_extent(each, plan))}
    tables = {
        traced.buffers[each.name].items(each.lanes): each.name for each in plan.buffers if each.name in traced.buffers
    }
    known = {name: stated[tables[name]] for name in traced.dimensions if tables.get(name) in stated}
    buffers = tuple(_complete(each, traced, known, stated.get(each.name)) for each in plan.buffers)
    texts = [text for each in buffers for text in (each.extent, *(each.values.bounds if each.values else ()))]
    added = [name for name in traced.dimensions if any(name in names_in(text) for text in texts)]
    dimensions = (*plan.dimensions, *added)
    assumed = [each for each in traced.assumptions if set(names_in(each)) <= set(dimensions)]
    assumptions = tuple({each.replace(" ", ""): each for each in (*plan.assumptions, *assumed)}.values())
    held = {name: f"other values of `{name}`, at which no formula gives the extents." for name in traced.pinned}
    update = {"buffers": buffers, "dimensions": dimensions, "assumptions": assumptions}
    notes = (PlanNote(kind="unverified", text=text, dimension=name) for name, text in held.items())
    return plan.model_copy(update=update).noting(*notes)


def _stated_extent(buffer: Buffer, plan: LaunchPlan) -> str | None:
    if buffer.axes or buffer.symbol:
        return buffer.extent
    size = next((fill.size for fill in plan.fills if fill.buffer == buffer.name and fill.size != WHOLE_BUFFER), None)
    return size and _simplified(f"ceil_div({size}, {buffer.lanes * buffer.element.size})")


def _complete(buffer: Buffer, traced: Extents, known: dict[str, str], stated: str | None) -> Buffer:
    found = traced.buffers.get(buffer.name)
    if found is None:
        return buffer
    if buffer.symbol:  # One that may be an index keeps the zeros that it starts with.
        is_index = found.values and not buffer.values
        return buffer.model_copy(update={"values": Range(low="0", high="1")}) if is_index else buffer
    extent = buffer.extent if buffer.axes else substitute(found.items(buffer.lanes), known)
    if stated and not buffer.axes and wrapped(stated) != wrapped(extent):
        extent = _simplified(f"max({extent}, {stated})")
    values = buffer.values or (found.values and substituted_range(found.values, known))
    return buffer.model_copy(update={"extent": extent, "values": values})


def _simplified(expression: str) -> str:
    return expression if names_in(expression) else str(evaluate(expression, {}))


def _at_seen_shape(plan: LaunchPlan) -> LaunchPlan:
    """The plan with no dimensions: each is replaced by its value in the program."""
    seen = {name: str(value) for name, value in plan.seen.items()}

    def slot(each: Slot) -> Slot:
        return each.model_copy(update={"value": substitute(each.value, seen)}) if each.element and each.value else each

    def buffer(each: Buffer) -> Buffer:
        axes = tuple(substitute(axis, seen) for axis in each.axes)
        values = each.values and substituted_range(each.values, seen)
        extent, lead = substitute(each.extent, seen), substitute(each.lead, seen)
        return each.model_copy(update={"extent": extent, "lead": lead, "axes": axes, "values": values})

    assert plan.launcher
    inputs = tuple((key, substitute(value, seen)) for key, value in plan.launcher.inputs)
    fills = tuple(fill.model_copy(update={"size": substitute(fill.size, seen)}) for fill in plan.fills)
    fixed = plan.model_copy(update={"dimensions": (), "seen": {}, "assumptions": (), "conditions": (), "fills": fills})
    fixed = fixed.model_copy(update={"launcher": plan.launcher.model_copy(update={"inputs": inputs})})
    fixed = fixed.with_slots(slot).with_buffers(map(buffer, plan.buffers))
    note = f"No formula fits the kernel's accesses, so it runs only at its program's size ({format_shape(plan.seen)})."
    sizes = tuple(each.name for each in plan.slots if each.element and not each.element.is_float and _is_formula(each))
    block = run_launcher(plan.launcher, plan.seen)[0].block
    others = (OtherLaunch(name="other sizes", block=block, open_arguments=sizes),)
    return fixed.model_copy(update={"others": others}).noting(PlanNote(text=note)) if seen else fixed


def _is_formula(slot: Slot) -> bool:
    return bool(slot.value and names_in(slot.value))
