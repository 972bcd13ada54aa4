"""Applies the transformations that need no normal form to a kernel, and to the helpers that nothing else uses."""

from collections.abc import Iterable
from dataclasses import replace

from kopt_daemon.core.build import CompiledKernel
from kopt_daemon.core.source import Source
from kopt_daemon.search.tuner.assemble import with_declarations
from kopt_daemon.search.tuner.draft import KernelDraft
from kopt_daemon.search.tuner.loop_macros import LoopMacros
from kopt_daemon.search.tuner.transformations import Transformation
from kopt_daemon.source.edits.rules import private_helpers
from kopt_daemon.source.preprocessing.unit import recent_unit
from kopt_daemon.source.text.lines import Replacement, apply_replacements


class WrittenFunctions:
    def __init__(self, base: CompiledKernel, kernel: KernelDraft, helpers: str) -> None:
        """`kernel` gives what is known of the kernel. `helpers` is all that it uses, without comments."""
        self._source, own = base.source, (base.kernel.span.start, base.kernel.span.end)
        spans = [own, *((each.start, each.end) for each in private_helpers(base.source, base.kernel))]
        self._loops = {span: LoopMacros(base.source.text[slice(*span)], helpers) for span in spans}
        known = replace(kernel, layout=None, helpers=helpers)
        other = KernelDraft("", None, kernel.file, helpers=helpers)
        self._drafts = {
            span: replace(known if span == own else other, kernel=loops.text) for span, loops in self._loops.items()
        }
        self._inactive = recent_unit(base.source, base.project).main.inactive

    def rewritten(self, steps: Iterable[tuple[Transformation, str]]) -> tuple[Source, set[str]]:
        """The edited file, and the names of the transformations that had an effect."""
        steps, applied = list(steps), set()
        edits: list[Replacement] = []
        declarations: tuple[str, ...] = ()
        for (start, end), written in sorted(self._drafts.items()):
            draft = replace(written, constants=declarations) if declarations else written
            for transformation, choice in steps:
                if (new := transformation(draft, choice)) and self._keeps_inactive(new, start, end):
                    draft = new
                    applied.add(transformation.name)
            if draft.kernel != written.kernel:
                edits.append((start, end, self._loops[start, end].restore(draft.kernel)))
            declarations = draft.constants
        text = apply_replacements(self._source.text, edits)
        first, line_end = edits[0][0] if edits else 0, "\r\n" if "\r\n" in text else "\n"
        return self._source.edited(with_declarations(text[:first], declarations, line_end) + text[first:]), applied

    def _keeps_inactive(self, draft: KernelDraft, start: int, end: int) -> bool:
        """The types in a branch that is switched off may be others than the active declarations give."""
        return all(self._source.text[low:high] in draft.kernel for low, high in self._inactive if start < low < end)
