"""The program as it is and as patched: building, capturing, checking and timing them."""

import asyncio
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.program import OutsideTime, Patch, ProgramCommands
from kopt_daemon.core.source import Kernel, Project
from kopt_daemon.program.build_flags import NvccLog, with_flags
from kopt_daemon.program.outputs import Outputs, difference, read_outputs
from kopt_daemon.program.running import Finished, run_command, shown
from kopt_daemon.program.scratch import ScratchCopy, Stamps
from kopt_daemon.source.declarations.kernels import find_kernels
from kopt_daemon.source.preprocessing.headers import outer_root
from kopt_daemon.source.text.files import read_source
from kopt_daemon.workload.capture.demangle import demangle
from kopt_daemon.workload.capture.recording import NO_KERNEL, Injection, Recording, require_launches
from kopt_daemon.workload.capture.store import CapturedKernel

_RUN_FIX = "Make it run by itself first. It gets no input: to give it some, write `sh -c './app < FILE'`."
_FOR_FUSION = "# for fusion"
"""Ends the command of such a capture, which would else replace the program's own."""
WAIT = "wait for "
_SLOWEST, _SLACK_SECONDS = 4, 30.0
"""A patched command that takes so many times as long as the original's, and this much more, is taken to hang."""


def wait_for(kernel: str) -> str:
    """The name of the GPU's idle time just before a kernel's launches."""
    return f"{WAIT}{kernel}"


class TimedRun(NamedTuple):
    wall_us: float
    kernel_us: Counter[str]
    """By qualified name, over all instances."""
    code: frozenset[int]
    outside: tuple[OutsideTime, ...] = ()
    waits_us: Mapping[str, float] = {}
    """By `wait_for` each kernel's name."""

    def time_of(self, names: Collection[str]) -> float:
        """Those of kernels, of kinds of time outside them, or of waits."""
        others: dict[str, float] = {each.kind: each.total_us for each in self.outside}
        others |= self.waits_us
        return sum(self.kernel_us[name] + others.get(name, 0) for name in names)

    @property
    def gpu_us(self) -> float:
        return float(self.kernel_us.total())


class PatchError(InputError):
    """The patched program does not build, fails, or gives other results."""


