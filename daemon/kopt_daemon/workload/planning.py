"""Compiles an instance of a kernel with one route to its launch and plans it, or says why kopt cannot."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from kopt_daemon.core.base import digest
from kopt_daemon.core.build import Binary, Build, CompileFailure, Program
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.expression import names_in, substitute
from kopt_daemon.core.plan import Launcher, LaunchPlan, PlanNote, Scalar, Slot, StructSlots, dimension_aliases
from kopt_daemon.core.shape import WeightedShape
from kopt_daemon.core.source import Kernel, Project, Source
from kopt_daemon.ptx.entry import evaluate_entry
from kopt_daemon.ptx.variables import written_variables
from kopt_daemon.source.annotations.checks import (
    AnnotationError,
    blaming,
    check_names,
    check_targets,
    with_constants,
    with_meanings,
)
from kopt_daemon.source.annotations.parser import Annotations
from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.signature import Field, Signature, filled_symbols, read_signature
from kopt_daemon.source.declarations.symbols import declarations_of
from kopt_daemon.source.launches.draft import PlanDraft
from kopt_daemon.source.launches.inputs import CaptureHints, guessed_launch
from kopt_daemon.source.launches.launcher import LAUNCH_ENTRY, TYPES_ENTRY, launcher_support
from kopt_daemon.source.launches.routes import Route, UnplannedError, kernel_scope, parameter_names
from kopt_daemon.source.launches.sites import LaunchSite
from kopt_daemon.source.preprocessing.unit import Unit, recent_unit, unit_in_context
from kopt_daemon.source.slices.slicing import code_fingerprint, slice_program
from kopt_daemon.source.text.tokens import identifiers
from kopt_daemon.toolchain.nvrtc import compile_program
from kopt_daemon.workload.binding import GEOMETRY_NAMES, BlockSizeError, bind_plan
from kopt_daemon.workload.buffers import (
    declare_buffers,
    probe_shapes,
    with_extents,
    with_setup,
    with_setup_shape,
)
from kopt_daemon.workload.called_launches import CalledLaunch
from kopt_daemon.workload.capture.demangle import demangle
from kopt_daemon.workload.dimensions import given_shapes
from kopt_daemon.workload.extents.inference import Effort
from kopt_daemon.workload.launch_attributes import unseen_attributes
from kopt_daemon.workload.occupancy_answers import answer_occupancy
from kopt_daemon.workload.routes import routes_to
from kopt_daemon.workload.untyped import with_elements


class KernelError(Exception):
    """The kernel itself does not compile."""

    def __init__(self, failure: CompileFailure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class UnsupportedError(UnplannedError):
    """What keeps the kernel from running is beyond any annotation."""


class LauncherError(Exception):
    """The kernel compiles, but what kopt added to it does not."""


@dataclass(frozen=True)
class KernelCompiler:
    source: Source
    kernel: Kernel
    project: Project
    card: DeviceFacts
    is_timed: bool = False
    effort: Effort = dataclasses.field(default_factory=Effort, compare=False)
    symbols: dict[str, str] = dataclasses.field(default_factory=dict, compare=False)
    """The linker's name for each spelling of an instance that has been compiled."""
    _routes: dict[object, list[Route]] = dataclasses.field(default_factory=dict, compare=False, init=False)
    _instances: dict[object, dict[str, list[int]]] = dataclasses.field(default_factory=dict, compare=False, init=False)

    @property
    def unit(self) -> Unit:
        return recent_unit(self.source, self.project)

    def signature(self, names: Sequence[str]) -> Signature:
        """`names` are the instance, then the variables that it shares with other code."""
        whole = unit_in_context(self.source, self.project) if self.source.others else self.unit
        return read_signature(whole, self.kernel, names[0], names[1:])

    def slice(self, names: Sequence[str], appendix: str = "") -> Program:
        if (key := (tuple(names), appendix)) not in self._slices:
            self._slices[key] = slice_program(self.source, self.kernel, self.project, names, appendix)
        return self._slices[key]

    @cached_property
    def _slices(self) -> dict[tuple[tuple[str, ...], str], Program]:
        return {}

    def routes(self, annotations: Annotations) -> list[Route]:
        if (key := _routes_key(annotations)) not in self._routes:
            self._routes[key] = routes_to(self.source, self.kernel, annotations, self.card)
        return self._routes[key]

    def routes_by_instance(self, annotations: Annotations) -> dict[str, list[int]]:
        """The indices of those that can be followed, by their spelling of the instance."""
        if (key := _routes_key(annotations)) not in self._instances:
            found: dict[str, list[int]] = {}
            for index, route in enumerate(self.routes(annotations)):
                with suppress(UnplannedError):
                    found.setdefault(route.launched(annotations, self.card), []).append(index)
            self._instances[key] = found
        return self._instances[key]

    def compile(self, names: Sequence[str], *entries: str) -> Binary:
        program = self.slice(names, "\n".join(entries))
        if entries:
            program = program.model_copy(update={"text": launcher_support() + program.text})
        result = compile_program(program, self.card.arch)
        if isinstance(result, Binary):
            self.symbols[names[0]] = result.entry
            return result
        if not entries:
            raise KernelError(result)
        self.compile(names[:1])
        raise LauncherError(result.text)

    def unnamed_outputs(self, binary: Binary) -> list[str]:
        """The project's variables that the binary can write, other than its names and functions' static ones."""
        symbols = sorted(written_variables(binary.ptx) - set(binary.symbols.values()))
        return [
            each.instance
            for each in (demangle(symbol) for symbol in symbols if not symbol.startswith("_ZZ"))
            if any(declarations_of(self.unit, each.name.rpartition("::")[2], DeclarationKind.VARIABLE))
        ]

    def build(
        self, names: Sequence[str], entry: str, binary: Binary, plan: LaunchPlan, launcher: Launcher | None = None
    ) -> Build:
        """The build's program leaves the entries out: the CPU device, the truth and the model want the kernel alone."""
        program = self.slice(names)
        incidental = {"ptx", "code", "call", "route", "twins"}
        left_out: dict[str, Any] = {"launcher": incidental, "caveats": True, "others": True, "fixed_geometry": True}
        left_out["shapes"] = {"__all__": {"may_shrink"}}
        # Without defaults, a field that a later release adds leaves stored fingerprints valid.
        stated = plan.model_dump_json(exclude=left_out, exclude_defaults=True)
        with_launch = self.slice(names, entry)
        call = (own := launcher or plan.launcher) and own.call
        called = (call.text, str(call.cut)) if call else ()
        fingerprint = digest(code_fingerprint(with_launch.text), *names, *program.flags, stated, *called)
        return Build(program=program, binary=binary, plan=plan, fingerprint=fingerprint, launcher=launcher)


