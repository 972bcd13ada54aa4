"""Which declarations and macros a piece of code needs. Names are matched bare, so it errs towards keeping too much."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

from kopt_daemon.core.base import closure, digest
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.source import Kernel
from kopt_daemon.source.declarations.declarators import (
    BUILT_IN_TYPES,
    QUALIFIERS,
    DeclarationKind,
    Declarator,
    declared_name,
)
from kopt_daemon.source.declarations.outline import Declaration, Scope, outline
from kopt_daemon.source.declarations.statements import Declared, data_members, read_declaration
from kopt_daemon.source.preprocessing.headers import is_library_namespace, is_library_switch
from kopt_daemon.source.preprocessing.macros import Lookup, Macro, expand, parse_macro
from kopt_daemon.source.preprocessing.preprocessor import File, blank_ranges
from kopt_daemon.source.preprocessing.unit import Unit
from kopt_daemon.source.text.brackets import closing, split_list
from kopt_daemon.source.text.tokens import identifiers, is_identifier, spell, split_commas, tokens

VECTOR = re.compile(r"(?:u?(?:char|short|int|long|longlong)|float|double|dim)([1-4])")
_MAX_ALIASES = 4
_CONSTRUCTION = re.compile(r"([\w:<> ]*?) ?([({])(.*)[)}]")
_COPY = re.compile(r"(\w+)\s*\(\s*(?:\([\w\s]*\)\s*)?(\w+)\s*\)")


class NameUsage(NamedTuple):
    names: frozenset[str]
    calls: frozenset[str]
    fingerprint: str


@lru_cache(maxsize=16384)
def usage_of(code: str) -> NameUsage:
    words = tokens(code)
    names = frozenset(filter(is_identifier, set(words)))
    calls = frozenset(word for word, after in pairwise(words) if after in ("(", "<") and word in names)
    return NameUsage(names, calls, digest("\0".join(words)))


@dataclass(eq=False)
class Piece:
    """A top-level declaration, or a `#define` or `#undef`."""

    file: File
    start: int
    end: int
    names: tuple[str, ...]
    declaration: Declaration | None = None

    @property
    def kind(self) -> DeclarationKind:
        return self.declarator.kind

    @property
    def declarator(self) -> Declarator:
        return self.declaration.declarator if self.declaration else Declarator(DeclarationKind.OTHER)

    @property
    def scope(self) -> tuple[str, ...]:
        return self.declaration.scope if self.declaration else ()

    @property
    def is_function(self) -> bool:
        return self.declarator.is_function

    @property
    def overload(self) -> tuple[object, ...]:
        """What tells a function from its namesakes."""
        parts = split_commas(self.declarator.parameters)
        types = [[word for word in part[: declared_name(part)] if word not in QUALIFIERS] for part in parts]
        words = tokens(self.text.partition("(")[0])
        is_special = self.declarator.template == () or self.names == ("operator",)
        suffix = words[words.index(self.names[0]) :] if is_special and self.names[0] in words else None
        return self.declarator.qualifiers, types, suffix

    @property
    def fingerprint(self) -> str:
        return usage_of(self.text).fingerprint

    @cached_property
    def text(self) -> str:
        return (self.declaration and self.declaration.expansion) or self.file.live_text[self.start : self.end]

    @cached_property
    def members(self) -> list["Piece"]:
        """The declarations inside a class."""
        if self.declaration is None or self.declaration.body is None or self.kind is not DeclarationKind.TYPE:
            return []
        inside = outline(self.file, self.file.all_code, self.declaration.body + 1, self.end).declarations
        return [Piece(self.file, each.start, each.end, each.declarator.names, each) for each in inside]

    @cached_property
    def device_text(self) -> str:
        """`text`, less a class's host-only member functions."""
        written = (each for each in self.members if each.declaration and each.declaration.expansion is None)
        hosted = (each for each in written if each.kind is DeclarationKind.FUNCTION and not each.declarator.on_device)
        return blank_ranges(self.text, [(each.start - self.start, each.end - self.start) for each in hosted])


