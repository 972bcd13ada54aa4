"""Builds and captures a program, ranks its kernels, and diagnoses the hottest."""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from kopt_daemon.core.errors import KoptError, Remedy
from kopt_daemon.core.events import Progress, Report
from kopt_daemon.core.program import ProgramCommands, ProgramKernel, ProgramReport, ProgramTimes
from kopt_daemon.core.settings import Settings
from kopt_daemon.core.source import Kernel
from kopt_daemon.program.builds import ProgramBuilds
from kopt_daemon.program.ranking import Ranked, rank
from kopt_daemon.service.client import AskModel, DaemonClient
from kopt_daemon.service.protocol import FileReport, ProfileRequest
from kopt_daemon.source.text.files import read_source
from kopt_daemon.workload.capture.recording import require_capture

DEFAULT_SECONDS = 600.0
LEAST_SHARE = 0.01
TOO_SMALL = f"It takes under {LEAST_SHARE:.0%} of the GPU time."
_FATAL = (Remedy.API_KEY, Remedy.MODEL, Remedy.BASE_URL, Remedy.RETRY)


@dataclass(frozen=True)
class ProgramJob:
    """What a client gives for a job on a program."""

    commands: ProgramCommands
    settings: Settings
    client: DaemonClient
    report: Report
    api_key: str | None = None
    ask_model: AskModel | None = None
    only: str | None = None
    """The name of the only kernel to work on."""
    on_change: Callable[[ProgramReport], None] = lambda _report: None

    def say(self, message: str) -> None:
        self.report(Progress(message=message))


class MeasuredProgram:
    def __init__(self, job: ProgramJob, scratch: Path) -> None:
        self._job, seconds = job, job.settings.budget.seconds or DEFAULT_SECONDS
        self.deadline = time.monotonic() + seconds
        self.builds = ProgramBuilds(job.commands, scratch, seconds, job.say)
        self.report = ProgramReport(commands=job.commands, basis="measured" if job.commands.build else "projected")
        self.kernels: dict[int, Kernel] = {}
        """Those worth working on, by their place in the report."""
        self.sources: dict[int, Kernel] = {}
        """The same for all that have a source."""

    async def measure(self) -> None:
        job, project = self._job, self._job.settings.project
        built = await self.builds.build(project)
        recording = await self.builds.capture()
        for warning in recording.warnings:
            job.report(Progress(message=f"The record may be incomplete: {warning}.", lasting=True))
        ranked = await asyncio.to_thread(rank, recording.capture, lambda _folder: project, built)
        timed = await self.builds.time_original()
        self.kernels = {at: each.kernel for at, each in enumerate(ranked) if each.kernel and not self._why_not(each)}
        self.sources = {at: each.kernel for at, each in enumerate(ranked) if each.kernel}
        rows = tuple(each.row.model_copy(update={"reason": self._why_not(each)}) for each in ranked)
        before = ProgramTimes(gpu_us=timed.gpu_us, wall_us=timed.wall_us)
        self.update(kernels=rows, outside=timed.outside, before=before)

    def _why_not(self, ranked: Ranked) -> str:
        kernel, only = ranked.kernel, self._job.only
        if kernel is None:
            return ranked.row.reason
        if only:
            return "" if only in (kernel.name, kernel.qualified_name) else "It was not asked for."
        return TOO_SMALL if ranked.row.share < LEAST_SHARE else ""

    def update(self, **fields: object) -> None:
        self.report = self.report.model_copy(update=fields)
        self._job.on_change(self.report)

    def update_kernel(self, place: int, **fields: object) -> ProgramKernel:
        rows = list(self.report.kernels)
        rows[place] = rows[place].model_copy(update=fields)
        self.update(kernels=tuple(rows))
        return rows[place]

    def update_fusion(self, place: int, **fields: object) -> None:
        rows = list(self.report.fusions)
        rows[place] = rows[place].model_copy(update=fields)
        self.update(fusions=tuple(rows))

    def settings_for(self, kernel: Kernel) -> Settings:
        settings = self._job.settings
        return settings.model_copy(update={"project": self.builds.with_flags(settings.project, kernel.file)})


@asynccontextmanager
async def measured(job: ProgramJob) -> AsyncIterator[MeasuredProgram]:
    """The copies last until the block's end."""
    await asyncio.to_thread(require_capture)  # Before a long build.
    with tempfile.TemporaryDirectory(prefix="kopt-program-", ignore_cleanup_errors=True) as scratch:
        program = MeasuredProgram(job, Path(scratch).resolve())
        await program.measure()
        yield program


def raise_if_fatal(error: KoptError) -> None:
    """For an error that every other kernel would meet too."""
    if error.remedy in _FATAL:
        raise error


async def profile_program(job: ProgramJob) -> tuple[ProgramReport, dict[int, FileReport]]:
    """With each diagnosis by its kernel's place in the report."""
    profiles = {}
    async with measured(job) as program:
        for place, kernel in program.kernels.items():
            job.say(f"Profiling {kernel.name}")
            try:
                source, settings = read_source(kernel.file), program.settings_for(kernel)
                request = ProfileRequest(source=source, settings=settings, kernel=kernel.name, line=kernel.line)
                profiles[place] = await job.client.call(request, job.report)
                found = profiles[place].kernels[0]
                note = found.diagnosis.note if found.diagnosis and not found.bound else None
                program.update_kernel(place, bound=found.bound, reason=found.reason or note or "")
            except KoptError as error:
                raise_if_fatal(error)
                program.update_kernel(place, reason=str(error))
        return program.report, profiles
