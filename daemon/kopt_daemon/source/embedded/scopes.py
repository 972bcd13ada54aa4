"""Where a Python file's nodes stand, and which statements give a name its value."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator

Function = ast.FunctionDef | ast.AsyncFunctionDef
_SCOPES = (ast.Module, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_MUTATORS = {"append", "extend", "insert", "remove", "pop", "update", "clear"}


class Scopes:
    def __init__(self, source: str, tree: ast.Module) -> None:
        self._source = source
        self._line_starts = [0, *(found.end() for found in re.finditer(r"\r\n?|\n", source)), len(source)]
        self.parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        self.calls = sorted((node for node in self.parents if isinstance(node, ast.Call)), key=self.start)
        self._writes: dict[tuple[ast.AST, str], list[ast.AST]] = defaultdict(list)
        shared = {
            (self.around(node), name) for node in self.parents if isinstance(node, ast.Global) for name in node.names
        }
        for node in self.parents:
            if written := self._written(node):
                scope, name, writer = written
                self._writes[tree if (scope, name) in shared else scope, name].append(writer)

    def start(self, node: ast.AST) -> int:
        return self._offset(getattr(node, "lineno", 1), getattr(node, "col_offset", 0))

    def end(self, node: ast.AST) -> int:
        return self._offset(getattr(node, "end_lineno", 1), getattr(node, "end_col_offset", 0))

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def around(self, node: ast.AST) -> ast.AST:
        return next(each for each in self.ancestors(node) if isinstance(each, _SCOPES))

    def writes(self, scope: ast.AST, name: str) -> list[ast.AST]:
        """In the order in which they are written."""
        return sorted(self._writes.get((scope, name), ()), key=self.start)

    def visible(self, name: str, place: ast.AST) -> tuple[ast.AST, list[ast.AST]]:
        """The scope that a name at this place belongs to, and what has written it by then."""
        own = self.around(place)
        for scope in (each for each in self.ancestors(place) if isinstance(each, _SCOPES)):
            if scope is not own and isinstance(scope, ast.ClassDef):
                continue
            writes = self.writes(scope, name)
            if scope is own:
                writes = [each for each in writes if self.end(each) <= self.start(place)]
            if writes:
                return scope, writes
        return own, []

    def is_certain(self, write: ast.AST, place: ast.AST) -> bool:
        """Whether the write has run exactly once whenever the place is reached, as far as its own block shows."""
        statement = next(each for each in (write, *self.ancestors(write)) if isinstance(each, ast.stmt))
        holder = self.parents[statement]
        if isinstance(holder, ast.Module | ast.ClassDef | ast.With):
            return not isinstance(holder, ast.With) or self.is_certain(holder, place)
        blocks = (value for _, value in ast.iter_fields(holder) if isinstance(value, list) and statement in value)
        return not {place, *self.ancestors(place)}.isdisjoint(next(blocks))

    def _written(self, node: ast.AST) -> tuple[ast.AST, str, ast.AST] | None:
        """The scope and the name that a node writes, and the statement or call that does it."""
        parent = self.parents[node]
        if isinstance(node, Function | ast.ClassDef):
            return self.around(node), node.name, node
        if isinstance(node, ast.arg):
            return self.around(node), node.arg, node
        if isinstance(node, ast.alias):
            return self.around(node), node.asname or node.name, node
        if isinstance(node, ast.Name):
            if isinstance(node.ctx, ast.Store):
                return self.around(node), node.id, parent
            if isinstance(parent, ast.Attribute) and parent.attr in _MUTATORS:
                return self.around(node), node.id, self.parents[parent]
            if isinstance(parent, ast.Subscript) and isinstance(parent.ctx, ast.Store):
                return self.around(node), node.id, parent
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            owner = next((each for each in self.ancestors(node) if isinstance(each, ast.ClassDef)), None)
            return (owner, node.attr, parent) if owner else None
        return None

    def _offset(self, line: int, column: int) -> int:
        """Python counts columns in UTF-8 bytes."""
        start = self._line_starts[line - 1]
        before = self._source[start : min(start + column, self._line_starts[line])]
        return start + (column if before.isascii() else len(before.encode()[:column].decode(errors="ignore")))
