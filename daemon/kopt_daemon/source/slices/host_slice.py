"""Cuts out the host code that a candidate puts in place of a launch, with what it needs, for a host compiler."""

import re
from collections.abc import Collection, Iterator, Sequence

from kopt_daemon.core.build import Program
from kopt_daemon.core.source import Project, Source
from kopt_daemon.source.declarations.declarators import DeclarationKind, declared_name
from kopt_daemon.source.declarations.symbols import Piece, Symbols, symbols_of, usage_of
from kopt_daemon.source.preprocessing.expansion import Token, expanded
from kopt_daemon.source.preprocessing.preprocessor import blank_ranges
from kopt_daemon.source.preprocessing.unit import Unit, unit_in_context
from kopt_daemon.source.slices.slicing import Renderer, libraries_of, located, tested_around
from kopt_daemon.source.text.tokens import closing, identifiers, is_identifier, matching_opener, split_commas, tokens

_KERNEL = DeclarationKind.KERNEL
_ARCH_DEFINITION = re.compile(r"(?m)^#define __CUDA_ARCH\w* .*")


def host_slice(
    source: Source, project: Project, kernels: Collection[str], entry: str, *, is_whole: bool, is_original: bool = False
) -> Program:
    """Unless it `is_whole`, it lacks what only the kernels' bodies need. Only an original may write to globals."""
    unit = unit_in_context(source, project)
    symbols = symbols_of(unit)
    launched = {piece for name in kernels for piece in symbols.named(name, _KERNEL)}
    conditions = "\n".join(each.argument for file in unit.files for group in file.open_groups for each in group)
    kept = launched | symbols.needs(launched if is_whole else (), conditions)
    code = "\n".join((entry, *(piece.text.partition("{")[0] for piece in launched)))

    def needed() -> set[Piece]:
        # An original may choose among kernels.
        launched.update(each for name in identifiers(code) if is_original for each in symbols.named(name, _KERNEL))
        return launched | symbols.needs((), code, host=True) | symbols.needs((), tested_around(unit, kept))

    while more := needed() - kept:
        kept |= more
        headings = (piece.text.partition("{")[0] for piece in launched if is_original)
        code = "\n".join((code, *headings, *(_host_text(piece, code) for piece in kept - launched)))
    text = f'{_HostRenderer(unit, symbols, kept, code, is_original).text()}#line 1 "kopt"\n{entry}\n'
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
    def __init__(self, unit: Unit, symbols: Symbols, kept: Collection[Piece], code: str, may_write: bool) -> None:
        super().__init__(unit, symbols, kept, code)
        self._code, self._may_write = code, may_write

    def _piece(self, piece: Piece) -> str:
        text = _host_text(piece, self._code)
        if piece.kind is DeclarationKind.VARIABLE and not (piece.declarator.on_device or self._may_write):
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
    words = _with_kernels_defined(words)
    result, position = list[Token](), 0
    for start, opening, end in device_functions(words):
        heading = list(words[start:opening])
        if "__global__" in heading:
            names = _name_parameters(heading)
            listed = ("".join(form.format(*each) for each in names) for form in ("(void*)&{}{}, ", "sizeof({}){}, "))
            body = "void* kopt_arguments[] = {{{} 0}}; size_t kopt_sizes[] = {{{} 0}};".format(*listed)
            body += " kopt_launch_caller(kopt_arguments, kopt_sizes);"
        elif {"__host__", "constexpr"}.isdisjoint(heading):
            body = "__builtin_trap();"
        else:
            continue
        result += [*words[position:start], *heading, *(Token(a, words[opening].place) for a in ("{", *tokens(body)))]
        position = end
    return [*result, *words[position:]]


def _with_kernels_defined(words: Sequence[Token]) -> list[Token]:
    """The first prototype of a kernel that another file defines gets a body."""
    result, headings = list(words), []
    for start in (at for at, word in enumerate(words) if word == "__global__"):
        end = next((at for at in range(start, len(words)) if words[at] in ("{", ";")), start)
        if words[end - 1] == ")" and "template" not in words[max(start - 2, 0) : start]:
            headings.append((words[matching_opener(words, end - 1) - 1], end))
    defined = {name for name, end in headings if words[end] == "{"}
    for end in sorted({name: end for name, end in reversed(headings) if name not in defined}.values(), reverse=True):
        result[end : end + 1] = (Token(each, words[end].place) for each in "{}")
    return result


def _name_parameters(heading: list[Token]) -> list[tuple[str, str]]:
    """Gives each a name in the heading, and returns that with `...` for a pack."""
    lists = (at for at, word in enumerate(heading) if word == "(" and closing(heading, at) >= len(heading) - 2)
    if (opening := next(lists, None)) is None:
        return []  # The compiler says what is wrong.
    names, at = list[tuple[str, str]](), opening + 1
    for part in split_commas(heading[at : closing(heading, opening)]):
        if part and part != ["void"]:
            index = declared_name(part)
            is_named = index and not set(part[:index]) <= {"const", "struct"} and part[index - 1] != "::"
            name = part[index] if index and is_named and "*" not in part[index:][:2] else f"kopt_unnamed{len(names)}"
            if name not in part:
                heading.insert(at + [*part, "="].index("="), Token(name, heading[at].place))
                at += 1
            names.append((name, "..." * ("..." in part)))
        at += len(part) + 1
    return names


def with_plain_calls(words: Sequence[Token]) -> list[Token]:
    """`kernel<<<...>>>(...)` as g++ can take it."""
    result = list(words)
    for at in reversed(range(len(result))):
        first = at + (2 if result[at : at + 2] == ["<<", "<"] else 1)
        if "".join(result[at:first]) != "<<<" or result[at - 1] == "operator":
            continue
        last = first
        while last < len(result) and result[last : last + 4] != [">", ">", ">", "("]:
            last = (closing(result, last) if result[last] in ("(", "[", "{") else last) + 1
        if last < len(result):
            start, end = _callee_start(result, at), closing(result, last + 3) + 1
            opening, comma, final = (
                [Token(word, result[place].place) for word in tokens(text)]
                for text, place in (("(__cudaPushCallConfiguration(", start), ("),", start), (")", end - 1))
            )
            configuration = [Token(word, result[start].place) for word in result[first:last]]
            result[start:end] = [*opening, *configuration, *comma, *result[start:at], *result[last + 3 : end], *final]
    return result


def _callee_start(words: Sequence[str], end: int) -> int:
    """Of `ops::scale<4>`, `table[i].kernel`, `pick(n)` or `(*kernel)`."""
    while end > 0 and words[end - 1] in (")", "]", ">"):
        end = matching_opener(words, end - 1)
        if words[end] == "(" and not _is_name(words[end - 1]) and words[end - 1] not in ("]", ">"):
            return end
    if end < 3 or not _is_name(words[end - 1]):
        return end
    if words[end - 2] == "::" and not (_is_name(words[end - 3]) or words[end - 3] == ">"):
        return end - 2
    return _callee_start(words, end - 2) if words[end - 2] in ("::", ".", "->") else end - 1


def _is_name(word: str) -> bool:
    return is_identifier(word) and word not in ("if", "else", "for", "while", "do", "return")
