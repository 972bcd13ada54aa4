"""Plans that time a captured launch and verify other shapes too, through the launch's own site."""

from collections.abc import Mapping
from functools import partial

from kopt_daemon.core.build import Binary
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.expression import names_in, substitute
from kopt_daemon.core.launch import Allocation, Given, Launch
from kopt_daemon.core.plan import Buffer, Launcher, LaunchPlan, OtherLaunch, Slot
from kopt_daemon.core.shape import Shape, WeightedShape, format_shape
from kopt_daemon.devices.values import array_type
from kopt_daemon.ptx.footprint import conditional_buffers
from kopt_daemon.source.launches.routes import UnplannedError
from kopt_daemon.workload.binding import bind_plan
from kopt_daemon.workload.capture.image import MemoryImage, SavedFile, read_saved
from kopt_daemon.workload.capture.matching import (
    DecodedArguments,
)
from kopt_daemon.workload.capture.one_shape import OneShape
from kopt_daemon.workload.capture.sites import LaunchMatch
from kopt_daemon.workload.capture.store import CapturedBuffer
from kopt_daemon.workload.dimensions import stride_bounds
from kopt_daemon.workload.planning import (
    Compiled,
    Planner,
)

_LARGEST_SIZE = 2**40
_MOST_PADDING = 1.1


class PinnedError(UnplannedError):
    """Inference holds every dimension at its captured value. Other routes, which have none, may still be traced."""


def with_inferred_extents(site: LaunchMatch, single: OneShape, fixed_geometry: str | None) -> LaunchPlan:
    """The inferred plan of the launch's own site, with the captured shape, scalars and integers put into it.

    Raises `InputError` where the two do not fit together.
    """
    arguments = single.arguments
    if not bind_plan(single.plan, {}).has_plain_pointers:
        raise UnplannedError("only the capture shows what memory it reaches.")
    if site.planner.draft.constructed_sizes():
        raise UnplannedError("only the capture shows what a constructor sets.")
    site.planner.draft.inputs.seen.update(site.shape)
    plan = site.planner.plan(site.compiled, fixed_geometry)
    if not set(plan.dimensions) - {note.dimension for note in plan.caveats}:  # A note names each pinned one.
        raise (PinnedError if plan.dimensions else UnplannedError)("its launch has no size that kopt can vary.")
    if name := next((each.name for each in plan.buffers if each.values and each.values.offsets), None):
        raise UnplannedError(f"the captured offsets in `{name}` hold only at that shape.")
    if name := next((each.name for each in plan.buffers if each.integer_lanes), None):
        raise UnplannedError(f"the captured integers in `{name}` hold only at that shape.")
    _check_same_memory(plan, single.plan, arguments)
    known = arguments.numbers
    scalars = [each.model_copy(update={"default": known.get(each.name, each.default)}) for each in plan.scalars]
    plan = plan.model_copy(update={"scalars": tuple(scalars)}).with_slots(partial(_captured_value, arguments))
    shape = _with_limits(plan, site.shape, single)
    launch = bind_plan(plan, shape)
    _check_nothing_hidden(launch, site.compiled.binary, arguments)
    buffers = tuple(_with_contents(*each, shape, single) for each in zip(plan.buffers, launch.buffers, strict=True))
    notes = tuple(note for note in plan.caveats if note.kind != "guessed argument")
    timed = WeightedShape(shape=shape, may_shrink=True)
    update = {"origin": "capture", "buffers": buffers, "shapes": (timed,), "seen": shape}
    return plan.model_copy(update={**update, "caveats": (*single.plan.caveats, *notes)})


def _check_same_memory(plan: LaunchPlan, single: LaunchPlan, arguments: DecodedArguments) -> None:
    if {slot.name: slot.value for slot in plan.slots if slot.element is None} != arguments.pointers:
        raise UnplannedError("the program passes a null or repeated pointer that its source does not show.")
    inferred = {buffer.symbol for buffer in plan.buffers}
    if name := next((each.name for each in single.buffers if each.symbol and each.symbol not in inferred), None):
        raise UnplannedError(f"only the capture shows what `{name}` holds.")


def _check_nothing_hidden(launch: Launch, binary: Binary, arguments: DecodedArguments) -> None:
    """A trace may miss a branch on data. If the program allocates much more than is traced, it probably did."""
    conditional = conditional_buffers(binary, launch)
    for each in (each for each in launch.buffers if each.name in conditional & arguments.buffers.keys()):
        memory = arguments.buffers[each.name].memory
        if memory.address == memory.base and memory.reach > _MOST_PADDING * each.size:
            raise UnplannedError(f"only the capture shows how much of `{each.name}` it uses.")


def _captured_value(arguments: DecodedArguments, slot: Slot) -> Slot:
    """Where inference had to guess a number, the capture knows it."""
    is_guess = slot.element and slot.value and not names_in(slot.value)
    return slot.model_copy(update={"value": str(arguments.numbers[slot.name])}) if is_guess else slot


def _largest(allocation: Allocation, saved: SavedFile | None) -> int:
    """Zero for floats, and where nothing was saved."""
    size = min(allocation.size, saved.size) // allocation.element.size * allocation.element.size if saved else 0
    if allocation.element.is_float or not (saved and size):
        return 0
    return int(read_saved(saved.path, 0, size).view(array_type(allocation.element)).max())


def _fits(allocation: Allocation, saved: SavedFile) -> bool:
    return saved.size >= allocation.size and not (
        allocation.values and _largest(allocation, saved) >= allocation.values[1]
    )


