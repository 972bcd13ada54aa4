"""Writes a kernel, the original that it replaces, and a harness as one program that nvcc builds."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import jinja2

from kopt_daemon.core.build import Build, CompiledKernel
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.expression import FUNCTIONS, NAME, names_in
from kopt_daemon.core.plan import Buffer, Launcher, LaunchPlan, Slot, StructSlots
from kopt_daemon.core.shape import Shape, WeightedShape
from kopt_daemon.core.source import Kernel, Parameter, Source
from kopt_daemon.source.annotations.parser import with_comments
from kopt_daemon.source.annotations.shapes import spell_shapes
from kopt_daemon.source.declarations.kernels import find_kernels
from kopt_daemon.source.launches.draft import WHOLE_BUFFER
from kopt_daemon.source.launches.launcher import read_entry
from kopt_daemon.source.slices.slicing import slice_program
from kopt_daemon.source.text.brackets import template_arguments
from kopt_daemon.source.text.tokens import identifiers
from kopt_daemon.toolchain.nvcc import arch_option
from kopt_daemon.workload.binding import launcher_of, run_launcher

_PLAIN_NUMBER = re.compile(r"(?:(?:const|signed|unsigned|int|long|short|char|float|double|bool|[\w:]+_t)\s*)+")


class Arithmetic:
    """One launcher's statements, with its inputs written in the dimensions."""

    def __init__(self, launcher: Launcher, prefix: str, shapes: Sequence[Shape]) -> None:
        code = launcher.code.replace("kopt_value", prefix)
        entry = read_entry(code)
        inputs = [host_expression(value, {}) for _, value in launcher.inputs]
        self.scope, self.helpers, self.configuration = entry.scope, entry.helpers, entry.configuration
        self.definitions = [re.sub(r"kopt_input(\d+)", lambda m: inputs[int(m[1])], line) for line in entry.definitions]
        self.outputs = dict(zip(launcher.outputs, entry.outputs, strict=True))
        self._symbol = re.compile(rf"\b{prefix}\d+\b")
        if launcher.call:  # The project's host code stays behind, so the runner gets its answers at these shapes.
            runs = [run_launcher(launcher, shape) for shape in shapes]
            parts = zip(*((f"dim3{a.grid}", f"dim3{a.block}", a.shared_bytes) for a, _ in runs), strict=True)
            self.configuration = [_by_shape(shapes, each) for each in parts]
            for name, *_ in launcher.call.results:
                self.outputs[name] = _by_shape(shapes, [values[name] for _, values in runs])

    def needed_by(self, texts: Iterable[str]) -> list[str]:
        wanted, kept = set(self._symbol.findall(" ".join(texts))), []
        for line in reversed(self.definitions):
            defined, *used = self._symbol.findall(line)
            if defined in wanted:
                wanted.update(used)
                kept.append(line)
        return kept[::-1]


def _is_at(shape: Shape) -> str:
    return " && ".join(f"{name} == {size}" for name, size in shape.items()) or "1"


def _by_shape(shapes: Sequence[Shape], values: Sequence[object]) -> str:
    choices = (f"{_is_at(shape)} ? {value} : " for shape, value in zip(shapes[:-1], values, strict=False))
    return f"({''.join(choices)}{values[-1]})"


def host_expression(expression: str, outputs: dict[str, str]) -> str:
    """The language of plans is C's, but for a few names and `//`, which no size can tell from `/`."""

    def spell(name: re.Match[str]) -> str:
        if name[0] in outputs:
            return f"({outputs[name[0]]})"
        if name[0].startswith(("gridDim.", "blockDim.")):
            return f"(long long)kopt_{name[0]}"
        return f"kopt::{name[0]}" if name[0] in FUNCTIONS else name[0]

    return re.sub(rf"(?<![\w.]){NAME}", spell, expression.replace("//", "/"))


def variable(name: str) -> str:
    return name.replace(".", "_")


