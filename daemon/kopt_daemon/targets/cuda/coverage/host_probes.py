"""Puts a coverage probe at the start of every branch of a candidate's host code."""

import re
from collections.abc import Sequence

from kopt_daemon.source.preprocessing.expansion import Token
from kopt_daemon.targets.cuda.coverage.instrumentation import Branch, ProbedStatement, Walker

_FAILS = re.compile(
    r"(?:(?:std )?:: )?(?:throw|(?:abort|exit|f?printf|f?puts|perror|kopt_fail) \(|c(?:err|out|log) <<)"
)
_PASSES_ERROR_ON = re.compile(r"if \([^|]* != (?:cudaSuccess|CUDA_SUCCESS) \) => return\b.*")
_ASSIGNMENT = re.compile(r"(.+?) = (.+)")


def with_host_probes(words: Sequence[Token]) -> tuple[list[Token], list[ProbedStatement]]:
    """The code with probes, and the statements that must run. Those that report an error end a recording instead."""
    walker = _HostWalker(words, ())
    walker.find_bodies(0, len(words), None)
    statements = (each for each in walker.finished_statements() if not each.traps)
    return walker.with_probes(), [each for each in statements if not _PASSES_ERROR_ON.fullmatch(each.key)]


class _HostWalker(Walker):
    def _record(self, words: Sequence[Token], branch: Branch) -> None:
        # A kernel's own body runs only under `<<<...>>>`. Its launches are counted instead.
        if _FAILS.match(" ".join(words)) or words[:1] == ["kopt_launch_caller"]:
            self._trapping.add(branch.probe)
        assignment = _ASSIGNMENT.fullmatch(self._key(words))
        if not (assignment and _is_clamp(branch.condition, *assignment.groups())):
            super()._record(words, branch)

    def _conditional(self, start: int, question: int, end: int, branch: Branch) -> None:
        before = len(self._statements)
        super()._conditional(start, question, end, branch)
        colon = self._arm_end(question + 1, end, (":",))
        arms = self.words[question + 1 : colon], self.words[colon + 1 : self._arm_end(colon + 1, end, (":", ",", ";"))]
        if _is_clamp(self._key(self.words[self._condition_start(start, question) : question]), *map(self._key, arms)):
            del self._statements[before:]


def _is_clamp(condition: str, first: str, second: str) -> bool:
    """`min` or `max`, written out. It is no more a branch than they are."""
    condition, first, second = (re.sub(r"^if |[() ]", "", each) for each in (condition, first, second))
    pairs = ((first, second), (second, first))
    return condition in (f"{left}{order}{right}" for left, right in pairs for order in ("<", "<=", ">", ">="))
