"""The ways in which a kernel gets launched (each site, caller and instance), and the shared memory each opts in to."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Self

from kopt_daemon.core.build import Binary
from kopt_daemon.core.device import CPU, DeviceFacts
from kopt_daemon.core.errors import InputError, Remedy
from kopt_daemon.core.launch import LaunchAttributes
from kopt_daemon.core.plan import UNKNOWN_OPT_IN, LauncherCall
from kopt_daemon.core.source import Kernel, Source
from kopt_daemon.source.annotations.parser import Annotations
from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.kernels import deduce, instantiations
from kopt_daemon.source.declarations.statements import parse_statements
from kopt_daemon.source.declarations.symbols import declarations_of
from kopt_daemon.source.host.dispatch import dispatch_in
from kopt_daemon.source.host.names import read_opt_in
from kopt_daemon.source.host.scope import Call, HostScope, call_chains, follow, function_at
from kopt_daemon.source.host.values import HostVariable
from kopt_daemon.source.launches.sites import LaunchSite, find_launch_sites, using_views
from kopt_daemon.source.preprocessing.unit import Unit, recent_unit
from kopt_daemon.source.text.brackets import call_arguments, conjuncts, split_list, strip_casts, template_arguments
from kopt_daemon.source.text.tokens import spell, tokens

if TYPE_CHECKING:
    from kopt_daemon.source.declarations.signature import Signature

_ITERATIONS = (2, 9, 1)
"""Host loop iterations to verify. By 9, a stride that doubles has outgrown a block. 1 is for a loop of two."""
_TYPE_KINDS = ("typename", "class")
_OTHER_GUESSES = ("double", "int", "__half")
_MIXED_GUESSES = ("float, double", "double, float", "__half, float", "float, __half")
"""For the first open type, and for the rest."""


class UnplannedError(InputError):
    """Says what kopt cannot tell about a launch, and guesses the annotations that would tell it."""

    def __init__(self, cause: str, *guesses: str, fix: str = "") -> None:
        super().__init__(cause, fix)
        self.guesses = guesses

    def advise_capture(self) -> Self:
        """For what a real run of the program would show."""
        return self.advise(Remedy.CAPTURE, "Run `kopt capture`.")


class RedundantError(UnplannedError):
    """A route that needs no mention, such as a later iteration of a loop that adds nothing to the first."""


@dataclass(frozen=True)
class HostLaunch:
    """One launch, with its expressions in terms of `scope`."""

    scope: HostScope
    configuration: tuple[str, ...]
    arguments: Sequence[str]
    """As written, since a struct's fields are looked up through them."""
    instance: str
    foreign: bool
    place: str
    template_inputs: Sequence[HostVariable] = ()
    """The variables that the instance was made from, which therefore cannot vary."""
    opt_ins: Sequence[str] = ()
    """The dynamic shared memory that the host has opted in to, in ever rougher spellings."""

    @property
    def guards(self) -> list[str]:
        """The conditions that all hold where the launch is reached."""
        return [each for guard in self.scope.walks[0].guards for each in conjuncts(guard)]

    def opt_in(self, given: Collection[HostVariable]) -> str | None:
        """The best spelling that needs no more than the `given` variables."""
        return next((each for each in self.opt_ins if not self.scope.values.free([each], given)), None)

    def recorded_arguments(self, signature: "Signature") -> dict[str, str] | None:
        """For a launch that was run: the expression for each parameter and struct field."""
        return None

    def call_inputs(self, given: Collection[HostVariable], outputs: Mapping[str, str]) -> dict[str, str]:
        """What the launcher must compute besides `outputs`, for `call` to take."""
        return {}

    def behaviour(self, outputs: Mapping[str, str]) -> int | None:
        """Equal for two launches whose `call` answers alike."""
        return None

    def call(self, outputs: Mapping[str, str], signature: "Signature", binary: Binary) -> LauncherCall | None:
        """The host code to run at each shape, where no expression gives some part of the launch."""
        return None


