"""Chooses which of a launch's host variables are dimensions, and gives the other free ones a value."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.expression import names_in
from kopt_daemon.core.plan import PlanNote
from kopt_daemon.core.shape import Shape
from kopt_daemon.source.declarations.symbols import declarations_of, members_of
from kopt_daemon.source.host.names import MULTIPROCESSORS, device_property
from kopt_daemon.source.host.values import NUMBER_TYPE, SYMBOL, HostVariable
from kopt_daemon.source.launches.routes import HostLaunch, UnplannedError
from kopt_daemon.source.text.brackets import strip_casts, wrapped

_BLOCK_SIZE = re.compile(r"block_?(size|dim)|threads|tpb|warps", re.IGNORECASE)
_GEOMETRY = re.compile(r"blocks|grid|shared|sh?mem", re.IGNORECASE)
_EQUALITY = re.compile(rf"\(?({SYMBOL.pattern})\)? == (.+)")
_OPERAND = rf"(?:{SYMBOL.pattern}|\({SYMBOL.pattern}(?: \* {SYMBOL.pattern})*\))"
_QUOTIENT = re.compile(rf"({SYMBOL.pattern})\)?((?: / {_OPERAND})+)")
_INTEGER_TYPE = re.compile(r"auto|(?:(?:unsigned|int|long|short|char|uint|(?:std::)?\w+_t) ?)+")
_THREADS_BY_AXES = {1: 256, 2: 16, 3: 8}


class CaptureHints(NamedTuple):
    threads: int
    """The block's width, for where the source leaves it open."""
    is_open: bool = False
    """Loop counters, and integers that kopt cannot follow, become dimensions, whose values the capture then gives."""
    numbers: Mapping[str, float] = {}
    """What the kernel was passed."""


