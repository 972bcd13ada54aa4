"""Writes the kernel that stands for a row of launches, and its launch in their place. See workload/sequence.py."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import combinations, pairwise
from pathlib import Path
from typing import NamedTuple

import jinja2

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.launch import LaunchSequence, SequenceStep
from kopt_daemon.core.lexicon import COMMENT, only_code, without_comments
from kopt_daemon.core.source import FileChange, Kernel, Source
from kopt_daemon.program.fusion.neighbours import HostStep, Row
from kopt_daemon.program.fusion.pointers import hides_pointers, is_private, is_unseen, is_whole, macro_names
from kopt_daemon.search.tuner.body import KernelBody, mentions, unused_name
from kopt_daemon.source.annotations.lines import lines_for
from kopt_daemon.source.annotations.project_tables import table_lines
from kopt_daemon.source.declarations.kernels import find_kernels
from kopt_daemon.source.declarations.symbols import symbols_of
from kopt_daemon.source.text.brackets import replace_names, strip_casts
from kopt_daemon.source.text.lines import (
    Replacement,
    apply_replacements,
    indent_at,
    with_line_ends_of,
)
from kopt_daemon.source.text.tokens import is_identifier, spell, tokens

_POSITIONS = {"threadIdx": "thread_index", "blockIdx": "block_index", "blockDim": "block_size", "gridDim": "grid_size"}
_POSITION = re.compile(rf"\b({'|'.join(_POSITIONS)}|this_thread_block|this_grid)\b|%n?(tid|ctaid)")
_RESTRICT = re.compile(r"\s*\b__restrict(?:__)?\b")
_LONGEST_NAME, _LONGEST_LINE = 48, 110


class UnfusableError(InputError):
    """Why kopt leaves a row as it is."""


@dataclass
class FusedParameter:
    name: str
    type: str
    """Without `__restrict__`, which held only within one launch."""
    argument: str

    @property
    def is_pointer(self) -> bool:
        return "*" in self.type

    @property
    def pointee(self) -> str:
        return spell([word for word in tokens(self.type.rpartition("*")[0]) if word != "const"])


class StepKernel(NamedTuple):
    kernel: Kernel
    text: str
    helpers: str
    """The code and macros that it uses, without comments."""

    @property
    def body(self) -> str:
        return self.text[only_code(self.text).index("{") :]


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    return jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True)


def geometry_text(step: HostStep) -> tuple[str, ...]:
    assert step.site
    parts = (step.site.grid.text, step.site.block.text, step.site.shared.text if step.site.shared else "0")
    return tuple(" ".join(tokens(each)) for each in parts)


class StandIn:
    """For rows of one file that have one form. Raises `UnfusableError`."""

    def __init__(self, rows: Sequence[Row], main: Kernel) -> None:
        """The kernel is launched as `main` is."""
        self.rows, self.row = rows, rows[0]
        self.work, self._unit = self.row.work, self.row.unit
        self.main = next(each for each in self.work if each.kernel == main)
        self.kernels = {each: self._step_kernel(each) for each in self.row.kernels}
        self._last = max(self.kernels, key=lambda each: each.span.end)
        self._home = next(file for file in self._unit.files if file.path == self._last.file)
        self._taken = " ".join(file.text for file in self._unit.files)
        words = (each.kernel.name if each.kernel else each.kind for each in self.work)
        joined = "_".join(dict.fromkeys(words))
        is_fit = len(joined) <= _LONGEST_NAME and joined != main.name
        self.name = unused_name(joined if is_fit else f"{main.name}_fused", self._taken)
        self.qualified_name = main.qualified_name.removesuffix(main.name) + self.name
        self._check_places()
        self._template, self._template_arguments = self._shared_template()
        self.parameters: list[FusedParameter] = []
        launches = {each: self._launch_step(each) for each in self.work if each.kernel}
        self.steps = tuple(launches.get(each) or self._memory_step(each) for each in self.work)
        self._check_overlaps()

    def _argument(self, row: Row, parameter: FusedParameter) -> str:
        """What that row passes."""
        return replace_names(parameter.argument, dict(zip(self.row.pointers, row.pointers, strict=True)))

    def _check_overlaps(self) -> None:
        """One pointer into the middle of another's buffer works across launches, and no case of the gate has one."""
        private, types = self.sequence.private, " ".join(each.type for each in self.parameters)
        if hides_pointers(self._unit, types + self._template_arguments, [each.text for each in self.kernels.values()]):
            raise UnfusableError("Their kernels reach memory through a struct, a table, a variable or a texture.")
        shared = [each for at, each in enumerate(self.parameters) if each.is_pointer and at not in private]
        for pair in (each for each in combinations(shared, 2) if any("const" not in tokens(one.type) for one in each)):
            passed = ((row, _bare(self._argument(row, each))) for row in self.rows for each in pair)
            if not all(is_whole(row.unit, row.function, pointer) for row, pointer in passed):
                raise UnfusableError(f"`{pair[0].argument}` and `{pair[1].argument}` might overlap.")

    def _step_kernel(self, kernel: Kernel) -> StepKernel:
        symbols = symbols_of(self._unit)
        own = [each for each in symbols.named(kernel.name) if each.declarator.has_body or each.file.path != kernel.file]
        defined = [each for each in own if (each.file.path, each.start) == (kernel.file, kernel.span.start)]
        if not defined or (defined[0].declaration and defined[0].declaration.expansion):
            raise UnfusableError(f"The definition of {kernel.name} is not in sight of its launch.")
        if sum(each.declarator.has_body for each in own) > 1:
            raise UnfusableError(f"{kernel.name} has several definitions.")
        file = defined[0].file
        if lines_for(Source(path=file.path, text=file.text), kernel) or any(table_lines(kernel)):
            raise UnfusableError(f"{kernel.name} has annotations, which would not hold for a fused kernel.")
        used = sorted(symbols.needs(defined) - set(defined), key=lambda piece: (piece.file.path, piece.start))
        helpers = without_comments("\n".join(piece.device_text for piece in used))
        text = file.text[kernel.span.start : kernel.span.end].replace("\r\n", "\n")
        # A copy of the body would have variables of its own.
        if re.search(r"\bstatic\b(?!\s+(const|__shared__))|__cluster_dims__", only_code(text).partition("{")[2]):
            raise UnfusableError(f"{kernel.name} has a static variable.")
        return StepKernel(kernel, text, helpers)

    def _check_places(self) -> None:
        places = {(each.file, each.qualified_name.removesuffix(each.name)) for each in self.kernels}
        is_later = self._home is self._unit.main and self._last.span.end > min(row.function.start for row in self.rows)
        if len(places) > 1 or is_later:
            raise UnfusableError("Their kernels are not defined in one file and namespace, ahead of the launches.")
        if len({geometry_text(each)[2] for each in self.work if each.site}) > 1:
            raise UnfusableError("They differ in their dynamic shared memory.")

    def _shared_template(self) -> tuple[str, str]:
        """The heading and the launch's template arguments, which all templates among the kernels must share."""
        forms = {
            (each.kernel.template_parameters, tuple(part.text for part in each.site.template_arguments))
            for each in self.work
            if each.kernel and each.site and each.kernel.template_parameters
        }
        parameters, arguments = next(iter(forms), ((), ()))
        if len(forms) > 1 or len(parameters) != len(arguments):
            raise UnfusableError("Their template arguments differ, or are deduced.")
        heading = f"template <{', '.join(f'{each.type} {each.name}' for each in parameters)}>\n"
        return (heading, f"<{', '.join(arguments)}>") if parameters else ("", "")

    def _position(self, name: str, written: str, argument: str) -> int:
        """That of the parameter for this argument. One pointer gets one parameter, so that no two are one buffer."""
        kind = re.sub(r"(?<=\*)\s*const$", "", _RESTRICT.sub("", written).strip())
        new = FusedParameter(name, kind, " ".join(argument.split()))
        if "(" in kind or "&" in kind:
            raise UnfusableError(f"`{written}` is no plain parameter.")
        for at, known in enumerate(self.parameters):
            if new.is_pointer and known.is_pointer and _bare(known.argument) == _bare(argument):
                if known.pointee != new.pointee:
                    raise UnfusableError(f"`{argument}` is passed as two types.")
                if "const" in tokens(known.type) and "const" not in tokens(kind):
                    known.type, known.argument = kind, new.argument
                return at
            if tokens(known.argument) == tokens(argument) and _unqualified(known.type) == _unqualified(kind):
                return at
        names = " ".join(each.name for each in self.parameters)
        outer = " ".join(each.helpers for each in self.kernels.values() if not _declares(each.kernel, name))
        wanted = name if name and not mentions(f"{names} {outer}", name) else _bare(argument).removeprefix("d_")
        new.name = wanted if wanted == name and not mentions(names, name) else self._new_name(wanted, name)
        self.parameters.append(new)
        return len(self.parameters) - 1

    def _new_name(self, wanted: str, fallback: str) -> str:
        code = " ".join(f"{each.text} {each.helpers}" for each in self.kernels.values())
        names = " ".join(each.name for each in self.parameters)
        return unused_name(wanted if is_identifier(wanted) else fallback or "value", f"{names} {only_code(code)}")

    def _launch_step(self, step: HostStep) -> SequenceStep:
        assert step.kernel and step.site
        passed = zip(step.kernel.parameters, step.arguments, strict=True)
        arguments = tuple(self._position(each.name, each.type, text) for each, text in passed)
        name, geometry = step.kernel.qualified_name + "<>" * bool(step.kernel.template_parameters), None
        if geometry_text(step) != geometry_text(self.main):
            if _POSITION.search(self.kernels[step.kernel].helpers) or "this_" in self.kernels[step.kernel].text:
                raise UnfusableError(f"{step.kernel.name} has another geometry, and its helpers read that.")
            grid = self._position(f"{step.kernel.name}_grid", "dim3", _as_dim3(step.site.grid.text))
            geometry = grid, self._position(f"{step.kernel.name}_block", "dim3", _as_dim3(step.site.block.text))
        return SequenceStep(kind="launch", kernel=name, arguments=arguments, geometry=geometry)

    def _memory_step(self, step: HostStep) -> SequenceStep:
        target, source, size = step.arguments
        pointers = (target, source)[: 1 + (step.kind == "copy")]
        typed = (each for each in self.parameters if each.is_pointer and _bare(each.argument) in map(_bare, pointers))
        if (pointee := next((each.pointee for each in typed), "void")) == "void":
            raise UnfusableError(f"None of their kernels takes `{target}`, so its type is not known.")
        kinds = {"target": f"{pointee}*", "source": f"const {pointee}*"}
        at = [
            self._position(name, kinds[name], _cast(kinds[name], text))
            for name, text in zip(kinds, pointers, strict=False)
        ]
        at += [self._position("value", "int", source)] if step.kind == "memset" else []
        arguments = (*at, self._position("bytes", "size_t", size))
        return SequenceStep(kind="memset" if step.kind == "memset" else "copy", arguments=arguments)

    @cached_property
    def sequence(self) -> LaunchSequence:
        pointers = (at for at, each in enumerate(self.parameters) if each.is_pointer)
        rows = {at: self._rows_by_argument(self.parameters[at]) for at in pointers}
        private = tuple(
            at for at in rows if all(is_private(row, name) for name, own in rows[at].items() for row in own)
        )
        # A row that passes the same buffer in another place may read what this one leaves there.
        unseen = (at for at in private if all(is_unseen(own, name) for name, own in rows[at].items()))
        scratch = tuple(filter(self._is_intermediate, unseen))
        return LaunchSequence(kernel=self.qualified_name, steps=self.steps, private=private, scratch=scratch)

    def _rows_by_argument(self, parameter: FusedParameter) -> dict[str, list[Row]]:
        rows = defaultdict(list)
        for row in self.rows:
            rows[_bare(self._argument(row, parameter))].append(row)
        return rows

    def uses(self, at: int) -> Iterator[tuple[StepKernel, str]]:
        """Each kernel that gets this parameter, with its own name for it."""
        for work, step in zip(self.work, self.steps, strict=True):
            for own, position in zip(work.kernel.parameters, step.arguments, strict=True) if work.kernel else ():
                if position == at and work.kernel and own.name:
                    yield self.kernels[work.kernel], own.name

    def _is_intermediate(self, at: int) -> bool:
        """Whether several steps get it, and only index it, so that none can leave its address anywhere."""
        for kernel, name in self.uses(at):
            code = only_code(kernel.body)
            indexed = re.findall(rf"(&[\s(]*)?(?<![\w.])\b{name}\s*\[", code)
            if len(indexed) != mentions(code, name) or any(indexed) or name in macro_names(kernel.helpers):
                return False
        return sum(at in step.arguments for step in self.steps) > 1

    def render(self, template: str, **values: object) -> str:
        """Templates indent with tabs, which become the file's own unit."""
        text, unit = _templates().get_template(template).render(values).strip(), self.indent
        return re.sub(r"(?m)^\t+", lambda tabs: unit * len(tabs[0]), text)

    @cached_property
    def indent(self) -> str:
        return KernelBody(self.kernels[self._last].text).indent

    def heading(self, restricted: Sequence[int] = ()) -> str:
        is_static = any(
            re.search(r"\b(static|inline)\b", each.text.partition("(")[0]) for each in self.kernels.values()
        )
        start = f"{'static ' * is_static}__global__ void {self.name}("
        listed = [
            f"{each.type}{' __restrict__' * (at in restricted)} {each.name}" for at, each in enumerate(self.parameters)
        ]
        return f"{self._template}{start}{_joined(start, listed, self.indent)})"

    def definition(self, without: int | None = None) -> str:
        """All steps but that one, one after the other. It is a working kernel only where no barrier is needed."""
        helpers, calls = {}, []
        for index, (work, step) in enumerate(zip(self.work, self.steps, strict=True)):
            names = [self.parameters[at].name for at in step.arguments]
            call = {"kind": step.kind, "names": names, "label": work.kernel.name if work.kernel else step.kind}
            if work.kernel:
                name = unused_name(f"{work.kernel.name}_{'thread' if step.geometry else 'step'}", self._taken)
                helpers[name] = self._helper(self.kernels[work.kernel], name, bool(step.geometry))
                template = ", ".join(each.name for each in work.kernel.template_parameters)
                call |= {"function": f"{name}<{template}>" if template else name}
                call |= {"geometry": [self.parameters[at].name for at in step.geometry or ()]}
            calls += [call] * (index != without)
        body = self.render("stand_in.cu.j2", calls=calls)
        return "\n\n".join([*helpers.values(), f"{self.heading()} {body}"])

    def task(self) -> str:
        """What a model is told of it."""
        text = self._unit.source.text
        statements = [" ".join(text[each.start : each.end].split()) for each in self.work]
        scratch = [f"`{self.parameters[at].name}`" for at in self.sequence.scratch]
        return self.render("task.md.j2", name=self.name, statements=statements, scratch=scratch)

    def _helper(self, own: StepKernel, name: str, is_moved: bool) -> str:
        """The kernel as a device function. One that `is_moved` is told its position, since it has another geometry."""
        listed = [f"{_RESTRICT.sub('', each.type)} {each.name}" for each in own.kernel.parameters]
        names = {old: unused_name(new, own.text + own.helpers) for old, new in _POSITIONS.items() if is_moved}
        start, body = f"static __device__ __forceinline__ void {name}(", replace_names(own.body, names)
        listed = [*(f"dim3 {each}" for each in names.values()), *listed]
        template = self._template if own.kernel.template_parameters else ""
        return f"{template}{start}{_joined(start, listed, self.indent)}) {body}"

    def _launch(self, row: Row) -> str:
        assert self.main.site
        text, span = self._unit.source.text, self.main.site.configuration
        scope = self.main.site.name.text.removesuffix(self.main.kernel.name if self.main.kernel else "")
        start = f"{scope}{self.name}{self._template_arguments}<<<{text[span.start : span.end].strip()}>>>("
        margin = indent_at(text, row.steps[0].start)
        arguments = [self._argument(row, each) for each in self.parameters]
        return f"{start}{_joined(margin + start, arguments, margin + self.indent)});"

    def _defining(self, definition: str) -> tuple[str, Replacement]:
        return self._home.path, (self._last.span.end, self._last.span.end, f"\n\n{definition}")

    def watching(self) -> list[tuple[str, Replacement]]:
        """The edits, by file, that launch an empty kernel ahead of each row, so that a capture shows its arguments."""
        text, path = self._unit.source.text, self._unit.source.path
        starts = ((row.steps[0].start, row) for row in self.rows)
        launches = [(path, (at, at, f"{self._launch(row)}\n{indent_at(text, at)}")) for at, row in starts]
        return [self._defining(f"{self.heading()} {{}}"), *launches]

    def source(self, definition: str) -> tuple[Source, Kernel]:
        """The kernel's file, and the launching one, with this definition and its launch in place of each row."""
        text, path, edits = self._unit.source.text, self._unit.source.path, [self._defining(definition)]
        for row in self.rows:
            # The comments stay, and so does an error check, behind the launch that it is now about.
            gaps = (text[one.end : other.start] for one, other in pairwise(row.steps))
            checks = [text[each.start : each.end] for each in row.steps if each.kind == "check"]
            lines = [
                *(each.strip() for gap in gaps for each in re.findall(COMMENT, gap)),
                self._launch(row),
                *checks[-1:],
            ]
            start, end = row.steps[0].start, row.steps[-1].end
            edits.append((path, (start, end, f"\n{indent_at(text, start)}".join(lines))))
        home, *others = (Source(path=each.path, text=each.after) for each in self.changes(edits))
        source = Source(path=home.path, text=home.text, others=tuple(others))
        return source, next(each for each in find_kernels(source, self._last.project) if each.name == self.name)

    @property
    def texts(self) -> dict[str, str]:
        """The files as they are, the kernel's first."""
        return {self._home.path: self._home.text, self._unit.source.path: self._unit.source.text}

    def changes(self, edits: Sequence[tuple[str, Replacement]]) -> tuple[FileChange, ...]:
        return edited_files(self.texts, edits)


