"""Finds launches that go through a variable, a forwarding helper, a generic lambda or a call of the runtime.

Each stands in a copy of the file in which it is written out, so it can be followed like any other, but not rewritten.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

from kopt_daemon.core.source import Kernel, Source
from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.statements import parse_statements, read_declaration
from kopt_daemon.source.declarations.symbols import declarations_of, members_of
from kopt_daemon.source.host.scope import function_at
from kopt_daemon.source.host.values import NUMBER_TYPE
from kopt_daemon.source.launches.runtime_calls import launches_by_calls
from kopt_daemon.source.launches.sites import LaunchSite, find_launch_sites, launch_sites_of, launches_by_macros
from kopt_daemon.source.preprocessing.unit import Unit, recent_unit
from kopt_daemon.source.text.brackets import call_arguments, closing, wrapped
from kopt_daemon.source.text.lines import Replacement
from kopt_daemon.source.text.tokens import identifiers, is_identifier, spell, split_commas, tokens

_MOST_LAUNCHES = 64
_INSTANCE = r"&?\s*((?:\w+\s*::\s*)*{name}\s*(?:<[^;{{}}]*>)?)"
_STATEMENT_CALL = re.compile(r"(?:(?<=[;{})])|(?<=[^:]:)|(?<=\belse))\s*((?:\w+\s*::\s*)*(\w+)\s*\()")
_SEMICOLON = re.compile(r"\s*;")
_GENERIC_LAMBDA = re.compile(r"auto\s+(\w+)\s*=\s*\[[^\]]*\]\s*\(([^()]*\bauto\b[^()]*)\)\s*\{")
_CONSTANT = re.compile(
    r"(?:std::)?(?:(?:integral_constant ?<[^,]*,|bool_constant ?<) ?(.*?) ?>|(true|false)_type) ?[{(][})]"
)
_FORWARDED = re.compile(r"(?:std\s*::\s*)?(?:forward\s*<[^;]*?>|move)\s*\(\s*(\w+)\s*\)")


def indirect_launches(source: Source, kernel: Kernel) -> Iterator[LaunchSite]:
    """Also those that macros make."""
    yield from launches_by_macros(source, kernel)
    if kernel.name not in source.text:
        return
    unit, instance = recent_unit(source, kernel.project), _INSTANCE.format(name=re.escape(kernel.name))
    yield from launches_by_calls(source, kernel, instance)
    calls = islice(_through_lambdas(unit, kernel.name), _MOST_LAUNCHES)
    for start, end, text in calls:
        copy = source.edited(source.text[:start] + text + source.text[end:])
        yield from _written_out(copy, kernel, instance, range(start, start + len(text)))
        yield from (each for each in find_launch_sites(copy, kernel) if 0 <= each.span.start - start < len(text))
    yield from _written_out(source, kernel, instance, range(len(source.text)))


def _written_out(source: Source, kernel: Kernel, instance: str, within: range) -> Iterator[LaunchSite]:
    unit = recent_unit(source, kernel.project)
    for found in (_through_variables(unit, instance), _through_helpers(unit, kernel.name, instance)):
        for start, end, text in islice((each for each in found if each[0] in within), _MOST_LAUNCHES):
            copy = source.edited(source.text[:start] + text + source.text[end:])
            yield from (each for each in find_launch_sites(copy, kernel) if 0 <= each.span.start - start < len(text))


def is_written_out(site: LaunchSite, kernel: Kernel) -> bool:
    """Whether it stands in a generic lambda, whose calls stand for it."""
    unit = recent_unit(site.source, kernel.project)
    return any(site.span.start in body for body, _ in _lambda_calls(unit, kernel.name))


def _through_lambdas(unit: Unit, name: str) -> Iterator[Replacement]:
    return (call for _, call in _lambda_calls(unit, name))


def _lambda_calls(unit: Unit, name: str) -> Iterator[tuple[range, Replacement]]:
    """`launch(std::integral_constant<int, 4>{});`, where the lambda `launch` takes `auto` and names the kernel."""
    code = unit.main.code
    for found in _GENERIC_LAMBDA.finditer(code):
        body, function = range(found.end(), closing(code, found.end() - 1)), function_at(unit, found.start())
        if function and name in identifiers(text := code[body.start : body.stop]):
            calls = (each for each in _calls(code, body.stop, function.end) if each[0] == found[1])
            for _, arguments, start, end in calls:
                if inlined := _inlined(unit, text, tokens(found[2]), arguments, "(?!)"):
                    yield body, (start, end, inlined + "\n" * code.count("\n", start, end))


def _calls(code: str, start: int, stop: int) -> Iterator[tuple[str, list[str], int, int]]:
    """The function, arguments, start and end of each statement that is a call."""
    for call in _STATEMENT_CALL.finditer(code, start, stop):
        if semicolon := _SEMICOLON.match(code, closing(code, call.end() - 1) + 1):
            arguments = [" ".join(each.split()) for each in call_arguments(code, call.end() - 1)]
            yield call[2], arguments, call.start(1), semicolon.end()


def _through_variables(unit: Unit, instance: str) -> Iterator[Replacement]:
    """`auto k = kernel<4>; k<<<...>>>`, where the function sets `k` nowhere else and does not pass its address."""
    code = unit.main.code
    for site in launch_sites_of(unit):
        name = site.name.text
        if site.in_macro or any(declarations_of(unit, name)) or not (function := function_at(unit, site.span.start)):
            continue
        setting = re.compile(rf"(?<![\w.>]){name}\s*(?:\)\s*\([^;=]*\)\s*)?=(?!=)\s*([^;]*);|&\s*{name}\s*[,)]")
        settings = list(setting.finditer(code, function.start, function.end))
        before = [each for each in settings if each.start() < site.span.start]
        # Each branch of a dispatch may declare the name anew.
        are_declarations = all(
            re.search(r"(?:auto[\s*]*|\(\s*\*\s*)$", code[: each.start()][-40:]) for each in settings
        )
        value = re.fullmatch(instance, (before[-1][1] or "").strip()) if before and are_declarations else None
        if value and _is_in_scope(code, before[-1].end(), site.span.start):
            yield site.name.span.start, site.name.span.end, " ".join(value[1].split())


def _is_in_scope(code: str, declared: int, used: int) -> bool:
    depth = 0
    return all((depth := depth + (1 if each == "{" else -1)) >= 0 for each in re.findall("[{}]", code[declared:used]))


def _through_helpers(unit: Unit, name: str, instance: str) -> Iterator[Replacement]:
    """`launch(kernel, grid, args...);`, where `launch` has one definition."""
    code = unit.main.code
    around = (each for each in unit.declarations if each.body and name in code[each.body : each.end])
    for function, arguments, start, end in (call for each in around for call in _calls(code, each.start, each.end)):
        defined = [each for each in declarations_of(unit, function, DeclarationKind.FUNCTION) if each[1].body]
        if len(defined) != 1 or not any(re.fullmatch(instance, each) for each in arguments):
            continue
        file, helper = defined[0]
        body = _FORWARDED.sub(r"\1", file.code[(helper.body or 0) + 1 : helper.end - 1])
        unknown = {words[-1] for words in split_commas(helper.declarator.template or ()) if words}
        text = _inlined(unit, body, helper.declarator.parameters, arguments, instance)
        if text and unknown.isdisjoint(identifiers(body)):
            yield start, end, text + "\n" * code.count("\n", start, end)


def _inlined(unit: Unit, body: str, parameters: Sequence[str], arguments: Sequence[str], instance: str) -> str | None:
    """The body on one line. Its own names get a suffix, so that they cannot hide the caller's."""
    statements = parse_statements(body, 0, len(body))
    declared = {each.name for one in statements for leaf in one.leaves() for each in read_declaration(leaf.text)}
    values, lines = {name: f"{name}_in_helper" for name in declared}, []
    for index, words in enumerate(split_commas(parameters)):
        words, default = (words[: words.index("=")], words[words.index("=") + 1 :]) if "=" in words else (words, [])
        name, given = words[-1], arguments[index] if index < len(arguments) else spell(default)
        type = spell([each for each in words[:-1] if each not in ("const", "&", "&&")])
        if "..." in words:
            body = re.sub(rf"\b{name}\s*\.\.\.", name, body)
            values[name] = ", ".join(arguments[index:])
        elif not given or not is_identifier(name):
            return None
        elif launched := re.fullmatch(instance, given):
            values[name] = launched[1]
        elif constant := _CONSTANT.fullmatch(given):
            body = re.sub(rf"decltype\s*\(\s*{name}\s*\)\s*::\s*value\b|\b{name}\s*\.\s*value\b", name, body)
            values[name] = wrapped(constant[1] or constant[2])
        elif NUMBER_TYPE.fullmatch(type) or (not is_identifier(given) and "*" not in type and members_of(unit, type)):
            values[name] = f"{name}_in_helper"
            lines.append(f"{type} {values[name]} = {given};")
        elif re.search(rf"(?<![\w.>]){name}\s*(?:[-+*/]?=(?!=)|\+\+|--)", body):
            return None
        else:
            values[name] = wrapped(given)
    body = re.sub(r"(?<![\w.])(?<!->)(?<!::)[A-Za-z_]\w*", lambda word: values.get(word[0], word[0]), body)
    return " ".join(("{", *lines, *body.split(), "}"))
