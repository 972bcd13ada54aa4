"""One request's work on CUDA kernels: compiling them, choosing their shapes, and comparing or restoring versions.

Bad input is reported before a missing device, so a session without its device still compiles, on the CPU device.
"""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, cast

from kopt_daemon.core.base import digest
from kopt_daemon.core.build import Build, CompiledKernel
from kopt_daemon.core.errors import InputError, KoptError, UnavailableError
from kopt_daemon.core.events import Report
from kopt_daemon.core.known_keys import with_keys_of
from kopt_daemon.core.outcome import GateOptions, Outcome
from kopt_daemon.core.records import MeasurementRecord, RunRecord, latest_batch
from kopt_daemon.core.settings import Settings
from kopt_daemon.core.shape import WeightedShape
from kopt_daemon.core.source import FileChange, Kernel, Source
from kopt_daemon.devices.concurrency import gather_or_cancel
from kopt_daemon.devices.executor import Executor
from kopt_daemon.source.declarations.kernels import counterpart, select_kernels, signature
from kopt_daemon.source.edits.diff import restore_kernel
from kopt_daemon.source.launches.sites import with_users
from kopt_daemon.source.slices.slicing import kernel_key
from kopt_daemon.store.store import Store
from kopt_daemon.workload.binding import bind
from kopt_daemon.workload.dimensions import given_shapes

Shapes = tuple[WeightedShape, ...]

_RECENT = 64


@dataclass(frozen=True)
class CudaSession:
    settings: Settings
    executor: Executor
    store: Store
    report: Report
    missing: UnavailableError | None = None
    """Why the chosen device cannot be used. `executor` is then the CPU device."""

    async def prepare(self, source: Source, kernel: Kernel, arch: str | None = None) -> CompiledKernel:
        return await self.executor.prepare(source, kernel, self.settings.project, arch)

    async def prepare_each(self, source: Source, kernels: tuple[Kernel, ...]) -> list[CompiledKernel]:
        """An error becomes its kernel's `reason`, unless every kernel met one."""
        project, arch, errors = self.settings.project, self.executor.facts.arch, []
        sources: dict[Source, Source] = {}

        async def prepare(kernel: Kernel) -> CompiledKernel:
            try:
                prepared = await self.prepare(source, kernel)
                # Each comes back from its worker with a copy of the files, of which one is enough.
                return prepared.model_copy(update={"source": sources.setdefault(prepared.source, prepared.source)})
            except KoptError as error:
                errors.append(error)
                return CompiledKernel(source=source, project=project, arch=arch, kernel=kernel, reason=str(error))

        prepared = await asyncio.gather(*map(prepare, kernels))
        if len(errors) == len(kernels):
            raise errors[0]
        return prepared

    async def shapes(self, prepared: CompiledKernel, typed: str | None) -> Shapes:
        """The shapes to run at: those typed, else those last measured, else the executor's choice.

        Raises if the kernel cannot be launched, or the device is missing.
        """
        if not prepared.builds:
            raise InputError(prepared.reason or f"kopt cannot launch {prepared.kernel.name}.")
        shapes = given_shapes(prepared.builds[0].plan, typed) if typed is not None else ()
        await _bind_all(prepared.builds[0], shapes)
        if self.missing:
            raise self.missing
        return shapes or await self._last_shapes(prepared) or await self.executor.choose_shapes(prepared)

    async def recent_records(self, prepared: CompiledKernel) -> list[MeasurementRecord]:
        """This overload's latest measurements on this device, oldest first."""
        file, kernel = prepared.source.path, prepared.kernel
        await self.store.follow(file, kernel.name, prepared.builds[0].fingerprint)
        records = await self.store.history(file, kernel.name, _RECENT, self.executor.facts)
        return [record for record in records if record.measurement.signature == signature(kernel)]

    async def compare(self, source: Source, kernel: Kernel, candidate: Source, typed_shapes: str | None) -> Outcome:
        prepared, outcome = await self.prepare(source, kernel), None
        if self.missing and prepared.builds:
            # An invalid candidate is invalid on any device, so that is said before the device is missed.
            outcome = await self.executor.prepare_candidate(prepared, candidate.text)
        if not isinstance(outcome, Outcome):
            outcome = await self._judge(prepared, candidate.text, await self.shapes(prepared, typed_shapes))
        return _under_name(outcome, source.path, PurePath(candidate.path).name) if outcome.rejected else outcome

    async def review_edit(self, source: Source, kernel: Kernel, typed: str | None, since: str | None) -> Outcome | None:
        """The user's own edit against the version `since`, or the last measured. None if they cannot be compared."""
        current = await self.prepare(source, kernel)
        shapes, build = await self.shapes(current, typed), current.builds[0]
        measured = [record.measurement.fingerprint for record in reversed(await self.recent_records(current))]
        earlier = next((each for each in ([since] if since else measured) if each != build.fingerprint), None)
        if earlier is None:
            return None
        # Only this kernel goes back, so that edits elsewhere in the file play no part.
        before = Source(path=source.path, text=await _restored_text(self.store, source, kernel, earlier))
        original = await self.prepare(before, counterpart(kernel, before) or kernel)
        if not _is_version(original, earlier) or original.builds[0].plan.dimensions != build.plan.dimensions:
            return None
        outcome = await self._judge(original, source.text, shapes)
        # The rules for proposals do not bind the user: breaking one only means that there is nothing to compare.
        return None if outcome.verdict == "invalid" else outcome

    async def _judge(self, original: CompiledKernel, text: str, shapes: Shapes) -> Outcome:
        candidate, settings = await self.executor.prepare_candidate(original, text), self.settings
        if isinstance(candidate, Outcome):
            return candidate
        options = GateOptions(
            shapes=shapes, epsilon=settings.epsilon, aggregator=settings.aggregator, sanitizer=settings.sanitizer
        )
        judging = self.executor.judge(original, candidate, options)
        if not candidate.builds[0].operator:
            return await judging
        # Its host code was compiled with headers that the file itself may lack.
        steps: list[Coroutine[Any, Any, Any]] = [judging, self.executor.breaks_build(original, candidate.source)]
        outcome, broken = await gather_or_cancel(steps)
        return Outcome(verdict="invalid", reason=broken) if broken else cast("Outcome", outcome)

    async def _last_shapes(self, prepared: CompiledKernel) -> Shapes:
        build, records = prepared.builds[0], await self.recent_records(prepared)
        if not records or records[-1].shape_basis != shape_basis(build):
            return ()
        shapes = [each.timing.shape for each in latest_batch([record.measurement for record in records])]
        weighted = tuple(next((a for a in build.plan.shapes if a.shape == s), WeightedShape(shape=s)) for s in shapes)
        with suppress(InputError):  # The kernel may since have gained an assumption that rules the old shape out.
            await _bind_all(build, weighted)
            return weighted
        return ()


