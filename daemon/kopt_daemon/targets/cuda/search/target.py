"""A CUDA kernel as the target of a search: how a run on one starts and resumes, and what a model is told of it.

Its traits choose the methods, and find its lessons again.
"""

import asyncio
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from kopt_daemon.core.build import Build, CompiledKernel
from kopt_daemon.core.errors import InputError, KoptError
from kopt_daemon.core.events import Progress
from kopt_daemon.core.finding import Diagnosis, Finding
from kopt_daemon.core.launch import Steps
from kopt_daemon.core.lexicon import without_comments
from kopt_daemon.core.outcome import GateOptions, Timing
from kopt_daemon.core.plan import Tunable
from kopt_daemon.core.records import RunRecord
from kopt_daemon.core.run import Run, RunOptions, Sweep, Version
from kopt_daemon.core.shape import Shape, WeightedShape, format_shape
from kopt_daemon.core.source import Kernel, Source
from kopt_daemon.devices.concurrency import Memo
from kopt_daemon.devices.executor import Executor
from kopt_daemon.diagnosis.text import describe
from kopt_daemon.llm.prompts import Proposal, parse_reply, render
from kopt_daemon.search.agent.target import Analysis, CodeView, Inspections
from kopt_daemon.search.agent.tools import AssemblyTool, ProbeTool, TimeTool
from kopt_daemon.search.driver import OpenTarget, SearchDriver
from kopt_daemon.search.journal import Journal
from kopt_daemon.search.lessons import RunLessons, catalogue, origin_of
from kopt_daemon.search.recipes.fitting import RecipeBook
from kopt_daemon.search.strategies.recipes import try_recipes
from kopt_daemon.search.strategies.sweep import require_sweepable, run_sweep
from kopt_daemon.search.strategies.tuner import TimedSearch, remove_findings
from kopt_daemon.search.trials import Origin
from kopt_daemon.search.tuner.constants import current_value, device_code, set_at, value_places
from kopt_daemon.search.tuner.space import Space
from kopt_daemon.source.declarations.kernels import counterpart, select_kernels
from kopt_daemon.source.edits.file_access import file_violation
from kopt_daemon.source.edits.rewrite import merge_proposal, without_dead_code
from kopt_daemon.source.launches.recording import CALLS
from kopt_daemon.source.slices.slicing import kernel_key, slice_program
from kopt_daemon.source.text.tokens import tokens
from kopt_daemon.targets.card import first_build
from kopt_daemon.targets.cuda.operators import may_replace_launch
from kopt_daemon.targets.cuda.search import inspections
from kopt_daemon.targets.cuda.search.code_view import code_view
from kopt_daemon.targets.cuda.search.trials import KernelTrials
from kopt_daemon.workload.binding import bind, geometry_of
from kopt_daemon.workload.shapes import typical_launch

METHODS = catalogue(Path(__file__).with_name("methods.toml"))
_TUNER_SECONDS = 45.0
_POLISH_SECONDS = 8.0
_PROFILE_SECONDS = 10.0
"""A profile may take this long under any budget."""


async def optimize(
    original: CompiledKernel, shapes: tuple[WeightedShape, ...], driver: SearchDriver, options: RunOptions | None = None
) -> Run:
    """Searches for a faster version of a kernel. Empty `shapes` leaves the choice to the executor."""
    options, source, kernel, build = options or RunOptions(), original.source, original.kernel, first_build(original)
    if driver.provider or options.by_client:
        driver.executor.facts.require_confinement()
    sweep = options.sweep and await asyncio.to_thread(_whole_sweep, original, options.sweep)
    shapes = shapes or await driver.executor.choose_shapes(original)
    for timed in shapes:
        bind(build, timed.shape)
    if driver.provider and not (driver.executor.facts.is_gpu or driver.settings.llm.folder):
        # No reply is paid for if the CPU device cannot run the kernel. Those in a folder may be meant for a GPU.
        await driver.executor.judge(original, original, GateOptions(shapes=shapes, screening=True))
    target = partial(KernelSearchTarget, original, driver.executor)
    fields = {"file": source.path, "kernel": kernel.name, "line": kernel.line, "sweep": sweep}
    return await driver.start(target, source, build.fingerprint, shapes, options, **fields)


