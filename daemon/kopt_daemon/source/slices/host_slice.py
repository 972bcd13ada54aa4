"""Cuts out the host code that a candidate puts in place of a launch, with what it needs, for a host compiler."""

import re
from collections.abc import Collection, Iterator, Sequence

from kopt_daemon.core.build import Program
from kopt_daemon.core.source import Project, Source
from kopt_daemon.source.declarations.declarators import DeclarationKind, declared_name
from kopt_daemon.source.declarations.symbols import Piece, Symbols, symbols_of, usage_of
from kopt_daemon.source.launches.sites import launch_sites_of
from kopt_daemon.source.preprocessing.expansion import Token, expanded
from kopt_daemon.source.preprocessing.preprocessor import blank_ranges
from kopt_daemon.source.preprocessing.unit import Unit, load_unit, unit_in_context
from kopt_daemon.source.slices.slicing import Renderer, libraries_of, located, tested_around
from kopt_daemon.source.text.lines import apply_replacements
from kopt_daemon.source.text.tokens import closing, split_commas, tokens

_ARCH_DEFINITION = re.compile(r"(?m)^#define __CUDA_ARCH\w* .*")


def host_slice(source: Source, project: Project, kernels: Collection[str], entry: str, *, is_whole: bool) -> Program:
    """Unless it `is_whole`, it lacks what only the kernels' bodies need."""
    unit = unit_in_context(source, project)
    symbols = symbols_of(unit)
    launched = {piece for name in kernels for piece in symbols.named(name, DeclarationKind.KERNEL)}
    conditions = "\n".join(each.argument for file in unit.files for group in file.open_groups for each in group)
    kept = launched | symbols.needs(launched if is_whole else (), conditions)
    code = "\n".join((entry, *(piece.text.partition("{")[0] for piece in launched)))
    while more := (symbols.needs((), code, host=True) | symbols.needs((), tested_around(unit, kept))) - kept:
        kept |= more
        code = "\n".join((code, *(_host_text(piece, code) for piece in kept - launched)))
    text = f'{_HostRenderer(unit, symbols, kept, code).text()}#line 1 "kopt"\n{entry}\n'
    return Program(text=text, names=(), flags=unit.flags.options, libraries=libraries_of(unit))


def _host_text(piece: Piece, user: str) -> str:
    """A class keeps only those host functions that are named, since the others may need any library."""
    named = {*usage_of(user).names, *piece.names, "operator"}
    written = (each for each in piece.members if each.declaration and each.declaration.expansion is None)
    hosted = [each for each in written if each.kind is DeclarationKind.FUNCTION and not each.declarator.on_device]
    while more := {name for each in hosted if each.names[0] in named for name in usage_of(each.text).names} - named:
        named |= more
    unused = (each for each in hosted if each.names[0] not in named)
    return blank_ranges(piece.text, [(each.start - piece.start, each.end - piece.start) for each in unused])


class _HostRenderer(Renderer):
    def __init__(self, unit: Unit, symbols: Symbols, kept: Collection[Piece], code: str) -> None:
        super().__init__(unit, symbols, kept, code)
        self._code = code

    def _piece(self, piece: Piece) -> str:
        text = _host_text(piece, self._code)
        if piece.kind is DeclarationKind.VARIABLE and not piece.declarator.on_device:
            # The rest of the program would see a write. `const` goes before the name, so that it binds to a pointer.
            text = re.sub(rf"(?<!const )\b(?={'|'.join(piece.names)}\b)", "const ", text, count=1)
        elif text == piece.device_text and piece.declarator.on_device:
            return super()._piece(piece)
        return located(piece.file, piece.start, text)


def host_words(program: Program) -> tuple[Token, ...]:
    """As the host's pass of a compiler sees it, without directives."""
    words = expanded(f"#undef __CUDA_ARCH__\n{_ARCH_DEFINITION.sub('', program.text)}", "host")
    return tuple(each for each in words if not each.is_directive or each.startswith("#pragma pack"))


def device_functions(words: Sequence[Token]) -> Iterator[tuple[int, int, int]]:
    """Where the heading of each function or lambda that a GPU can run starts, and where its body opens and closes."""
    index = start = 0
    while index < len(words):
        if words[index] in (";", "{", "}"):
            start = index + 1
        elif words[index] in ("__global__", "__device__"):
            while index < len(words) and words[index] not in ("{", ";"):
                index = (closing(words, index) if words[index] == "(" else index) + 1
            heading = words[start:index]
            if index < len(words) and words[index] == "{" and ")" in heading and heading[-1] not in ("=", "]"):
                yield start, index, (index := closing(words, index))
            start = index + 1
        index += 1


def without_device_code(words: Sequence[Token]) -> list[Token]:
    """A kernel's body becomes a call that records its launch, and that of a function for the GPU alone a trap."""
    result, position = list[Token](), 0
    for start, opening, end in device_functions(words):
        heading = words[start:opening]
        if "__global__" in heading:
            body = f"void* kopt_arguments[] = {{{''.join(_addresses(heading))} 0}}; kopt_launch_caller(kopt_arguments);"
        elif {"__host__", "constexpr"}.isdisjoint(heading):
            body = "__builtin_trap();"
        else:
            continue
        result += [*words[position : opening + 1], *(Token(each, words[opening].place) for each in tokens(body))]
        position = end
    return [*result, *words[position:]]


def _addresses(heading: Sequence[str]) -> Iterator[str]:
    """An unnamed parameter does not compile here, which leaves the code to nvcc."""
    opening = next(at for at, word in enumerate(heading) if word == "(" and closing(heading, at) >= len(heading) - 2)
    for part in split_commas(heading[opening + 1 : closing(heading, opening)]):
        if part and part != ["void"]:
            index = declared_name(part)
            yield f"(void*)&{'' if index is None else part[index]}{'...' * ('...' in part)}, "


def with_plain_calls(text: str) -> str:
    """`kernel<<<...>>>(...)` as g++ can take it."""
    replacements = []
    for site in launch_sites_of(load_unit(Source(path="host.cu", text=text), None)):
        start, end = site.configuration.start, site.configuration.end
        callee = text[site.span.start : start].rstrip().removesuffix("<<<")
        call = f"{callee}{text[text.index('(', end) : site.span.end]}"
        replacements.append(
            (site.span.start, site.span.end, f"(__cudaPushCallConfiguration({text[start:end]}), {call})")
        )
    return apply_replacements(text, replacements)