class LaunchFunction:
    """What the template needs to write `launch` for one version. `given` is the original's arithmetic."""

    def __init__(self, kernel: Kernel, build: Build, own: Arithmetic, given: Arithmetic) -> None:
        self._plan, self._given = build.plan, given
        arguments = template_arguments(build.instance)
        self._template = dict(zip((each.name for each in kernel.template_parameters), arguments, strict=False))
        self.pointers: dict[str, str] = {}
        """Each buffer's type."""
        self.setup: list[str] = []
        pairs = zip(kernel.parameters, self._plan.arguments, strict=True)
        self.arguments = [self._argument(parameter, argument) for parameter, argument in pairs]
        self.setup += self._memsets()
        self.configuration = own.configuration
        values = [*self.arguments, *self.setup]
        if own is given:
            self.definitions = own.needed_by([*own.configuration, *values])
        else:
            self.definitions = own.needed_by(own.configuration) + given.needed_by(values)

    def _type(self, parameter: Parameter) -> str:
        written = re.sub(r"\b__restrict(?:__)?\b", "", parameter.type).replace("[]", "*")
        return re.sub(r"\w+", lambda word: self._template.get(word[0], word[0]), written).strip()

    def _argument(self, parameter: Parameter, argument: Slot | StructSlots) -> str:
        written = self._type(parameter)
        if isinstance(argument, Slot):
            return self._value(argument, written)
        struct = re.sub(r"\b(?:const|__grid_constant__)\b", "", written).strip()
        self.setup.append(f"{struct} {parameter.name};")
        for slot in argument.fields:
            value = self._value(slot, f"decltype({struct}::{slot.name.partition('.')[2]})")
            self.setup.append(f"{slot.name} = {value};")
        return parameter.name

    def _value(self, slot: Slot, written: str) -> str:
        if slot.value is None:
            return "nullptr"
        if slot.element is None:
            # One buffer may be passed twice, and then must not be const.
            if slot.value not in self.pointers or "const" not in identifiers(written):
                self.pointers[slot.value] = written
            lead = next(each.lead for each in self._plan.buffers if each.name == slot.value)
            return variable(slot.value) + ("" if lead == "0" else f" + ({host_expression(lead, {})})")
        scalars = {scalar.name: variable(scalar.name) for scalar in self._plan.scalars}
        value = scalars.get(slot.value) or host_expression(slot.value, self._given.outputs)
        return value if _PLAIN_NUMBER.fullmatch(written) or "decltype" in written else f"({written})({value})"

    def _memsets(self) -> Iterator[str]:
        for fill in self._plan.fills:
            index = [buffer.name for buffer in self._plan.buffers].index(fill.buffer)
            size = host_expression(fill.size, self._given.outputs)
            size = f"kopt_job.buffers[{index}].bytes()" if fill.size == WHOLE_BUFFER else size
            yield f"cudaMemset({variable(fill.buffer)}, {fill.value}, {size});"


_INCLUDE = re.compile(r"(?m)^[ \t]*(#[ \t]*include\b.*)\n")
_DEFINE = re.compile(r"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)")


