"""Finds the statements that may launch a kernel without spelling the launch out. Only running one shows what it does.

Such a statement names the kernel, or something that holds it: a variable, a table, a generic lambda or a function.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache

from kopt_daemon.core.base import closure
from kopt_daemon.core.source import Kernel, Source, Span
from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.statements import Statement, parse_statements
from kopt_daemon.source.host.scope import function_at
from kopt_daemon.source.launches.sites import LaunchSite
from kopt_daemon.source.preprocessing.macros import expand
from kopt_daemon.source.preprocessing.unit import Unit, recent_unit
from kopt_daemon.source.text.brackets import closing, fragment, read_call, split_fragments
from kopt_daemon.source.text.tokens import closing as closing_word
from kopt_daemon.source.text.tokens import identifiers, joined, line_of, tokens

_QUERY = re.compile(r"\b(?:cudaFunc[SG]et\w+|cudaOccupancy\w+|decltype|sizeof)\s*\(")
_LAMBDA = re.compile(r"\]\s*(<[^{;]*?>\s*)?(?:\(([^{;]*?)\)[^{;()]*)?\{")
_ASSIGNED = re.compile(r"[^=]*?(?:\(\s*\*\s*(?:const\s+)?(\w+)[^=]*|(\w+)\s*(?:\[[^=]*\]\s*|\.\w+\s*)*)=(?!=)")
_CALLS = re.compile(r"[\w>\]]\s*\(|<<<")


@dataclass(frozen=True)
class CallSite(LaunchSite):
    """Its span, grid, block and shared memory are all the whole statement."""

    holders: frozenset[str] = frozenset()
    """The kernel's name, and those that hold it."""
    lambdas: tuple[Span, ...] = ()
    """The function's generic lambdas that name the kernel. The launches in those need the calls' types."""


def call_sites(source: Source, kernel: Kernel) -> tuple[CallSite, ...]:
    unit = recent_unit(source, kernel.project)
    return _call_sites(unit, kernel.qualified_name) if any(kernel.name in file.code for file in unit.files) else ()


@lru_cache(maxsize=64)
def _call_sites(unit: Unit, qualified_name: str) -> tuple[CallSite, ...]:
    finder = _Finder(unit, qualified_name)
    for each in unit.declarations:
        if each.kind is DeclarationKind.VARIABLE and finder.names_it(each.start, each.end, False):
            finder.shared.update(each.declarator.names)
    return tuple(sorted(finder.sites(), key=lambda site: site.span.start))


