"""A whole program's run: measure, search, prove, and store the result as one run."""

import asyncio
import time
from collections import defaultdict
from datetime import UTC, datetime
from typing import Any

from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.errors import InputError, KoptError
from kopt_daemon.core.outcome import Check, Outcome, Verdict
from kopt_daemon.core.program import Patch, ProgramCommands, ProgramReport, ProgramTimes
from kopt_daemon.core.records import RunRecord
from kopt_daemon.core.run import Offer, Run, RunOptions, Version, new_run_id
from kopt_daemon.core.source import Source
from kopt_daemon.core.wording import counted
from kopt_daemon.program.fusion.fusing import Fusions
from kopt_daemon.program.measuring import MeasuredProgram, ProgramJob, measured
from kopt_daemon.program.proof import Edit, Proof, patch_of, rounds_for
from kopt_daemon.program.running import shown
from kopt_daemon.program.searching import KernelSearches
from kopt_daemon.report.words import format_change
from kopt_daemon.service.client import DaemonClient
from kopt_daemon.service.protocol import DeviceRequest, ListRunsRequest, SaveRunRequest
from kopt_daemon.source.edits.diff import unified_diff

_LEAST_FOR_SEARCH = 0.25
"""Of the time that is left, however long the proof will take."""
_LEAST_FUSION_SECONDS = 45.0
"""For a build, a capture and the gate."""


async def optimize_program(job: ProgramJob, options: RunOptions, fresh: bool = False) -> Run:
    """Unless `fresh`, the searches of an unfinished run of the same commands go on."""
    if job.commands.check and not job.commands.build:
        raise InputError("A check needs the patched program to be built.", "Give the build command too.")
    earlier = {} if fresh else await _unfinished_searches(job)
    async with measured(job) as program:
        if job.only and not program.kernels:
            raise InputError(f"The program launches no kernel `{job.only[:80]}` that has its source in this project.")
        await program.builds.check_original()
        device = await job.client.call(DeviceRequest(settings=job.settings))
        run = _ProgramRun(job, program, KernelSearches(job, program, options, earlier), device, options)
        try:
            return await run.finish()
        except (asyncio.CancelledError, KoptError) as error:
            status = "failed" if isinstance(error, KoptError) else "cancelled"
            await run.save(Patch(), status=status, reason=f"{str(error) or 'Cancelled.'} `kopt resume` continues it.")
            raise


async def latest_program_run(client: DaemonClient, commands: ProgramCommands) -> Run | None:
    """As in a listing."""
    runs = (await client.call(ListRunsRequest(file=commands.folder))).runs
    return next((run for run in runs if run.program and shown(run.program.commands.run) == shown(commands.run)), None)


async def _unfinished_searches(job: ProgramJob) -> dict[str, list[str]]:
    run, searches = await latest_program_run(job.client, job.commands), defaultdict(list)
    if run and run.program and run.status != "done":
        for name, run_id in (
            (each.name, each.run_id) for rows in (run.program.kernels, run.program.fusions) for each in rows
        ):
            if run_id:
                searches[name].append(run_id)
    return searches


