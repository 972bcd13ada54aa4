"""A launch together with what the host function, and its callers in the same file, have computed by then."""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from kopt_daemon.core.device import CPU, DeviceFacts
from kopt_daemon.core.source import Project
from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.kernels import deduce, instantiations, template_parameters_of
from kopt_daemon.source.declarations.outline import Declaration, outline
from kopt_daemon.source.declarations.statements import data_members, read_declaration
from kopt_daemon.source.declarations.symbols import declarations_of, members_of, parameters_of
from kopt_daemon.source.host.names import Names
from kopt_daemon.source.host.values import Values
from kopt_daemon.source.host.walk import Walk
from kopt_daemon.source.launches.sites import LaunchSite, macro_uses, takes_geometry, units_using
from kopt_daemon.source.preprocessing.preprocessor import File
from kopt_daemon.source.preprocessing.unit import Unit, recent_unit
from kopt_daemon.source.text.brackets import closing, read_call
from kopt_daemon.source.text.tokens import identifiers

MAX_CALLERS = 256
_MAX_CALL_DEPTH = 3
_CLASS_CONSTANT = re.compile(r"\b(?:static\s+const(?:expr)?|const(?:expr)?\s+static)\s[^;(){}=]*=[^;{}]*(?=;)")
_SET_NAME = re.compile(r"(\w+) ?(?:[-+*/%&|^]|<<|>>)?=(?!=)|[\w>*&] (\w+) ?[;({[]")
"""One that is assigned or declared."""
_GETTER = re.compile(r"(\w+)\s*\(\s*\)[\w\s]*\{\s*return\s+(\w+)\s*;\s*\}")


class Call(NamedTuple):
    function: Declaration | None
    """The function that makes the call; None for an explicit instantiation, or a call in another file."""
    offset: int
    template_arguments: Sequence[str]
    arguments: Sequence[str]
    of_class: bool = False
    """The template arguments are those of the method's class."""
    unit: Unit | None = None
    """Where the function stands, if that is not the launch's file."""


@dataclass
class HostScope:
    walks: list[Walk]
    """The launching function's first, then its caller's, and so on."""
    guess: str = "float"
    """The type that a template parameter gets where nothing chooses one."""
    notes: list[str] = field(default_factory=list)
    """One for each such parameter."""

    @property
    def names(self) -> Names:
        return self.walks[0].names

    @property
    def values(self) -> Values:
        return self.names.values


def call_chains(site: LaunchSite, unit: Unit, project: Project) -> list[list[Call]]:
    """The ways in which a file reaches a launch, each from the launch outwards."""
    template, arguments = [each.text for each in site.template_arguments], [each.text for each in site.arguments]
    launch = Call(function_at(unit, site.span.start), site.span.start, template, arguments)
    return list(islice(_chains(unit, [launch], project), MAX_CALLERS))


def follow(
    chain: Sequence[Call],
    home: Unit,
    card: DeviceFacts,
    presets: Mapping[str, str] = {},
    dispatched: str = "float",
    iteration: int = 0,
    guess: str = "float",
) -> HostScope:
    """`presets` gives values to the launching function's template parameters."""
    values, scope = Values(), HostScope([], guess)
    caller: tuple[Call, Names] | None = None
    for call in reversed(chain):
        unit = call.unit or home
        names = Names(values, unit, call.function, call.offset, card)
        names.sizes = set(call.arguments)
        names.globals = caller[1].globals if caller and caller[1].unit is unit else {}
        walk = Walk(names, dispatched, iteration if call is chain[0] else 0)
        if (function := call.function) and function.body is not None:
            of_class, caller = (caller, None) if caller and caller[0].of_class else (None, caller)
            for file, owner in _classes(function, unit):
                _bind_template(owner, names, of_class, presets, scope)
                body = file.code[(owner.body or 0) + 1 : closing(file.code, owner.body or 0)]
                _bind_members(body, unit.main.code[function.body : function.end], names)
            _bind_template(function, names, caller, presets if call is chain[0] else {}, scope)
            _bind_parameters(function, names, caller)
            walk.run_to(function.body + 1, function.end - 1, call.offset)
        scope.walks.insert(0, walk)
        caller = (call, names)
    return scope


