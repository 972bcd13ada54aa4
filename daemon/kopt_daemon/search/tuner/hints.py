"""Transformations that leave the algorithm alone: padding, unrolling and launch bounds."""

import itertools
import math
import re

from tree_sitter import Node

from kopt_daemon.core.hardware import MAX_BLOCK_THREADS
from kopt_daemon.core.lexicon import only_code
from kopt_daemon.search.tuner.body import LOOPS, KernelBody, ancestors
from kopt_daemon.search.tuner.draft import KernelDraft
from kopt_daemon.search.tuner.layout import GridLayout
from kopt_daemon.source.text.syntax import descendants

_SHARED_ROWS = re.compile(r"__shared__[^;=(]*?\w\s*(?:\[[^\]]+\]\s*)+\[([^\]]+)\]")
_PRAGMA = re.compile(r"(#\s*pragma[^\n]*|_Pragma\s*\(.*\)|\b[A-Z_]*UNROLL\w*(\(.*\))?)\s*\Z")
_MOST_COPIES = 150
RESIDENT_THREADS = {"loose": 0, "full": 2048, "half": 1024, "three-quarter": 1536, "quarter": 512}


def is_parsed(draft: KernelDraft) -> bool:
    return bool(draft.body.statements)


def is_helper(draft: KernelDraft) -> bool:
    return is_parsed(draft) and "__global__" not in draft.kernel[: draft.body.block.start_byte]


def pad_shared(draft: KernelDraft, value: str) -> KernelDraft | None:
    """Widens the rows of shared arrays, so that the elements of a column fall in different banks."""
    rows = [match for match in _SHARED_ROWS.finditer(draft.kernel) if "+" not in match[1]]
    rows = [match for match in rows if _is_only_indexed(draft.body, match[0])]
    widths = [match[1] if re.fullmatch(r"[\w\s*/]+", match[1]) else f"({match[1]})" for match in rows]
    edits = [(*match.span(1), f"{width} + {value}") for match, width in zip(rows, widths, strict=True)]
    return draft.edited(*edits) if edits else None


def _is_only_indexed(body: KernelBody, declaration: str) -> bool:
    """Whether each use names one element. A pointer into the array, or its size, would show the padding."""
    name = re.findall(r"(\w+)\s*\[", declaration)[0]
    rank = len(re.findall(r"\[[^\]]+\]", declaration))
    for use in body.find("identifier"):
        if body.of(use) != name or (use.parent and use.parent.type == "array_declarator"):
            continue
        outer = list(itertools.islice(ancestors(use), rank + 1))
        if (
            any(each.type != "subscript_expression" for each in outer[:rank])
            or outer[rank].type == "pointer_expression"
        ):
            return False
    return True


def unroll_loops(draft: KernelDraft, value: str) -> KernelDraft | None:
    """Unrolls the innermost loops that touch memory, which puts more loads in flight."""
    body = draft.body
    edits = [
        (loop.start_byte, loop.start_byte, f"#pragma unroll {value}{body.line_end}{body.margin(loop)}")
        for loop in body.find("for_statement")
        if body.starts_line(loop)
        and len(list(descendants(loop, *LOOPS))) == 1
        and any(descendants(loop, "subscript_expression"))
        and "__sync" not in body.of(loop)
        and not _has_pragma(body, loop)
    ]
    return draft.edited(*edits) if edits else None


def _has_pragma(body: KernelBody, loop: Node) -> bool:
    return bool(_PRAGMA.search(only_code(body.text[: loop.start_byte])[-200:].rstrip().removesuffix("#endif")))


def unroll_fully(draft: KernelDraft, _value: str) -> KernelDraft | None:
    """A local array stays in registers only if every index is a constant, and the compiler leaves long loops rolled."""
    body = draft.body

    def copies(node: Node) -> float:
        inner = max(map(copies, node.named_children), default=1)
        return inner * (_turns(draft, node) or math.inf) if node.type in LOOPS else inner

    edits = [
        (loop.start_byte, loop.start_byte, f"#pragma unroll{body.line_end}{body.margin(loop)}")
        for loop in body.find("for_statement")
        if body.starts_line(loop) and copies(loop) <= _MOST_COPIES and not _has_pragma(body, loop)
        if loop.parent and loop.parent.type == "compound_statement"
    ]
    return draft.edited(*edits) if edits else None


def _turns(draft: KernelDraft, loop: Node) -> int | None:
    """At most, if the bounds are constants."""
    start, test = (draft.body.field(loop, each) for each in ("initializer", "condition"))
    first, last = re.fullmatch(r"[^=]*?(\w+)\s*=([^;,]+);?", start), re.fullmatch(r"(\w+)\s*(?:[<>]=?|!=)(.+)", test)
    if not (first and last) or first[1] != last[1]:
        return None
    low, high = draft.types.value(first[2]), draft.types.value(last[2])
    return None if low is None or high is None else abs(high - low) + 1


def can_bound_launch(draft: KernelDraft) -> bool:
    return not re.search(r"__launch_bounds__|__maxnreg__", draft.kernel + draft.helpers)


def bound_launch(draft: KernelDraft, value: str) -> KernelDraft | None:
    """Lets the compiler spend registers freely (`loose`), or holds it to those that fill a multiprocessor in part."""
    if (result_type := re.search(r"\bvoid\b", draft.kernel[: draft.body.block.start_byte])) is None:
        return None
    written, threads = _largest_block(draft.layout)
    blocks = min(max(RESIDENT_THREADS[value] // threads, 1), 16)
    if blocks == 1 and value != "loose":
        return None
    return draft.edited((result_type.end(), result_type.end(), f" __launch_bounds__({written}, {blocks})"))


def _largest_block(layout: GridLayout | None) -> tuple[str, int]:
    """A larger block than the bound fails to launch, so the bound follows the launch, or else is CUDA's own limit."""
    if layout is None or layout.is_given or not all(axis.threads_name or axis.stated for axis in layout.axes):
        return str(MAX_BLOCK_THREADS), MAX_BLOCK_THREADS
    known = [axis.threads_name or axis.stated or "" for axis in layout.axes]
    named = [size if re.fullmatch(r"[\w\s*/]+", size) else f"({size})" for size in known if size != "1"]
    return str(layout.threads) if all(map(str.isdecimal, named)) else " * ".join(named), layout.threads
