"""The knobs that apply to one kernel, and the file that each setting of them gives."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from kopt_daemon.core.build import CompiledKernel
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.lexicon import without_comments
from kopt_daemon.core.outcome import Outcome
from kopt_daemon.core.plan import Tunable
from kopt_daemon.core.shape import Shape
from kopt_daemon.core.source import Kernel, Project, Source
from kopt_daemon.diagnosis.ledger import block_fits
from kopt_daemon.search.tuner import constants
from kopt_daemon.search.tuner.aliasing import has_own_buffers
from kopt_daemon.search.tuner.as_written import WrittenFunctions
from kopt_daemon.search.tuner.assemble import assemble, fit_grid
from kopt_daemon.search.tuner.draft import KernelDraft
from kopt_daemon.search.tuner.launches import TunableLaunches, read_launches
from kopt_daemon.search.tuner.normal_form import NormalForm
from kopt_daemon.search.tuner.privatize import stated_bins
from kopt_daemon.search.tuner.transformations import PARTITION, TRANSFORMATIONS, Transformation
from kopt_daemon.source.declarations.kernels import counterpart
from kopt_daemon.source.declarations.symbols import symbols_of
from kopt_daemon.source.preprocessing.unit import recent_unit
from kopt_daemon.source.text.brackets import template_arguments
from kopt_daemon.workload.binding import geometry_of

_FEW_BLOCKS, _MANY_BLOCKS = 0.75, 64
"""For each multiprocessor."""
_SMALL_BLOCK = 128

Config = Mapping[str, str]
"""The knobs that are turned; the rest stay as written."""


@dataclass(frozen=True)
class Knob:
    """A transformation or a constant, with those of its choices that suit this kernel."""

    name: str
    values: tuple[str, ...]
    stage: int
    label: str
    transformation: Transformation | None = None
    """None for a constant of the user's own."""
    removes: tuple[str, ...] = ()
    """The codes of the findings that it may remove."""
    unlikely: tuple[str, ...] = ()
    """The values that leave multiprocessors idle, or add small blocks to a grid that has plenty."""

    @property
    def likely(self) -> tuple[str, ...]:
        return tuple(value for value in self.values if value not in self.unlikely)

    @property
    def is_written(self) -> bool:
        """Whether it edits the author's text, ahead of the normal form."""
        return self.transformation is None or self.transformation.as_written


@dataclass(frozen=True)
class Variant:
    source: Source
    config: dict[str, str]
    """Only the knobs that had an effect."""
    method: str


@dataclass(frozen=True)
class TuningStart:
    """A kernel and its launches before any transformation."""

    form: NormalForm
    draft: KernelDraft
    launches: TunableLaunches | None


