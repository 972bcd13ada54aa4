"""Starts and resumes a run on any target, calls its strategies, and records how it ended."""

import asyncio
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any, Protocol, TypeAlias

from kopt_daemon import __version__
from kopt_daemon.core.errors import InputError, KoptError, Remedy, UnavailableError
from kopt_daemon.core.events import Offered, Report
from kopt_daemon.core.records import RunRecord
from kopt_daemon.core.run import Problem, Run, RunOptions, ToolAnswer, Usage, Version, new_run_id
from kopt_daemon.core.settings import Settings
from kopt_daemon.core.shape import WeightedShape
from kopt_daemon.core.source import Source
from kopt_daemon.core.wording import counted
from kopt_daemon.devices.concurrency import gather_or_cancel
from kopt_daemon.devices.executor import Executor
from kopt_daemon.llm.errors import ModelAccessError
from kopt_daemon.llm.messages import ToolCall
from kopt_daemon.llm.providers import Provider
from kopt_daemon.search.agent.client_calls import call_for_client
from kopt_daemon.search.agent.conversation import ModelSession
from kopt_daemon.search.agent.strategy import run_agent
from kopt_daemon.search.agent.target import AgentTarget
from kopt_daemon.search.budget import RemainingBudget
from kopt_daemon.search.journal import Journal
from kopt_daemon.search.lessons import RunLessons
from kopt_daemon.search.metering import MeteredModel
from kopt_daemon.search.strategies import Strategy
from kopt_daemon.search.strategies.tuner import TunerTarget, run_tuner
from kopt_daemon.store.store import Store


class SearchTarget(TunerTarget, AgentTarget, Protocol):
    """What a run makes faster: a CUDA kernel, or a Python problem or submission."""

    @property
    def sweep(self) -> Strategy | None:
        """Runs in place of the tuner and the model, if the run declares a space."""

    async def identify(self) -> tuple[str, tuple[str, ...]]:
        """The key and the traits by which its lessons are found again."""

    def nothing_found(self, trials: str) -> str:
        """What to say of a run that has no offer after so many trials."""


OpenTarget: TypeAlias = Callable[[Journal], SearchTarget]


