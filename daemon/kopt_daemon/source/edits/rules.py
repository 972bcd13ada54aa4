"""What a candidate may change if it keeps the launch. `operator_rules` has the rules for one that replaces it."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, dropwhile
from pathlib import Path
from typing import NamedTuple

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.source import Kernel, Source
from kopt_daemon.source.annotations.parser import Annotations, read_annotations
from kopt_daemon.source.declarations.declarators import BUILT_IN_TYPES, QUALIFIERS, DeclarationKind
from kopt_daemon.source.declarations.kernels import counterpart
from kopt_daemon.source.declarations.symbols import Piece, symbols_of, usage_of
from kopt_daemon.source.edits.file_access import file_violation
from kopt_daemon.source.edits.geometry_locals import declared_locals
from kopt_daemon.source.edits.launch_names import at_site
from kopt_daemon.source.edits.launch_rules import callees, frozen_names, side_effect, split_launcher
from kopt_daemon.source.launches.fixed_geometry import fixed_geometry_reason
from kopt_daemon.source.launches.sites import find_launch_sites
from kopt_daemon.source.preprocessing.macros import expand
from kopt_daemon.source.preprocessing.preprocessor import blank_ranges
from kopt_daemon.source.preprocessing.unit import includers, load_unit
from kopt_daemon.source.text.brackets import split_list
from kopt_daemon.source.text.lines import differences
from kopt_daemon.source.text.tokens import join, line_of, spell, tokens

DEVICE_SPACES = frozenset({"__device__", "__constant__", "__shared__", "__managed__"})

_NOT_INITIALIZED_ON_HOST = DEVICE_SPACES | {"constexpr"}
_BEFORE_A_TYPE = ("static", "inline", "const", "std", "::")


class FileParts:
    """One text of a file, sorted into the kernel's own code, what it may use, and everything else."""

    def __init__(self, source: Source, kernel: Kernel) -> None:
        self.source, self.kernel = source, kernel
        self.unit = load_unit(source, kernel.project)
        self.symbols = symbols_of(self.unit)
        self.sites = find_launch_sites(source, kernel)
        self.is_home = source.path == kernel.file
        self.own = self.symbols.definition(kernel) if self.is_home else []
        self.pieces = [
            piece for piece in self.symbols.pieces if piece.file is self.unit.main and not self._is_own(piece)
        ]
        self.helpers = [piece for piece in self.pieces if _is_device_code(piece)]
        self.foreign = {
            piece: split_launcher(piece, kernel.name, self.sites) for piece in self.pieces if not _is_device_code(piece)
        }
        self.arithmetic = [(piece, each) for piece, launcher in self.foreign.items() for each in launcher.arithmetic]

    @cached_property
    def annotations(self) -> Annotations:
        return read_annotations(self.source, self.kernel)

    @cached_property
    def files(self) -> list["FileParts"]:
        """The kernel's own file, then the others that use the kernel."""
        return [self, *(FileParts(view, self.kernel) for view in self.source.views()[1:])]

    @property
    def launchers(self) -> list[tuple[int, int]]:
        return list({(piece.start, piece.end) for piece, _ in self.arithmetic})

    def _is_own(self, piece: Piece) -> bool:
        is_prototype = piece.kind is DeclarationKind.KERNEL and not piece.declarator.has_body
        is_instance = is_prototype or piece.kind is DeclarationKind.INSTANTIATION
        return piece in self.own or (self.is_home and is_instance and piece.names == (self.kernel.name,))

    def changed_helpers(self, other: "FileParts") -> list[Piece]:
        """Helpers that the other version lacks in this form."""
        others = Counter((piece.scope, piece.fingerprint) for piece in other.helpers)
        extra = Counter((piece.scope, piece.fingerprint) for piece in self.helpers) - others
        return [piece for piece in self.helpers if (piece.scope, piece.fingerprint) in extra]


def _is_device_code(piece: Piece) -> bool:
    """Whether the piece runs nothing on the host by being there."""
    declarator, words = piece.declarator, usage_of(piece.text).names
    if piece.declaration is None or declarator.kind in (DeclarationKind.OTHER, DeclarationKind.USING_NAMESPACE):
        return True
    if not declarator.on_device or declarator.kind in (DeclarationKind.KERNEL, DeclarationKind.INSTANTIATION):
        return False
    if declarator.kind is DeclarationKind.TYPE:
        declares_object = declarator.has_body and "typedef" not in words and tokens(piece.text)[-2] not in ("}", ")")
        return piece.device_text == piece.text and not declares_object
    if _is_host_constant(piece):
        first = next((word for word in tokens(piece.text) if word not in _BEFORE_A_TYPE), "")
        return first in BUILT_IN_TYPES or first.endswith("_t") or first in ("dim3", "uint", "auto")
    return not ("__attribute__" in words and words & {"constructor", "destructor"})


