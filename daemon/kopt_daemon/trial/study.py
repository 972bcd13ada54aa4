"""All that the gate learns about an original once, and reuses for each candidate."""

import random
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from kopt_daemon.model.build import Binary, Program
from kopt_daemon.model.element import Element
from kopt_daemon.model.errors import InputError, UnavailableError
from kopt_daemon.model.launch import Launch, Struct
from kopt_daemon.model.outcome import Timing
from kopt_daemon.model.shape import Shape, format_shape
from kopt_daemon.model.source import Kernel
from kopt_daemon.runner.backend import KernelFaultError
from kopt_daemon.runner.given import is_given
from kopt_daemon.runner.messages import Case, Contents, Reference, Standard
from kopt_daemon.runner.workbench import Workbench
from kopt_daemon.source.promotion import promotions
from kopt_daemon.trial.audit import first_difference
from kopt_daemon.trial.binding import bind
from kopt_daemon.trial.overflow import huge_launches
from kopt_daemon.trial.rig import Original
from kopt_daemon.trial.scout import ANNOTATE, ORIGINAL_SECONDS, Budget, Scout

Compiler = Callable[[Program], Awaitable[Binary | None]]

_FLOATS = frozenset({Element.F16, Element.BF16, Element.F32})
_SENTINEL = re.compile(r"(?:[=!]=|\b[A-Za-z]\w* =|#define \w+) *\(?(?P<number>-\d+)\b(?!\.)|(?:<|>=) *0\b(?!\.)")
_KINDS: tuple[Contents, ...] = tuple(kind for kind in Contents if kind not in (Contents.POISON, Contents.PADDED))


@dataclass
class Study:
    scout: Scout
    contents: Contents = Contents.SIGNED
    outputs: frozenset[str] = frozenset()
    unread: frozenset[str] = frozenset()
    truth: str = ""
    """What outputs are compared with, for the report."""
    cases: list[Case] = field(default_factory=list)
    """The first two are at an awkward and at a round shape."""
    huge: list[Launch] = field(default_factory=list)
    excluded: set[str] = field(default_factory=set)
    """Cases at which the original itself fails."""
    screened: dict[str, Timing] = field(default_factory=dict)

    def case(self, launch: Launch, contents: Contents | None = None, **fields: object) -> Case:
        poison = dict.fromkeys(sorted(self.unread), Contents.POISON)
        case = Case(launch=launch, contents=contents or self.contents, seed=1, overrides=poison, outputs=self.outputs)
        return case.model_copy(update=fields)

    def drop_truth(self) -> None:
        build = self.scout.build
        self.scout.original = Original(build.runnable, Standard(tolerance=build.plan.tolerance))
        self.truth = "the original's scale, type and own variation, since it does not work in double precision"


async def make_study(scout: Scout, kernel: Kernel, compiler: Compiler) -> Study:
    budget = scout.small_budget
    awkward, even = [await scout.approach(shape, budget) for shape in (scout.space.awkward(), scout.space.round())]
    plan = scout.build.plan
    if plan.shapes and (plan.origin == "capture" or plan.setup):
        # Its inputs may exist at no other shape.
        own = bind(scout.build, plan.shapes[0].shape)
        awkward, even = awkward or even or own, even or awkward or own
    if awkward is None or even is None:
        raise InputError(f"kopt found no small shape at which `{scout.build.instance}` itself runs. {ANNOTATE}")
    study = Study(scout)
    case, observation = await scout.working_case(even, timed=False)
    study.contents, study.outputs = case.contents, observation.written
    await _choose_truth(study, kernel, compiler, [study.case(awkward), study.case(even)])
    await _find_unread(study, even)
    await expect(study, study.case(even))
    if not await scout.rig.call(ORIGINAL_SECONDS, Workbench.rejects_blanks):
        raise InputError(
            f"At {format_shape(even.shape)}, the output of `{scout.build.instance}` cannot be told from zeros or from "
            f"doing nothing, so no comparison with it can be trusted. {ANNOTATE} Check any `tolerance` too."
        )
    study.cases = [case async for case in _cases(study, awkward, even)]
    study.huge = list(huge_launches(scout.space))
    return study


async def expect(study: Study, case: Case) -> bool:
    await study.scout.observe(case)
    return await study.scout.rig.call(ORIGINAL_SECONDS, Workbench.run_truth)


def _reference(location: str, kernel: Kernel) -> Reference:
    path, _, function = location.rpartition(":")
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"The reference {path} cannot be read: {error}. Fix the `reference` annotation.") from error
    return Reference(path=path, text=text, function=function, parameters=tuple(p.name for p in kernel.parameters))


