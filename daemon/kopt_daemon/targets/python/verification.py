"""Holds one entry to the reference: on the problem's own inputs, on harder ones, and on every timed call."""

import re
import time
from dataclasses import dataclass, field

from kopt_daemon.core.errors import UnavailableError
from kopt_daemon.core.outcome import Check
from kopt_daemon.core.python import ENTRY_NAMES, PythonCase, PythonEntry
from kopt_daemon.core.wording import counted
from kopt_daemon.gate.rejection import Cause, RejectedError
from kopt_daemon.source.embedded.evaluation import parse
from kopt_daemon.targets.python.names import ASKS_FOR_CUDA, declared_kernel
from kopt_daemon.targets.python.runner.messages import (
    EDGE_CASES,
    FUNCTION_CASES,
    GROWN_CASES,
    LAYOUTS,
    OTHER_FORMS,
    VACUOUS_SHARE,
    CallComparison,
    CallMode,
    Contents,
    Sample,
)
from kopt_daemon.targets.python.workers import Implementation, WorkerGroup

_HARDER: tuple[Contents, ...] = ("signed", "large", "small")
_WITH = {
    "signed": " with inputs of both signs",
    "large": " with large inputs",
    "small": " with small inputs",
    "extreme": " with inputs far from the usual, at which the reference's output is not constant",
    "masked": " with inputs masked by -inf",
    "nan": " with some NaN among the inputs",
    "zeros": " with zeros of both signs and a row of zeros",
    "shifted": " with inputs of large mean and small spread",
    "overflowing": " with inputs near 300, whose products overflow fp16",
    "empty": " with a first dimension of 0",
    "sliced": " with inputs that are slices of wider tensors, and so not contiguous",
    "transposed": " with transposed inputs, which are not contiguous",
    "integers": " with special values among the integers: 0, -1, -100, or one that the code compares with",
    "unread": " with NaN in the tensors that the reference never reads, such as an output",
    "misaligned": " with inputs that start one element off alignment",
    "in place": " with one tensor as an input and as the output",
    "ragged": " with sizes a little smaller, so that no tile divides them",
    "doubled": " with sizes twice as large",
    "wide": " with a last dimension many times as large, which one block may not hold",
    "tall": " with a first dimension many times as large, which one block may not hold",
}
_OTHER_WEIGHTS = " with other values in the parameters that start as ones or zeros"
_INTERPRETED_BYTES = 1 << 20
_INTERPRETED_LIMIT = 1 << 26
_INTERPRETED_SECONDS = 5.0
_CONFIGURATIONS_SECONDS = 30.0
_MAKES_A_STREAM = re.compile(r"\bStream\(|StreamCreate|StreamFromPool")
_JOIN_THE_STREAM = ". Its side stream must wait for the current stream, and the current stream for it"