@dataclass(frozen=True)
class Route:
    kernel: Kernel
    unit: Unit
    site: LaunchSite | None
    chain: Sequence[Call]
    instance: str
    """From an annotation or an explicit instantiation; empty leaves it to the launch."""
    dispatched: str = "float"
    """The type that PyTorch's dispatch chooses on the way."""
    iteration: int = 0
    """How many iterations a loop around the launch has finished."""
    explicit: bool = False
    """An explicit instantiation makes the instance. The route counts only if no other one launches it."""
    guess: str = ""
    """A type to try besides `float`, where nothing chooses one. The route counts only if the original works with it."""
    is_captured: bool = False
    """A capture shows the iteration, so no later one stands for it."""

    def at_turn(self, turn: int) -> Self:
        """In the iteration that a capture shows. 0 keeps its own."""
        return replace(self, iteration=turn, is_captured=True) if turn else self

    def scope_at(
        self, chain: Sequence[Call], unit: Unit, card: DeviceFacts, presets: Mapping[str, str] = {}
    ) -> HostScope:
        return follow(chain, unit, card, presets, self.dispatched, self.iteration, self.guess or "float")

    @property
    def place(self) -> str:
        if self.site and not self.explicit:
            return f"{self.site.source.path}:{self.site.line}"
        return f"{self.kernel.file}:{self.kernel.line}"

    @property
    def attributes(self) -> LaunchAttributes:
        return LaunchAttributes()

    def scope(self, card: DeviceFacts) -> HostScope:
        presets = zip(self.chain[0].template_arguments, template_arguments(self.instance), strict=False)
        return self.scope_at(self.chain, self.unit, card, dict(presets))

    def _instance(self, scope: HostScope, annotations: Annotations) -> str:
        call, given = self.chain[0], template_arguments(self.instance)
        header = annotations.source.text[annotations.kernel.span.start : annotations.kernel.name_span.start]
        return _instance(self.kernel, header, scope, given or call.template_arguments, call.arguments)

    def _launch(self, scope: HostScope, instance: str, opt_ins: Sequence[str]) -> HostLaunch:
        assert self.site
        site, call = self.site, self.chain[0]
        parts = (site.grid.text, site.block.text, site.shared.text if site.shared else "0")
        configuration = tuple(map(scope.names.translate, parts))
        fixed = scope.values.reach(map(scope.names.translate, call.template_arguments))
        foreign, place = site.source.path != self.kernel.file, f"{site.source.path}:{site.line}"
        return HostLaunch(scope, configuration, call.arguments, instance, foreign, place, fixed, opt_ins)

    def launched(self, annotations: Annotations, card: DeviceFacts) -> str:
        """The instance. Raises `UnplannedError`."""
        return self.follow(annotations, card).instance

    def follow(self, annotations: Annotations, card: DeviceFacts) -> HostLaunch:
        """Each call gives a fresh scope, which the caller may change."""
        scope = self.scope(card)
        instance = self._instance(scope, annotations)
        opt_ins: Sequence[str] = _opted_in_bytes(self.kernel, self.site, scope, instance) if self.site else ()
        if self.site and not annotations.launch:
            launch = self._launch(scope, instance, opt_ins)
            if self.iteration:
                _check_iteration(scope, [*launch.configuration, *map(scope.names.translate, launch.arguments)])
            if self.iteration == 1 and not self.is_captured and not _has_ended(replace(self, iteration=2).scope(card)):
                raise RedundantError("A later iteration covers it.")
            return launch
        if not annotations.launch:
            raise UnplannedError(
                f"`{instance}` is instantiated, but kopt sees no launch that fits it.",
                "launch <<<1024, 256>>>",
                fix="Give one with `// kopt: launch`.",
            )
        opt_ins = [self._stated_opt_in(scope, opt_ins)] if opt_ins else []
        unit = self.unit if self.site is None else recent_unit(annotations.source, self.kernel.project)
        scope = kernel_scope(unit, self.kernel, instance, card)
        arguments = parameter_names(self.kernel)
        types = {parameter.name: parameter.type for parameter in self.kernel.parameters}
        for name in dict.fromkeys([*arguments, *annotations.dimensions]):
            type = "void*" if "*" in types.get(name, "") else "auto"
            scope.names.bind(name, type, "counter" if type != "auto" else "parameter", None)
        configuration = tuple(map(scope.names.translate, [*split_list(annotations.launch.text), "0"][:3]))
        place, opt_ins = str(annotations.launch.place), [each or configuration[2] for each in opt_ins]
        return HostLaunch(scope, configuration, arguments, instance, False, place, (), opt_ins)

    def _stated_opt_in(self, scope: HostScope, opt_ins: Sequence[str]) -> str:
        """For a launch that an annotation gives, which knows no host variable. Empty for just what it asks for."""
        if self.site and self.site.shared and scope.names.translate(self.site.shared.text) in opt_ins:
            return ""
        size = scope.values.constant(opt_ins[0])
        return str(UNKNOWN_OPT_IN if size is None else int(size))


def parameter_names(kernel: Kernel) -> list[str]:
    return [parameter.name or f"arg{index}" for index, parameter in enumerate(kernel.parameters)]


def kernel_scope(unit: Unit, kernel: Kernel, instance: str, card: DeviceFacts) -> HostScope:
    """What names mean inside an instance of the kernel: constants, macros and its template arguments."""
    scope = follow([Call(None, kernel.span.end, [], [])], unit, card)
    scope.names.scope = tuple(kernel.qualified_name.split("::")[:-1])
    for parameter, value in zip(kernel.template_parameters, template_arguments(instance), strict=False):
        scope.names.types[parameter.name] = value
    return scope


