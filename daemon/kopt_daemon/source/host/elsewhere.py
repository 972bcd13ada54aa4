"""Functions of numbers that a launcher calls and another file defines, such as one that computes a grid."""

import re
from collections.abc import Iterator

from kopt_daemon.core.source import Project, Source
from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.outline import Declaration
from kopt_daemon.source.declarations.symbols import declarations_of
from kopt_daemon.source.host.values import NUMBER_TYPE
from kopt_daemon.source.preprocessing.macros import expand
from kopt_daemon.source.preprocessing.preprocessor import File
from kopt_daemon.source.preprocessing.unit import Unit, including_unit, recent_unit
from kopt_daemon.source.text.tokens import joined, split_commas, tokens

_QUALIFIERS = re.compile(r'\b(?:extern(?:\s*"[^"]*")?|inline|const|__host__)')
_NUMBER_PARAMETER = re.compile(rf"(?:const )?(?:{NUMBER_TYPE.pattern})(?: ?\w+)?")
_INEXACT = re.compile(r"(?:\bstd ?:: ?)?\b(log2|log10|pow)(?= ?\()")
"""The device's own can be one unit off where the host's are exact."""


def visible_functions(unit: Unit, name: str) -> list[tuple[File, Declaration]]:
    """The unit's own or, since a header may rely on what stands above its `#include`, its includer's."""
    if any(declarations_of(unit, name)) or not (top := including_unit(unit)):
        return list(declarations_of(unit, name, DeclarationKind.FUNCTION))
    own = {file.path for file in unit.files}
    return [pair for pair in declarations_of(top, name, DeclarationKind.FUNCTION) if pair[0].path not in own]


def undefined_calls(unit: Unit, code: str) -> Iterator[str]:
    """The functions that `code` calls which take and give numbers, and of which the unit has only a prototype."""
    for name in dict.fromkeys(re.findall(r"(?<![\w.>:])(\w+)\s*\(", code)):
        declared = visible_functions(unit, name)
        if len(declared) == 1 and not declared[0][1].declarator.has_body:
            file, prototype = declared[0]
            result = _QUALIFIERS.sub("", file.code[prototype.start : prototype.end].partition(name)[0]).strip()
            parameters = [joined(each) for each in split_commas(prototype.declarator.parameters)]
            if NUMBER_TYPE.fullmatch(result) and parameters and all(map(_NUMBER_PARAMETER.fullmatch, parameters)):
                yield name


def device_words(file: File, function: Declaration) -> list[str]:
    """A host function's tokens, with its macros expanded, in a form that compiles as device code."""
    written = re.sub(r'extern\s*"[^"]*"', "", file.code[function.start : function.end])
    return [each for each in expand(tokens(written), file.macros_at(function.start)) if each != "__host__"]


def definition_in(other: Source, name: str, project: Project | None) -> str | None:
    """With its macros expanded. None if it names anything else that its file declares, which could be any value."""
    unit = recent_unit(other, project)
    bodies = [each for file, each in declarations_of(unit, name, DeclarationKind.FUNCTION) if each.declarator.has_body]
    if len(bodies) != 1 or bodies[0] not in unit.declarations or bodies[0].scope:
        return None
    words = device_words(unit.main, bodies[0])
    is_alone = "static" not in words and not any(any(declarations_of(unit, each)) for each in set(words) - {name})
    return _INEXACT.sub(r"kopt::\1", joined(words)) if is_alone else None


def defined_elsewhere(unit: Unit, name: str) -> str | None:
    """The definition in the one file among the source's others that has it."""
    if name not in undefined_calls(unit, f"{name}()"):
        return None
    views = (view for view in unit.source.views()[1:] if name in view.text)
    found = [text for view in views if (text := definition_in(view, name, unit.project))]
    return found[0] if len(found) == 1 else None