def _with_limits(plan: LaunchPlan, known: Shape, single: OneShape) -> Shape:
    """A table that only indices give a size to reaches as far as the captured ones do."""
    shape = {name: known.get(name, 1) for name in plan.dimensions}
    for buffer, allocation in zip(plan.buffers, bind_plan(plan, shape).buffers, strict=True):
        if buffer.values and (limit := buffer.values.high) in shape.keys() - known:
            shape[limit] = max(shape[limit], _largest(allocation, single.saved(allocation)) + 1)
    return shape


def _with_contents(buffer: Buffer, allocation: Allocation, shape: Shape, single: OneShape) -> Buffer:
    if (saved := single.saved(allocation)) is None or (own := single.buffer(buffer.name)) is None:
        return buffer
    given = Given(path=saved.path, shape=shape, known=saved.size)
    if own.captured:
        return buffer.model_copy(update={"captured": (given,)})
    if not _fits(allocation, saved):
        raise InputError(f"the captured `{buffer.name}` does not fit what kopt infers at {format_shape(shape)}.")
    # Where no trace showed what bounds the indices, a dimension that they just reach does.
    if buffer.values and buffer.values.high.isdecimal():
        end = _largest(allocation, saved) + 1
        if len(names := [name for name, size in shape.items() if size == end]) == 1:
            buffer = buffer.model_copy(update={"values": buffer.values.model_copy(update={"high": names[0]})})
    return buffer.model_copy(update={"given": given})


def with_contents_at(plan: LaunchPlan, shape: Shape, arguments: DecodedArguments, image: MemoryImage) -> LaunchPlan:
    """With what another of the program's launches, at that shape, found in its buffers. Its integers must all fit."""
    launch = bind_plan(plan, shape)
    found: dict[str, Given] = {}
    has_integers = True
    for buffer, allocation in zip(plan.buffers, launch.buffers, strict=True):
        if launch.has_plain_pointers and (buffer.given or buffer.captured) and not buffer.symbol:
            pointed = arguments.buffers.get(buffer.name)
            saved = image.behind(pointed.memory.address, allocation) if pointed else None
            if saved and pointed and (buffer.element.is_float or _is_whole(plan, allocation, saved, pointed.memory)):
                found[buffer.name] = Given(path=saved.path, shape=shape, known=saved.size)
            else:
                has_integers &= buffer.element.is_float
    return plan.with_buffers(
        each.model_copy(update={"captured": (found[each.name], *each.captured)})
        if each.name in found and (has_integers or each.element.is_float)
        else each
        for each in plan.buffers
    )


def _is_whole(plan: LaunchPlan, allocation: Allocation, saved: SavedFile, memory: CapturedBuffer) -> bool:
    """Extents from another launch are generous, so there the program's allocation may end sooner."""
    return _fits(allocation, saved) or bool(plan.sized_at and saved.size >= memory.reach)


def with_captured_extents(planner: Planner, compiled: Compiled, single: OneShape, shape: Shape) -> LaunchPlan:
    """A site's geometry and integers on the captured buffers, for a kernel whose extents only a run shows.

    `shape` is the captured one. A dimension that is no positive size there, or that a constructor sets, keeps its
    value. Raises `InputError`.
    """
    draft, plan = planner.draft, single.plan
    if name := next((each for each in draft.inputs.dimensions if each not in shape), None):
        raise UnplannedError(f"the capture does not show `{name}`.")
    constructed = draft.constructed_sizes()
    varied = (name for name in draft.inputs.dimensions if name not in constructed.values())
    sizes = {name: shape[name] for name in varied if 0 < shape[name] < _LARGEST_SIZE}
    held = {name: str(shape[name]) for name in draft.inputs.dimensions if name not in sizes}

    def passed(slot: Slot) -> Slot:
        value = draft.values.get(slot.name)
        if slot.name not in single.arguments.integers or not value or value in draft.scalars or not names_in(value):
            return slot
        return slot.model_copy(update={"value": substitute(value, held)})

    def extended(buffer: Buffer) -> Buffer:
        def anywhere(given: Given) -> Given:
            known = None if buffer.symbol else given.known or int(buffer.extent) * buffer.element.size
            return given.model_copy(update={"shape": None, "known": known})

        given, captured = buffer.given and anywhere(buffer.given), tuple(map(anywhere, buffer.captured))
        return buffer.model_copy(update={"given": given, "captured": captured})

    conditions = [each.model_copy(update={"holds": substitute(each.holds, held)}) for each in draft.conditions]
    assumptions = (substitute(each, held) for each in (*draft.assumptions, *stride_bounds(sizes)))
    update = {
        "dimensions": tuple(sizes),
        "sized_at": sizes,
        "seen": sizes,
        "shapes": (WeightedShape(shape=sizes, may_shrink=True),),
        "launcher": with_inputs(compiled.launcher, held),
        "assumptions": tuple(dict.fromkeys(assumptions)),
        "conditions": tuple(conditions),
        "turn": planner.iteration,
        "others": (OtherLaunch(name="other runs of the program", open_arguments=tuple(constructed)),)
        * bool(constructed),
    }
    plan = plan.with_slots(passed).with_buffers(map(extended, plan.buffers)).model_copy(update=update)
    bind_plan(plan, sizes)
    return plan


def with_inputs(launcher: Launcher, held: Mapping[str, str]) -> Launcher:
    """With values in place of some dimensions."""
    inputs = tuple((key, substitute(value, held)) for key, value in launcher.inputs)
    twins = tuple(with_inputs(twin, held) for twin in launcher.twins)
    return launcher.model_copy(update={"inputs": inputs, "twins": twins})
