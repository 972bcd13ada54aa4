"""Finds the kernels that a file defines, and the explicit instantiations of templates."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.source import Kernel, Parameter, Project, Source, Span
from kopt_daemon.source.declarations.declarators import BUILT_IN_TYPES, QUALIFIERS, DeclarationKind, declared_name
from kopt_daemon.source.declarations.outline import Declaration
from kopt_daemon.source.declarations.statements import read_declaration
from kopt_daemon.source.preprocessing.macros import expand
from kopt_daemon.source.preprocessing.unit import Unit, load_unit
from kopt_daemon.source.text.brackets import read_call
from kopt_daemon.source.text.tokens import is_identifier, joined, line_of, spell, split_commas, tokens

_MAX_LISTED = 12


def find_kernels(source: Source, project: Project | None = None) -> tuple[Kernel, ...]:
    """Every active `__global__` definition, in order. `project` matters when its flags decide an `#if`."""
    return kernels_of(load_unit(source, project))


def select_kernels(
    source: Source, name: str | None = None, line: int | None = None, project: Project | None = None
) -> tuple[Kernel, ...]:
    """The kernels with this name, bare or qualified, whose definition covers this line."""
    kernels = find_kernels(source, project)
    if not kernels:
        raise InputError(f"{source.path} defines no __global__ kernel. Name the file that holds the kernel's body.")
    chosen = tuple(
        kernel
        for kernel in kernels
        if (name is None or name.partition("<")[0].strip() in (kernel.name, kernel.qualified_name))
        and (line is None or line_of(source.text, kernel.span.start) <= line <= line_of(source.text, kernel.span.end))
    )
    if not chosen:
        wanted = (f" named {name}" if name is not None else "") + (f" at line {line}" if line is not None else "")
        listed = ", ".join(f"{kernel.qualified_name} (line {kernel.line})" for kernel in kernels[:_MAX_LISTED])
        more = f" and {len(kernels) - _MAX_LISTED} more" if len(kernels) > _MAX_LISTED else ""
        raise InputError(f"{source.path} has no kernel{wanted}. Choose from: {listed}{more}.")
    return chosen


def counterpart(kernel: Kernel, edited: Source) -> Kernel | None:
    """The same kernel in another version of its file. Overloads are told apart by their parameters' types."""
    named = [each for each in find_kernels(edited, kernel.project) if each.qualified_name == kernel.qualified_name]
    alike = (each for each in named if parameter_types(each) == parameter_types(kernel))
    return next(alike, named[0] if named else None)


def parameter_types(kernel: Kernel) -> list[list[str]]:
    """The parameters' types as a caller sees them, without qualifiers."""
    return [[word for word in tokens(parameter.type) if word not in QUALIFIERS] for parameter in kernel.parameters]


@lru_cache(maxsize=16)
def kernels_of(unit: Unit) -> tuple[Kernel, ...]:
    defined = [each for each in unit.declarations if each.kind is DeclarationKind.KERNEL and each.declarator.has_body]
    templates = {(each.scope, each.declarator.names) for each in defined if each.declarator.template}
    return tuple(
        _kernel(unit, each)
        for each in defined
        if each.declarator.template != () or (each.scope, each.declarator.names) not in templates
    )


def _kernel(unit: Unit, declaration: Declaration) -> Kernel:
    declarator, text = declaration.declarator, unit.main.text
    name_span = _name_span(unit.main.code, declaration)
    return Kernel(
        file=unit.main.path,
        name=declarator.names[0],
        qualified_name="::".join((*declaration.scope, *declarator.qualifiers, declarator.names[0])),
        line=line_of(text, name_span.start),
        name_span=name_span,
        span=Span(start=declaration.start, end=declaration.end),
        parameters=_parameters(declarator.parameters),
        template_parameters=_parameters(declarator.template or ()),
        project=unit.project,
    )


