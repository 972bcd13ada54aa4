"""What the server knows of the workspace's program. Its view, the lenses and the status bar are drawn from this."""

import asyncio
import os
import time
from dataclasses import dataclass, field

from kopt_daemon.core.program import ProgramReport
from kopt_daemon.core.run import Run, Usage
from kopt_daemon.core.source import Kernel
from kopt_lsp.snapshot import Snapshot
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

    @property
    def detail(self) -> str:
        return describe_step(self.step or "Starting", self.step_started)

    @property
    def status(self) -> str:
        if self.task is None:
            return self.step
        return "Cancelling…" if self.task.cancelling() else f"{self.activity} · {self.detail}"

    def advance(self, step: str) -> None:
        self.step, self.step_started = step, time.monotonic()

    def share_of(self, kernel: Kernel) -> float | None:
        rows = (each for each in self.report.kernels if each.name == kernel.qualified_name) if self.report else ()
        real = os.path.realpath
        return next((each.share for each in rows if each.file and real(each.file) == real(kernel.file)), None)