def _routes_key(annotations: Annotations) -> object:
    return bool(annotations.launch), tuple(each.text for each in annotations.instances)


def stored_types(ptx: str) -> list[int]:
    return evaluate_entry(ptx, TYPES_ENTRY, ())


class Compiled(NamedTuple):
    binary: Binary
    launcher: Launcher


class Planner:
    """Making one reads the launch; `compile` compiles it, and `plan` traces the kernel."""

    def __init__(
        self, target: KernelCompiler, route: Route, annotations: Annotations, hints: CaptureHints | None = None
    ) -> None:
        self._target, kernel = target, target.kernel
        self._site, self.iteration, self._guess = route.site, route.iteration, route.guess
        self._turn = route.iteration if route.is_captured else 0
        self._twins: dict[LaunchSite | None, Launcher] = {}
        unit = target.unit
        launch = route.follow(annotations, target.card)
        answer_occupancy(launch.scope.values, lambda: target.compile([launch.instance]), target.card)
        self._attributes = route.attributes
        sliced = target.slice([launch.instance]).text
        self._names = [launch.instance, *filled_symbols(unit, sliced, annotations.arguments)]
        self._declared = target.signature(self._names)
        # A recorded struct is bytes, in which only the compiler can place the fields.
        has_bytes = isinstance(launch, CalledLaunch) and any(a.sort == "struct" for a in self._declared.parameters)
        self._signature = self._declared if self._declared.is_sorted and not has_bytes else self._compiled_signature()
        scope = kernel_scope(unit, kernel, launch.instance, target.card)
        self._annotations = with_constants(annotations, scope, self._signature)
        check_targets(self._annotations, self._signature)
        refuse_handles(self._signature)
        compiled_in = identifiers(sliced) - set(parameter_names(kernel))
        self.draft = PlanDraft(launch, self._signature, self._annotations, compiled_in, hints)

    @property
    def instance(self) -> str:
        return self._names[0]

    @property
    def identity(self) -> str:
        """Equal for two routes that would be verified alike."""
        draft = self.draft
        launch = (draft.entry()[1], draft.launch.behaviour(draft.outputs), self._attributes)
        return repr((self._names, launch, draft.values, draft.assumptions, draft.fills))

    def stand_for(self, alike: "Planner", route: int) -> None:
        """Notes a route of the same identity, which is then verified through this one."""
        if alike._site != self._site:
            self._twins.setdefault(alike._site, alike._launcher(route))

    def build(self, compiled: Compiled, plan: LaunchPlan) -> Build:
        return self._target.build(self._names, compiled.launcher.code, compiled.binary, plan)

    def compile(self, route: int) -> Compiled:
        draft = self.draft
        entry = draft.entry()[1]
        try:
            binary = self._target.compile(self._names, self._declared.probe(), entry)
            if outputs := self._target.unnamed_outputs(binary):
                self._names += outputs
                symbols = self._target.signature(self._names).symbols
                self._declared, self._signature = (
                    replace(a, symbols=symbols) for a in (self._declared, self._signature)
                )
                binary = self._target.compile(self._names, self._declared.probe(), entry)
        except LauncherError as error:
            if given := self._annotations.launch:
                message = f"The launch does not compile: {error}. Use the kernel's integers and names from `shapes`."
                raise AnnotationError(given.place, message) from None
            raise UnplannedError(
                f"kopt cannot evaluate the launch at {draft.launch.place} ({error}).",
                guessed_launch(draft.inputs.dimensions),
                fix="Give the geometry with `// kopt: launch`.",
            ) from None
        attributes = (
            self._attributes if self._site else unseen_attributes(self._target.source, self._target.kernel, binary)
        )
        compiled = {"ptx": binary.ptx, "code": entry, "twins": tuple(self._twins.values()), "attributes": attributes}
        call = draft.launch.call(draft.outputs, self._declared.resolved(stored_types(binary.ptx)), binary)
        return Compiled(binary, self._launcher(route).model_copy(update=compiled | {"call": call}))

    def _launcher(self, route: int) -> Launcher:
        draft = self.draft
        inputs = tuple((each.key, draft.inputs.variables[each]) for each in draft.entry()[0])
        pins = tuple(draft.inputs.pins.items())
        launcher = Launcher(ptx="", entry=LAUNCH_ENTRY, inputs=inputs, outputs=tuple(draft.outputs), pins=pins)
        update = {"route": route, "turn": self._turn, "block_sizes": draft.inputs.open_block_sizes()}
        return launcher.model_copy(update=update)

    def _compiled_signature(self) -> Signature:
        try:
            binary = self._target.compile(self._names, self._declared.probe())
            return self._declared.resolved(stored_types(binary.ptx))
        except LauncherError as error:
            raise UnplannedError(f"kopt cannot read the types of `{self.instance}`'s parameters ({error}).") from None

    def plan(self, compiled: Compiled, fixed_geometry: str | None) -> LaunchPlan:
        draft, (binary, launcher) = self.draft, compiled
        signature = self._declared.resolved(stored_types(binary.ptx))
        signature = with_elements(signature, binary, self._annotations.arguments)
        if field := next((each for each in signature.passed if each.handle), None):
            raise UnsupportedError(
                f"`{field.name}` is a {field.handle} object, which only a run shows."
            ).advise_capture()
        arguments = tuple(self._argument(parameter) for parameter in signature.parameters)
        aliases = dimension_aliases(draft.inputs.dimensions, launcher, arguments)
        named = (name for name in self._annotations.dimensions if name not in aliases)
        dimensions = tuple(dict.fromkeys([*draft.inputs.dimensions, *named]))
        annotations = with_meanings(self._annotations, self._computed_integers(signature, dimensions) | aliases)
        check_names(annotations, self._signature, dimensions, (*GEOMETRY_NAMES, *draft.outputs))
        launcher = launcher.model_copy(
            update={"inputs": tuple((k, substitute(v, aliases)) for k, v in launcher.inputs)}
        )
        plan = LaunchPlan(
            origin="annotation" if annotations.shape_the_launch else "inferred",
            dimensions=dimensions,
            buffers=declare_buffers(signature, draft, annotations),
            scalars=tuple(self._scalars(signature)),
            seen=draft.inputs.seen,
            assumptions=tuple(dict.fromkeys([*draft.assumptions, *(each.text for each in annotations.assumptions)])),
            fixed_geometry=fixed_geometry,
            launcher=launcher,
            arguments=arguments,
            fills=tuple(draft.fills),
            conditions=tuple(draft.conditions),
            turn=self.iteration,
            guess=self._guess,
            caveats=(*(PlanNote(text=each) for each in draft.launch.scope.notes), *draft.inputs.notes),
            **stated_fields(annotations),
        )
        plan = plan.with_slots(partial(_in_dimensions, aliases))
        self._check_runs(plan)
        if location := annotations.functions.get("setup"):
            return with_setup_shape(self._with_shapes(with_setup(plan, binary, location)))
        return self._with_shapes(with_extents(plan, binary, draft, annotations, self._target.effort))

    def _computed_integers(self, signature: Signature, dimensions: Sequence[str]) -> dict[str, str]:
        """What the launch passes for each integer that is no dimension, as a formula where there is one."""
        draft = self.draft
        fields = (each.name for each in signature.passed if each.sort == "integer" and each.name not in dimensions)
        values = {name: value for name in fields if (value := draft.values[name]) in draft.outputs and value}
        return {name: draft.inputs.formula(draft.outputs[value]) or value for name, value in values.items()}

    def _argument(self, parameter: Field) -> Slot | StructSlots:
        if parameter.sort != "struct":
            return self._slot(parameter)
        if not parameter.fields:
            raise _unsupported_type(parameter)
        return StructSlots(size=parameter.size, fields=tuple(map(self._slot, parameter.fields)))

    def _slot(self, field: Field) -> Slot:
        value = self.draft.values[field.name]
        if field.sort == "struct" or (field.element is None and value is not None):
            raise _unsupported_type(field)
        element = None if field.sort == "pointer" else field.element
        return Slot(name=field.name, element=element, value=value, offset=field.offset)

    def _scalars(self, signature: Signature) -> Iterator[Scalar]:
        for field in signature.passed:
            if field.element and field.name in self.draft.scalars:
                yield Scalar(name=field.name, element=field.element, default=self.draft.scalars[field.name])

    def _check_runs(self, plan: LaunchPlan) -> None:
        errors = []
        for shape in probe_shapes(plan, self._annotations):
            try:
                bind_plan(plan, shape)
                return
            except InputError as error:
                errors.append(error)
        place = self.draft.launch.place
        if all(isinstance(error, BlockSizeError) for error in errors):
            raise UnplannedError(f"The launch at {place} cannot start.", fix=f"{errors[0]} Use a smaller block.")
        raise UnplannedError(
            f"kopt found no shape that the launch at {place} accepts. {errors[0].cause}",
            f"shapes {','.join(f'{name}=1024' for name in plan.dimensions)}" if plan.dimensions else guessed_launch([]),
            fix="Give a shape with `// kopt: shapes`, or the geometry with `// kopt: launch`.",
        )

    def _with_shapes(self, plan: LaunchPlan) -> LaunchPlan:
        if not plan.setup and not plan.is_traced:  # Either may take any dimension.
            self._check_used(plan)
        shapes: list[WeightedShape] = []
        for text, place in self._annotations.shapes:
            with blaming(place):
                for weighted in given_shapes(plan, text):
                    bind_plan(plan, weighted.shape)
                    shapes.append(weighted)
        return plan.model_copy(update={"shapes": tuple(shapes)})

    def _check_used(self, plan: LaunchPlan) -> None:
        """A latency must never be shown beside a dimension that had no effect on it."""
        texts = [*self.draft.inputs.variables.values(), *filter(None, self.draft.values.values())]
        texts += [text for each in plan.buffers for text in (each.extent, *(each.values.bounds if each.values else ()))]
        used = {name for text in texts for name in names_in(text)}
        for text, place in self._annotations.shapes:
            for name in set(self._annotations.dimensions) - used - plan.aliases.keys():
                if re.search(rf"\b{name}\s*=", text):
                    known = ", ".join(self.draft.inputs.dimensions) or "none"
                    raise AnnotationError(place, f"Nothing depends on `{name}`. The launch's dimensions are: {known}.")