class _Finder:
    def __init__(self, unit: Unit, qualified_name: str) -> None:
        self._unit, self._code, self._qualified = unit, unit.main.code, f"::{qualified_name}"
        self._name = name = qualified_name.rpartition("::")[2]
        bodies = {each: unit.macros.words_of(each) for each in unit.macros.versions}
        self._spellings = closure([name], lambda used: (each for each, body in bodies.items() if used in body))
        self._mention = re.compile(rf"(?<![\w.:])(?<!->)((?:::)?(?:\w+::)*{re.escape(name)})\b ?")
        self.shared: set[str] = set()
        """The file's variables and functions that hold the kernel."""
        self._holders: set[str] = set()
        self._lambdas: list[Span] = []

    def sites(self) -> Iterator[CallSite]:
        """A function that returns the kernel is taken to stand above its callers."""
        position = 0
        while found := re.compile(rf"\b(?:{'|'.join(self._spellings | self.shared)})\b").search(self._code, position):
            function = function_at(self._unit, found.start())
            position = function.end if function else found.end()
            if function is None or function.body is None or function.kind is not DeclarationKind.FUNCTION:
                continue
            text = self._code[function.start : function.end]
            is_variable = re.search(rf"(?<!return)(?<=[\w>])(\s*[*&]\s*|\s+){self._name}\s*[,;)=]", text)
            if "__device__" in text[: function.body - function.start] or is_variable:
                continue
            self._holders, self._lambdas = set(self.shared), []
            statements = parse_statements(self._code, function.body + 1, function.end - 1)
            for statement in list(self._launching(statements, function.declarator.names[0])):
                yield self._site(statement)

    def _expanded(self, start: int, end: int) -> str:
        """Without the calls that only ask about a kernel."""
        text = joined(expand(tokens(self._code[start:end]), self._unit.main.macros_at(start)))
        while query := _QUERY.search(text):
            text = f"{text[: query.start()]}0{text[closing(text, query.end() - 1) + 1 :]}"
        return text

    def names_it(self, start: int, end: int, with_launches: bool) -> bool:
        """Whether the code takes the kernel's address, or uses something that holds it."""
        if identifiers(self._code[start:end]).isdisjoint(self._spellings | self._holders):
            return False
        text = self._expanded(start, end)
        for found in self._mention.finditer(text):
            rest = [*tokens(text[found.end() :]), ";"]
            following = rest[min(closing_word(rest, 0) + 1, len(rest) - 1)] if rest[0] == "<" else rest[0]
            is_use = following in (",", ";", ")", "}", ":") or (with_launches and following == "<<<")
            if is_use and self._qualified.endswith(f"::{found[1].removeprefix('::')}"):
                return True
        return not self._holders.isdisjoint(identifiers(text))

    def _launching(self, statements: Collection[Statement], function: str) -> Iterator[Statement]:
        for each in statements:
            if each.kind == "simple":
                yield from self._simple(each, function)
            elif each.text and each.body and self._launches_in_heading(each):
                yield each
            else:
                yield from self._launching(each.body + each.otherwise, function)

    def _launches_in_heading(self, control: Statement) -> bool:
        """As in `if (cudaLaunchKernel(...))` or `for (auto kernel : {a, b})`."""
        may_launch = control.kind == "for" or _CALLS.search(control.text)
        return bool(may_launch) and self.names_it(control.start, control.body[0].start, False)

    def _simple(self, statement: Statement, function: str) -> Iterator[Statement]:
        start, end, is_named = statement.start, statement.end, False
        while found := _LAMBDA.search(self._code, start, end):
            last = min(closing(self._code, found.end() - 1), end)
            is_named |= self.names_it(start, found.start(), False)
            if not (found[1] or "auto" in identifiers(found[2] or "")):
                yield from self._launching(parse_statements(self._code, found.end(), last), function)
            elif self.names_it(found.end(), last, True):
                self._lambdas.append(Span(start=found.end(), end=last))
                is_named = True
            start = last + 1
        if not (is_named or self.names_it(start, end, False)):
            return
        text, assigned = self._expanded(statement.start, end), _ASSIGNED.match(statement.text)
        if assigned and not re.search(r"\bcuda(Error_t|Launch\w+)", text.partition("[")[0]):
            self._holders.add(assigned[1] or assigned[2])
            text = text.partition("=")[2]
        if _CALLS.search(text) and not text.lstrip().startswith("["):
            yield statement
        elif text.startswith("return"):
            self.shared.add(function)

    def _site(self, statement: Statement) -> CallSite:
        code, whole = self._code, fragment(self._code, statement.start, statement.end)
        named = re.compile(rf"\b{self._name}\b(?!\s*<<<)").search(code, statement.start, statement.end)
        written = read_call(code, named.end())[0] if named else []
        opening = code.find("(", statement.start, statement.end)
        return CallSite(
            source=self._unit.source,
            line=line_of(self._unit.source.text, statement.start),
            span=Span(start=statement.start, end=statement.end),
            name=whole,
            template_arguments=tuple(whole._replace(text=each) for each in written),
            configuration=whole.span,
            grid=whole,
            block=whole,
            shared=whole,
            stream=None,
            arguments=split_fragments(code, opening + 1, closing(code, opening)) if opening >= 0 else (),
            in_macro=False,
            holders=frozenset({self._name, *self._holders}),
            lambdas=tuple(self._lambdas),
        )