def edited_files(texts: dict[str, str], edits: Sequence[tuple[str, Replacement]]) -> tuple[FileChange, ...]:
    def edited(path: str, text: str) -> str:
        return with_line_ends_of(text, apply_replacements(text, (edit for at, edit in edits if at == path)))

    return tuple(FileChange(path=path, before=text, after=edited(path, text)) for path, text in texts.items())


def _joined(start: str, items: Sequence[str], indent: str) -> str:
    """A list that follows `start`, filled into further lines if it is long."""
    if len(start) + len(one := ", ".join(items)) <= _LONGEST_LINE:
        return one
    lines = [indent]
    for item in items:
        if len(lines[-1]) + len(item) > _LONGEST_LINE and lines[-1] != indent:
            lines.append(indent)
        lines[-1] += f"{item}, "
    return "".join(f"\n{line.rstrip()}" for line in lines).removesuffix(",")


def _bare(argument: str) -> str:
    return "".join(strip_casts(argument)[0].split())


def _as_dim3(text: str) -> str:
    return text if text.startswith("dim3") else f"dim3({text})"


def _cast(kind: str, argument: str) -> str:
    bare = strip_casts(argument)[0]
    return f"({kind}){bare if is_identifier(bare) else f'({bare})'}"


def _unqualified(kind: str) -> list[str]:
    return [word for word in tokens(kind) if word != "const"]


def _declares(kernel: Kernel, name: str) -> bool:
    return any(each.name == name for each in kernel.parameters)
