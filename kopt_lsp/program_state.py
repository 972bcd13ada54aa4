"""What the server knows of the workspace's program. Its view, the lenses and the status bar are drawn from this."""

import asyncio
import os
import time
from dataclasses import dataclass, field

from kopt_daemon.core.program import ProgramKernel, ProgramReport
from kopt_daemon.core.run import Run, Usage
from kopt_daemon.core.source import Kernel
from kopt_lsp.snapshot import Snapshot
from kopt_lsp.state import Activity, Reports
from kopt_lsp.status import describe_step

PROGRAM = "(program)"
"""Stands in a command for a kernel's id."""


@dataclass
class AppliedPatch:
    run: Run
    originals: list[Snapshot]
    has_arrived: bool = False
    """A client may report the edit's changes some time after it has accepted the edit."""


@dataclass
class ProgramState:
    report: ProgramReport | None = None
    result: Run | None = None
    """A run whose patch waits to be applied."""
    applied: AppliedPatch | None = None
    """It waits again if the user undoes it."""
    searches: list[Run] = field(default_factory=list)
    """The kernels' own runs, behind the last finished run of the program."""
    task: asyncio.Task[None] | None = None
    activity: str = ""
    step: str = ""
    """What the task is doing, or else how the last one ended."""
    step_started: float = 0.0
    steps: list[str] = field(default_factory=list)
    usages: dict[int, Usage] = field(default_factory=dict)
    """Of each kernel's search, in their order."""
    is_restored: bool = False
    reports: dict[str, Reports] = field(default_factory=dict)
    """Of each edit, by its search's run."""
    explaining: asyncio.Task[None] | None = None
    profiled: str = ""
    """The kernel whose two versions that task is profiling now."""

    @property
    def is_searching(self) -> bool:
        return self.task is not None and self.activity == Activity.OPTIMIZING

    @property
    def reviewed(self) -> Run | None:
        """The run whose patch waits, or was applied."""
        return self.result or (self.applied.run if self.applied else None)

    @property
    def edits(self) -> list[Run]:
        """The searches whose results are in that patch."""
        run = self.reviewed
        edited = {each.run_id for each in run.program.edited} if run and run.program else set()
        return [each for each in self.searches if each.run_id in edited]

    def stop_explaining(self) -> None:
        if self.explaining:
            self.explaining.cancel()
        self.explaining, self.profiled = None, ""

    @property
    def detail(self) -> str:
        return describe_step(self.step or "Starting", self.step_started)

    @property
    def status(self) -> str:
        if self.task is None:
            return f"Profiling {self.profiled} before and after" if self.profiled else self.step
        return "Cancelling…" if self.task.cancelling() else f"{self.activity} · {self.detail}"

    def advance(self, step: str) -> None:
        self.step, self.step_started = step, time.monotonic()

    def bound_of(self, kernel: ProgramKernel) -> str | None:
        """A search with no model profiles nothing, but the explanation of its edit does."""
        is_fused = self.report and self.report.fusion_of(kernel.run_id)
        reports = None if is_fused else self.reports.get(kernel.run_id or "")
        return kernel.bound or (reports[0].diagnosis.bound if reports and reports[0].diagnosis else None)

    def share_of(self, kernel: Kernel) -> float | None:
        rows = (each for each in self.report.kernels if each.name == kernel.qualified_name) if self.report else ()
        real = os.path.realpath
        return next((each.share for each in rows if each.file and real(each.file) == real(kernel.file)), None)
