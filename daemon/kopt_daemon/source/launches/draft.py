"""All that the text says about one launch and its `__constant__` variables: a plan, less what needs the compiler."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.expression import evaluate, names_in, try_evaluate
from kopt_daemon.core.plan import OPT_IN, Condition, Fill, PlanNote, Range
from kopt_daemon.source.annotations.parser import NULL, Annotations
from kopt_daemon.source.declarations.accessors import is_accessor, reads_size, tensor_of
from kopt_daemon.source.declarations.declarators import QUALIFIERS
from kopt_daemon.source.declarations.signature import Field, Signature, device_variable
from kopt_daemon.source.host.scope import HostScope
from kopt_daemon.source.host.values import SYMBOL, HostVariable
from kopt_daemon.source.launches.inputs import CaptureHints, LaunchInputs
from kopt_daemon.source.launches.launcher import launch_entry
from kopt_daemon.source.launches.routes import HostLaunch, UnplannedError
from kopt_daemon.source.text.brackets import strip_casts
from kopt_daemon.source.text.tokens import tokens

WHOLE_BUFFER = str(2**62)
"""A fill is cut to its buffer's size."""
_SCALAR_DEFAULTS = (0.3, 0.7, 0.45, 0.6)  # Valid as a probability or a decay too.
_EPSILON = 1e-5
_PATH = re.compile(r"[\w.\[\]>-]+")
_BYTE = re.compile(r"\b(char|u?int8_t)\b")


def _passed_values(launch: HostLaunch, signature: Signature) -> dict[str, str]:
    """The expression that the launch passes for each parameter and struct field."""
    if (recorded := launch.recorded_arguments(signature)) is not None:
        return recorded
    passed, names = {}, launch.scope.names
    for parameter, written in zip(signature.parameters, launch.arguments, strict=False):
        if parameter.sort != "struct":
            passed[parameter.name] = names.translate(written)
            continue
        if is_accessor(names.unit, parameter.written):
            passed.update(_tensor_values(launch, parameter, written, signature.body))
            continue
        if not _PATH.fullmatch(written):
            type = names.type(" ".join(each for each in tokens(parameter.written) if each not in QUALIFIERS))
            written = names.bind(f"{parameter.name}_passed", type, "local", names.translate(written)).name
        passed |= {field.name: names.translate(f"{written}.{field.member}") for field in parameter.fields}
    return passed


def _tensor_values(launch: HostLaunch, accessor: Field, written: str, body: str) -> Iterator[tuple[str, str]]:
    """A size that the kernel never reads is 0, since nothing shows which other size it equals."""
    names = launch.scope.names
    root = names.values.root(names.translate(written))
    tensor = (root and tensor_of(root.name)) or written
    for field in accessor.fields:
        method, _, axis = field.member.removesuffix("]").partition("[")
        is_unread = method == "size" and not reads_size(body, accessor.name, int(axis))
        yield field.name, "0" if is_unread else names.translate(f"{tensor}.{method}" + f"({axis})" * bool(axis))