async def _choose_truth(study: Study, kernel: Kernel, compiler: Compiler, cases: list[Case]) -> None:
    scout, build = study.scout, study.scout.build
    plain = Standard(tolerance=build.plan.tolerance)

    async def agrees(standard: Standard, promoted: Binary | None = None) -> bool:
        scout.original = Original(build.runnable, standard, promoted)
        try:
            return all([await expect(study, case) for case in cases])
        except KernelFaultError:
            return False

    launch = cases[0].launch
    if build.plan.reference:
        reference = _reference(build.plan.reference, kernel)
        if not await agrees(plain.model_copy(update={"widened": _FLOATS, "reference": reference})):
            where = await first_difference(scout, cases) or ""
            raise InputError(f"`{kernel.name}` disagrees with {build.plan.reference}. {where} Fix one of them first.")
        study.truth = f"the reference {reference.function}"
        return
    has_floats = any(buffer.element.is_float for buffer in launch.buffers if buffer.name in study.outputs)
    # Promotion would move a struct's fields.
    if has_floats and not any(isinstance(argument, Struct) for argument in launch.arguments):
        for program, widened in promotions(build.program):
            try:
                promoted = await compiler(program)
            except UnavailableError:
                continue
            if promoted and await agrees(plain.model_copy(update={"widened": widened}), promoted):
                study.truth = "the original built in double precision"
                return
    study.drop_truth()
    if not has_floats:
        study.truth = "the original, exactly"


async def _find_unread(study: Study, launch: Launch) -> None:
    for buffer in launch.buffers:
        if buffer.name in study.outputs and buffer.values is None:
            await expect(study, study.case(launch))
            try:
                if await study.scout.rig.call(ORIGINAL_SECONDS, Workbench.ignores_contents, buffer.name):
                    study.unread |= {buffer.name}
            except KernelFaultError:
                continue


async def _launches(scout: Scout, shapes: Iterable[Shape], budget: Budget) -> list[Launch]:
    found = [await scout.approach(shape, budget) for shape in shapes]
    return list({format_shape(launch.shape): launch for launch in found if launch}.values())


async def _cases(study: Study, awkward: Launch, even: Launch) -> AsyncIterator[Case]:
    """Cheap cases that catch the most come first."""
    scout, on_gpu = study.scout, study.scout.rig.greeting.facts.is_gpu
    small, long = scout.small_budget, scout.long_budget
    yield study.case(awkward)
    yield study.case(even)
    for index, launch in enumerate(await _launches(scout, scout.space.small(), small)):
        yield study.case(launch, Contents.POSITIVE if index % 2 else None, guard="start" if index % 3 == 2 else "end")
    for launch in (awkward,) if awkward == even else (awkward, even):
        for case in (*_content_cases(study, launch), *_scalar_cases(study, launch)):
            yield case
    for case in (*_padding_cases(study, awkward), *_alignment_cases(study, awkward, even)):
        yield case
    for launch in await _launches(scout, scout.space.long(), long):
        yield study.case(launch)
        if on_gpu or len(launch.shape) == 1:
            yield study.case(launch, Contents.CONSTANT)
    if on_gpu:
        for launch in await _launches(scout, scout.space.long_and_round(), long):
            yield study.case(launch, Contents.POSITIVE)


def _content_cases(study: Study, launch: Launch) -> Iterable[Case]:
    has_mask = any(not buffer.element.is_float for buffer in launch.buffers if buffer.name not in study.unread)
    for kind in _KINDS:
        if kind is not Contents.EMPTY_MASK or has_mask:
            yield study.case(launch, kind, guard="start" if kind is study.contents else "end")
    # One buffer at a time too: where all are extreme, one term can drown the others.
    inputs = [each.name for each in launch.buffers if each.name not in study.unread and not is_given(each, False)]
    kinds = random.Random(launch.size)
    for name in inputs if len(inputs) > 1 else ():
        case = study.case(launch)
        for kind in kinds.sample((Contents.HUGE, Contents.TINY, Contents.SHIFTED_UP, Contents.SPARSE), 2):
            yield case.model_copy(update={"overrides": case.overrides | {name: kind}})


def _scalar_cases(study: Study, launch: Launch) -> Iterable[Case]:
    build = study.scout.build
    for scalar in build.plan.scalars:
        for value in (0.0, 1.0) if scalar.element is Element.BOOL else (0.0, 1.0, -1.3, 0.013, 37.1):
            try:
                yield study.case(bind(build, launch.shape, {scalar.name: value}), scalars={scalar.name: value})
            except InputError:
                continue


def _padding_cases(study: Study, launch: Launch) -> Iterable[Case]:
    """Inferred indices are all valid, yet a kernel that tests for a negative number may be skipping padding."""
    build = study.scout.build
    sentinels = {int(match["number"] or -1) for match in _SENTINEL.finditer(build.program.text.replace("- ", "-"))}
    for buffer in launch.buffers if build.plan.origin == "inferred" else ():
        for sentinel in sorted(sentinels) if buffer.values and buffer.element.startswith("i") else ():
            padded = buffer.model_copy(update={"values": (sentinel, buffer.values and buffer.values[1])})
            buffers = tuple(padded if other is buffer else other for other in launch.buffers)
            case = study.case(launch.model_copy(update={"buffers": buffers}), guard="start")
            yield case.model_copy(update={"overrides": case.overrides | {buffer.name: Contents.PADDED}})


def _alignment_cases(study: Study, awkward: Launch, even: Launch) -> Iterable[Case]:
    names = [buffer.name for buffer in even.buffers if not buffer.symbol]
    yield study.case(awkward, guard="exact end")
    yield study.case(even, misaligned=frozenset(names))
    for name in names if len(names) > 1 else ():
        yield study.case(even, misaligned=frozenset({name}))