def _is_host_constant(piece: Piece) -> bool:
    """A variable whose initializer the host may run."""
    return piece.kind is DeclarationKind.VARIABLE and usage_of(piece.text).names.isdisjoint(_NOT_INITIALIZED_ON_HOST)


_ONLY_GEOMETRY = "On the host, only the launch and the int or dim3 variables that feed it may change."


def rule_violation(original: Source, kernel: Kernel, candidate: Source, fixed: str | None = None) -> str | None:
    """Why the candidate is not an acceptable new version of the files, and what to do instead; None if it is one.

    `fixed` is the plan's reason for holding the geometry, if it has one.
    """
    try:
        if violation := file_violation(original, candidate, kernel.project):
            return violation
        edited = counterpart(kernel, candidate)
    except InputError as error:
        return str(error)
    if edited is None:
        return f"The candidate does not define the kernel {kernel.name}. Keep its name and its signature."
    old, new = FileParts(original, kernel), FileParts(candidate, edited)
    violations = chain(*(check(old, new) for check in _CHECKS), _geometry(old, new, fixed))
    return next(chain(violations, frozen_names(original, kernel, candidate, edited)), None)


def _signature(old: FileParts, new: FileParts) -> Iterator[str]:
    def form(kernel: Kernel) -> list[tuple[str, list[str]]]:
        return [(each.name, _seen_by_caller(each.type)) for each in kernel.template_parameters + kernel.parameters]

    parameters = ", ".join(f"{each.type} {each.name}" for each in old.kernel.parameters)
    if form(old.kernel) != form(new.kernel):
        template = ", ".join(f"{each.type} {each.name}" for each in old.kernel.template_parameters)
        signature = (f"template <{template}> " if template else "") + f"{old.kernel.name}({parameters})"
        yield f"The kernel's signature changed. Keep `{signature}`; only __restrict__ may be added."


def _argument_types(old: FileParts, new: FileParts) -> Iterator[str]:
    types = old.symbols.needs((), " ".join(each.type for each in old.kernel.parameters))
    for piece in (each for each in old.changed_helpers(new) if each in types):
        if piece.names and piece.kind not in (DeclarationKind.FUNCTION, DeclarationKind.USING_NAMESPACE):
            yield f"{piece.names[0]} is part of the kernel's signature, so it must stay as it is."


def _seen_by_caller(written: str) -> list[str]:
    """A type without the qualifiers of the parameter itself, and with `const` in one place."""
    pointee, star, rest = written.rpartition("*")
    words = sorted(tokens(pointee), key=lambda word: word != "const")
    return [*words, star, *(word for word in tokens(rest) if word not in QUALIFIERS)]


def _annotations(old: FileParts, new: FileParts) -> Iterator[str]:
    before, after = ([re.sub("<<<.*>>>", "", line) for line in each.annotations.lines] for each in (old, new))
    if after and before != after:
        yield "The `// kopt:` annotations changed, and a candidate never sets its own test. Leave them as they are."


def _host_code(old: FileParts, new: FileParts) -> Iterator[str]:
    remaining = dict(old.foreign)
    by_form = {(piece.scope, *launcher.fixed): piece for piece, launcher in old.foreign.items()}
    for piece, launcher in new.foreign.items():
        if same := by_form.get((piece.scope, *launcher.fixed)):
            remaining.pop(same, None)
            continue
        label, line = _label(piece), line_of(new.source.text, piece.start)
        before = next((each for each in remaining if each.names == piece.names and each.kind == piece.kind), None)
        if piece.kind is DeclarationKind.KERNEL:
            yield f"The candidate {'changes' if before else 'adds'} the kernel {label}. Change only {old.kernel.name}."
        elif before:
            difference = _difference(old.foreign[before].fixed, launcher.fixed)
            yield f"The host code of {label} changed: {difference}. {_ONLY_GEOMETRY}"
        else:
            yield (
                f"Line {line} adds host code ({label}). Helpers must be __device__ or constexpr, a struct's member "
                f"functions too, and constants constexpr. {_ONLY_GEOMETRY}"
            )
    kept = {(piece.scope, *launcher.fixed) for piece, launcher in new.foreign.items()}
    for piece, launcher in remaining.items():
        if (piece.scope, *launcher.fixed) not in kept:
            yield f"The candidate removes {_label(piece)}. Keep all host code and the other kernels as they are."


def _label(piece: Piece) -> str:
    return piece.names[0] if piece.names else f"`{spell(tokens(piece.text)[:8])}`"


def _difference(before: list[str], after: list[str]) -> str:
    start, end, new_start, new_end = next(differences(before, after), (0, 0, 0, 0))
    old, new = spell(before[max(start - 4, 0) : end + 4][:30]), spell(after[max(new_start - 4, 0) : new_end + 4][:30])
    return f"`{old}` became `{new}`"


