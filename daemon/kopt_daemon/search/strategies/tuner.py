"""The tuner strategy, which needs no model, and the searches over variants that a target chooses from."""

import asyncio
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from kopt_daemon.core.build import CompiledKernel
from kopt_daemon.core.errors import KilledError
from kopt_daemon.core.finding import Finding
from kopt_daemon.core.run import Version
from kopt_daemon.devices.concurrency import gather_or_cancel
from kopt_daemon.search.budget import RemainingBudget
from kopt_daemon.search.journal import gain
from kopt_daemon.search.lessons import RunLessons
from kopt_daemon.search.trials import MARGIN, Origin, Trials
from kopt_daemon.search.tuner.space import Config, Knob, Space, Variant
from kopt_daemon.search.tuner.transformations import STAGES

_SMALL_SPACE = 32
_PASSES = 3
_BATCH = 12
_PATIENCE = 2
"""Sampled batches in a row that may bring nothing."""
_SAMPLING_SECONDS = 14.0
"""Only the descent, which finds nearly all of the gain, may go on for longer."""
_AS_WRITTEN = ""
_VALUES_A_KNOB = 3
_MOST_JUDGED = 3


class TunerTarget(Protocol):
    async def retry_winner(self, lessons: RunLessons) -> Version | None:
        """Judges the best result of an earlier run on this very code again, if there is one."""

    async def tune(self, lessons: RunLessons, seconds: float) -> list[Version]:
        """Screens variants of the original, and returns them."""


async def run_tuner(target: TunerTarget, lessons: RunLessons, trials: Trials[Any], budget: RemainingBudget) -> str:
    journal = trials.journal
    async with trials.tuning_slots:
        if not journal.run.tuned:
            seconds = budget.seconds()
            try:
                if winner := await target.retry_winner(lessons):
                    await trials.confirm(winner)
                await trials.offer_best(await target.tune(lessons, seconds), MARGIN)
                await journal.update(tuned=True)
            except KilledError as error:
                await journal.interrupt(error)
            await lessons.learn()
    return budget.exhausted(journal.run.usage) or "the built-in tuner had finished, and no model is set"


async def descend_constants(
    trials: Trials[Any],
    base: Version,
    choices: Mapping[str, Sequence[int]],
    set_constant: Callable[[str, str, int], str],
    origin: Origin,
    seconds: float,
) -> list[Version]:
    """One pass of coordinate descent, for targets whose trials are too slow for a `TimedSearch`. Returns every version
    that was screened, the base included."""
    deadline, found, best = time.monotonic() + seconds, [base], base
    for name, values in choices.items():
        start = best
        for value in values:
            source = trials.source.edited(set_constant(start.text, name, value))
            version = await trials.screen(source, origin.varied(start.parameters | {name: str(value)}), deadline)
            if version is None or (version.outcome and version.outcome.verdict == "correct"):
                return found  # The time is up, or an interpreter ran it, so no value can be told from another.
            found.append(version)
            if gain(version) > gain(best) * trials.journal.noise:
                best = version
    return found


