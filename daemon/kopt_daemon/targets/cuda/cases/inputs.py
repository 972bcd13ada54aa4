"""Cases that vary what the arguments hold: distributions, scalars, flags, null pointers and unread memory."""

import itertools
import math
import random
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import TypeAlias

from kopt_daemon.core.build import Build
from kopt_daemon.core.element import Element
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.launch import Allocation, Launch
from kopt_daemon.devices.backend import KernelFaultError
from kopt_daemon.devices.buffer_contents import Contents, OverlayPattern, Required, overlay
from kopt_daemon.ptx.footprint import trace_footprint
from kopt_daemon.source.slices import special_values
from kopt_daemon.targets.cuda.cases.context import CaseContext, Cases, agree, with_buffer, with_pointer
from kopt_daemon.targets.cuda.runner.messages import Case
from kopt_daemon.targets.cuda.runner.server import WHOLE_BYTES, RunnerServer
from kopt_daemon.workload.binding import bind

Setting: TypeAlias = tuple[str, float]
"""A scalar or a flag, and its value."""

_SPECIAL = (Contents.POISON, Contents.PADDED, Contents.NONFINITE, Contents.EMPTY_MASK)
_RANGE_ENDS = (Contents.OVERFLOWING, Contents.NEAR_LIMIT, Contents.VAST, Contents.MINUTE, Contents.FULL_RANGE)
"""Like `_SPECIAL`, these suit only some kernels. Every other kind is tried on all."""
_EXTREMES = (Contents.HUGE, Contents.TINY, Contents.SHIFTED_UP, Contents.SPARSE)
_FAR_INDEX = 1_000_003
_WIDE_SEEDS = {0x3C6EF372, 0x3C6EF372FE94F82B}
_SIGNED_NAME = re.compile(r"shift|offset|delta|diag|^d[xyz]$", re.IGNORECASE)
_GROUPS, _FEWEST_GROUPS = 256, 16
_SCAN_SECONDS, _TINY_BYTES = 0.5, 256 << 10


async def buffer_contents(context: CaseContext) -> Cases:
    awkward, even = context.awkward.launch, context.even.launch
    # A reference function is not written for inputs that only the kernel's text hints at.
    hinted = () if context.build.plan.reference else (_null_pointers, _padding)
    for launch, make in itertools.product(
        (awkward,) if awkward == even else (awkward, even), (_distributions, *hinted)
    ):
        for case in make(context, launch):
            yield case


def _distributions(context: CaseContext, launch: Launch) -> Iterator[Case]:
    inputs = [buffer for buffer in launch.buffers if buffer.name not in context.unread]
    kinds: list[Contents] = [kind for kind in Contents if kind not in (*_SPECIAL, *_RANGE_ENDS)]
    kinds += [Contents.EMPTY_MASK] if any(not buffer.element.is_float for buffer in inputs) else []
    for kind in kinds:
        yield context.case(launch, kind, guard="start" if kind is context.contents else "end")
    if special_values.tests_for_nonfinite(code := context.build.program.text):
        required = Required.ALL if special_values.tests_for_nan(code) else Required.NUMBERS
        yield context.case(launch, Contents.NONFINITE, required=required)
    # One buffer at a time too: where all are extreme, one term can drown the others.
    drawn, choice = [buffer.name for buffer in inputs if not buffer.given], random.Random(launch.size)
    for name in drawn if len(drawn) > 1 else ():
        yield from (context.case(launch, but={name: kind}) for kind in choice.sample(_EXTREMES, 2))


async def scalars_and_flags(context: CaseContext) -> Cases:
    """Each scalar and flag at other values, with poison in whatever the original does not read at that value."""
    awkward, even = context.awkward.launch, context.even.launch
    unread: dict[Setting, frozenset[str]] = {}
    for launch in (even,) if awkward == even else (even, awkward):
        modes = () if context.build.plan.reference else _modes(context, launch)
        for setting, case in (*_scalars(context, launch), *modes):
            if setting not in unread:
                unread[setting] = await _unread_at(context, setting, case)
            yield case.changed(overrides=dict.fromkeys(sorted(unread[setting]), Contents.POISON))


def _scalars(context: CaseContext, launch: Launch) -> Iterator[tuple[Setting, Case]]:
    build = context.build
    for scalar in build.plan.scalars:
        for value in (0.0, 1.0) if scalar.element is Element.BOOL else (0.0, 1.0, -1.3, 0.013, 37.1):
            if value == 0 and scalar.element.is_float and special_values.divides_by(build.program.text, scalar.name):
                continue
            try:
                varied = bind(build, launch.shape, {scalar.name: value})
            except InputError:
                continue
            # Coarse inputs often equal a round threshold exactly.
            for kind in (None, Contents.COARSE) if value in (0, 1) else (None,):
                yield (scalar.name, value), context.case(varied, kind, scalars={scalar.name: value})


