"""Times and profiles kernels for their history, or takes an unchanged kernel's results from the store."""

import asyncio
import itertools
from datetime import UTC, datetime
from difflib import SequenceMatcher
from pathlib import Path

from kopt_daemon.core.build import CompiledKernel
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.events import Diagnosed, Measured, Progress
from kopt_daemon.core.finding import Diagnosis
from kopt_daemon.core.home import child_environment
from kopt_daemon.core.outcome import Timing
from kopt_daemon.core.run import Measurement
from kopt_daemon.core.shape import Shape, format_shape
from kopt_daemon.core.wording import format_latency
from kopt_daemon.source.declarations.kernels import signature
from kopt_daemon.source.text.tokens import identifiers
from kopt_daemon.store.store import Store
from kopt_daemon.targets.cuda.session import CudaSession, shape_basis

Timings = tuple[Timing, ...]


async def time_kernel(session: CudaSession, prepared: CompiledKernel, typed: str | None, reuse: bool) -> Timings:
    shapes = [each.shape for each in await session.shapes(prepared, typed)]
    stored = await _stored(session, prepared, shapes) if reuse else None
    measurements = stored or await _measure(session, prepared, shapes)
    for measurement in measurements:
        session.report(Measured(line=prepared.kernel.line, measurement=measurement))
    return tuple(measurement.timing for measurement in measurements)


async def _stored(session: CudaSession, prepared: CompiledKernel, shapes: list[Shape]) -> list[Measurement] | None:
    """Only the latest version is reused: going back to an earlier one is a new step of the history."""
    newest_first = (record.measurement for record in reversed(await session.recent_records(prepared)))
    current = list(itertools.takewhile(lambda each: each.fingerprint == prepared.builds[0].fingerprint, newest_first))
    found = [next((each for each in current if each.timing.shape == shape), None) for shape in shapes]
    return [each.model_copy(update={"file": prepared.source.path}) for each in found if each] if all(found) else None


async def _measure(session: CudaSession, prepared: CompiledKernel, shapes: list[Shape]) -> list[Measurement]:
    source, kernel, build = prepared.source, prepared.kernel, prepared.builds[0]
    session.report(Progress(message=f"Timing {kernel.name}"))
    timings = await _as_parts(session, prepared, await session.executor.bench(prepared, shapes))
    commit, now = await _git_commit(Path(source.path).parent), datetime.now(UTC)
    measurements = (
        Measurement(
            file=source.path,
            kernel=kernel.name,
            signature=signature(kernel),
            fingerprint=build.fingerprint,
            timing=timing,
            device=session.executor.facts,
            measured_at=now,
            commit=commit,
        )
        for timing in timings
    )
    return [await session.store.add_measurement(each, source.text, shape_basis(build)) for each in measurements]


async def _as_parts(session: CudaSession, prepared: CompiledKernel, timings: Timings) -> Timings:
    """Marks the times of a kernel whose work an applied operator has shared out, since they omit the other steps."""
    fingerprint = prepared.builds[0].fingerprint
    if outcome := await session.store.find_operator(fingerprint):
        steps = outcome.steps
    else:
        measured = [each.measurement for each in await session.recent_records(prepared)]
        alike = [each for each in measured if each.fingerprint == fingerprint] or measured
        steps = alike[-1].timing.part_of if alike else ()
    names = identifiers(" ".join(each.text for each in prepared.source.views()))
    if not steps or not all(each.rpartition("::")[2] in names for each in steps):
        return timings
    note = f"this is the kernel alone, and its launch was replaced by {', '.join(dict.fromkeys(steps))}"
    for whole in outcome.shapes[:1] if outcome else ():
        note += (
            f", which together took {format_latency(whole.candidate.median_us)} at {format_shape(whole.shape)}, "
            f"against {format_latency(whole.original.median_us)} before"
        )
    return tuple(each.model_copy(update={"part_of": steps, "notes": (*each.notes, note)}) for each in timings)


async def diagnose(session: CudaSession, prepared: CompiledKernel, timings: Timings, reuse: bool) -> Diagnosis:
    """Profiles at the slowest shape, and reports each partial diagnosis as it arrives."""
    fingerprint, text, device = prepared.builds[0].fingerprint, prepared.source.text, session.executor.facts
    timing = max(timings, key=lambda each: each.median_us)

    def publish(diagnosis: Diagnosis) -> None:
        session.report(Diagnosed(line=prepared.kernel.line, diagnosis=diagnosis))

    diagnosis = await recall_diagnosis(session.store, fingerprint, device, timing.shape, text) if reuse else None
    if diagnosis is None:
        session.report(Progress(message=f"Profiling {prepared.kernel.name}"))
        diagnosis = await session.executor.profile(prepared, timing, publish)
        # One made without counters is not kept, so that the next attempt tries them again.
        if not diagnosis.note:
            await session.store.save_diagnosis(fingerprint, device, diagnosis, text)
    diagnosis = diagnosis.model_copy(update={"stalls": None})
    publish(diagnosis)
    return diagnosis


async def recall_diagnosis(
    store: Store, version: str, device: DeviceFacts, shape: Shape, text: str
) -> Diagnosis | None:
    """The stored diagnosis for that fingerprint, on the lines of `text`. None if a line that it names was edited."""
    stored = await store.find_diagnosis(version, device, shape)
    return await asyncio.to_thread(_remap_lines, *stored, text) if stored else None


def _remap_lines(diagnosis: Diagnosis, before: str, after: str) -> Diagnosis | None:
    if before == after:
        return diagnosis
    blocks = SequenceMatcher(None, before.split("\n"), after.split("\n")).get_matching_blocks()
    moved = {old + step + 1: new + step + 1 for old, new, size in blocks for step in range(size)}
    named = {finding.line for finding in diagnosis.findings} | diagnosis.line_shares.keys()
    return diagnosis.on_lines(moved.__getitem__) if moved.keys() >= named else None


async def _git_commit(folder: Path) -> str | None:
    try:
        git = await asyncio.create_subprocess_exec(
            *("git", "rev-parse", "--verify", "--quiet", "--short", "HEAD"),
            cwd=folder,
            env=child_environment(),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
        )
    except OSError:
        return None
    output, _ = await git.communicate()
    return output.decode("ascii", "replace").strip() or None