async def reopen(record: RunRecord, driver: SearchDriver) -> tuple[OpenTarget, RunRecord]:
    """A run continues from the stored original, whatever its file holds now."""
    run, executor, project = record.run, driver.executor, driver.settings.project
    if driver.provider:
        executor.facts.require_confinement()
    source = record.versions[0].source(run.file)
    original = await executor.prepare(source, select_kernels(source, run.kernel, run.line, project)[0], project)
    build = first_build(original)
    if executor.facts.is_gpu and await asyncio.to_thread(_cpu_chose_the_shapes, record, build):
        record = record.model_copy(update={"shapes": await executor.choose_shapes(original)})
    return partial(KernelSearchTarget, original, executor), record


class KernelSearchTarget:
    language = "cuda"
    methods = METHODS

    def __init__(self, original: CompiledKernel, executor: Executor, journal: Journal) -> None:
        self._original, self._executor, self._journal = original, executor, journal
        self.trials = KernelTrials(original, executor, journal)
        self.sweep = partial(run_sweep, self.trials, journal.run.sweep) if journal.run.sweep else None
        self.is_timed = executor.facts.is_gpu
        self.inspections: Inspections = {
            TimeTool: partial(inspections.time_at_shapes, self.trials),
            AssemblyTool: partial(inspections.show_assembly, self.trials),
            ProbeTool: partial(inspections.run_probe, self.trials),
        }
        self.recipes = RecipeBook(original, self.trials.shapes[0], self.is_timed)
        self._traits: tuple[str, ...] = ()
        self._original_timings: Memo[tuple[Timing, ...]] = Memo(1)

    async def identify(self) -> tuple[str, tuple[str, ...]]:
        self._traits = find_traits(await asyncio.to_thread(device_code, self._original))
        return kernel_key(self._original.source, self._original.kernel), self._traits

    async def retry_winner(self, lessons: RunLessons) -> Version | None:
        winner = lessons.known_winner()
        return await self.trials.screen(winner[1], origin_of(winner[0])) if winner else None

    async def tune(self, lessons: RunLessons, seconds: float) -> list[Version]:
        journal, original = self._journal, self._original
        if original.builds[0].plan.sequence:
            return []  # Its text is no working kernel.
        space = await self._space(original)
        if fixed := original.builds[0].plan.fixed_geometry:
            await journal.note(f"The tuner left the launch alone: {fixed}")
        if self.is_timed:
            seconds = await try_recipes(self.recipes, self.trials, seconds)
        if space.knobs:
            journal.report(Progress(message=f"Tuning {', '.join(knob.name for knob in space.knobs)}"))
        if self._executor.facts.is_gpu:
            seconds = min(seconds, _TUNER_SECONDS)
            search = TimedSearch(self.trials, space, journal.versions[0], Origin("tuner", ""), seconds)
            return await search.run(lessons.tuner_hints())
        if journal.run.offer is None:
            await remove_findings(self.trials, space, await self._executor.predict(original))
        return []

    async def polish(self, base: Version, tunables: Sequence[Tunable], origin: Origin, seconds: float) -> list[Version]:
        if not self.is_timed or (built := await self._built(base)) is None or built.builds[0].operator:
            return [base]
        space = await self._space(built, tunables)
        return await TimedSearch(self.trials, space, base, origin, min(seconds, _POLISH_SECONDS)).run()

    async def _space(self, built: CompiledKernel, proposed: Sequence[Tunable] = ()) -> Space:
        declared = (*self._original.builds[0].plan.tunables, *proposed)
        return await asyncio.to_thread(Space, built, self.trials.shapes[0], self.trials.build_for_layout, declared)

    async def _built(self, version: Version) -> CompiledKernel | None:
        built = await self.trials.build(self.trials.source_of(version))
        return built if isinstance(built, CompiledKernel) else None

    async def diagnose(self, number: int, profile: bool = True) -> Version:
        """Takes the stored diagnosis of the same text, where there is one."""
        journal, device, version = self._journal, self._executor.facts, self._journal.versions[number]
        if version.diagnosis or not device.is_gpu or not version.fingerprint:
            return version
        if not number and self._original.builds[0].plan.sequence:
            return version
        stored = await journal.store.find_diagnosis(version.fingerprint, device, self.trials.shapes[0])
        diagnosis = stored[0] if stored and stored[1] == version.text else None
        if diagnosis is None and profile and (diagnosis := await self._profile(version)) and diagnosis.complete:
            await journal.store.save_diagnosis(version.fingerprint, self._executor.facts, diagnosis, version.text)
        await journal.set_diagnosis(number, diagnosis)
        return journal.versions[number]

    async def _profile(self, version: Version) -> Diagnosis | None:
        if (built := await self._built(version)) is None:
            return None
        (timing,) = await self._executor.bench(built, [self.trials.shapes[0]])
        self._journal.report(Progress(message=f"Profiling v{version.number}"))
        # The card is held meanwhile, so a slow profile would leave the search no time for a single trial.
        seconds, early = self._journal.settings.budget.seconds, list[Diagnosis]()
        try:
            async with asyncio.timeout(seconds and max(seconds / 4, _PROFILE_SECONDS)):
                return await self._executor.profile(built, timing, early.append)
        except TimeoutError:
            await self._journal.note("Nsight Compute was stopped, since it took over a quarter of the time budget.")
            return next(iter(early), None)
        except KoptError as error:
            await self._journal.note(f"The model saw predicted findings only: {error}")
            return None

    def task_values(self) -> dict[str, object]:
        builds = self._original.builds
        instances = list(dict.fromkeys(each.instance for each in builds))
        return {
            "kernel": self._original.kernel.name,
            "instances": instances,
            "plan": builds[0].plan,
            "may_replace_launch": may_replace_launch(self._original),
            "runtime_calls": CALLS,
            "fitting_recipes": self.recipes.fitting,
            "likely_recipes": self.recipes.likely(self._traits),
            "device": self._executor.facts,
        }

    async def view(self, source: Source) -> CodeView:
        return await asyncio.to_thread(code_view, self._original, source)

    async def analyze(self, version: Version) -> Analysis | None:
        if (built := await self._built(version)) is None:
            return None
        diagnosis = version.diagnosis
        findings = diagnosis.findings if diagnosis else await self._executor.predict(built)
        text = render(
            "cuda_analysis",
            launches=await self._launches(built, version),
            resources=built.builds[0].binary.resources,
            diagnosis=describe(diagnosis) if diagnosis else None,
            findings=findings,
            lines=_cited_lines(version, findings),
            timed=self.is_timed,
        )
        return Analysis(text.strip(), find_traits(await asyncio.to_thread(device_code, built)), built.arch, findings)

    async def _launches(self, built: CompiledKernel, version: Version) -> list[str]:
        """At each timed shape, with its latency on a GPU."""
        shapes = [timed.shape for timed in self._journal.shapes]
        timings = [each.candidate for each in version.outcome.shapes] if version.outcome else []
        if self.is_timed and not version.number:
            timings = list(await self._original_timings.get(None, partial(self._executor.bench, built, shapes)))
        latencies = {format_shape(each.shape): f", {each.median_us:.1f} µs" for each in timings}
        launches = ((format_shape(shape), _described(built.builds[0], shape)) for shape in shapes)
        return [f"At {shape}: launched {geometry}{latencies.get(shape, '')}" for shape, geometry in launches]

    def parse(self, reply: str) -> Proposal | str:
        return parse_reply(reply)

    async def edited(self, base: Version, replaced: Source, code: str) -> Source:
        return await asyncio.to_thread(_edited, self._original, self.trials.source_of(base), replaced, code)

    async def setter_for(self, version: Version, names: Collection[str]) -> Callable[[dict[str, str]], Source]:
        built = await inspections.compiled(self.trials, version)
        places = await asyncio.to_thread(value_places, built.source, built.kernel, names)
        if missing := [name for name in names if name not in places.values()]:
            raise InputError(f"`{missing[0]}` is not a constant of that version, with one plain integer as its value.")
        return partial(set_at, built.source, places)

    def nothing_found(self, trials: str) -> str:
        if self._executor.facts.is_gpu:
            return f"Nothing faster found in {trials}."
        if self.sweep:
            return f"Checked in {trials}, but not timed, which takes a GPU."
        return f"Nothing to offer after {trials}: with no GPU, the tuner offers only a rewrite that cures a finding."