class _ProgramRun:
    def __init__(
        self,
        job: ProgramJob,
        program: MeasuredProgram,
        searches: KernelSearches,
        device: DeviceFacts,
        options: RunOptions,
    ) -> None:
        self._job, self._program, self._searches, self._device, self._options = job, program, searches, device, options
        self._fusions = Fusions(job, program, searches)
        self._kept: list[Edit] = []

    async def finish(self) -> Run:
        program, took = self._program, self._program.builds.took
        is_proved, left = bool(self._job.commands.build), program.deadline - time.monotonic()
        proof = took["build"] + took["check"] + (2 * rounds_for(took["run"]) + 1) * took["run"] if is_proved else 0
        await self._search(time.monotonic() + max(left - proof, _LEAST_FOR_SEARCH * left))
        patch = await self._prove() if is_proved else self._project()
        waiting = [run.reason for run in self._searches.runs if run.status == "waiting"]
        reason = " ".join((_summary(program.report), *waiting))
        return await self.save(patch, status="waiting" if waiting else "done", reason=reason)

    async def _search(self, deadline: float) -> None:
        """A row of launches gets as much of the budget as its kernels get one by one."""
        searches, fusions = self._searches, self._fusions
        await fusions.remove_memsets(deadline - (deadline - time.monotonic()) / 2)
        share = await fusions.choose()
        kept_back = min((deadline - time.monotonic()) * share / (1 + share), _LEAST_FUSION_SECONDS)
        await searches.run(deadline - kept_back, share)
        await fusions.fuse(deadline)
        await fusions.remove_synchronizes()

    def _project(self) -> Patch:
        report, self._kept = self._program.report, list(self._searches.edits.values())
        won = sum(each.share * (1 - 1 / each.speedup) for each in report.edited if each.speedup)
        if won and (before := report.before):
            saved = won * before.gpu_us
            self._program.update(
                after=ProgramTimes(gpu_us=before.gpu_us - saved, wall_us=max(before.wall_us - saved, 0))
            )
        return patch_of([each.offer for each in self._searches.edits.values()])

    async def _prove(self) -> Patch:
        job, program, edits = self._job, self._program, self._searches.edits
        proof = Proof(program.builds, self._searches.carry, job.settings.epsilon, job.say, self._device)
        fusions = self._fusions
        proven = await proof.run(fusions.around(list(edits.values())))
        self._kept = list(proven.gains)
        for place, edit in edits.items():
            if edit in proven.gains:
                program.update_kernel(place, verdict="faster", speedup=proven.gains[edit])
            elif edit in proven.dropped:
                program.update_kernel(place, verdict="same", speedup=None, reason=proven.dropped[edit])
        fusions.settle(proven)
        program.update(before=proven.before or program.report.before, after=proven.after)
        return proven.patch

    async def save(self, patch: Patch, **fields: Any) -> Run:
        """It is dated now, so that it is later than its kernels' own runs, and the one that `kopt apply` takes."""
        job, report, runs, now = self._job, self._program.report, self._searches.runs, datetime.now(UTC)
        offer = self._offer(patch) if patch.changes else None
        run = Run(
            run_id=new_run_id(now),
            file=job.commands.folder,
            kernel=shown(job.commands.run),
            started_at=now,
            device=self._device,
            verdict=offer.outcome.verdict if offer else "same" if fields["status"] == "done" else None,
            speedup=offer.outcome.speedup if offer else None,
            patch="".join(map(unified_diff, patch.changes)) or None,
            offer=offer,
            trials=sum(each.trials for each in runs),
            usage=self._searches.usage,
            program=report,
            **self._options.model_dump(include={"task", "hint", "started_in"}),
            **fields,
        )
        record = RunRecord(run=run, settings=job.settings, shapes=(), versions=_versions(offer))
        await job.client.call(SaveRunRequest(record=record))
        return run

    def _offer(self, patch: Patch) -> Offer:
        report, commands = self._program.report, self._job.commands
        speedup = report.before.gpu_us / report.after.gpu_us if report.before and report.after else None
        passed = (
            f"`{shown(commands.check)}` passes"
            if commands.check
            else "it prints, and writes in the project, what the original does"
        )
        check = Check(name="the patched program", status="passed", detail=f"it builds, and {passed}")
        if not commands.build:
            check = Check(name=check.name, status="not run", detail="no build command was given")
        verdict: Verdict = "faster" if speedup else "correct"
        outcome = Outcome(verdict=verdict, reason=_summary(report), speedup=speedup, checks=(check,))
        kept = self._kept
        return Offer(
            version=1,
            author="model" if any(edit.offer.author == "model" for edit in kept) else "tuner",
            method=", ".join([*(each.name for each in report.edited), *(each.name for each in report.kept_fusions)]),
            reasoning="",
            changes=patch.changes,
            outcome=outcome,
            project=kept[0].offer.project,
        )


def _versions(offer: Offer | None) -> tuple[Version, ...]:
    """A program has no file of its own, so all its files are `others`."""
    changes = offer.changes if offer else ()
    before = tuple(Source(path=each.path, text=each.before) for each in changes)
    first = Version(number=0, author="user", method="original", text="", others=before)
    if offer is None:
        return (first,)
    after = tuple(Source(path=each.path, text=each.after) for each in changes)
    own = offer.model_dump(include={"author", "method"})
    return first, Version(number=1, parent=0, text="", others=after, outcome=offer.outcome, **own)


def _summary(report: ProgramReport) -> str:
    removed = [each.name for each in report.kept_fusions if each.kind != "fusion"]
    parts = [f"{counted(len(report.edited), 'kernel')} edited"] * bool(report.edited)
    edits = ", ".join(parts + [f"{' and '.join(removed)} removed"] * bool(removed))
    if not edits:
        return "No edit made the program faster."
    if not (report.before and report.after):
        return f"{edits} and verified, but not timed."
    change = format_change(report.before.gpu_us / report.after.gpu_us)
    if report.basis == "measured":
        return f"{edits}. On the GPU the program is {change}, as measured."
    return f"{edits}. On the GPU the program should be {change}. Give a build command to have that measured."
