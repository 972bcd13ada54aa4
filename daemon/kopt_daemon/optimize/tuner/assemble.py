"""Puts a rewritten kernel back into its file, with its constants and its launches."""

import re

from kopt_daemon.model.build import Prepared
from kopt_daemon.model.lexicon import only_code
from kopt_daemon.model.source import Kernel, Source
from kopt_daemon.optimize.tuner.draft import Draft
from kopt_daemon.optimize.tuner.layout import AXES, Layout
from kopt_daemon.source.kernels import counterpart
from kopt_daemon.source.rewrite import rewrite_launches
from kopt_daemon.source.workspace_sites import every_launch_site

_ANNOTATION = re.compile(r"\s*//+!?\s*kopt\s*:")


def assemble(base: Prepared, draft: Draft, before: Layout | None) -> Source | None:
    """The edited files, or None if a launch cannot be rewritten. `before` is the layout that the file has now."""
    text, span = base.source.text, base.kernel.span
    line_end = "\r\n" if "\r\n" in text[span.start : span.end] else "\n"
    head = _with_constants(text[: span.start], draft.constants, line_end)
    source = base.source.edited(head + draft.kernel.replace("\n", line_end) + text[span.end :])
    layout = draft.layout
    if layout is None or before is None or layout == before:
        return source
    kernel = counterpart(base.kernel, source)
    if kernel is None:
        return None
    resized = layout.shared_bytes != before.shared_bytes
    shared = _shared_text(draft, layout, str(layout.threads)) if resized else None
    plain = rewrite_launches(source, kernel, layout.grid_text(), layout.block_text(), shared)
    return plain and (_with_block_variable(plain, kernel, draft, resized) or plain)


def _with_constants(head: str, constants: tuple[str, ...], line_end: str) -> str:
    """They go above the kernel's comments, because annotations must stay next to it."""
    if not constants:
        return head
    # Here a block comment is one line, however many it takes.
    code = only_code(head)
    top = end = code.rfind("\n") + 1
    while end and not code[(start := code.rfind("\n", 0, end - 1) + 1) : end].strip():
        if (end == top and head[start:end].strip()) or _ANNOTATION.match(head, start, end):
            top = start
        end = start
    gap = [""] if head[:top].removesuffix("\n").rpartition("\n")[2].strip() else []
    return head[:top] + "".join(line + line_end for line in (*gap, *constants, "")) + head[top:]


def _with_block_variable(source: Source, kernel: Kernel, draft: Draft, resized: bool) -> Source | None:
    """Where the launch keeps its block in a variable, the grid is written with that variable, as a person would."""
    edited, layout = counterpart(kernel, source), draft.layout
    sites = every_launch_site(source, edited) if edited else ()
    if edited is None or layout is None or len(sites) != 1 or not sites[0].block.text.isidentifier():
        return None
    site, block = sites[0], sites[0].block.text
    above = site.source.text[: site.span.start]
    declared = _declaration(above, block)
    users = (_declaration(above, piece.text) for piece in (site.grid, site.shared) if piece)
    if declared is None or any(user and user.end() < declared.end() for user in users):
        return None
    sizes = [f"{block}.{axis}" for axis in AXES] if declared[1] == "dim3" else [block]
    shared = _shared_text(draft, layout, " * ".join(sizes[: layout.rank])) if resized else None
    return rewrite_launches(source, edited, layout.in_terms_of(sizes).grid_text(), block, shared)


def _declaration(text: str, name: str) -> re.Match[str] | None:
    pattern = rf"\b(dim3|int|unsigned|size_t)\s+(?:[^;{{}}]*,\s*)?{re.escape(name)}\s*[=({{]"
    return [None, *re.finditer(pattern, text)][-1]


def _shared_text(draft: Draft, layout: Layout, threads: str) -> str:
    each = layout.shared_bytes // layout.threads
    declared = re.search(r"extern\s+__shared__\s+(float|int|unsigned)\s+\w+\s*\[", draft.kernel)
    return f"{threads} * sizeof({declared[1]})" if declared and each == 4 else f"{threads} * {each}"