def _described(build: Build, shape: Shape) -> str:
    geometry = geometry_of(build, shape)
    if not (build.operator and isinstance(geometry, Steps)):
        return str(geometry)
    registers = {
        name: binary.resources.registers for name, binary in (build.operator.binaries | build.operator.library).items()
    }
    return ", ".join(
        f"{each.instance}{each.geometry} ({registers[each.instance]} registers)" for each in geometry.launches
    )


def _whole_sweep(original: CompiledKernel, asked: Sweep) -> Sweep:
    """The kernel's `tune` annotations with the request's own values, or an `InputError` before anything has run."""
    kernel = original.kernel
    space = {tunable.name: tunable.values for tunable in original.builds[0].plan.tunables} | asked.space
    if not space:
        raise InputError(
            f"`{kernel.name}` declares nothing to sweep. Put `// kopt: tune TILE in 16, 32` above it, or pass "
            "--set TILE=16,32. `kopt optimize` finds knobs by itself."
        )
    for name in space:
        if current_value(original.source, kernel, name) is None:
            raise InputError(
                f"kopt found no place where `{name}` gets its value. In the kernel's own file, make it a macro, a "
                f"constant or a template argument whose value is one number or word, as in `#define {name} 32`."
            )
    sweep = Sweep(space=space, where=asked.where)
    require_sweepable(sweep)
    return sweep


