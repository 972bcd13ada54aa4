"""The processes of one trial: one for the reference, and one for each implementation that is timed."""

import asyncio
import itertools
import os
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, TypeVar

from kopt_daemon.core.base import digest
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.errors import InputError, KoptError, UnavailableError
from kopt_daemon.core.home import state_folder
from kopt_daemon.core.machine import memory_limit
from kopt_daemon.core.python import PythonCase, PythonEntry, PythonOptions, PythonProblem
from kopt_daemon.core.source import Source
from kopt_daemon.devices.child import ChildDiedError
from kopt_daemon.devices.sandbox.isolation import SandboxConfig
from kopt_daemon.gate.rejection import Cause, RejectedError
from kopt_daemon.source.embedded.evaluation import parse
from kopt_daemon.source.preprocessing.headers import project_of_file
from kopt_daemon.targets.python.names import assigned_names, compared_integers, top_level_names
from kopt_daemon.targets.python.runner.messages import CallComparison, CallMode, CallSpec, Contents, Sample
from kopt_daemon.targets.python.runner.processes import CANDIDATE_WORKER, REFERENCE_WORKER, ForkServer, Process

T = TypeVar("T")

_REFERENCE_SECONDS = 600.0
_LEAST_SECONDS = 30.0
_NATIVE_SUFFIXES = {".cu", ".cuh", ".h", ".hpp", ".c", ".cc", ".cpp", ".inl", ".ptx"}
_MAX_NEIGHBOURS = 500
_CPU_COPIES = 10


@dataclass(eq=False)
class Implementation:
    """What is timed: an entry, or the reference, eager or compiled."""

    entry: PythonEntry | None = None
    compiled: bool = False
    process: Process = field(init=False)
    slowest: float = 0.0
    """The seconds of its longest call so far."""
    faulted: bool = False

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Records that a rejection raised inside is this implementation's fault."""
        try:
            yield
        except RejectedError:
            self.faulted = True
            raise


@dataclass(frozen=True)
class DeviceSession:
    server: ForkServer
    facts: DeviceFacts
    lease: Callable[[], AbstractAsyncContextManager[None]]
    """Gives sole use of the device."""


