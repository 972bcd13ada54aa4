"""Writes a recipe into the user's file.

A recipe's template exports `namespace`, which holds `kThreads`, the `library` that goes above the kernel, the kernel's
new `body`, and either `grid` and `shared`, or `dispatch`: code below the kernel, which each launch then calls. With an
empty `grid`, each launch keeps its own. `empty` is the condition under which the grid would have no block.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import jinja2

from kopt_daemon.core.build import CompiledKernel
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.lexicon import only_code
from kopt_daemon.core.plan import Buffer
from kopt_daemon.core.shape import Shape
from kopt_daemon.core.source import Kernel, Source
from kopt_daemon.search.recipes.catalogue import Recipe, Values
from kopt_daemon.search.recipes.reading import INDENT, block
from kopt_daemon.search.tuner.assemble import with_declarations
from kopt_daemon.search.tuner.body import mentions, type_name, unused_name
from kopt_daemon.source.declarations.kernels import counterpart
from kopt_daemon.source.edits.launch_names import at_site
from kopt_daemon.source.edits.rewrite import add_shared_opt_in, rewrite_launches, without_dead_code, write_launches
from kopt_daemon.source.edits.splice import splice_kernel
from kopt_daemon.source.launches.sites import every_launch_site
from kopt_daemon.source.preprocessing.unit import recent_unit
from kopt_daemon.source.text.brackets import closing, variables_in, wrapped
from kopt_daemon.source.text.lines import Replacement, apply_replacements, indent_unit, reindent, with_line_ends_of
from kopt_daemon.source.text.tokens import line_start
from kopt_daemon.workload.binding import bind

_COLUMNS = 120
_BREAK = re.compile(r"(,|&&|\|\|| [?:=+]) |>>>\(")
_ONE_LINE_LAMBDA = re.compile(r"( *)([^{}]*\[&\][^{}]*) \{ ([^{}]*;) \}([^{}]*)")
_FIXED = "A recipe chooses its own launch, and kopt cannot rewrite this kernel's."


class RecipeWriter:
    def __init__(self, original: CompiledKernel, shape: Shape, recipe: Recipe, values: Values) -> None:
        self._shape = shape
        self._original, self._kernel, self.recipe = original, original.kernel, recipe
        self._values = recipe.completed(values)
        self._sites = every_launch_site(original.source, original.kernel)
        self._context = {**self._functions(), **self._facts(), **self._values}

    def variants(self) -> list[dict[str, int]]:
        """Those that suit the kernel's types and the GPU."""
        conditions = ((each, f"({self.recipe.needs}) and ({each.when})") for each in self.recipe.variants)
        return [each.constants for each, test in conditions if _environment().compile_expression(test)(self._context)]

    def write(self, constants: Mapping[str, int]) -> Source:
        """An `InputError` says why it cannot be written."""
        parts, source = _module(self._context, self.recipe.name, constants), self._original.source
        if hasattr(parts, "dispatch"):
            edited = self._with_dispatch(parts)
        else:
            edited = self._with_launch(self._with_kernel(source, parts), parts)
        edited = without_dead_code(source, self._kernel, edited)
        lines = (
            _folded(each) if "<<<" in each and each not in source.text else each for each in edited.text.split("\n")
        )
        return edited.edited(with_line_ends_of(source.text, "\n".join(lines)))

    def _with_launch(self, source: Source, parts: Any) -> Source:
        scope, kernel = self._kernel.qualified_name.removesuffix(self._kernel.name), self._kernel_in(source)
        grid = f"{parts.empty} ? 1 : {parts.grid}" if self._guard(parts) else parts.grid
        grid, threads, shared = (
            each.replace(f"{parts.namespace}::", f"{scope}{parts.namespace}::")
            for each in (grid, f"{parts.namespace}::kThreads", getattr(parts, "shared", "0"))
        )
        if grid:
            launched = rewrite_launches(source, kernel, grid, threads, shared)
        else:
            sites = every_launch_site(source, kernel)
            geometry = [[each.grid.text, at_site(threads, kernel, each) or threads, shared] for each in sites]
            launched = write_launches(source, kernel, geometry)
        if launched is None:
            raise InputError(_FIXED)
        return add_shared_opt_in(launched, self._kernel_in(launched)) if hasattr(parts, "shared") else launched

    def _guard(self, parts: Any) -> str:
        """CUDA refuses an empty grid, so where the original launches a block for no work, the recipe does too."""
        build = self._original.builds[0]
        for name in build.plan.dimensions if getattr(parts, "empty", "") else ():
            with suppress(InputError):
                if mentions(parts.empty, name) and bind(build, {**self._shape, name: 0}, may_be_empty=True):
                    return f"if ({parts.empty}) return;\n"
        return ""

    def _kernel_in(self, source: Source) -> Kernel:
        if (kernel := counterpart(self._kernel, source)) is None:
            raise InputError("With these parameters, the file no longer defines the kernel. Check their brackets.")
        return kernel

    def _with_kernel(self, source: Source, parts: Any) -> Source:
        kernel, text = self._kernel_in(source), source.text
        code, name = recent_unit(source, kernel.project).main.code, kernel.name_span
        opening = code.index("{", closing(code, code.index("(", name.end)))
        resident = f", {parts.blocks_at_once}" if hasattr(parts, "blocks_at_once") else ""
        head = re.sub(r"__launch_bounds__\s*\((?:[^()]|\([^()]*\))*\)\s*", "", text[kernel.span.start : name.start])
        # The name moves to a line of its own, and parameters that were aligned with it follow.
        signature = text[name.start : opening].replace("\n" + " " * (name.start - line_start(text, name.start)), "\n")
        head += f"__launch_bounds__({parts.namespace}::kThreads{resident})\n{signature}"
        below = f"\n\n{self._indented(parts.dispatch)}" if hasattr(parts, "dispatch") else ""
        above = with_declarations(text[: kernel.span.start], self._indented(parts.library).split("\n"), "\n")
        edited = source.edited(
            above
            + head
            + self._indented(block(self._guard(parts) + parts.body.strip(), 0))
            + below
            + text[kernel.span.end :]
        )
        includes = "".join(f"#include <{each}>\n" for each in getattr(parts, "includes", ()))
        return edited.edited(splice_kernel(edited, self._kernel_in(edited), includes)) if includes else edited

    def _indented(self, code: str) -> str:
        unit = indent_unit(self._original.source.text)
        lines = re.sub(r"\n{3,}", "\n\n", code.strip()).split("\n")
        return reindent("\n".join(map(_folded, lines)), "", INDENT, "", unit)

    def _with_dispatch(self, parts: Any) -> Source:
        source, kernel = self._original.source, self._kernel
        if any(each.source.path != source.path or each.span.start < kernel.span.end for each in self._sites):
            raise InputError(f"The recipe {self.recipe.name} needs each launch to be below the kernel, in its file.")
        unshared = [[each.grid.text, each.block.text, "0"] for each in self._sites]
        if (plain := write_launches(source, kernel, unshared)) is None:
            raise InputError(_FIXED)
        # Without its geometry, a launch leaves unread the variables that only it used, and they go.
        extra, sites = [value for *_, value in parts.extra], every_launch_site(plain, self._kernel_in(plain))
        bare = [(each.grid.span.start, each.block.span.end, f"{' * '.join(extra) or 1}, 1") for each in sites]
        plain = without_dead_code(source, kernel, plain.edited(apply_replacements(plain.text, bare)))
        return self._with_kernel(plain.edited(apply_replacements(plain.text, self._calls(plain, extra))), parts)

    def _calls(self, source: Source, extra: Sequence[str]) -> Iterator[Replacement]:
        kernel = self._kernel_in(source)
        for site in every_launch_site(source, kernel):
            added = [at_site(each, kernel, site) or each for each in extra]
            added += [site.stream.text if site.stream else "0"] * self._context["has_stream"]
            callee = re.sub(r"\s*<\s*<\s*<\s*$", "", source.text[site.span.start : site.configuration.start])
            callee = re.sub(rf"\b{kernel.name}\b", self._context["dispatcher"], callee, count=1)
            yield site.span.start, source.text.index("(", site.configuration.end), callee
            yield site.span.end - 1, site.span.end - 1, "".join(f", {each}" for each in added)

    def _facts(self) -> dict[str, Any]:
        kernel, original = self._kernel, self._original
        generic, named = kernel.template_parameters, original.builds[0].program.architectures
        header = ", ".join(f"{each.type} {each.name}" for each in generic)
        return {
            "kernel": kernel.name,
            "parameters": [(each.type, each.name) for each in kernel.parameters],
            "template_header": f"template <{header}>\n" if generic else "",
            "template_arguments": f"<{', '.join(each.name for each in generic)}>" if generic else "",
            "dispatcher": unused_name(f"{kernel.name}_dispatch", original.source.text),
            "has_stream": any(each.stream for each in self._sites),
            "has_wgmma": original.arch.startswith("sm_90") and (not named or "sm_90a" in named),
        }

    def _functions(self) -> dict[str, Any]:
        kernel, text = self._kernel, self._original.source.text
        macros = re.findall(r"#\s*define\s+(\w+)", text)
        taken = " ".join((*(each.name for each in kernel.parameters), *macros, *self._values.values()))
        return {
            "fresh": lambda name: unused_name(name, text if name.startswith(kernel.name) else taken),
            "element": self._element,
            "pointee": lambda pointer: type_name(self._pointer(pointer)[0].partition("*")[0]),
            "index_for": self._index_for,
            "is_wide": self._is_wide,
            "is_scalar": lambda pointer: all(each.lanes == 1 for each in self._buffers(pointer)),
            "parameters_in": lambda *code: [
                (each.type, each.name) for each in kernel.parameters if mentions(" ".join(code), each.name)
            ],
        }

    def _pointer(self, expression: str) -> tuple[str, str]:
        """The type and name of the parameter that a pointer starts from."""
        pointers = {each.name: each.type for each in self._kernel.parameters if "*" in each.type}
        if name := next((each for each in variables_in(expression) if each in pointers), None):
            return pointers[name], name
        raise InputError(f"`{expression[:80]}` must start from one of the kernel's pointer parameters.")

    def _buffers(self, pointer: str) -> list[Buffer]:
        name = self._pointer(pointer)[1]
        return [each for build in self._original.builds for each in build.plan.buffers if each.name == name]

    def _element(self, pointer: str) -> str:
        """Empty if a template's instances differ in it."""
        found = {str(each.element) if each.lanes == 1 else "" for each in self._buffers(pointer)}
        return found.pop() if len(found) == 1 else ""

    def _index_for(self, *sizes: str) -> str:
        """A type that holds these sizes."""
        named = (each.type for each in self._kernel.parameters if mentions(" ".join(sizes), each.name))
        return "int" if all(type_name(each) == "int" for each in named) else "long long"

    def _is_wide(self, kind: str) -> bool:
        """Whether the type may take eight bytes. A typedef or a template's parameter is judged by the buffers."""
        if type_name(kind) in ("float", "int", "unsigned", "double", "long long", "size_t"):
            return type_name(kind) in ("double", "long long", "size_t")
        return any(each.element.size > 4 for build in self._original.builds for each in build.plan.buffers)


