"""Puts a transformed kernel back into its file, with its constants and with launches that fit CUDA's limits."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from kopt_daemon.core.build import CompiledKernel
from kopt_daemon.core.lexicon import only_code
from kopt_daemon.core.source import Kernel, Source
from kopt_daemon.search.tuner.body import BUILTIN
from kopt_daemon.search.tuner.constants import set_constants
from kopt_daemon.search.tuner.draft import KernelDraft
from kopt_daemon.search.tuner.effects import is_guarded
from kopt_daemon.search.tuner.launch_text import LaunchText, UnwritableError
from kopt_daemon.search.tuner.launches import TunableLaunches
from kopt_daemon.search.tuner.layout import GridLayout
from kopt_daemon.source.annotations.lines import annotation_lines
from kopt_daemon.source.declarations.kernels import counterpart
from kopt_daemon.source.edits.launch_names import AXES, LaunchNames, at_site
from kopt_daemon.source.edits.rewrite import edit_each_file, rewrite_launches, without_dead_code, write_launches
from kopt_daemon.source.launches.sites import LaunchSite, every_launch_site
from kopt_daemon.source.text.lines import Replacement, apply_replacements


def assemble(
    base: CompiledKernel, draft: KernelDraft, launches: TunableLaunches | None, slices: int = 1
) -> Source | None:
    """The edited files, or None if a launch cannot be rewritten. `launches` are those that the files have now."""
    text, span = base.source.text, base.kernel.span
    line_end = "\r\n" if "\r\n" in text[span.start : span.end] else "\n"
    above = with_declarations(text[: span.start], draft.constants, line_end)
    source = base.source.edited(above + draft.kernel.replace("\n", line_end) + text[span.end :])
    layout = draft.layout
    if layout is None or launches is None or (layout == launches.layout and slices == 1):
        return source
    try:
        edited = _with_launches(source, base.kernel, launches, layout, slices)
    except UnwritableError:
        return None
    sizes = {axis.private: str(axis.threads) for axis in layout.axes if axis.private}
    if edited and sizes:
        edited = set_constants(edited, _kernel_in(edited, base.kernel), sizes)
    return edited and without_dead_code(base.source, base.kernel, edited)


def _kernel_in(source: Source, kernel: Kernel) -> Kernel:
    if (edited := counterpart(kernel, source)) is None:
        raise UnwritableError
    return edited


def _with_launches(
    source: Source, old: Kernel, launches: TunableLaunches, layout: GridLayout, slices: int
) -> Source | None:
    kernel = _kernel_in(source, old)
    if launches.is_annotated:
        noted = LaunchText(launches.terms[0], launches.layout, layout, slices, str)
        return rewrite_launches(source, kernel, *noted.configuration())
    pairs = list(zip(launches.terms, every_launch_site(source, kernel), strict=True))
    texts = [
        LaunchText(terms, launches.layout, layout, slices, partial(at_site, kernel=kernel, site=site))
        for terms, site in pairs
    ]
    plain = write_launches(source, kernel, [each.configuration() for each in texts])
    if plain is None:
        return None
    # Where the block is still in its variable, the grid is written with that variable, as a person would.
    after = every_launch_site(plain, _kernel_in(plain, old))
    found = [_new_declarator(site, new, kernel) for (_, site), new in zip(pairs, after, strict=True)]
    declarators = {(site.source.path, each) for (_, site), each in zip(pairs, found, strict=True) if each}
    if not all(found):
        return plain

    def redeclared(view: Source) -> str:
        return apply_replacements(view.text, (each for path, each in declarators if path == view.path))

    source = edit_each_file(source, redeclared)
    named = [text.configuration(site.block.text) for text, (_, site) in zip(texts, pairs, strict=True)]
    return write_launches(source, _kernel_in(source, old), named)


def _new_declarator(old: LaunchSite, new: LaunchSite, kernel: Kernel) -> Replacement | None:
    """The edit of the block's variable, if the new launch still has it and declares it ahead of what would read it."""
    before, after = LaunchNames(old, kernel).locals, LaunchNames(new, kernel).locals
    name = old.block.text
    if name != new.block.text or name not in before or name not in after:
        return None
    readers = (before[each.text] for each in (old.grid, old.shared) if each and each.text in before)
    if any(each.declarator < before[name].declarator for each in readers):
        return None
    return *before[name].declarator, new.source.text[slice(*after[name].declarator)]


def with_declarations(above: str, lines: Sequence[str], line_end: str) -> str:
    """They go above the kernel's comments, because annotations must stay next to it."""
    if not lines:
        return above
    # Here a block comment is one line, however many it takes.
    code = only_code(above)
    top = end = code.rfind("\n") + 1
    while end and not code[(start := code.rfind("\n", 0, end - 1) + 1) : end].strip():
        if (end == top and above[start:end].strip()) or annotation_lines(above[start:end]):
            top = start
        end = start
    gap = [""] if above[:top].removesuffix("\n").rpartition("\n")[2].strip() else []
    return above[:top] + "".join(line.replace("\n", line_end) + line_end for line in (*gap, *lines, "")) + above[top:]


_OF_GRID = re.compile(r"\b(blockIdx|gridDim)\.([xyz])\b")


def fit_grid(draft: KernelDraft, start: KernelDraft, original: GridLayout) -> tuple[KernelDraft, int] | None:
    """The draft with each extent on the grid's axis that had it, and the slices along z that make up for a flatter
    tile along y. None if z is taken, or if the kernel has no test that would stop surplus threads.

    A grid may have 2^31 - 1 blocks along x, but only 65535 along y and z.
    """
    assert draft.layout
    names = {name: AXES[axis.origin] for name, axis in zip(AXES, draft.layout.axes, strict=True)}
    draft = replace(draft, kernel=_OF_GRID.sub(lambda match: f"{match[1]}.{names[match[2]]}", draft.kernel))
    slices = 1
    for axis in draft.layout.axes if draft.layout else ():
        old = original.axes[axis.origin]
        if not axis.extent:
            if axis.origin and axis.blocks > old.blocks:
                return None
            continue
        factor = -(-old.tile // axis.span) if axis.origin else 1
        if factor > 1 and (axis.origin != 1 or _uses_z(draft, original)):
            return None
        slices = max(slices, factor)
        if old.tile % (axis.span * factor) and not is_guarded(start.body, AXES[axis.origin]):
            return None
    return (_with_slices(draft) if slices > 1 else draft), slices


def _uses_z(draft: KernelDraft, original: GridLayout) -> bool:
    z = original.axes[2]
    in_kernel = any(match[2] == "z" for match in _OF_GRID.finditer(draft.kernel))
    return bool(z.extent or z.blocks > 1 or in_kernel or BUILTIN.search(draft.helpers) or not draft.body.statements)


def _with_slices(draft: KernelDraft) -> KernelDraft:
    body, name = draft.body, draft.local_name("block_y")
    start = body.block.start_byte + 1
    rest = re.sub(r"\bgridDim\.y\b", "(gridDim.y * gridDim.z)", draft.kernel[start:])
    rest = re.sub(r"\bblockIdx\.y\b", name, rest)
    return replace(draft, kernel=f"{draft.kernel[:start]}\n{body.indent}{body.render('slices', name=name)}{rest}")
