"""A kernel as it stands now. This is the one place that decides what is current and what is stale."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from kopt_daemon.core.errors import Remedy
from kopt_daemon.core.finding import Diagnosis, Finding, QuickFix
from kopt_daemon.core.outcome import Outcome
from kopt_daemon.core.run import Problem
from kopt_daemon.service.protocol import KernelReport
from kopt_lsp.snapshot import KernelSite, Learned
from kopt_lsp.state import Document, Ending, KernelState, Result, Search, Standing, Timed

T = TypeVar("T")
MEASURE_PROGRAM = "Measure my program records the real launch."


def way_forward(question: Finding) -> str:
    guess = "Add annotation inserts kopt's guess for you to correct. " if question.quick_fix else ""
    return guess + MEASURE_PROGRAM


@dataclass(frozen=True)
class KernelView:
    site: KernelSite
    state: KernelState

    @property
    def report(self) -> KernelReport | None:
        """The last check. It stays through an edit until the next one arrives, so that nothing flickers."""
        return self.state.report.value if self.state.report else None

    @property
    def timed(self) -> Timed | None:
        return self._current(self.state.timed)

    @property
    def stale(self) -> Timed | None:
        """A timing from before an edit."""
        return self.state.timed.value if self.state.timed and not self.timed else None

    @property
    def diagnosis(self) -> Diagnosis | None:
        return self._current(self.state.diagnosis)

    @property
    def review(self) -> Outcome | None:
        return self._current(self.state.review)

    @property
    def result(self) -> Result | None:
        result = self.state.result
        return None if result and result.is_old and result.standing is Standing.HELD else result

    @property
    def waiting_result(self) -> Result | None:
        return self.state.result if self.state.has_waiting_result else None

    @property
    def unfinished_search(self) -> Search | None:
        """One that stopped early, on the code as it is now."""
        search = self.state.search
        stopped = search and search.ending not in (None, Ending.DONE) and not search.settled
        return search if search and stopped and search.code == self.site.own_code else None

    @property
    def problem(self) -> Problem | None:
        """Why this kernel cannot be run."""
        reason = self.report and self.report.reason
        found = self._current(self.state.problem) or (Problem(message=reason, cause=reason) if reason else None)
        return found and self.worded(found)

    @property
    def question(self) -> Finding | None:
        """What kopt would have to know to launch it, if a run of the program can tell that."""
        findings = self.report.findings if self.report and self.report.remedy is Remedy.CAPTURE else ()
        return next((each for each in findings if each.code == "no-launch"), None)

    def worded(self, problem: Problem) -> Problem:
        """The open question ends with the editor's buttons, where the daemon names the terminal's commands."""
        if self.report and problem.message == self.report.reason and (question := self.question):
            return problem.model_copy(update={"cause": f"{question.message} {way_forward(question)}"})
        return problem

    @property
    def guess(self) -> QuickFix | None:
        """The annotation that would give it a launch, as an edit of the text that was checked."""
        question, report = self.question, self.state.report
        return question.quick_fix if question and report and self.site.same_code(report.site) else None

    def findings(self) -> list[Finding]:
        """On today's lines. Counters replace predictions; without counters, both stand."""
        measured, checked = (
            self._placed(self.state.diagnosis) if self.diagnosis else [],
            self._placed(self.state.report),
        )
        if self.diagnosis and self.diagnosis.complete and self.diagnosis.note is None:
            checked = [finding for finding in checked if finding.severity == "error"]
        known = {(finding.code, finding.line) for finding in measured}
        return measured + [finding for finding in checked if (finding.code, finding.line) not in known]

    def line_shares(self) -> dict[int, float]:
        learned = self.state.diagnosis
        if learned is None or self.diagnosis is None:
            return {}
        moved = ((self.site.follow(learned.site, line), share) for line, share in learned.value.line_shares.items())
        return {line: share for line, share in moved if line is not None}

    def _placed(self, learned: Learned[KernelReport] | Learned[Diagnosis] | None) -> list[Finding]:
        if learned is None:
            return []
        moved = ((finding, self.site.follow(learned.site, finding.line)) for finding in learned.value.findings)
        return [
            finding if line == finding.line else finding.model_copy(update={"line": line})
            for finding, line in moved
            if line is not None
        ]

    def _current(self, learned: Learned[T] | None) -> T | None:
        return learned.value if learned and self.site.same_code(learned.site) else None


def views(document: Document) -> Iterator[KernelView]:
    return (KernelView(site, document.kernels[site.id]) for site in document.snapshot.sites.values())


def view_of(document: Document, kernel_id: str) -> KernelView | None:
    site = document.snapshot.sites.get(kernel_id)
    return KernelView(site, document.kernels[kernel_id]) if site else None


def nearest_first(document: Document) -> list[KernelView]:
    def distance(view: KernelView) -> int:
        span = view.site.span
        return max(span.start - document.focus, document.focus - span.end, 0)

    return sorted(views(document), key=distance)
