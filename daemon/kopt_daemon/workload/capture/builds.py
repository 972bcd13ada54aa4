"""The builds that captures give a kernel. Each keeps as much freedom as its launch site allows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from kopt_daemon.core.build import Build
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.plan import LaunchPlan, OtherLaunch, PlanNote
from kopt_daemon.core.shape import Shape, WeightedShape, format_shape
from kopt_daemon.source.annotations.parser import Annotations
from kopt_daemon.source.declarations.signature import device_variable, filled_symbols
from kopt_daemon.source.launches.routes import Route, UnplannedError
from kopt_daemon.workload.binding import bind_plan
from kopt_daemon.workload.capture.any_shape import (
    PinnedError,
    with_captured_extents,
    with_contents_at,
    with_inferred_extents,
    with_inputs,
)
from kopt_daemon.workload.capture.image import MemoryImage
from kopt_daemon.workload.capture.matching import (
    DecodedArguments,
    KernelMatch,
    compiled_match,
)
from kopt_daemon.workload.capture.one_shape import OneShape
from kopt_daemon.workload.capture.sites import LaunchMatch, LaunchMatcher, ShapeSolver
from kopt_daemon.workload.planning import (
    Compiled,
    KernelCompiler,
    Planner,
    UnsupportedError,
    refuse_handles,
)

_UNFOLLOWED = "kopt cannot follow the captured launch in the source"
_UNTESTABLE = "only the captured shape can be run, so a new launch could not be verified at others (`setup` lifts this)"
_ONE_FLAG = "its launch depends on a flag, of which kopt can run only the captured value"
_MOST_OTHERS = 3
_TIMED_SHARE = 0.1
"""Of the heaviest launch's time. A lighter one is not timed."""


