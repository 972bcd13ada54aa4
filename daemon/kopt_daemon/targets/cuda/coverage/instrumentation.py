"""Splits device code into statements, and puts a coverage probe at the start of every branch."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib.resources import files
from itertools import pairwise
from typing import NamedTuple

from kopt_daemon.core.build import Program
from kopt_daemon.source.preprocessing.expansion import SourceLine, Token, expanded, written_out
from kopt_daemon.source.text.tokens import closing, is_identifier, split_commas

_ORDER, _EQUALITY = ("<", ">", "<=", ">="), ("==", "!=")
_TYPE_WORD = re.compile(r"unsigned|long|int|short|char|float|double|u?int\d+_t|size_t|static_cast|sizeof")
_LIBRARY_CONSTANT = re.compile(r"[A-Z\d]+_M(?:AX|IN)|INFINITY|CUDART_\w+")
_LARGE = 4096
_MOST_DEPTH = 8


class _Test(NamedTuple):
    operator: str
    """Empty where a value is tested as it is."""
    sides: tuple[Sequence[str], Sequence[str]]


class Definitions:
    """What each name was last given, as far as the code has been read."""

    def __init__(self) -> None:
        self.values: dict[str, Sequence[str]] = {}

    def is_bounds_check(self, condition: Sequence[str]) -> bool:
        """It only orders sizes and indices, or tests one for zero. It has no constant limit and no special value."""

        def is_plain(test: _Test) -> bool:
            words = [word for side in test.sides for word in side]
            constants = [each for side in test.sides if (each := self._constant(side)) is not None]
            if not test.operator or any(map(_is_notable, words)) or any(c not in (["0"], ["1"]) for c in constants):
                return False
            return test.operator in _ORDER or (constants == [["0"]] and len(words) == 2)

        return all(map(is_plain, self._tests(condition)))

    def has_threshold(self, condition: Sequence[str]) -> bool:
        """It tests for a special value, or against a large constant. Work that it skips must be seen to be skipped."""
        for test in self._tests(condition):
            for constant in filter(None, map(self._constant, test.sides)):
                is_special = test.operator in _EQUALITY and constant not in (["0"], ["1"], ["-", "1"])
                if is_special or "<<" in constant or any(map(_is_large, constant)):
                    return True
        return False

    def _tests(self, words: Sequence[str], depth: int = 0) -> Iterator[_Test]:
        while words and words[0] == "!":
            words = words[1:]
        outer = dict(_outside_brackets(words))
        if (join := next((index for index, word in outer.items() if word in ("&&", "||")), None)) is not None:
            yield from (*self._tests(words[:join], depth), *self._tests(words[join + 1 :], depth))
        elif words and words[0] == "(" and closing(words, 0) == len(words) - 1:
            yield from self._tests(words[1:-1], depth)
        elif len(words) == 1 and words[0] in self.values and depth < _MOST_DEPTH:
            yield from self._tests(self.values[words[0]], depth + 1)
        else:
            shifts = {index + step for index in outer for step in (0, 1) if words[index : index + 2] == [">", ">"]}
            at = next((i for i, word in outer.items() if word in (*_ORDER, *_EQUALITY) and i not in shifts), None)
            yield _Test("", (words, ())) if at is None else _Test(words[at], (words[:at], words[at + 1 :]))

    def _constant(self, words: Sequence[str], depth: int = 0) -> list[str] | None:
        """The expression in literals alone, if it can be written so."""
        result: list[str] = []
        for word in words:
            if not is_identifier(word) or _LIBRARY_CONSTANT.fullmatch(word):
                result += [re.sub(r"(?<=^\d)[uUlL]+$", "", word)]
            elif word in self.values and depth < _MOST_DEPTH:
                if (inner := self._constant(self.values[word], depth + 1)) is None:
                    return None
                result += inner
            elif not _TYPE_WORD.fullmatch(word):
                return None
        return [word for word in result if word not in "()"] or None


def _outside_brackets(words: Sequence[str]) -> Iterator[tuple[int, str]]:
    index = 0
    while index < len(words):
        yield index, words[index]
        is_bracket = words[index] in ("(", "[") or (words[index] == "<" and words[index - 1].endswith("_cast"))
        index = closing(words, index) + 1 if is_bracket else index + 1


def _is_large(word: str) -> bool:
    digits = re.fullmatch(r"(0[xX][\da-fA-F]+|[1-9]\d*)[uUlL]*", word.replace("'", ""))
    return int(digits[1], 0) >= _LARGE if digits else bool(re.fullmatch(r"U?(?:INT|L?LONG|SHRT)\d*_MAX", word))


def _is_notable(word: str) -> bool:
    return _is_large(word) or bool(re.match(r"\d*\.\d|\d+[.eE]", word))


COUNTERS = "kopt_reached"
_PROBE_IN_PTX = re.compile(r"// kopt probe (\d+)")
_BEFORE_BODY = frozenset({")", "const", "noexcept", "mutable", "override", "}", "&"})
_ATTRIBUTES = frozenset({"__align__", "alignas", "__attribute__", "__builtin_align__", "decltype"})
_UNEVALUATED = frozenset({"assert", "static_assert", "sizeof", "decltype", "noexcept", "__builtin_assume"})
_BEFORE_CONDITION = re.compile(r"[(\[{,;?:]|return|(?:[-+*/%&|^]|<<)?=")
_TRAP = re.compile(r"\b(?:__trap|__builtin_trap|__builtin_unreachable|abort) \(|\bassert \( (?:0|false|! \")")
_CONSTANT = re.compile(r"[-( ]*(?:[\d.][\w.+-]*|INFINITY|[A-Z]+_M(?:AX|IN)|true|false|nullptr|NULL)[ )]*")


@dataclass(frozen=True)
class ProbedStatement:
    key: str
    """The same for the same words under the same condition, wherever they stand."""
    probe: int
    """It ran if this probe did."""
    places: frozenset[SourceLine]
    guards: tuple[frozenset[SourceLine], ...]
    """The lines of each condition that it depends on, the innermost last."""
    traps: bool = False
    """It is in a branch that stops the kernel with an error."""


@dataclass(frozen=True)
class Instrumented:
    program: Program
    statements: tuple[ProbedStatement, ...]
    probes: int


@dataclass(frozen=True)
class Branch:
    """Statements that run together."""

    probe: int
    condition: str = ""
    guards: tuple[frozenset[SourceLine], ...] = ()
    checks_bounds: bool = False
    """If so, an exit or a literal here is no work that needs to be seen."""


@lru_cache(maxsize=32)
def instrument(program: Program, arch: str, facts: tuple[str, ...] = ()) -> Instrumented:
    """`facts` are conditions that hold whenever the kernel starts. They let the compiler remove more dead code."""
    walker = Walker(expanded(program.text, arch), facts)
    walker.find_bodies(0, len(walker.words), None)
    prelude = (files("kopt_daemon.targets.cuda.coverage") / "probes.cuh").read_text()
    text = f"#define KOPT_PROBES {walker.probes + 1}\n{prelude}{written_out(walker.with_probes())}"
    # Probes cost registers, and the largest block must still launch.
    flags = (*(flag for flag in program.flags if "maxrregcount" not in flag), "--maxrregcount=64")
    probed = program.model_copy(update={"text": text, "names": (*program.names, COUNTERS), "flags": flags})
    return Instrumented(probed, walker.finished_statements(), walker.probes)


def live_probes(ptx: str) -> frozenset[int]:
    """The probes that the compiler could not prove unreachable."""
    return frozenset(map(int, _PROBE_IN_PTX.findall(ptx)))


class Walker:
    """Reads C++ by its brackets and keywords alone, which is enough once macros are expanded."""

    def __init__(self, words: Sequence[Token], facts: Sequence[str]) -> None:
        self.words, self._facts = list(words), facts
        self.probes = 0
        self._statements: list[ProbedStatement] = []
        self._inserted: dict[int, list[str]] = defaultdict(list)
        self._trapping: set[int] = set()
        self._constants: dict[str, str] = {}
        self._definitions = Definitions()

    def with_probes(self) -> list[Token]:
        result: list[Token] = []
        for index, word in enumerate(self.words):
            result += [Token(text, word.place) for text in self._inserted.get(index, ())]
            result.append(word)
        return result

    def finished_statements(self) -> tuple[ProbedStatement, ...]:
        return tuple(replace(each, traps=each.probe in self._trapping) for each in self._statements)

    def _word(self, index: int) -> str:
        return self.words[index] if 0 <= index < len(self.words) else ""

    def _new_probe(self, before: int, form: str = "{};") -> int:
        self._inserted[before].append(form.format(f"kopt_probe<{self.probes}>()"))
        self.probes += 1
        return self.probes - 1

    def _under(self, outer: Branch, probe: int, start: int, end: int, side: str = "") -> Branch:
        header = self.words[start:end]
        guards = (*outer.guards, frozenset(word.place for word in header))
        checks_bounds = self._definitions.is_bounds_check(header[1:] if header[:1] == ["if"] else header)
        return Branch(probe, side + self._key(header), guards, checks_bounds)

    def _key(self, words: Sequence[Token]) -> str:
        """A constant's definition counts as part of each statement that names it."""
        return " ".join(self._constants.get(word, word) for word in words if not word.is_directive)

    def _record(self, words: Sequence[Token], branch: Branch) -> None:
        places = frozenset(word.place for word in words if not word.is_directive)
        key = f"{branch.condition} => {self._key(words)}"
        self._statements.append(ProbedStatement(key, branch.probe, places, branch.guards))
        if _TRAP.search(" ".join(words)):
            self._trapping.add(branch.probe)

    def find_bodies(self, start: int, end: int, branch: Branch | None) -> list[Token]:
        """Instruments each function and lambda in the range, and each `?:` if it is inside one. Returns the rest."""
        rest: list[Token] = []
        index = opening = start
        while index < end:
            word = self.words[index]
            if word == "{" and self._is_body(opening, index):
                is_kernel = "__global__" in self.words[opening:index]
                self._inserted[index + 1] += [f"__builtin_assume({fact});" for fact in self._facts if is_kernel]
                entry = Branch(self._new_probe(index + 1), guards=branch.guards if branch else ())
                index = opening = self._block(index, entry)[0]
                continue
            if word in _UNEVALUATED and self._word(index + 1) == "(":
                after = closing(self.words, index + 1) + 1
                rest += self.words[index:after]
                index = after
                continue
            if word == "template" and self._word(index + 1) == "<":
                self._define_template_parameters(index + 1)
            elif word == "?" and branch:
                self._conditional(start, index, end, branch)
            elif word == "=":
                self._define(opening, index, end, is_local=branch is not None)
            opening = index + 1 if word in (";", "{") else opening
            rest.append(word)
            index += 1
        return rest

    def _define(self, opening: int, equals: int, end: int, *, is_local: bool) -> None:
        declared, value = self.words[opening:equals], self.words[equals + 1 : self._arm_end(equals, end, (",", ";"))]
        if is_local and not {"const", "constexpr", "bool"} & set(declared):
            self._definitions.values.pop(self._word(equals - 1), None)
        elif is_local or not {"template", "("} & set(declared):
            self._definitions.values[self._word(equals - 1)] = value
            if not is_local:
                name = next((a for a, b in pairwise(declared) if b == "["), self._word(equals - 1))
                self._constants[name] = f"{name}={self._key(value)}"

    def _define_template_parameters(self, opening: int) -> None:
        """Their values are not known here, but they are constants."""
        for parameter in split_commas(self.words[opening + 1 : closing(self.words, opening)]):
            if declared := parameter[: parameter.index("=")] if "=" in parameter else parameter:
                self._definitions.values[declared[-1]] = ["2"]

    def _is_body(self, opening: int, brace: int) -> bool:
        """Whether the brace opens a function, and not a type, a namespace or an initializer."""
        header = [word for word in self.words[opening:brace] if not word.is_directive]
        if not header or ";" not in self.words[brace : closing(self.words, brace)]:
            return False
        if header[-1] in (")", "]"):
            opener = _opening(header)
            before = header[opener - 1] if opener else ""
            return before not in _ATTRIBUTES if header[-1] == ")" else before == "return" or not is_identifier(before)
        return header[-1] in _BEFORE_BODY or ") ->" in " ".join(header)

    def _conditional(self, start: int, question: int, end: int, branch: Branch) -> None:
        colon = self._arm_end(question + 1, end, (":",))
        last = self._arm_end(colon + 1, end, (":", ",", ";"))
        arms = self.words[question + 1 : colon], self.words[colon + 1 : last]
        # `?:` binds more loosely than `||`, so the second arm's probe needs no brackets around the condition.
        probes = {1: self._new_probe(question, "|| {}")}
        # After a comma, 0 would no longer be a null pointer.
        if arms[0] and list(arms[0]) not in (["0"], ["NULL"]):
            probes[0] = self._new_probe(question + 1, "({},")
            self._inserted[colon].append(")")
        for side, probe in probes.items():
            arm = self._under(branch, probe, self._condition_start(start, question), question, "?:"[side])
            if not (arm.checks_bounds and _CONSTANT.fullmatch(" ".join(arms[side]))):
                self._record(arms[side], arm)

    def _condition_start(self, first: int, index: int) -> int:
        while index > first and not _BEFORE_CONDITION.fullmatch(word := self.words[index - 1]):
            index = first + _opening(self.words[first:index]) if word in (")", "]") else index - 1
        return index

    def _arm_end(self, index: int, end: int, stops: Sequence[str]) -> int:
        nested = 0
        while index < end and (word := self.words[index]) not in (")", "]", "}") and (nested or word not in stops):
            nested += (word == "?") - (word == ":")
            index = (closing(self.words, index) if word in ("(", "[", "{") else index) + 1
        return index

    def _end_of_statement(self, index: int) -> int:
        return self._arm_end(index, len(self.words), (";",))

    def _block(self, brace: int, branch: Branch) -> tuple[int, set[str]]:
        """Like `_statement`, returns the index after it and the kinds of jump that may leave it."""
        index, end = brace + 1, closing(self.words, brace)
        outer, jumps = branch, set[str]()
        while self._after_directives(index) < end:
            start = self._after_directives(index)
            if self.words[start] in ("case", "default") or self._word(start + 1) == ":":
                index = self._arm_end(start, end, (":",)) + 1
                branch = self._under(outer, self._new_probe(index), start, index, outer.condition)
                continue
            index, leaving = self._statement(start, branch)
            jumps |= leaving
            if leaving and self._after_directives(index) < end:
                lines = frozenset(word.place for word in self.words[start:index])
                branch = Branch(self._new_probe(index), branch.condition, (*branch.guards, lines))
        return end + 1, jumps

    def _after_directives(self, index: int) -> int:
        while True:
            if self._word(index).startswith("#"):
                index += 1
            elif self._word(index) == "_Pragma":
                index = closing(self.words, index + 1) + 1
            elif self._word(index) == "[" and self._word(index + 1) == "[":
                index = closing(self.words, index) + 1
            else:
                return index

    def _statement(self, start: int, branch: Branch) -> tuple[int, set[str]]:
        word = self._word(start)
        if word == "{":
            return self._block(start, branch)
        if word == "do":
            index, jumps = self._statement(self._after_directives(start + 1), branch)
            return self._end_of_statement(index) + 1, jumps - {"break", "continue"}
        if word in ("if", "for", "while", "switch"):
            return self._control(start, branch)
        end = self._end_of_statement(start)
        if own := self.find_bodies(start, end, branch):
            is_jump = word in ("return", "break", "continue", "goto")
            is_bare = is_jump and word != "goto" and (len(own) == 1 or bool(_CONSTANT.fullmatch(" ".join(own[1:]))))
            if not (is_bare and branch.checks_bounds):
                self._record(own, branch)
            return end + 1, {word} if is_jump else set()
        return end + 1, set()

    def _control(self, start: int, branch: Branch) -> tuple[int, set[str]]:
        keyword = self.words[start]
        body = closing(self.words, start + 1 + (self._word(start + 1) == "constexpr")) + 1
        self._record(self.find_bodies(start, body, branch), branch)
        if keyword == "switch":
            index, jumps = self._statement(body, self._under(branch, branch.probe, start, body))
            return index, jumps - {"break"}
        index, jumps = self._nested(body, self._under(branch, self._new_probe(body, "{{ {};"), start, body))
        if keyword != "if":
            return index, jumps - {"break", "continue"}
        if self._word(index) == "else":
            otherwise = self._under(branch, self._new_probe(index + 1, "{{ {};"), start, body, "else ")
            index, more = self._nested(index + 1, otherwise)
            return index, jumps | more
        if self._definitions.has_threshold(self.words[start + 1 : body]):
            otherwise = self._under(branch, self._new_probe(index, "else {};"), start, body, "else ")
            self._record(self.words[start:body], otherwise)
        return index, jumps

    def _nested(self, start: int, branch: Branch) -> tuple[int, set[str]]:
        """The body of a control statement, whose probe has opened a brace."""
        index, jumps = self._statement(self._after_directives(start), branch)
        self._inserted[index].append("}")
        return index, jumps


def _opening(words: Sequence[str]) -> int:
    """The index of the bracket that the last word closes."""
    closer, opener, depth = words[-1], {")": "(", "]": "["}[words[-1]], 0
    for index in reversed(range(len(words))):
        depth += (words[index] == closer) - (words[index] == opener)
        if depth == 0:
            return index
    return 0
