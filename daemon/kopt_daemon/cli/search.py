"""`kopt optimize`, `resume` and `apply`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from kopt_daemon.cli.command import Answer, Session, open_source, short_path
from kopt_daemon.cli.transfer import RUN_FILE, import_run
from kopt_daemon.cli.views import draw_run
from kopt_daemon.model.errors import InputError
from kopt_daemon.model.records import RunRecord
from kopt_daemon.model.run import Commission, Offer, Run
from kopt_daemon.model.settings import Settings
from kopt_daemon.model.source import FileChange
from kopt_daemon.service.protocol import LoadRunRequest, OptimizeRequest, ResumeRequest
from kopt_daemon.source.files import write_changes

if TYPE_CHECKING:
    from kopt_daemon.cli.screen import Screen


async def optimize(session: Session) -> Answer:
    commission = Commission(operator=session.options.operator, task=session.options.task or "")
    run = await session.call(OptimizeRequest(**session.kernel_fields(), commission=commission))
    return conclude(run, session.options.apply)


async def resume(session: Session) -> Answer:
    wanted = session.options.run
    if wanted and Path(wanted, RUN_FILE).is_file():
        wanted = (await import_run(session, Path(wanted, RUN_FILE)))[0]
    record = await session.call(LoadRunRequest(run=wanted))
    settings, key = _resumed_settings(session, record)
    run = await session.call(ResumeRequest(run_id=record.run.run_id, settings=settings, api_key=key))
    return conclude(run, session.options.apply)


async def apply(session: Session) -> Answer:
    run = (await session.call(LoadRunRequest(run=session.options.run))).run
    if not run.offer:
        raise InputError(f"The run {run.run_id} has no result to apply. `kopt list --accepted` shows those that do.")
    return conclude(run, apply=True)


def _resumed_settings(session: Session, record: RunRecord) -> tuple[Settings, str | None]:
    """The run's own settings, under this command's flags. A server's address and key always come from here and now."""
    stored, llm, budget = record.settings, record.settings.llm, record.settings.budget
    if session.options.LLM_PROVIDER is None and llm.provider in ("replay", "manual") and not llm.folder:
        raise InputError(f"The run came from another machine. Name its folder here with --llm {llm.provider}:DIR.")
    if session.options.LLM_PROVIDER is None and llm.provider == "editor":
        raise InputError("The run used the editor's model, which a terminal cannot reach. Choose another with --llm.")
    remembered: dict[str, object] = {
        "LLM_PROVIDER": f"{llm.provider}:{llm.folder}" if llm.folder else llm.provider,
        f"{llm.provider.upper()}_MODEL": llm.model,
        "KOPT_RECORD": llm.record,
        "KOPT_INPUT_PRICE": llm.input_price,
        "KOPT_OUTPUT_PRICE": llm.output_price,
        "GPU_IDS": None if stored.device == "auto" else stored.device,
        "ACCEPT_EPSILON": stored.epsilon,
        "MULTI_SHAPE_AGGREGATOR": stored.aggregator,
        "KOPT_SANITIZER": stored.sanitizer,
        "MAX_ITERATIONS": budget.rounds,
        "HP_CANDIDATE_COUNT": budget.proposals,
        "KOPT_MAX_SECONDS": budget.seconds,
        "KOPT_MAX_TOKENS": budget.tokens,
        "KOPT_MAX_COST": budget.cost,
    }
    settings, key = session.settings(Path(record.run.file).parent, remembered | session.flags())
    extended = settings.budget.model_copy(update={"rounds": settings.budget.rounds + session.options.extra_iters})
    return settings.model_copy(update={"project": stored.project, "budget": extended}), key


def conclude(run: Run, apply: bool) -> Answer:
    changes = _against_disk(run.offer, run) if run.offer and apply else []
    try:
        write_changes(changes)
    except InputError as error:
        raise InputError(f"{error} The result is kept: `kopt apply {run.run_id}` writes it.") from error

    def draw(screen: Screen) -> None:
        draw_run(screen, run)
        if run.offer and changes:
            edited = (each.path for each in run.offer.changes if each.before != each.after)
            screen.line((f"Applied to {', '.join(map(short_path, edited))}.", "green"))
        elif run.offer:
            screen.line(f"Your file is unchanged. `kopt apply {run.run_id}` writes this result into it.")

    # The patch says the same as the offer's whole files, in far fewer words.
    return Answer(run.model_dump(mode="json", exclude={"offer": {"changes"}}) | {"applied": bool(changes)}, draw)


def _against_disk(offer: Offer, run: Run) -> list[FileChange]:
    """Edits made elsewhere in the files since the run began are kept."""
    from kopt_daemon.source.edits import rebase_offer

    changes = rebase_offer(offer, lambda path: open_source(path).text, run.kernel)
    if changes is None:
        raise InputError(
            f"{run.kernel} or its launch was edited after the run began, so your files were left alone. "
            f"`kopt diff {run.run_id}` shows the result; optimize again to get one for the new text."
        )
    return changes