@dataclass
class Captured:
    fixed_geometry: str | None
    builds: list[Build] = field(default_factory=list)
    unusable: list[tuple[str, UnplannedError]] = field(default_factory=list)
    """Each with its instance."""
    routes: set[int] = field(default_factory=set)
    """Those that the builds stand for, which need no inference."""
    _held_routes: set[int] = field(default_factory=set)
    """Those that they stand for only at the captured shape or flags."""
    _flagged: set[str] = field(default_factory=set)
    """The symbols whose launch depends on an open flag, which only an inferred plan varies."""
    _followed: dict[str, tuple[OneShape, Shape]] = field(default_factory=dict)
    """By the instance's symbol."""
    _uninferred: set[str] = field(default_factory=set)
    """The symbols for which inference has failed, which can take long."""

    def plan(self, planner: Planner, compiled: Compiled) -> LaunchPlan:
        """For another route: inferred or, where that fails or has failed, on its instance's captured buffers."""
        plan = self._plan(planner, compiled)
        repeats = compiled.launcher.route in self._held_routes and not planner.iteration
        return plan.model_copy(update={"repeats_capture": repeats})

    def _plan(self, planner: Planner, compiled: Compiled) -> LaunchPlan:
        entry = compiled.binary.entry
        if entry in self._uninferred and (plan := self._on_captured_buffers(planner, compiled)):
            return plan
        try:
            return self._with_known_limits(planner.plan(compiled, self.fixed_geometry), entry)
        except UnplannedError:
            if plan := self._on_captured_buffers(planner, compiled):
                self._uninferred.add(entry)
                return plan
            raise

    def _with_known_limits(self, plan: LaunchPlan, entry: str) -> LaunchPlan:
        """Where inference could only guess how far indices go, the captured ones may have shown the dimension."""
        alike = (each.plan for each in self.builds if each.binary.entry == entry)
        known = {each.name: each.values for other in alike for each in other.buffers if each.values}
        return plan.with_buffers(
            each.model_copy(update={"values": values})
            if (values := known.get(each.name))
            and values.high in plan.dimensions
            and each.values
            and each.values.high.isdecimal()
            else each
            for each in plan.buffers
        )

    def _on_captured_buffers(self, planner: Planner, compiled: Compiled) -> LaunchPlan | None:
        with suppress(InputError):
            if followed := self._followed.get(compiled.binary.entry):
                return with_captured_extents(planner, compiled, *followed)
        return None

    def why_fixed(self, builds: Sequence[Build]) -> str | None:
        """`builds` are all of the kernel's. A launch that follows sizes may change only if some build varies them."""
        varied = {each.binary.entry for each in builds if each.plan.dimensions}
        inferred = {each.binary.entry for each in builds if each.plan.origin != "capture"}
        is_held = any(shape and entry not in varied for entry, (_, shape) in self._followed.items())
        return self.fixed_geometry or (_UNTESTABLE if is_held else _ONE_FLAG if self._flagged - inferred else None)

    def add(
        self, target: KernelCompiler, annotations: Annotations, routes: Sequence[Route], match: KernelMatch
    ) -> None:
        single = _one_shape(target, annotations, match)
        matcher, source = LaunchMatcher(target, match, single.arguments), f"Captured from {match.command}."
        if site := matcher.follow(routes, annotations):
            self.builds.append(self._at_site(target, match, site, single, source))
            if single.aliased:
                self.builds.append(_under_site(target, match, site, single.aliased, source))
            self._followed[match.binary.entry] = single, site.shape
            if has_flag := site.planner.draft.has_open_flag:
                self._flagged.add(match.binary.entry)
            (self._held_routes if site.is_open or has_flag else self.routes).update(site.routes)
            return
        if match.predates(target):
            fix = "save it" if match.stored.is_dry else "capture again"
            if matcher.own_routes:
                raise UnplannedError(
                    f"The file was edited since, and its launch no longer matches. {fix.capitalize()}."
                )
            source += f" The file was edited since: {fix} if the launch changed."
        self.fixed_geometry = self.fixed_geometry or _UNFOLLOWED
        self.routes |= matcher.own_routes if target.kernel.template_parameters else set(range(len(routes)))
        runs = OtherLaunch(name="other runs of the program", open_arguments=tuple(single.arguments.integers))
        plan = _noted(_as_timed(single.aliased or single.plan, match), source, _UNFOLLOWED).model_copy(
            update={"others": (runs,)}
        )
        self.builds.append(target.build(match.names, match.entry, match.binary, plan))
        for launch in match.others[:_MOST_OTHERS]:
            with suppress(InputError):  # The capture may have had no room left for its contents.
                other = compiled_match(match.stored, [launch], match.names[0], target)
                single = _one_shape(target, annotations, other)
                self.builds.append(target.build(other.names, other.entry, other.binary, single.aliased or single.plan))

    def _at_site(
        self, target: KernelCompiler, match: KernelMatch, site: LaunchMatch, single: OneShape, source: str
    ) -> Build:
        """Under the source's own geometry, which stays right when the user edits the launch."""
        if not site.is_open:
            try:
                plan = _as_timed(with_inferred_extents(site, single, self.fixed_geometry), match, site)
                return site.planner.build(site.compiled, _noted(plan, source))
            except InputError as error:
                if not isinstance(error, PinnedError):
                    self._uninferred.add(match.binary.entry)
        return _under_site(target, match, site, single.plan, source, None if site.is_open else single)


def _under_site(
    target: KernelCompiler,
    match: KernelMatch,
    site: LaunchMatch,
    plan: LaunchPlan,
    source: str,
    varied: OneShape | None = None,
) -> Build:
    """A plan on the captured buffers, held at the captured shape unless it can be `varied`."""
    names, launcher = (site.planner.instance, *match.variables), site.compiled.launcher
    binary = target.compile(names, target.signature(names).probe(), launcher.code)
    launcher = launcher.model_copy(update={"ptx": binary.ptx})
    held = with_inputs(launcher, {name: str(value) for name, value in site.shape.items()})
    plan = _as_timed(plan.model_copy(update={"launcher": held}), match)
    with suppress(InputError):
        if varied:
            extended = with_captured_extents(site.planner, Compiled(binary, launcher), varied, site.shape)
            plan = _as_timed(extended, match, site)
    return target.build(names, launcher.code, binary, _noted(plan, source))


