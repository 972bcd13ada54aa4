"""Finds the other builds that an edit bears on (architectures, NDEBUG, macros), and prepares a trial for each."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kopt_daemon.core.build import Binary, CompiledKernel, Program, VariantTrial, compiled_path
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.hardware import VERIFIED_BY_DEFAULT, arch_number
from kopt_daemon.core.outcome import MissedLine, Outcome
from kopt_daemon.core.source import Kernel, Project
from kopt_daemon.source.declarations.kernels import counterpart
from kopt_daemon.source.edits.operator_rules import operator_violation
from kopt_daemon.source.edits.rules import rule_violation
from kopt_daemon.source.preprocessing.expansion import SourceLine, expanded
from kopt_daemon.source.preprocessing.flags import architectures_for, flags_for
from kopt_daemon.source.preprocessing.macros import Lookup, Macro, evaluate_condition
from kopt_daemon.source.preprocessing.preprocessor import Directive, File, scan_directives
from kopt_daemon.source.preprocessing.unit import unit_in_context
from kopt_daemon.source.slices.slicing import kernel_key, slice_program
from kopt_daemon.source.text.tokens import identifiers, line_of, line_starts, tokens
from kopt_daemon.targets.cuda.candidate import prepare_candidate
from kopt_daemon.targets.cuda.coverage.repeats import as_compiled, without_repeats
from kopt_daemon.toolchain.nvcc import tests_suffix
from kopt_daemon.toolchain.nvrtc import compile_program, supported_architectures
from kopt_daemon.workload.prepare import prepare

_ARCH = "__CUDA_ARCH__"
_SET_BY_COMPILER = re.compile(r"defined|__(CUDACC|NVCC|CUDACC_RTC)__|__cplusplus|__has_\w+|__cpp_\w+|and|or|not")
_SLICED = re.compile(r'^#line (\d+) "(.*)"\n((?:(?!#line ).*\n)*)', re.MULTILINE)
_ASSERT = re.compile(r"\bassert\s*\([^;]*;")
_MARK = 7919013
_MOST_CHANGED_MACROS, _MOST_ASSIGNMENTS = 3, 2000

Assignment = tuple[tuple[str, int | None], ...]
"""Macros with their values; None leaves one undefined."""


class BuildVariant(NamedTuple):
    flags: tuple[str, ...]
    arch: str
    project: Project
    changed: tuple[SourceLine, ...]
    """Lines that this variant has and the project's own build has not, and that the edit adds, changes or drops."""

    @property
    def name(self) -> str:
        return " ".join(self.arch if flag.startswith(f"-D{_ARCH}=") else flag for flag in self.flags)


@dataclass(eq=False)
class _Conditional:
    """One `#if` with its `#elif`s and `#else`."""

    file: File
    outer: tuple[str, ...]
    """The conditions that enclose it."""
    directives: list[Directive] = field(default_factory=list)
    end: int = 0

    @property
    def text(self) -> str:
        return self.file.text[self.directives[0].start : self.end]

    def conditions(self) -> list[str]:
        """For each branch so far, what makes it the one that is compiled."""
        own = [each.condition for each in self.directives]
        return [" && ".join([*(f"!({each})" for each in own[:index]), f"({last})"]) for index, last in enumerate(own)]

    def branches(self) -> list[tuple[str, ...]]:
        """A missing `#else` is a branch too, except in an include guard or a default, which define what they test."""
        conditions = self.conditions()
        is_default = not set(_defined_in(self.text)).isdisjoint(identifiers(self.directives[0].argument))
        if self.directives[-1].keyword != "else" and not is_default:
            conditions.append(" && ".join(f"!({each.condition})" for each in self.directives))
        return [(*self.outer, each) for each in conditions]


def build_variants(original: CompiledKernel, candidate: CompiledKernel) -> list[BuildVariant]:
    """Those in which either kernel is other code than in the project's own build, and than in any earlier variant."""
    named = architectures_for(original.source.path, original.project)
    numbers = [10 * arch_number(arch) for arch in named] or [10 * each for each in VERIFIED_BY_DEFAULT]
    assignments = [each for side in (original, candidate) for each in _assignments(side, original, numbers)]
    if _asserts(original) != _asserts(candidate):
        is_release = any(
            each.startswith("NDEBUG") for each in flags_for(original.source.path, original.project).defines
        )
        assignments.append((("NDEBUG", None if is_release else 1),))
    if not assignments:
        return []
    usual = [_code(side, original.project, _own_arch(side)) for side in (original, candidate)]
    variants, asks = [], _asks_architecture(candidate) or None
    seen: set[object] = {(*map(_text, usual), *_launches(original, candidate, original.project), False, None)}
    for assignment in dict.fromkeys(assignments):
        number = dict(assignment).get(_ARCH)
        size, resized = (0, set()) if number else _made_up_size(assignment, (original, candidate), usual)
        flags, project = _with_macros(original.project, assignment, size or 1)
        arch = next((n for n in sorted(named) if number == 10 * arch_number(n)), f"sm_{(number or 0) // 10}")
        before, after = (_code(side, project, arch if number else _own_arch(side)) for side in (original, candidate))
        arch = arch if number else original.arch
        launches = _launches(original, candidate, original.project if number else project)
        key = (_text(before), _text(after), *launches, "NDEBUG" in dict(assignment), asks and number)
        if key not in seen:
            seen.add(key)
            changed = _only_in(after, before, usual[1]) or _only_in(before, after, usual[0])
            variants.append(BuildVariant(flags, arch, project, tuple(each for each in changed if each not in resized)))
    return variants