def only_kernel(kernels: tuple[Kernel, ...], problem: str = "holds several kernels") -> Kernel:
    if len(kernels) > 1:
        listed = ", ".join(f"{kernel.qualified_name} (line {kernel.line})" for kernel in kernels[:12])
        overloads = len({kernel.qualified_name for kernel in kernels}) == 1
        raise InputError(
            f"{kernels[0].file} {problem}: {listed}. Choose one with {'--line' if overloads else '--kernel'}."
        )
    return kernels[0]


def changed_kernel(kernels: tuple[Kernel, ...], original: Source, candidate: Source) -> Kernel:
    """The one of `kernels` that the candidate changes."""
    if len(kernels) == 1:
        return kernels[0]
    # Under the original's path, so that the candidate finds the same headers.
    edited = Source(path=original.path, text=candidate.text)
    twins = {kernel: counterpart(kernel, edited) for kernel in kernels}
    changed = tuple(k for k, twin in twins.items() if twin and kernel_key(edited, twin) != kernel_key(original, k))
    if changed := changed or tuple(kernel for kernel, twin in twins.items() if twin is None):
        return only_kernel(changed, "differs from the candidate in several kernels")
    return only_kernel(kernels, "has the same kernels as the candidate")


async def restore_version(
    store: Store, source: Source, kernel: Kernel, fingerprint: str, open_session: Callable[[], Awaitable[CudaSession]]
) -> FileChange:
    """The change that brings a measured version back. A device is opened only if other files launch the kernel."""
    after = await _restored_text(store, source, kernel, fingerprint)
    whole = await asyncio.to_thread(with_users, source, kernel)
    if whole.others:
        restored, session = whole.edited(after), await open_session()
        if not _is_version(await session.prepare(restored, counterpart(kernel, restored) or kernel), fingerprint):
            raise InputError(
                f"{PurePath(whole.others[0].path).name} or a header has changed since that version of {kernel.name}, "
                "and the history keeps only the kernel's own file. Undo that change first."
            )
    return FileChange(path=source.path, before=source.text, after=after)


async def rebuild_best(record: RunRecord, compiler: Executor) -> tuple[CompiledKernel, CompiledKernel]:
    """A stored run's original and its best version, compiled again. Needs no GPU."""
    run, project, source = record.run, record.settings.project, record.versions[0].source(record.run.file)
    kernels = await asyncio.to_thread(select_kernels, source, run.kernel, run.line, project)
    original = await compiler.prepare(source, kernels[0], project)
    version = record.versions[run.offer.version if run.offer else 0]
    best = await compiler.prepare_candidate(original, version.text, version.others)
    if isinstance(best, Outcome):
        raise InputError(f"The best version no longer builds. {best.reason}")
    if best.builds[0].operator:
        raise InputError("The best version has host code of its own, which a standalone runner cannot hold.")
    return original, best


def shape_basis(build: Build) -> str:
    """Changes with the dimensions and the annotated shapes, after which the last measured shapes no longer apply."""
    shapes = [shape.model_dump(exclude={"may_shrink"}) for shape in build.plan.shapes]
    return digest(json.dumps([build.plan.dimensions, shapes]))


async def _bind_all(build: Build, shapes: Shapes) -> None:
    for weighted in shapes:
        await asyncio.to_thread(bind, build, weighted.shape)


async def _restored_text(store: Store, source: Source, kernel: Kernel, fingerprint: str) -> str:
    text = await store.find_text(fingerprint, source.path)
    if text is None:
        raise InputError(
            f"The store holds no version {fingerprint[:32]} of {kernel.name}. Choose one from its history."
        )
    return await asyncio.to_thread(restore_kernel, source, kernel, with_keys_of(source.text, text))


def _is_version(prepared: CompiledKernel, fingerprint: str) -> bool:
    """Going back restores the kernel's file alone, which is not enough if a launch elsewhere has changed too."""
    return bool(prepared.builds) and (not prepared.source.others or prepared.builds[0].fingerprint == fingerprint)


def _under_name(outcome: Outcome, path: str, name: str) -> Outcome:
    """Puts the candidate's `name` in the tools' file:line places, since it was built under the original's `path`."""
    place = re.compile(rf"(?:{re.escape(path)}|(?<![\w./-]){re.escape(PurePath(path).name)})(?=:\d)")

    def renamed(text: str) -> str:
        return place.sub(lambda _: name, text)

    # A check that did not run may speak of the original.
    checks = tuple(
        check.model_copy(update={"detail": renamed(check.detail)}) if check.status == "failed" else check
        for check in outcome.checks
    )
    return outcome.model_copy(update={"reason": renamed(outcome.reason), "checks": checks})
