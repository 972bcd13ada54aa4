"""Cuts one statement out of its host function, as the body of a function that the recorder can call.

Numbers and pointers become inputs, and so does what is read from objects such as tensors. Any other local, such as a
struct or a lambda, brings the statements that make it, and is the compiler's to work out.
"""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.statements import read_declaration
from kopt_daemon.source.declarations.symbols import declarations_of
from kopt_daemon.source.host.names import chain_ends
from kopt_daemon.source.host.values import NUMBER_TYPE, SYMBOL, HostVariable
from kopt_daemon.source.host.walk import Visit, Walk
from kopt_daemon.source.preprocessing.macros import expand
from kopt_daemon.source.text.tokens import closing, identifiers, is_identifier, joined, tokens

_PLAIN_TYPE = re.compile(rf"{NUMBER_TYPE.pattern}|bool|float|double|cudaStream_t|(?!auto\b).*\*")
_GLOBAL_INPUT = re.compile(rf"{NUMBER_TYPE.pattern}|bool|float|double|auto|.*\*")
_OPERATORS = frozenset("+-*/%")
_ARITHMETIC = re.compile(
    rf"(?:{SYMBOL.pattern}|sizeof\([\w: ]+\)|\((?:{NUMBER_TYPE.pattern})\)|\d+[ulUL]*\b|[-+*/%() ])++"
)
_INNER_NAME = re.compile(r"\bauto (?:[&*.]+ |const )*(\w+)")
"""Such as a generic lambda's parameter, which hides what the walk knows by that name."""
_TYPE = DeclarationKind.TYPE
_UNKNOWN_MACRO = re.compile(r"[A-Z][A-Z_\d]*CHECK[A-Z_\d]*")
_SUFFIX = r"(?: ?(?:\.\w+|\[[^\]]*\]))*"


class HostInput(NamedTuple):
    expression: str
    type: str
    """As C++, in which a `*` marks a pointer only at the end."""

    @property
    def is_pointer(self) -> bool:
        return self.type.endswith("*")


class OpenConstantError(Exception):
    """The argument names a variable that the compiler needs, and that nothing gives a value."""