def example_of(recipe: Recipe) -> str:
    """Its code for no kernel in particular, with each required parameter's name standing for its value."""
    values = {name: name if each.default is None else each.default for name, each in recipe.parameters.items()}
    values |= {
        "a_k": "1",
        "b_col": "1",
        "steps": "// keep(), for_each(), across_row(), first_best(), store()",
    }
    kernel = {"kernel": "kernel", "dispatcher": "launch", "parameters": [], "has_stream": False}
    kernel |= {"template_header": "", "template_arguments": "", "parameters_in": lambda *_: [], "fresh": str}
    context = {**values, **kernel, "element": lambda _: "f16", "pointee": lambda _: "T", "index_for": lambda *_: "int"}
    parts = _module(context, recipe.name, recipe.variants[0].constants)
    code = f"{parts.library}\n__global__ void kernel(...) {block(parts.body, 0)}\n\n{getattr(parts, 'dispatch', '')}"
    return re.sub(r"\n{3,}", "\n\n", code).strip()


def _module(context: Mapping[str, Any], name: str, constants: Mapping[str, int]) -> Any:
    template = _environment().get_template(f"{name}.cu.j2")
    return template.make_module({**context, **constants, "module": partial(_module, context)})


def _blocks(items: str, tile: str) -> str:
    return f"({wrapped(items)} + {tile} - 1) / {tile}"


