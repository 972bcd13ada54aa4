"""Expands macros for a loop's header, such as `CUDA_KERNEL_LOOP(i, n)`, which the parser cannot read."""

import re

from kopt_daemon.search.tuner.body import mentions
from kopt_daemon.source.text.brackets import call_arguments, closing, replace_names, split_list

_DEFINITION = re.compile(r"#\s*define\s+(\w+)\(([^()]*)\)[\s\\]*(for\s*\((?:\\\n|[^\n#{])*\))[ \t]*(?=\n|\Z)")


class LoopMacros:
    def __init__(self, written: str, helpers: str) -> None:
        self.text, self.helpers = written, helpers
        """With the macros expanded, and without their definitions."""
        self._uses: dict[str, str] = {}
        for macro in _DEFINITION.finditer(helpers):
            self._expand(macro)
            if mentions(helpers, macro[1]) == 1:
                self.helpers = self.helpers.replace(macro[0], "")

    def restore(self, text: str) -> str:
        """Puts back each macro whose header is still as it was."""
        for expansion, use in self._uses.items():
            text = text.replace(expansion, use)
        return text

    def _expand(self, macro: re.Match[str]) -> None:
        header = " ".join(macro[3].replace("\\", " ").split())
        for use in list(re.finditer(rf"\b{macro[1]}\s*\(", self.text))[::-1]:
            end = closing(self.text, use.end() - 1) + 1
            values = dict(zip(split_list(macro[2]), call_arguments(self.text, use.end() - 1), strict=False))
            expansion = replace_names(header, values)
            self._uses[expansion] = self.text[use.start() : end]
            self.text = self.text[: use.start()] + expansion + self.text[end:]