def _modes(context: CaseContext, launch: Launch) -> Iterator[tuple[Setting, Case]]:
    """An integer that is no size may be a flag, a mode or an offset; and a radius or a padding may be 0."""
    space = context.space
    for name in launch.shape:
        values = set() if special_values.divides_by(context.build.program.text, name) else {0}
        if name not in space.sizes:
            values |= {1, 2, *special_values.compared_values(context.build.program.text, name)}
            values |= {-1, -7} if _SIGNED_NAME.search(name) else set()
            values |= _WIDE_SEEDS if "seed" in name.lower() else set()
        for value in sorted(values):
            if varied := space.launch(launch.shape | {name: value}):
                for kind in (None, Contents.HUGE, Contents.COARSE):
                    yield (name, value), context.case(varied, kind)


def _null_pointers(context: CaseContext, launch: Launch) -> Iterator[Case]:
    for name in (buffer.name for buffer in launch.buffers):
        if special_values.tests_pointer(context.build.program.text, name):
            yield context.case(with_pointer(launch, name, None), scalars={name: 0})


def _padding(context: CaseContext, launch: Launch) -> Iterator[Case]:
    """Inferred indices are all valid, yet a kernel may skip those that are not."""
    code = context.build.program.text
    for buffer in launch.buffers if context.build.plan.origin == "inferred" else ():
        if buffer.values is None or buffer.offsets or buffer.element.is_float or buffer.element.size < 4:
            continue
        high = buffer.values[1]
        negative = special_values.negative_sentinels(code) if buffer.element.startswith("i") else []
        for sentinel in (*negative, high + _FAR_INDEX):
            if not _strays(context.build, with_buffer(launch, buffer, values=(sentinel, sentinel + 1))):
                edited, but = with_buffer(launch, buffer, values=(sentinel, high)), {buffer.name: Contents.PADDED}
                yield context.case(edited, but=but, guard="start", scalars={"padding": sentinel})


def _strays(build: Build, launch: Launch) -> bool:
    """A stray access so far out may land in another buffer, where no guard notices it."""
    uses = trace_footprint(build.binary, launch).buffers
    return any(use.low < 0 or use.high > each.size for each in launch.buffers if (use := uses.get(each.name)))


async def _unread_at(context: CaseContext, setting: Setting, case: Case) -> frozenset[str]:
    """The buffers that can be poison at this setting, as `y` can under `beta = 0`."""
    (scalar, value), plan = setting, context.build.plan
    if value and any(each.name == scalar and each.element.is_float and each.default for each in plan.scalars):
        return context.unread
    # A reference multiplies by 0 what the kernel skips.
    others = [each.name for each in context.floats] if value in (0, 1) and not plan.reference else []
    unread: frozenset[str] = frozenset()
    with suppress(KernelFaultError):
        usual = await context.results(plain := case.changed(overrides={}))
        for name in (*sorted(context.unread), *others):
            poisoned = plain.with_contents((*unread, name), Contents.POISON)
            huge = poisoned.with_contents([name], Contents.HUGE)  # What drops a NaN has still read it.
            if agree(await context.results(poisoned), usual) and agree(await context.results(huge), usual):
                unread |= {name}
    return unread


async def unread_elements(context: CaseContext) -> Cases:
    """NaN where the original never reads, which a caller need not initialize: padding, masked-out elements and those
    past a length. Masks and lengths follow the seed, which therefore stays."""
    search = context.shape_search
    if context.floats and (launch := await search.approach(context.space.tiny(), search.small_budget)):
        with suppress(KernelFaultError):
            if case := await _with_nan_where_unread(context, context.awkward.changed(launch=launch)):
                yield case


async def _with_nan_where_unread(context: CaseContext, case: Case) -> Case | None:
    if any(each.size > WHOLE_BYTES for each in case.launch.buffers if each.name in case.outputs):
        return None
    seconds = (await context.shape_search.observe(case)).seconds
    # On a shared GPU, a tiny launch's time is mostly the wait for its turn.
    is_tiny = context.on_gpu and case.launch.size <= _TINY_BYTES
    is_quick = is_tiny or seconds * _GROUPS < _SCAN_SECONDS
    groups = _GROUPS if is_quick else max(int(_SCAN_SECONDS / seconds), _FEWEST_GROUPS)
    ready, names = await context.ready(case), {each.name for each in context.floats} - case.outputs
    overlays = {}
    for buffer in (each for each in ready.launch.buffers if each.name in names):
        length, deadline = -(-buffer.count // groups), context.deadline + 40 * groups * seconds
        listed = await context.runner.call(deadline, RunnerServer.unread_groups, ready, buffer.name, length)
        if listed and await _all_unread(context, case, buffer, length, listed):
            nans = overlay(OverlayPattern.LISTED, buffer.element, math.nan, length=length, listed=listed)
            overlays[buffer.name] = nans
    return case.changed(overlays=overlays, keeps_seed=True) if overlays else None


async def _all_unread(
    context: CaseContext, case: Case, buffer: Allocation, length: int, listed: tuple[int, ...]
) -> bool:
    """A centre that is nobody's nearest is read all the same, which shows once it moves among the points."""
    usual = await context.results(case)
    for value in (math.nan, 0.0, 1.0):
        covered = case.with_overlay([buffer], OverlayPattern.LISTED, value, length=length, listed=listed)
        if not agree(await context.results(covered), usual):
            return False
    return True