def _hidden_code(old: FileParts, new: FileParts) -> Iterator[str]:
    """Code that kopt would not compile, and so not verify, but that the user's own build might."""
    for name in ("__CUDACC_RTC__", "__CUDACC_RTC_MINIMAL__"):
        if new.source.text.count(name) > old.source.text.count(name):
            yield f"The candidate tests {name}, so nvcc would build other code than was verified. Remove the test."
    device = [(piece.start, piece.end) for piece in new.own + new.helpers if piece.declaration]
    known = {usage_of(old.source.text[start:end]).fingerprint for start, end in old.unit.main.inactive}
    main = new.unit.main
    for start, end in main.inactive:
        hidden = new.source.text[start:end]
        is_seen = main.all_code[start:end].strip() or any(first < start < last for first, last in device)
        has_code = tokens(re.sub(r"(?m)^\s*#\s*(if|el|endif|error|define).*", "", hidden))
        if has_code and not is_seen and usage_of(hidden).fingerprint not in known:
            line = line_of(new.source.text, start)
            yield f"The #if branch at line {line} is inactive, so its new code cannot be verified. Remove it."


def _unknown_macros(old: FileParts, new: FileParts) -> Iterator[str]:
    """A macro from a header that kopt did not find could stand for anything, and is in no slice."""
    before, after = Counter(_unexplained(old)), Counter(_unexplained(new))
    for verb, calls in (("adds", after - before), ("removes", before - after)):
        for call in calls:
            yield f"The candidate {verb} `{call}`, whose meaning kopt cannot see. Leave such macros as they are."


def _unexplained(version: FileParts) -> Iterator[str]:
    main, symbols = version.unit.main, version.symbols
    known = [(piece.start, piece.end) for piece in symbols.pieces if piece.file is main]
    known += [part for scope in symbols.scopes[main] for part in (scope.opening, scope.closing)]
    lines = blank_ranges(main.all_code, known).split("\n")
    yield from (spell(words) for line in lines if (words := tokens(line.strip("; \r"))))
    for piece in version.helpers:
        leading = re.match(r"([A-Z][A-Z_\d]{3,}|_Pragma)\b[^\n]*\n", piece.text) if piece.declaration else None
        if leading and not symbols.named(leading[1]) and not main.macros_at(piece.start)(leading[1]):
            yield leading[1]


def _other_files(old: FileParts, new: FileParts) -> Iterator[str]:
    """Outside the kernel's own file, nothing but its launches may change."""
    for before, after in zip(old.files[1:], new.files[1:], strict=True):
        name = Path(after.source.path).name
        kept, found = (tokens(blank_ranges(each.source.text, each.launchers)) for each in (before, after))
        yield from (f"In {name}: {each}" for each in chain(_host_code(before, after), _hidden_code(before, after)))
        if found != kept:
            yield f"In {name}, {_difference(kept, found)}. Only the launches of {old.kernel.name} may change there."
        declared = (each for launcher in after.launchers for each in declared_locals(after.unit.main.code, launcher))
        given = usage_of(before.unit.main.code).names | {each.name for each in declared}
        for each in usage_of(" ".join(text for _, text in after.arithmetic)).names - given:
            if new.symbols.named(each) and not after.symbols.named(each):
                yield f"{name} cannot see `{each}`, which its launch uses. Write the value there instead."


def _shared_code(old: FileParts, new: FileParts) -> Iterator[str]:
    """A changed macro, constant or helper must not reach any code but the kernel and its launch."""
    for version, other in ((old, new), (new, old)):
        changed = [each for each in version.changed_helpers(other) if version is old or _can_rebind(each)]
        always_kept = version.symbols.needs(())
        for user in _other_users(version) if changed else ():
            used = version.symbols.needs((), user.code) - always_kept
            for piece in changed:
                if piece in used and piece.start < user.end and (version is old or _is_named(piece, user.code, used)):
                    yield (
                        f"{_label(piece)} is also used by {user.name}, which must not change. "
                        f"Leave it as it was, and give the version for {old.kernel.name} a new name."
                    )


def private_helpers(source: Source, kernel: Kernel) -> list[Piece]:
    """The functions in the kernel's file that only it uses, which a candidate may therefore change."""
    version = FileParts(source, kernel)
    needed = version.symbols.needs(version.own)
    functions = [each for each in version.helpers if each in needed and each.is_function and each.declarator.has_body]
    for user in _other_users(version) if functions else ():
        used = version.symbols.needs((), user.code)
        functions = [each for each in functions if each not in used or each.start >= user.end]
    return [each for each in functions if each.declaration and each.declaration.expansion is None]


def _can_rebind(piece: Piece) -> bool:
    """A new macro or overload changes what existing code means; a new constant or type cannot."""
    return piece.declaration is None or piece.kind is DeclarationKind.FUNCTION


