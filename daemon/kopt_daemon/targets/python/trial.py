"""Python code as a target of the gate: an entry against the reference, or against an older entry."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from pathlib import PurePath

from kopt_daemon.core.errors import InputError, UnavailableError
from kopt_daemon.core.outcome import Check, Outcome, Timing
from kopt_daemon.core.python import PythonEntry, PythonOptions, PythonProblem, PythonTimings, format_parameters
from kopt_daemon.gate.rejection import RejectedError
from kopt_daemon.gate.sampling import Combination, Estimate, aggregate, comparison_of, speedup
from kopt_daemon.gate.trial import Speedups, describe_not_run, run_trial
from kopt_daemon.targets.python.timing import WALL_CLOCK, SampleSeries, summarize, take_samples
from kopt_daemon.targets.python.verification import PythonVerifier, verifiers_for
from kopt_daemon.targets.python.workers import DeviceSession, Implementation, WorkerGroup

_NARROW_WIN = 1.15
_CPU_EPSILON = 0.1
"""Two processes that run the same code on a CPU can differ by several percent for good."""
_INTERPRETED = "Triton's interpreter measures no latency"
_RANKINGS: dict[str | None, Combination] = {"last": "last", "mean": "total time"}
"""How a GPU MODE task's leaderboard combines its benchmarks, where not by their geometric mean."""

Row = dict[Implementation, SampleSeries]


