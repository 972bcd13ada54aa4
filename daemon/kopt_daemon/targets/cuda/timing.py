"""Times kernels on the runner's resident case, and checks a candidate's outputs after each batch of launches."""

from collections.abc import Awaitable, Callable
from functools import partial

from kopt_daemon.core.launch import Launch, LaunchConfig
from kopt_daemon.core.outcome import ShapeComparison, Timing
from kopt_daemon.core.shape import format_shape
from kopt_daemon.core.wording import format_latency
from kopt_daemon.devices.backend import KernelFaultError
from kopt_daemon.gate.sampling import (
    MIN_ROUNDS,
    Estimate,
    Series,
    collect,
    comparison_of,
    more_rounds,
    speedup,
    timing_of,
)
from kopt_daemon.targets.cuda.runner.client import RunnerClient
from kopt_daemon.targets.cuda.runner.messages import Comparison
from kopt_daemon.targets.cuda.runner.server import RunnerServer
from kopt_daemon.targets.cuda.shape_search import ORIGINAL_SECONDS
from kopt_daemon.targets.cuda.verification import Verified, Verifier, kernel_fault

_SCREENING_US = 1000.0
_WHILE_TIMED = "while being timed, "


class Timer:
    def __init__(self, runner: RunnerClient, launch_floor_us: float) -> None:
        self._runner, self._floor = runner, launch_floor_us

    async def _sample(
        self,
        launch: Launch,
        geometries: dict[str, LaunchConfig],
        rule: Callable[[Series], int],
        deadline: float,
        check_outputs: Callable[[Comparison], Awaitable[object]] | None = None,
    ) -> tuple[Series, list[Timing]]:
        notes: dict[str, None] = {}

        async def take(rounds: int) -> Series:
            if check_outputs:
                self._runner.foresee([(RunnerServer.sample, (geometries, rounds)), (RunnerServer.compare, ())])
            seconds = deadline * min(rounds, MIN_ROUNDS)
            samples = await self._runner.call(seconds, RunnerServer.sample, geometries, rounds)
            notes.update(dict.fromkeys(samples.notes))
            if check_outputs:
                await check_outputs(await self._runner.call(ORIGINAL_SECONDS, RunnerServer.compare))
            return samples.microseconds

        series = await collect(len(geometries), take, rule)
        return series, [self._with_notes(timing_of(launch.shape, taken), tuple(notes)) for taken in series]

    def _with_notes(self, timing: Timing, notes: tuple[str, ...]) -> Timing:
        if timing.median_us < 1.5 * self._floor:
            notes += (f"this is at the launch floor: an empty kernel takes {format_latency(self._floor)}",)
        return timing.model_copy(update={"notes": notes})

    async def original(self, launch: Launch) -> Timing:
        """Times the original on the resident case."""
        _, (timing,) = await self._sample(launch, {"original": launch.geometry}, more_rounds, ORIGINAL_SECONDS)
        return timing

    async def _candidate(
        self, verifier: Verifier, verified: Verified, others: dict[str, LaunchConfig], rule: Callable[[Series], int]
    ) -> tuple[Series, list[Timing]]:
        case, geometries = verified.case, others | {"candidate": verified.geometry}
        check_outputs = partial(verifier.settle, case, when=_WHILE_TIMED)
        try:
            return await self._sample(case.launch, geometries, rule, verified.deadline, check_outputs)
        except KernelFaultError as fault:
            raise kernel_fault(case, fault, _WHILE_TIMED) from fault

    async def compare(self, verifier: Verifier, verified: Verified, epsilon: float) -> ShapeComparison:
        launch = verified.case.launch
        series, (original, candidate) = await self._candidate(
            verifier, verified, {"original": launch.geometry}, lambda series: more_rounds(series, epsilon)
        )
        return comparison_of(original, candidate, speedup(*series)).model_copy(update={"buffer_bytes": launch.size})

    async def screen(self, verifier: Verifier, verified: Verified) -> ShapeComparison:
        """A few samples of the candidate, against the original's time from the start of the search."""
        launch, known = verified.case.launch, verifier.baseline.screened
        key = format_shape(launch.shape)
        if key not in known:
            known[key] = await self.original(launch)
        original = known[key]

        def rule(series: Series) -> int:
            taken = series[0]
            promising = len(taken) == 1 and taken[0] < 1.1 * original.median_us
            return 1 if not taken else (6 if taken[0] < _SCREENING_US else 2) if promising else 0

        _, (candidate,) = await self._candidate(verifier, verified, {}, rule)
        low, high = (original.interval_us[end] / candidate.interval_us[1 - end] for end in (0, 1))
        return comparison_of(original, candidate, Estimate(original.median_us / candidate.median_us, low, high))
