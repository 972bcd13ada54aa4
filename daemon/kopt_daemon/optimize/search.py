"""Starts, resumes and ends optimization runs."""

import asyncio
import secrets
from datetime import UTC, datetime

from kopt_daemon import __version__
from kopt_daemon.executors.base import Executor
from kopt_daemon.executors.together import together
from kopt_daemon.llm.base import Provider
from kopt_daemon.model.build import Prepared
from kopt_daemon.model.errors import InputError, KoptError
from kopt_daemon.model.events import Offered, Report
from kopt_daemon.model.records import RunRecord
from kopt_daemon.model.run import Commission, Run, Usage, Version
from kopt_daemon.model.settings import Settings
from kopt_daemon.model.shape import WeightedShape
from kopt_daemon.model.wording import counted
from kopt_daemon.optimize.asking import Asker
from kopt_daemon.optimize.budget import Allowance
from kopt_daemon.optimize.diagnosing import diagnose
from kopt_daemon.optimize.journal import Journal
from kopt_daemon.optimize.memory import Memory
from kopt_daemon.optimize.proposals import Proposer
from kopt_daemon.optimize.rounds import Rounds
from kopt_daemon.optimize.trials import Trials
from kopt_daemon.optimize.tuning import TUNER_SECONDS, tune
from kopt_daemon.source.kernels import select_kernels
from kopt_daemon.store.store import Store
from kopt_daemon.trial.binding import bind


async def optimize(
    original: Prepared,
    shapes: tuple[WeightedShape, ...],
    settings: Settings,
    executor: Executor,
    store: Store,
    provider: Provider | None,
    report: Report,
    commission: Commission | None = None,
) -> Run:
    """Searches for a faster version of a kernel. Empty `shapes` leaves the choice to the executor."""
    _require_launch(original)
    allowance, now = Allowance(settings), datetime.now(UTC)
    commission = commission or Commission()
    run = Run(
        run_id=f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}",
        file=original.source.path,
        kernel=original.kernel.name,
        line=original.kernel.line,
        started_at=now,
        status="running",
        device=executor.facts,
        operator=commission.operator,
        task=commission.task,
        kopt_version=__version__,
        usage=Usage.total(exchange.usage for exchange in commission.exchanges),
    )
    first = Version(
        number=0,
        author="user",
        method="original",
        text=original.source.text,
        others=original.source.others,
        fingerprint=original.builds[0].fingerprint,
    )
    shapes = shapes or await executor.choose_shapes(original)
    for timed in shapes:
        bind(original.builds[0], timed.shape)
    record = RunRecord(run=run, settings=settings, shapes=shapes, versions=(first,), exchanges=commission.exchanges)
    await store.save_record(record)
    return await _conduct(Trials(original, executor, Journal(record, store, report)), provider, allowance)


async def resume(
    run_id: str, settings: Settings, executor: Executor, store: Store, provider: Provider | None, report: Report
) -> Run:
    """Continues from the stored original, whatever its file holds now. No stored reply or trial is paid for again."""
    record = await store.load_run(run_id)
    run, allowance = record.run, Allowance(settings)
    source = record.versions[0].source(run.file)
    kernel = select_kernels(source, run.kernel, run.line, settings.project)[0]
    original = await executor.prepare(source, kernel, settings.project)
    _require_launch(original)
    journal = Journal(record.model_copy(update={"settings": settings}), store, report)
    if run.device.name != executor.facts.name:
        # What was measured on another device says nothing here, so the stored replies are judged again.
        await journal.update(offer=None, patch=None, speedup=None, tuned=False, rounds=0)
    offer = journal.run.offer
    verdict = offer and offer.outcome.verdict
    await journal.update(status="running", device=executor.facts, verdict=verdict, reason="", notes=())
    if offer:
        report(Offered(run_id=run_id, offer=offer))
    return await _conduct(Trials(original, executor, journal), provider, allowance)


def _require_launch(original: Prepared) -> None:
    if not original.builds:
        raise InputError(original.reason or f"`{original.kernel.name}` has no launch to run.")


async def _conduct(trials: Trials, provider: Provider | None, allowance: Allowance) -> Run:
    journal = trials.journal
    asker = Asker(provider, journal, allowance) if provider else None
    try:
        stop = await _search(trials, asker, allowance)
    except asyncio.CancelledError:
        await asyncio.shield(journal.update(status="cancelled", reason=f"Cancelled. {_how_to_resume(journal.run)}"))
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, KoptError) else f"kopt failed: {error!r}"
        await journal.update(status="failed", reason=reason)
        raise
    if asker and asker.failure:
        await journal.note(f"{asker.failure} {_how_to_resume(journal.run)}")
    reason = f"{_result(journal)} Stopped because {stop}."
    if asker and asker.awaited:
        files = ", ".join(sorted(asker.awaited))
        reason = f"{_result(journal)} Save a reply to each prompt (an empty file skips one) as {files}."
        await journal.update(status="waiting", reason=f"{reason} {_how_to_resume(journal.run)}")
    else:
        await journal.update(status="done", reason=reason, verdict=journal.run.verdict or "same")
    return journal.run


async def _search(trials: Trials, asker: Asker | None, allowance: Allowance) -> str:
    """Returns why the search stopped. The model's first round is asked while the tuner has the device."""
    journal = trials.journal
    await diagnose(trials, 0, profile=asker is not None)
    memory = await Memory.recall(trials.original, journal)
    device_turn = asyncio.Semaphore(trials.executor.width)

    async def tuner() -> str:
        async with device_turn:
            if not journal.run.tuned:
                await tune(trials, memory, allowance.seconds(TUNER_SECONDS))
        return allowance.exhausted(journal.run.usage) or "the built-in tuner had finished, and no model is set"

    rounds = [Rounds(Proposer(trials, asker, allowance, device_turn), memory).run()] if asker else []
    stops = await together([tuner(), *rounds])
    await memory.learn()
    return stops[-1]


def _result(journal: Journal) -> str:
    offer, trials = journal.run.offer, counted(len(journal.versions) - 1, "trial")
    if offer and offer.outcome.speedup:
        return f"{offer.outcome.speedup:.2f}x faster after {trials} ({offer.method})."
    if offer:
        return f"Verified, but not timed, which takes a GPU ({offer.method})."
    if journal.run.device.is_gpu:
        return f"Nothing faster found in {trials}."
    return f"Nothing to offer after {trials}: with no GPU to time on, the tuner only removes predicted findings."


def _how_to_resume(run: Run) -> str:
    return f"Continue with `kopt resume {run.run_id}`."