class LaunchInputs:
    def __init__(
        self, launch: HostLaunch, compiled_in: Collection[str], named: Sequence[str], hints: CaptureHints | None
    ) -> None:
        """`compiled_in` holds the global names that the kernel reads; `named`, the dimensions that annotations name."""
        self._launch, self._values, self._compiled_in, self._named = launch, launch.scope.values, compiled_in, named
        self._threads, self._is_open, self._captured = hints or CaptureHints(0)
        self._flags: dict[HostVariable, float] = {}
        self.variables: dict[HostVariable, str] = {}
        """The launcher's inputs, each with its value in terms of the dimensions."""
        self.dimensions: list[str] = []
        self.seen: Shape = {}
        self.pins: dict[str, str] = {}
        self.notes: list[PlanNote] = []
        self.block_sizes: list[HostVariable] = []
        """Those of `variables` that kopt gave a number, and that callers may give another."""

    def pin_equalities(self, guards: Sequence[str]) -> None:
        """`case 64:` and `if (size == 64)` leave a variable no choice."""
        for match in filter(None, map(_EQUALITY.fullmatch, guards)):
            variable, value = self._values.root(match[1]), self._values.constant(match[2])
            if variable and variable.value is None and value is not None and variable.name not in self._named:
                self._pin(variable, str(value))

    def take_integers(self, arguments: Mapping[str, str], others: Sequence[str]) -> None:
        """`arguments` maps the kernel's integer parameters to what is passed. `others` is all else that is computed."""
        texts = [*arguments.values(), *others]
        for name, text in arguments.items():
            root = self._values.root(text)
            if root and self._divisors(root, texts) and name not in self._named:
                continue
            if root and root not in self.variables and self._can_vary(name, root, texts):
                member = name.rpartition(".")[2]
                is_free = member == name or member not in (*arguments, *self.dimensions)
                self._add_dimension(root, member if is_free else name.replace(".", "_"))

    def take_flag(self, name: str, text: str) -> None:
        """A flag that the host leaves open has the value that a capture shows the kernel to get."""
        if name in self._captured:
            self._flags |= dict.fromkeys(self._values.aliases(text, hints=True), int(self._captured[name]))

    def take_allocated(self, others: Sequence[str]) -> None:
        """A constant that sets both the grid and an allocation is a size, though the kernel never sees it."""
        values, configuration = self._values, self._launch.configuration
        allocated = values.reach(size for walk in self._launch.scope.walks for size in walk.allocations.values())
        for variable in values.reach(configuration[:1], self.variables):
            is_literal = variable.value and not values.reads(variable.value) and values.constant(variable.value)
            is_named = variable.name.isidentifier() and variable.name not in self.dimensions
            is_size = variable in allocated and is_literal and is_named and not _GEOMETRY.search(variable.name)
            if is_size and variable not in self.variables and self._can_vary(variable.name, variable, others):
                self._add_dimension(variable, variable.name)

    def give(self, variable: HostVariable, expression: str) -> None:
        """The variable, and the callers' variables that it was copied from, take a value."""
        for each in self._values.aliases(variable.symbol, hints=True):
            if each is variable or not self._is_frozen(each):
                self.variables.setdefault(each, expression)

    def settle(self, texts: Sequence[str], taken: Collection[str]) -> None:
        """Leaves no free variable in `texts`. New dimensions avoid the names in `taken`."""
        while free := self._values.free(texts, self.variables):
            free.sort(key=lambda each: bool(self._divisors(each, texts)))
            if (value := self._setting(free[0])) is not None:
                if free[0] in self.block_sizes:
                    self.variables[free[0]] = value
                else:
                    self._pin(free[0], value)
                continue
            name = re.sub(r"\W+", "_", self._names_of(free[0])[0], flags=re.ASCII).strip("_") or "size"
            # A tensor whose count is divided holds whole rows, so that count is no dimension of its own.
            row = None if name in self._named else self.formula(" * ".join(self._divisors(free[0], texts)))
            name = re.sub(r"\W+", "_", free[0].name.removesuffix("numel()"), flags=re.ASCII) + "rows" if row else name
            while name in self.dimensions or name in taken:
                name += "_"
            if row:
                self.dimensions.append(name)
                self.give(free[0], f"{name} * {wrapped(row)}")
            else:
                self._add_dimension(free[0], name)

    def open_counters(self, texts: Sequence[str], taken: Collection[str]) -> None:
        for variable in self._values.reach(texts, self.variables) if self._is_open else ():
            is_counter = variable.role == "counter" and _INTEGER_TYPE.fullmatch(variable.type)
            if is_counter and variable not in self.variables and not self._is_frozen(variable):
                name = re.sub(r"\W+", "_", variable.name, flags=re.ASCII)
                while name in self.dimensions or name in taken:
                    name += "_"
                self.dimensions.append(name)
                self.variables[variable] = name

    def is_captured(self, text: str) -> bool:
        """Whether a capture gives this flag or float, which follows no dimension and so need not be computed."""
        return bool(self._threads) and not self.decide(text)

    def open_typical(self) -> None:
        """Where the geometry rests on one of several values, such as a default, the others are verified too."""
        for variable in self._values.reach(self._launch.configuration, self.variables):
            value = self._values.constant(variable.symbol) if variable.is_typical else None
            if isinstance(value, int) and variable not in self.variables and not self._is_frozen(variable):
                self.variables[variable] = str(value)
                self.block_sizes.append(variable)

    def _divisors(self, count: HostVariable, texts: Sequence[str]) -> list[str]:
        """The sizes that a tensor's count of elements is divided by, as in `x.numel() / x.size(-1)`."""
        values = self._values
        if not count.name.endswith("numel()"):
            return []
        for text in (*texts, *(each.value or "" for each in values.reach(texts))):
            for quotient in _QUOTIENT.finditer(text):
                divisors = SYMBOL.findall(quotient[2])
                is_size = values.free(divisors) and count not in values.reach(divisors)
                is_size = is_size and not any(map(self._is_block_size, values.free(divisors)))
                if is_size and values.root(quotient[1]) is count:
                    return divisors
        return []

    def formula(self, text: str) -> str | None:
        """The text in the language of plans, if it can be said there."""
        formula = self._values.formula(text, self.variables)
        try:
            return formula if formula and set(names_in(formula)) <= set(self.dimensions) else None
        except InputError:
            return None

    def open_block_sizes(self) -> tuple[tuple[str, str], ...]:
        named = ((each.key, re.sub(r"\W+", "_", self._names_of(each)[0], flags=re.ASCII)) for each in self.block_sizes)
        return tuple((key, name) for key, name in named if name not in self.dimensions)

    def are_enough_for(self, text: str) -> bool:
        return not self._values.free([text], self.variables)

    def decide(self, text: str) -> bool:
        """Whether the text depends on the dimensions, and on nothing else that is free."""
        reached = self._values.reach([text], self.variables)
        return self.are_enough_for(text) and not (self.variables.keys() - self.block_sizes).isdisjoint(reached)

    def _pin(self, variable: HostVariable, value: str) -> None:
        self.pins[variable.key] = value
        variable.pin(value)

    def _add_dimension(self, variable: HostVariable, name: str) -> None:
        seen = self._values.constant(variable.symbol, hints=True)
        if isinstance(seen, int) and seen >= 1:
            self.seen[name] = seen
        self.dimensions.append(name)
        self.give(variable, name)

    def _is_frozen(self, variable: HostVariable) -> bool:
        is_compiled_in = variable.role == "global" and variable.name in self._compiled_in
        return is_compiled_in or variable in self._launch.template_inputs

    def _in_block(self, variable: HostVariable) -> bool:
        return variable in self._values.reach([self._launch.configuration[1]], self.variables)

    def _names_of(self, variable: HostVariable) -> list[str]:
        """Its own name and those of its copies, identifiers first: `rows` says more than `x.size(0)`."""
        copies = (each for each in self._values.variables.values() if variable in self._values.aliases(each.symbol))
        return sorted((each.name for each in copies), key=lambda name: not name.isidentifier())

    def _is_block_size(self, variable: HostVariable) -> bool:
        return self._in_block(variable) and any(map(_BLOCK_SIZE.search, self._names_of(variable)[:1]))

    def _can_vary(self, name: str, root: HostVariable, texts: Sequence[str]) -> bool:
        values, seen = self._values, self._values.constant(root.symbol, hints=True)
        is_setting = self._is_block_size(root) or (root.value is not None and self._in_block(root))
        if name not in self._named and (is_setting or (seen is not None and seen < 1)):
            return False
        if root.value is None:
            return True
        if root.role == "counter" or root.key in self.pins or any(map(self._is_frozen, values.reach([root.symbol]))):
            return False
        if any("*" in each.type or self._is_computed(each) for each in values.free([root.value], self.variables)):
            return True  # Such as what is left after a filter: nothing shows it, and the kernel is told it.
        # A computed variable stands for its inputs only if nothing else reads them and it can take any value.
        if not set(values.reach([root.value])).isdisjoint(values.reach(texts, [root])):
            return False
        factors = [strip_casts(factor)[0] for factor in strip_casts(root.value)[0].split(" * ")]
        return not values.free([root.value]) or all(map(SYMBOL.fullmatch, factors))

    def _setting(self, variable: HostVariable) -> str | None:
        """The value of a free variable that is not a size of the problem; empty to take the caller's."""
        if variable.name in self._named:
            return None
        seen = self._values.constant(variable.symbol, hints=True)
        is_integer, in_block = _INTEGER_TYPE.fullmatch(variable.type), self._in_block(variable)
        is_geometry = in_block or _GEOMETRY.search(variable.name)
        is_size = is_integer and not is_geometry and (seen is None or seen >= 1)
        if variable.hint and variable.role == "parameter" and not is_size:
            return ""
        if is_integer and MULTIPROCESSORS.search(variable.name):
            return self._open(variable, device_property("multiProcessorCount", self._launch.scope.names.card) or 1)
        if variable.type == "bool":
            is_off = any(re.fullmatch(rf"!\(?{variable.symbol}\)?", each) for each in self._launch.guards)
            return self._open(variable, self._flags.get(variable, 0 if is_off else seen or 1))
        if variable.type in ("float", "double") and seen:
            return self._choose(variable, seen)
        if not is_integer or (self._is_computed(variable) and not self._is_open):
            raise UnplannedError(
                f"The launch at {self._launch.place} depends on `{variable.name}`, whose value its file does not show.",
                guessed_launch(self.dimensions),
                fix="Give the geometry with `// kopt: launch`.",
            )
        if self._is_block_size(variable) or (in_block and variable.role == "parameter"):
            block = self._values.root(self._launch.configuration[1])
            axes = re.match(r"dim3\((.*)\)", (block and block.value) or self._launch.configuration[1])
            if self._threads and not seen and (axes is None or len(SYMBOL.findall(axes[1])) == 1):
                return str(self._threads)
            return self._open(variable, seen or _THREADS_BY_AXES.get(len(SYMBOL.findall(axes[1])) if axes else 1, 8))
        return None

    def _is_computed(self, variable: HostVariable) -> bool:
        """Whether it is a whole `dim3`, or a function of the launch's other numbers. Neither is a size of its own."""
        if variable.owner in self.variables or variable.role == "result":
            return True
        values, unit = self._values, self._launch.scope.names.unit
        function = re.match(r"(?:\w+ ?:: ?)*(\w+) ?[<(]", variable.name)
        numbers = [each for each in variable.arguments if NUMBER_TYPE.fullmatch(values.type_of(each.symbol) or "")]
        given = values.reach((each.symbol for each in variable.arguments), self.variables)
        if not re.search(r'\barg[cv]\b|"', variable.name) and (
            (function and numbers) or not self.variables.keys().isdisjoint(given)
        ):
            return True
        if variable.role != "opaque" or variable not in map(values.root, self._launch.configuration[:2]):
            return False
        last = re.findall(r"[A-Za-z_]\w*", variable.name.partition("(")[0])[-1]
        members = members_of(unit, variable.owner.type) if variable.owner else []
        types = [each.type for each in members if each.name == last]
        types += [file.code[each.start : each.end].partition(last)[0] for file, each in declarations_of(unit, last)]
        return any("dim3" in each for each in types) if types else "grid" in last.lower()

    def _open(self, variable: HostVariable, value: float) -> str:
        if not self._is_frozen(variable):
            self.block_sizes.append(variable)
        return self._choose(variable, value)

    def _choose(self, variable: HostVariable, value: float) -> str:
        self.notes.append(
            PlanNote(text=f"The launch's file leaves `{self._names_of(variable)[0]}` open, so kopt took {value}.")
        )
        return str(value)


def guessed_launch(dimensions: Sequence[str]) -> str:
    return f"launch <<<({' * '.join(dimensions[:2])} + 255) / 256, 256>>>" if dimensions else "launch <<<1024, 256>>>"