def find_routes(source: Source, kernel: Kernel, sites: Sequence[LaunchSite], annotations: Annotations) -> list[Route]:
    instances = [each.text for each in annotations.instances] or [""]
    routes = []
    for site in sites:
        unit = recent_unit(site.source, kernel.project)
        chains = call_chains(site, unit, kernel.project)
        routes += [Route(kernel, unit, site, chain, each) for chain in chains for each in instances]
    unlaunched = Route(kernel, recent_unit(source, kernel.project), None, [Call(None, kernel.span.end, [], [])], "")
    declared = [] if annotations.instances else list(dict.fromkeys(_explicit_instances(source, kernel)))
    if not routes:
        return [replace(unlaunched, instance=each) for each in declared or instances if annotations.launch]
    explicit = (
        replace(next((route for route in routes if _fits(route, each)), unlaunched), instance=each, explicit=True)
        for each in declared
    )
    typed = (replace(route, dispatched=type) for route in routes if not route.instance for type in _other_types(route))
    looped = [route for route in routes if not annotations.launch and _is_in_loop(route)]
    later = (replace(route, iteration=each) for each in _ITERATIONS for route in looped)
    guessed = (replace(route, guess=type) for route in routes for type in _other_guesses(route))
    return [*routes, *typed, *explicit, *later, *guessed]


def _other_guesses(route: Route) -> list[str]:
    """What callers that kopt does not see may choose for an open type. `__half` needs its header."""
    is_open = not route.instance and any(each.type in _TYPE_KINDS for each in route.kernel.template_parameters)
    if not (count := len(follow(route.chain, route.unit, CPU).notes) if is_open else 0):
        return []
    has_half = any(each.name == "cuda_fp16.h" for file in route.unit.files for each in file.includes)
    return [each for each in _OTHER_GUESSES + _MIXED_GUESSES * (count > 1) if "__half" not in each or has_half]


def _explicit_instances(source: Source, kernel: Kernel) -> Iterator[str]:
    names, types = [each.name for each in kernel.template_parameters], [each.type for each in kernel.parameters]
    for view in using_views(source, kernel) if names else ():
        for each in instantiations(recent_unit(view, kernel.project), kernel.name, names, types):
            yield f"{kernel.qualified_name}<{', '.join(each.arguments)}>"


def _fits(route: Route, instance: str) -> bool:
    """Whether the launch is written for any such instance, or for one of another type that nothing else shows."""
    assert route.site
    function, given = route.chain[0].function, template_arguments(instance)
    open_names = (function.declarator.template or ()) if function else ()
    written = [*route.chain[0].template_arguments, *[""] * len(given)]
    has_shared = route.site.shared is not None and route.site.shared.text != "0"
    return all(
        text in open_names or tokens(text) == tokens(value) or (each.type in _TYPE_KINDS and not has_shared)
        for each, text, value in zip(route.kernel.template_parameters, written, given, strict=False)
    )


def _is_in_loop(route: Route) -> bool:
    function, offset = route.chain[0].function, route.chain[0].offset
    if function is None or function.body is None:
        return False
    statements = parse_statements(route.unit.main.code, function.body + 1, function.end - 1)
    while around := next((each for each in statements if each.start <= offset < each.end), None):
        if around.kind in ("for", "while"):
            return True
        statements = around.body + around.otherwise
    return False


def _check_iteration(scope: HostScope, texts: Sequence[str]) -> None:
    if scope.walks[0].loop_carried.isdisjoint(scope.values.reach(texts)):
        raise RedundantError("Each iteration of the loop makes the same launch.")
    if _has_ended(scope):
        raise RedundantError("The loop has ended by then.")


def _has_ended(scope: HostScope) -> bool:
    return any(scope.values.constant(guard) == 0 for guard in scope.walks[0].guards)


def _other_types(route: Route) -> list[str]:
    """What the nearest `AT_DISPATCH` macro instantiates besides `float`."""
    for call in route.chain:
        file = (call.unit or route.unit).main
        before = file.code[call.function.start if call.function else call.offset : call.offset]
        if dispatch := dispatch_in(before, file.macros_at(call.offset)):
            return [each for each in dispatch.floats if each != "float"]
    return []


def guessed_instance(kernel: Kernel) -> str:
    guesses = {"typename": "float", "class": "float", "bool": "false"}
    arguments = [guesses.get(parameter.type, "32") for parameter in kernel.template_parameters]
    return f"{kernel.qualified_name}<{', '.join(arguments)}>" if arguments else kernel.qualified_name