def captured_builds(
    target: KernelCompiler,
    annotations: Annotations,
    routes: Sequence[Route],
    fixed_geometry: str | None,
    matches: Sequence[KernelMatch],
) -> Captured:
    """Raises `UnplannedError`."""
    captured = Captured(fixed_geometry)
    for match in matches:
        # Inference could make a plain launch of it, so it is no way out.
        if match.launch.needs and not (match.launch.geometry.attributes or ".reqnctapercluster" in match.binary.ptx):
            raise UnsupportedError(
                f"The capture from {match.command} lacks its {match.launch.needs} attribute. Capture again."
            )
        try:
            captured.add(target, annotations, routes, match)
        except InputError as error:
            unused = UnplannedError(f"The launch captured from {match.command} is not used. {error}")
            captured.unusable.append((match.names[0], unused))
    return captured


def _one_shape(target: KernelCompiler, annotations: Annotations, match: KernelMatch) -> OneShape:
    _check_replayable(target, match)
    return OneShape(match, DecodedArguments(match.signature, match.launch), annotations)


def _as_timed(plan: LaunchPlan, match: KernelMatch, site: LaunchMatch | None = None) -> LaunchPlan:
    """With the launch's duration. The program's other heavy launches from the site are timed too, on their own
    contents, and each weighted by its time there."""
    first, heaviest = plan.shapes[0].shape, match.launch.nanoseconds
    weights = {format_shape(first): (first, heaviest)}
    durations = [(first, match.launch.mean_us)]
    for launch in (each for each in match.others if each.nanoseconds > _TIMED_SHARE * heaviest):
        with suppress(InputError):
            arguments = DecodedArguments(match.signature, launch)
            solved = ShapeSolver(site.planner, site.compiled, arguments, is_open=False).solve() if site else None
            if solved is None or len(weights) > _MOST_OTHERS:
                continue
            shape = bind_plan(plan, {name: solved.get(name, value) for name, value in first.items()}).shape
            if format_shape(shape) not in weights:
                plan = with_contents_at(plan, shape, arguments, MemoryImage(match.stored.path, launch))
                durations.append((shape, launch.mean_us))
            weights[format_shape(shape)] = shape, launch.nanoseconds + weights.get(format_shape(shape), (0, 0))[1]
    plan = plan.model_copy(update={"captured_us": tuple(each for each in durations if each[1])})
    total = sum(time for _, time in weights.values())
    shapes = (WeightedShape(shape=shape, weight=time / total, may_shrink=True) for shape, time in weights.values())
    return plan.model_copy(update={"shapes": tuple(shapes)}) if len(weights) > 1 else plan


def _check_replayable(target: KernelCompiler, match: KernelMatch) -> None:
    refuse_handles(match.signature)
    unit = target.unit
    filled = filled_symbols(unit, target.slice(match.names[:1]).text, ())
    unset = {name for name in filled if not device_variable(unit, name.rpartition("::")[2])} - match.variables.keys()
    if unset:
        fix = "Capture again" if match.launch.in_graph else "Capture a run that fills it"
        raise UnplannedError(f"It does not show what `{min(unset)}` holds. {fix}.")


def _noted(plan: LaunchPlan, origin: str, one_shape_cause: str = "") -> LaunchPlan:
    """With the capture's origin as its first note, and then why it has only one shape, if it has."""
    notes = [PlanNote(text=origin)]
    if one_shape_cause:
        text = f"any shape but the captured one, since {one_shape_cause.removesuffix('.')}"
        notes.append(PlanNote(kind="unverified", text=text))
    return plan.model_copy(update={"caveats": (*notes, *plan.caveats)})
