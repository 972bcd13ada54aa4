"""Makes the inputs, runs the reference and compares. No entry's code runs here, and no answer leaves here."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from kopt_daemon.model.errors import InputError
from kopt_daemon.model.python import PythonCase, PythonOptions, PythonProblem
from kopt_daemon.runner.python.arena import GUARD_BYTES, Arena, lay_out
from kopt_daemon.runner.python.comparing import Allowance, Expected, not_close, same_bytes
from kopt_daemon.runner.python.contents import nudged, plain_weights, rescale, vary, vary_weights
from kopt_daemon.runner.python.messages import Contents, Deal, Extent, Quarters, Ruling
from kopt_daemon.runner.python.outputs import leaves, outline, with_leaves
from kopt_daemon.runner.python.parcel import Parcel, tensor_at, view_of
from kopt_daemon.runner.python.stage import SEED, Stage, open_device, seed_everything

_POISON = 0xFF
_NUDGES = 2
_BOUNDARY_WIDTH = 2.0**-17
_LARGE_BYTES = 1 << 30


@dataclass(frozen=True)
class _Round:
    contents: Contents
    pristine: Parcel
    deal: Deal
    structure: Any
    """What the reference returned."""
    expected: list[Expected]
    """Its leaves, then the inputs that count as outputs."""
    written: list[int]
    """The numbers of those inputs."""
    changeable: set[int]
    """The storages that the reference changes, or that hold nothing yet."""


class Referee:
    def __init__(self, device: str, _quarters: Quarters) -> None:
        self._device = open_device(device)
        self._arena: Arena | None = None
        self._arenas, self._shared = 0, 0
        self._round: _Round | None = None
        self._case: PythonCase | None = None
        self._glimpse: list[torch.Tensor] = []
        self._learned: dict[tuple[Contents, int], Allowance] = {}
        self._by_properties: bool | None = None

    def descriptors(self) -> list[int]:
        """The arena's, once."""
        unsent, self._shared = self._shared != self._arenas, self._arenas
        return [self._arena.descriptor] if self._arena and unsent else []

    def open(self, problem: PythonProblem, options: PythonOptions) -> None:
        self._options, self._stage = options, Stage(problem, None, self._device, options)

    def weigh(self, case: PythonCase) -> int:
        with self._stage.blaming_the_problem():
            return self._stage.input_bytes(case)

    def enter(self, case: PythonCase) -> None:
        with self._stage.blaming_the_problem():
            self._round, self._learned = None, {}
            self._stage.release_memory()
            if self._case is None or self._stage.constants(case) != self._stage.constants(self._case):
                self._reference = self._stage.reference(case)
            self._case, self._own_is_finite, self._leaves_inputs = case, True, False

    def vary_weights(self) -> list[tuple[int, float]]:
        """Until `restore_weights`, a second model stands in. Empty, with no change, if no weight is plain."""
        self._usual = self._reference
        if not plain_weights(self._reference):
            return []
        with self._stage.blaming_the_problem():
            assert self._case
            self._reference, self._learned = self._stage.reference(self._case), {}
            return vary_weights(self._reference)

    def restore_weights(self) -> None:
        self._reference, self._learned = self._usual, {}

    def deal(self, contents: Contents, seed: int | None) -> Deal | None:
        """Lays new inputs in the arena. None where such contents are outside what the reference can take."""
        self._round = None
        with self._stage.blaming_the_problem():
            assert self._case
            pristine = Parcel.of(self._stage.inputs(self._case, seed), self._device)
            if contents != "own" and not vary(pristine, contents):
                return None
            if seed is not None:
                self._ensure_fresh(pristine, seed)
            try:
                self._round = self._play(pristine, contents)
            except Exception as error:
                if contents == "own" or isinstance(error, (MemoryError, torch.OutOfMemoryError)):
                    raise
                return None
            finite = all(each.finite for each in self._round.expected)
            if contents == "own":
                self._own_is_finite = finite
            elif self._own_is_finite and not finite:
                return None
            self.reset()
            # The driver wipes freed memory in the background, which would slow a timed call that came next.
            if seed is None:
                self._stage.release_memory()
            return self._round.deal

    def _ensure_fresh(self, parcel: Parcel, seed: int) -> None:
        last, self._glimpse = self._glimpse, [each[:: each.numel() // 4096 | 1].clone() for each in parcel.storages]
        if len(last) == len(self._glimpse) and all(map(torch.equal, last, self._glimpse)):
            rescale(parcel, seed)

    def _answer(self, function: Callable[..., Any], parcel: Parcel) -> tuple[Any, list[torch.Tensor]]:
        arguments = parcel.arguments()
        seed_everything(SEED)
        self._stage.launches.begin(watching=False)
        result = function(*arguments)
        return result, [torch.as_tensor(leaf, device=self._device).detach() for leaf in leaves(result)]

    def _play(self, pristine: Parcel, contents: Contents) -> _Round:
        # A reference that has been seen to leave its inputs alone needs no copy of several GiB.
        working = pristine if self._leaves_inputs else pristine.copy()
        structure, outputs = self._answer(self._reference, working)
        pairs = enumerate(zip(pristine.storages, working.storages, strict=True))
        changed = {number for number, pair in pairs if working is not pristine and not same_bytes(*pair)}
        self._leaves_inputs = not changed and sum(each.nbytes for each in pristine.storages) > _LARGE_BYTES
        returned = {output.untyped_storage().data_ptr() for output in outputs}
        # A problem is judged by what it returns. A function of the user's also answers for what it writes.
        counted = changed if self._stage.problem.kind == "function" or not outputs else set()
        counted = {number for number in counted if working.storages[number].data_ptr() not in returned}
        written = [number for number, view in enumerate(pristine.views) if view.storage in counted]
        if not outputs and not written:
            raise InputError(
                f"`{self._stage.problem.function}` returns no tensor and changes none: nothing to compare."
            )
        single = any(each.dtype == torch.float32 for each in (*pristine.tensors(), *self._weights()))
        expected = [Expected(each, single) for each in (*outputs, *(working.tensors()[number] for number in written))]
        extents, end = lay_out([each.nbytes for each in (*pristine.storages, *outputs)])
        if not self._arena or self._arena.size < end:
            self._replace_arena(end)
        assert self._arena
        places = (torch.empty(each.shape, dtype=each.dtype, device="meta") for each in outputs)
        deal = Deal(
            arena=self._arenas,
            arena_size=self._arena.size,
            extents=extents,
            inputs=pristine.views,
            outputs=tuple(view_of(place, number) for number, place in enumerate(places, len(pristine.storages))),
            outline=outline(structure),
            skeleton=pristine.skeleton,
            input_bytes=sum(each.nbytes for each in pristine.storages),
            single_precision=single,
        )
        blank = {number for number, values in pristine.floats().items() if _is_blank(values)}
        return _Round(contents, pristine, deal, structure, expected, written, changed | blank)

    def _weights(self) -> list[torch.Tensor]:
        return list(self._reference.parameters()) if isinstance(self._reference, torch.nn.Module) else []

    def _replace_arena(self, size: int) -> None:
        if self._arena:
            self._arena.close()
        self._arena = None
        self._stage.release_memory()
        self._arena, self._arenas = Arena(self._device, size), self._arenas + 1

    def _storages(self) -> list[torch.Tensor]:
        assert self._arena and self._round
        return [self._arena.bytes(extent) for extent in self._round.deal.extents]

    def _guards(self) -> list[torch.Tensor]:
        assert self._arena and self._round
        starts = (at for each in self._round.deal.extents for at in (each.start - GUARD_BYTES, each.start + each.size))
        return [self._arena.bytes(Extent(start=start, size=GUARD_BYTES)) for start in starts]

    def reset(self) -> None:
        """Puts the inputs back, and wipes what the last contestant left."""
        assert self._arena and self._round
        self._arena.bytes(Extent(start=0, size=self._arena.size)).view(torch.int64).fill_(-1)
        for shared, private in zip(self._storages(), self._round.pristine.storages, strict=False):
            shared.copy_(private)
        self._stage.synchronize()

    def rule(self, with_task: bool) -> Ruling:
        """Judges the call that has just ended. `with_task` also asks the task's own check."""
        played = self._round
        assert played
        with self._stage.blaming_the_problem():
            storages = self._storages()
            outputs = [tensor_at(view, storages) for view in played.deal.outputs]
            passed, message = self._ask_task(played, outputs) if with_task or self._by_properties else (None, "")
            objection, share = self._damage(played, storages), 0.0
            if not objection and not self._by_properties:
                written = [tensor_at(played.deal.inputs[number], storages) for number in played.written]
                objection, share = self._compare(played, outputs + written)
        return Ruling(
            objection=objection,
            task_passed=passed,
            task_message=message[:500],
            share=share,
            by_properties=bool(self._by_properties),
        )

    def _damage(self, played: _Round, storages: list[torch.Tensor]) -> str | None:
        for number, (before, after) in enumerate(zip(played.pristine.storages, storages, strict=False)):
            if number not in played.changeable and not same_bytes(before, after):
                index, view = next(each for each in enumerate(played.deal.inputs) if each[1].storage == number)
                return f"it changes input {index} ({view.dtype}{list(view.shape)}), which the reference leaves as it is"
        intact = bool((torch.cat(self._guards()) == _POISON).all())
        return None if intact else "it writes outside the tensors that it was given"

    def _compare(self, played: _Round, actual: list[torch.Tensor]) -> tuple[str | None, float]:
        shapes = [view.shape for view in played.deal.inputs] + [each.shape for each in self._weights()]
        longest = max((size for shape in shapes for size in shape), default=1)
        stated, widest = Allowance(self._options.tolerance or 0.0), 0.0
        # The reference's own error takes more runs to find and can only widen, so it waits for a mismatch.
        widen = functools.cache(lambda: self._learn(played))
        for number, (expected, got) in enumerate(zip(played.expected, actual, strict=True)):
            key, least = (played.contents, number), expected.least_allowance(longest) | stated
            if mismatch := expected.mismatch(got, least | self._learned.get(key, least)):
                widen()
                self._stage.release_memory()
                mismatch = expected.mismatch(got, least | self._learned.get(key, least))
            if mismatch:
                return f"{'the output' if len(actual) == 1 else f'output {number}'} {mismatch}", 0.0
            widest = max(widest, (least | self._learned.get(key, least)).share)
        return None, widest

    def _learn(self, played: _Round) -> None:
        def widen(make: Callable[[], Parcel], function: Callable[[], Any], numbers: set[int], truth: bool) -> set[int]:
            try:
                parcel = make()
                outputs = self._rerun(played, function(), parcel)
                found = {n: played.expected[n].allowance_from(outputs[n], truth=truth) for n in numbers}
            except Exception:  # It has no fp64 form, or that does not fit.
                return set()
            for number, allowance in found.items():
                if allowance:
                    key = played.contents, number
                    self._learned[key] = allowance | self._learned.get(key, allowance)
            return {number for number, allowance in found.items() if allowance}

        every = set(range(len(played.expected)))
        # A kernel of the user's own may take fp64 memory for its own type.
        settled = (
            set() if self._stage.launches.count else widen(played.pristine.in_double, self._in_double, every, True)
        )
        lucky = {n for n, each in enumerate(played.expected) if each.is_small and each.tensor.element_size() > 2}
        if unsure := (every - settled) | lucky:
            for turn in range(_NUDGES):
                seed_everything(turn)
                widen(lambda: nudged(played.pristine), lambda: self._reference, unsure, False)
        if integers := [n for n, each in enumerate(played.expected) if each.exact]:
            with suppress(Exception):
                outputs = self._rerun(played, self._reference, nudged(played.pristine, _BOUNDARY_WIDTH))
                for number in integers:
                    key, found = (played.contents, number), played.expected[number].allowance_for_steps(outputs[number])
                    self._learned[key] = found | self._learned.get(key, found)

    def _rerun(self, played: _Round, function: Callable[..., Any], parcel: Parcel) -> list[torch.Tensor]:
        return self._answer(function, parcel)[1] + [parcel.tensors()[each] for each in played.written]

    def _in_double(self) -> Any:
        is_model = isinstance(self._reference, torch.nn.Module)
        return copy.deepcopy(self._reference).double() if is_model else self._reference  # type: ignore[attr-defined]

    def _ask_task(self, played: _Round, outputs: list[torch.Tensor]) -> tuple[bool | None, str]:
        kind = self._stage.problem.kind
        if kind == "gpumode":
            if self._by_properties is None:
                self._by_properties = self._judges_by_properties(played)
            return self._check(played, outputs)
        if kind == "function":
            return None, ""
        half = any(output.is_floating_point() and output.element_size() <= 2 for output in outputs)
        tolerance = self._options.tolerance or (1e-2 if half else 1e-4)
        pairs = zip(outputs, played.expected, strict=False)
        misses = list(filter(None, (not_close(got, each.tensor, tolerance) for got, each in pairs)))
        return not misses, ": ".join([f"allclose with rtol = atol = {tolerance:g}", *misses[:1]])

    def _check(self, played: _Round, outputs: list[torch.Tensor]) -> tuple[bool, str]:
        assert self._case
        check = self._stage.reference_module(self._case).check_implementation
        seed_everything(SEED)
        answer = check(*played.pristine.copy().arguments(), with_leaves(played.structure, [*map(torch.clone, outputs)]))
        if isinstance(answer, tuple):
            return bool(answer[0]), str(answer[1])
        # Early tasks return only what is wrong.
        return (answer, "") if isinstance(answer, bool) else (not answer, str(answer or ""))

    def _judges_by_properties(self, played: _Round) -> bool:
        """True for a check like a factorisation's: it never runs the reference, yet it does not pass zeros."""
        called: set[object] = set()
        sys.setprofile(lambda frame, _event, _argument: called.add(frame.f_code))
        try:
            passed, _ = self._check(played, [torch.zeros_like(each.tensor) for each in played.expected])
        finally:
            sys.setprofile(None)
        return not passed and getattr(inspect.unwrap(self._reference), "__code__", None) not in called


def _is_blank(values: torch.Tensor) -> bool:
    return bool(values[0].isnan()) and bool(values.isnan().all())