def _asks_architecture(side: CompiledKernel) -> bool:
    """Host code that does may decide otherwise on two architectures whose kernels are the same."""
    operator = side.builds[0].operator
    return bool(operator and re.search(r"ComputeCapability|(ptx|binary)Version", operator.host.program.text))


def _with_macros(project: Project, assignment: Assignment, one: int) -> tuple[tuple[str, ...], Project]:
    """`one` is given to each macro that the assignment sets to 1."""
    flags = tuple(
        f"-U{name}" if value is None else f"-D{name}={one if value == 1 else value}" for name, value in assignment
    )
    return flags, project.model_copy(update={"overrides": (*project.overrides, *flags)})


def _made_up_size(
    assignment: Assignment, sides: Sequence[CompiledKernel], usual: Sequence[dict[SourceLine, str]]
) -> tuple[int, set[SourceLine]]:
    """Where the macro only stands in for a number, as with `#ifdef WIDTH` and `#define TILE WIDTH`, no user means 1.
    Returns half or twice the usual number, or 0, and the lines that differ only by it and so need not run."""
    if 1 not in dict(assignment).values():
        return 0, set()
    project, numbers = _with_macros(sides[0].project, assignment, _MARK)[1], set[int]()
    resized, others = set(), set()
    for side, lines in zip(sides, usual, strict=True):
        for place, text in _code(side, project, _own_arch(side)).items():
            if not (alike := re.fullmatch(re.escape(text).replace(str(_MARK), r"(\d{1,9})"), lines.get(place, ""))):
                others.add(place)
            elif alike.groups():
                resized.add(place)
                numbers.update(map(int, alike.groups()))
    size = numbers.pop() if len(numbers) == 1 and min(numbers) > 1 else 0
    return size // 2 if size % 4 == 0 else 2 * size, resized - others


def _own_arch(side: CompiledKernel) -> str:
    """With the suffix that its code was given."""
    built = side.builds[0].binary.arch
    return built if built.startswith(side.arch) else side.arch


def _code(side: CompiledKernel, project: Project, arch: str) -> dict[SourceLine, str]:
    """The slice line by line. Empty where the variant has no such kernel."""
    kernel = counterpart(side.kernel.model_copy(update={"project": project}), side.source)
    text = slice_program(side.source, kernel, project, side.builds[0].program.names).text if kernel else ""
    lines: dict[SourceLine, str] = {}
    for word in (word for word in expanded(text, arch) if not word.is_directive):
        lines[word.place] = f"{lines.get(word.place, '')} {word}"
    return lines


def _text(lines: dict[SourceLine, str]) -> str:
    return "".join(lines.values())


def _launches(original: CompiledKernel, candidate: CompiledKernel, project: Project) -> list[str]:
    """Empty where the variant has no such kernel."""
    sides = (original, candidate)
    kernels = (counterpart(side.kernel.model_copy(update={"project": project}), side.source) for side in sides)
    return [kernel_key(side.source, each) if each else "" for side, each in zip(sides, kernels, strict=True)]


def _only_in(
    own: dict[SourceLine, str], other: dict[SourceLine, str], usual: dict[SourceLine, str]
) -> tuple[SourceLine, ...]:
    others = set(other.values())
    return tuple(place for place, text in own.items() if text != usual.get(place) and text not in others)


def _asserts(side: CompiledKernel) -> list[list[str]]:
    return [tokens(each) for each in _ASSERT.findall(side.builds[0].program.text)]


