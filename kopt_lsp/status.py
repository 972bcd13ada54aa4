"""What is going on with a kernel, and what the user can do next. Lens, hover, list, status bar and panel show this."""

import time
from dataclasses import dataclass
from enum import StrEnum
from textwrap import shorten

from kopt_daemon.report.words import format_change, format_verdict
from kopt_lsp.state import EditorJob, Ending, KernelState, Standing
from kopt_lsp.view import KernelView

SLOW_SECONDS = 10
"""A step that takes longer is shown with its age, so that a model which hangs does not look busy."""
TICK_SECONDS = 5
_STEP_WIDTH = 72
ENDINGS = {
    Ending.CANCELLED: "Search cancelled",
    Ending.FAILED: "Search failed",
    Ending.WAITING: "Search waits for a reply",
    Ending.INTERRUPTED: "Search interrupted",
}


class Phase(StrEnum):
    """The first of these that holds."""

    WORKING = "working"
    """On what the user asked for."""
    RESULT = "result"
    HELD = "held"
    STOPPED = "stopped"
    """A search of this very code did not finish."""
    MEASURING = "measuring"
    IDLE = "idle"


@dataclass(frozen=True)
class KernelStatus:
    phase: Phase
    text: str = ""
    """One line, which is empty only when idle."""


def status_of(view: KernelView) -> KernelStatus:
    job, result, search = view.state.job, view.result, view.unfinished_search
    if job and not job.automatic:
        return KernelStatus(Phase.WORKING, describe_job(view.state, job))
    if result and result.standing is Standing.WAITING:
        return KernelStatus(Phase.RESULT, f"Result to review: {format_verdict(result.offer.outcome)}")
    if result and result.standing is Standing.HELD:
        return KernelStatus(Phase.HELD, "Result held: the kernel or its launch was edited")
    if search and search.ending:
        return KernelStatus(Phase.STOPPED, ENDINGS[search.ending])
    return KernelStatus(Phase.MEASURING, describe_job(view.state, job)) if job else KernelStatus(Phase.IDLE)


def describe_job(state: KernelState, job: EditorJob) -> str:
    """Such as `Optimizing · Waiting for the model (45 s) · 3 tried · best 2.10× faster`."""
    return " · ".join([activity_of(job), *job_details(state, job)])


def activity_of(job: EditorJob) -> str:
    return "Cancelling" if job.task.cancelling() else job.activity


def describe_step(step: str, started: float | None) -> str:
    age = 0 if started is None else int(time.monotonic() - started) // TICK_SECONDS * TICK_SECONDS
    waited = "" if age < SLOW_SECONDS else f"({age} s)" if age < 120 else f"({age // 60} min)"
    return f"{shorten(step, _STEP_WIDTH, placeholder='…')} {waited}".strip()


def job_details(state: KernelState, job: EditorJob) -> list[str]:
    if job.task.cancelling():
        return []
    parts = [describe_step(job.step, None if job.automatic else job.step_started)]
    search, result = state.search, state.result
    if search and state.searching:
        parts.append(f"{len(search.trials)} tried" if search.trials else "")
        if result and result.run_id == search.run_id and result.offer.outcome.speedup:
            parts.append(f"best {format_change(result.offer.outcome.speedup)}")
    return list(filter(None, parts))
