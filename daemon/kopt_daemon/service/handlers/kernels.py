"""Checks, times, profiles and compares kernels. A kernel's error goes in its `reason`, and the others still run."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import PurePath

from kopt_daemon.core.base import digest
from kopt_daemon.core.build import CompiledKernel
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.errors import InputError, KoptError, LimitError, UnavailableError
from kopt_daemon.core.events import Progress
from kopt_daemon.core.hardware import check_architecture
from kopt_daemon.core.outcome import Outcome
from kopt_daemon.core.plan import Buffer, LaunchPlan
from kopt_daemon.core.python import Breakdown
from kopt_daemon.core.run import Measurement
from kopt_daemon.core.settings import Settings
from kopt_daemon.core.source import FileChange, Kernel
from kopt_daemon.devices.concurrency import gather_or_cancel
from kopt_daemon.service import protocol
from kopt_daemon.service.job import Job
from kopt_daemon.service.protocol import FileReport, KernelReport
from kopt_daemon.targets.cuda.measurements import diagnose, recall_diagnosis, time_kernel
from kopt_daemon.targets.cuda.session import CudaSession, changed_kernel, only_kernel, restore_version

_KERNELS_AT_ONCE = 16
_MANY_KERNELS, _OF_MANY_AT_ONCE = 500, 4
"""Each worker reads the whole file, so fewer take part where that is large."""


async def check(request: protocol.CheckRequest, job: Job) -> FileReport:
    check_architecture(request.arch)
    kernels = await job.kernels(request)
    # All that a check wants of a GPU is its architecture, which is not worth waiting for a network.
    device = "cpu" if request.arch else request.settings.device
    session = await job.cuda_session(Settings(device=device, project=request.settings.project))
    at_once = _OF_MANY_AT_ONCE if len(kernels) > _MANY_KERNELS else _KERNELS_AT_ONCE
    slots = asyncio.Semaphore(at_once)
    errors: list[KoptError] = []

    async def report(kernel: Kernel) -> KernelReport:
        """Only the report is kept: a prepared kernel holds a copy of the whole file, and its binaries."""
        async with slots:
            try:
                prepared = await session.prepare(request.source, kernel, request.arch)
            except LimitError:
                raise
            except KoptError as error:
                errors.append(error)
                return KernelReport(name=kernel.name, line=kernel.line, compiles=None, reason=str(error))
            return await _with_predictions(prepared, session)

    reports = await gather_or_cancel(map(report, kernels))
    if len(errors) == len(kernels):
        raise errors[0]
    return FileReport(file=request.source.path, kernels=tuple(reports), device=session.executor.facts)


async def device_facts(request: protocol.DeviceRequest, job: Job) -> DeviceFacts:
    return (await job.shared.executor(request.settings)).facts


def describe(prepared: CompiledKernel) -> KernelReport:
    build = prepared.builds[0] if prepared.builds else None
    resources = prepared.resources or (build.binary.resources if build else None)
    return KernelReport(
        name=prepared.kernel.name,
        line=prepared.kernel.line,
        instances=tuple(dict.fromkeys(each.instance for each in prepared.builds)),
        fingerprint=build.fingerprint if build else None,
        compiles=False if prepared.failure else True if resources else None,
        launch=_summarize(build.plan) if build else None,
        reason=prepared.reason,
        remedy=prepared.remedy,
        findings=prepared.findings,
        **(resources.model_dump(include={"registers", "shared_bytes", "spill_bytes"}) if resources else {}),
    )


async def _with_predictions(prepared: CompiledKernel, session: CudaSession) -> KernelReport:
    report = describe(prepared)
    if report.fingerprint:
        # Opening a moved file is enough to bring its history along. Checking itself needs no store.
        with suppress(KoptError):
            await session.store.follow(prepared.source.path, report.name, report.fingerprint)
    try:
        predicted = await session.executor.predict(prepared) if report.compiles else ()
    except KoptError as error:
        return report.model_copy(update={"reason": report.reason or str(error)})
    new = (finding for finding in predicted if finding not in report.findings)
    return report.model_copy(update={"findings": (*report.findings, *new)})


def _summarize(plan: LaunchPlan) -> protocol.LaunchSummary:
    buffers = {buffer.name: _buffer_type(buffer, plan) for buffer in plan.buffers}
    notes = (f"It is verified only where {plan.narrowing}.", *plan.notes) if plan.narrowing else plan.notes
    return protocol.LaunchSummary(
        origin=plan.origin, dimensions=plan.dimensions, buffers=buffers, notes=notes, fixed_geometry=plan.fixed_geometry
    )


def _buffer_type(buffer: Buffer, plan: LaunchPlan) -> str:
    extent = "from setup" if plan.setup and buffer.name in plan.setup.unsized else buffer.extent
    return f"{buffer.element.value}{f'x{buffer.lanes}' if buffer.lanes > 1 else ''}[{extent}]"


async def measure(request: protocol.BenchRequest | protocol.ProfileRequest, job: Job) -> FileReport:
    kernels = await job.kernels(request)
    session = await job.cuda_session(request.settings)
    compiled = await session.prepare_each(request.source, kernels)
    reports = [describe(prepared).model_copy(update={"reason": None}) for prepared in compiled]
    errors: dict[int, KoptError] = {}

    async def time(prepared: CompiledKernel, report: KernelReport) -> dict[str, object]:
        shapes = request.kernel_shapes.get(report.name) if request.shapes is None else request.shapes
        return {"results": await time_kernel(session, prepared, shapes, request.reuse)}

    async def profile(prepared: CompiledKernel, report: KernelReport) -> dict[str, object]:
        found = await diagnose(session, prepared, report.results, request.reuse)
        return {"diagnosis": found, "bound": found.bound, "findings": (*report.findings, *found.findings)}

    # Every latency goes out before the first profile, which takes far longer.
    for step in (time, profile) if isinstance(request, protocol.ProfileRequest) else (time,):
        for index in [index for index in range(len(reports)) if index not in errors]:
            try:
                learned = await step(compiled[index], reports[index])
            except KoptError as error:
                errors[index], learned = error, {"reason": str(error)}
            reports[index] = reports[index].model_copy(update=learned)
    if len(errors) == len(reports):
        # If one kernel's input was sound, it is the environment that stopped the command.
        in_order = [errors[index] for index in sorted(errors)]
        raise next((error for error in in_order if isinstance(error, UnavailableError)), in_order[0])
    return FileReport(file=request.source.path, kernels=tuple(reports), device=session.executor.facts)


async def stored_diagnosis(request: protocol.StoredDiagnosisRequest, job: Job) -> protocol.StoredDiagnosis:
    known, text = request.measurement, request.source.text
    found = await recall_diagnosis(job.store, known.fingerprint, known.device, known.timing.shape, text)
    return protocol.StoredDiagnosis(diagnosis=found)


async def compare(request: protocol.CompareRequest, job: Job) -> Outcome:
    kernel = await asyncio.to_thread(changed_kernel, await job.kernels(request), request.source, request.candidate)
    job.report(Progress(message=f"Verifying {kernel.name}"))
    session = await job.cuda_session(request.settings)
    return await session.compare(request.source, kernel, request.candidate, request.shapes)


async def review_edit(request: protocol.ReviewEditRequest, job: Job) -> protocol.EditReview:
    kernel = only_kernel(await job.kernels(request))
    try:
        session = await job.cuda_session(request.settings)
        outcome = await session.review_edit(request.source, kernel, request.shapes, request.since)
    except InputError:
        outcome = None
    return protocol.EditReview(outcome=outcome)


async def restore(request: protocol.RestoreRequest, job: Job) -> FileChange:
    kernel, open_session = only_kernel(await job.kernels(request)), partial(job.cuda_session, request.settings)
    return await restore_version(job.store, request.source, kernel, request.fingerprint, open_session)


async def compare_python(request: protocol.PythonCompareRequest, job: Job) -> Outcome:
    executor = await job.shared.executor(request.settings)
    job.report(Progress(message=f"Verifying {PurePath(request.candidate.source.path).name}"))
    return await executor.judge_python(request.problem, request.candidate, request.options, request.old)


async def bench_python(request: protocol.PythonBenchRequest, job: Job) -> protocol.PythonBench:
    executor = await job.shared.executor(request.settings)
    job.report(Progress(message=f"Timing {request.problem.name}"))
    timings = await executor.bench_python(request.problem, request.entry, request.options)
    source = request.entry.source if request.entry else request.problem.reference
    name = request.entry.name if request.entry else request.problem.function
    # Other precision settings make another version of the same text.
    version = digest(source.text, name, str(request.options.precision), str(request.options.tf32))
    now = datetime.now(UTC)
    for timing in timings.results:
        measurement = Measurement(
            file=source.path, kernel=name, fingerprint=version, timing=timing, device=executor.facts, measured_at=now
        )
        await job.store.add_measurement(measurement, source.text, shape_basis="")
    rows = [(name, timings.results)] if request.entry else []
    rows += [(request.problem.function, timings.eager), ("torch.compile", timings.compiled)]
    kernels = tuple(KernelReport(name=name, line=1, results=results) for name, results in rows if results)
    file = source.path if request.entry else request.problem.path
    return protocol.PythonBench(file=file, kernels=kernels, device=executor.facts, notes=timings.notes)


async def profile_python(request: protocol.PythonProfileRequest, job: Job) -> Breakdown:
    executor = await job.shared.executor(request.settings)
    job.report(Progress(message=f"Profiling {request.problem.name}"))
    return await executor.profile_python(request.problem, request.entry, request.options, counters=True)