class Space:
    def __init__(
        self,
        base: CompiledKernel,
        shape: Shape,
        build: Callable[[Source], Awaitable[CompiledKernel | Outcome]],
        declared: Sequence[Tunable] = (),
    ) -> None:
        self._build = build
        self._base = base
        self._shape = shape
        self._starts = {base.source: tuning_start(base, self._shape)}
        self._blocks = 0
        with suppress(InputError):
            self._blocks = math.prod(geometry_of(base.builds[0], shape).grid)
        start = self._starts[base.source]
        self._written = WrittenFunctions(base, start.draft, start.form.all_helpers)
        self.knobs = (*self._constant_knobs(declared, constants.device_code(base)), *self._transformation_knobs())

    async def render(self, config: Config) -> Variant | None:
        """None if the constants do not compile, the launch cannot be rewritten, or the block is too large."""
        turned = [knob for knob in self.knobs if knob.name in config]
        values = {knob.name: config[knob.name] for knob in turned if knob.transformation is None}
        base = self._base
        edited, applied = await asyncio.to_thread(self._edited, turned, values, config)
        if edited != base.source:
            # A constant may feed the launch, so the transformations need the layout that it gives.
            built = await self._build(edited)
            if not isinstance(built, CompiledKernel):
                return None
            base = built
        turned = [knob for knob in turned if not knob.is_written or knob.name in applied]
        return await asyncio.to_thread(self._transform, base, turned, config)

    def _edited(self, turned: list[Knob], values: dict[str, str], config: Config) -> tuple[Source, set[str]]:
        """The file after the knobs that need no normal form, and those of them that had an effect."""
        steps = [(knob.transformation, config[knob.name]) for knob in turned if knob.transformation and knob.is_written]
        source, applied = self._written.rewritten(steps)
        if values and (kernel := counterpart(self._base.kernel, source)):
            return constants.set_constants(source, kernel, values), applied | values.keys()
        return source, applied

    def _transform(self, base: CompiledKernel, turned: list[Knob], config: Config) -> Variant | None:
        if base.source not in self._starts:
            self._starts[base.source] = tuning_start(base, self._shape)
        start = self._starts[base.source]
        draft = start.draft
        applied = []
        for knob in turned:
            step = None if knob.is_written else knob.transformation
            if rewritten := step(draft, config[knob.name]) if step else draft:
                draft = rewritten
                applied.append(knob)
        if draft.layout and not block_fits(base.card, draft.layout.threads, 0):
            return None
        if (fitted := self._fit(draft, start.draft)) is None:
            return None
        draft, slices = fitted
        source = assemble(base, replace(draft, kernel=start.form.restore(draft.kernel)), start.launches, slices)
        method = ", ".join(knob.label.format(config[knob.name]) for knob in applied)
        return Variant(source, {knob.name: config[knob.name] for knob in applied}, method) if source else None

    def _constant_knobs(self, declared: Sequence[Tunable], code: str) -> list[Knob]:
        source, kernel = self._base.source, self._base.kernel
        found = constants.discover_constants(source, kernel, code)
        knobs = []
        for name, tunable in {tunable.name: tunable for tunable in (*found, *declared)}.items():
            current = constants.current_value(source, kernel, name)
            values = tuple(value for value in tunable.values if value != current)
            if current is not None and values:
                knobs.append(Knob(name, values, PARTITION, f"{name} = {{}}", removes=("low-occupancy", "small-grid")))
        return knobs

    def _fit(self, draft: KernelDraft, start: KernelDraft) -> tuple[KernelDraft, int] | None:
        """A constant may have changed the tile too, so the measure is the layout that the search began with."""
        original = self._starts[self._base.source].draft.layout
        return fit_grid(draft, start, original or start.layout) if draft.layout and start.layout else (draft, 1)

    def _transformation_knobs(self) -> list[Knob]:
        knobs = []
        for each in TRANSFORMATIONS:
            if drafts := {choice: draft for choice in each.choices if (draft := self._tried(each, choice))}:
                unlikely = tuple(choice for choice, draft in drafts.items() if self._misfits_card(draft))
                knobs.append(Knob(each.name, tuple(drafts), each.stage, each.label, each, each.removes, unlikely))
        return knobs

    def _tried(self, transformation: Transformation, choice: str) -> KernelDraft | None:
        """None unless it has an effect on the kernel, at least after one of its partners."""
        start = self._starts[self._base.source].draft
        if transformation.as_written:
            return start if self._written.rewritten([(transformation, choice)])[1] else None
        for partner in ({}, *transformation.partners):
            draft = start
            for each in (each for each in TRANSFORMATIONS if each.name in partner):
                draft = each(draft, partner[each.name]) or draft
            result = transformation(draft, choice) if not partner or draft is not start else None
            if result and self._fit(result, start):
                return result
        return None

    def _misfits_card(self, draft: KernelDraft) -> bool:
        old, new = self._starts[self._base.source].draft.layout, draft.layout
        if old is None or new is None or not self._blocks:
            return False
        pairs = [(old.axes[axis.origin], axis) for axis in new.axes]
        growth = math.prod(before.span * after.blocks / (after.span * before.blocks) for before, after in pairs)
        each = self._blocks * growth / max(self._base.card.multiprocessors, 1)
        if growth < 1:
            return each < _FEW_BLOCKS
        return growth > 1 and each > _MANY_BLOCKS and new.threads < _SMALL_BLOCK


def normal_form_of(source: Source, kernel: Kernel, project: Project) -> NormalForm:
    symbols = symbols_of(recent_unit(source, project))
    own = symbols.definition(kernel)
    used = sorted(symbols.needs(own) - set(own), key=lambda piece: (piece.file.path, piece.start))
    helpers = without_comments("\n".join(piece.device_text for piece in used)).replace("\r\n", "\n")
    return NormalForm(source.text[kernel.span.start : kernel.span.end].replace("\r\n", "\n"), helpers)


def tuning_start(prepared: CompiledKernel, shape: Shape) -> TuningStart:
    form = normal_form_of(prepared.source, prepared.kernel, prepared.project)
    launches = read_launches(prepared, shape, form.kernel)
    # Of a template's instances, the one with the largest items decides how many fit an access.
    sizes = dict(sorted((b.name, b.element.size * b.lanes) for each in prepared.builds for b in each.plan.buffers))
    names = {each.name: each.name for each in prepared.kernel.parameters} | form.fields
    in_order = {normal: sizes[name] for name, normal in names.items() if name in sizes}
    layout = launches.layout if launches else None
    block: tuple[int, ...] = ()
    with suppress(InputError):
        block = geometry_of(prepared.builds[0], shape).block
    draft = KernelDraft(form.kernel, layout, prepared.source.text, stated_bins(prepared), in_order, form.helpers, block)
    draft = replace(draft, instances=_instances(prepared), has_own_buffers=has_own_buffers(prepared))
    return TuningStart(form, draft, launches)


def _instances(prepared: CompiledKernel) -> dict[str, frozenset[str]]:
    arguments = [template_arguments(each.instance) for each in prepared.builds]
    return {
        parameter.name: frozenset(each[index] for each in arguments)
        for index, parameter in enumerate(prepared.kernel.template_parameters)
        if all(index < len(each) for each in arguments)
    }