class TimedSearch:
    """Searches a space by timing: what worked before, a descent stage by stage, then Optuna for what that misses."""

    def __init__(
        self, trials: Trials[CompiledKernel], space: Space, base: Version, origin: Origin, seconds: float
    ) -> None:
        self._trials = trials
        self._space = space
        self._origin = origin
        self._deadline = time.monotonic() + seconds
        self._gains: dict[frozenset[tuple[str, str]], float] = {frozenset(): gain(base)}
        self._effective: dict[frozenset[tuple[str, str]], frozenset[tuple[str, str]]] = {}
        """Each setting without the knobs that had no effect, which could get in the way of a later move."""
        self._found = {base.number: base}
        self._best: Config = {}

    async def run(self, hints: Iterable[Config] = ()) -> list[Version]:
        """Every version that was screened, the base included."""
        started = time.monotonic()
        choices = {knob.name: (_AS_WRITTEN, *knob.values) for knob in self._space.knobs}
        await self._visit([{k: v for k, v in hint.items() if v in choices.get(k, ())} for hint in hints])
        await self._descend()
        self._deadline = min(self._deadline, started + _SAMPLING_SECONDS)
        if math.prod(map(len, choices.values())) <= _SMALL_SPACE:
            await self._visit([dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())])
        elif not self._out_of_time():
            await self._sample(choices)
        return list(self._found.values())

    async def _descend(self) -> None:
        # A slow kernel may get few trials, so each knob has one before any has a second.
        knobs = sorted(self._space.knobs, key=lambda knob: knob.stage)
        await self._try_moves([(knob.name, value) for knob in knobs for value in knob.likely[:1]], knobs)
        for _ in range(_PASSES):
            start = self._best
            for stage in STAGES:
                own = [knob for knob in knobs if knob.stage == stage]
                moves = [(knob.name, value) for knob in own for value in (*knob.likely, _AS_WRITTEN)]
                await self._try_moves(moves, own)
            if self._best == start:
                return

    async def _try_moves(self, moves: Sequence[tuple[str, str]], knobs: Sequence[Knob]) -> None:
        """Tries each move alone, then all that helped together, and with that the knobs beside their partners."""
        start = self._best
        gains = await self._visit([{**start, name: value} for name, value in moves])
        bar = self._gains[_key(start)] * self._trials.journal.noise
        helped = sorted((reached, move) for reached, move in zip(gains, moves, strict=True) if reached > bar)
        together = {**start, **dict(move for _, move in helped)}
        await self._visit([together, *({**together, **each} for each in self._with_partners(knobs))])

    def _with_partners(self, knobs: Sequence[Knob]) -> Iterator[Config]:
        offered = {(knob.name, value) for knob in self._space.knobs for value in knob.likely}
        for knob in knobs:
            for partner in knob.transformation.partners if knob.transformation else ():
                if partner.items() <= offered:
                    yield from ({**partner, knob.name: value} for value in knob.likely)

    async def _sample(self, choices: dict[str, tuple[str, ...]]) -> None:
        sampler = await asyncio.to_thread(_Sampler, choices, self._gains)
        idle = 0
        while idle < _PATIENCE and not self._out_of_time():
            start = self._best
            sampler.tell(await self._visit(await asyncio.to_thread(sampler.ask)))
            idle = idle + 1 if self._best == start else 0

    async def _visit(self, configs: Sequence[Config]) -> list[float]:
        """Screens a batch, whose compiles overlap. The best moves only for a gain that noise cannot explain."""
        keys = [_key(config) for config in configs]
        fresh = [] if self._out_of_time() else [key for key in dict.fromkeys(keys) if key not in self._gains]
        await gather_or_cancel(self._try(key) for key in fresh)
        gains = [self._gains.get(key, 0.0) for key in keys]
        top = max(range(len(keys)), key=gains.__getitem__, default=None)
        if top is not None and gains[top] > self._gains[_key(self._best)] * self._trials.journal.noise:
            self._best = dict(self._effective.get(keys[top], keys[top]))
        return gains

    async def _try(self, key: frozenset[tuple[str, str]]) -> None:
        version = None
        if variant := await self._space.render(dict(key)):
            origin = self._origin.varied(variant.config, variant.method)
            version = await self._trials.screen(variant.source, origin, self._deadline)
        if version:
            self._found[version.number] = version
        self._gains[key] = gain(version) if version else 0.0
        if variant:
            self._effective[key] = _key(variant.config)
            self._gains.setdefault(_key(variant.config), self._gains[key])

    def _out_of_time(self) -> bool:
        return time.monotonic() > self._deadline


def _key(config: Config) -> frozenset[tuple[str, str]]:
    return frozenset((name, value) for name, value in config.items() if value != _AS_WRITTEN)


class _Sampler:
    """Optuna's tree-structured Parzen estimator, started from all that has been measured."""

    def __init__(self, choices: dict[str, tuple[str, ...]], gains: dict[frozenset[tuple[str, str]], float]) -> None:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._distributions: dict[str, optuna.distributions.BaseDistribution] = {
            name: optuna.distributions.CategoricalDistribution(values) for name, values in choices.items()
        }
        self._study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
        for key, reached in gains.items():
            params = dict.fromkeys(choices, _AS_WRITTEN) | dict(key)
            self._study.add_trial(optuna.create_trial(params=params, distributions=self._distributions, value=reached))
        self._asked: list[optuna.Trial] = []

    def ask(self) -> list[Config]:
        self._asked = [self._study.ask(self._distributions) for _ in range(_BATCH)]
        return [trial.params for trial in self._asked]

    def tell(self, gains: Sequence[float]) -> None:
        for trial, reached in zip(self._asked, gains, strict=True):
            self._study.tell(trial, reached)


async def remove_findings(trials: Trials[CompiledKernel], space: Space, findings: Sequence[Finding]) -> None:
    """With no GPU to time on, offers a variant that removes a predicted finding. Knobs are tried stage by stage."""
    before = _count(findings)
    knobs = sorted((knob for knob in space.knobs if before.keys() & knob.removes), key=lambda knob: knob.stage)
    judged = 0
    for knob in knobs:
        if (found := await _first_improvement(trials, space, knob, before)) is None:
            continue
        variant, removed = found
        reasoning = f"Removes the predicted {' and '.join(removed)}. Not timed: that takes a GPU."
        origin = Origin("tuner", variant.method, reasoning=reasoning, parameters=variant.config)
        if version := await trials.screen(variant.source, origin):
            await trials.confirm(version)
        judged += 1
        if trials.journal.run.offer or judged == _MOST_JUDGED:
            return


async def _first_improvement(
    trials: Trials[CompiledKernel], space: Space, knob: Knob, before: Counter[str]
) -> tuple[Variant, Counter[str]] | None:
    """The first value of the knob that removes findings and adds none, with those that it removes."""
    for value in knob.values[:_VALUES_A_KNOB]:
        variant = await space.render({knob.name: value})
        built = await trials.build(variant.source) if variant else None
        if variant and isinstance(built, CompiledKernel):
            after = _count(await trials.executor.predict(built))
            if before - after and not after - before:
                return variant, before - after
    return None


def _count(findings: Sequence[Finding]) -> Counter[str]:
    """Hints are left out: a rewrite that adds a load adds its hint about wider accesses too."""
    return Counter(finding.code for finding in findings if finding.severity in ("error", "warning"))