def _folded(line: str, margin: str = "") -> str:
    """A long line of code, broken after a comma or an operator that is in as few brackets as possible."""
    code, margin = only_code(line), margin or line[: len(line) - len(line.lstrip())] + 2 * INDENT
    breaks = [each.end() for each in _BREAK.finditer(code, _COLUMNS // 2, _COLUMNS + 1)]
    if len(code.rstrip()) <= _COLUMNS or not breaks or code.lstrip().startswith("#"):
        return line
    if function := _ONE_LINE_LAMBDA.fullmatch(line):
        start, head, inside, end = function.groups()
        return "\n".join(map(_folded, (f"{start}{head} {{", f"{start}{INDENT}{inside}", f"{start}}}{end}")))
    outside = code.replace(">>>(", ">>> ")
    at = min(breaks, key=lambda at: (sum(map(outside[:at].count, "([{")) - sum(map(outside[:at].count, ")]}")), -at))
    return f"{line[:at].rstrip()}\n{_folded(margin + line[at:], margin)}"


@cache
def _environment() -> jinja2.Environment:
    """PTX has `{%0` in it, so statements have other brackets."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        block_start_string="<%",
        block_end_string="%>",
    )
    environment.globals.update(
        wrapped=wrapped,
        block=block,
        blocks=_blocks,
        parameter=lambda kind, name, code: f"{kind} {name}" if mentions(code, name) else kind,
        declared=lambda parameters: "".join(f", {each[0]} {each[1]}" for each in parameters),
        passed=lambda parameters: "".join(f", {each[1]}" for each in parameters),
    )
    return environment
