"""The values that host code computes, each assigned once, so that what feeds a launch is a plain graph.

An expression here is C++ text in which every host variable has been replaced by its `symbol`.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

from kopt_daemon.core.expression import MAX_LENGTH, Number, try_evaluate
from kopt_daemon.source.text.brackets import split_list, strip_casts, without_casts, wrapped
from kopt_daemon.source.text.tokens import identifiers

SYMBOL = re.compile(r"\bkopt_v\d+\b")
Role: TypeAlias = Literal["local", "constant", "global", "parameter", "opaque", "counter", "result"]
"""A `counter` keeps its first value. A `result` is computed by host code that kopt does not follow."""
_SIZE_OF = re.compile(r"sizeof\(([^()]*)\)")
_SIZES = {"char": 1, "short": 2, "half": 2, "int": 4, "unsigned": 4, "unsigned int": 4, "float": 4, "double": 8}


class OccupancyQuery(NamedTuple):
    asks: Literal["blocks", "grid", "threads"]
    """The blocks on one multiprocessor; or the grid and the block size that fill the card."""
    threads: str
    """The block's size, or the limit on it."""
    shared_bytes: str


@dataclass(eq=False)
class HostVariable:
    symbol: str
    key: str
    """Names the same variable in an edited copy of the file."""
    name: str
    type: str
    role: Role
    value: str | None
    """None where the function does not compute it: the variable is free."""
    hint: str | None = None
    """What one caller passes for a parameter."""
    owner: "HostVariable | None" = None
    """The object that an opaque value, such as `x.size(0)`, is read from."""
    arguments: "tuple[HostVariable, ...]" = ()
    """What an opaque call is given."""
    is_typical: bool = False
    """Its value is one of several that it may take: a default, or an answer that differs from card to card."""
    needs_run: bool = False
    """It is the result of one of the project's functions, which the recorder can call."""
    query: OccupancyQuery | None = None
    """The call that sets it. The answer needs the compiled kernel, so the value comes later."""

    def pin(self, value: str) -> None:
        """Gives a free variable a value, or if that is empty, what its caller passes."""
        self.value = value or self.hint


class Values:
    def __init__(self) -> None:
        self.variables: dict[str, HostVariable] = {}
        self._versions: Counter[str] = Counter()

    def add(self, function: str, name: str, type: str, role: Role, value: str | None) -> HostVariable:
        key = f"{function}:{name}"
        self._versions[key] += 1
        variable = HostVariable(f"kopt_v{len(self.variables)}", f"{key}:{self._versions[key]}", name, type, role, value)
        self.variables[variable.symbol] = variable
        return variable

    def reads(self, text: str) -> list[HostVariable]:
        return [self.variables[symbol] for symbol in SYMBOL.findall(text) if symbol in self.variables]

    def reach(self, texts: Iterable[str], stop: Collection[HostVariable] = ()) -> list[HostVariable]:
        """Every variable that the texts depend on, each after those it reads. Nothing is followed past `stop`."""
        order: dict[HostVariable, None] = {}
        pending = [(variable, False) for text in texts for variable in self.reads(text)][::-1]
        while pending:
            variable, ready = pending.pop()
            if ready or variable.value is None or variable in stop:
                order.setdefault(variable)
            elif variable not in order:
                pending += [(variable, True), *((read, False) for read in reversed(self.reads(variable.value)))]
        return list(order)

    def free(self, texts: Iterable[str], stop: Collection[HostVariable] = ()) -> list[HostVariable]:
        return [each for each in self.reach(texts, stop) if each.value is None and each not in stop]

    def aliases(self, text: str, hints: bool = False) -> list[HostVariable]:
        """The variable that a text plainly is, then the one that it was copied from, and so on."""
        chain = []
        while variable := self.variables.get(strip_casts(text)[0]):
            chain.append(variable)
            text = variable.value or (hints and variable.hint) or ""
        return chain

    def root(self, text: str, hints: bool = False) -> HostVariable | None:
        return next(reversed(self.aliases(text, hints)), None)

    def spelled(self, text: str, names: Mapping[HostVariable, str] = {}, hints: bool = False) -> str | None:
        """The text with each variable's definition in its place, down to `names`; None if a free one is met."""
        known: dict[str, str] = {}

        def spell(expression: str) -> str:
            return SYMBOL.sub(lambda symbol: wrapped(known[symbol[0]]), expression)

        for variable in self.reach([text], names):
            value = names.get(variable) or (spell(variable.value) if variable.value else None)
            if value is None and hints and variable.hint:
                value = self.spelled(variable.hint, names, hints)
            if value is None or len(value) > MAX_LENGTH:
                return None
            known[variable.symbol] = value
        return spell(text)

    def formula(self, text: str, names: Mapping[HostVariable, str] = {}, hints: bool = False) -> str | None:
        """`spelled`, as near to the language of `core.expression` as it goes."""
        spelled = self.spelled(text, names, hints)
        sized = spelled and _SIZE_OF.sub(lambda size: str(_SIZES.get(size[1], size[0])), spelled)
        return sized and without_casts(sized)

    def constant(self, text: str, hints: bool = False, item_size: int | None = None) -> Number | None:
        """The value, where Python can tell it. `item_size` stands for the size of any type that is not built in."""
        formula = self.formula(text, hints=hints) or ""
        return try_evaluate(_SIZE_OF.sub(str(item_size), formula) if item_size else formula)

    def written(self, text: str) -> str:
        """The text in the host's own names, for a message."""
        return SYMBOL.sub(lambda symbol: self.variables[symbol[0]].name, text)

    def type_of(self, text: str) -> str | None:
        """The type of an argument, as far as declarations and casts show it."""
        inner, cast = strip_casts(text)
        if cast:
            return cast
        if re.fullmatch(r"-? ?(\d+\.\d*|\.\d+|\d+(?=e))(e[-+]?\d+)?f?", inner):
            return "float" if inner.endswith("f") else "double"
        variable = next(iter(self.reads(inner)), None)
        if variable is None:
            return "int" if inner.lstrip("- ").isdecimal() else None
        if inner.startswith("&") and variable.owner:
            return variable.owner.type
        if variable.type.startswith("auto"):
            return self.type_of(variable.value) if variable.value else None
        return variable.type


NUMBER_TYPE = re.compile(r"dim3|(?:(?:unsigned|int|long|short|uint|(?:std::)?size_t|u?int\d+_t) ?)+")


_MAX_STEPS = 3


def is_placeholder(variable: HostVariable, code: str) -> bool:
    """Tells the 0 in `int n = 0;`, which a size that is read later replaces, from a flag's default."""
    is_zero = NUMBER_TYPE.fullmatch(variable.type) and variable.value in ("0", "-1", "- 1")
    return bool(is_zero) and variable.name in _grid_names(code)


@lru_cache(maxsize=8)
def _grid_names(code: str) -> set[str]:
    """Those from which some launch's grid is computed."""
    launches = re.findall(r"<<<([^;]*?)>>>", code)
    found = set(identifiers(" ".join(grid for each in launches for grid in split_list(each)[:1])))
    for _ in range(_MAX_STEPS):
        for name in tuple(found):
            values = re.findall(rf"\b{re.escape(name)}(?:\.[xyz])?\s*(?:=(?!=)|[({{])([^;{{]*)", code)
            found |= identifiers(" ".join(values))
    return found
