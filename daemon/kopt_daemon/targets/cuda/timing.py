"""Times kernels on the runner's resident case, and checks a candidate's outputs after each batch of launches."""

import statistics
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from kopt_daemon.core.base import digest
from kopt_daemon.core.build import Build
from kopt_daemon.core.cache import keep_text, mark_used
from kopt_daemon.core.home import state_folder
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
from kopt_daemon.targets.cuda.runner.messages import Case, Comparison
from kopt_daemon.targets.cuda.runner.server import RunnerServer
from kopt_daemon.targets.cuda.shape_search import ORIGINAL_SECONDS
from kopt_daemon.targets.cuda.verification import Verified, Verifier, kernel_fault

_SCREENING_US = 1000.0
_WHILE_TIMED = "while being timed, "
_WARM = "timed with a warm L2 cache, as in the program"
_NOT_AS_CAPTURED = "timed on generated inputs, since the original faults or varies on the captured ones"
_CACHE_BOUND_US = 1000.0
"""Filling L2 takes too small a part of a longer launch to matter."""
_EMPTY_KERNEL_US = 1.0
"""As CUPTI times it. The rest of the launch floor is the events' own time, which a captured duration lacks."""
_PROBES, _LEAST_WARM_GAIN = 9, 1.03
_LONG_CODE, _LONG_CODE_ERROR = 4000, 0.06


def least_difference(original: Build, candidate: Build) -> float:
    """The share by which times must differ, whatever the user's epsilon. A kernel of 6,000 PTX statements has been
    up to 5% faster or slower than itself, in every round of a measurement."""
    return _LONG_CODE_ERROR * any(each.binary.ptx.count(";") > _LONG_CODE for each in (original, candidate))


def is_nearer_warm(in_program: float, cold: float, warm: float) -> bool:
    return cold > _LEAST_WARM_GAIN * warm and in_program < (cold + warm) / 2


class Timer:
    def __init__(self, runner: RunnerClient, launch_floor_us: float) -> None:
        self._runner, self._floor = runner, launch_floor_us

    async def _is_warm(self, launch: Launch) -> bool:
        """Whether the original's time in the program is nearer to its time with a warm L2 than with a cold one.

        The first answer is kept, since it must not change once the kernel has been edited.
        """
        if not 0 < launch.captured_us < _CACHE_BOUND_US:
            return False
        key = digest(self._runner.info.facts.name, format_shape(launch.shape), repr(launch.captured_us))
        kept = state_folder("cache") / f"l2-{key}.txt"
        with suppress(OSError):
            mark_used(kept)
            return kept.read_text() == "warm"
        medians, original = [], {"original": launch.geometry}
        for warm in (False, True):
            samples = await self._runner.call(ORIGINAL_SECONDS, RunnerServer.sample, original, _PROBES, warm)
            medians.append(statistics.median(samples.microseconds[0]))
        is_warm = is_nearer_warm(launch.captured_us + max(self._floor - _EMPTY_KERNEL_US, 0), *medians)
        keep_text(kept, "warm" if is_warm else "cold")
        return is_warm

    async def _sample(
        self,
        case: Case,
        geometries: dict[str, LaunchConfig],
        rule: Callable[[Series], int],
        deadline: float,
        check_outputs: Callable[[Comparison], Awaitable[object]] | None = None,
    ) -> tuple[Series, list[Timing]]:
        launch, warm = case.launch, await self._is_warm(case.launch)
        notes = dict.fromkeys([_WARM] * warm + [_NOT_AS_CAPTURED] * (launch.has_captured and not case.as_captured))

        async def take(rounds: int) -> Series:
            if check_outputs:
                self._runner.foresee([(RunnerServer.sample, (geometries, rounds, warm)), (RunnerServer.compare, ())])
            seconds = deadline * min(rounds, MIN_ROUNDS)
            samples = await self._runner.call(seconds, RunnerServer.sample, geometries, rounds, warm)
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

    async def original(self, case: Case) -> Timing:
        """Times the original on this case, which is resident."""
        _, (timing,) = await self._sample(case, {"original": case.launch.geometry}, more_rounds, ORIGINAL_SECONDS)
        return timing

    async def _candidate(
        self, verifier: Verifier, verified: Verified, others: dict[str, LaunchConfig], rule: Callable[[Series], int]
    ) -> tuple[Series, list[Timing]]:
        case, geometries = verified.case, others | {"candidate": verified.geometry}
        check_outputs = partial(verifier.settle, case, when=_WHILE_TIMED)
        try:
            return await self._sample(case, geometries, rule, verified.deadline, check_outputs)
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
        known, key = verifier.baseline.screened, str(verified.case)
        if key not in known:
            known[key] = await self.original(verified.case)
        original = known[key]

        def rule(series: Series) -> int:
            taken = series[0]
            promising = len(taken) == 1 and taken[0] < 1.1 * original.median_us
            return 1 if not taken else (6 if taken[0] < _SCREENING_US else 2) if promising else 0

        _, (candidate,) = await self._candidate(verifier, verified, {}, rule)
        low, high = (original.interval_us[end] / candidate.interval_us[1 - end] for end in (0, 1))
        return comparison_of(original, candidate, Estimate(original.median_us / candidate.median_us, low, high))
