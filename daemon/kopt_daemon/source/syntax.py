"""The tree-sitter tree of a file's active code. A node's byte offsets are character offsets into `Source.text`."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache

import tree_sitter_cuda
from tree_sitter import Language, Node, Parser, Tree

from kopt_daemon.model.source import Project, Source, Span
from kopt_daemon.source.tokens import blank
from kopt_daemon.source.unit import recent_unit

_UNKNOWN_ATTRIBUTE = re.compile(r"\b__(?:cluster_dims|maxnreg|block_size)__\s*\((?:[^()]|\([^()]*\))*\)")
_SPACED_CHEVRONS = re.compile(r"<<[ \t]+<|<[ \t]+<[ \t]*<|>>[ \t]+>(?=\s*\()|>[ \t]+>[ \t]*>(?=\s*\()")


def parse(source: Source, project: Project | None = None) -> Node:
    """The root node. Comments, directives, inactive branches and the insides of literals read as spaces."""
    return parse_code(recent_unit(source, project).main.code)


def parse_code(code: str) -> Node:
    """The root node of a piece of code, taken as it is."""
    return _tree(code).root_node


def text_of(source: Source, node: Node) -> str:
    return source.text[node.start_byte : node.end_byte]


def span_of(node: Node) -> Span:
    return Span(start=node.start_byte, end=node.end_byte)


def descendants(node: Node, *types: str) -> Iterator[Node]:
    """The node and all below it in source order, or only those of the given types."""
    pending = [node]
    while pending:
        current = pending.pop()
        if not types or current.type in types:
            yield current
        pending += reversed(current.children)


@cache
def _language() -> Language:
    return Language(tree_sitter_cuda.language())


@lru_cache(maxsize=32)
def _tree(code: str) -> Tree:
    code = _UNKNOWN_ATTRIBUTE.sub(lambda match: blank(match[0]), code)
    code = _SPACED_CHEVRONS.sub(lambda match: (match[0][0] * 3).rjust(len(match[0])), code)
    # One byte for each character keeps the two kinds of offset equal.
    return Parser(_language()).parse(re.sub(r"[^\x00-\x7f]", "_", code).encode("ascii"))