class PlanDraft:
    def __init__(
        self,
        launch: HostLaunch,
        signature: Signature,
        annotations: Annotations,
        compiled_in: Collection[str],
        hints: CaptureHints | None,
    ) -> None:
        self.launch, self._values, self._given = launch, launch.scope.values, annotations.arguments
        self._signature, self._fields = signature, signature.passed
        self._passed = self.passed_by(launch)
        self.inputs = LaunchInputs(launch, compiled_in, annotations.dimensions, hints)
        self.outputs: dict[str, str] = {}
        self.values: dict[str, str | None] = {}
        """Each field's `Slot.value`."""
        self.scalars: dict[str, float] = {}
        self.assumptions: list[str] = []
        self.conditions: list[Condition] = []
        self.fills: list[Fill] = []
        self.allocated: dict[str, str] = {}
        """The bytes that the host allocates for each buffer, over `launch.scope`."""
        self.host_flags: dict[str, bool] = {}
        """The kernel's flags from which the host also computes the launch, with the value that they have there."""
        self.has_open_flag = False
        """Whether callers may give one of them another value."""
        self._firsts: dict[HostVariable, str] = {}
        guards = launch.guards
        self.inputs.pin_equalities(guards)
        self._take_sizes()
        for field in self._fields:
            self.values[field.name] = self._value(field)
        for guard in filter(self.inputs.decide, guards):
            self._guard(guard)
        for guard in guards:
            self._guard_open_values(guard)
        self._take_memsets()
        accessors = (each for each in signature.parameters if is_accessor(launch.scope.names.unit, each.written))
        if any(self._passed.get(field.name) == "0" for each in accessors for field in each.fields):
            text = "An accessor's sizes that the kernel does not read are 0 here, so a rewrite cannot use them."
            self.inputs.notes.append(PlanNote(text=text))
        if opt_in := launch.opt_in(self.inputs.variables):
            self.outputs[OPT_IN] = opt_in
        self.outputs |= launch.call_inputs(self.inputs.variables, self.outputs)

    def passed_by(self, launch: HostLaunch) -> dict[str, str]:
        """This launch's arguments, or those of another launch of the same instance."""
        return _passed_values(launch, self._signature)

    def constructed_sizes(self) -> dict[str, str]:
        """The dimension of each field that a constructor sets in a struct with arrays, if the geometry ignores it.

        Such fields depend on each other, as a rank does on its array of sizes, and unused items hold anything.
        """
        unit, variables = self.launch.scope.names.unit, self.inputs.variables
        structs = (each for each in self._signature.parameters if any("[" in field.member for field in each.fields))
        fields = (field for each in structs if not is_accessor(unit, each.written) for field in each.fields)
        roots = {each.name: self._values.root(self._passed.get(each.name, "")) for each in fields}
        read = self._values.reach(self.launch.configuration, variables)
        return {
            name: variables[root]
            for name, root in roots.items()
            if root and root in variables and root not in read and root.owner and root.owner.value and not root.value
        }

    def entry(self) -> tuple[list[HostVariable], str]:
        return launch_entry(self.launch, self.inputs.variables, list(self.outputs.values()))

    @property
    def host_code(self) -> str:
        """What the host computes on the way to the launch, in its own names."""
        texts = [*self._passed.values(), *self.launch.configuration]
        texts += [each.value for each in self._values.reach(texts) if each.value]
        return self._values.written("; ".join(texts))

    def _annotated(self, field: Field) -> str | None:
        return given.value if (given := self._given.get(field.name)) else None

    def _take_sizes(self) -> None:
        integers = {}
        for field in self._fields:
            value, text = self._annotated(field), self._passed.get(field.name)
            if text is None and value is None:
                raise UnplannedError(
                    f"The launch at {self.launch.place} leaves `{field.name}` to its default.",
                    f"arg {field.name} = {'null' if field.sort == 'pointer' else 1}",
                    fix="Give its value with `// kopt: arg`.",
                )
            if field.sort == "integer" and text and value is None and not _BYTE.search(field.written):
                integers[field.name] = text
            elif field.sort == "integer" and value and (root := self._values.root(text or "")):
                self.inputs.give(root, value)
        self.inputs.take_integers(integers, self.launch.configuration)
        self.inputs.take_allocated([*integers.values()])
        texts, taken = [*integers.values(), *self.launch.configuration], [field.name for field in self._fields]
        flags = {each.name: self._passed.get(each.name, "") for each in self._fields if each.sort == "bool"}
        for name, text in flags.items():
            self.inputs.take_flag(name, text)
        self.inputs.settle(texts, taken)
        self.inputs.open_counters(texts, taken)
        self.inputs.open_typical()
        read = self._values.reach(texts, self.inputs.variables)
        for name, text in flags.items():
            if self._values.root(text) in read and (flag := try_evaluate(self.inputs.formula(text) or "")) is not None:
                self.host_flags[name] = bool(flag)
                reached = self._values.reach([text], self.inputs.variables)
                self.has_open_flag |= not set(reached).isdisjoint(self.inputs.block_sizes)

    def _value(self, field: Field) -> str | None:
        if field.sort == "pointer":
            return self._buffer(field)
        if (annotated := self._annotated(field)) is not None:
            return annotated
        text = self._passed[field.name]
        root = self._values.root(text)
        is_known = self.inputs.are_enough_for(text)
        is_setting = root and root.role == "local" and root.key not in self.inputs.pins and not self.inputs.decide(text)
        if field.sort in ("real", "bool") and (is_setting or not is_known or self.inputs.is_captured(text)):
            return self._scalar(field, text, root)
        if not is_known:
            value = str(self._values.constant(text, hints=True) or 0)
            text = f"kopt passes {value} for `{field.name}`. `// kopt: arg` sets another value."
            self.inputs.notes.append(PlanNote(kind="guessed argument", text=text))
            return value
        output = f"argument.{field.name}"
        self.outputs[output] = text
        if root and root not in self.inputs.block_sizes and (dimension := self.inputs.variables.get(root)):
            fits = f"{dimension} fits its type on the host"
            self.conditions.append(Condition(holds=f"{output} == ({dimension})", text=fits))
            return dimension
        return output

    def _scalar(self, field: Field, text: str, root: HostVariable | None) -> str:
        name = self._firsts.setdefault(root, field.name) if root else field.name
        seen = self._values.constant(text, hints=True)
        if field.sort == "bool":
            default = float(self.host_flags.get(field.name, 1 if seen is None else seen))
        elif seen is not None and seen not in (0, 1):
            default = float(seen)
        else:
            default = _EPSILON if "eps" in name.lower() else _SCALAR_DEFAULTS[len(self.scalars) % len(_SCALAR_DEFAULTS)]
        self.scalars.setdefault(name, default)
        return name

    def _buffer(self, field: Field) -> str | None:
        annotated = self._annotated(field)
        if annotated in NULL or any(annotated == each.name for each in self._fields if each.sort == "pointer"):
            return None if annotated in NULL else annotated
        text = self._passed.get(field.name, "")
        chain = self._values.aliases(text, hints=True)
        origin = strip_casts(chain[-1].hint or "" if chain else text)[0]
        if field.name in self._given:
            return field.name
        if origin in (*NULL, "0") and all(each.role == "parameter" for each in chain):
            return None
        for walk in self.launch.scope.walks:
            for pointer in walk.allocations.keys() & chain:
                self.allocated[field.name] = walk.allocations[pointer]
        return self._firsts.setdefault(chain[-1], field.name) if chain else field.name

    def lead(self, buffer: str) -> str | None:
        """The formula for what the launch adds to a pointer, as in `in + RADIUS` or `&in[RADIUS]`."""
        text = self._passed.get(buffer, "")
        text = (root.value or "") if (root := self._values.root(text)) else text
        if added := re.fullmatch(rf"{SYMBOL.pattern} \+ (.+)", text):
            return self.inputs.formula(added[1])
        if indexed := re.fullmatch(r"& ?\w+ ?\[(.+)\]", self._values.written(text)):
            return self.inputs.formula(self.launch.scope.names.translate(indexed[1]))
        return None

    def allocated_formula(self, buffer: str) -> str | None:
        """Its bytes over the dimensions."""
        size = self._values.formula(self.allocated.get(buffer, ""), self.inputs.variables) or ""
        return self.inputs.formula(re.sub(r"\b(?:std::)?(?:size_t|long|int)\(", "(", size))

    def is_allocation_sure(self, buffer: str) -> bool:
        """Whether each `sizeof` in its size is of a built-in type, or of the type that the kernel takes."""
        size = self._values.formula(self.allocated.get(buffer, ""), hints=True) or ""
        taken = {word for field in self._fields if field.name == buffer for word in tokens(field.written)}
        return set(re.findall(r"sizeof\(([^()]*)\)", size)) <= taken

    def _guard(self, guard: str) -> None:
        if formula := self.inputs.formula(guard):
            self.assumptions.append(formula)
        else:
            self._condition(guard)

    def _guard_open_values(self, guard: str) -> None:
        """Other block sizes are tried only where the host accepts them."""
        is_open = not {*self.inputs.block_sizes}.isdisjoint(self._values.reach([guard], self.inputs.variables))
        if is_open and (formula := self.inputs.formula(guard)) and self.inputs.are_enough_for(guard):
            with suppress(InputError):
                if names_in(formula) or evaluate(formula, {}):
                    self._condition(guard)

    def _condition(self, guard: str) -> None:
        output = f"condition.c{len(self.conditions)}"
        self.outputs[output] = f"(bool)({guard})"
        self.conditions.append(Condition(holds=output, text=self._values.written(guard)))

    def _take_memsets(self) -> None:
        for memset in self.launch.scope.walks[0].memsets:
            cleared, value = self._values.root(memset.pointer), self._values.constant(memset.value)
            for field in self._fields:
                root, buffer = self._values.root(self._passed.get(field.name, "")), self.values[field.name]
                is_cleared = root and cleared and cleared in (root, root.owner and self._values.root(root.owner.symbol))
                if field.sort == "pointer" and buffer and is_cleared and value is not None:
                    self.fills.append(Fill(buffer=buffer, value=str(int(value)), size=self._fill_size(memset.size)))

    def _fill_size(self, size: str | None) -> str:
        if size is None or not self.inputs.are_enough_for(size):
            return WHOLE_BUFFER
        if formula := self.inputs.formula(size):
            return formula
        output = f"memset.m{len(self.fills)}"
        self.outputs[output] = size
        return output