def _cpu_chose_the_shapes(record: RunRecord, build: Build) -> bool:
    """The CPU device goes by size alone, and knows neither a GPU's memory nor its speed."""
    if record.run.device.is_gpu or build.plan.shapes:
        return False
    launch = typical_launch(build, record.run.device)
    return all(launch and timed.shape == launch.shape for timed in record.shapes)


_INDEX = r"\[(?:[^\[\]]|\[[^\[\]]*\])*\]"
_PATTERNS = {
    "two-dimensional": r"(?:threadIdx|blockIdx)\.y",
    "one-dimensional": r"\A(?![\s\S]*(?:threadIdx|blockIdx)\.y)",
    "loop": r"\b(?:for|while)\s*\(",
    "no-loop": r"\A(?![\s\S]*\b(?:for|while)\s*\()",
    "nested-loops": r"\bfor\s*\([^)]*\)[^}]*?\bfor\s*\(",
    "grid-stride": r"\bgridDim\b",
    "shared-memory": r"__shared__",
    "atomics": r"\batomic[A-Z]",
    "shuffles": r"__shfl",
    "half-precision": r"\b(?:__)?half2?\b|bfloat16",
    "double-precision": r"\bdouble\b",
    "vector-types": r"\b(?:float|u?int|half)[24]\b",
    "reduction": r"\bfor\s*\([\s\S]*?(?:[;{)]\s*\w+(?:\[[^\]]*\])?\s*\+=|\bf?(?:max|min)f?\s*\()",
    "dot-products": rf"\+=[^;]*\w{_INDEX}\)?\s*\*[^;]*\w{_INDEX}",
    "gather": r"\w\[[^\]]*\w\[",
    "integer-division": r"\[[^\]]*[/%]\s*[a-z]",
    "transcendentals": r"\b(?:__)?(?:exp|log|tanh|sin|cos|pow|erf)f?\s*\(",
    "tensor-cores": r"\bwmma\b|\bmma\.|\bwgmma\b",
}
TRAITS = frozenset(_PATTERNS)
_LOOP_STEP = re.compile(r"(\bfor\s*\([^;]*;[^;]*;[^;)+]*)\+=")
"""It would pass for a sum."""


def find_traits(code: str) -> tuple[str, ...]:
    bare = _LOOP_STEP.sub(r"\1", without_comments(code))
    return tuple(trait for trait, pattern in _PATTERNS.items() if re.search(pattern, bare))


def _edited(original: CompiledKernel, base: Source, replaced: Source, code: str) -> Source:
    def kernel_in(source: Source) -> Kernel:
        if violation := file_violation(original.source, source, original.project):
            raise InputError(violation)
        if (kernel := counterpart(original.kernel, source)) is None:
            raise InputError(
                f"The file would no longer define {original.kernel.name}. Check its name and its brackets."
            )
        return kernel

    def used(source: Source) -> Counter[str]:
        """The code that the kernel and its new launch use, in any order."""
        launches = " ".join(re.findall(r"<<<(.*?)>>>", code, re.DOTALL))
        program = slice_program(source, kernel_in(source), original.project, (), launches)
        return Counter(tokens(re.sub(r"(?m)^#line .*", "", program.text)))

    if replaced != base:
        kernel_in(replaced)
        replaced = without_dead_code(base, kernel_in(base), replaced)
    merged = merge_proposal(replaced, kernel_in(replaced), code) if code else replaced
    kernel_in(merged)
    if base != original.source and replaced == base and "<<<" in code:
        # Code that stands alone goes into the original, so that nothing of an earlier version is left behind.
        with suppress(InputError):
            if used(fresh := merge_proposal(original.source, original.kernel, code)) == used(merged):
                return fresh
    return merged


def _cited_lines(version: Version, findings: tuple[Finding, ...]) -> dict[int, str]:
    lines = version.text.split("\n")
    cited = {finding.line for finding in findings} | set(version.diagnosis.line_shares if version.diagnosis else ())
    return {number: lines[number - 1].strip() for number in sorted(cited) if 0 < number <= len(lines)}
