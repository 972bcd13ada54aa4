"""Finds launches that go through a variable, a forwarding helper or a call of the runtime.

Each stands in a copy of the file in which it is written out, so it can be followed like any other, but not rewritten.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

from kopt_daemon.core.source import Kernel, Source
from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.outline import Declaration
from kopt_daemon.source.declarations.statements import parse_statements, read_declaration
from kopt_daemon.source.declarations.symbols import declarations_of, members_of
from kopt_daemon.source.host.names import listed_values
from kopt_daemon.source.host.scope import function_at
from kopt_daemon.source.host.values import NUMBER_TYPE
from kopt_daemon.source.launches.runtime_calls import launches_by_calls
from kopt_daemon.source.launches.sites import LaunchSite, find_launch_sites, launch_sites_of, launches_by_macros
from kopt_daemon.source.preprocessing.preprocessor import File
from kopt_daemon.source.preprocessing.unit import Unit, recent_unit
from kopt_daemon.source.text.brackets import call_arguments, closing, wrapped
from kopt_daemon.source.text.lines import Replacement
from kopt_daemon.source.text.tokens import identifiers, is_identifier, spell, split_commas, tokens

_MOST_LAUNCHES = 64
_INSTANCE = r"&?\s*((?:\w+\s*::\s*)*{name}\s*(?:<[^;{{}}]*>)?)"
_STATEMENT_CALL = re.compile(r"(?:(?<=[;{})])|(?<=\belse))\s*((?:\w+\s*::\s*)*(\w+)\s*\()")
_FORWARDED = re.compile(r"(?:std\s*::\s*)?(?:forward\s*<[^;]*?>|move)\s*\(\s*(\w+)\s*\)")


def indirect_launches(source: Source, kernel: Kernel) -> Iterator[LaunchSite]:
    """Also those that macros make."""
    yield from launches_by_macros(source, kernel)
    if kernel.name not in source.text:
        return
    unit, instance = recent_unit(source, kernel.project), _INSTANCE.format(name=re.escape(kernel.name))
    yield from launches_by_calls(source, kernel, instance)
    for found in (_through_variables(unit, instance), _through_helpers(unit, kernel.name, instance)):
        for start, end, text in islice(found, _MOST_LAUNCHES):
            copy = source.edited(source.text[:start] + text + source.text[end:])
            yield from (each for each in find_launch_sites(copy, kernel) if 0 <= each.span.start - start < len(text))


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
    for call in _STATEMENT_CALL.finditer(code):
        end = closing(code, call.end() - 1) + 1
        if name not in code[call.end() : end] or not (semicolon := re.compile(r"\s*;").match(code, end)):
            continue
        arguments = call_arguments(code, call.end() - 1)
        defined = [each for each in declarations_of(unit, call[2], DeclarationKind.FUNCTION) if each[1].body]
        if len(defined) != 1 or not any(re.fullmatch(instance, each) for each in arguments):
            continue
        if text := _inlined(unit, *defined[0], [" ".join(each.split()) for each in arguments], instance):
            yield call.start(1), semicolon.end(), text + "\n" * code.count("\n", call.start(1), semicolon.end())


def _inlined(unit: Unit, file: File, helper: Declaration, arguments: Sequence[str], instance: str) -> str | None:
    """The helper's body on one line. Its own names get a suffix, so that they cannot hide the caller's."""
    assert helper.body
    body = _FORWARDED.sub(r"\1", file.code[helper.body + 1 : helper.end - 1])
    statements = parse_statements(body, 0, len(body))
    declared = {each.name for one in statements for leaf in one.leaves() for each in read_declaration(leaf.text)}
    values, lines = {name: f"{name}_in_helper" for name in declared}, []
    parameters = split_commas(helper.declarator.parameters)
    for index, words in enumerate(parameters):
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
        elif NUMBER_TYPE.fullmatch(type):
            values[name] = f"{name}_in_helper"
            lines.append(f"{type} {values[name]} = {given};")
        elif listed := listed_values(given):
            for member, value in zip(members_of(unit, type), listed, strict=False):
                body = re.sub(rf"\b{name}\s*\.\s*{member.name}\b", f"{name}_{member.name}_in_helper", body)
                lines.append(f"{member.type} {name}_{member.name}_in_helper = {value};")
            if name in identifiers(body):
                return None
        elif re.search(rf"(?<![\w.>]){name}\s*(?:[-+*/]?=(?!=)|\+\+|--)", body):
            return None
        else:
            values[name] = wrapped(given)
    unknown = {words[-1] for words in split_commas(helper.declarator.template or ()) if words}
    if not unknown.isdisjoint(identifiers(body)) or "#" in tokens(file.text[helper.body : helper.end]):
        return None
    body = re.sub(r"(?<![\w.])(?<!->)(?<!::)[A-Za-z_]\w*", lambda word: values.get(word[0], word[0]), body)
    return " ".join(("{", *lines, *body.split(), "}"))