def copied_value(scope: HostScope, name: str) -> str | None:
    """What the host copies or assigns to a scalar, or else its initializer, over `scope`."""
    declared = device_variable(scope.names.unit, name)
    assigned = declared and next((walk.names.locals[name] for walk in scope.walks if name in walk.names.locals), None)
    initial = assigned.symbol if assigned else declared and declared.value and scope.names.translate(declared.value)
    copied = next((walk.symbols[name] for walk in scope.walks if name in walk.symbols), None)
    return copied or _copied_global(scope, name) or initial or None


def _copied_global(scope: HostScope, name: str) -> str | None:
    """A set-up function may copy a global integer, which the launch can see too."""
    code = scope.names.unit.main.code
    sources = re.findall(rf"\bcudaMemcpyToSymbol\s*\(\s*{name}\s*,\s*&?\s*(\w+)", code)
    if len(sources) != 1 or len(re.findall(rf"\b(?:int|unsigned|long|size_t)\s+{sources[0]}\b", code)) != 1:
        return None
    variable = scope.names.lookup(sources[0])
    return variable.symbol if variable and variable.role == "global" else None


def copied_range(scope: HostScope, name: str) -> Range | None:
    """From the least to the greatest integer of a table that the host lists and then copies."""
    table = next((walk.tables[name] for walk in scope.walks if name in walk.tables), None)
    listing = re.compile(rf"\b{table}\s*(?:\[[^\]]*\]\s*)+=?\s*(\{{[^;]*\}})\s*;")
    lists = [each for file in scope.names.unit.files for each in listing.findall(file.code)] if table else []
    items = [item for each in lists for item in re.split(r"[{},]", each) if item.strip()]
    values = [scope.values.constant(scope.names.translate(item)) for item in items]
    integers = [each for each in values if isinstance(each, int)]
    if not values or len(integers) < len(values) or len(lists) > 1 or min(integers) == max(integers):
        return None
    return Range(low=str(min(integers)), high=str(max(integers) + 1))