@dataclass
class PythonVerifier:
    """Raises `RejectedError` at the entry's first fault, but for the task's own cases, which all run."""

    workers: WorkerGroup
    impl: Implementation
    entry: PythonEntry
    task_check: Check | None = None
    """The problem's own verdict."""
    interpreted: bool = False
    parameters: dict[str, dict[str, str]] = field(default_factory=dict)
    """By case."""
    _calls: int = 0
    _launches: int = 0
    _share: float = 0.0
    _constant_outputs: tuple[bool, ...] = ()
    _independent_outputs: set[int] = field(default_factory=set)
    _by_properties: bool = False
    _tuned: tuple[PythonCase, int] | None = None
    """The last case that reached an autotuner, and its number of configurations."""
    _untried: int = 0
    _weights_varied: bool | None = None
    _weights_copied: bool = False
    _refusal: str | None = None
    _cases: list[PythonCase] = field(default_factory=list)
    _contents: dict[Contents, bool] = field(default_factory=dict)
    _left_out: list[PythonCase] = field(default_factory=list)

    async def verify(self) -> None:
        await self._own_cases()
        tests, screening = self.workers.problem.tests, self.workers.options.screening
        # A task's tests are small and ragged, and its first benchmark may take another path.
        for case in {c.label: c for c in (*tests[:2], *tests[-1:], *self._cases[len(tests) :][:1])}.values():
            await self.workers.enter(case)
            for contents in _HARDER[:1] if screening else _HARDER:
                if drawn := await self.workers.draw(contents):
                    await self.checked_call("watched", _WITH[contents])
                self._contents[contents] = drawn or self._contents.get(contents, False)
        if not screening:
            await self._edge_cases(tests[-1] if tests else self._cases[0])
            await self._configurations()
        if self.workers.problem.kind == "kernelbench" and not screening:
            async with self.workers.varied_weights(self.impl) as self._weights_varied:
                if self._weights_varied:
                    await self.workers.draw()
                    await self.checked_call("watched", _OTHER_WEIGHTS)
        # Another seed may be all that a constant output lacks, such as the largest of some integers.
        is_partly_constant = not screening and len(set(self._constant_outputs)) > 1
        if self.interpreted or is_partly_constant:
            await self.workers.enter(self._cases[0])
            await self.workers.draw(fresh=True)
            await self.checked_call("watched", " with new contents at the same addresses")
        if is_partly_constant:
            self._independent_outputs = await self.workers.independent_outputs()

    async def _edge_cases(self, case: PythonCase) -> None:
        # A GPU MODE task fixes its layouts and sizes. A KernelBench problem fixes its size too, and an extension's
        # launch of no blocks leaves an error behind that cannot be told from a refusal.
        kind, is_extension = self.workers.problem.kind, "cpp_extension" in self.entry.source.text
        fixed = {"gpumode": (*LAYOUTS, "empty"), "kernelbench": ("empty",) if is_extension else ()}.get(kind, ())
        fixed += FUNCTION_CASES if kind != "function" else ()
        if self.interpreted:  # The interpreter takes milliseconds for each program, and most kernels have one to a row.
            fixed += GROWN_CASES if self.impl.slowest > _INTERPRETED_SECONDS else ("tall",)
        await self.workers.enter(case)
        for contents in EDGE_CASES:
            if contents not in fixed and await self.workers.draw(contents):
                sample, _ = await self.checked_call("watched", _WITH[contents])
                if sample.refusal:
                    self._refusal = f"{_WITH[contents].strip()}, it raises {sample.refusal}"
                else:
                    self._contents[contents] = True

    async def _configurations(self) -> None:
        if not self._tuned:
            return
        (case, count), deadline = self._tuned, time.monotonic() + _CONFIGURATIONS_SECONDS
        await self.workers.enter(case)
        await self.workers.draw()
        for turn in range(count):
            if time.monotonic() > deadline:
                self._untried = count - turn
                break
            await self.workers.ask(self.impl, "force_configuration", turn)
            await self.checked_call("watched", f" with autotune configuration {turn + 1} of {count}")
        await self.workers.ask(self.impl, "force_configuration", None)

    async def _first_call(self) -> tuple[Sample, CallComparison]:
        """An entry that creates its parameters in another order draws other values, and then gets the reference's.

        Only then, since one that matches as it is may have transposed or folded a weight under its old name.
        """
        sample, _ = await self.workers.call(self.impl, "watched")
        comparison = await self.workers.compare_call(sample, with_task=True)
        may_differ = self.workers.problem.kind == "kernelbench" and not self._weights_copied
        is_accepted = not comparison.difference and comparison.task_check and comparison.task_check.status == "passed"
        if may_differ and not is_accepted and await self.workers.adopt_weights(self.impl):
            self._weights_copied = True
            return await self._first_call()
        return sample, comparison

    async def _own_cases(self) -> None:
        problem, first_fault = self.workers.problem, None
        for number, case in enumerate((*problem.tests, *problem.benchmarks)):
            is_benchmark = number >= len(problem.tests)
            if not await self._draw_own(case, optional=is_benchmark and bool(problem.tests)):
                self._left_out.append(case)
                continue
            try:
                sample, comparison = await self._first_call()
            except RejectedError as fault:
                self.task_check = None
                raise first_fault or self._placed(fault) from None
            self._note(sample, comparison)
            self._cases.append(case)
            self._tuned = (case, sample.configurations) if sample.configurations > 1 else self._tuned
            self.parameters[case.label] = sample.parameters
            self._share, self._by_properties = max(self._share, comparison.share), comparison.by_properties
            if not first_fault and (found := self._fault(sample, comparison, "watched")):
                first_fault = self._placed(found)
            self.task_check = comparison.task_check
            if first_fault and not (self.task_check and self.task_check.status == "passed"):
                break
        if first_fault:
            raise first_fault
        self._require_a_launch(sample)

    async def _draw_own(self, case: PythonCase, optional: bool) -> bool:
        if optional and self.interpreted and self._left_out:
            return False
        await self.workers.enter(case)
        will_interpret = not self.workers.facts.is_gpu and "triton.jit" in self.entry.source.text
        if will_interpret and await self.workers.input_bytes() > _INTERPRETED_LIMIT:
            raise UnavailableError(
                f"The inputs of {self.workers.problem.name} are too large for Triton's interpreter. "
                "Use a GPU, or make its sizes smaller with --shapes NAME=VALUE."
            )
        await self.workers.draw()
        return not (optional and self.interpreted and self.workers.spec.input_bytes > _INTERPRETED_BYTES)

    def _require_a_launch(self, last: Sample) -> None:
        if self._launches or not last.countable:
            return
        if last.swallowed:
            raise RejectedError(Cause.RULE, f"it falls back on PyTorch, because its own kernel fails: {last.swallowed}")
        # A file with several functions to choose from may hold kernels for the others.
        if self.entry.name in ENTRY_NAMES.values() and (kernel := declared_kernel(parse(self.entry.source))):
            if not self.workers.facts.is_gpu and ASKS_FOR_CUDA.search(self.entry.source.text):
                raise UnavailableError(f"With no GPU the candidate never launches {kernel}. Run it on a GPU.")
            raise RejectedError(
                Cause.RULE, f"it falls back on PyTorch, and never launches {kernel}. Call it, or remove it"
            )

    async def checked_call(self, mode: CallMode, circumstances: str) -> tuple[Sample, float]:
        try:
            sample, exchange = await self.workers.call(self.impl, mode)
        except RejectedError as error:
            raise self._placed(error, circumstances) from None
        if sample.refusal and mode == "watched" and self.workers.spec.contents in OTHER_FORMS:
            return sample, exchange
        comparison = await self.workers.compare_call(sample)
        self._note(sample, comparison)
        # Rounding adds up over the calls, so the first does not tell how tight they were.
        if self.workers.spec.stateful:
            self._share = max(self._share, comparison.share)
        if fault := self._fault(sample, comparison, mode):
            self.impl.faulted = True
            raise self._placed(fault, circumstances)
        return sample, exchange

    def _fault(self, sample: Sample, found: CallComparison, mode: CallMode) -> RejectedError | None:
        if sample.violation:
            return RejectedError(Cause.RULE, sample.violation)
        if found.difference and found.in_values:
            # The circumstances of a held call give this advice already.
            may_race = mode != "held" and _MAKES_A_STREAM.search(self.entry.source.text)
            return RejectedError(Cause.MISMATCH, found.difference + (_JOIN_THE_STREAM if may_race else ""))
        if found.difference:
            return RejectedError(Cause.FAULT, found.difference)
        if found.task_check and found.task_check.status == "failed":
            return RejectedError(Cause.FAULT, f"the task's own check fails ({found.task_check.detail})")
        return None

    def _placed(self, fault: RejectedError, circumstances: str = "") -> RejectedError:
        """Adds the inputs on which it failed, unless it would be invalid on any."""
        if fault.verdict == "wrong" and (case := self.workers.case):
            fault.inputs = f"{f' at {case.label}' if case.arguments else ''}{circumstances}".strip()
        return fault

    def _note(self, sample: Sample, comparison: CallComparison) -> None:
        self._constant_outputs = comparison.constant_outputs
        self._calls += 1
        self._launches += sample.launches
        self.interpreted |= sample.interpreted

    def require_variation(self) -> None:
        """For an entry that passed. Screening tries too few inputs to tell."""
        constant = [n for n, holds in enumerate(self._constant_outputs) if holds and n not in self._independent_outputs]
        if self.workers.options.screening or not constant:
            return
        which = "output" if all(self._constant_outputs) else f"output {constant[0]}"
        cause, fix = f"the reference's {which} never varies", "at which it does"
        if self._share > VACUOUS_SHARE:
            cause = "the tolerance is over half the output's size"
            fix = "at which the output is more than the reference's rounding error"
        if (self.workers.options.tolerance or 0) > VACUOUS_SHARE:
            fix = "Lower --tol"
        else:
            fix = f"Have `get_inputs` in the reference's file return inputs {fix}"
        said = f"No difference was seen, but a constant would pass too: {cause} in {self.coverage()}. {fix}."
        raise RejectedError(Cause.VACUOUS, said)

    def coverage(self) -> str:
        return f"{counted(self._calls, 'call')} at {counted(len({case.label for case in self._cases}), 'shape')}"

    def checks(self) -> list[Check]:
        """For an entry that passed."""
        kinds = ", ".join(["own", *(name for name, drawn in self._contents.items() if drawn)])
        within = f"within {self._share:.1g} of the output's size" if self._share else "exactly equal"
        if self._by_properties:
            within = "judged by the task's check alone, which accepts several answers"
        checks = [Check(name="outputs", status="passed", detail=f"{self.coverage()}; contents: {kinds}; {within}")]
        if self._weights_copied:
            detail = "copied by name; KernelBench's own evaluator only seeds both models alike, and would fail it"
            checks.append(Check(name="weights", status="passed", detail=detail))
        undrawn = ", ".join(name for name, drawn in self._contents.items() if not drawn)
        notes = {
            "other contents": undrawn and f"{undrawn}: the inputs or the reference allow none",
            "other layouts and sizes": self._refusal,
            "other weights": self._weights_varied is False and "it lacks the reference's parameters of ones or zeros",
            "larger shapes": self._left_out and f"{counted(len(self._left_out), 'benchmark')}, too large to interpret",
            "autotune configurations": self._untried and f"the last {self._untried}, for lack of time",
            "tight comparison": self._share > VACUOUS_SHARE and "the reference errs too much at its own inputs",
        }
        return checks + [Check(name=name, status="not run", detail=str(why)) for name, why in notes.items() if why]


def verifiers_for(workers: WorkerGroup) -> dict[Implementation, PythonVerifier]:
    return {impl: PythonVerifier(workers, impl, impl.entry) for impl in workers.impls if impl.entry}
