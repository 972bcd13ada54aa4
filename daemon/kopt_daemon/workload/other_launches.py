"""How a launch that kopt does not verify may differ from one that it does, as far as the source shows."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.expression import evaluate, names_in
from kopt_daemon.core.launch import Dim3
from kopt_daemon.core.plan import LaunchPlan, OtherLaunch, Slot
from kopt_daemon.source.annotations.parser import NULL, Annotations
from kopt_daemon.source.host.values import HostVariable, Values
from kopt_daemon.source.launches.draft import PlanDraft
from kopt_daemon.source.launches.routes import HostLaunch, Route, UnplannedError
from kopt_daemon.source.text.brackets import split_list, strip_casts
from kopt_daemon.workload.binding import run_launcher


def unseen_launch(name: str, plan: LaunchPlan, draft: PlanDraft) -> OtherLaunch:
    """It may have any geometry, and pass anything where the planned launch passes a constant."""
    values, passed = draft.launch.scope.values, draft.passed_by(draft.launch)
    numbers = (slot.name for slot in _bound_numbers(plan) if slot.name in passed)
    constants = tuple(each for each in numbers if values.constant(passed[each]) is not None)
    return OtherLaunch(name=name, open_arguments=constants, obstacle=_obstacle(plan, {}))


def seen_launch(
    name: str, plan: LaunchPlan, draft: PlanDraft, launch: HostLaunch, stated: Collection[str]
) -> OtherLaunch:
    """`stated` holds the assumptions of annotations, which bind every launch."""
    values, passed = launch.scope.values, draft.passed_by(launch)
    own, own_passed = draft.launch.scope.values, draft.passed_by(draft.launch)
    numbers = [slot for slot in plan.slots if slot.element and slot.name in passed]
    constants = {
        each.name: value for each in numbers if (value := values.constant(passed[each.name], hints=True)) is not None
    }
    bound = _bound_numbers(plan)
    sizes = (each for each in numbers if each.value in plan.dimensions and each not in bound)
    shape = {each.value: int(constants[each.name]) for each in sizes if each.value and each.name in constants}
    shown = {
        each.name: str(constants[each.name] + 0)
        for each in numbers
        if each.name in constants and each.value not in shape
    }
    shown |= {each.name: str(constants[each.name] + 0) for each in bound if each.name in constants}
    pointers = _pointers(plan, values, passed)
    arguments: dict[str, str | None] = {
        name: value for name, value in shown.items() if not _passes(plan, shape, name, value)
    }
    arguments |= {
        slot.name: pointers[slot.name] for slot in plan.slots if pointers.get(slot.name, slot.value) != slot.value
    }
    unknown = (each.name for each in bound if each.name not in constants)
    is_guarded_alike = {*map(own.written, draft.launch.guards)} <= {*map(values.written, launch.guards)}
    guards = (*draft.assumptions, *(each.holds for each in plan.conditions if each.holds.startswith("condition.")))
    return OtherLaunch(
        name=name,
        block=_block(launch, hints=True),
        shape=shape,
        arguments=arguments,
        open_arguments=tuple(
            each for each in unknown if values.written(passed.get(each, "")) != own.written(own_passed.get(each, ""))
        ),
        unmet=() if is_guarded_alike else tuple(each for each in guards if each not in stated),
        obstacle=_obstacle(plan, pointers),
    )


def pinned_launches(plan: LaunchPlan, draft: PlanDraft, stated: Collection[str]) -> Iterator[OtherLaunch]:
    """The planned launch itself, at the values of a dimension that the plan leaves out."""
    for name in filter(None, (note.dimension for note in plan.caveats)):
        unmet = (
            each for each in plan.assumptions if name in names_in(each) and each not in (*stated, *draft.assumptions)
        )
        yield OtherLaunch(name=f"other values of `{name}`", block=_block(draft.launch, hints=False), unmet=tuple(unmet))


def only_block(routes: Sequence[Route], annotations: Annotations, card: DeviceFacts) -> Dim3 | None:
    """The block of all these launches, if it is one constant whoever calls them and however often a loop has turned."""
    blocks: set[Dim3 | None] = set()
    for route in (each for each in routes if not (each.iteration or each.guess)):
        try:
            launch = route.follow(annotations, card)
        except UnplannedError:
            return None
        inputs = launch.scope.values.reach([launch.configuration[1]])
        varies = any(each.role == "counter" or each.is_typical for each in inputs)
        blocks.add(None if varies or route.site is None else _block(launch, hints=False))
        if None in blocks or len(blocks) > 1:
            return None
    return next(iter(blocks), None)


def _block(launch: HostLaunch, hints: bool) -> Dim3 | None:
    values = launch.scope.values
    chain = values.aliases(launch.configuration[1], hints)
    text = (chain[-1].value or (hints and chain[-1].hint) or "") if chain else launch.configuration[1]
    axes = split_list(text.partition("(")[2][:-1]) if text.startswith("dim3") and text.endswith(")") else [text]
    sizes = [size for each in axes if isinstance(size := values.constant(each, hints), int)]
    x, y, z, *_ = *sizes, 1, 1, 1
    return (x, y, z) if len(sizes) == len(axes) else None


def _bound_numbers(plan: LaunchPlan) -> list[Slot]:
    """The arguments that no case varies on their own: constants, formulas, and a dimension's second use."""
    free = {*plan.dimensions, *(scalar.name for scalar in plan.scalars)}
    firsts = {slot.value: slot for slot in reversed(plan.slots) if slot.element}
    return [slot for slot in plan.slots if slot.element and not (slot.value in free and firsts[slot.value] is slot)]


def _passes(plan: LaunchPlan, shape: Mapping[str, int], name: str, value: str) -> bool:
    """Whether the planned launch passes that value too, at the other's shape."""
    assert plan.launcher
    with suppress(InputError):
        values = run_launcher(plan.launcher, dict.fromkeys(plan.dimensions, 1031) | dict(shape))[1]
        return any(
            each.name == name and evaluate(each.value or "", values) == evaluate(value, {}) for each in plan.slots
        )
    return False


def _pointers(plan: LaunchPlan, values: Values, passed: Mapping[str, str]) -> dict[str, str | None]:
    """For each pointer, the first one with the same target. None stands for null."""
    firsts: dict[HostVariable | str, str] = {}
    found: dict[str, str | None] = {}
    for name in (slot.name for slot in plan.slots if slot.element is None and slot.name in passed):
        root = values.root(passed[name], hints=True)
        origin = strip_casts((root.value or root.hint or "") if root else passed[name])[0]
        is_null = origin in (*NULL, "0") and (root is None or root.role == "parameter")
        found[name] = None if is_null else firsts.setdefault(root or origin, name)
    return found


def _obstacle(plan: LaunchPlan, pointers: Mapping[str, str | None]) -> str:
    """A case can pass only the buffers that the plan has."""
    buffers = {buffer.name for buffer in plan.buffers}
    for slot in (each for each in plan.slots if each.element is None):
        if (target := pointers.get(slot.name, slot.name)) and target not in buffers:
            return f"it may pass `{slot.name}` a buffer of its own, which no planned launch does"
    return ""
