"""`kopt profile` and `kopt optimize` on a whole program."""

from functools import partial
from pathlib import Path
from typing import Any

from kopt_daemon.cli.command import Answer, Session
from kopt_daemon.cli.requests import hint_for, program_commands
from kopt_daemon.cli.screen import Screen
from kopt_daemon.cli.search import conclude
from kopt_daemon.cli.views import draw_analysis, draw_program
from kopt_daemon.core.events import Progress
from kopt_daemon.core.home import working_folder
from kopt_daemon.core.known_keys import known_keys, with_keys_of
from kopt_daemon.core.program import ProgramCommands, ProgramReport
from kopt_daemon.core.run import Run, RunOptions
from kopt_daemon.core.settings import Settings
from kopt_daemon.program.measuring import ProgramJob, profile_program
from kopt_daemon.program.optimizing import optimize_program
from kopt_daemon.program.running import shown
from kopt_daemon.service.protocol import FileReport


async def profile(session: Session) -> Answer:
    report, profiles = await profile_program(_job(session))
    data: dict[str, Any] = report.model_dump(mode="json", include={"commands", "before", "kernels", "outside"})
    for place, row in enumerate(data["kernels"]):
        found = profiles[place].kernels[0].model_dump(mode="json") if place in profiles else {"findings": []}
        data["kernels"][place] = found | row
    return Answer(data, partial(_draw_profile, report=report, profiles=profiles))


def _draw_profile(screen: Screen, report: ProgramReport, profiles: dict[int, FileReport]) -> None:
    draw_program(screen, report)
    for found in profiles.values():
        screen.line()
        draw_analysis(screen, found)


async def optimize(session: Session) -> Answer:
    job, options = _job(session), session.options
    hint = hint_for(options, Path(job.commands.folder))
    run_options = RunOptions(task=options.task or "", hint=hint, started_in=working_folder())
    return conclude(await optimize_program(job, run_options, options.fresh), options.apply)


async def resume(session: Session, run: Run, settings: Settings, key: str | None) -> Answer:
    assert run.program
    hint = run.hint if session.options.hint is None else session.options.hint
    job = ProgramJob(_with_keys(run.program.commands), settings, session.client, session.report, key)
    session.report(Progress(message=f"Continuing with `{run.kernel}` in {run.file}", lasting=True))
    run_options = RunOptions(task=run.task, hint=hint, started_in=working_folder())
    return conclude(await optimize_program(job, run_options), session.options.apply)


def _with_keys(stored: ProgramCommands) -> ProgramCommands:
    """The commands as they were typed. The store holds a placeholder for each key in them."""
    restore = partial(with_keys_of, "\n".join(known_keys()))
    lists = stored.model_dump(exclude={"folder"})
    return stored.model_copy(update={name: tuple(map(restore, words)) for name, words in lists.items()})


def _job(session: Session) -> ProgramJob:
    given, file = program_commands(session.options)
    commands = ProgramCommands.model_validate(given)
    if file:
        listed = (each for each in (commands.build, commands.run, commands.check) if each)
        message = f"Commands, with those of {file}: {', '.join(f'`{shown(each)}`' for each in listed)}"
        session.report(Progress(message=message, lasting=True))
    settings, key = session.settings(Path(commands.folder))
    return ProgramJob(commands, settings, session.client, session.report, key, only=session.options.kernel)