def standalone_runner(original: CompiledKernel, best: CompiledKernel, shapes: Sequence[WeightedShape]) -> str:
    plan = original.builds[0].plan
    is_captured = any(each.given or each.texture for each in plan.buffers) or any(slot.shift for slot in plan.slots)
    if plan.setup or is_captured or not (plan.launcher and plan.launcher.code):
        raise InputError(
            f"`{original.kernel.name}` gets its inputs from a capture or a `setup` function, which a runner cannot "
            "make. Describe them with `// kopt: arg` and `launch` instead."
        )
    if plan.launcher.attributes:
        raise InputError("A runner cannot make a cooperative launch, or one in clusters. Use `kopt compare`.")
    if mixed := next((buffer.name for buffer in plan.buffers if buffer.integer_lanes), None):
        raise InputError(
            f"`{mixed}` holds structs of floats and integers, which a runner cannot fill. Use `kopt compare`."
        )
    known = [each.shape for each in shapes] or [dict.fromkeys(plan.dimensions, 1024) | plan.seen]
    if plan.launcher.call or launcher_of(best.builds[0]).call:
        only = " || ".join(map(_is_at, known))
        plan = plan.model_copy(update={"assumptions": (*plan.assumptions, *[only] * bool(plan.dimensions))})
    given = Arithmetic(launcher_of(original.builds[0]), "kopt_given", known)
    versions = {"optimized": _version(best, given, known), "original": _version(original, given, known)}
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"variable": variable, "host": partial(host_expression, outputs=given.outputs)}
    text = environment.get_template("runner.cu.j2").render(
        kernel=original.kernel.name,
        arch=arch_option(best.builds[0].binary.arch),
        flags=original.builds[0].program.flags,
        harness=Path(__file__).with_name("harness.cuh").read_text("utf-8").rstrip(),
        plan=plan,
        given=given,
        versions=versions,
        shape=known[0],
        unchanged=best.source == original.source,
    )
    source = Source(path="runner.cu", text=text)
    name = best.kernel.name
    timed = next(k for k in find_kernels(source) if k.name == name and k.qualified_name.startswith("optimized::"))
    return with_comments(text, timed, [f"kopt: {line}" for line in _annotations(plan, shapes)])


def _version(prepared: CompiledKernel, given: Arithmetic, shapes: Sequence[Shape]) -> dict[str, object]:
    build = prepared.builds[0]
    own = Arithmetic(build.launcher, "kopt_value", shapes) if build.launcher else given
    launch = LaunchFunction(prepared.kernel, build, own, given)
    entries = "\n".join(launcher.code for launcher in (build.launcher, build.plan.launcher) if launcher)
    program = slice_program(prepared.source, prepared.kernel, prepared.project, build.program.names, entries)
    # Each version lives in a namespace, where C linkage would make the two kernels one symbol again.
    code = re.sub(r"(?m)^#line .*\n", "", program.text.removesuffix(f"{entries}\n")).replace(
        'extern "C"', 'extern "C++"'
    )
    return {
        "includes": _INCLUDE.findall(code),
        "code": _INCLUDE.sub("", code).strip(),
        "macros": dict.fromkeys(_DEFINE.findall(code)),
        "instance": build.instance.removeprefix("::"),
        "scope": own.scope,
        "helpers": own.helpers,
        "launch": launch,
        "opts_in": any("MaxDynamicSharedMemorySize" in file.text for file in prepared.source.views()),
    }


def _annotations(plan: LaunchPlan, shapes: Sequence[WeightedShape]) -> Iterator[str]:
    """What kopt knew of the original, so that it plans the runner's kernel alike."""
    if shapes and plan.dimensions:
        yield f"shapes {spell_shapes(shapes)}"
    for buffer in plan.buffers:
        if (described := _described(buffer, plan)) != buffer.name:
            yield f"arg {described}"
        if not buffer.symbol and buffer.alignment > buffer.lanes * buffer.element.size:
            yield f"assume aligned({buffer.name}, {buffer.alignment})"
    yield from (f"assume {assumption}" for assumption in plan.assumptions)
    if plan.tolerance:
        yield f"tolerance rtol={plan.tolerance.rtol:g}, atol={plan.tolerance.atol:g}"
    yield from (f"keep {constraint}" for constraint in plan.keep)


def _described(buffer: Buffer, plan: LaunchPlan) -> str:
    def is_portable(expression: str) -> bool:
        return set(names_in(expression)) <= set(plan.dimensions)

    text = buffer.name
    if not buffer.symbol and is_portable(buffer.extent):
        text += f"[{', '.join(buffer.axes) or buffer.extent}]"
    if (values := buffer.values) and is_portable(f"{values.low} + {values.high}"):
        draw = "offsets" if values.offsets else "uniform" if buffer.element.is_float else "randint"
        text += f" = {draw}({values.low}, {values.high})"
    return text
