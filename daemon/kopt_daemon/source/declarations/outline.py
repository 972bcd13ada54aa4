"""Splits a file into its top-level declarations.

This counts brackets instead of parsing, so a construct that it does not know costs one declaration, never the file.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from kopt_daemon.source.declarations.declarators import DeclarationKind, Declarator, read_declarator
from kopt_daemon.source.preprocessing.macros import ExpansionBudget, Lookup, expand
from kopt_daemon.source.preprocessing.preprocessor import File, mask_literals
from kopt_daemon.source.text.limits import MAX_NESTING, locating, too_deep
from kopt_daemon.source.text.tokens import identifiers, join, tokens

_NEXT = re.compile(r"[^\s;\\]")
_SCOPE = re.compile(r'(?:inline\s+)?namespace\b([\w\s:]*+)(?:\(\([^{;]*\)\)\s*)?\{|extern\s*"[^"]*"\s*\{')
_ACCESS = re.compile(r"(?:public|private|protected)\s*:")
_STRUCTURE = re.compile(r"[{}();]|__global__\b")
_BRACES = re.compile(r"[{}]|__global__\b")
_PARENTHESES = re.compile(r"[()]")
_WORD = re.compile(r"([\w$]+)(\s*\()?")
_NAME = re.compile(r"\b([A-Za-z_]\w*)(\s*\()?")
_CONTINUES = re.compile(r"\s*[,{]")
_SEMICOLON = re.compile(r"\s*;")
_LINE_ENDS_HERE = re.compile(r"[ \t\r]*\n\s*+(?![{:])")
_TEMPLATE_LINE = re.compile(r"^[ \t]*template\s*<[^;{}]*\Z", re.MULTILINE)
_SPECIFIERS = frozenset({"static", "extern", "inline", "void", "maybe_unused"})
_MAX_DECLARATOR = 2000


class Declaration(NamedTuple):
    start: int
    end: int
    declarator: Declarator
    scope: tuple[str, ...]
    body: int | None = None
    """The offset of the first `{`."""
    expansion: str | None = None
    """Its code, when the range is a macro's call, which may stand for several declarations."""

    @property
    def kind(self) -> DeclarationKind:
        return self.declarator.kind


class Scope(NamedTuple):
    """A namespace or `extern "C"` block: its opening text, and its closing text."""

    names: tuple[str, ...]
    opening: tuple[int, int]
    closing: tuple[int, int]


class Outline(NamedTuple):
    declarations: list[Declaration]
    scopes: list[Scope]


def outline(file: File, code: str, start: int = 0, end: int | None = None) -> Outline:
    """The declarations in `code`, which is one of the file's masks, or in a range of it such as a class body."""
    return _Splitter(file, code, len(code) if end is None else end).run(start)


