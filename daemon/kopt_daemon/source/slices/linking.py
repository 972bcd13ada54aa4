"""Finds the device functions that a slice only declares in the project's other `.cu` files, as `nvcc -rdc` would."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from kopt_daemon.core.errors import InputError
from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.symbols import Piece, symbols_of
from kopt_daemon.source.preprocessing.preprocessor import File, file_stamp
from kopt_daemon.source.preprocessing.unit import Unit, load_unit
from kopt_daemon.source.text.decoding import read_bytes
from kopt_daemon.source.text.files import read_source
from kopt_daemon.source.text.tokens import identifiers, split_commas

_HEADING = re.compile(r"(?m)^([^;{}()\n]{0,200}?)\b(\w+)\s*\([^;{}]{0,2000}\)\s*(?:const\s*)?\{")
_NOT_LINKED = re.compile(r"\b(?:static|inline|__forceinline__|__global__)\b")
_PROTOTYPE = re.compile(r"__device__[^;{}()]*?\b(\w+)\s*\([^;{}]*\)\s*(?:const\s*)?;")
_MOST_FILES = 200


@dataclass(frozen=True)
class LinkedUnit:
    unit: Unit
    pieces: set[Piece]
    """Without the declarations that an earlier unit has brought."""
    called: dict[Piece, str]
    """The definitions that other units call, each with the text to write for it."""
    clashes: list[str]
    """Its private names that an earlier unit has too."""


def _is_device_function(piece: Piece) -> bool:
    return piece.kind is DeclarationKind.FUNCTION and piece.declarator.on_device


def _specifiers(piece: Piece) -> frozenset[str]:
    return identifiers(re.split(r"[(={]", piece.text, maxsplit=1)[0])


def _is_private(piece: Piece) -> bool:
    """Whether another unit may have something else of its name."""
    is_named = piece.kind in (DeclarationKind.VARIABLE, DeclarationKind.TYPE)
    return is_named or (piece.is_function and not _specifiers(piece).isdisjoint(("static", "inline")))


def _undefined(pieces: Collection[Piece]) -> list[Piece]:
    """Prototypes, a class's own included, whose name no piece defines."""
    functions = [each for piece in pieces for each in (piece, *piece.members) if _is_device_function(each)]
    defined = {each.names for each in functions if each.declarator.has_body}
    return [each for each in functions if each.names not in defined and each.declarator.template is None]


@lru_cache(maxsize=1024)
def _defined_in(path: Path, _stamp: tuple[int, int]) -> frozenset[str]:
    """The functions that its text seems to define for other files."""
    with suppress(InputError):
        headings = _HEADING.findall(read_bytes(path).decode("latin-1"))
        return frozenset(name for before, name in headings if not _NOT_LINKED.search(before))
    return frozenset()


def _near(user: Unit, declaring: str) -> list[Path]:
    """The other `.cu` files beside the user or a prototype's file, and in the `src` beside that file's folder."""
    own, header = Path(user.source.path).resolve(), Path(declaring).resolve()
    folders = dict.fromkeys((own.parent, header.parent, header.parent.parent / "src"))
    return [file for folder in folders for file in sorted(folder.glob("*.cu"))[:_MOST_FILES] if file != own]


def linked_texts(unit: Unit) -> dict[str, str]:
    """The files that any of its kernels may be linked with. Most units have none, which is found without parsing."""
    declaring = (file for file in unit.files if "__device__" in file.text)
    if not any(_may_link(unit, file) for file in declaring):
        return {}
    return {file.path: file.text for each in linked_units(unit, symbols_of(unit).pieces) for file in each.unit.files}


def _may_link(unit: Unit, file: File) -> bool:
    names = _prototypes(file)
    return bool(names) and any(names & _defined_in(each, file_stamp(each)) for each in _near(unit, file.path))


@lru_cache(maxsize=1024)
def _prototypes(file: File) -> frozenset[str]:
    return frozenset(_PROTOTYPE.findall(file.code))


def _definitions(user: Unit, prototype: Piece) -> tuple[Unit, list[Piece]] | None:
    """Of several files that have some, only one that is named like the prototype's counts."""
    files, stem = _near(user, prototype.file.path), Path(prototype.file.path).stem
    found = {}
    for file in (each for each in files if not _defined_in(each, file_stamp(each)).isdisjoint(prototype.names)):
        with suppress(InputError):
            unit = load_unit(read_source(file), user.project)
            functions = (each for each in symbols_of(unit).pieces if each.names == prototype.names)
            bodies = (each for each in functions if _is_device_function(each) and each.declarator.has_body)
            if pieces := [each for each in bodies if not _is_private(each)]:
                found[file] = unit, pieces
    chosen = [found[file] for file in found if len(found) == 1 or file.stem == stem]
    return chosen[0] if len(chosen) == 1 else None


def _as_called(definition: Piece, prototype: Piece) -> str:
    """As under the linker, it is not inlined, and with C linkage it may lack a `const` that its prototype has."""
    text = definition.device_text.replace("__device__", "__device__ __noinline__", 1)
    heading = re.match(r'extern\s*"C"[^(]*\(([^()]*)\)', text)
    declared = split_commas(prototype.declarator.parameters)
    if not heading or len(written := heading[1].split(",")) != len(declared):
        return text
    pairs = zip(written, declared, strict=True)
    parameters = ("const " * (words[:1] == ["const"] and "const" not in identifiers(own)) + own for own, words in pairs)
    return text[: heading.start(1)] + ",".join(parameters) + text[heading.end(1) :]


def _place(piece: Piece) -> tuple[str, int]:
    return piece.file.path, piece.start


def _has_own_state(pieces: Iterable[Piece], known: Collection[tuple[str, int]]) -> bool:
    """kopt fills and compares only the variables that the kernel's own unit declares."""
    variables = (each for each in pieces if each.kind is DeclarationKind.VARIABLE and _place(each) not in known)
    return any(_specifiers(each).isdisjoint(("const", "constexpr")) for each in variables)


def linked_units(unit: Unit, kept: Collection[Piece]) -> Iterator[LinkedUnit]:
    """What defines the functions that `kept` lacks, and those that the definitions lack in turn."""
    needed: dict[str, tuple[Unit, set[Piece], dict[Piece, str]]] = {}
    waiting, asked = [(unit, each) for each in _undefined(kept)], set()
    visible = {_place(each) for each in symbols_of(unit).pieces} if waiting else set()
    while waiting:
        user, prototype = waiting.pop()
        if prototype.names in asked:
            continue
        asked.add(prototype.names)
        if (found := _definitions(user, prototype)) is None:
            continue
        other, pieces, called = needed.get(found[0].source.path, (found[0], set(), {}))
        if not _has_own_state(more := symbols_of(other).needs(found[1]), visible):
            called |= {each: _as_called(each, prototype) for each in found[1]}
            needed[other.source.path] = other, pieces | more, called
            waiting += [(other, each) for each in _undefined(more)]
    written = [each for each in kept if each.declaration] if needed else []
    for other, pieces, called in (needed[path] for path in sorted(needed)):
        places = set(map(_place, written))
        types = {each.fingerprint for each in written if each.kind is DeclarationKind.TYPE}
        new = {each for each in pieces if _place(each) not in places and each.fingerprint not in types}
        private = {name for each in new if _is_private(each) for name in each.names}
        clashes = private.intersection(name for each in written for name in each.names)
        yield LinkedUnit(other, new, called, sorted(clashes))
        written += [each for each in new if each.declaration]