def _assignments(side: CompiledKernel, original: CompiledKernel, architectures: Sequence[int]) -> Iterator[Assignment]:
    own = 10 * arch_number(side.arch)
    groups = _relevant_groups(side, original)
    program = side.builds[0].program
    # Its branches for the suffix are in the usual build, and the others in those of other architectures.
    is_specific = _own_arch(side).endswith("a") and tests_suffix(program.text, side.arch)
    may_lack_suffix = is_specific and (not program.architectures or f"sm_{own // 10}" in program.architectures)
    given = {f"__CUDA_ARCH_FEAT_SM{own // 10}_ALL": 1} if is_specific else {}
    texts = (program.text, *(group.text for group in groups))
    if is_specific or _asks_architecture(side) or any(_ARCH in text for text in texts):
        yield from (((_ARCH, number),) for number in architectures if number != own or may_lack_suffix)
    for group in groups:
        lookup = group.file.macros_at(group.directives[0].start)
        found = (
            _satisfying(" && ".join(each), lookup, {_ARCH: own, **given}, architectures) for each in group.branches()
        )
        yield from (each for each in found if each and given.keys().isdisjoint(dict(each)))


def _relevant_groups(side: CompiledKernel, original: CompiledKernel) -> list[_Conditional]:
    """Those that overlap the slice or a new line, launch the kernel, or define a macro that any of these use."""
    text = side.builds[0].program.text
    sliced = [(name, int(first), int(first) + body.count("\n") - 1) for first, name, body in _SLICED.findall(text)]
    before = {view.path: set(view.text.splitlines()) for view in original.source.views()}
    units = [unit_in_context(view, side.project) for view in side.source.views()]
    files = {file.path: file for unit in units for file in (*unit.files, unit.main)}

    def is_touched(group: _Conditional) -> bool:
        file = group.file
        first, last = (line_of(file.text, offset) for offset in (group.directives[0].start, group.end))
        path = compiled_path(file.path)
        if any(SourceLine(name, 0).path == path and start <= last and first <= end for name, start, end in sliced):
            return True
        whole_lines = file.text[line_starts(file.text)[first - 1] : group.end].splitlines()[:-1]
        is_edited = file.path in before and not before[file.path].issuperset(whole_lines)
        return is_edited or side.kernel.name in identifiers(group.text)

    rest = [group for file in files.values() for group in _groups(file)]
    found, used = [], set(identifiers(text))
    fresh = list(filter(is_touched, rest))
    fresh += [group for group in rest if group not in fresh and not used.isdisjoint(_defined_in(group.text))]
    while fresh:
        found += fresh
        used.update(*(identifiers(each.argument) for group in fresh for each in group.directives))
        fresh = [group for group in rest if group not in found and not used.isdisjoint(_defined_in(group.text))]
    return found


def _groups(file: File) -> Iterator[_Conditional]:
    stack: list[_Conditional] = []
    for directive in scan_directives(file.text)[1] if re.search(r"#\s*if", file.text) else ():
        if directive.keyword in ("if", "ifdef", "ifndef"):
            stack.append(_Conditional(file, tuple(group.conditions()[-1] for group in stack), [directive]))
        elif directive.keyword.startswith("el") and stack:
            stack[-1].directives.append(directive)
        elif directive.keyword == "endif" and stack:
            stack[-1].end = directive.end
            yield stack.pop()


def _defined_in(text: str) -> list[str]:
    return re.findall(r"#[ \t]*define[ \t]+(\w+)", text)


def _satisfying(condition: str, lookup: Lookup, own: Mapping[str, int], architectures: Sequence[int]) -> Assignment:
    """The fewest macros to set so that the condition holds. Empty if it does already, or cannot.
    `own` are those that the compiler sets in the usual build."""
    names, pending = dict[str, None](), sorted(identifiers(condition))
    while pending:
        if (name := pending.pop()) not in names and not _SET_BY_COMPILER.fullmatch(name):
            names[name] = None
            pending += sorted(identifiers(" ".join(macro.body))) if (macro := lookup(name)) else ()
    literals = [int(word) for word in tokens(condition) if word.isascii() and word.isdigit()]
    values = dict.fromkeys((1, None, 0, *(each + step for each in literals for step in (0, 1, -1))))
    # Include guards are defined by now, which they were not when their own condition was met.
    guards = {name for name in names if f"(!defined({name}))" in condition and (m := lookup(name)) and not m.body}

    def holds(assignment: Assignment) -> bool:
        chosen = {**dict.fromkeys(guards), **own, **dict(assignment)}

        def with_chosen(name: str) -> Macro | None:
            if name not in chosen:
                return lookup(name)
            return None if chosen[name] is None else Macro(name, None, (str(chosen[name]),))

        return evaluate_condition(condition, with_chosen, lambda _: True).value

    trials = (
        tuple(zip(subset, choice, strict=True))
        for count in range(_MOST_CHANGED_MACROS + 1)
        for subset in itertools.combinations(names, count)
        for choice in itertools.product(*(architectures if name == _ARCH else values for name in subset))
    )
    return next(filter(holds, itertools.islice(trials, _MOST_ASSIGNMENTS)), ())