class PythonTrial:
    """Good for one call of `judge` or `bench`."""

    def __init__(self, session: DeviceSession, problem: PythonProblem, options: PythonOptions) -> None:
        self._session, self._problem, self._options = session, problem, options
        self._on_gpu = session.facts.is_gpu
        self.epsilon = options.epsilon if self._on_gpu else max(options.epsilon, _CPU_EPSILON)
        self.screening = options.screening
        self._impls: list[Implementation] = []
        """The baseline, then the candidate. `bench` of the reference has only the first."""
        self._compiled = Implementation(compiled=True) if options.compiled else None
        self._verifiers: dict[Implementation, PythonVerifier] = {}
        self._checks: list[Check] = []
        self._exits = AsyncExitStack()

    async def judge(self, candidate: PythonEntry, old: PythonEntry | None) -> Outcome:
        self._impls = [Implementation(old), Implementation(candidate)]
        async with self._exits:
            return await run_trial(self)

    async def bench(self, entry: PythonEntry | None) -> PythonTimings:
        self._impls = [Implementation(), Implementation(entry)] if entry else [Implementation()]
        try:
            async with self._exits:
                await self.verify()
                if self._interpreted:
                    raise UnavailableError(f"{_INTERPRETED}. Use a GPU; `kopt compare` verifies without one.")
                rows = await self._take_samples(None)
        except RejectedError as fault:
            raise _not_timed(entry, fault) from None
        eager, results, compiled = (self._timings(rows, of) for of in (self._impls[0], self._impls[-1], self._compiled))
        notes = tuple(describe_not_run(self._checks))
        return PythonTimings(results=results, eager=eager, compiled=compiled, notes=notes)

    async def verify(self) -> None:
        if self._options.unconfined:
            self._checks.append(Check(name="isolation", status="not run", detail="skipped by --unconfined"))
        every = [self._impls[0], *([self._compiled] if self._compiled else []), *self._impls[1:]]
        self._workers = WorkerGroup(self._session, self._problem, self._options, every)
        await self._exits.enter_async_context(self._workers.running())
        self._verifiers = verifiers_for(self._workers)
        for impl, verifier in self._verifiers.items():
            with impl.blamed():
                await verifier.verify()
        self._interpreted = not self._on_gpu and await self._uses_interpreter()

    async def _uses_interpreter(self) -> bool:
        if any(verifier.interpreted for verifier in self._verifiers.values()):
            return True
        if self._impls[0].entry or "triton" not in self._problem.reference.text:
            return False
        await self._workers.draw()
        return (await self._workers.call(self._impls[0], "watched"))[0].interpreted

    async def measure(self) -> Speedups | None:
        self._verifiers[self._impls[-1]].require_variation()
        if self._interpreted:
            return None
        rows, (before, after) = await self._take_samples(self.epsilon), self._impls
        ratios, overall = self._speedups(rows, before)
        compiled = self._timings(rows, self._compiled) or [None] * len(rows)
        name = "the old one" if before.entry or self._problem.kind == "function" else "eager PyTorch"
        return Speedups(
            list(map(comparison_of, self._timings(rows, before), self._timings(rows, after), ratios, compiled)),
            overall,
            combination="the geometric mean" if self._combination == "mean" else f"the {self._combination}",
            baseline=f"the speed of {name}" + ("" if self._on_gpu else f", by the {WALL_CLOCK}"),
            slower_below=1 / (1 + self.epsilon),
            over_compiled=self._speedups(rows, self._compiled)[1].median if self._compiled else None,
            # A busy machine can move the wall clock by any factor.
            is_conclusive=self._on_gpu and overall.low >= _NARROW_WIN,
        )

    async def check_further(self) -> None:
        """Every timed call has been checked already."""

    def describe_untimed(self) -> str:
        return f"It matches the reference in {self._verifiers[self._impls[-1]].coverage()}. {_INTERPRETED}."

    def complete(self, outcome: Outcome, rejection: RejectedError | None) -> Outcome:
        before, after = self._impls
        if rejection and before.entry and before.faulted:
            raise _not_timed(before.entry, rejection)
        check = self._verifiers[after].task_check if self._verifiers else None
        task_verdict, task_check = (check.status, [check]) if check else (None, [])
        reason = outcome.reason
        if rejection:
            checks = (*outcome.checks, *task_check, *self._checks)
            reason += " The task's own check passes it." if task_verdict == "passed" else ""
        else:
            untimed = self._untimed_checks() if self._interpreted else ()
            checks = (*self._verifiers[after].checks(), *task_check, *self._checks, *untimed, *outcome.checks)
        own = {"reason": reason, "checks": checks, "device": self._session.facts, "task_verdict": task_verdict}
        return outcome.model_copy(update=own)

    def _untimed_checks(self) -> Iterator[Check]:
        """The chosen tile parameters are reported here, since there is no timing to hold them."""
        yield Check(name="timing", status="not run", detail=_INTERPRETED)
        for impl, verifier in self._verifiers.items():
            for label, parameters in verifier.parameters.items():
                if chosen := format_parameters(parameters):
                    whose = "tiles" if impl is self._impls[-1] else "old tiles"
                    yield Check(name=f"{whose} at {label}", status="passed", detail=chosen)

    async def _take_samples(self, epsilon: float | None) -> list[Row]:
        await self._try_compiling()
        return [await take_samples(self._workers, case, self._verifiers, epsilon) for case in self._problem.benchmarks]

    async def _try_compiling(self) -> None:
        """torch.compile fails on some references, and on machines with no C++ compiler. The verdict needs none."""
        if not (impl := self._compiled) or impl.slowest:
            return
        try:
            for case in self._problem.benchmarks:
                await self._workers.enter(case)
                await self._workers.draw()
                await self._workers.warm(impl)
        except (InputError, UnavailableError) as error:
            self._checks.append(Check(name="torch.compile", status="not run", detail=str(error)[:600]))
            self._workers.impls.remove(impl)
            impl.process.kill()
            self._compiled = None

    def _timings(self, rows: Sequence[Row], impl: Implementation | None) -> tuple[Timing, ...]:
        cases = zip(rows, self._problem.benchmarks, strict=True)
        return tuple(summarize(row[impl], case, self._on_gpu) for row, case in cases if impl)

    def _speedups(self, rows: Sequence[Row], over: Implementation) -> tuple[list[Estimate], Estimate]:
        """The candidate's: at each benchmark, and overall."""
        ratios = [speedup(row[over].microseconds, row[self._impls[-1]].microseconds) for row in rows]
        return ratios, aggregate(ratios, [statistics.fmean(row[over].microseconds) for row in rows], self._combination)

    @property
    def _combination(self) -> Combination:
        return "worst" if self._options.aggregator == "worst" else _RANKINGS.get(self._problem.ranking, "mean")


def _not_timed(entry: PythonEntry | None, fault: RejectedError) -> InputError:
    name = PurePath(entry.source.path).name if entry else "The reference"
    return InputError(f"{name} is itself {fault.verdict}, so it was not timed: {fault}. Fix it first.")