class Cut:
    """`walk` has reached the statement. `holders` are the kernel's name, and those that hold it."""

    def __init__(self, walk: Walk, holders: Collection[str]) -> None:
        self._names, self._holders = walk.names, holders
        self._arrays = {
            each.name for visit in walk.visits for each in read_declaration(visit.statement.text) if each.is_array
        }
        self.inputs: list[HostInput] = []
        self.constants: list[HostVariable] = []
        """Those that are compiled in, as template arguments are."""
        self._own = set(holders)
        """The locals that the compiler works out."""
        self._compiled: set[str] = set()
        self._declared: dict[str, HostVariable] = {}
        last, kept, wanted = self._names.locals, list[tuple[Visit, list[str]]](), set(holders)
        try:
            for visit, after in zip(
                reversed(walk.visits), (last, *(a.locals for a in walk.visits[::-1])), strict=False
            ):
                kind, start, end, text, *_ = visit.statement
                written = f"{text};" if kind == "simple" else self._names.unit.main.code[start:end]
                written = f"if (!({text})) return;" if visit.is_guard else written
                is_set = any(visit.locals.get(name) is not after.get(name) for name in wanted)  # A macro may hide that.
                if kept and not (visit.is_guard or is_set or wanted & identifiers(written)):
                    continue
                self._names.locals = visit.locals
                words = expand(tokens(written), self._names.expanded_macro)
                if not kept or visit.is_guard or self._may_write(joined(words), wanted):
                    kept.insert(0, (visit, words))
                    self._own |= (used := {*self._used_whole(words)})
                    self._compiled |= {name for name in self._compile_time(words) if self._names.lookup(name)}
                    wanted = (wanted | used) - {each.name for each in read_declaration(visit.statement.text)}
            self.text = self._text(kept)
        finally:
            self._names.locals = last
        self.computed = [last[name].symbol for name in sorted(self._own & last.keys())]
        """The variables that it does not take as inputs."""

    def _is_compilers(self, variable: HostVariable) -> bool:
        is_computed = any(each.needs_run for each in self._names.values.reach([variable.symbol]))
        if variable.role not in ("local", "constant", "result"):
            return is_computed and variable.role == "counter"
        is_plain = _PLAIN_TYPE.fullmatch(variable.type) and variable.name not in self._arrays
        return is_computed or not is_plain or variable.name in self._holders

    def _used_whole(self, words: list[str]) -> Iterator[str]:
        """`config` and `&config`, but not `tensor.size(0)`, which is an input."""
        for index, word in _roots(words):
            if (variable := self._names.locals.get(word)) and self._is_compilers(variable):
                chain = words[index : chain_ends(words, index)[1]]
                is_part = chain[1:2] in (["."], ["->"], ["["]) and words[index - 1 : index] != ["&"]
                part = self._names.values.variables.get(self._names.translate(joined(chain))) if is_part else None
                yield from [word] * (part is None or self._is_compilers(part))

    def _may_write(self, text: str, wanted: set[str]) -> bool:
        """Whether a statement declares one of the `wanted` locals, assigns to it, or hands it to a function."""
        for name in wanted & identifiers(text):
            variable, start = self._names.locals.get(name), rf"(?<![\w.])(?<!->){name}\b"
            if variable is None and name in self._holders:
                pattern = rf"{start}{_SUFFIX}(?:\) ?\([^=]*\))? ?=(?!=)"
            elif variable is None:
                pattern = start
            else:
                passed = rf"[(,] ?{name} ?[,)]|& ?{name}\b|{start}\.\w+\(|" * (variable.role != "constant")
                pattern = rf"{passed}{start}{_SUFFIX} ?(?:(?:[-+*/%&|^]|<<|> ?>)?=(?!=)|\+\+|--)|(?:\+\+|--) ?{start}"
            is_launch = "<<<" in text and variable is not None and not re.search(rf"{start}{_SUFFIX} ?=(?!=)", text)
            if re.search(pattern, text) and not is_launch:
                return True
        return False

    def _text(self, kept: list[tuple[Visit, list[str]]]) -> str:
        """Each statement opens a scope, in which the variables that it reads have their values of that moment."""
        lines = []
        for visit, words in kept:
            self._names.locals, before = visit.locals, len(self.inputs)
            body = [*self._rewritten(words)]
            lines += ["{", *(f"{each.type} kopt_input{at} = {_word(each, at)};" for at, each in self._since(before))]
            read = dict.fromkeys((*self._declared, *(word for _, word in _roots(body))))
            lines += [line for name in read for line in self._definition(name, name in self._compiled)]
            lines += ["{ kopt_begin();" if visit is kept[-1][0] else "{", joined(body)]
        spelled, used = self._names.values.spelled, identifiers(" ".join(lines))
        types = (f"using {name} = {spelled(type)};" for name, type in self._names.types.items() if name in used)
        return "\n".join((*types, *lines, "}" * 2 * len(kept)))

    def _since(self, first: int) -> list[tuple[int, HostInput]]:
        return list(enumerate(self.inputs))[first:]

    def _compile_time(self, words: list[str]) -> Iterator[str]:
        for index, word in enumerate(words[:-1]):
            if words[index + 1] == "<" and is_identifier(word) and not self._names.lookup(word):
                inside = words[index + 1 : closing(words, index + 1) + 1]
                yield from inside if inside[-1] == ">" and ";" not in inside else ()
            elif word in ("constexpr", "static_assert", "case"):
                ends = (at for at in range(index, len(words)) if words[at] == (":" if word == "case" else ";"))
                yield from words[index : closing(words, index + 1) if words[index + 1] == "(" else next(ends, index)]

    def _definition(self, name: str, is_compiled_in: bool) -> Iterator[str]:
        variable, values = self._names.locals.get(name), self._names.values
        if variable is None or variable is (old := self._declared.get(name)):
            return
        if name in self._own and self._is_compilers(variable):
            return
        self._declared[name] = variable
        spelled = values.spelled(variable.symbol) if is_compiled_in else None
        if spelled and spelled != name:
            self.constants += values.reach([variable.symbol])
            number = values.constant(variable.symbol) if "kopt::" in spelled else None
            yield f"constexpr {variable.type} {name} = {spelled if number is None else number};"
            return
        if is_compiled_in and variable.role == "counter" and variable.value in (None, name):
            raise OpenConstantError(name)
        first, type = len(self.inputs), self._type_of(variable)
        axes = (".x", ".y", ".z") if type == "dim3" else ("",)
        self.inputs += [HostInput(variable.symbol + axis, "unsigned" if axis else type) for axis in axes]
        value = ", ".join(_word(each, at) for at, each in self._since(first))
        is_same = old is not None and old.type == variable.type and old.role != "constant"
        yield f"{'' if is_same else type} {name} = {f'dim3({value})' if type == 'dim3' else value};"

    def _type_of(self, variable: HostVariable) -> str:
        """Where nothing declares one, any word will do: the host compiler is told to convert freely."""
        if not variable.type.startswith("auto"):
            return variable.type
        if variable.value and (known := self._names.values.type_of(variable.symbol)):
            return known
        is_pointer = "*" in variable.type or re.search(r"\b(data|data_ptr|get|ptr)\b", variable.name)
        return "cudaStream_t" if "stream" in variable.name.lower() else "void*" if is_pointer else "long long"

    def _rewritten(self, words: list[str]) -> Iterator[str]:
        inner = set(_INNER_NAME.findall(" ".join(words)))
        roots, index = {at for at, word in _roots(words) if word not in inner}, 0
        is_single = ";" not in words[:-1] and words[:1] != ["for"]
        while index < len(words):
            found = self._arithmetic_at(words, index) if is_single else None
            end, given = found or (index in roots and self._opaque_at(words, index)) or (index + 1, None)
            if given:
                yield f"kopt_input{len(self.inputs)}"
                self.inputs.append(given)
            elif not (_UNKNOWN_MACRO.fullmatch(words[index]) and words[index + 1 : index + 2] == ["("]):
                yield words[index]
            index = end

    def _arithmetic_at(self, words: list[str], index: int) -> tuple[int, HostInput] | None:
        """An argument such as `n / 4` or `in + 1`. As one input it keeps its formula, which a plan can then state."""
        if words[index - 1 : index] not in (["("], [","], ["{"], ["="], ["<<<"]):
            return None
        end = index
        while end < len(words) and words[end] not in (",", ")", "}", ";", ">"):
            end = (closing(words, end) if words[end] in "([{" else end) + 1
        if not _OPERATORS & {*words[index + 1 : end]} or (self._own | self._compiled) & {*words[index:end]}:
            return None
        text, values = self._names.translate(joined(words[index:end])), self._names.values
        types = {each.symbol: self._type_of(each) for each in values.reads(text)}
        first, *others = *types.values(), "int"
        is_offset = first.endswith("*") and re.match(rf"{SYMBOL.pattern} \+", text)
        is_integer = all(
            NUMBER_TYPE.fullmatch(each) and each != "dim3" for each in (*[first] * (not is_offset), *others)
        )
        if not (types and is_integer and _ARITHMETIC.fullmatch(text)) or words[end : end + 2].count(">") == 1:
            return None
        typed = SYMBOL.sub(lambda symbol: f"(({types[symbol[0]]})1)", text)
        return end, HostInput(text, first if is_offset else f"decltype({typed})")

    def _opaque_at(self, words: list[str], index: int) -> tuple[int, HostInput] | None:
        """The member, item or call that starts here, if the compiler cannot work it out."""
        names, word = self._names, words[index]
        root, chain = names.lookup(word), words[index : chain_ends(words, index)[1]]
        is_global = root and root.role == "global" and word not in self._compiled and _GLOBAL_INPUT.fullmatch(root.type)
        if (len(chain) == 1 and not is_global) or not self._own.isdisjoint(chain) or (root and root.type == "dim3"):
            return None
        is_value = "(" in chain and "".join(words[index - 1 : index]) not in ("", ";", "{", "}", "else")
        is_value = is_value and all(names.lookup(each) for _, each in list(_roots(chain))[1:])
        is_compilers = (
            word in ("std", "decltype") or word.startswith("cuda") or any(declarations_of(names.unit, word, _TYPE))
        )
        variable = names.values.variables.get(names.translate(joined(chain))) if root or is_value else None
        if variable is None or (is_compilers and not root):
            return None
        return index + len(chain), HostInput(variable.symbol, self._type_of(variable))


def _word(given: HostInput, index: int) -> str:
    return f"kopt::input<{given.type}>(kopt_words, {index})"


def _roots(words: list[str]) -> Iterator[tuple[int, str]]:
    """The names that are no members."""
    for index, word in enumerate(words):
        if is_identifier(word) and words[index - 1 : index] not in (["."], ["->"], ["::"]):
            yield index, word