class ProgramBuilds:
    """With a build command, all runs in copies under `scratch`. With none, the program runs where it is."""

    def __init__(self, commands: ProgramCommands, scratch: Path, seconds: float, say: Callable[[str], None]) -> None:
        self._commands, self._scratch, self._say = commands, scratch, say
        self._seconds = dict.fromkeys(("build", "run", "check"), seconds)
        """The limit for each command of the original."""
        self.took = dict.fromkeys(self._seconds, 0.0)
        root = outer_root(folder := Path(commands.folder)) or folder
        self.original, self._patched = (ScratchCopy(root, scratch / name) for name in ("before", "edited"))
        self._flags: dict[str, tuple[str, ...]] = {}
        self._outputs: list[Outputs] = []
        self._written, self._project = Patch(), Project()
        self._log: NvccLog | None = None
        self._code: frozenset[int] = frozenset()
        self._patched_ran_last, self._changes_code = False, True

    async def build(self, project: Project) -> list[Kernel]:
        """Returns the kernels in the files that nvcc compiled."""
        if not self._commands.build:
            return []
        self._say(f"Copying {self.original.root}")
        await asyncio.to_thread(self.original.fill, self.original.root)
        self._log = log = await asyncio.to_thread(NvccLog, self._scratch)
        self._project, shared = project, await asyncio.to_thread(self.original.shared_stamps)
        done = await self._run_original("build", log.variables)
        done.require_success("Make it work in a copy of the project, which is where kopt builds.")
        changed = (await asyncio.to_thread(self.original.shared_stamps)).items() - shared.items()
        if outside := log.strayed(self.original) or min(changed, default=[None])[0]:
            raise InputError(
                f"`{shown(self._commands.build)}` builds with {outside}, which is outside kopt's copy of the project, "
                "so a patch that is only being tried could end up in your own program.",
                "Make it build inside the project, by relative paths and with no install step.",
            )
        self._flags = await asyncio.to_thread(log.flags_by_file, self.original, project)
        return await asyncio.to_thread(self._built_kernels, project)

    def _built_kernels(self, project: Project) -> list[Kernel]:
        sources = (each for each in map(read_source, self._flags) if "__global__" in each.text)
        return [kernel for each in sources for kernel in find_kernels(each, self.with_flags(project, each.path))]

    def with_flags(self, project: Project, file: str) -> Project:
        return with_flags(project, self._flags.get(str(Path(file).resolve()), ()))

    async def capture(self) -> Recording:
        with await asyncio.to_thread(Injection) as injection:
            (await self._run_original("run", injection.variables)).require_success(_RUN_FIX)
            return injection.keep(self._commands.run, Path(self._commands.folder))

    async def check_original(self) -> None:
        if self._commands.check:
            done = await self._run_original("check", {})
            done.require_success("That is with no edit, so it can judge none. Make it pass first.")

    async def time_original(self) -> TimedRun:
        """Recording slows a program down, so the capture's own wall time is no baseline."""
        with Injection(NO_KERNEL) as injection:
            (done := await self._run_original("run", injection.variables)).require_success(_RUN_FIX)
            require_launches(injection.journal(), self._commands.run[0], None)
            timed = _timed(done, injection)
        self._code, self._patched_ran_last = timed.code, False
        return timed

    async def end_with_original(self) -> None:
        """What the program writes outside the copy is then the original's work, and not that of a patch on trial."""
        if self._patched_ran_last:
            await self.time_original()

    async def _run_original(self, name: str, variables: dict[str, str]) -> Finished:
        command, folder = getattr(self._commands, name), self._commands.folder
        self._say(f"Running `{shown(command)}`")
        if not self._commands.build:
            done = await run_command(command, Path(folder), self._seconds[name], variables)
        elif name == "run" and len(self._outputs) < 2:
            done, outputs = await self._with_outputs(self.original, self._seconds[name], variables)
            self._outputs.append(outputs)
        else:
            done = await self.original.run(command, folder, self._seconds[name], variables)
        self.took[name] = done.seconds
        return done

    async def _with_outputs(
        self, copy: ScratchCopy, seconds: float, variables: dict[str, str]
    ) -> tuple[Finished, Outputs]:
        stamps = await asyncio.to_thread(copy.stamps)
        done = await copy.run(self._commands.run, self._commands.folder, seconds, variables)
        written = await asyncio.to_thread(copy.changed_since, stamps)
        return done, await asyncio.to_thread(read_outputs, done.output, copy.top, written)

    async def _build_patched(self, patch: Patch) -> Stamps:
        """Returns the copy's files as they were before the build."""
        copy, commands = self._patched, self._commands
        if not copy.top.exists():
            await asyncio.to_thread(copy.fill, self.original.top)
        texts = {each.path: each.before for each in self._written.changes}
        await asyncio.to_thread(copy.write, texts | {each.path: each.after for each in patch.changes})
        self._written, stamps = patch, await asyncio.to_thread(copy.stamps)
        self._say("Building the patched program")
        assert self._log
        self._log.clear()
        _require(await copy.run(commands.build, commands.folder, self._limit("build"), self._log.variables))
        compiled = await asyncio.to_thread(self._log.flags_by_file, copy, self._project)
        edited = {str(Path(each.path).resolve()) for each in patch.changes}
        if missed := edited & self._flags.keys() - compiled.keys():
            raise PatchError(f"`{shown(commands.build)}` did not compile {min(missed)} again, so it was not tried.")
        return stamps

    async def capture_patched(self, patch: Patch, steps: Mapping[str, Sequence[str]]) -> dict[str, int]:
        """Captures the empty kernels that a patch adds, each with the time of its `steps`. Returns their launches."""
        await self._build_patched(patch)
        commands, self._patched_ran_last = self._commands, True
        with await asyncio.to_thread(Injection, list(steps)) as injection:
            _require(await self._patched.run(commands.run, commands.folder, self._limit("run"), injection.variables))
            journal = injection.journal()
            launches, times = Counter[str](), Counter[str]()
            for kernel in journal.kernels:
                launches[demangle(kernel.symbol).name] += kernel.launches
                times[demangle(kernel.symbol).name] += kernel.nanoseconds
            kernels = (
                _taking(each, sum(times[step] / (launches[step] or 1) for step in steps[name]))
                for each in journal.kernels
                if (name := demangle(each.symbol).name) in steps
            )
            if own := tuple(kernels):
                amended = journal.model_copy(update={"kernels": own})
                injection.keep((*commands.run, _FOR_FUSION), Path(commands.folder), journal=amended)
        return {name: launches[name] for name in steps}

    async def try_patch(self, patch: Patch, changes_code: bool = True) -> None:
        """Builds and checks the program with just this patch, maybe of host code alone. Raises `PatchError`."""
        self._changes_code = changes_code
        copy, commands, stamps = self._patched, self._commands, await self._build_patched(patch)
        self._say("Checking the patched program")
        self._patched_ran_last = True
        if commands.check:
            _require(await copy.run(commands.check, commands.folder, self._limit("check")))
        stale = await asyncio.to_thread(self._stale_check, stamps)
        if stale or not commands.check:
            with Injection(NO_KERNEL) as injection:  # The original ran so too.
                done, outputs = await self._with_outputs(copy, self._limit("run"), injection.variables)
            _require(done)
            if found := difference(self._outputs[0], self._outputs[1], outputs):
                fix = f"let the build make {stale} too" if stale else "give a command that checks the results"
                raise PatchError(f"With it, {found}. If that is harmless, {fix}.")

    def _stale_check(self, stamps: Stamps) -> str | None:
        """A compiled program in the check that the patched build left as it was, and that may hold the old code."""
        copy, changed = self._patched, self._patched.changed_since(stamps)
        for word in re.findall(r"[^\s;&|()<>'\"]+", " ".join(self._commands.check)):
            path = Path(self._commands.folder, word)
            if copy.holds(str(path)) and (own := copy.copy_of(path.resolve())).is_file():
                with own.open("rb") as file:
                    if file.read(4) == b"\x7fELF" and str(own.relative_to(copy.top)) not in changed:
                        return str(word)
        return None

    async def time_patched(self) -> TimedRun:
        self._patched_ran_last = True
        with Injection(NO_KERNEL) as injection:
            commands = self._commands
            _require(
                done := await self._patched.run(commands.run, commands.folder, self._limit("run"), injection.variables)
            )
            timed = _timed(done, injection)
        if not timed.gpu_us:
            raise PatchError("With it, the program launches no kernel.")
        if self._changes_code and timed.code and timed.code == self._code:
            raise PatchError(
                "With it, the program still runs the old kernels, so it loads them from outside kopt's copy. "
                "Make it load what the build makes, as with `-- env PYTHONPATH=. python …` for an installed package."
            )
        return timed

    def _limit(self, name: str) -> float:
        return _SLOWEST * self.took[name] + _SLACK_SECONDS