def _in_dimensions(aliases: Mapping[str, str], slot: Slot) -> Slot:
    """An `arg` may give a value in the launcher's names."""
    return slot.model_copy(update={"value": substitute(slot.value, aliases)}) if slot.element and slot.value else slot


def stated_fields(annotations: Annotations, *keep: str) -> dict[str, Any]:
    """The fields of a plan that come straight from annotations, whether it is inferred or captured."""
    return {
        "tolerance": annotations.tolerance,
        "tunables": tuple(annotations.tunables),
        "keep": (*annotations.keep, *keep),
        "reference": annotations.functions.get("reference"),
    }


def refuse_handles(signature: Signature) -> None:
    """Only the host can make a valid one."""
    for field in (*signature.parameters, *signature.passed):
        if "CUtensorMap" in field.written:
            raise UnsupportedError(f"`{field.name}` is a tensor map, which kopt cannot build. Pass a pointer instead.")


def _unsupported_type(field: Field) -> UnsupportedError:
    return UnsupportedError(
        f"kopt cannot make a value for `{field.name}` ({field.written}).",
        fix="It builds numbers, structs of them, and pointers to numbers or to records that hold no pointer. A record "
        "that the kernel updates may mix only `float` and `int`. Any other needs a real run.",
    ).advise_capture()