class _Splitter:
    def __init__(self, file: File, code: str, end: int, expanded: bool = False) -> None:
        self._file, self._code, self._end, self._expanded = file, code, end, expanded
        self._open: list[tuple[tuple[str, ...], tuple[int, int]]] = []
        self._result = Outline([], [])
        self._budget = ExpansionBudget()

    def run(self, position: int) -> Outline:
        while found := _NEXT.search(self._code, position, self._end):
            start = found.start()
            if found[0] == "}":
                position = start + 1
                self._close(start, position)
            elif scope := _SCOPE.match(self._code, start, self._end):
                position = scope.end()
                self._open.append((self._scope_names(scope, start), (start, position)))
            elif access := _ACCESS.match(self._code, start, self._end):
                position = access.end()
            else:
                position = self._macro_call(start) or self._declaration(start)
            if len(self._open) > MAX_NESTING:
                with locating(self._file.path, self._file.text, start):
                    raise too_deep("Namespaces")
        while self._open:
            self._close(self._end, self._end)
        return self._result

    def _lookup(self, offset: int) -> Lookup:
        return (lambda _: None) if self._expanded else self._file.macros_at(offset)

    def _expand(self, words: list[str], offset: int) -> list[str]:
        with locating(self._file.path, self._file.text, offset):
            return expand(words, self._lookup(offset), self._budget)

    def _words(self, start: int, end: int) -> list[str]:
        words = tokens(self._code[start:end])
        return words if self._file.macros.versions.keys().isdisjoint(words) else self._expand(words, start)

    def _scope_names(self, scope: re.Match[str], offset: int) -> tuple[str, ...]:
        words = self._expand(tokens(scope[1] or ""), offset)
        return tuple(word for word in words if identifiers(word) and word not in ("inline", "__attribute__"))

    def _scope(self) -> tuple[str, ...]:
        return tuple(name for names, _ in self._open for name in names)

    def _close(self, start: int, end: int) -> None:
        if self._open:
            names, opening = self._open.pop()
            self._result.scopes.append(Scope(names, opening, (start, end)))

    def _macro_call(self, start: int) -> int | None:
        """Takes a macro that stands for whole declarations or a namespace's brace, and so needs no `;`."""
        word = _WORD.match(self._code, start, self._end)
        macro = self._lookup(start)(word[1]) if word else None
        if word is None or (macro is None and not (word[1].isupper() and len(word[1]) > 3)):
            return None
        called = word[2] and (macro is None or self._takes_arguments(word[1], start))
        end = self._after_arguments(word.end()) if called else word.end(1)
        if macro is None:
            return end if called and _LINE_ENDS_HERE.match(self._code, end) else None
        words = self._expand(tokens(self._file.live_text[start:end]), start)
        expansion = join(words)
        text = mask_literals(expansion)
        if text.endswith("{") and (scopes := list(_SCOPE.finditer(text))):
            self._open.append((tuple(name for each in scopes for name in self._scope_names(each, start)), (start, end)))
        elif words and set(words) <= {"}", ";"}:
            self._close(start, end)
        elif text.endswith(("}", ";")):
            if semicolon := _SEMICOLON.match(self._code, end, self._end):
                end, expansion, text = semicolon.end(), expansion + ";", text + ";"
            for inner in _Splitter(self._file, text, len(text), expanded=True).run(0).declarations:
                code = "".join(f"namespace {name} {{ " for name in inner.scope) + expansion[inner.start : inner.end]
                code += " }" * len(inner.scope)
                made = Declaration(start, end, inner.declarator, self._scope() + inner.scope, expansion=code)
                self._result.declarations.append(made)
        elif text.endswith("{") and not (declarator := read_declarator(tuple(words))).is_function:
            if (closed := self._closing_macro(end)) is None:
                return None
            self._result.declarations.append(Declaration(start, end := closed, declarator, self._scope()))
        else:
            return None
        return end

    def _takes_arguments(self, name: str, offset: int) -> bool:
        """Whether it is a function-like macro, or expands to one's name."""
        last = self._lookup(offset)("".join(self._expand([name], offset)[-1:]))
        return last is not None and last.parameters is not None

    def _closing_macro(self, position: int) -> int | None:
        """Where a table that a macro opened ends, as at `TABLE_END()`."""
        for word in _NAME.finditer(self._code, position, self._end):
            if (macro := self._lookup(position)(word[1])) and macro.body[:1] == ("}",):
                return self._after_arguments(word.end()) if word[2] else word.end()
            if word[1] == "__global__":
                break
        return None

    def _after_arguments(self, position: int) -> int:
        depth = 1
        for bracket in _PARENTHESES.finditer(self._code, position, min(self._end, position + 10 * _MAX_DECLARATOR)):
            depth += 1 if bracket[0] == "(" else -1
            if depth == 0:
                return bracket.end()
        return position

    def _declaration(self, start: int) -> int:
        body, declarator, end = None, None, self._end
        for mark, position in self._marks(start):
            if mark != "{":
                end = position
                break
            if body is None:
                body = position
                declarator = read_declarator(tuple(self._words(start, body + 1)))
            end, whole = self._after_block(start, position)
            continues = _CONTINUES.match(self._code, end, self._end)
            if not whole or (declarator and declarator.is_function and not continues):
                break
            end = self._end
        if declarator is None or not declarator.is_function:
            declarator = read_declarator(tuple(self._outer_words(start, body, end, declarator)))
        self._result.declarations.append(Declaration(start, end, declarator, self._scope(), body))
        return max(end, start + 1)

    def _outer_words(self, start: int, body: int | None, end: int, declarator: Declarator | None) -> list[str]:
        """The tokens, less the inside of a class or a long table, which names nothing at this level."""
        if body is None or declarator is None or "enum" in self._code[start:body]:
            return self._words(start, end)
        return [*self._words(start, body + 1), "}", *self._words(self._after_block(start, body)[0], end)]

    def _marks(self, start: int) -> Iterator[tuple[str, int]]:
        """Each outermost `{` of the declaration, then where it ends."""
        position, depth, has_kernel = start, 0, False
        while mark := _STRUCTURE.search(self._code, position, self._end):
            position = mark.end()
            if mark[0] in "()":
                depth = max(depth + (1 if mark[0] == "(" else -1), 0)
            elif mark[0] == "{":
                if depth == 0:
                    yield "{", mark.start()
                position = self._after_block(start, mark.start())[0]
            elif mark[0] == "__global__":
                restart = self._kernel_start(start, mark.start())
                if restart > start and (depth or has_kernel or not _opens_kernel(self._code[start:restart])):
                    yield "cut", restart
                has_kernel = True
            else:
                yield mark[0], position if mark[0] == ";" else mark.start()

    def _after_block(self, start: int, opening: int) -> tuple[int, bool]:
        """Where the block ends, and whether it was closed. Kernels do not nest, so the next one ends it too."""
        depth = 0
        for mark in _BRACES.finditer(self._code, opening, self._end):
            if mark[0] == "__global__":
                restart = self._kernel_start(opening + 1, mark.start())
                if "friend" not in self._code[restart : mark.end() + 16]:
                    return start + len(self._code[start:restart].rstrip()), False
                continue
            depth += 1 if mark[0] == "{" else -1
            if depth == 0:
                return mark.end(), True
        return self._end, False

    def _kernel_start(self, floor: int, keyword: int) -> int:
        """The start of the line that holds `__global__`, or of the template header above it."""
        floor = max(floor, keyword - _MAX_DECLARATOR)
        template = _TEMPLATE_LINE.search(self._code, floor, keyword)
        return template.start() if template else max(self._code.rfind("\n", floor, keyword) + 1, floor)


def _opens_kernel(code: str) -> bool:
    """Whether the lines above `__global__` belong to its declaration, rather than being half-typed."""
    words = identifiers(re.sub(r"\(.*\)", "", code, flags=re.DOTALL)) - _SPECIFIERS
    return "template" in code or all(word.startswith("__") or word.isupper() for word in words)