def _is_named(piece: Piece, code: str, used: set[Piece]) -> bool:
    """A variable that happens to have a new function's name is not affected by it."""
    texts = (code, *(each.text for each in used - {piece}))
    return not piece.is_function or any(piece.names[0] in usage_of(text).calls for text in texts)


class _User(NamedTuple):
    name: str
    code: str
    end: int
    """Only what stands above this offset of the file can affect it."""


def _other_users(version: FileParts) -> Iterator[_User]:
    """Each piece of code that must keep its meaning."""
    for piece, launcher in version.foreign.items():
        yield _User(_label(piece), join(launcher.fixed), piece.end)
    for include in version.unit.main.includes:
        if include.file:
            yield _User(include.name, include.file.text, include.directive.start)
    end, own = len(version.source.text), Path(version.source.path).resolve()
    known = {Path(other.path) for other in version.source.others}
    for other in version.files[1:]:
        from_own = list(dropwhile(lambda file: Path(file.path) != own, other.unit.files))
        if from_own:
            headers = (file for file in from_own[1:] if Path(file.path) not in known | {own})
            yield from (_User(Path(file.path).name, file.code, end) for file in headers)
            yield from (_User(_label(piece), join(each.fixed), end) for piece, each in other.foreign.items())
            yield from (_User(_label(piece), piece.text, end) for piece in other.helpers if piece.declaration)
    for includer, _ in includers(version.source.path, version.kernel.project):
        if Path(includer.path) not in known:
            yield _User(includer.path, includer.text, end)


def _arithmetic(old: FileParts, new: FileParts) -> Iterator[str]:
    changed = new.changed_helpers(old)
    for before, after in zip(old.files, new.files, strict=True):
        yield from _side_effects(before, after, changed)


def _side_effects(old: FileParts, new: FileParts, changed: list[Piece]) -> Iterator[str]:
    written = {tuple(tokens(each)) for _, each in old.arithmetic}
    given = [(piece.end, each) for piece, each in old.arithmetic]
    given += [(site.span.start, argument.text) for site in old.sites for argument in site.arguments]
    trusted = {name for at, each in given for name in callees(expand(tokens(each), old.unit.main.macros_at(at)))}
    trusted -= {name for piece in changed for name in piece.names}
    expressions = [(piece, each) for piece, each in new.arithmetic if changed or tuple(tokens(each)) not in written]
    for piece in changed if new.is_home else ():
        if _is_host_constant(piece):
            value = re.sub(r"\w+\s*(\[[^]]*\]\s*)*=(?!=)|;\s*$", " ", piece.text)
            expressions.append((piece, re.sub(rf"\b({'|'.join(piece.names)})\b", " ", value)))
    for piece, expression in expressions:
        if culprit := side_effect(expression, piece, new.symbols, trusted):
            yield (
                f"`{' '.join(expression.split())}` runs on the host and uses `{culprit}`, which may have side effects. "
                "Use plain integer arithmetic, min and max."
            )


def _geometry(old: FileParts, new: FileParts, fixed: str | None) -> Iterator[str]:
    if _launch_form(old) == _launch_form(new):
        return
    if reason := fixed or fixed_geometry_reason(old.source, old.kernel):
        yield f"The launch geometry must stay as it is, because {reason}. Keep the grid, the block and the shared size."
    elif new.annotations.launch and not all(_follows(file, new.annotations.launch.text) for file in new.files):
        yield "The launch differs from `// kopt: launch`, and an annotation fixes what is verified. Keep them alike."


def _launch_form(home: FileParts) -> list[object]:
    """The launch's annotation, and in each file its arithmetic with all that this uses."""
    form: list[object] = [tokens(home.annotations.launch.text if home.annotations.launch else "")]
    for version in home.files:
        arithmetic = [each for _, each in version.arithmetic]
        in_macros = [each.text for site in version.sites if site.in_macro for each in (site.grid, site.block)]
        used = version.symbols.needs((), " ".join(arithmetic + in_macros), host=True) - version.symbols.needs(())
        form += [[tokens(each) for each in arithmetic], sorted(piece.fingerprint for piece in used)]
    return form


def _follows(version: FileParts, launch: str) -> bool:
    written = " ".join(join(tokens(each)) for _, each in version.arithmetic)
    values = [value for value in split_list(launch) if value != "0"]
    wanted = (at_site(value, version.kernel, site) for site in version.sites for value in values)
    return all(value and join(tokens(value.removeprefix("dim3"))) in written for value in wanted)


COMMON_CHECKS = (_argument_types, _annotations, _host_code, _hidden_code, _unknown_macros, _other_files, _shared_code)
_CHECKS = (_signature, *COMMON_CHECKS, _arithmetic)