class WorkerGroup:
    def __init__(
        self, session: DeviceSession, problem: PythonProblem, options: PythonOptions, impls: list[Implementation]
    ) -> None:
        self._session, self.facts = session, session.facts
        self.problem, self.options, self.impls = problem, options, impls
        self._processes: list[Process] = []
        self._folders: list[str] = []
        self.case: PythonCase | None = None
        self._used = False
        self.spec: CallSpec

    @asynccontextmanager
    async def running(self) -> AsyncIterator["WorkerGroup"]:
        """Files are imported and built before a GPU is leased, so that a long build keeps nobody waiting."""
        for impl in self.impls:
            with impl.blamed():
                _require_syntax(impl.entry)
        await self._session.server.start()
        async with AsyncExitStack() as lease:
            if not self.facts.is_gpu:
                await lease.enter_async_context(self._session.lease())
            try:
                await self._start()
                if self.facts.is_gpu:
                    await lease.enter_async_context(self._session.lease())
                else:
                    await self._require_memory()
                yield self
            finally:
                for process in self._processes:
                    process.kill()
                await asyncio.shield(self._stop())

    async def _start(self) -> None:
        """Also loads the first case, which is most of the work that needs no GPU."""
        self._reference = await self._fork(REFERENCE_WORKER, None)
        for impl in self.impls:
            impl.process = await self._fork(CANDIDATE_WORKER, impl.entry)
        entries = [impl.entry for impl in self.impls if impl.entry]
        sources = [self.problem.reference, *(entry.source for entry in entries)]
        sources += [
            source for each in (self.problem.modules, *(e.modules for e in entries)) for source in each.values()
        ]
        literals = compared_integers(sources) if self.problem.kind == "function" else []
        await self._all(
            self._ask_reference("open", self.problem, self.options, bool(entries), literals),
            *(self.ask(impl, "open", self.problem, impl.entry, self.options, impl.compiled) for impl in self.impls),
        )
        await self.enter((*self.problem.tests, *self.problem.benchmarks)[0])

    async def _require_memory(self) -> None:
        if (size := await self.input_bytes()) * _CPU_COPIES > memory_limit():
            names = ", ".join(assigned_names(parse(self.problem.reference)))
            raise UnavailableError(
                f"The inputs of {self.problem.name} take {size / 2**30:.1f} GiB, and a trial needs several copies, "
                f"which this machine's memory cannot hold. Use a GPU, or make some of these smaller with --shapes: "
                f"{names}."
            )

    async def _stop(self) -> None:
        await asyncio.gather(*(process.close() for process in self._processes))
        for folder in self._folders:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    async def _fork(self, worker_class: str, entry: PythonEntry | None) -> Process:
        self._folders.append(scratch := tempfile.mkdtemp(dir=state_folder("cache", "python")))
        sandbox = await asyncio.to_thread(sandbox_for, self.problem, entry, self.options, self.facts, scratch)
        self._processes.append(await self._session.server.fork(worker_class, sandbox))
        return self._processes[-1]

    async def _all(self, *calls: Any) -> None:
        """Concurrently. Of several failures the earliest listed is raised, so that a problem's fault comes first."""
        tasks = [asyncio.ensure_future(call) for call in calls]
        try:
            for task in tasks:
                await task
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _ask_reference(self, method: str, *arguments: object) -> Any:
        try:
            return await self._reference.call(_REFERENCE_SECONDS, method, *arguments)
        except (TimeoutError, ChildDiedError) as error:
            raise self._reference_failure(error) from error

    def _reference_failure(self, error: Exception) -> KoptError:
        title = f"The reference in {PurePath(self.problem.reference.path).name}"
        if isinstance(error, TimeoutError):
            return UnavailableError(f"{title} took over {_REFERENCE_SECONDS:.0f} s. Choose smaller --shapes.")
        return InputError(f"{title} ended its process ({error}). Check that it runs by itself.")

    async def ask(
        self, impl: Implementation, method: str, *arguments: object, with_inputs: bool = False, brief: bool = False
    ) -> Any:
        """A call `with_inputs` gets the shared buffer. A `brief` one has no cause to compile, so gets less time."""
        seconds = self.options.seconds if impl.entry else _REFERENCE_SECONDS
        seconds = min(seconds, _LEAST_SECONDS + 10 * impl.slowest) if brief else seconds
        started = time.monotonic()
        descriptor = self._reference.descriptor if with_inputs else None
        try:
            with impl.blamed():
                return await impl.process.call(seconds, method, *arguments, descriptor=descriptor)
        except (TimeoutError, ChildDiedError) as error:
            if not impl.entry:
                raise self._reference_failure(error) from error
            impl.faulted = True
            if isinstance(error, ChildDiedError):
                raise RejectedError(Cause.FAULT, f"it crashed ({error})") from error
            late = f"it did not finish in {seconds:.0f} s: it hangs, or is far too slow. --timeout sets the limit"
            raise RejectedError(Cause.TIMEOUT, late) from error
        finally:
            impl.slowest = max(impl.slowest, time.monotonic() - started if with_inputs else 0)

    async def enter(self, case: PythonCase) -> None:
        if case != self.case:
            await self._all(self._ask_reference("enter", case), *(self.ask(impl, "enter", case) for impl in self.impls))
            self.case = case

    async def input_bytes(self) -> int:
        """The bytes of the current case's inputs, or 0 if that cannot be told without making them."""
        return int(await self._ask_reference("input_bytes"))

    @asynccontextmanager
    async def varied_weights(self, impl: Implementation) -> AsyncIterator[bool | None]:
        """Whether the entry has the same plain weights to vary as the reference. None if the reference has none."""
        if not (varied := await self._ask_reference("vary_weights")):
            yield None
            return
        yield await self.ask(impl, "vary_weights") == varied
        await self._all(self._ask_reference("restore_weights"), self.ask(impl, "restore_weights"))

    async def adopt_weights(self, impl: Implementation) -> bool:
        """Gives an entry the reference's weights by name. False if it had them already."""
        if adopted := await self.ask(impl, "adopt_weights") is True:
            await self._ask_reference("restart", id(impl))
        return adopted

    async def draw(self, contents: Contents = "own", *, fresh: bool = False) -> bool:
        """New inputs at the same addresses: the case's own, or `fresh` ones that no entry can foresee.

        False if the reference cannot take such contents.
        """
        seed = int.from_bytes(os.urandom(4)) >> 2 if fresh else None
        if spec := await self._ask_reference("generate_inputs", contents, seed):
            self.spec, self._used = spec, False
        return spec is not None

    async def _prepare(self, impl: Implementation, calls: int) -> None:
        if self.spec.stateful:
            self.spec = await self._ask_reference("follow", id(impl), calls, impl.entry is not None)
        elif self._used:
            await self._ask_reference("reset")
        self._used = True

    async def warm(self, impl: Implementation, times: int | None = None) -> Sample:
        times = times or max(self.options.warmup, 1)
        await self._prepare(impl, times)
        return checked_reply(Sample, impl, await self.ask(impl, "warm", self.spec, times, with_inputs=True))

    async def call(self, impl: Implementation, mode: CallMode) -> tuple[Sample, float]:
        """With the microseconds that the whole exchange took by the daemon's clock."""
        await self._prepare(impl, 1)
        started = time.perf_counter()
        reply = await self.ask(impl, "call", self.spec, mode, with_inputs=True, brief=mode == "timed")
        return checked_reply(Sample, impl, reply), (time.perf_counter() - started) * 1e6

    async def independent_outputs(self) -> set[int]:
        """The numbers of the outputs that no value of the current inputs flows into."""
        return set(await self._ask_reference("independent_outputs"))

    async def compare_call(self, sample: Sample, *, with_task: bool = False) -> CallComparison:
        comparison: CallComparison = await self._ask_reference("compare_call", sample.changes, with_task)
        return comparison