class Symbols:
    def __init__(self, files: Iterable[File]) -> None:
        self.pieces: list[Piece] = []
        self.scopes: dict[File, list[Scope]] = {}
        for file in files:
            declarations, self.scopes[file] = outline(file, file.all_code)
            self.pieces += [Piece(file, each.start, each.end, each.declarator.names, each) for each in declarations]
            macros = ((each, parse_macro(each.argument)) for each in file.definitions)
            self.pieces += [Piece(file, each.start, each.end, (macro.name,)) for each, macro in macros if macro]
        self._namespaces = {name for scopes in self.scopes.values() for scope in scopes for name in scope.names}
        self._by_trigger: dict[str, list[Piece]] = defaultdict(list)
        for piece in self.pieces:
            for trigger in self._triggers(piece):
                self._by_trigger[trigger].append(piece)

    def named(self, name: str, kind: DeclarationKind | None = None) -> list[Piece]:
        return [piece for piece in self._by_trigger.get(name, ()) if kind is None or piece.kind is kind]

    def definition(self, kernel: Kernel) -> list[Piece]:
        """The kernel's own piece first; then, for a template, its prototypes and specializations."""
        kernels = self.named(kernel.name, DeclarationKind.KERNEL)
        own = [piece for piece in kernels if piece.start == kernel.span.start and piece.file.path == kernel.file]
        if not own:
            raise InputError(f"{kernel.file} no longer defines {kernel.name} at line {kernel.line}. Try again.")
        related = (piece for piece in kernels if piece is not own[-1] and _completes(piece, own[-1]))
        return [own[-1], *related]

    def needs(self, pieces: Iterable[Piece], code: str = "", host: bool = False) -> set[Piece]:
        """The pieces, with all that they and `code` use. With `host`, host functions and variables count too."""
        roots = [*pieces, *self.named(""), *self._used_by(code, None, host)]
        return closure(roots, lambda piece: self._used_by(piece.device_text, piece, host))

    def _used_by(self, text: str, user: Piece | None, host: bool) -> Iterable[Piece]:
        usage = usage_of(text)
        names = usage.names | {name[5:] for name in usage.calls if name.startswith("make_")}
        if user is not None and user.declaration is not None:
            host = host and not user.declarator.on_device
            if "##" in closure(names & user.file.macros.versions.keys(), user.file.macros.words_of):
                names |= names_in_expansion(text, user.file.macros_at(user.start))
        for name in names & self._by_trigger.keys():
            is_function = any(each.is_function and not each.scope for each in self._by_trigger[name])
            for piece in self._by_trigger[name]:
                declarator = piece.declarator
                if is_function and user and declarator.kind is DeclarationKind.TYPE and _is_hidden(piece, user, names):
                    continue  # Such as a library's `hash` class, beside the project's function of that name.
                is_host_use = host and (declarator.kind is not DeclarationKind.FUNCTION or name in usage.calls)
                if (declarator.on_device or is_host_use) and declarator.kind is not DeclarationKind.KERNEL:
                    yield piece

    def _triggers(self, piece: Piece) -> Iterable[str]:
        """The names whose use makes the piece needed. The empty name is always in use."""
        declarator = piece.declarator
        if piece.declaration is None:
            return (*piece.names, "") if is_library_switch(piece.names[0]) else piece.names
        if declarator.kind is DeclarationKind.USING_NAMESPACE:
            is_own = not self._namespaces.isdisjoint(declarator.names[-1:])
            return ("",) if is_own or is_library_namespace("::".join(declarator.names)) else ()
        owner = declarator.qualifiers[-1:]
        if declarator.kind is DeclarationKind.FUNCTION and not self._namespaces.issuperset(owner):
            return owner if declarator.on_device else ()
        if declarator.names == ("operator",):
            return _operand_types(declarator) or ("",) if declarator.on_device else ()
        return () if declarator.kind is DeclarationKind.INSTANTIATION else declarator.names


def _is_hidden(piece: Piece, user: Piece, names: Collection[str]) -> bool:
    """Whether it is in a namespace that the user neither names nor stands in."""
    scopes = set(filter(None, piece.scope))
    return bool(scopes and user.declaration) and scopes.isdisjoint((*names, *user.scope))


def names_in_expansion(code: str, lookup: Lookup) -> set[str]:
    """Its words once it is expanded, and the macros on the way, whose names may be pasted together."""
    met = set()

    def noting(name: str) -> Macro | None:
        met.add(name)
        return lookup(name)

    return {*expand(tokens(code), noting), *filter(lookup, met)}


@lru_cache(maxsize=8)
def symbols_of(unit: Unit, with_headers: bool = True) -> Symbols:
    return Symbols(unit.files if with_headers else [unit.main])