def _name_span(code: str, declaration: Declaration) -> Span:
    """The name as written or, when a macro pastes it together, the first word of the definition."""
    name = declaration.declarator.names[0]
    words = list(re.finditer(r"([\w$]+)(\s*[(<])?", code[declaration.start : declaration.body or declaration.end]))
    named = [word for word in words if word[1] == name]
    word = next((word for word in named if word[2]), (named or words)[0])
    return Span(start=declaration.start + word.start(1), end=declaration.start + word.end(1))


@lru_cache(maxsize=1024)
def template_parameters_of(function: Declaration) -> list[tuple[Parameter, str]]:
    """Each with its default, which may be empty."""
    parts = filter(None, split_commas(function.declarator.template or ()))
    return [(_parameter(part), spell(part[part.index("=") + 1 :]) if "=" in part else "") for part in parts]


@lru_cache(maxsize=4096)
def _parameters(words: tuple[str, ...]) -> tuple[Parameter, ...]:
    return tuple(_parameter(part) for part in split_commas(words) if part and part != ["void"])


def _parameter(written: Sequence[str]) -> Parameter:
    words = list(written[: written.index("=")] if "=" in written else written)
    index = declared_name(words)
    typed = index is not None and any(
        word in BUILT_IN_TYPES or (is_identifier(word) and word not in QUALIFIERS | {"struct", "enum"})
        for word in words[:index]
    )
    if index is None or not typed or words[index - 1] == "::":
        return Parameter(name="", type=spell(words))
    before, after = words[:index], words[index + 1 :]
    if after[:1] == ["["] and after.count("[") == 1:
        after = ["*"]
    return Parameter(name=words[index], type=spell(before + after))


_HARNESS_WORDS = {"ref", "reference", "naive", "baseline", "original", "init", "fill", "check", "compare", "flush"}


def without_harness(source: Source, kernels: tuple[Kernel, ...]) -> tuple[Kernel, ...]:
    """In a standalone runner, all but the harness's kernels. In any other file, or if none would be left, all."""
    if not all(sign in source.text for sign in ("main", '"--warmup', '"--rounds')):
        return kernels
    return tuple(kernel for kernel in kernels if _HARNESS_WORDS.isdisjoint(_words(kernel.qualified_name))) or kernels


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


class Instantiation(NamedTuple):
    offset: int
    arguments: list[str]
    """The template arguments that it writes, then those that its parameter types show."""


def instantiations(
    unit: Unit, name: str, template_parameters: Sequence[str], parameter_types: Sequence[str]
) -> Iterator[Instantiation]:
    """Those of a function, a kernel or a class in the unit's main file, also where a macro makes them."""
    for declaration in (each for each in unit.declarations if each.kind is DeclarationKind.INSTANTIATION):
        written = declaration.expansion or unit.main.code[declaration.start : declaration.end]
        code = joined(expand(tokens(written), unit.main.macros_at(declaration.start)))
        if not (found := re.search(rf"\b{re.escape(name)}\s*(?=[<(])", code)):
            continue
        arguments, given = read_call(code, found.end())
        types = [next((each.type for each in read_declaration(text)), text) for text in given or ()]
        for parameter in template_parameters[len(arguments) :]:
            if (deduced := deduce(parameter, parameter_types, types)) is None:
                break
            arguments.append(deduced)
        yield Instantiation(declaration.start, arguments)


def deduce(name: str, parameter_types: Sequence[str], argument_types: Sequence[str | None]) -> str | None:
    """The type that a template parameter takes from the first argument that shows it."""
    for parameter, argument in zip(parameter_types, argument_types, strict=False):
        wanted, given = (
            [word for word in tokens(each or "") if word not in QUALIFIERS | {"&"}] for each in (parameter, argument)
        )
        if wanted.count(name) == 1:
            before, after = wanted[: wanted.index(name)], wanted[wanted.index(name) + 1 :]
            middle = given[len(before) : len(given) - len(after)]
            if middle and before + middle + after == given and "auto" not in middle:
                return spell(middle)
    return None


def signature(kernel: Kernel) -> str:
    """What tells overloads apart in a history."""
    return f"{kernel.qualified_name}({', '.join(' '.join(words) for words in parameter_types(kernel))})"