def function_at(unit: Unit, offset: int) -> Declaration | None:
    around = (each for each in unit.declarations if each.body is not None and each.body < offset < each.end)
    declaration = next(around, None)
    if declaration and declaration.kind is DeclarationKind.TYPE:
        members = outline(unit.main, unit.main.code, (declaration.body or 0) + 1, declaration.end).declarations
        methods = (each for each in members if each.body is not None and each.body < offset < each.end)
        scope = declaration.scope
        declaration = next((each._replace(scope=scope) for each in methods), None)
    return declaration if declaration and declaration.declarator.names else None


def _chains(unit: Unit, chain: list[Call], project: Project) -> Iterator[list[Call]]:
    callers = _outer_calls(unit, chain, project)
    if not callers:
        yield chain
    for caller in callers:
        yield from _chains(unit, [*chain, caller], project)


def _outer_calls(unit: Unit, chain: list[Call], project: Project) -> list[Call]:
    function = chain[-1].function
    if not function or len(chain) > _MAX_CALL_DEPTH:
        return []
    if other := chain[-1].unit:
        return [each._replace(unit=other) for each in _callers(other, function)]
    elsewhere = _calls_elsewhere(unit.source.path, function, project) if function.declarator.template else []
    own = [*_callers(unit, function), *_instantiations(unit, function), *elsewhere]
    # Nothing would tie a struct's members to the sizes from which its caller made the grid.
    types = (each.type for each in parameters_of(function) if each and each.type != "dim3")
    if own or not takes_geometry(function) or any(members_of(unit, each) for each in types if "*" not in each):
        return own
    others = (recent_unit(view, project) for view in unit.source.views()[1:])
    unplaced = function._replace(start=0, end=0)
    return [call._replace(unit=other) for other in others for call in _callers(other, unplaced)]


def _template_names(function: Declaration) -> list[str]:
    return [each.name for each, _ in template_parameters_of(function)]


def _instantiations(unit: Unit, function: Declaration) -> Iterator[Call]:
    if function.declarator.template:
        types = [each.type if each else "" for each in parameters_of(function)]
        for each in instantiations(unit, function.declarator.names[0], _template_names(function), types):
            yield Call(None, each.offset, each.arguments, [])
    for _, owner in _classes(function, unit):
        for each in instantiations(unit, owner.declarator.names[0], (), ()) if owner.declarator.template else ():
            yield Call(None, each.offset, each.arguments, [], of_class=True)


def _calls_elsewhere(header: str, function: Declaration, project: Project) -> list[Call]:
    """What other files make of a header's template. An argument that they leave open keeps the parameter's name, as all
    do in one last call that stands for those beyond the limit."""
    parameters, unplaced = _template_names(function), function._replace(start=0, end=0)
    found: dict[tuple[str, ...], None] = {}
    pending = deque(
        (other, [call])
        for other in units_using(header, function.declarator.names[0], project)
        for call in (*_callers(other, unplaced), *_instantiations(other, unplaced))
    )
    for _ in range(MAX_CALLERS):
        if not pending:
            break
        other, chain = pending.popleft()
        scope = follow(chain, other, CPU)
        names = Names(scope.values, other, None, chain[0].offset, CPU)
        _bind_template(function, names, (chain[0], scope.names), {}, scope)
        values = [None if scope.notes else scope.values.spelled(names.translate(name)) for name in parameters]
        if not all(values) and (callers := _outer_calls(other, chain, project)):
            pending.extendleft((other, [*chain, caller]) for caller in reversed(callers))
        else:
            found[tuple(value or name for value, name in zip(values, parameters, strict=True))] = None
    return [Call(None, function.end, each, []) for each in (*found, *[parameters] * bool(pending))]