def _timed(done: Finished, injection: Injection) -> TimedRun:
    times: Counter[str] = Counter()
    for kernel in (journal := injection.journal()).kernels:
        times.update({demangle(kernel.symbol).name: kernel.nanoseconds / 1000})
    waits: Counter[str] = Counter()
    for symbol, nanoseconds in journal.waits.items():
        waits.update({wait_for(demangle(symbol).name): nanoseconds / 1000})
    return TimedRun(done.seconds * 1e6, times, journal.code, journal.outside, waits)


def _taking(kernel: CapturedKernel, nanoseconds: float) -> CapturedKernel:
    """With this mean duration, which its distinct launches share by their threads."""
    sizes = [math.prod((*each.geometry.grid, *each.geometry.block)) for each in kernel.recorded]
    mean = sum(size * each.count for size, each in zip(sizes, kernel.recorded, strict=True)) / (kernel.launches or 1)
    launches = [
        each.model_copy(update={"nanoseconds": int(nanoseconds * each.count * size / (mean or size))})
        for size, each in zip(sizes, kernel.recorded, strict=True)
    ]
    launches.sort(key=lambda each: -each.nanoseconds)
    times = {"nanoseconds": int(nanoseconds * kernel.launches), "others": tuple(launches[1:])}
    return kernel.model_copy(update={"launch": next(iter(launches), None), **times})


def _require(done: Finished) -> None:
    if done.failure:
        raise PatchError(f"With it, {done.failure}. {done.last_lines}")