def _instance(kernel: Kernel, header: str, scope: HostScope, written: Sequence[str], arguments: Sequence[str]) -> str:
    """`header` is the text before the kernel's name, which shows the parameters that have a default."""
    if not kernel.template_parameters:
        return kernel.qualified_name
    values = []
    for text in written:
        if (spelled := _spelled_argument(scope, scope.names.translate(text))) is None:
            raise open_argument(kernel, text)
        values.append(spelled)
    parameter_types = [parameter.type for parameter in kernel.parameters]
    argument_types = [scope.values.type_of(scope.names.translate(text)) for text in arguments]
    for parameter in kernel.template_parameters[len(values) :]:
        if (deduced := deduce(parameter.name, parameter_types, argument_types)) is not None:
            values.append(deduced)
        elif "..." in parameter.type or re.search(rf"\b{parameter.name}\s*=", header):
            break
        else:
            raise open_argument(kernel, parameter.name)
    return f"{kernel.qualified_name}<{', '.join(values)}>"


def _spelled_argument(scope: HostScope, text: str) -> str | None:
    spelled, value = scope.values.spelled(text), scope.values.constant(text)
    return spelled and (spell(tokens(spelled)) if value is None or spelled in ("true", "false") else str(value))


def open_argument(kernel: Kernel, name: str) -> UnplannedError:
    return UnplannedError(
        f"kopt cannot tell the template argument `{name}` from the launch.",
        f"instance {guessed_instance(kernel)}",
        fix="Name the instance with `// kopt: instance`.",
    )


_ATTRIBUTE = re.compile(r"MaxDynamicSharedMemorySize|MAX_DYNAMIC_SHARED_SIZE_BYTES")
_CALL = re.compile(r"\bcudaFuncSetAttribute\s*\(")


def _is_instance(written: Sequence[str], scope: HostScope, instance: str) -> bool:
    """Whether template arguments, over `scope`, are the instance's. Either may leave out deduced or default ones."""
    spelled = (_spelled_argument(scope, each) for each in written)
    return all(each in (None, own) for each, own in zip(spelled, template_arguments(instance), strict=False))


def _opted_in_bytes(kernel: Kernel, site: LaunchSite, scope: HostScope, instance: str) -> tuple[str, ...]:
    """Expressions over `scope`, the most exact first; the last reads no variable. Empty if nothing opts in."""
    calls = [each for walk in reversed(scope.walks) for each in walk.opt_ins if each.name == kernel.name]
    calls = [each for each in calls if _is_instance(each.template_arguments, scope, instance)]
    earlier = list(_elsewhere(kernel, site, scope, instance))
    exact = str(UNKNOWN_OPT_IN if UNKNOWN_OPT_IN in earlier else max(earlier, default=0))
    if not calls:
        return (exact,) if earlier else ()
    for call in calls:
        holds = " && ".join(f"({each})" for each in call.conditions)
        exact = f"({holds}) ? (long long)({call.size}) : ({exact})" if holds else call.size
    return exact, calls[-1].size, str(UNKNOWN_OPT_IN)


@lru_cache(maxsize=64)
def _has_attribute(text: str) -> bool:
    return _ATTRIBUTE.search(text) is not None


def _elsewhere(kernel: Kernel, site: LaunchSite, scope: HostScope, instance: str) -> Iterator[int]:
    """What set-up functions allow. A call beside another launch of the kernel need not have run before this one."""
    for view in site.source.views():
        unit = recent_unit(view, kernel.project)
        if any(_has_attribute(file.text) for file in unit.files if file is not unit.main):
            yield UNKNOWN_OPT_IN
        if not _has_attribute(unit.main.text):
            continue
        code, mentions = unit.main.code, len(_ATTRIBUTE.findall(unit.main.code))
        launching = {function_at(unit, each.span.start) for each in find_launch_sites(view, kernel)}
        for found in _CALL.finditer(code):
            arguments = call_arguments(code, found.end() - 1)
            if not _ATTRIBUTE.search(" ".join(arguments[1:2])):
                continue
            name = re.findall(r"\w+", strip_casts(arguments[0])[0].partition("<")[0])[-1:]
            mentions -= any(declarations_of(unit, "".join(name), DeclarationKind.KERNEL))
            if name == [kernel.name] and (function := function_at(unit, found.start())) not in launching:
                there = follow([Call(function, found.start(), [], [])], unit, scope.names.card)
                call = read_opt_in(arguments, there.names)
                written = [there.values.spelled(each) for each in call.template_arguments] if call else []
                if call is None or there.notes or None in written:
                    yield UNKNOWN_OPT_IN
                elif _is_instance(list(filter(None, written)), scope, instance):
                    yield int(there.values.constant(call.size) or UNKNOWN_OPT_IN)
        # It may go through a helper, a pointer, a macro or the driver.
        if mentions or any(_ATTRIBUTE.search(each.argument) for each in unit.main.definitions):
            yield UNKNOWN_OPT_IN