def sandbox_for(
    problem: PythonProblem, entry: PythonEntry | None, options: PythonOptions, facts: DeviceFacts, scratch: str
) -> SandboxConfig:
    sources = [problem.reference, *problem.modules.values()]
    own = [entry.source, *entry.modules.values()] if entry else sources
    builds = any("cpp_extension" in source.text for source in (*sources, *own))
    project = digest(str(project_of_file(problem.path)))
    return SandboxConfig(
        scratch=scratch,
        # By text, so that no entry can leave a compiled kernel for another to find.
        cache=str(state_folder("cache", "python", digest("entry" if entry else "", *(s.text for s in own)))),
        readable=(*(each.path for each in (*sources, *own) if Path(each.path).is_file()), *_native_neighbours(own[0])),
        confined=not options.unconfined,
        arch=f"{facts.arch[3:].rstrip('af')[:-1]}.{facts.arch.rstrip('af')[-1]}",
        # By project, since an entry can read all that was built there.
        extensions=str(state_folder("cache", "extensions", project)) if builds and not options.stock_build else None,
    )


def _require_syntax(entry: PythonEntry | None) -> None:
    """Saves starting processes for a text that cannot work."""
    try:
        if entry and not top_level_names(parse(entry.source)) & {entry.name, "*"}:
            raise RejectedError(Cause.RULE, f"it lacks `{entry.name}`. Define it at the top level")
    except InputError as error:
        raise RejectedError(Cause.BUILD, str(error).removesuffix(".")) from None


def checked_reply(kind: type[T], impl: Implementation, reply: object) -> T:
    """A worker runs the entry's code, which can send anything."""
    if not isinstance(reply, kind):
        impl.faulted = True
        raise RejectedError(Cause.RULE, "it interferes with kopt's messages")
    return reply


def _native_neighbours(source: Source) -> tuple[str, ...]:
    """The C++ and CUDA files that a Python file may read or include: those beside it, and one folder down."""
    folder = Path(source.path).parent
    files = itertools.islice(itertools.chain(folder.glob("*.*"), folder.glob("*/*.*")), 20 * _MAX_NEIGHBOURS)
    native = (file for file in files if file.suffix in _NATIVE_SUFFIXES and not file.is_symlink() and file.is_file())
    return tuple(map(str, itertools.islice(native, _MAX_NEIGHBOURS)))
