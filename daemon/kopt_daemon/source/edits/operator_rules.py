"""What a candidate may change if it puts host code in place of the launch: several kernels, a workspace, dispatch."""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

from kopt_daemon.core.base import closure
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.source import Kernel, Source
from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.kernels import counterpart
from kopt_daemon.source.declarations.symbols import Piece, usage_of
from kopt_daemon.source.edits.file_access import file_violation
from kopt_daemon.source.edits.geometry_locals import MUTATIONS
from kopt_daemon.source.edits.launch_regions import match_regions
from kopt_daemon.source.edits.launch_rules import LauncherParts, frozen_names, side_effect
from kopt_daemon.source.edits.rules import COMMON_CHECKS, FileParts
from kopt_daemon.source.launches.sites import LaunchSite
from kopt_daemon.source.preprocessing.preprocessor import Range
from kopt_daemon.source.text.tokens import identifiers, tokens

_CALLABLE = (DeclarationKind.KERNEL, DeclarationKind.FUNCTION, DeclarationKind.TYPE)


class LaunchRegion(NamedTuple):
    """Where a launch of the original went: a part of one of the candidate's files."""

    source: Source
    span: Range
    kernels: tuple[str, ...]
    """Those that it names, itself or through the functions that it calls."""


def operator_regions(
    original: Source, kernel: Kernel, candidate: Source, edited: Kernel
) -> dict[LaunchSite, LaunchRegion]:
    """Raises `InputError` with why the candidate is not an acceptable new version of the files."""
    old, new = FileParts(original, kernel), FileParts(candidate, edited)
    spans = dict(pair for before, after in zip(old.files, new.files, strict=True) for pair in _carve(before, after))
    if len(spans) < sum(len(each.sites) for each in old.files):
        raise InputError(f"Host code that launches {kernel.name} is gone or has another signature. Keep both.")
    added = _take_additions(old, new)
    regions, used = {}, set()
    for site, (source, (start, end)) in spans.items():
        called = _called(new, source.text[start:end])
        kernels = (each.names[0] for each in called if each.kind is DeclarationKind.KERNEL)
        regions[site] = LaunchRegion(source, (start, end), tuple(sorted(set(kernels))))
        used |= called
        _refuse(_shared_variables(new, [each for each in called if each.is_function or each in added]))
    unused = (each.names[0] for each in added if each not in used)
    _refuse(
        f"No launch reaches {name}. Keep {kernel.name} as the main kernel, and add no unused code." for name in unused
    )
    _refuse(chain(*(check(old, new) for check in COMMON_CHECKS), frozen_names(original, kernel, candidate, edited)))
    return regions


def operator_violation(original: Source, kernel: Kernel, candidate: Source) -> str | None:
    try:
        if violation := file_violation(original, candidate, kernel.project):
            return violation
        if (edited := counterpart(kernel, candidate)) is None:
            return f"The candidate does not define the kernel {kernel.name}. Keep its name."
        operator_regions(original, kernel, candidate, edited)
    except InputError as error:
        return str(error)
    return None


def _refuse(violations: Iterator[str]) -> None:
    if violation := next(violations, None):
        raise InputError(violation)


def _carve(old: FileParts, new: FileParts) -> Iterator[tuple[LaunchSite, tuple[Source, Range]]]:
    """Finds each launch's region, and leaves the regions out of what the common checks hold fixed."""
    old.arithmetic, new.arithmetic = [], []
    for piece in list(old.foreign):
        sites = [site for site in old.sites if piece.start <= site.span.start < piece.end]
        namesakes = (each for each in new.foreign if (each.scope, each.names) == (piece.scope, piece.names))
        if not sites or (edited := next((each for each in namesakes if each.overload == piece.overload), None)) is None:
            continue
        _refuse(_impure_arguments(old, piece, sites))
        fixed, regions, private = match_regions(piece, sites, edited, old.kernel.name)
        expressions = [text for local in private for text in local.expressions]
        _refuse(_impure(new, edited, [text for text in expressions if text not in piece.text]))
        expressions += [new.source.text[start:end] for start, end in regions]
        for parts, own, texts in ((old, piece, [""]), (new, edited, expressions)):
            parts.foreign[own] = LauncherParts(fixed, texts)
            parts.arithmetic += [(own, text) for text in texts]
        yield from ((site, (new.source, span)) for site, span in zip(sites, regions, strict=True))


def _impure_arguments(old: FileParts, piece: Piece, sites: Sequence[LaunchSite]) -> Iterator[str]:
    """The new code may evaluate an argument any number of times. A method or a library's function is taken to read."""
    for line, argument in ((site.line, each.text) for site in sites for each in site.arguments):
        words = tokens(argument)
        reading = {after for before, after in pairwise(words) if before in (".", "->", "::")}
        if not MUTATIONS.isdisjoint(words) or side_effect(argument, piece, old.symbols, reading | {"reinterpret_cast"}):
            yield f"`{argument}` at line {line} may have a side effect, so only that launch's geometry may change."


def _impure(new: FileParts, piece: Piece, expressions: Sequence[str]) -> Iterator[str]:
    for expression in expressions:
        if culprit := side_effect(expression, piece, new.symbols, set()):
            shown = " ".join(expression.split())
            yield f"`{shown}` uses `{culprit}`, which may have side effects. Move it to the launch."


def _take_additions(old: FileParts, new: FileParts) -> list[Piece]:
    """New kernels, host functions and classes count as the kernel's helpers, if no other code can mean them."""
    known = identifiers(" ".join(file.text for parts in old.files for file in parts.unit.files))
    added = [each for each in new.foreign if each.kind in _CALLABLE and known.isdisjoint(each.names)]
    added = [each for each in added if each.kind is not DeclarationKind.TYPE or tokens(each.text)[-2] == "}"]
    for piece in added:
        if piece.kind is not DeclarationKind.KERNEL and not {"#", "__attribute__"}.isdisjoint(tokens(piece.text)):
            raise InputError(f"The host code of {piece.names[0]} holds a directive or an attribute. Remove that.")
        del new.foreign[piece]
    new.helpers += added
    return added


def _called(new: FileParts, code: str) -> set[Piece]:
    """The kernels, functions and types that host code names, through macros too, but not those that kernels call."""

    def named(text: str) -> Iterator[Piece]:
        pieces = (piece for name in usage_of(text).names for piece in new.symbols.named(name))
        return (each for each in pieces if each.kind in _CALLABLE or each.declaration is None)

    return closure(named(code), lambda piece: () if piece.kind is DeclarationKind.KERNEL else named(piece.text))


def _shared_variables(new: FileParts, pieces: Sequence[Piece]) -> Iterator[str]:
    """The rest of the program could change them. The recorder itself watches a function's static variables."""
    bodies = {each.names[0]: each.text.partition("{")[2] for each in pieces if each.kind is not DeclarationKind.KERNEL}
    for name, body in bodies.items():
        variables = (
            each for word in usage_of(body).names for each in new.symbols.named(word, DeclarationKind.VARIABLE)
        )
        changing = (each for each in variables if usage_of(each.text).names.isdisjoint(("const", "constexpr")))
        yield from (f"{name} names the variable `{each.names[0]}`. Pass its value instead." for each in changing)