MAX_VARIANTS, _MANY_VARIANTS = 12, 3


def prepare_variants(original: CompiledKernel, candidate: CompiledKernel) -> tuple[VariantTrial, ...] | Outcome:
    """An `Outcome` is always `invalid`: the original compiles in some variant, and the candidate does not."""
    variants = build_variants(original, candidate)
    for variant in variants:  # Before anything compiles, since the rules keep a proposal from reading files.
        kernel = original.kernel.model_copy(update={"project": variant.project})
        if (twin := counterpart(kernel, original.source)) and (violation := _violation(original, twin, candidate)):
            return Outcome(verdict="invalid", reason=f"With {variant.name}: {violation}")
    usual = [BuildVariant((), arch, original.project, ()) for arch in _oldest(original)]
    for variant in (*usual, *(each for each in variants[:MAX_VARIANTS] if each.arch != original.arch)):
        if failure := _new_failure(original, candidate, variant):
            return Outcome(verdict="invalid", reason=f"It does not compile for {variant.arch}: {failure}")
    trials = []
    for index, variant in enumerate(_distinct(original, candidate, variants)):
        trial = _prepare(original, candidate, variant) if index < MAX_VARIANTS else None
        if isinstance(trial, Outcome):
            return trial.model_copy(update={"reason": f"With {variant.name}: {trial.reason}"})
        why = f"it is compiled only with {variant.name}, which cannot be run here"
        changed = tuple(MissedLine(file=place.path, line=place.line, why=why) for place in variant.changed)
        trials.append(VariantTrial(name=variant.name, pair=trial, changed=changed))
    return tuple(trials)


def _distinct(original: CompiledKernel, candidate: CompiledKernel, variants: list[BuildVariant]) -> list[BuildVariant]:
    """Macros in a shared header make many variants whose text differs and whose code does not."""
    if len(variants) < _MANY_VARIANTS:
        return variants
    sides, kept = (original, candidate), list[BuildVariant]()
    seen = [(as_compiled(*sides, original.project), _launches(*sides, original.project))]
    for variant in variants:
        code = None if variant.changed or len(kept) >= MAX_VARIANTS else as_compiled(*sides, variant.project)
        if (key := (code, _launches(*sides, variant.project))) not in seen or code is None:
            seen.append(key)
            kept.append(variant)
    return kept


def _violation(original: CompiledKernel, kernel: Kernel, candidate: CompiledKernel) -> str | None:
    """`kernel` is the original's, in a variant."""
    if not candidate.builds[0].operator:
        return rule_violation(original.source, kernel, candidate.source, None)
    return operator_violation(original.source, kernel, candidate.source)


def _oldest(original: CompiledKernel) -> Sequence[str]:
    """What builds for the project's oldest architecture builds for its newer ones."""
    named = architectures_for(original.source.path, original.project)
    return [arch for arch in [each for each in named if _is_supported(each)][:1] if arch != original.arch]


def _is_supported(arch: str) -> bool:
    return arch.rstrip("af") in supported_architectures()


def _new_failure(original: CompiledKernel, candidate: CompiledKernel, variant: BuildVariant) -> str | None:
    def sliced(side: CompiledKernel, names: Sequence[str]) -> Program | None:
        kernel = counterpart(side.kernel.model_copy(update={"project": variant.project}), side.source)
        return slice_program(side.source, kernel, variant.project, names) if kernel else None

    def failure(program: Program | None) -> str | None:
        if program is None:
            return f"`{candidate.kernel.name}` is not defined there"
        built = compile_program(program, variant.arch)
        return None if isinstance(built, Binary) else built.message

    instances = dict.fromkeys(build.program.names for build in candidate.builds if _is_supported(variant.arch))
    for before, after in ((sliced(original, names), sliced(candidate, names)) for names in instances):
        if before != after and (message := failure(after)) and not failure(before):
            return message
    return None


def _prepare(
    original: CompiledKernel, candidate: CompiledKernel, variant: BuildVariant
) -> tuple[CompiledKernel, CompiledKernel] | Outcome | None:
    """Another architecture's branches are compiled for this card. None if the variant cannot run on it."""
    kernel = counterpart(original.kernel.model_copy(update={"project": variant.project}), original.source)
    if kernel is None:
        return None
    try:
        before = prepare(original.source, kernel, variant.project, original.arch, original.card, is_timed=False)
    except InputError:
        return None
    if not before.builds:
        return None
    after = prepare_candidate(before, candidate.source.text, candidate.source.others)
    if isinstance(after, Outcome):
        return after if variant.arch == original.arch else None
    return without_repeats(before, after, (original, candidate))