def _callers(unit: Unit, function: Declaration) -> Iterator[Call]:
    """A template's calls in macros count too, since they choose its instances."""
    calls = list(_calls_in(unit.main.code, function))
    for use in macro_uses(unit, function.declarator.names[0]) if function.declarator.template else ():
        for at, template, arguments in _calls_in(use.expansion, function):
            # The macro's own statements are not followed, so a call that depends on them leaves all open.
            own = {name for found in _SET_NAME.findall(use.expansion[:at]) for name in found}
            is_plain = own.isdisjoint(identifiers(" ".join([*template, *arguments])))
            calls.append((use.start, template, arguments) if is_plain else (use.start, [], []))
    for offset, template, arguments in calls:
        if not function.start <= offset < function.end and (caller := function_at(unit, offset)):
            yield Call(caller, offset, template, arguments)


def _calls_in(code: str, function: Declaration) -> Iterator[tuple[int, Sequence[str], Sequence[str]]]:
    """Each with its offset, template arguments and arguments."""
    name, parameters = re.escape(function.declarator.names[0]), parameters_of(function)
    # A pattern that starts with plain text is found far faster than one that starts with `\b`.
    for found in re.finditer(rf"{name}(?<!\w{name})\s*(?=[<(])", code):
        template, arguments = read_call(code, found.end())
        if arguments is None:  # An instance's address, as in a table of launchers.
            is_use = bool(template and function.declarator.template)
        else:
            missing = parameters[len(arguments) :]
            is_use = len(arguments) <= len(parameters) and all(each and each.value for each in missing)
        if is_use:
            yield found.start(), template, arguments or []


def _classes(function: Declaration, unit: Unit) -> list[tuple[File, Declaration]]:
    """The class of which the function is a method, if it is one."""
    around = [(unit.main, each) for each in unit.declarations if each.start < function.start < each.end]
    named = [each for name in function.declarator.qualifiers[-1:] for each in declarations_of(unit, name)]
    return [
        (file, each) for file, each in around + named if each.kind is DeclarationKind.TYPE and each.body is not None
    ]


def _bind_members(body: str, method: str, names: Names) -> None:
    """A method's fields are as open as its parameters."""
    outside_methods = re.sub(r"\{(?:[^{}]|\{[^{}]*\})*\}", ";", body)
    for constant in (each for found in _CLASS_CONSTANT.findall(outside_methods) for each in read_declaration(found)):
        value = names.translate(constant.value or "")
        names.bind(constant.name, names.type(constant.type), "constant", value)
    used = identifiers(method)
    names.getters |= {getter: member for getter, member in _GETTER.findall(body) if member in used}
    for member in data_members(body):
        variable = names.bind(member.name, names.type(member.type), "parameter", None)
        variable.hint = member.value and names.translate(member.value)


def _bind_parameters(function: Declaration, names: Names, caller: tuple[Call, Names] | None) -> None:
    given = [caller[1].translate(argument) for argument in caller[0].arguments] if caller else []
    for index, declared in enumerate(parameters_of(function)):
        if declared:
            variable = names.bind(declared.name, names.type(declared.type), "parameter", None)
            variable.hint = given[index] if index < len(given) else declared.value and names.translate(declared.value)


def _bind_template(
    function: Declaration, names: Names, caller: tuple[Call, Names] | None, presets: Mapping[str, str], scope: HostScope
) -> None:
    call, outer = caller or (Call(None, 0, [], []), names)
    parameter_types = [each.type if each else "" for each in parameters_of(function)]
    argument_types = [outer.values.type_of(outer.translate(argument)) for argument in call.arguments]
    for index, (parameter, default) in enumerate(template_parameters_of(function)):
        if not (name := parameter.name):
            continue
        written = presets.get(name) or "".join(call.template_arguments[index : index + 1])
        value = outer.translate(written) or deduce(name, parameter_types, argument_types)
        value = value or names.translate(default)
        if not parameter.type.startswith(("typename", "class")):
            type = "auto" if "(" in parameter.type else names.type(parameter.type)
            symbol = names.bind(name, type, "counter", value or None).symbol
            names.template_values[symbol] = outer.template_values.get(value, value)
            continue
        if not value:
            guesses = scope.guess.split(", ")
            value = guesses[min(len(scope.notes), len(guesses) - 1)]
            scope.notes.append(
                f"Nothing here chooses `{name}`, so kopt took `{value}`. `// kopt: instance` sets another."
            )
        names.types[name] = value