def _completes(piece: Piece, kernel: Piece) -> bool:
    if kernel.declarator.qualifiers:  # `void space::name()` defines only what is declared there.
        return not piece.declarator.has_body and piece.scope[-1:] == kernel.declarator.qualifiers[-1:]
    if piece.scope != kernel.scope:
        return False
    if piece.declarator.template == ():
        return bool(kernel.declarator.template)
    if piece.declarator.has_body:
        # The same kernel, written again for another architecture.
        return not piece.file.code[piece.start : piece.end].strip()
    counts = {len(split_commas(each.declarator.parameters)) for each in (piece, kernel)}
    return bool(piece.declarator.template and kernel.declarator.template) and len(counts) == 1


def _operand_types(declarator: Declarator) -> set[str]:
    words = {word for part in split_commas(declarator.parameters) for word in part[: max(len(part) - 1, 1)]}
    return set(identifiers(" ".join(words - BUILT_IN_TYPES - QUALIFIERS - set(declarator.template or ()))))


def declarations_of(unit: Unit, name: str, kind: DeclarationKind | None = None) -> Iterator[tuple[File, Declaration]]:
    """The top-level declarations of a name in a file and its headers, or those of one kind."""
    found = _looked_up(unit)
    if name not in found:
        found[name] = [
            (file, each) for file in unit.files if name in file.code for each in _by_name(file).get(name, ())
        ]
    return ((file, each) for file, each in found[name] if kind in (None, each.kind))


@lru_cache(maxsize=32)
def _looked_up(_unit: Unit) -> dict[str, list[tuple[File, Declaration]]]:
    return {}


def initializers(unit: Unit, type: str, value: str) -> dict[str, str]:
    """What each member is given by `{a, b}`, `make_int2(a, b)`, or a constructor that only copies its arguments."""
    made = _CONSTRUCTION.fullmatch(value)
    if not made or " = " in value or closing(value, made.start(2)) != len(value) - 1:
        return {}
    if any(declarations_of(unit, made[1], DeclarationKind.FUNCTION)):
        return {}
    type, items = made[1].removeprefix("make_") or type, split_list(made[3])
    name = _type_name(type)
    bodies = (file.code[each.body : each.end] for file, each in declarations_of(unit, name, DeclarationKind.TYPE))
    constructors = re.findall(rf"\b{re.escape(name)}\s*\(([^()]*)\)\s*(?::([^;{{}}]*))?(\{{\s*\}})?", " ".join(bodies))
    if not constructors:
        names = [each.name for each in members_of(unit, type)]
        return dict(zip(names, items, strict=False)) if len(items) <= len(names) and type != "dim3" else {}
    for parameters, copies, is_empty in constructors:
        names = [each.name for parameter in split_list(parameters) for each in read_declaration(parameter)]
        if len(names) == len(items) and is_empty:
            given = dict(zip(names, items, strict=True))
            pairs = (_COPY.fullmatch(each) for each in split_list(copies))
            return {each[1]: given[each[2]] for each in pairs if each and each[2] in given}
    return {}


def _type_name(written: str) -> str:
    """Without its namespace and template arguments."""
    return next((word for word in reversed(tokens(written.partition("<")[0])) if is_identifier(word)), "")


def members_of(unit: Unit, written: str, aliases: int = 0) -> list[Declared]:
    name = _type_name(written)
    if not name or aliases > _MAX_ALIASES:
        return []
    if (vector := VECTOR.fullmatch(name)) and "*" not in written:
        type = next((each for each in ("char", "float", "double") if each in name), "int")
        return [Declared(axis, type, None, False) for axis in "xyzw"[: int(vector[1])]]
    for file, declaration in declarations_of(unit, name):
        text = file.code[declaration.start : declaration.end]
        if declaration.kind is not DeclarationKind.TYPE or re.search(r"\b(enum|union)\b", text.partition("{")[0]):
            continue
        if declaration.body is not None:
            body = file.code[declaration.body + 1 : closing(file.code, declaration.body)]
            return [] if re.search(r"\b(private|protected)\b", body) else data_members(body)
        if alias := re.match(rf"typedef\s([^*]*)\b{name}\s*;|using\s+{name}\s*=([^*]*);", text):
            return members_of(unit, alias[1] or alias[2], aliases + 1)
    return []


@lru_cache(maxsize=1024)
def parameters_of(function: Declaration) -> list[Declared | None]:
    parts = [part for part in split_commas(function.declarator.parameters) if part != ["void"]]
    return [next(iter(read_declaration(spell(part))), None) for part in parts]


@lru_cache(maxsize=256)
def _by_name(file: File) -> dict[str, list[Declaration]]:
    index = defaultdict(list)
    for declaration in outline(file, file.code).declarations:
        for name in declaration.declarator.names:
            index[name].append(declaration)
    return index