class SearchDriver:
    """Serves one start or resume. The time budget counts from its creation."""

    def __init__(
        self, settings: Settings, executor: Executor, store: Store, provider: Provider | None, report: Report
    ) -> None:
        self.settings, self.executor, self.provider = settings, executor, provider
        self._store, self._report = store, report
        self._budget, self._started_at = RemainingBudget(settings), datetime.now(UTC)

    async def start(
        self,
        open_target: OpenTarget,
        original: Source,
        fingerprint: str,
        shapes: tuple[WeightedShape, ...],
        options: RunOptions,
        **fields: Any,
    ) -> Run:
        """`fields` are those of the `Run` that only the target knows."""
        run = Run(
            run_id=new_run_id(self._started_at),
            started_at=self._started_at,
            status="running",
            device=self.executor.facts,
            kopt_version=__version__,
            usage=Usage.total(exchange.usage for exchange in options.exchanges),
            **options.model_dump(include={"operator", "task", "hint", "started_in", "in_program", "namesake"}),
            **fields,
        )
        text, others = original.text, original.others
        first = Version(number=0, author="user", method="original", text=text, others=others, fingerprint=fingerprint)
        record = RunRecord(
            run=run, settings=self.settings, shapes=shapes, versions=(first,), exchanges=options.exchanges
        )
        with self._store.run_locks.hold(run.run_id):
            await self._store.save_record(record)
            target = open_target(Journal(record, self._store, self._report))
            return await (_conclude_for_client(target) if options.by_client else self._run(target))

    async def resume(self, open_target: OpenTarget, record: RunRecord, hint: str | None = None) -> Run:
        """No stored reply or trial is paid for again. The caller holds the run's lock."""
        journal = Journal(record.model_copy(update={"settings": self.settings}), self._store, self._report)
        device = self.executor.facts
        if record.run.device.name != device.name:
            # What was measured on another device says nothing here, so the stored replies are judged again.
            await journal.update(offer=None, patch=None, speedup=None, tuned=False, rounds=0)
            for version in [each for each in journal.versions if each.diagnosis]:
                await journal.set_diagnosis(version.number, None)
            for exchange in [each for each in journal.exchanges.values() if each.settled]:
                await journal.exchange(exchange.model_copy(update={"settled": False}))
        offer, hint = journal.run.offer, record.run.hint if hint is None else hint
        afresh = {"reason": "", "notes": (), "problems": (), "dismissed": False}
        await journal.update(
            status="running", device=device, verdict=offer and offer.outcome.verdict, hint=hint, **afresh
        )
        if offer:
            self._report(Offered(run_id=record.run.run_id, offer=offer))
        return await self._run(open_target(journal))

    async def call_tool(
        self, open_target: OpenTarget, record: RunRecord, call: ToolCall | None, state: dict[str, Any]
    ) -> ToolAnswer:
        """Runs one of the agent's tools for a client, or with no call describes the task. The caller holds the lock."""
        if record.run.device.name != self.executor.facts.name:
            raise InputError(f"The run began on {record.run.device.name}, which is no longer here. Open a new one.")
        target = open_target(Journal(record, self._store, self._report))
        lessons = await RunLessons.recall(target.trials, *await target.identify(), target.methods)
        answer = await call_for_client(target, lessons, self._budget, call, state)
        await _conclude_for_client(target)
        return answer

    async def _run(self, target: SearchTarget) -> Run:
        journal = target.trials.journal
        how_to_resume = f"Continue with `kopt resume {journal.run.run_id}`."
        session = None
        if self.provider:
            session = ModelSession(MeteredModel(self.provider, self._budget, journal.run.usage, self._report))
        if untrusted := journal.settings.llm.untrusted:
            error = InputError(f"No model was asked: {untrusted.server}, from {untrusted.file}, is not trusted.")
            await journal.note_problem(error.advise(Remedy.TRUST, "Allow it with `kopt trust`."))
        try:
            stop = await self._search(target, session)
            if session and isinstance(session.failure, ModelAccessError):
                raise _with_result(session.failure, target)
        except asyncio.CancelledError:
            await journal.update(status="cancelled", reason=f"Cancelled. {how_to_resume}")
            raise
        except Exception as error:
            problem = Problem.of(error if isinstance(error, KoptError) else KoptError(f"kopt failed: {error!r}"))
            await journal.update(status="failed", reason=problem.message, problems=(*journal.run.problems, problem))
            raise
        if session and (failure := session.failure):
            await journal.note_problem(failure if failure.remedy else failure.advise(Remedy.RESUME, how_to_resume))
        if session and session.awaited:
            files = ", ".join(sorted(session.awaited))
            best = f" Best so far: {_result(target)}" if journal.run.offer else ""
            wait = UnavailableError(
                f"The search waits for replies. Save one to each prompt (an empty file skips it) as {files}.{best}"
            )
            problem = Problem.of(wait.advise(Remedy.RESUME, how_to_resume))
            await journal.update(status="waiting", reason=problem.message, problems=(*journal.run.problems, problem))
        else:
            reason = f"{_result(target)} Stopped because {stop}."
            await journal.update(status="done", reason=reason, verdict=journal.run.verdict or "same")
        return journal.run

    async def _search(self, target: SearchTarget, session: ModelSession | None) -> str:
        """Returns why the last strategy stopped. The model's first round is asked while the tuner has the device."""
        if target.sweep:
            return await target.sweep(target.trials, self._budget)
        await target.diagnose(0, profile=session is not None)
        lessons = await RunLessons.recall(target.trials, *await target.identify(), target.methods)
        strategies: list[Strategy] = [partial(run_tuner, target, lessons)]
        if session:
            strategies.append(partial(run_agent, target, lessons, session))
        stops = await gather_or_cancel(strategy(target.trials, self._budget) for strategy in strategies)
        await lessons.learn()
        return stops[-1]


async def _conclude_for_client(target: SearchTarget) -> Run:
    """Such a run is whole after every call, since its client may never make another."""
    journal = target.trials.journal
    result = _result(target) if journal.run.offer else f"Nothing to offer after {counted(journal.run.trials, 'trial')}."
    reason = f"{result} A coding agent made the edits."
    await journal.update(status="done", reason=reason, verdict=journal.run.verdict or "same")
    return journal.run


def _with_result(error: KoptError, target: SearchTarget) -> KoptError:
    """The remark joins the terminal's fix, since an editor shows the result itself."""
    run = target.trials.journal.run
    if run.offer:
        kept = f"The result so far is kept, and `kopt apply {run.run_id}` writes it: {_result(target)}"
        cause, error.terminal_fix = Problem.of(error).cause, f"{kept} {error.terminal_fix}".rstrip()
        error.args = (f"{cause} {error.terminal_fix}",)
    return error


def _result(target: SearchTarget) -> str:
    journal = target.trials.journal
    offer, trials = journal.run.offer, counted(len(journal.versions) - 1, "trial")
    if offer and offer.outcome.speedup:
        return f"{offer.outcome.speedup:.2f}x faster after {trials} ({offer.method})."
    if offer:
        return f"Verified, but not timed, which takes a GPU ({offer.method})."
    return target.nothing_found(trials)
