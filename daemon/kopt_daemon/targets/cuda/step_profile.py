"""Times an operator's steps, and picks out the kernel among them that is worth a profile."""

from typing import NamedTuple

from kopt_daemon.core.build import Build, CompiledKernel
from kopt_daemon.core.finding import Diagnosis
from kopt_daemon.core.launch import KernelStep, Launch, MemoryStep, Steps
from kopt_daemon.core.outcome import Timing
from kopt_daemon.core.wording import counted, format_latency
from kopt_daemon.devices.buffer_contents import Contents
from kopt_daemon.source.declarations.kernels import find_kernels
from kopt_daemon.targets.cuda.runner.messages import Case
from kopt_daemon.targets.cuda.shape_search import ShapeSearch
from kopt_daemon.targets.cuda.timing import Timer
from kopt_daemon.workload.binding import steps_of

_MOST_TIMED = 24


def step_name(build: Build, step: KernelStep | MemoryStep) -> str:
    """As the host code calls it."""
    if isinstance(step, MemoryStep):
        return "cudaMemsetAsync" if isinstance(step.source, int) else "cudaMemcpyAsync"
    name = step.instance.partition("<")[0]
    return name.partition("::")[0] if build.operator and step.instance in build.operator.library else name


async def resident_case(search: ShapeSearch, launch: Launch) -> Case:
    """Runs the build once. An operator's buffers start with their pages, as in a replay, so its steps are alike."""
    if not search.build.operator:
        return await search.timed_case(launch)
    case = await search.supplied(Case(launch=launch, contents=Contents.POSITIVE, seed=1, timed=True, guard="start"))
    case = _with_steps(case.changed(as_captured=launch.has_captured), steps_of(search.build, case.launch))
    await search.observe(case)
    return case


def _with_steps(case: Case, steps: Steps, count: int | None = None) -> Case:
    geometry = steps.model_copy(update={"steps": steps.steps[:count]})
    return case.changed(launch=case.launch.model_copy(update={"geometry": geometry}))


class ProfiledStep(NamedTuple):
    replayed: Case
    """It ends with that step."""
    prepared: CompiledKernel
    launch: Launch
    timing: Timing
    """These three are as if the step were a kernel's only launch."""


class StepTimes:
    """A step's time is what it adds to the steps before it."""

    def __init__(self, prepared: CompiledKernel, case: Case, totals: list[Timing]) -> None:
        assert isinstance(case.launch.geometry, Steps)
        self._prepared, self._case, self._steps, self._totals = prepared, case, case.launch.geometry, totals
        ends = [each.median_us for each in totals]
        self._times = [max(end - start, 0) for start, end in zip([0.0, *ends], ends, strict=False)]

    @classmethod
    async def measured(cls, prepared: CompiledKernel, case: Case, timer: Timer) -> "StepTimes":
        steps = case.launch.geometry
        assert isinstance(steps, Steps)
        counts = range(1, min(len(steps.steps), _MOST_TIMED) + 1)
        return cls(prepared, case, [await timer.original(_with_steps(case, steps, each)) for each in counts])

    def slowest(self) -> ProfiledStep | None:
        """Of the operator's own kernels. A library's are not the user's to change."""
        build, prepared, launch = self._prepared.builds[0], self._prepared, self._case.launch
        assert build.operator
        timed = enumerate(self._steps.steps[:_MOST_TIMED])
        own = {
            at: each for at, each in timed if isinstance(each, KernelStep) and each.instance in build.operator.binaries
        }
        if not own:
            return None
        step = own[index := max(own, key=self._times.__getitem__)]
        binary = build.operator.binaries[step.instance].model_copy(update={"image": build.binary.image})
        kernels = find_kernels(prepared.source, prepared.project)
        kernel = next((each for each in kernels if each.qualified_name == step_name(build, step)), prepared.kernel)
        passed = {
            "geometry": step.geometry,
            "arguments": step.arguments,
            "buffers": launch.buffers + self._steps.workspace,
        }
        return ProfiledStep(
            _with_steps(self._case, self._steps, index + 1),
            prepared.model_copy(update={"kernel": kernel, "builds": (build.model_copy(update={"binary": binary}),)}),
            launch.model_copy(update=passed),
            self._totals[index].model_copy(update={"median_us": self._times[index] or self._totals[index].median_us}),
        )

    def described(self, diagnosis: Diagnosis | None, kernel: str = "") -> Diagnosis:
        """`diagnosis` is that of the slowest `kernel`."""
        build, steps = self._prepared.builds[0], self._steps.steps
        parts = (
            f"`{step_name(build, step)}` {format_latency(time)}" for step, time in zip(steps, self._times, strict=False)
        )
        summary = f"{counted(len(steps), 'step')}: {', '.join(parts)}{', and more' * (len(steps) > _MOST_TIMED)}."
        if diagnosis is None:
            return Diagnosis(shape=self._case.launch.shape, bound=None, label="library calls", summary=summary)
        about = {"summary": f"{summary} The rest is about `{kernel}`. {diagnosis.summary}"}
        return diagnosis.model_copy(update=about) if len(steps) > 1 else diagnosis
